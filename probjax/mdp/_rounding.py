"""How much rounding a backup holds, and a backup with almost none."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from probjax._core.hardware import Tuning, tuned
from probjax._core.sharding import layout_of
from probjax._numerics.compensated import (
    accurate_depth,
    accurate_reduce,
    accurate_sum,
    exact_products,
)
from probjax._numerics.scan import window
from probjax.mdp._bellman import Problem
from probjax.mdp._dynamics import take

# An action this many temperatures behind has a weight below float64's precision.
_NEGLIGIBLE = 40


def unit_roundoff(array: Array) -> float:
    """The largest relative error of one operation."""
    return float(jnp.finfo(array.dtype).eps) / 2


def sum_roundoff(problem: Problem) -> float:
    """The most that a sum over successors is off, in any order, relative to its terms' sizes."""
    num_terms = 1 if problem.is_game else problem.dynamics.probs.shape[2]
    return (num_terms + 3) * unit_roundoff(problem.rewards) * 1.01


def soft_error(problem: Problem) -> Array | float:
    """The most that a soft maximum adds to the rounding of the hard one."""
    if problem.temperature is None:
        return 0
    # Its sum, its exponentials and logarithm, and the rounding of actions that trail the best.
    num_operations = len(problem.rewards) + 10 + 20 * math.log(len(problem.rewards))
    return num_operations * unit_roundoff(problem.rewards) * problem.temperature


def contention(problem: Problem) -> Array | float:
    """How far an action can trail the best and still count."""
    return 0 if problem.temperature is None else _NEGLIGIBLE * problem.temperature


def reward_errors(problem: Problem) -> Float[Array, "A S"] | None:
    """The most that each expected reward is off; None if they were given, and so are exact."""
    if problem.payments is None or problem.is_game:
        return None
    return 2 * sum_roundoff(problem) * problem.stakes()


def advantages(
    problem: Problem, values: Float[Array, " S"], estimates: Float[Array, "A S"], errors: Array
) -> tuple[Float[Array, "A S"], Float[Array, "A S"]]:
    """backup(values) - values, with bounds on its errors beyond a few roundings of the result.

    As rewards, these advantages make an MDP whose optimal values are just what `values` lacks.
    They are recomputed in twice the precision, unless they trail the best by well over the
    `errors` of their `estimates`.
    """
    allowed = problem.rewards != -jnp.inf
    errors = jnp.where(allowed, errors, 0)
    contending = allowed & (estimates + 3 * errors >= estimates.max(0) - contention(problem))
    probs, successors, _ = problem.dynamics
    rows = _Rows(probs, successors, problem.payments, problem.rewards.T, values)
    own = rows, contending.T, estimates.T, errors.T
    table, errors = layout_of(values).map(_recomputed, own, values, problem.discount)
    return jnp.where(allowed, table.T, -jnp.inf), jnp.where(allowed, errors.T, 0)


class _Rows(NamedTuple):
    """What a backup reads of some states, besides the values of their successors."""

    probs: Float[Array, "S A B"]
    successors: Int[Array, "S A B"] | None
    payments: Float[Array, "S A B"] | None
    rewards: Float[Array, "S A"]
    values: Float[Array, " S"]


def _recomputed(
    own: tuple[_Rows, Array, Array, Array], values: Array, discount: Array
) -> tuple[Array, Array]:
    """The estimates and errors [S, A] of one device's states, made exact where they contend."""
    rows, (contending, estimates, errors) = own[0], (table.T for table in own[1:])
    num_states = len(rows.values)

    def in_chunks(size: int) -> tuple[Array, Array]:
        # The last chunk is filled up with the first pair, which it does no harm to recompute.
        pairs = jnp.flatnonzero(contending, size=contending.size + size).astype(jnp.int32)

        def recompute(chunk: Array, tables: tuple[Array, Array]) -> tuple[Array, Array]:
            actions, states = divmod(window(pairs, chunk * size, size), num_states)
            exact, error = _exact_advantages(rows, values, discount, states, actions)
            return tables[0].at[actions, states].set(exact), tables[1].at[actions, states].set(
                error
            )

        return lax.fori_loop(0, -(-contending.sum() // size), recompute, (estimates, errors))

    def chunk_size(tuning: Tuning) -> int:
        # Taking only some of the states keeps a batch of small models small.
        return max(min(tuning.successors // rows.probs.shape[2], num_states // 4), 1)

    table, errors = tuned(chunk_size, in_chunks)
    return table.T, errors.T


def payment_advantages(problem: Problem, values: Array) -> tuple[Float[Array, "S A B"], Array]:
    """Like `advantages`, for each successor that nature could choose."""
    assert problem.payments is not None
    ahead = exact_products(problem.discount, problem.dynamics.at_successors(values))
    high, low = accurate_sum([_capped(problem.payments), -values[:, None, None], *ahead])
    return jnp.broadcast_to(high + low, problem.dynamics.probs.shape), jnp.square(
        20 * unit_roundoff(values)
    ) * jnp.abs(values).max()


def _capped(rewards: Array) -> Array:
    """Some mask actions with the lowest float, on which any sum would overflow."""
    return jnp.maximum(rewards, jnp.finfo(rewards.dtype).min / 8)


def _exact_advantages(
    rows: _Rows, values: Array, discount: Array, states: Int[Array, " N"], actions: Int[Array, " N"]
) -> tuple[Float[Array, " N"], Float[Array, " N"]]:
    arrays = rows.probs, rows.successors, rows.payments
    probs, successors, payments = jax.tree.map(lambda x: take(x, (states, actions)), arrays)

    def total(terms: list[Array]) -> tuple[Array, Array]:
        return accurate_reduce(*accurate_sum(terms))

    def times(factor: Array, pair: tuple[Array, Array]) -> list[Array]:
        return [*exact_products(factor, pair[0]), factor * pair[1]]

    # Everything is multiplied by the row's exact sum, so that no division rounds a large term.
    mass = total([probs])
    future = total(
        exact_products(probs, values if successors is None else take(values, successors))
    )
    sizes = jnp.full_like(mass[0], 3 * jnp.abs(values).max())
    if payments is None:
        income = times(_capped(rows.rewards.T[actions, states]), mass)
    else:
        income = total(exact_products(probs, _capped(payments)))
        sizes += (probs * jnp.abs(_capped(payments))).sum(1)
    terms = [*times(discount, future), *times(-rows.values[states], mass), *income]
    high, low = accurate_sum(terms)
    roundoff = (accurate_depth(probs.shape[1]) + 20) * unit_roundoff(values)
    return (high + low) / (mass[0] + mass[1]), roundoff**2 * sizes
