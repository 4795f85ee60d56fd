"""Loops over long arrays, in the shapes that XLA compiles well."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from probjax._core.hardware import CHUNK_ENTRIES, tuned
from probjax._numerics.compensated import accumulate, corrected

# XLA's CPU back end compiles a loop into one kernel only while the arrays it slices are small.
_BLOCK_BYTES = 2**18
_MIN_BLOCK, _MAX_BLOCK = 128, 2048
_STORED_CARRIES = 4
_VECTOR = 16


def block_length(length: int, step_bytes: int, at_most: int = _MAX_BLOCK) -> int:
    """Steps per block, if the widest array in the loop takes `step_bytes` a step."""
    longest = max(_MIN_BLOCK, min(at_most, _MAX_BLOCK, _BLOCK_BYTES // step_bytes))
    return -(-length // -(-length // longest))


def scan[Carry, T](
    step: Callable[[Carry, Any], tuple[Carry, T]], init: Carry, xs: Any, *, reverse: bool = False
) -> T:
    """The stacked outputs of `lax.scan`, computed in blocks so that the loop is one kernel.

    The last block to run is filled up with steps on zeros, which must not give NaN.
    """
    leaves = jax.tree.leaves(xs)
    length = len(leaves[0])
    # What a step stores is taken to be a few times its carry.
    stored = _STORED_CARRIES * sum(
        jnp.result_type(x).itemsize * jnp.size(x) for x in jax.tree.leaves(init)
    )
    size = block_length(length, max(max(x.nbytes for x in leaves) // length, stored, 1))
    extra = -length % size
    first = extra if reverse else 0

    def split(x: Array) -> Array:
        padding = [(first, extra - first)] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, padding).reshape((length + extra) // size, size, *x.shape[1:])

    block = functools.partial(lax.scan, step, reverse=reverse)
    _, ys = lax.scan(block, init, jax.tree.map(split, xs), reverse=reverse)
    return jax.tree.map(lambda y: y.reshape(-1, *y.shape[2:])[first : first + length], ys)


class Blocks(NamedTuple):
    """`length` steps in blocks of `size`. The first block has what is left over, so its window
    runs on into the second."""

    length: int
    size: int

    @property
    def number(self) -> int:
        return -(-self.length // self.size)

    def span(self, index: Array) -> tuple[Array, Array]:
        """A block's first step, and how many steps it has."""
        stop = self.length - (self.number - 1 - index) * self.size
        start = jnp.maximum(stop - self.size, 0)
        return start, stop - start

    def read[T](self, xs: T, index: Array) -> T:
        return window(xs, self.span(index)[0], self.size)

    def write[T](self, ys: T, parts: T, index: Array) -> T:
        """`ys` with this block's steps taken from `parts`."""
        start, count = self.span(index)

        def write(y: Array, part: Array) -> Array:
            if self.length % self.size:
                is_own = (jnp.arange(self.size) < count).reshape(-1, *[1] * (y.ndim - 1))
                part = jnp.where(is_own, part, window(y, start, self.size))
            return written(y, part, start)

        return jax.tree.map(write, ys, parts)


def scan_blocks[Carry, T](
    block: Callable[[Carry, Any, Array], tuple[Carry, T]], init: Carry, xs: Any, size: int
) -> tuple[Carry, T]:
    """Scan a function of `size` steps at a time, copying no whole array. For forward use only.

    `block(carry, xs, count)` returns the carry after `count` steps, and outputs for `size`. Only
    the first block has a smaller count; the second overwrites its other outputs.
    """
    length = len(jax.tree.leaves(xs)[0])
    if length == size:
        return block(init, xs, jnp.int32(size))
    blocks = Blocks(length, size)
    # Tracing the block once serves both to learn its shapes and to run it.
    block = jax.jit(block)
    _, shapes = jax.eval_shape(block, init, window(xs, 0, size), jnp.int32(0))

    def advance(state: tuple[Carry, T], index: Array) -> tuple[tuple[Carry, T], None]:
        start, count = blocks.span(index)
        carry, parts = block(state[0], blocks.read(xs, index), count)
        ys = written(state[1], parts, start)
        return (carry, ys), None

    ys = jax.tree.map(lambda y: jnp.empty((length, *y.shape[1:]), y.dtype), shapes)
    return lax.scan(advance, (init, ys), jnp.arange(blocks.number, dtype=jnp.int32))[0]


def scan_some[Carry, T](
    step: Callable[[Carry, Any], tuple[Carry, T]],
    init: Carry,
    xs: Any,
    count: Array | int,
    *,
    reverse: bool = False,
    axis: int = 0,
) -> tuple[Carry, T]:
    """`lax.scan` over the first `count` steps of an axis; the other outputs are zero. For forward
    use only."""
    step = jax.jit(step)
    length = jax.tree.leaves(xs)[0].shape[axis]

    def advance(index: Array, state: tuple[Carry, T]) -> tuple[Carry, T]:
        index = count - 1 - index if reverse else index
        carry, parts = step(state[0], entry(xs, index, axis))
        return carry, with_entry(state[1], parts, index, axis)

    _, shapes = jax.eval_shape(step, init, entry(xs, 0, axis))
    ys = stacked_zeros(shapes, length, axis)
    return lax.fori_loop(jnp.int32(0), jnp.int32(count), advance, (init, ys))


def entry[T](xs: T, index: Array | int, axis: int = 0) -> T:
    """Each leaf at an index that is in range."""
    options = {"keepdims": False, "allow_negative_indices": False}
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index, axis % x.ndim, **options), xs)


def with_entry[T](ys: T, parts: T, index: Array, axis: int = 0) -> T:
    def write(y: Array, part: Array) -> Array:
        return lax.dynamic_update_index_in_dim(
            y, part, index, axis % y.ndim, allow_negative_indices=False
        )

    return jax.tree.map(write, ys, parts)


def stacked_zeros[T](shapes: T, length: int, axis: int = 0) -> T:
    def zeros(like: Any) -> Array:
        place = axis % (like.ndim + 1)
        return jnp.zeros((*like.shape[:place], length, *like.shape[place:]), like.dtype)

    return jax.tree.map(zeros, shapes)


def split_varying(tree: Any, ranks: Any) -> tuple[Any, Any]:
    """The leaves with a time axis, for a scan, and a function that puts one step's back."""
    leaves, structure = jax.tree.flatten(tree)
    has_time = [leaf.ndim > rank for leaf, rank in zip(leaves, jax.tree.leaves(ranks), strict=True)]

    def merge(varying: list[Array]) -> Any:
        entries = iter(varying)
        pairs = zip(leaves, has_time, strict=True)
        return structure.unflatten(next(entries) if timed else leaf for leaf, timed in pairs)

    return [leaf for leaf, timed in zip(leaves, has_time, strict=True) if timed], merge


def scan_rollout[Carry, T](
    step: Callable[[Carry, Any], tuple[Carry, T]], init: Carry, xs: Any
) -> Any:
    """`lax.scan` over an environment's steps, unrolled as far as suits the platform."""
    return tuned(lambda tuning: tuning.unroll, lambda n: lax.scan(step, init, xs, unroll=n))


def sum_chunks[T](
    function: Callable[[Any, Array], T], rows: Any, size: int, entries: int = CHUNK_ENTRIES
) -> T:
    """Add up `function(chunk, is_new)` over chunks of at most `size` rows, copying no data.

    The last chunk overlaps the one before it; `is_new` is false for the rows seen twice.
    A chunk's largest array has about so many `entries`.
    """
    length, size, num_chunks = _chunking(rows, size)

    def term(index: Array) -> T:
        start, chunk = _chunk(rows, index, length, size)
        return function(chunk, jnp.arange(size) >= index * size - start)

    def in_groups(at_once: int) -> T:
        def group(index: Array) -> T:
            terms = jax.vmap(term)(index * at_once + jnp.arange(at_once))
            return jax.tree.map(lambda x: x.sum(0, x.dtype), terms)

        return sum_terms(term if at_once == 1 else group, -(-num_chunks // at_once))

    if num_chunks == 1:
        return function(rows, jnp.ones(length, bool))
    return tuned(lambda tuning: tuning.at_once(num_chunks, entries), in_groups)


def sum_terms[T](term: Callable[[Array], T], number: int) -> T:
    """term(0) + ... + term(number - 1), with no more rounding or memory than one term has."""
    term = jax.checkpoint(term)
    shapes, structure = jax.tree.flatten(jax.eval_shape(term, 0))
    zeros = [jnp.zeros(shape.shape, shape.dtype) for shape in shapes]

    def add(sums: Any, index: Array) -> tuple[Any, None]:
        return list(map(accumulate, sums, jax.tree.leaves(term(index)), strict=True)), None

    sums, _ = lax.scan(add, [(zero, zero) for zero in zeros], jnp.arange(number))
    return structure.unflatten(corrected(*running) for running in sums)


def map_chunks(function: Callable[[Any], Array], rows: Any, size: int) -> Array:
    """Apply a function of each row alone to chunks of at most `size` rows, or groups of them."""
    num_chunks = _chunking(rows, size)[2]
    return tuned(
        lambda tuning: size * tuning.at_once(num_chunks, CHUNK_ENTRIES),
        functools.partial(_map_chunks, function, rows),
    )


def _map_chunks(function: Callable[[Any], Array], rows: Any, size: int) -> Array:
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
    # Whole vectors keep the kernels simple, and equal chunks keep the overlap small.
    num_chunks = max(1, -(-length // (size - size % _VECTOR)))
    if length <= size:
        return length, length, 1
    return length, -(-length // (_VECTOR * num_chunks)) * _VECTOR, num_chunks


def _chunk(rows: Any, index: Array, length: int, size: int) -> tuple[Array, Any]:
    start = jnp.minimum(index * size, length - size)
    return start, window(rows, start, size)


def window[T](xs: T, start: Array | int, size: int) -> T:
    """`size` rows of each array, from `start` on."""
    return jax.tree.map(
        lambda x: lax.dynamic_slice_in_dim(x, start, size, allow_negative_indices=False), xs
    )


def written[T](ys: T, parts: Any, start: Array) -> T:
    """Each array with the rows from `start` on replaced by its part."""

    def write(y: Array, part: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(y, part, start, 0, allow_negative_indices=False)

    return jax.tree.map(write, ys, parts)
