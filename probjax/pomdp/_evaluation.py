"""The values of a controller's nodes: a true lower bound, and its derivative."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from probjax._numerics.fixed_point import fixed_point
from probjax._numerics.series import sum_series
from probjax.mdp._dynamics import take
from probjax.pomdp._controller import ROUNDINGS, Controller, Sweeps, Table, backup
from probjax.pomdp._problem import Problem

_MAX_REFINEMENTS = 8


def max_sweeps(discount: Array) -> Array:
    """Enough for a factor of eps ** 4, so that even a vast penalty has died away."""
    sweeps = 4 * jnp.log(jnp.finfo(discount.dtype).eps) / jnp.log(discount)
    return jnp.minimum(sweeps + 1, 2**30).astype(jnp.int32)


def sum_from_below(
    step: Callable[[Table], Table], first: Table, counts: Array, discount: Array, precision: Array
) -> Table:
    """A lower bound, within `precision`, on first + step(first) + ..., in the rows that count.

    `step` is a discounted average, so no later term leaves the range of the last (MacQueen, 1966).
    """
    tail, limit = discount / (1 - discount), max_sweeps(discount)

    def measured(total: Table, term: Table, number: Any) -> Any:
        least = jnp.where(counts, term.min(1), jnp.inf).min()
        return total, term, number, least, jnp.where(counts, term.max(1), -jnp.inf).max()

    def add_term(state: Any) -> Any:
        term = step(state[1])
        return measured(state[0] + term, term, state[2] + 1)

    total, _, _, least, _ = lax.while_loop(
        lambda state: (tail * (state[4] - state[3]) > precision) & (state[2] < limit),
        add_term,
        measured(first, first, jnp.int32(0)),
    )
    return total + tail * least


def evaluate(
    problem: Problem, controller: Controller, guess: Table, precision: Array, *, safe: bool = False
) -> Table:
    """The value of each node, from below. If `safe`, rounding cannot make it too high."""
    rewards, counts = take(problem.rewards, controller.actions), controller.in_use()
    eps, step = jnp.finfo(guess.dtype).eps, Sweeps.of(problem, controller).pull

    def refine(state: Any) -> Any:
        alphas = state[0]
        residual = rewards + step(alphas) - alphas
        if safe:
            residual -= ROUNDINGS * eps * (jnp.abs(rewards) + step(jnp.abs(alphas)))
        change = sum_from_below(step, residual, counts, problem.discount, precision)
        alphas = jnp.where(counts[:, None], alphas + change, 0)
        # A guess that was far off has left its rounding behind.
        lost = eps * jnp.abs(change) > precision + 4 * eps * jnp.abs(alphas)
        return alphas, (lost.any(1) & counts).any(), state[2] + 1

    start = guess, jnp.array(True), jnp.int32(0)
    return lax.while_loop(lambda state: state[1] & (state[2] < _MAX_REFINEMENTS), refine, start)[0]


def differentiable(problem: Problem, controller: Controller, alphas: Table) -> Table:
    """`alphas`, differentiated as the values of the same controller."""

    def step(alphas: Table, params: tuple[Problem, Controller]) -> Table:
        problem, controller = params
        backed_up = backup(problem, alphas, controller.actions, controller.edges)
        return jnp.where(controller.in_use()[:, None], backed_up, 0)

    def solve(jacobian: Callable, b: Table, _: Table, params: tuple[Problem, Controller]) -> Table:
        problem, controller = lax.stop_gradient(params)
        counts, limit = controller.in_use()[:, None], max_sweeps(problem.discount)

        sweeps = Sweeps.of(problem, controller)

        def series(step: Callable) -> Callable:
            def total(_: Any, b: Table) -> Table:
                rtol = jnp.finfo(b.dtype).eps
                inner = sum_series([step], jnp.where(counts, b, 0), limit, rtol).total
                return jnp.where(counts, inner, b)

            return total

        return lax.custom_linear_solve(
            lambda x: x - jacobian(x), b, series(sweeps.pull), series(sweeps.push)
        )

    return fixed_point(step, solve, alphas, (problem, controller))
