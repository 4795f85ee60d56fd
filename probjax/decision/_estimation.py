"""Expected utility by sampling, for any function of the whole trajectory."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial
from jaxtyping import Float, Int, PRNGKeyArray

from probjax._core import checks
from probjax._core.arguments import AS_GIVEN, count
from probjax._core.arrays import as_symbols
from probjax._core.kernel import kernel
from probjax._core.pytree import Pytree
from probjax._numerics.closures import opened
from probjax._numerics.linalg import unless_zero
from probjax.decision._arguments import HISTORY_BEFORE_CHOICE
from probjax.decision._future import future_of, move_probs
from probjax.decision._history import as_chain, joint_terms, safe_log
from probjax.decision._sampling import future_sampler, in_groups, past_sampler
from probjax.decision._world import World, transitions_at


class Estimate(Pytree):
    """The sampled expected utility of each action, and its standard error."""

    mean: Float[Array, " A"]
    standard_error: Float[Array, " A"]


def estimate_utility(
    key: PRNGKeyArray,
    world: World,
    utility_fn: Callable[[Int[Array, " t+horizon"]], Any],
    observations: Int[Array, " t"],
    actions: Int[Array, " t-1"] | tuple[int, ...] = (),
    *,
    policy: Float[Array, "*T O A"] | None = None,
    horizon: int = 1,
    num_samples: int = 10_000,
) -> Estimate:
    """Like `expected_utility`, for `utility_fn(states)`: a JAX function of the whole trajectory.

    All actions are tried on the same random numbers, so their differences are known better than
    the standard errors suggest. Derivatives in the world and the policy are estimates too.

    >>> stay_or_flip = World([1, 0], [[[1, 0], [0, 1]], [[0, 1], [1, 0]]], [[1, 0], [0, 1]])
    >>> estimate_utility(jax.random.key(0), stay_or_flip, lambda states: states.max(), [0])
    Estimate(mean=[0., 1.], standard_error=[0., 0.])
    """
    length = max(np.size(as_symbols("observations", observations)), 1)
    utility = _opened(utility_fn, length + count(1).convert("horizon", horizon).value)
    return _estimate(key, world, utility, observations, actions, policy, horizon, num_samples)


def _opened(utility_fn: Callable[[Array], Any], length: int) -> Partial:
    """Traced on every call, so that it is never stale. Equal programs share their compilation."""
    if not callable(utility_fn):
        raise TypeError(
            f"utility_fn must be a function of the states, not {type(utility_fn).__name__}: "
            "expected_utility takes a table"
        )

    def scalar(states: Array) -> Array:
        value = jnp.asarray(utility_fn(states))
        return checks.with_shape("utility_fn(states)", value, "", ())

    try:
        return opened(scalar, np.zeros(length, np.int32))
    except jax.errors.JAXTypeError as error:
        error.add_note("utility_fn is traced: use jnp.where for if, and jnp.asarray(table)[states]")
        raise


@kernel(
    utility=AS_GIVEN,
    horizon=count(1),
    num_samples=count(2),
    **HISTORY_BEFORE_CHOICE,
)
def _estimate(
    key: PRNGKeyArray,
    world: World,
    utility: Partial,
    observations: Array,
    actions: Any,
    policy: Array | None = None,
    horizon: int = 1,
    num_samples: int = 2,
) -> Estimate:
    length = len(observations)
    moves = transitions_at(world, length - 1).swapaxes(0, 1)
    draw_past = past_sampler(world, observations, actions)
    draw_rest = future_sampler(world, policy, length, horizon)

    chain, future = (
        as_chain(world, observations, actions),
        future_of(world, policy, length, horizon - 1),
    )

    def log_prob_of_rest(path: Array, move: Array) -> Array:
        total = safe_log(move[path[length - 1], path[length]])
        return total + safe_log(move_probs(future, path[length:])).sum() if future else total

    def draw(uniforms: Array) -> Array:
        """For each draw and action, the utility and the log probability, up to a constant."""
        past = draw_past(uniforms[:length])
        earlier = jax.vmap(joint_terms, (None, 1))(chain, past).sum(1)

        def try_action(move: Array) -> Array:
            paths = draw_rest(past, lax.stop_gradient(move), uniforms[length:])
            later = jax.vmap(log_prob_of_rest, (1, None))(paths, move)
            return jnp.stack([jax.vmap(utility, 1)(paths).astype(move.dtype), earlier + later])

        return lax.map(try_action, moves).T

    draws = in_groups(draw, key, world, length + horizon, num_samples)
    return _summary(draws[:, 0], draws[:, 1])


def _summary(draws: Float[Array, "N A"], log_probs: Float[Array, "N A"]) -> Estimate:
    """In units of the largest deviation from one draw, so that no sum or square loses range."""
    origin = lax.stop_gradient(jnp.where(jnp.isfinite(draws[0]), draws[0], 0))
    unit = lax.stop_gradient(jnp.abs(draws - origin).max(0))
    unit = jnp.where((unit > 0) & (unit < jnp.inf), unit, 1)
    scaled = (draws - origin) / unit
    variance = scaled.var(0, ddof=1) / len(draws)
    error = jnp.where(jnp.isnan(variance), jnp.nan, unless_zero(jnp.sqrt, variance))
    # Every weight is 1, with the derivative of its draw's probability.
    weights = jnp.exp(log_probs - lax.stop_gradient(log_probs))
    return Estimate(origin + unit * (weights * scaled).mean(0) / weights.mean(0), unit * error)
