"""Value iteration for agents that plan many times: from the last values, and only as far as acting
needs. Tables are [A, S] here."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from probjax._core import checks
from probjax._core.arguments import FRACTION, Argument, Arguments
from probjax._numerics.linalg import fold, larger

# Shares of a typical reward per step: enough to act on, and enough for the policy to return.
ROUGH, FINE = 0.3, 1e-3
_MOST_SWEEPS = {ROUGH: 500, FINE: 5000}


def best(q_values: Float[Array, "A S"]) -> Float[Array, " S"]:
    return fold(larger, q_values)


def best_action(q_values: Float[Array, "A S"], values: Float[Array, " S"]) -> Int[Array, " S"]:
    """The first that attains `values`."""
    last = len(q_values) - 1
    actions = jnp.arange(last + 1, dtype=jnp.int32)[:, None]
    return fold(jnp.minimum, jnp.where(q_values >= values, actions, last))


def settled(
    backup: Callable[[Array], Array],
    bounded: Callable[[Array], Array],
    values: Float[Array, " S"],
    matters: Bool[Array, " S"],
    discount: Array,
    share: float,
    *,
    with_level: bool,
) -> tuple[Float[Array, " S"], Int[Array, " S"]]:
    """Repeat values = bounded(max of backup(values)), and return the values and their policy.

    Sweeps stop when the range of their changes is small, beside both the reward per step and the
    spread of the values in the states that matter. `with_level` counts a change that is common to
    all states too.
    """
    weights = matters / jnp.maximum(matters.sum(dtype=values.dtype), 1)
    rounding = 8 * jnp.finfo(values.dtype).eps

    def sweep(state: Any) -> Any:
        old, _, number, _ = state
        q_values = lax.optimization_barrier(backup(old))
        new = lax.optimization_barrier(bounded(best(q_values)))
        change, size, centre = new - old, jnp.abs(new), weights * old
        top, bottom, size, centre = _reduced(change, weights * size, centre)
        if with_level:
            top, bottom = larger(top, 0 * top), -larger(-bottom, 0 * top)
        spread = (weights * jnp.abs(old - centre)).sum()
        tolerance = share * jnp.minimum((1 - discount) * size, spread / 3) + rounding * size
        return new, q_values, number + 1, top - bottom > tolerance

    start = values, jnp.zeros_like(backup(values)), 0, jnp.array(True)
    values, q_values, *_ = lax.while_loop(
        lambda state: state[3] & (state[2] < _MOST_SWEEPS[share]), sweep, start
    )
    return values, best_action(q_values, best(q_values))


def induced(
    backup: Callable[[Array], Array],
    bounded: Callable[[Array, Array], Array],
    last: Float[Array, " S"],
    horizon: int,
) -> Int[Array, "H S"]:
    """Backward induction from `last`. `bounded(values, steps left)` follows each backup."""

    def step(values: Array, left: Array) -> tuple[Array, Array]:
        q_values = lax.optimization_barrier(backup(values))
        values = best(q_values)
        return bounded(values, left), best_action(q_values, values)

    return lax.scan(step, last, jnp.arange(horizon, 0, -1, dtype=jnp.int32), reverse=True)[1]


def stationary(policy: Int[Array, "H S"], earliest: Int[Array, " S"]) -> Int[Array, " S"]:
    """In each state, the action for the earliest step of an episode that the agent was there."""
    return jnp.take_along_axis(policy, jnp.where(earliest < len(policy), earliest, 0)[None], 0)[0]


def _reduced(change: Array, *terms: Array) -> tuple[Array, ...]:
    """The largest and the smallest change, and the sum of each term, in one pass."""

    def combine(a: tuple[Array, ...], b: tuple[Array, ...]) -> tuple[Array, ...]:
        return lax.max(a[0], b[0]), lax.min(a[1], b[1]), *map(lax.add, a[2:], b[2:], strict=True)

    starts = [jnp.asarray(x, change.dtype) for x in (-jnp.inf, jnp.inf, *[0] * len(terms))]
    return lax.reduce(lax.stop_gradient((change, change, *terms)), tuple(starts), combine, (0,))


def _is_below_one(discount: Array) -> Array:
    return discount < 1


def _check_discount(name: str, discount: Array, arguments: Arguments) -> Array:
    checks.require(name, "be below 1 in a task without a horizon", _is_below_one, discount)
    return FRACTION.check(name, discount, arguments)


DISCOUNT_BELOW_ONE = Argument(FRACTION.convert, _check_discount)
