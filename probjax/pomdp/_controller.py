"""Finite-state controllers: each node takes an action, and each observation leads to a node.

A node's value is an alpha vector. The policy that follows the best of these vectors earns at
least that vector's value, since each one is a backup of vectors in the same set.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from probjax._core.hardware import tuned
from probjax._numerics.linalg import dot, transposed
from probjax._numerics.scan import map_chunks
from probjax.mdp._dynamics import IN_BOUNDS, take
from probjax.pomdp._blocks import BLOCK, each_block, places_of
from probjax.pomdp._problem import Problem, sum_of_rows

# A backup is taken to be off by at most this many eps of the size of its terms.
ROUNDINGS = 2
_GROUP = 32
_ENTRIES_AT_ONCE = 2**16

Table = Float[Array, "N S"]


class Controller(NamedTuple):
    """Only the first `used` nodes are in use. N is a whole number of blocks."""

    actions: Int[Array, " N"]
    edges: Int[Array, "N O"]
    used: Int[Array, ""]

    def in_use(self) -> Array:
        return jnp.arange(len(self.actions)) < self.used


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
        members: the nodes of each of the first `used` groups, padded with an index out of range.
    """

    problem: Problem
    edges: Int[Array, "N O"]
    actions: Int[Array, " G"]
    members: Int[Array, "G GROUP"]
    used: Int[Array, ""]

    @classmethod
    def of(cls, problem: Problem, controller: Controller) -> Sweeps:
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

        @functools.partial(jnp.vectorize, signature="(),(g)->(g,s)")
        def futures(action: Array, members: Array) -> Array:
            seen = sum_of_rows(problem.emissions[action][None], alphas, self.edges[members])
            return transposed(problem.discount * problem.expect(transposed(seen), action))

        def visit(actions: Array, members: Array, table: Table) -> Table:
            return table.at[members].set(futures(actions, members), mode="drop")

        return self._each_group(visit, jnp.zeros_like(alphas))

    def push(self, mass: Table) -> Table:
        """The transpose of `pull`: where `mass` goes in a step."""
        problem = self.problem

        @functools.partial(jnp.vectorize, signature="(),(g)->(s,g)")
        def moved(action: Array, members: Array) -> Array:
            leaving = transposed(mass.at[members].get(mode="fill", fill_value=0))
            return problem.discount * problem.predict(leaving, action)

        def visit(actions: Array, members: Array, table: Table) -> Table:
            emissions, edges = problem.emissions[actions], self.edges[members]
            return _deliver(table, moved(actions, members), emissions, edges)

        return self._each_group(visit, jnp.zeros_like(mass))

    def _each_group(self, visit: Callable[[Array, Array, Table], Table], table: Table) -> Table:
        """`visit(action, members, table)` for each group in use, or for stacks of them."""
        problem = self.problem
        entries = max(problem.probs[0].size, _GROUP * problem.emissions[0].size)

        def run(at_once: int) -> Table:
            def step(start: Array, table: Table) -> Table:
                if at_once == 1:
                    return visit(self.actions[start], self.members[start], table)
                groups = start + jnp.arange(at_once, dtype=jnp.int32)
                actions = jnp.minimum(self.actions[groups], len(problem.rewards) - 1)
                members = self.members.at[groups].get(mode="fill", fill_value=len(table))
                return visit(actions, members, table)

            return each_block(self.used, step, table, at_once)

        return tuned(lambda tuning: tuning.at_once(len(self.actions), entries), run)


def _deliver(
    table: Table,
    columns: Float[Array, "*G S GROUP"],
    emissions: Float[Array, "*G O S"],
    edges: Int[Array, "*G GROUP O"],
) -> Table:
    """Add each node's mass, split by observation, to the rows that its edges name."""
    moved = transposed(columns) if columns.ndim == 2 else columns.mT
    size = max(_ENTRIES_AT_ONCE // table.shape[1], _GROUP)
    if edges.size <= size or columns.ndim > 2:
        arrivals = (moved[..., None, :] * emissions[..., None, :, :]).reshape(edges.size, -1)
        return table.at[edges.ravel()].add(arrivals, **IN_BOUNDS)

    # In a large model, most edges carry nothing.
    places, count = places_of(dot(emissions, jnp.abs(columns)).ravel() > 0)[::2]

    def visit(start: Array, table: Table) -> Table:
        ranks = start + jnp.arange(size, dtype=jnp.int32)
        signs, nodes = jnp.divmod(places[ranks], _GROUP)
        targets = jnp.where(ranks < count, edges[nodes, signs], len(table))
        return table.at[targets].add(take(moved, nodes) * take(emissions, signs), mode="drop")

    return each_block(count, visit, table, size)
