"""Single entries of large tables, inside a loop that XLA's CPU back end is to make one kernel."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from probjax._numerics.scan import entry, with_entry

T = TypeVar("T")


def load(table: T, place: Array | int) -> T:
    """An entry of each array, taken as flat. An unsigned index is clamped on one side only."""
    return entry(jax.tree.map(jnp.ravel, table), jnp.asarray(place).astype(jnp.uint32))


def store(table: Array, place: Array, value: Array) -> Array:
    """A flat table with one entry changed."""
    return with_entry(table, value, place.astype(jnp.uint32))


def after(earlier: Any, place: Array) -> Array:
    """The index `place`, made to depend on the array `earlier`.

    XLA leaves a loop as separate kernels, 30 times slower, if some that touch large tables could
    run side by side. This puts them in a row. XLA cannot see that the condition is always false;
    LLVM can, so it costs nothing.
    """
    first = lax.stop_gradient(jnp.ravel(earlier)[0]).astype(jnp.int32)
    return jnp.where(first | 1 == 0, 0, place)
