"""Multi-step targets along a run of steps."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from probjax._core import checks
from probjax._core.arguments import Argument, Arguments
from probjax._core.arrays import as_array, as_floats
from probjax._core.kernel import kernel
from probjax._numerics.scan import scan


def _backward_sums(terms: Array, factors: Array) -> Array:
    """x[t] = terms[t] + factors[t] x[t + 1], with 0 after the last step."""

    def step(later: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        total = inputs[0] + inputs[1] * later
        return total, total

    if terms.ndim == 1:
        return scan(step, jnp.zeros_like(terms[0]), (terms, factors), reverse=True)
    return lax.scan(step, jnp.zeros_like(terms[0]), (terms, factors), reverse=True)[1]


def returns_along(rewards: Array, discounts: Array, next_values: Array, decay: Array) -> Array:
    """`lambda_returns` along the first axis, unchecked."""
    is_last = lax.broadcasted_iota(jnp.int32, rewards.shape, 0) == len(rewards) - 1
    decay = jnp.where(is_last, 0, decay)
    return _backward_sums(rewards + discounts * (1 - decay) * next_values, discounts * decay)


def _check_rewards(name: str, rewards: Array, _: Arguments) -> Array:
    if rewards.ndim != 1 or rewards.size == 0:
        raise checks.shape_error(name, rewards, "[T] with T at least 1")
    checks.require_finite(name, rewards)
    return rewards


def _per_step(name: str, array: Array, arguments: Arguments) -> Array:
    shape = arguments["rewards"].shape
    return jnp.broadcast_to(array, shape) if array.ndim == 0 else _series(name, array, arguments)


def _series(name: str, array: Array, arguments: Arguments) -> Array:
    checks.require_finite(name, array)
    return checks.with_shape(name, array, "T", arguments["rewards"].shape)


def _check_discounts(name: str, discounts: Array, arguments: Arguments) -> Array:
    checks.require(name, "be from -1 to 1", _is_signed_fraction, discounts)
    return _per_step(name, discounts, arguments)


def _is_signed_fraction(array: Array) -> Array:
    return jnp.abs(array) <= 1


def _check_decay(name: str, decay: Array, arguments: Arguments) -> Array:
    checks.require_fraction(name, decay)
    return _per_step(name, decay, arguments)


def _check_values(name: str, values: Array, arguments: Arguments) -> Array:
    if arguments["next_values"] is not None:
        return _series(name, values, arguments)
    if arguments["truncated"] is not None:
        raise ValueError(
            "truncated needs next_values: after a cut, the next value is another episode's"
        )
    checks.require_finite(name, values)
    return checks.with_shape(name, values, "T + 1", (len(arguments["rewards"]) + 1,))


_STEPS = {
    "rewards": Argument(as_floats, _check_rewards),
    "discounts": Argument(as_floats, _check_discounts),
    "trace_decay": Argument(as_floats, _check_decay),
    "next_values": Argument(as_floats, _series),
    "truncated": Argument(as_array, _series),
}


@kernel(**_STEPS)
def lambda_returns(
    rewards: Float[Array, " T"],
    discounts: Float[Array, " #T"],
    next_values: Float[Array, " T"],
    trace_decay: Float[Array, " #T"] | float = 1.0,
    *,
    truncated: Bool[Array, " T"] | None = None,
) -> Float[Array, " T"]:
    """G[t] = rewards[t] + discounts[t] ((1 - decay) next_values[t] + decay G[t + 1]).

    A discount is 0 where the episode ends, and may be negative where the turn passes to an
    opponent. The last step, and each `truncated` one, takes all of its next value.

    >>> lambda_returns([1, 1], 0.5, [4, 8], 0.5).tolist()
    [3.25, 5.0]
    """
    return returns_along(rewards, discounts, next_values, _unless_cut(trace_decay, truncated))


@kernel(values=Argument(as_floats, _check_values), **_STEPS)
def gae(
    rewards: Float[Array, " T"],
    discounts: Float[Array, " #T"],
    trace_decay: Float[Array, " #T"] | float,
    values: Float[Array, " T+1"] | Float[Array, " T"],
    *,
    next_values: Float[Array, " T"] | None = None,
    truncated: Bool[Array, " T"] | None = None,
) -> Float[Array, " T"]:
    """Generalised advantage estimates (Schulman et al., 2016): decaying sums of TD errors.

    `values` has an entry for the state after the last step too, unless `next_values` is given.
    That is needed if some episodes are `truncated`.

    >>> gae([1, 1], 0.5, 0.5, [2, 4, 8]).tolist()
    [1.25, 1.0]
    """
    if next_values is None:
        values, next_values = values[:-1], values[1:]
    errors = rewards + discounts * next_values - values
    return _backward_sums(errors, discounts * _unless_cut(trace_decay, truncated))


def _unless_cut(decay: Array | float, truncated: Array | None) -> Array:
    return jnp.where(False if truncated is None else truncated, 0, decay)
