"""A call of every kernel and agent, at sizes that no other benchmark uses."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

import probjax as pj
from probjax import bayes, decision, envs, gmm, hmm, lds, lqg, mdp, nonlinear, particle, pomdp, rl
from tests.models import hmm_sequence, points_near, random_gmm, random_hmm, random_lds, random_mdp
from tests.particle.worlds import gaussian
from tests.support import with_gaps

STEPS = {"max_iters": 10, "tol": 0}


class Call(NamedTuple):
    """`function(*arguments, **options)`. `vmap` maps the key if there is one, else the last
    argument, and `grad` is in the first that is not a key."""

    function: Callable
    arguments: tuple
    options: dict[str, Any]
    has_derivative: bool


def call(function, *arguments, grad=True, **options):
    return Call(function, arguments, options, grad)


def mixtures(rng, key, length, is_small):
    size, dimension = (3, 3) if is_small else (6, 7)
    model = random_gmm(rng, size, dimension)
    labels, x = points_near(rng, model, length)
    x = x.astype(float)
    holed = with_gaps(rng, x, 0.05)
    stats = gmm.Statistics(np.ones(size), 0 * model.means, model.covs, np.array(0.0))
    return [
        *(call(f, model, x) for f in (gmm.log_prob, gmm.posterior, gmm.bic, gmm.e_step)),
        call(gmm.impute, model, holed),
        call(gmm.condition, model, np.r_[np.nan, x[0, 1:]]),
        call(gmm.sample, key, model, n=length),
        call(gmm.m_step, model, stats),
        call(gmm.em, model, x, **STEPS),
        call(gmm.fit, key, x, num_components=size, grad=False),
        call(gmm.fit_labeled, x, labels, num_components=size),
    ]


def chains(rng, key, length, is_small):
    size = 3 if is_small else 7
    model = random_hmm(rng, size)
    y, belief = hmm_sequence(rng, model, length), np.asarray(model.initial)
    stats = jax.tree.map(np.ones_like, like(hmm.e_step, model, y))
    return [
        *(call(f, model, y) for f in (hmm.log_likelihood, hmm.filter, hmm.smooth, hmm.bic)),
        call(hmm.viterbi, model, y, grad=False),
        call(hmm.sample_posterior, key, model, y, grad=False),
        call(hmm.sample, key, model, num_steps=length, grad=False),
        call(hmm.update, model, belief, y[0]),
        call(hmm.predict, model, belief),
        call(hmm.forecast, model, belief, num_steps=length),
        call(hmm.e_step, model, y),
        call(hmm.m_step, model, stats),
        call(hmm.em, model, y, **STEPS),
        call(hmm.fit, key, y, num_states=size, grad=False, **STEPS),
    ]


def _bend(matrix, state):
    return jnp.sin(matrix @ state)


def systems(rng, key, length, is_small):
    n, m = (3, 2) if is_small else (6, 3)
    model, steered = random_lds(rng, n, m), random_lds(rng, n, m, 2)
    y, belief = rng.normal(size=(length, m)), lds.Belief(model.initial_mean, model.initial_cov)
    curved = model.replace(
        transition=Partial(_bend, model.transition), emission=Partial(_bend, model.emission / 4)
    )
    stats = jax.tree.map(lambda x: np.eye(*x.shape) if x.ndim else x, like(lds.e_step, model, y))
    costs, gain = (np.eye(n), np.eye(2)), np.zeros((2, n))
    return [
        *(call(f, model, y) for f in (lds.log_likelihood, lds.filter, lds.smooth, lds.e_step)),
        call(lds.sample, key, model, num_steps=length),
        call(lds.sample_posterior, key, model, y),
        call(lds.initial_belief, model),
        call(lds.update, model, belief, y[0]),
        call(lds.predict, model, belief),
        call(lds.forecast, model, belief, num_steps=length),
        call(lds.steady_state, model),
        call(lds.discretize, model.transition, model.transition_cov, rng.random(length)),
        call(lds.m_step, model, stats),
        call(lds.em, model, y, grad=False, **STEPS),
        call(lds.fit, key, y, state_dim=n, grad=False, **STEPS),
        *(call(f, curved, y) for f in (nonlinear.log_likelihood, nonlinear.filter)),
        call(nonlinear.smooth, curved, y),
        call(nonlinear.sample, key, curved, num_steps=length),
        call(lqg.solve, steered, *costs),
        call(lqg.expected_cost, steered, gain, *costs),
        call(lqg.simulate, key, steered, gain, num_steps=length),
        call(lqg.act, gain, y[0, :1].repeat(n)),
    ]


def _near(target, state):
    return -((state - target) ** 2)


def particles(rng, key, length, is_small):
    world, y, pushes = gaussian()[0], rng.normal(size=40), rng.normal(size=40)
    size, aim = {"num_particles": length // 2}, Partial(_near, np.array(0.5))
    choice = key, world, aim, y, pushes[1:]
    return [
        *(call(f, key, world, y, **size) for f in (particle.filter, particle.log_likelihood)),
        call(particle.smooth, key, world.replace(transition_log_prob=None), y, **size),
        call(particle.next_state_posterior, key, world, y, pushes, **size),
        call(particle.expected_utility, *choice, candidates=3, **size),
        call(particle.best_action, *choice, candidates=3, grad=False, **size),
    ]


def plans(rng, key, length, is_small):
    size = 12 if is_small else length // 2
    model = random_mdp(rng, size, 5, width=None if is_small else 3, discount=0.97)
    policy, start = rng.dirichlet(np.ones(5), size), np.full(size, 1 / size)
    solvers = mdp.solve, mdp.value_iteration, mdp.policy_iteration, mdp.solve_average
    return [
        *(call(f, model) for f in solvers),
        call(mdp.backup, model, rng.normal(size=size)),
        *(call(f, model, policy) for f in (mdp.evaluate, mdp.evaluate_average)),
        call(mdp.occupancy, model, policy, start),
        call(mdp.solve_finite, model, horizon=30),
        call(mdp.evaluate_finite, model, policy, horizon=30),
    ]


def _last_prize(prizes, states):
    return prizes[states[-1]]


def decisions(rng, key, length, is_small):
    size = 3 if is_small else 10
    moves, sensors = rng.dirichlet(np.ones(size), (size, 3)), rng.dirichlet(np.ones(5), size)
    world = decision.World(np.full(size, 1 / size), moves, sensors)
    policy, utility = rng.dirichlet(np.ones(3), 5), rng.normal(size=size)
    log = rng.integers(5, size=length), rng.integers(3, size=length)
    choice, ahead = (world, utility, log[0], log[1][1:]), {"policy": policy, "horizon": 5}
    beliefs = decision.log_likelihood, decision.next_state_posterior, decision.state_posteriors
    stats = jax.tree.map(np.ones_like, like(decision.e_step, world, *log))
    prize = Partial(_last_prize, jnp.asarray(utility))
    sizes = {"num_states": size, "num_symbols": 5, "num_actions": 3}
    return [
        *(call(f, world, *log) for f in (*beliefs, decision.e_step)),
        call(decision.trajectory_log_prob, world, rng.integers(size, size=length), *log),
        call(decision.sample, key, world, policy, num_steps=length, grad=False),
        call(decision.sample_trajectories, key, world, *log, grad=False, **ahead),
        call(decision.expected_utility, *choice, **ahead),
        call(decision.best_action, *choice, grad=False, **ahead),
        call(decision.estimate_utility, key, world, prize, *choice[2:], num_samples=50, **ahead),
        call(decision.value_of_information, world, rng.normal(size=(size, 3))),
        call(decision.m_step, world, stats),
        call(decision.em, world, *log, **STEPS),
        call(decision.fit, key, *log, grad=False, **sizes, **STEPS),
    ]


def partial_plans(rng, key, length, is_small):
    size = 3 if is_small else 25
    moves, sensors = rng.dirichlet(np.full(size, 0.2), (size, 3)), rng.dirichlet(np.ones(4), size)
    belief, rewards = np.full(size, 1 / size), rng.normal(size=(size, 3))
    model = pomdp.POMDP(belief, moves, sensors, rewards, 0.9)
    plan = pomdp.qmdp(model)
    return [
        call(pomdp.update, model, belief, np.array(0), np.array(1)),
        call(pomdp.from_world, decision.World(belief, moves, sensors), rewards, np.array(0.9)),
        call(pomdp.solve, key, model, max_alphas=64),
        call(pomdp.solve_finite, model, horizon=2),
        call(pomdp.qmdp, model),
        call(pomdp.act, plan, belief, grad=False),
        call(pomdp.value, plan, belief),
        call(pomdp.simulate, key, model, plan, num_steps=20, num_episodes=length // 20),
    ]


def _damp(gains, key, observation):
    return jnp.tanh(gains @ observation)


def learning(rng, key, length, is_small):
    size = 6 if is_small else 70
    table = envs.from_mdp(random_mdp(rng, size, 3), np.full(size, 1 / size), max_steps=50)
    policy, x, steps = np.full((size, 3), 1 / 3), rng.normal(size=length), {"num_steps": length}
    swing, run = (key, envs.Pendulum(), Partial(_damp, -np.ones(3))), steps | {"grad": False}
    small = {"num_envs": 4, "rollout_length": 16} if is_small else {}
    deep = rl.reinforce, rl.actor_critic, rl.ppo, rl.dqn
    log = *rng.integers(size, size=(2, length)), rng.integers(3, size=length)
    log = log[0], log[2], x, log[1]
    belief = bayes.prior(size, 3)
    return [
        call(rl.lambda_returns, x, np.array(0.9), x**2, np.array(0.7)),
        call(rl.gae, x[1:], np.array(0.9), np.array(0.7), x**2),
        call(rl.rollout, *swing, **steps),
        call(rl.evaluate, *swing, num_episodes=length // 200),
        call(rl.reinforce_gradient, key, table, policy, num_episodes=length // 50, grad=False),
        *(call(agent, key, table, **run) for agent in (rl.q_learning, rl.sarsa, bayes.psrl)),
        call(rl.td, key, table, policy, **run),
        *(call(agent, key, envs.CartPole(), **run, **small) for agent in deep),
        call(rl.pathwise, key, envs.Pendulum(), **run, **small),
        call(bayes.explore, key, table, max_reward=4, **run),
        call(bayes.update, belief, *log),
        call(bayes.mean, belief, np.array(0.9)),
        call(bayes.sample, key, belief, np.array(0.9)),
        call(bayes.sample_noise, key, belief),
        call(bayes.plan, belief, np.array(0), horizon=2),
    ]


def _local_level(y, logs):
    return lds.log_likelihood(lds.LDS(0, 10, 1, jnp.exp(logs[0]), 1, jnp.exp(logs[1])), y)


def structured(rng, key, length, is_small):
    y = 0.5 * rng.normal(size=length).cumsum() + rng.normal(size=length)
    return [call(pj.maximize, Partial(_local_level, y), np.zeros(2), grad=False)]


def like(function, *arguments):
    """Zeros in the shape of a result, with nothing compiled."""
    return jax.tree.map(lambda x: np.zeros(x.shape), jax.eval_shape(function, *arguments))


def calls(length, is_small):
    """Name -> `Call`. `length` counts points or steps, and sets the number of states or samples."""
    groups = mixtures, chains, systems, particles, plans, decisions, partial_plans, learning
    rng, key = np.random.default_rng(length), jax.random.key(0)
    found = [row for group in (*groups, structured) for row in group(rng, key, length, is_small)]
    return {_name(row.function): row for row in found}


def _name(function):
    module = function.__module__.split(".")[1]
    return function.__name__ if module.startswith("_") else f"{module}.{function.__name__}"
