"""Work on the first `count` rows of a table of fixed size, at a cost that follows `count`."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from probjax._core.hardware import tuned
from probjax._numerics.linalg import dot
from probjax._numerics.scan import window, written

BLOCK = 64


def whole_blocks(size: int, block: int = BLOCK) -> int:
    return -(-size // block) * block


def each_block[T](count: Array, visit: Callable[[Array, T], T], state: T, block: int = BLOCK) -> T:
    """`state = visit(start, state)` for each block that has a row in use."""
    number = (count + block - 1) // block
    return lax.fori_loop(0, number, lambda i, state: visit(jnp.int32(i * block), state), state)


def places_of(flags: Bool[Array, " N"]) -> tuple[Int[Array, " N"], Int[Array, " N"], Array]:
    """The places of the flags that are set, then zeros; each one's rank; and their number."""
    ranks, places = jnp.cumsum(flags, dtype=jnp.int32) - 1, jnp.arange(len(flags), dtype=jnp.int32)
    first = jnp.zeros_like(places).at[jnp.where(flags, ranks, len(flags))].set(places, mode="drop")
    return first, ranks, ranks[-1] + 1


def best_among(
    alphas: Float[Array, "N S"],
    count: Array,
    beliefs: Float[Array, "R S"],
    is_allowed: Callable[[Array], Array] | None = None,
) -> tuple[Float[Array, " R"], Int[Array, " R"]]:
    """The largest value at each belief, and the last row of `alphas` that has it.

    `is_allowed(block of alphas)` may rule out pairs [its rows, R].
    """

    def search(size: int) -> tuple[Array, Array]:
        def compare(start: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
            start = jnp.minimum(start, len(alphas) - size)
            block = window(alphas, start, size)
            places = start + jnp.arange(size, dtype=jnp.int32)[:, None]
            counts = places < count if is_allowed is None else (places < count) & is_allowed(block)
            values = jnp.where(counts, dot(block, beliefs.T), -jnp.inf)
            top = values.max(0)
            place = jnp.where(values == top, places, 0).max(0)
            return jnp.maximum(top, best[0]), jnp.where(top >= best[0], place, best[1])

        return each_block(count, compare, _nothing_yet(len(beliefs), -jnp.inf, beliefs.dtype), size)

    return tuned(lambda tuning: min(tuning.alphas, len(alphas)), search)


def best_for_many(
    find: Callable[[Array], tuple[Array, Array]], count: Array, size: int, dtype: Any
) -> tuple[Float[Array, " R"], Int[Array, " R"]]:
    """`find(places)`, a `best_among`, for the first `count` of `size` places."""

    def search(block: int) -> tuple[Array, Array]:
        def visit(start: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
            places = jnp.minimum(start + jnp.arange(block, dtype=jnp.int32), size - 1)
            return written(best, find(places), start)

        start = _nothing_yet(whole_blocks(size, block), 0, dtype)
        values, rows = each_block(count, visit, start, block)
        return values[:size], rows[:size]

    return tuned(lambda tuning: min(tuning.beliefs, size), search)


def _nothing_yet(size: int, value: float, dtype: Any) -> tuple[Array, Array]:
    return jnp.full(size, value, dtype), jnp.zeros(size, jnp.int32)
