"""Drawing episodes from a world, and trajectories from its posterior."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, PRNGKeyArray

from probjax._core.arguments import count
from probjax._core.kernel import kernel
from probjax._numerics.chain import random_paths, run_filter
from probjax._numerics.drawing import pick, thresholds
from probjax._numerics.scan import scan, split_varying
from probjax.decision._arguments import HISTORY, POLICY, WORLD
from probjax.decision._future import draw_onwards, future_of
from probjax.decision._history import as_chain, infer, last_move, until
from probjax.decision._world import World, policy_at

# Draws are made in groups of about this many numbers, but enough at a time to fill a vector.
_GROUP_ENTRIES, _MIN_GROUP = 2**20, 16


@kernel(world=WORLD, policy=POLICY, num_steps=count(1))
def sample(
    key: PRNGKeyArray, world: World, policy: Float[Array, "*T O A"], num_steps: int
) -> tuple[Int[Array, " T"], Int[Array, " T"], Int[Array, " T"]]:
    """Log an episode under `policy`: its states, observations and actions.

    >>> stay_or_flip = World([1, 0], [[[1, 0], [0, 1]], [[0, 1], [1, 0]]], [[1, 0], [0, 1]])
    >>> [x.tolist() for x in sample(jax.random.key(0), stay_or_flip, [[0, 1], [1, 0]], 3)]
    [[0, 1, 1], [0, 1, 1], [1, 0, 0]]
    """
    world = until(world, num_steps)
    tables = world.emissions, policy_at(policy, slice(num_steps)), world.transitions
    varying, merge = split_varying(jax.tree.map(thresholds, tables), (2, 2, 3))
    # The state after the last action is not kept, so any transition will do there.
    varying = [x if len(x) == num_steps else jnp.concatenate([x, x[:1]]) for x in varying]
    first_key, key = jax.random.split(key)

    def step(state: Array, inputs: Any) -> tuple[Array, Any]:
        (emissions, policy, transitions), uniforms = merge(inputs[0]), inputs[1]
        observation = pick(emissions[state], uniforms[0])
        action = pick(policy[observation], uniforms[1])
        return pick(transitions[state, action], uniforms[2]), (state, observation, action)

    dtype = world.initial.dtype
    first = pick(thresholds(world.initial), jax.random.uniform(first_key, (), dtype))
    return scan(step, first, (varying, jax.random.uniform(key, (num_steps, 3), dtype)))


@kernel(horizon=count(0), num_samples=count(1), **HISTORY)
def sample_trajectories(
    key: PRNGKeyArray,
    world: World,
    observations: Int[Array, " t"],
    actions: Int[Array, " t"],
    *,
    policy: Float[Array, "*T O A"] | None = None,
    horizon: int = 0,
    num_samples: int = 1,
) -> Int[Array, "num_samples t+horizon"]:
    """Draw the observed states and `horizon` more, jointly, from their posterior.

    >>> stay_or_flip = World([0.5, 0.5], [[[1, 0], [0, 1]], [[0, 1], [1, 0]]], [[1, 0], [0, 1]])
    >>> sample_trajectories(jax.random.key(0), stay_or_flip, [-1, 0], [1, 1], horizon=1).tolist()
    [[1, 0, 1]]
    """
    length = len(observations)
    draw_past = past_sampler(world, observations, actions)
    if horizon == 0:
        return in_groups(lambda uniforms: draw_past(uniforms).T, key, world, length, num_samples)
    move = last_move(world, observations, actions) if length else world.initial
    draw_rest = future_sampler(world, policy, length, horizon)

    def draw(uniforms: Array) -> Array:
        return draw_rest(draw_past(uniforms[:length]), move, uniforms[length:]).T

    return in_groups(draw, key, world, length + horizon, num_samples)


def past_sampler(world: World, observations: Array, actions: Array) -> Callable[[Array], Array]:
    """The function from uniform numbers [t, N] to draws [t, N] of the observed states."""
    if len(observations) == 0:
        return lambda uniforms: uniforms.astype(jnp.int32)
    chain = lax.stop_gradient(as_chain(world, observations, actions))
    logs = infer(run_filter, chain, observations, "log_probs").log_probs
    return lambda uniforms: random_paths(chain, logs, uniforms)


def future_sampler(
    world: World, policy: Array | None, length: int, horizon: int
) -> Callable[[Array, Array, Array], Array]:
    """The function that extends paths [length, N], given the first move and uniforms [horizon, N].

    That move is a matrix or, if the paths are empty, the initial probabilities.
    """
    future = future_of(world, policy, length, horizon - 1)

    def extend(past: Array, move: Array, uniforms: Array) -> Array:
        bounds = thresholds(move)[past[-1]] if length else thresholds(move)
        following = draw_onwards(pick(bounds, uniforms[0, :, None]), future, uniforms[1:])
        return jnp.concatenate([past, following])

    return extend


def in_groups(
    draw: Callable[[Array], Array], key: PRNGKeyArray, world: World, length: int, number: int
) -> Array:
    """`number` results, where `draw` makes N of them from uniform numbers [length, N]."""
    num_groups = -(-number // max(_GROUP_ENTRIES // (length + len(world.initial)), _MIN_GROUP))
    shape = length, -(-number // num_groups)

    def group(key: PRNGKeyArray) -> Array:
        return draw(jax.random.uniform(key, shape, world.initial.dtype))

    return lax.collapse(lax.map(group, jax.random.split(key, num_groups)), 0, 2)[:number]
