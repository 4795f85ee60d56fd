"""The rows of `tests/calls.py` for acting on beliefs."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from probjax import bayes, decision, lqg, particle, pomdp
from probjax.problems import tiger
from tests.models import random_lds
from tests.particle.worlds import gaussian


def near(target, state):
    return -((state - target) ** 2)


def last_prize(prizes, states):
    return prizes[states[-1]]


def decision_calls():
    rng, key = np.random.default_rng(0), jax.random.key(0)
    moves = [[[0.9, 0.1], [0.2, 0.8]], [[0.15, 0.85], [0.7, 0.3]]]
    world = decision.World([0.6, 0.4], moves, [[0.8, 0.15, 0.05], [0.1, 0.2, 0.7]])
    policy, utility = rng.dirichlet(np.full(2, 5), 3), np.array([[1.0, -2], [-1, 3]])
    seen, taken = np.array([0, -1, 2]), np.array([1, 0, 1])
    states, actions = [rng.integers(2, size=40)], rng.integers(2, size=(12, 40))
    for chosen in actions[:-1]:
        states.append((rng.random(40) < np.array(moves)[states[-1], chosen, 1]).astype(int))
    symbols = (rng.random((12, 40, 1)) > np.cumsum(world.emissions, 1)[states, :2]).sum(2)
    log, fields = (symbols.T, actions.T), [(2,), (2, 2, 2), (2, 3)]
    counts = decision.Statistics(*(1 + rng.random(shape) for shape in [*fields, ()]))
    counts = counts.replace(initial=np.array([0.3, 0.7]))
    ahead, em = {"policy": policy, "horizon": 3}, {"max_iters": 300, "tol": 1e-14}
    fit, choice = [*fields, (), (301,), (), ()], (world, utility, seen, taken[:2])
    # Differences do not see a change in the chance of a draw, and a nudge leaves this world alone.
    even = jax.tree.map(lambda table: np.full(table.shape, 1 / table.shape[-1]), world)
    prize = Partial(last_prize, jnp.array([1.0, 3]))
    return {
        decision.log_likelihood: ((world, seen, taken), {}, [()]),
        decision.next_state_posterior: ((world, seen, taken), {}, [(2,)]),
        decision.state_posteriors: ((world, seen, taken), ahead, [(6, 2)]),
        decision.trajectory_log_prob: (
            (world, np.array([0, 1, 1, 0, 1]), seen, taken),
            {"policy": policy},
            [()],
        ),
        decision.sample: ((key, world, policy), {"num_steps": 4}, [(4,)] * 3),
        decision.sample_trajectories: ((key, world, seen, taken), ahead, [(1, 6)]),
        decision.expected_utility: (choice, ahead, [(2,)]),
        decision.best_action: (choice, {}, [()]),
        decision.estimate_utility: (
            (key, even, prize, seen, taken[:2]),
            {"num_samples": 20, **ahead},
            [(2,), (2,)],
        ),
        decision.value_of_information: ((world, utility), {}, [()]),
        decision.e_step: ((world, seen, taken), {}, [*fields, ()]),
        decision.m_step: ((world, counts), {}, fields),
        decision.em: ((world, *log), {"learn": ("transitions",), **em}, fit),
        decision.fit: (
            (key, *log),
            {"num_states": 2, "num_symbols": 3, "num_actions": 2, "restarts": 1, **em},
            fit,
        ),
    }


def pomdp_calls():
    key, model, belief = jax.random.key(0), tiger(discount=0.7, penalty=20), np.array([0.3, 0.7])
    model = model.replace(initial=[0.45, 0.55])
    world = decision.World(model.initial, model.transitions, model.emissions[0])
    alphas = np.array([[2.0, 2.5], [-9, 6], [6, -9]])
    report = np.array(1.0), np.array(3.0), np.array(3), np.array(1), np.array(True)
    plan = pomdp.Solution(alphas, np.arange(3), *report)
    return {
        pomdp.update: ((model, belief, np.array(0), np.array(1)), {}, [(2,)]),
        pomdp.from_world: (
            (world, model.rewards, model.discount),
            {},
            [(2,), (2, 3, 2), (2, 2), (2, 3), ()],
        ),
        pomdp.solve: ((key, model), {"max_alphas": 16}, [(16, 2), (16,), *[()] * 5]),
        pomdp.solve_finite: (
            (model,),
            {"horizon": 2},
            [(27, 2), (27,), *[()] * 5, (2, 27, 2), (2, 27)],
        ),
        pomdp.qmdp: ((model,), {}, [(3, 2), (3,), *[()] * 5]),
        pomdp.act: ((plan, belief), {}, [()]),
        pomdp.value: ((plan, belief), {}, [()]),
        pomdp.simulate: ((key, model, plan), {"num_steps": 3, "num_episodes": 1}, [(1,)]),
    }


def lqg_calls():
    system, key = random_lds(np.random.default_rng(0), 3, 2, 1), jax.random.key(0)
    costs, gain = (np.diag([2.0, 1, 3]), np.array([[2.0]])), np.array([[0.1, -0.2, 0.1]])
    run = [(9, 3), (9, 2), (9, 1), (9, 3), (3,)]
    return {
        lqg.solve: ((system, *costs), {}, [(1, 3), (1,), (3, 3), (), (), ()]),
        lqg.expected_cost: ((system, gain, *costs), {"horizon": 5}, [()]),
        lqg.simulate: ((key, system, gain), {"num_steps": 9}, run),
        lqg.act: ((gain, system.initial_mean), {}, [(1,)]),
    }


def particle_calls():
    key, pushes = jax.random.key(0), np.array([0.4, -0.7, 0.2])
    world, seen = gaussian(blur=2)[0].replace(transition_log_prob=None), np.array([0.5, np.nan, -1])
    # Differences do not see what resampling adds to a derivative, so these never resample.
    few, aim = {"num_particles": 200, "resample_below": 0}, Partial(near, np.array(0.5))
    cloud, history = [(200,), (200,), (), ()], (key, world, aim, seen, pushes[:2])
    return {
        particle.filter: ((key, world, seen), few, [*[(3,)] * 4, *cloud]),
        particle.smooth: ((key, world, seen), few, [*[(3,)] * 4, (200, 3), *cloud[1:]]),
        particle.log_likelihood: ((key, world, seen), few, [()]),
        particle.next_state_posterior: ((key, world, seen, pushes), few, [*[()] * 4, *cloud]),
        particle.expected_utility: (history, {"candidates": 2, **few}, [*[(2,)] * 3, ()]),
        particle.best_action: (history, {"candidates": 2, **few}, [()]),
    }


def bayes_calls():
    key, log = jax.random.key(0), (np.array([0, 0, 1]), np.array([1, 1, 0]))
    log = *log, np.array([0.5, 2, -1]), np.array([1, 2, 2])
    dense, sparse = (
        bayes.update(bayes.prior(3, 2, max_successors=slots, reward_mean=0.4), *log)
        for slots in (None, 2)
    )
    discount = np.array(0.9)
    return {
        bayes.update: (
            (dense, *(x[1:] for x in log)),
            {},
            [(3, 2, 3), (), *[(3, 2)] * 4, (3, 2, 6), (3,)],
        ),
        bayes.mean: ((sparse, discount), {}, [(3, 2, 3), (3, 2), ()]),
        bayes.sample: ((key, dense, discount), {}, [(3, 2, 3), (3, 2), ()]),
        bayes.sample_noise: ((key, sparse), {}, [(3, 2)]),
        bayes.plan: ((dense, np.array(1)), {"horizon": 3}, [(2,)]),
    }
