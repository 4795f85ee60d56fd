"""How much rounding a backup holds, and a backup with almost none."""

import math

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from probjax._numerics.compensated import accurate_reduce, accurate_sum, exact_products
from probjax.mdp._bellman import Problem
from probjax.mdp._dynamics import greedy, is_chosen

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
    They are recomputed in twice the precision, one action per state at a time, until those left
    trail the best by more than the `errors` of their `estimates`.
    """

    def contender(table: Array, errors: Array, done: Array) -> tuple[Array, Array]:
        hopes, actions = greedy(jnp.where(done, -jnp.inf, table + 3 * errors))
        assured = jnp.where(done, table, -jnp.inf).max(0) - contention(problem)
        return actions, (hopes > assured).any()

    def recompute(state: tuple) -> tuple:
        table, errors, done, actions, _ = state
        exact, error = _exact_advantages(problem.following(actions), values)
        new = is_chosen(table, actions) & ~done
        known = jnp.where(new, exact, table), jnp.where(new, error, errors), done | new
        return *known, *contender(*known)

    forbidden = problem.rewards == -jnp.inf
    known = jnp.where(forbidden, -jnp.inf, estimates), jnp.where(forbidden, 0, errors), forbidden
    return lax.while_loop(lambda state: state[4], recompute, (*known, *contender(*known)))[:2]


def payment_advantages(problem: Problem, values: Array) -> tuple[Float[Array, "S A B"], Array]:
    """Like `advantages`, for each successor that nature could choose."""
    assert problem.payments is not None
    ahead = exact_products(problem.discount, problem.dynamics.at_successors(values))
    high, low = accurate_sum([_capped(problem.payments), -values[:, None, None], *ahead])
    return high + low, jnp.square(20 * unit_roundoff(values)) * jnp.abs(values).max()


def _capped(rewards: Array) -> Array:
    """Some mask actions with the lowest float, on which any sum would overflow."""
    return jnp.maximum(rewards, jnp.finfo(rewards.dtype).min / 8)


def _exact_advantages(problem: Problem, values: Array) -> tuple[Float[Array, "A S"], Array]:
    dynamics, discount = problem.dynamics, problem.discount

    def total(terms: list[Array]) -> list[Array]:
        return [x.T for x in accurate_reduce(*accurate_sum(terms), axis=2)]

    def times(factor: Array, pair: list[Array]) -> list[Array]:
        return [*exact_products(factor, pair[0]), factor * pair[1]]

    # Everything is multiplied by the row's exact sum, so that no division rounds a large term.
    mass = total([dynamics.probs])
    future = total(exact_products(dynamics.probs, dynamics.at_successors(values)))
    if problem.payments is None:
        income = times(_capped(problem.rewards), mass)
    else:
        income = total(exact_products(dynamics.probs, _capped(problem.payments)))
    high, low = accurate_sum([*times(discount, future), *times(-values, mass), *income])
    result = (high + low) / (mass[0] + mass[1])

    # Zeros add no rounding, which matters for a sparse model that is stored densely. Counting
    # by arithmetic needs no array of the model's size.
    num_terms = jnp.minimum(dynamics.probs * jnp.finfo(values.dtype).max, 1).sum(2).T
    sizes = 3 * jnp.abs(values).max() + (0 if problem.payments is None else problem.stakes())
    return result, jnp.square((num_terms + 20) * unit_roundoff(values)) * sizes
