"""Loops over long arrays, in the shapes that XLA compiles well."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from probjax._numerics.compensated import two_sum

Carry = TypeVar("Carry")
T = TypeVar("T")

# XLA's CPU back end compiles a loop into one kernel only while the arrays it slices are small.
_BLOCK_BYTES = 2**17
_MAX_BLOCK = 1024


def block_length(length: int, step_bytes: int, at_most: int = _MAX_BLOCK) -> int:
    """Steps per block, if the widest array takes `step_bytes` a step. Divisors avoid padding."""
    longest = max(16, min(at_most, _MAX_BLOCK, _BLOCK_BYTES // step_bytes))
    if length <= longest:
        return max(length, 1)
    divisors = (size for size in range(longest, longest // 2, -1) if length % size == 0)
    return next(divisors, -(-length // -(-length // longest)))


def scan_blocks(
    block: Callable[[Carry, Any], tuple[Carry, T]], init: Carry, xs: Any, length: int, size: int
) -> tuple[Carry, T]:
    """Scan a function of `size` steps at a time. The last block repeats the last input."""
    num_blocks = -(-length // size)

    def split(x: Array) -> Array:
        padding = jnp.repeat(x[-1:], num_blocks * size - length, axis=0)
        return jnp.concatenate([x, padding]).reshape(num_blocks, size, *x.shape[1:])

    def join(y: Array) -> Array:
        return y.reshape(num_blocks * size, *y.shape[2:])[:length]

    carry, ys = lax.scan(block, init, jax.tree.map(split, xs), num_blocks)
    return carry, jax.tree.map(join, ys)


def scan(step: Callable[[Carry, Any], tuple[Carry, T]], init: Carry, xs: Any) -> T:
    """The stacked outputs of `lax.scan`, computed in blocks so that the loop is one kernel."""
    leaves = jax.tree.leaves(xs)
    length = len(leaves[0])
    entries = max(x.size // max(length, 1) for x in leaves)
    size = block_length(length, max(entries, 1) * leaves[0].dtype.itemsize)
    return scan_blocks(lambda carry, x: lax.scan(step, carry, x), init, xs, length, size)[1]


def sum_chunks(function: Callable[[Any, Array], T], rows: Any, size: int) -> T:
    """Add up `function(chunk, is_new)` over chunks of at most `size` rows, copying no data.

    The last chunk overlaps the one before it; `is_new` is false for the rows seen twice.
    """
    length, size, num_chunks = _chunking(rows, size)

    @jax.checkpoint
    def term(index: Array) -> T:
        start, chunk = _chunk(rows, index, length, size)
        return function(chunk, jnp.arange(size) >= index * size - start)

    if num_chunks == 1:
        return function(rows, jnp.ones(length, bool))
    shapes, structure = jax.tree.flatten(jax.eval_shape(term, 0))
    zeros = [jnp.zeros(shape.shape, shape.dtype) for shape in shapes]

    def add(sums: Any, index: Array) -> tuple[Any, None]:
        totals, errors = zip(*map(two_sum, sums[0], jax.tree.leaves(term(index))), strict=True)
        return (list(totals), list(map(jnp.add, sums[1], errors))), None

    (totals, errors), _ = lax.scan(add, (zeros, zeros), jnp.arange(num_chunks))
    return structure.unflatten(
        jnp.where(jnp.isfinite(total), total + error, total)
        for total, error in zip(totals, errors, strict=True)
    )


def map_chunks(function: Callable[[Any], Array], rows: Any, size: int) -> Array:
    """Apply a function of each row alone to chunks of at most `size` rows."""
    length, size, num_chunks = _chunking(rows, size)
    if num_chunks == 1:
        return function(rows)
    parts = lax.map(
        jax.checkpoint(lambda index: function(_chunk(rows, index, length, size)[1])),
        jnp.arange(num_chunks),
    )
    overlap = num_chunks * size - length
    return jnp.concatenate([parts[:-1].reshape(-1, *parts.shape[2:]), parts[-1, overlap:]])


def _chunking(rows: Any, size: int) -> tuple[int, int, int]:
    length = len(jax.tree.leaves(rows)[0])
    num_chunks = max(1, -(-length // size))
    # Equal chunks keep the overlap small; whole vectors keep the kernels simple.
    return length, min(size, -(-length // (16 * num_chunks)) * 16), num_chunks


def _chunk(rows: Any, index: Array, length: int, size: int) -> tuple[Array, Any]:
    start = jnp.minimum(index * size, length - size)
    return start, jax.tree.map(
        lambda x: lax.dynamic_slice_in_dim(x, start, size, allow_negative_indices=False), rows
    )
