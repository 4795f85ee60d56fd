"""What a history says about the states, past and future."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from probjax._core import checks
from probjax._core.arguments import count
from probjax._core.kernel import kernel
from probjax._numerics.chain import likelihood, run_filter, run_smoother
from probjax._numerics.fixed_point import known_value
from probjax.decision._arguments import HISTORY, STATES
from probjax.decision._future import forecast, future_of, move_probs
from probjax.decision._history import as_chain, infer, joint_terms, last_belief, last_move, safe_log
from probjax.decision._world import World

_STEP_ROUNDINGS = 4


@kernel(**HISTORY)
def log_likelihood(
    world: World, observations: Int[Array, " t"], actions: Int[Array, " t"]
) -> Float[Array, ""]:
    """log p(observations | actions), which is -inf if the world rules them out.

    >>> stay_or_flip = World([1, 0], [[[1, 0], [0, 1]], [[0, 1], [1, 0]]], [[1, 0], [0, 1]])
    >>> [log_likelihood(stay_or_flip, [0, 1], [action]).item() for action in (0, 1)]
    [-inf, 0.0]
    """
    if len(observations) == 0:
        return jnp.zeros((), world.initial.dtype)
    return likelihood(as_chain(world, observations, actions), None)


@kernel(**HISTORY)
def next_state_posterior(
    world: World, observations: Int[Array, " t"], actions: Int[Array, " t"]
) -> Float[Array, " S"]:
    """The probabilities of the state that the last action leads to.

    h[0] = initial, and h[t+1](s') is proportional to sum over s of f(s' | s, a) g(o | s) h[t](s).

    >>> stay_or_flip = [[[1, 0], [0, 1]], [[0, 1], [1, 0]]]
    >>> world = World([0.5, 0.5], stay_or_flip, [[0.75, 0.25], [0.25, 0.75]])
    >>> next_state_posterior(world, [0], [1]).tolist()
    [0.25, 0.75]
    """
    if len(observations) == 0:
        return world.initial
    probs = last_belief(world, observations, actions) @ last_move(world, observations, actions)
    return probs / probs.sum()


@kernel(horizon=count(0), **HISTORY)
def state_posteriors(
    world: World,
    observations: Int[Array, " t"],
    actions: Int[Array, " t"],
    *,
    policy: Float[Array, "*T O A"] | None = None,
    horizon: int = 0,
) -> Float[Array, "t+horizon S"]:
    """The probabilities of each observed state and of `horizon` more, given the whole history.

    `policy` chooses the actions after the given ones, so it is needed from a horizon of 2 on.

    >>> stay_or_flip = [[[1, 0], [0, 1]], [[0, 1], [1, 0]]]
    >>> world = World([0.5, 0.5], stay_or_flip, [[0.75, 0.25], [0.25, 0.75]])
    >>> state_posteriors(world, [-1, 0], [1, 0], horizon=1).tolist()
    [[0.25, 0.75], [0.75, 0.25], [0.75, 0.25]]
    """
    length, past = len(observations), world.initial[None][:0]
    if length:
        chain = as_chain(world, observations, actions)
        past = infer(run_smoother, chain, observations, "probs").probs
    if horizon == 0:
        return past
    belief = past[-1] @ last_move(world, observations, actions) if length else world.initial
    future = future_of(world, policy, length, horizon - 1)
    return jnp.concatenate([past, forecast(belief, future, horizon)])


@kernel(states=STATES, **HISTORY)
def trajectory_log_prob(
    world: World,
    states: Int[Array, " t+horizon"],
    observations: Int[Array, " t"],
    actions: Int[Array, " t"],
    *,
    policy: Float[Array, "*T O A"] | None = None,
) -> Float[Array, ""]:
    """log p(states | observations, actions), for the observed states and any number after them.

    >>> stay_or_flip = [[[1, 0], [0, 1]], [[0, 1], [1, 0]]]
    >>> world = World([0.5, 0.5], stay_or_flip, [[0.75, 0.25], [0.25, 0.75]])
    >>> round(jnp.exp(trajectory_log_prob(world, [0, 1], [0], [1])).item(), 3)
    0.75
    """
    length = len(observations)
    if len(states) < length:
        raise checks.shape_error(
            "states", states, f"({length},) or longer: one for each observation"
        )
    if length:
        total = _log_prob_of_past(world, states[:length], observations, actions)
    else:
        total = safe_log(world.initial[states[:1]]).sum()
    if len(states) > length > 0:
        total += safe_log(
            last_move(world, observations, actions)[states[length - 1], states[length]]
        )
    if future := future_of(world, policy, length, max(len(states) - length - 1, 0)):
        total += safe_log(move_probs(future, states[length:])).sum()
    return total


def _log_prob_of_past(world: World, states: Array, observations: Array, actions: Array) -> Array:
    """log p(states, observations) - log p(observations), with none of the two totals' rounding."""
    chain, steps = as_chain(world, observations, actions), jnp.arange(len(states))
    choices, joint = jnp.asarray(chain.choices)[:-1], joint_terms(chain, states)

    fixed = lax.stop_gradient(chain)
    filtered = infer(run_filter, fixed, observations, "log_probs")
    difference = (joint - filtered.terms).sum()
    # The product of each state's probability given the next has no cancellation, but is wrong
    # if the filter has dropped a state that it found negligible.
    moves = jnp.pad(jnp.log(fixed.transition[choices, :, states[1:]]), ((0, 1), (0, 0)))
    product = jax.nn.log_softmax(filtered.log_probs + moves)[steps, states].sum()
    rounding = _STEP_ROUNDINGS * jnp.finfo(joint.dtype).eps * (1 - joint - filtered.terms).sum()
    value = jnp.where(jnp.abs(product - difference) < rounding, product, difference)

    def from_totals(parts: Any) -> Array:
        return parts[0].sum() - likelihood(parts[1], None)

    return known_value(from_totals, lax.stop_gradient(value), (joint, chain))
