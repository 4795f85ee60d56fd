"""Single entries of large tables, inside a loop that XLA's CPU back end is to make one kernel."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from probjax._numerics.scan import entry, with_entry


def load[T](table: T, place: Array | int) -> T:
    """An entry of each array, taken as flat. An unsigned index is clamped on one side only."""
    return entry(jax.tree.map(jnp.ravel, table), jnp.asarray(place).astype(jnp.uint32))


def store(table: Array, place: Array, value: Array) -> Array:
    """A flat table with one entry changed."""
    return with_entry(table, value, place.astype(jnp.uint32))


def cell(table: Array, *index: Array | int) -> Array:
    """table[index], for a table that a loop changes: reshaped to be flat, it would be copied."""
    rest = table.shape[len(index) :]
    sizes = *[1] * len(index), *rest
    part = lax.dynamic_slice(table, _starts(table, index), sizes, allow_negative_indices=False)
    return part.reshape(rest)


def with_cell(table: Array, value: Array, *index: Array | int) -> Array:
    part = lax.optimization_barrier(value)[(None,) * len(index)]
    return lax.dynamic_update_slice(
        table, part, _starts(table, index), allow_negative_indices=False
    )


def _starts(table: Array, index: tuple[Array | int, ...]) -> list[Array]:
    return [jnp.asarray(i).astype(jnp.uint32) for i in (*index, *[0] * (table.ndim - len(index)))]


def after(earlier: Any, place: Array) -> Array:
    """The index `place`, made to depend on the array `earlier`.

    XLA leaves a loop as separate kernels, 30 times slower, if some that touch large tables could
    run side by side. This puts them in a row. XLA cannot see that the condition is always false;
    LLVM can, so it costs nothing.
    """
    first = lax.stop_gradient(jnp.asarray(earlier)[(0,) * jnp.ndim(earlier)]).astype(jnp.int32)
    return jnp.where(first | 1 == 0, 0, place)
