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
from probjax._numerics.linalg import dot
from probjax._numerics.scan import map_chunks
from probjax._numerics.series import sum_series
from probjax.mdp._dynamics import IN_BOUNDS, take
from probjax.pomdp._blocks import BLOCK, each_block, places_of
from probjax.pomdp._problem import Problem, sum_of_rows, transposed

# A backup is taken to be off by at most this many eps of the size of its terms.
ROUNDINGS = 2
_MAX_REFINEMENTS = 8
_GROUP = 32
_ENTRIES_AT_ONCE = 2**16

Table = Float[Array, "N S"]


class Controller(NamedTuple):
    """Only the first `count` nodes are in use. N is a whole number of blocks."""

    actions: Int[Array, " N"]
    edges: Int[Array, "N O"]
    count: Int[Array, ""]

    def in_use(self) -> Array:
        return jnp.arange(len(self.actions)) < self.count


def backup(problem: Problem, alphas: Table, actions: Array, edges: Array) -> Table:
    """The values of nodes whose edges lead to rows of `alphas`.

    alpha(s) = R(s, a) + discount * sum over s', o of T(s' | s, a) E(o | a, s') alpha_o(s')
    """

    def future(nodes: tuple[Array, Array]) -> Table:
        seen = sum_of_rows(take(problem.emissions, nodes[0]), alphas, nodes[1])
        return problem.own_action(problem.expect, seen, nodes[0])

    futures = map_chunks(future, (actions, edges), BLOCK)
    return take(problem.rewards, actions) + problem.discount * futures


class Sweeps(NamedTuple):
    """A controller sorted into groups of nodes that share an action, for many quick sweeps.

    Attributes:
        members: the nodes of each of the first `count` groups, padded with an index out of range.
    """

    problem: Problem
    edges: Int[Array, "N O"]
    actions: Int[Array, " G"]
    members: Int[Array, "G GROUP"]
    count: Int[Array, ""]

    @classmethod
    def of(cls, problem: Problem, controller: Controller) -> "Sweeps":
        size, num_actions = len(controller.actions), len(problem.rewards)
        actions = jnp.where(controller.in_use(), controller.actions, num_actions)
        takes = actions[:, None] == jnp.arange(num_actions)
        ranks = jnp.cumsum(takes, 0, jnp.int32)
        ends = jnp.cumsum((ranks[-1] + _GROUP - 1) // _GROUP)
        places = (takes * (ranks - 1 + _GROUP * jnp.append(0, ends[:-1]))).sum(1)
        length = size + _GROUP * min(num_actions, size)
        places = jnp.where(controller.in_use(), places, length)
        nodes = jnp.arange(size, dtype=jnp.int32)
        members = jnp.full(length, size, jnp.int32).at[places].set(nodes, mode="drop")
        members = members.reshape(-1, _GROUP)
        return cls(problem, controller.edges, actions[members[:, 0]], members, ends[-1])

    def pull(self, alphas: Table) -> Table:
        """`backup` without the rewards; 0 for the nodes not in use."""
        problem = self.problem

        def visit(group: Array, table: Table) -> Table:
            action, members = self.actions[group], self.members[group]
            seen = sum_of_rows(problem.emissions[action][None], alphas, self.edges[members])
            future = problem.discount * problem.expect(transposed(seen), action)
            return table.at[members].set(transposed(future), mode="drop")

        return lax.fori_loop(0, self.count, visit, jnp.zeros_like(alphas))

    def push(self, mass: Table) -> Table:
        """The transpose of `pull`: where `mass` goes in a step."""
        problem = self.problem

        def visit(group: Array, table: Table) -> Table:
            action, members = self.actions[group], self.members[group]
            leaving = transposed(mass.at[members].get(mode="fill", fill_value=0))
            moved = problem.discount * problem.predict(leaving, action)
            return _deliver(table, moved, problem.emissions[action], self.edges[members])

        return lax.fori_loop(0, self.count, visit, jnp.zeros_like(mass))


def _deliver(
    table: Table,
    columns: Float[Array, "S GROUP"],
    emissions: Float[Array, "O S"],
    edges: Int[Array, "GROUP O"],
) -> Table:
    """Add each node's mass, split by observation, to the rows that its edges name."""
    moved, size = transposed(columns), max(_ENTRIES_AT_ONCE // len(columns), _GROUP)
    if edges.size <= size:
        arrivals = (moved[:, None] * emissions).reshape(edges.size, -1)
        return table.at[edges.ravel()].add(arrivals, **IN_BOUNDS)

    # In a large model, most edges carry nothing.
    places, count = places_of(dot(emissions, jnp.abs(columns)).ravel() > 0)[::2]

    def visit(start: Array, table: Table) -> Table:
        ranks = start + jnp.arange(size, dtype=jnp.int32)
        signs, nodes = jnp.divmod(places[ranks], _GROUP)
        targets = jnp.where(ranks < count, edges[nodes, signs], len(table))
        return table.at[targets].add(take(moved, nodes) * take(emissions, signs), mode="drop")

    return each_block(count, visit, table, size)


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
