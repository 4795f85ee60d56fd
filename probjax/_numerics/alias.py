"""Walker's alias method: a draw from a discrete distribution in constant time."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from probjax._core.pytree import Pytree
from probjax._numerics.scan import entry
from probjax._numerics.words import below

# A row's probability is shared out in up to 2 ** _BITS whole units, so that its sums are exact.
_BITS = 30


class AliasTable(Pytree):
    """Rows of B equally likely slots, each with a number of units, a label and an alias.

    A slot gives its label for that many of its units, and its alias for the rest. The three lie
    together, so that a draw waits for memory once.
    """

    slots: Int[Array, "... B 3"]

    @classmethod
    def of(cls, probs: Float[Array, "... B"]) -> AliasTable:
        """Labelled from 0 to B - 1. What has probability 0 is never drawn."""
        rows = jax.vmap(_shared_out)(probs.reshape(-1, probs.shape[-1]))
        return cls(rows.reshape(*probs.shape, 3))

    def relabelled(self, labels: Int[Array, "... B"]) -> AliasTable:
        labels = jnp.broadcast_to(labels, self.shape)
        aliases = jnp.take_along_axis(labels, self.slots[..., 2], -1)
        return AliasTable(jnp.stack([self.slots[..., 0], labels, aliases], -1))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.slots.shape[:-1]

    def draw(self, row: Array | int, word: Array) -> Array:
        """From one row, numbered as if the leading axes were flat."""
        width = self.shape[-1]
        place = (row * width + below(word, width)).astype(jnp.uint32)
        kept, label, alias = entry(self.slots.reshape(-1, 3), place)
        unit = (word * jnp.uint32(width) >> 32 - _slot_bits(width)).astype(jnp.int32)
        # Without the barrier, each use would read the table again.
        return lax.optimization_barrier(jnp.where(unit < kept, label, alias))


def _slot_bits(width: int) -> int:
    return _BITS - (width - 1).bit_length()


def _whole_shares(probs: Float[Array, " B"], total: int) -> Int[Array, " B"]:
    """Whole numbers that add up to `total`. Each is within 1 of its share, however rare, but for
    the largest, which makes up for the rounding in the sum of `probs`."""
    wholes, parts = jnp.divmod(probs * total, 1)
    carried = jnp.round(lax.cummax(jnp.where(parts > 0, parts.cumsum(), 0)))
    units = wholes.astype(jnp.int32) + jnp.diff(carried, prepend=0).astype(jnp.int32)
    largest = units.argmax()
    units = units.at[largest].add(jnp.maximum(total - units.sum(dtype=jnp.int32), -units[largest]))
    return jnp.diff(jnp.minimum(lax.cumsum(units), total), prepend=0)


def _shared_out(probs: Float[Array, " B"]) -> Int[Array, "B 3"]:
    """Lay the shortfalls of small entries end to end, and beside them the excesses of large ones.

    A shortfall is met whole by the excess at which it begins. A large entry that gives too much in
    this way has a shortfall of its own, which the next one meets.
    """
    width, full = len(probs), 2 ** _slot_bits(len(probs))
    units = _whole_shares(lax.stop_gradient(probs), width * full)
    is_large, gaps = units > full, jnp.maximum(full - units, 0)
    shortfalls = lax.cumsum(gaps)
    excesses = lax.cumsum(jnp.maximum(units - full, 0))
    givers = jnp.searchsorted(excesses, jnp.where(is_large, excesses, shortfalls - gaps), "right")
    given = shortfalls[jnp.searchsorted(shortfalls, excesses)]
    kept = jnp.where(is_large, full - (given - excesses), units)
    labels = jnp.arange(width, dtype=jnp.int32)
    return jnp.stack([kept, labels, jnp.minimum(givers, width - 1).astype(jnp.int32)], -1)
