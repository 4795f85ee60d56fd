"""Finite-state controllers: each node takes an action, and each observation leads to a node.

A node's value is an alpha vector. The policy that follows the best of these vectors earns at
least that vector's value, since each one is a backup of vectors in the same set.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from probjax._numerics.fixed_point import fixed_point
from probjax._numerics.scan import map_chunks
from probjax._numerics.series import sum_series
from probjax.mdp._dynamics import IN_BOUNDS, take
from probjax.pomdp._blocks import BLOCK, each_block, window, written
from probjax.pomdp._problem import Problem, sum_middle

# A backup is taken to be off by at most this many eps of the size of its terms.
ROUNDINGS = 2
_MAX_REFINEMENTS = 8

Table = Float[Array, "N S"]


class Controller(NamedTuple):
    """Only the first `count` nodes are in use. N is a whole number of blocks."""

    actions: Int[Array, " N"]
    edges: Int[Array, "N O"]
    count: Int[Array, ""]

    def in_use(self) -> Array:
        return jnp.arange(len(self.actions)) < self.count


def future(problem: Problem, alphas: Table, actions: Array, edges: Array) -> Table:
    """What nodes earn after their first reward, when their edges lead to rows of `alphas`."""
    seen = sum_middle(take(problem.emissions, actions) * take(alphas, edges))
    return problem.discount * problem.expect(lax.optimization_barrier(seen), actions)


def backup(problem: Problem, alphas: Table, actions: Array, edges: Array) -> Table:
    """alpha(s) = R(s, a) + discount * sum over s', o of T(s' | s, a) E(o | a, s') alpha_o(s')"""
    futures = map_chunks(lambda nodes: future(problem, alphas, *nodes), (actions, edges), BLOCK)
    return take(problem.rewards, actions) + futures


def pull(problem: Problem, controller: Controller, alphas: Table) -> Table:
    """`future` for the nodes in use. The other rows are left 0, or copy their nodes'."""

    def visit(start: Array, table: Table) -> Table:
        return written(table, future(problem, alphas, *window(controller[:2], start)), start)

    return each_block(controller.count, visit, jnp.zeros_like(alphas))


def push(problem: Problem, controller: Controller, mass: Table, size: int | None = None) -> Table:
    """The transpose of `pull`: where `mass` goes in a step, among `size` nodes."""

    def visit(start: Array, table: Table) -> Table:
        actions, edges, leaving = window((*controller[:2], mass), start)
        moved = problem.discount * problem.predict(leaving, actions)
        arrivals = take(problem.emissions, actions) * moved[:, None]
        return table.at[edges.ravel()].add(arrivals.reshape(edges.size, -1), **IN_BOUNDS)

    empty = jnp.zeros((size or len(mass), mass.shape[1]), mass.dtype)
    return each_block(controller.count, visit, empty)


def max_sweeps(discount: Array) -> Array:
    """Enough for a factor of eps squared."""
    sweeps = 2 * jnp.log(jnp.finfo(discount.dtype).eps) / jnp.log(discount)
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
    eps = jnp.finfo(guess.dtype).eps

    def step(alphas: Table) -> Table:
        return pull(problem, controller, alphas)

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

        def series(move: Callable) -> Callable:
            def step(x: Table) -> Table:
                return move(problem, controller, x)

            def total(_: Any, b: Table) -> Table:
                rtol = jnp.finfo(b.dtype).eps
                inner = sum_series([step], jnp.where(counts, b, 0), limit, rtol).total
                return jnp.where(counts, inner, b)

            return total

        return lax.custom_linear_solve(lambda x: x - jacobian(x), b, series(pull), series(push))

    return fixed_point(step, solve, alphas, (problem, controller))
