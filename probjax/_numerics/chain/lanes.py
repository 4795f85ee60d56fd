"""Stretches of a long sequence run side by side, as the lanes of a vector.

A chain forgets its start. So each lane first runs from a guess, and then again from where the lane
before it ended, but only until the two runs agree.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from probjax._core.batching import all_in_batch
from probjax._numerics.chain.problem import Chain
from probjax._numerics.scan import entry, scan_some, stacked_zeros, with_entry

_MIN_LANE_STEPS, _MIN_LANES, _MAX_LANES = 256, 8, 64
# A block is long enough to hide its fixed costs, and small enough to stay in cache.
_BLOCK_POINTS, _BLOCK_ENTRIES, _MIN_BLOCK_STEPS = 2048, 2**15, 16
_MIN_BLOCKS, _MAX_ROUNDS = 4, 8
# Two runs agree when their messages are within this many roundings.
AGREEMENT_ROUNDINGS = 16


class Steps(NamedTuple):
    """One block's inputs. `transition` is None unless it varies: then matrices, or choices."""

    rows: Array
    weights: Array
    cuts: Array
    transition: Array | None


class Lanes(NamedTuple):
    """`length` steps as [blocks, steps, lanes], filled up at the end with steps of no weight."""

    length: int
    blocks: int
    steps: int
    lanes: int

    def split(self, x: Array, fill: Any = None) -> Array:
        """[T, ...] -> [blocks, steps, lanes, ...]. By default the first entry fills the end."""
        extra = self.blocks * self.steps * self.lanes - self.length
        filler = jnp.full((extra, *x.shape[1:]), x[0] if fill is None else fill, x.dtype)
        x = jnp.concatenate([x, filler]).reshape(self.lanes, self.blocks, self.steps, *x.shape[1:])
        return jnp.moveaxis(x, 0, 2)

    def join(self, x: Array) -> Array:
        """[blocks, ..., steps, lanes] -> [T, ...]."""
        return jnp.moveaxis(x, (-1, -2), (0, 2)).reshape(-1, *x.shape[1:-2])[: self.length]

    def spread(self, x: Array) -> Array:
        """[T, ...] -> [blocks, ..., steps, lanes], which `join` undoes."""
        return jnp.moveaxis(self.split(x), (1, 2), (-2, -1))

    def inputs(self, chain: Chain) -> Steps:
        weights, cuts = chain.timeline()
        varying = chain.transition if chain.has_matrix_per_step else chain.choices
        transition = None if varying is None else self.spread(varying)
        return Steps(
            self.split(chain.rows), self.split(weights, 0), self.split(cuts, True), transition
        )


def lanes_for(chain: Chain, *, single: bool = False) -> Lanes:
    length = len(chain.rows)
    lanes = min(length // _MIN_LANE_STEPS // _MIN_LANES * _MIN_LANES, _MAX_LANES)
    if single or lanes == 0 or chain.has_matrix_per_step:
        lanes = 1
    steps = max(min(_BLOCK_POINTS, _BLOCK_ENTRIES // len(chain.initial)) // lanes, _MIN_BLOCK_STEPS)
    # Lanes are compared between blocks, so the second round takes at least one.
    blocks = max(-(-length // (lanes * steps)), 1 if lanes == 1 else _MIN_BLOCKS)
    return Lanes(length, blocks, -(-length // (lanes * blocks)), lanes)


def flat_rows(block: Steps) -> Array:
    return block.rows.reshape(-1, *block.rows.shape[2:])


def walk[T](
    step: Callable[[Any, Any], tuple[Any, T]], carry: Any, xs: Any, *, reverse: bool = False
) -> tuple[Any, T]:
    """Scan the steps of a block, whose arrays are [..., steps, lanes]."""
    return scan_some(step, carry, xs, jax.tree.leaves(xs)[0].shape[-2], reverse=reverse, axis=-2)


def sweep[T](
    block: Callable[[Array, Any], tuple[Array, T]],
    start: Array,
    xs: Any,
    agree: Callable[[Array, Array], Array],
    *,
    reverse: bool = False,
) -> tuple[T, Array]:
    """The stacked outputs of `block(message[..., lanes], x)`, and whether the lanes joined up.

    `start` holds the true message for the lane that runs first, and guesses for the others.
    """
    num_blocks, num_lanes = len(jax.tree.leaves(xs)[0]), start.shape[-1]
    if num_lanes == 1:
        return lax.scan(block, start, xs, reverse=reverse)[1], jnp.array(True)
    block = jax.jit(block)
    shapes = jax.eval_shape(block, start, entry(xs, 0))
    is_first = jnp.arange(num_lanes) == (num_lanes - 1 if reverse else 0)

    def advance(state: Any) -> Any:
        turn, _, message, stored = state
        place = turn % num_blocks
        index = num_blocks - 1 - place if reverse else place
        message, outputs = block(message, entry(xs, index))
        joined = (turn >= num_blocks) & all_in_batch(agree(message, entry(stored[0], index)).all())
        stored = with_entry(stored, (message, outputs), index)
        handed_on = jnp.where(is_first, start, jnp.roll(message, -1 if reverse else 1, axis=-1))
        return turn + 1, joined, jnp.where(place == num_blocks - 1, handed_on, message), stored

    _, joined, _, (_, outputs) = lax.while_loop(
        lambda state: ~state[1] & (state[0] < _MAX_ROUNDS * num_blocks),
        advance,
        (jnp.int32(0), jnp.array(False), start, stacked_zeros(shapes, num_blocks)),
    )
    # After as many rounds as there are lanes, each has run from its true start.
    return outputs, joined | (num_lanes <= _MAX_ROUNDS)
