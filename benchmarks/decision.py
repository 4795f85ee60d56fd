"""Beliefs, expected utility and EM in finite worlds. dynamax sees an HMM with a matrix per step."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import probjax as pj
from benchmarks.harness import Run, Workload

EM_ITERS, SYMBOLS = 10, 20


def problem(size, num_actions, shape, seed=0):
    """A sticky world, a policy, and observations and actions of the given shape."""
    rng = np.random.default_rng(seed)
    moves = 0.8 * np.eye(size)[:, None] + 0.2 * rng.dirichlet(np.ones(size), (size, num_actions))
    world = pj.decision.World(np.full(size, 1 / size), moves, rng.dirichlet(np.ones(SYMBOLS), size))
    policy = jnp.asarray(rng.dirichlet(np.ones(num_actions), SYMBOLS))
    _, *log = pj.decision.sample(jax.random.key(seed), world, policy, int(np.prod(shape)))
    return world, policy, *(x.reshape(shape) for x in log)


def dynamax_pass(name, world, observations, actions):
    from dynamax import hidden_markov_model

    table, logs = world.transitions.swapaxes(0, 1), jnp.log(world.emissions).T[observations]
    return getattr(hidden_markov_model, name)(world.initial, table[actions[:-1]], logs)


def workload(ours, theirs, arguments, answer=lambda result: result, tolerance=1e-4):
    def dynamax():
        compiled = jax.jit(theirs)
        return Run(lambda: compiled(*arguments), lambda result: result)

    return Workload(ours, arguments, answer, {"dynamax": dynamax}, 2, tolerance)


def posteriors(size, num_actions, num_steps):
    world, _, *history = problem(size, num_actions, num_steps)

    def theirs(*arguments):
        return dynamax_pass("hmm_smoother", *arguments).smoothed_probs

    return workload(pj.decision.state_posteriors, theirs, (world, *history))


def many_posteriors(size, num_actions, shape):
    world, _, *histories = problem(size, num_actions, shape)

    def theirs(world, observations, actions):
        belief = dynamax_pass("hmm_filter", world, observations, actions).filtered_probs[-1]
        return belief @ world.transitions[:, actions[-1]]

    ours = jax.jit(jax.vmap(pj.decision.next_state_posterior, (None, 0, 0)))
    return workload(ours, jax.vmap(theirs, (None, 0, 0)), (world, *histories))


def utility(size, num_actions, num_steps, horizon, transform=lambda function: function):
    world, policy, observations, actions = problem(size, num_actions, num_steps)
    prizes = jnp.linspace(-1, 2, size)

    def ours(world, policy, observations, actions):
        return pj.decision.expected_utility(
            world, prizes, observations, actions[:-1], policy=policy, horizon=horizon
        )

    def theirs(world, policy, *history):
        belief = dynamax_pass("hmm_filter", world, *history).filtered_probs[-1]
        moves = jnp.einsum("sa,sat->st", world.emissions @ policy, world.transitions)
        values = jax.lax.fori_loop(1, horizon, lambda _, v: prizes + moves @ v, prizes)
        return belief @ (world.transitions @ values)

    return workload(
        jax.jit(transform(ours)), transform(theirs), (world, policy, observations, actions)
    )


def slope_in_emissions(function):
    def slope(world, *rest):
        return jax.grad(lambda world: function(world, *rest)[0])(world).emissions

    return slope


def em(size, num_actions, shape):
    log, start = problem(size, num_actions, shape)[2:], problem(size, num_actions, 1, seed=1)[0]

    def theirs(world, observations, actions):
        def improve(_, world):
            result = jax.vmap(partial(dynamax_pass, "hmm_smoother", world))(observations, actions)
            taken = jax.nn.one_hot(actions[:, :-1], num_actions)
            counts = pj.decision.World(
                result.smoothed_probs[:, 0].sum(0),
                jnp.einsum("bta,btij->iaj", taken, result.trans_probs),
                jnp.einsum(
                    "bts,bto->so", result.smoothed_probs, jax.nn.one_hot(observations, SYMBOLS)
                ),
            )
            return jax.tree.map(lambda x: x / x.sum(-1, keepdims=True), counts)

        return jax.lax.fori_loop(0, EM_ITERS, improve, world).transitions

    ours = partial(pj.decision.em, max_iters=EM_ITERS, tol=0)
    return workload(ours, theirs, (start, *log), lambda fit: fit.model.transitions, 1e-3)


WORKLOADS = {
    f"decision posteriors, S={size}, A={actions}, {steps:,} steps": partial(
        posteriors, size, actions, steps
    )
    for size, actions, steps in [(4, 3, 300), (4, 3, 100_000), (16, 12, 100_000), (64, 4, 10_000)]
} | {
    "decision expected utility, S=64, A=4, 1,000 steps and 100 ahead": partial(
        utility, 64, 4, 1000, 100
    ),
    "decision gradient of expected utility, S=16, A=4, 1,000 steps and 100 ahead": partial(
        utility, 16, 4, 1000, 100, slope_in_emissions
    ),
    "decision next state, S=8, A=3, vmap over 1,000 histories of 100 steps": partial(
        many_posteriors, 8, 3, (1000, 100)
    ),
    "decision EM, S=8, A=3, 500 episodes of 100 steps": partial(em, 8, 3, (500, 100)),
}
