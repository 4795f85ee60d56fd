"""Implicit derivatives of an optimum: one linear solve, under the choices that were made."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from probjax._numerics.fixed_point import fixed_point, known_value
from probjax.mdp._bellman import Problem
from probjax.mdp._chain import solve_exactly
from probjax.mdp._dynamics import greedy
from probjax.mdp._graph import ended
from probjax.mdp._optimum import Optimum


def differentiable(problem: Problem, found: Optimum) -> Optimum:
    """`found`, with the derivatives in `problem` of its values, q-values and advantages."""
    values = fixed_point(_backup, _solve_tangent, found.values, (problem, found))
    q_values = known_value(lambda pair: pair[0].backup(pair[1]), found.q_values, (problem, values))
    advantages = _advantages(problem, found, values)
    return found._replace(values=values, q_values=q_values, advantages=advantages)


def differentiable_backups(problem: Problem, found: Optimum, num_backups: int) -> Optimum:
    """The same for a fixed number of backups from zero, which is no fixed point."""

    def replay(problem: Problem) -> tuple[Array, Array, Array]:
        @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
        def back_up(values: Array) -> tuple[Array, Array]:
            q_values = problem.backup(values)
            return problem.worth(q_values, greedy(q_values)[1]), q_values

        zeros = jnp.zeros_like(problem.rewards[0])
        values, q_values = back_up(lax.fori_loop(1, num_backups, lambda _, v: back_up(v)[0], zeros))
        return values, q_values, q_values - values

    values, q_values, advantages = known_value(replay, tuple(found[:3]), problem)
    return found._replace(values=values, q_values=q_values, advantages=advantages)


def _advantages(problem: Problem, found: Optimum, values: Array) -> Float[Array, "A S"]:
    def rounded(pair: tuple[Problem, Array]) -> Array:
        return pair[0].backup(pair[1]) - pair[1]

    return known_value(rounded, found.advantages, (problem, values))


def _fixed(problem: Problem, found: Optimum, values: Array) -> tuple[Problem, Array]:
    """The problem without choices, and the states in which its episode is over."""
    if problem.temperature is None:
        fixed = problem.following_choice(found.advantages, found.policy)
        fixed = fixed.against(found.replies)
    else:
        problem = problem.against(found.replies)
        fixed = problem.following_choice(_advantages(problem, found, values), found.policy)
    return fixed, ended(lax.stop_gradient(fixed))


def _backup(values: Array, params: Any) -> Array:
    problem, found = params
    fixed, over = _fixed(problem, found, values)
    if problem.temperature is None:
        return jnp.where(over, 0, fixed.worth(fixed.backup(values)))
    problem = problem.against(found.replies)
    rise = problem.worth(_advantages(problem, found, values), found.policy)
    return jnp.where(over, 0, values + rise)


def _solve_tangent(_: Any, pushed: Array, values: Array, params: Any) -> Array:
    problem, found = params
    fixed, over = _fixed(problem, found, values)
    return solve_exactly(fixed.markov_chain(), jnp.where(over, 0, fixed.discount), pushed)
