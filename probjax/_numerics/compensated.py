"""Sums and products that keep what rounding would lose."""

import jax.numpy as jnp
from jax import Array, lax

from probjax._numerics.linalg import fold

_GROUPS = 16


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded a + b, and its exact error (Knuth)."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def add_small(large: Array, small: Array) -> tuple[Array, Array]:
    """A cheaper `two_sum` (Dekker). If `small` is the larger, the error is only approximate."""
    total = large + small
    return total, small - (total - large)


def accumulate(running: tuple[Array, Array], term: Array) -> tuple[Array, Array]:
    """Add to a running total and its error, which `corrected` joins."""
    total, error = two_sum(running[0], term)
    return total, running[1] + error


def corrected(total: Array, error: Array) -> Array:
    """total + error. An infinite total has no error."""
    return jnp.where(jnp.isfinite(total), total + error, total)


def exact_products(a: Array, b: Array) -> list[Array]:
    """Four terms, largest first, that add up to a * b.

    Each is a product of half-length numbers, so it is exact whether or not the compiler fuses
    it with a later addition.
    """
    return [x * y for x in _halves(a) for y in _halves(b)]


def _halves(x: Array) -> tuple[Array, Array]:
    info = jnp.finfo(x.dtype)
    high = lax.reduce_precision(x, info.nexp, (info.nmant + 1) // 2 - 1)
    return high, x - high


def accurate_sum(terms: list[Array]) -> tuple[Array, Array]:
    """The sum of `terms` as a rounded value and a correction: twice the working precision."""
    total, correction = terms[0], jnp.zeros_like(terms[0])
    for term in terms[1:]:
        total, error = two_sum(total, term)
        correction += error
    return total, correction


def accurate_reduce(total: Array, correction: Array) -> tuple[Array, Array]:
    """Add up the pairs of `accurate_sum` along the last axis, keeping their precision."""

    def add(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        high, error = two_sum(a[0], b[0])
        return high, a[1] + b[1] + error

    pair, width = (total, correction), total.shape[-1]
    if width > _GROUPS:
        # XLA's own reduction of pairs is scalar code, so most of the work is written out.
        size = -(-width // _GROUPS)
        padding = [(0, 0)] * (total.ndim - 1) + [(0, size * _GROUPS - width)]
        pair = lax.optimization_barrier([jnp.pad(x, padding) for x in pair])
        groups = zip(*(jnp.split(x, _GROUPS, axis=-1) for x in pair), strict=True)
        pair = lax.optimization_barrier(fold(add, list(groups)))
    zero = jnp.zeros((), total.dtype)
    return lax.reduce(pair, (zero, zero), add, (total.ndim - 1,))


def accurate_depth(width: int) -> int:
    """The most additions that one term goes through in `accurate_reduce`."""
    return min(width, _GROUPS) + width // _GROUPS
