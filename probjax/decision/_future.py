"""The steps to come, in which the policy acts on observations that have not been made yet."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from probjax._numerics.drawing import pick, thresholds
from probjax._numerics.scan import scan, split_varying
from probjax.decision._world import World, emissions_at, policy_at, transitions_at


class Future(NamedTuple):
    """An MDP under a fixed policy, in which the observations are summed out.

    Attributes:
        weights: the probability of each action in each state, sum over o of g(o | s) pi(a | o).
    """

    transitions: Float[Array, "*T S A S"]
    weights: Float[Array, "*T S A"]


def future_of(world: World, policy: Array | None, start: int, num_moves: int) -> Future | None:
    """The moves from step `start` on, or None if there are none."""
    if num_moves == 0:
        return None
    if policy is None:
        raise ValueError(f"policy must be given to choose the actions from step {start} on")
    steps = slice(start, start + num_moves)
    weights = emissions_at(world, steps) @ policy_at(policy, steps)
    return Future(transitions_at(world, steps), weights)


def forecast(belief: Float[Array, " S"], future: Future | None, length: int) -> Float[Array, "T S"]:
    """`belief`, and the probabilities of the states after it."""
    if future is None:
        return belief[None]

    def move(belief: Array, matrix: Array, _: Array) -> Array:
        return (belief[:, None] * matrix).sum(0)

    probs = _follow(future, lambda matrix: matrix, move, belief, jnp.zeros(length - 1, bool))
    return probs / lax.stop_gradient(probs.sum(1, keepdims=True))


def draw_onwards(
    states: Int[Array, " N"], future: Future | None, uniforms: Float[Array, "T-1 N"]
) -> Int[Array, "T N"]:
    """`states`, and a draw of the states after each."""
    if future is None:
        return states[None]

    def move(states: Array, bounds: Array, uniforms: Array) -> Array:
        return pick(bounds[states], uniforms[:, None])

    return _follow(lax.stop_gradient(future), thresholds, move, states, uniforms)


def move_probs(future: Future, states: Int[Array, " T"]) -> Float[Array, " T-1"]:
    """The probability of each move along a path."""
    here, there, steps = states[:-1], states[1:], jnp.arange(len(states) - 1)
    transitions, weights = future
    weights = weights[here] if weights.ndim == 2 else weights[steps, here]
    probs = (
        transitions[here, :, there] if transitions.ndim == 3 else transitions[steps, here, :, there]
    )
    return (weights * probs).sum(1)


def _follow(
    future: Future,
    prepare: Callable[[Array], Array],
    move: Callable[[Array, Array, Array], Array],
    start: Array,
    xs: Array,
) -> Array:
    """`start`, and the results of `move(last result, prepare(the step's matrix), x)`."""
    varying, merge = split_varying(future, (3, 2))

    def prepared(entries: list[Array]) -> Array:
        transitions, weights = merge(entries)
        return prepare((weights[:, :, None] * transitions).sum(1))

    constant = None if varying else prepared([])

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def step(last: Array, inputs: Any) -> tuple[Array, Array]:
        following = move(last, prepared(inputs[0]) if constant is None else constant, inputs[1])
        return following, following

    return jnp.concatenate([start[None], scan(step, start, (varying, xs))])
