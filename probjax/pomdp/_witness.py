"""The linear program behind exact pruning: is there a belief at which a vector beats all others?"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from probjax._numerics.linalg import dot

_PIVOTS_PER_STATE = 20


def find_witness(
    leads: Float[Array, "S K"], counts: Bool[Array, " K"]
) -> tuple[Float[Array, " S"], Array]:
    """A belief at which the columns that count are all positive, if there is one, and a number
    that their least does not exceed at any belief.

    The simplex method maximises sum(y) with leads @ y <= 1 and y >= 0. If that has a maximum,
    the prices of its constraints are such a belief. If not, its ray mixes the columns into one
    that is nowhere positive. The caller checks the first, and the bound is computed from the
    second, so rounding in the pivots makes neither wrong.
    """
    num_states, size = leads.shape
    eps = jnp.finfo(leads.dtype).eps
    scales = jnp.where(counts, jnp.abs(leads).max(0), 0)
    scales = jnp.where(scales > 0, 1 / scales, 0)
    plainly = jnp.where(counts, leads.max(0), jnp.inf).min()

    def choose(table: Array, sides: Array) -> tuple[Array, Array, Array]:
        """The column that enters and the row that leaves, and whether there is one of each."""
        column = table[-1].argmin()
        entries = table[:-1, column]
        blocks = entries > 8 * eps * jnp.abs(entries).max()
        row = jnp.where(blocks, jnp.maximum(sides[:-1], 0) / entries, jnp.inf).argmin()
        return column, row, jnp.stack([table[-1, column] < -8 * eps, blocks.any()])

    def pivot(state: Any) -> Any:
        table, sides, basis, others, (column, row, _), number = state
        factors = table[:, column] / table[row, column]
        factors = factors.at[row].set(1 - 1 / table[row, column])
        # The leaving variable's column, a unit vector, takes the place of the entering one's.
        unit = (jnp.arange(num_states + 1) == row).astype(table.dtype)
        is_column = jnp.arange(size) == column
        line = jnp.where(is_column, 1, table[row])
        table = jnp.where(is_column, unit[:, None], table)
        table = jnp.where(
            unit[:, None] > 0, line / state[0][row, column], table - factors[:, None] * line
        )
        sides = jnp.where(
            unit > 0, sides[row] / state[0][row, column], sides - factors * sides[row]
        )
        basis, others = basis.at[row].set(others[column]), others.at[column].set(basis[row])
        return table, sides, basis, others, choose(table, sides), number + 1

    # Variables from `size` on are the slacks. The last row of the table is the objective.
    table = jnp.concatenate([leads * scales, -counts[None].astype(leads.dtype)])
    sides = jnp.ones(num_states + 1, leads.dtype)
    labels = jnp.arange(size + num_states, dtype=jnp.int32)
    table, sides, basis, others, (column, _, (improves, is_blocked)), _ = lax.while_loop(
        lambda state: (
            state[4][2].all() & (state[5] < _PIVOTS_PER_STATE * num_states) & (plainly > 0)
        ),
        pivot,
        (table, sides, labels[size:], labels[:size], choose(table, sides), jnp.int32(0)),
    )

    is_ray, nothing = improves & ~is_blocked, jnp.zeros(len(labels), leads.dtype)
    amounts = nothing.at[basis].set(jnp.where(is_ray, -table[:-1, column], sides[:-1]))
    mixture = jnp.maximum(amounts.at[others[column]].set(is_ray * 1.0)[:size], 0) * scales
    bound = jnp.where(mixture.sum() > 0, dot(leads, mixture).max() / mixture.sum(), jnp.inf)
    prices = jnp.maximum(nothing.at[others].set(table[-1])[size:], 0)
    return prices, jnp.fmin(bound, plainly)
