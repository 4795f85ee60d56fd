"""How much rounding a backup holds, and a backup with almost none."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from probjax._numerics.compensated import accurate_reduce, accurate_sum, exact_products
from probjax.mdp._bellman import Dynamics, Problem


def unit_roundoff(array: Array) -> float:
    """The largest relative error of one operation."""
    return float(jnp.finfo(array.dtype).eps) / 2


def sum_roundoff(dynamics: Dynamics) -> float:
    """The most that a sum over successors is off, in any order, relative to its terms' sizes."""
    return (dynamics.probs.shape[2] + 3) * unit_roundoff(dynamics.probs) * 1.01


def reward_errors(problem: Problem) -> Float[Array, "A S"] | None:
    """The most that each expected reward is off; None if they were given, and so are exact."""
    if problem.payments is None:
        return None
    return 2 * sum_roundoff(problem.dynamics) * problem.stakes()


def advantages(problem: Problem, values: Float[Array, " S"]) -> tuple[Float[Array, "A S"], Array]:
    """backup(values) - values, computed in twice the precision and then rounded.

    Also returns bounds on its errors beyond a few roundings of the result. As rewards, these
    advantages make an MDP whose optimal values are just what `values` lacks.
    """
    dynamics, discount = problem.dynamics, problem.discount

    def total(terms: list[Array]) -> list[Array]:
        return [x.T for x in accurate_reduce(*accurate_sum(terms), axis=2)]

    def times(factor: Array, pair: list[Array]) -> list[Array]:
        return [*exact_products(factor, pair[0]), factor * pair[1]]

    # Everything is multiplied by the row's exact sum, so that no division rounds a large term.
    mass = total([dynamics.probs])
    future = total(exact_products(dynamics.probs, dynamics.at_successors(values)))
    allowed = problem.rewards != -jnp.inf
    lowest = jnp.finfo(values.dtype).min / 8  # Some mask actions with the lowest float.
    if problem.payments is None:
        income = times(jnp.maximum(problem.rewards, lowest), mass)
    else:
        income = total(exact_products(dynamics.probs, jnp.maximum(problem.payments, lowest)))
    high, low = accurate_sum([*times(discount, future), *times(-values, mass), *income])
    result = jnp.where(allowed, (high + low) / (mass[0] + mass[1]), -jnp.inf)

    # Zeros add no rounding, which matters for a sparse model that is stored densely. Counting
    # by arithmetic needs no array of the model's size.
    num_terms = jnp.minimum(dynamics.probs * jnp.finfo(values.dtype).max, 1).sum(2).T
    sizes = 3 * jnp.abs(values).max() + (0 if problem.payments is None else problem.stakes())
    return result, jnp.square((num_terms + 20) * unit_roundoff(values)) * sizes
