"""Reductions of whole arrays, for checks and stopping rules. They have no derivatives.

On a CPU, XLA stores the operand of an ordinary reduction and folds it in several slow kernels. One
with several operands stays a single vector loop, fused with whatever makes them. Across devices
that form would gather the whole array, so there the ordinary one is used.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from probjax._core.sharding import is_on_mesh


def everywhere(flags: Array) -> Array:
    """flags.all()"""
    if is_on_mesh(flags):
        return jnp.all(flags)
    first, second = _together([lax.bitwise_and] * 2, flags, [True, True])
    return first & second


def extremes(array: Array) -> tuple[Array, Array]:
    """array.min(), array.max(), for floats."""
    array = lax.stop_gradient(array)
    if is_on_mesh(array):
        return array.min(), array.max()
    lowest, highest = _together([lax.min, lax.max], array, [np.inf, -np.inf])
    return lowest, highest


def largest(array: Array) -> Array:
    """abs(array).max()"""
    lowest, highest = extremes(array)
    return jnp.maximum(jnp.abs(lowest), jnp.abs(highest))


def _together(combines: list[Callable], array: Array, starts: list[Any]) -> Sequence[Array]:
    def combine(firsts: list[Array], seconds: list[Array]) -> list[Array]:
        return [f(a, b) for f, a, b in zip(combines, firsts, seconds, strict=True)]

    flat = jnp.ravel(array)
    return lax.reduce([flat] * len(starts), [np.array(x, flat.dtype) for x in starts], combine, [0])
