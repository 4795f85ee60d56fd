"""The linear program behind exact pruning: is there a belief at which a vector beats all others?"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from probjax._core.batching import select
from probjax._numerics.linalg import dot

_PIVOTS_PER_STATE = 20
# In eps: the entries too small to pivot on, in each attempt. Ties need some such threshold, and
# huge penalties need none.
_THRESHOLDS = 8, 0, 1024
_CANCELLED, _ROUNDINGS = 4, 16


class Verdict(NamedTuple):
    """If `is_found`, every lead is positive at `belief`, which need not sum to 1. Otherwise, at
    every belief, the least lead is at most `excess @ belief`."""

    is_found: Array
    belief: Float[Array, " S"]
    excess: Float[Array, " S"]


def find_witness(leads: Float[Array, "S K"], counts: Bool[Array, " K"]) -> Verdict:
    """Each column that counts is a vector's lead over a rival. Either answer is checked against
    them, so rounding in the simplex method cannot make it wrong."""
    eps, leads = jnp.finfo(leads.dtype).eps, jnp.where(counts, leads, 0)
    # Only signs matter, so each row and each column may have its own unit.
    units = _inverse(jnp.abs(leads).max(1))
    relative = leads * units[:, None]
    scales = _inverse(jnp.abs(relative).max(0))

    def attempt(state: tuple[Verdict, Array]) -> tuple[Verdict, Array]:
        threshold = eps * jnp.asarray(_THRESHOLDS, leads.dtype)[state[1]]
        prices, amounts = _simplex(relative * scales, counts, threshold)
        belief, mixture = prices * units, amounts * scales / dot(amounts, scales)
        excess = dot(leads, mixture) - _ROUNDINGS * eps * dot(jnp.abs(leads), mixture)
        is_tighter = (excess * units).max() < (state[0].excess * units).max()
        is_found = jnp.where(counts, dot(belief, leads), jnp.inf).min() > 0
        return Verdict(is_found, belief, select(is_tighter, excess, state[0].excess)), state[1] + 1

    def is_open(state: tuple[Verdict, Array]) -> Array:
        return ~state[0].is_found & (state[0].excess > 0).any() & (state[1] < len(_THRESHOLDS))

    nearest = leads[:, jnp.where(counts, relative.max(0), jnp.inf).argmin()]
    start = Verdict(jnp.array(False), units, nearest), jnp.int32(0)
    return lax.while_loop(is_open, attempt, start)[0]


def _simplex(
    matrix: Float[Array, "S K"], counts: Bool[Array, " K"], threshold: Array
) -> tuple[Float[Array, " S"], Float[Array, " K"]]:
    """Maximise sum(y) with matrix @ y <= 1 and y >= 0. Returns the constraints' prices, and y.

    At a maximum, every column is positive under those prices. Without one, y is a ray, which mixes
    the columns into one that is nowhere positive.
    """
    (num_states, size), eps = matrix.shape, jnp.finfo(matrix.dtype).eps

    def choose(table: Array, sides: Array) -> tuple[Array, Array, Array]:
        """The column that enters and the row that leaves, and whether there is one of each."""
        column = table[-1].argmin()
        entries = table[:-1, column]
        blocks = entries > threshold * jnp.abs(entries).max()
        row = jnp.where(blocks, jnp.maximum(sides[:-1], 0) / entries, jnp.inf).argmin()
        return column, row, jnp.stack([table[-1, column] < -threshold, blocks.any()])

    def pivot(state: Any) -> Any:
        table, sides, basis, others, (column, row, _), number = state
        entries, is_row = table[:, column], jnp.arange(num_states + 1) == row

        def eliminated(table: Array) -> Array:
            line = table[row] / entries[row]
            rest = table - entries[:, None] * line
            rest = jnp.where(jnp.abs(rest) > _CANCELLED * eps * jnp.abs(table), rest, 0)
            return jnp.where(is_row[:, None], line, rest)

        # The leaving variable's column, a unit vector, takes the place of the entering one's.
        table = eliminated(jnp.where(jnp.arange(size) == column, is_row[:, None], table))
        sides = eliminated(sides[:, None])[:, 0]
        basis, others = basis.at[row].set(others[column]), others.at[column].set(basis[row])
        return table, sides, basis, others, choose(table, sides), number + 1

    # Variables from `size` on are the slacks. The last row of the table is the objective.
    table = jnp.concatenate([matrix, -counts[None].astype(matrix.dtype)])
    sides = jnp.ones(num_states + 1, matrix.dtype)
    labels = jnp.arange(size + num_states, dtype=jnp.int32)
    table, sides, basis, others, (column, _, (improves, is_blocked)), _ = lax.while_loop(
        lambda state: state[4][2].all() & (state[5] < _PIVOTS_PER_STATE * num_states),
        pivot,
        (table, sides, labels[size:], labels[:size], choose(table, sides), jnp.int32(0)),
    )

    is_ray, nothing = improves & ~is_blocked, jnp.zeros(len(labels), matrix.dtype)
    amounts = nothing.at[basis].set(jnp.where(is_ray, -table[:-1, column], sides[:-1]))
    amounts = amounts.at[others[column]].set(is_ray.astype(matrix.dtype))[:size]
    return jnp.maximum(nothing.at[others].set(table[-1])[size:], 0), jnp.maximum(amounts, 0)


def _inverse(sizes: Array) -> Array:
    return jnp.where(sizes > 0, 1 / sizes, 0)
