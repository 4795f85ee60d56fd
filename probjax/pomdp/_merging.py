"""Shrinking a controller: each node gives way to the best one for the states in which it is used.

New nodes point only to older ones, so this is also what closes loops, and carries a gain through
all later steps at once. It can go wrong: a node may give way to one that puts the same job off,
for ever. So the result is evaluated, and if it lost value, nodes give way only to those that are
better in every state, which cannot lose any (Hansen, 1998).
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from probjax._core.batching import select
from probjax.mdp._dynamics import take
from probjax.pomdp._blocks import best_among, best_for_many, whole_blocks
from probjax.pomdp._controller import ROUNDINGS, Controller, Sweeps, Table
from probjax.pomdp._evaluation import evaluate
from probjax.pomdp._growing import Nodes
from probjax.pomdp._problem import Problem

# Beside the initial belief, the witnesses together weigh this much. It keeps the nodes that the
# policy does not use yet.
_WITNESS_WEIGHT = 0.1
# A merged controller visits other states than the original. Later passes allow for those too.
_PASSES = 3
_MAX_FLOW_STEPS = 200


class _Selection(NamedTuple):
    """The first `used` nodes of `order` stay. Each node gives way to the one at its `place`."""

    order: Int[Array, " N"]
    used: Int[Array, ""]
    places: Int[Array, " N"]

    def of(self, controller: Controller) -> Controller:
        edges = take(self.places, take(controller.edges, self.order))
        return Controller(take(controller.actions, self.order), edges, self.used)


def merge(problem: Problem, nodes: Nodes, max_nodes: int, precision: Array) -> tuple[Nodes, Array]:
    """At most `max_nodes` nodes, evaluated to `precision`, and their value at the start."""
    before, root = nodes.best_at(problem.initial)
    weights = jnp.where(nodes.controller.in_use(), _WITNESS_WEIGHT / nodes.controller.used, 0)
    starts = (weights[:, None].astype(before.dtype) * nodes.witnesses).at[root].add(problem.initial)
    size = whole_blocks(max_nodes)

    def attempt(state: Any) -> Any:
        best, best_value, number = state
        selection = _select(problem, nodes, starts, max_nodes, cautious=number > 0)
        rows = take(nodes.alphas, selection.order), take(nodes.witnesses, selection.order)
        merged = Nodes(selection.of(nodes.controller), *rows).resized(size)
        merged = merged._replace(alphas=evaluate(problem, *merged[:2], precision))
        value = merged.best_at(problem.initial)[0]
        return *select(value > best_value, (merged, value), (best, best_value)), number + 1

    return lax.while_loop(
        lambda state: (state[2] < 2) & ~(state[1] >= before - 2 * precision),
        attempt,
        (nodes.resized(size), jnp.full_like(before, -jnp.inf), jnp.int32(0)),
    )[:2]


def merging_work(problem: Problem, count: Array) -> Array:
    """About how many multiplications, in large matrix products, take as long as a merge."""
    _, num_signs, num_states = problem.emissions.shape
    per_entry = num_signs + (
        num_states / 8 if problem.successors is None else problem.probs.shape[1]
    )
    return 70 * (per_entry + 12) * num_states / (1 - problem.discount) * count


def _select(
    problem: Problem, nodes: Nodes, starts: Table, max_nodes: int, cautious: Array
) -> _Selection:
    controller = nodes.controller
    num_steps = jnp.minimum(2 / (1 - problem.discount), _MAX_FLOW_STEPS).astype(jnp.int32)

    def refine(_: Array, state: tuple[Table, _Selection]) -> tuple[Table, _Selection]:
        flows, selection = state
        merged = selection.of(controller)
        first = jnp.zeros_like(starts).at[selection.places].add(starts)
        sweeps = Sweeps.of(problem, merged)

        def spread(_: Array, state: tuple[Table, Table]) -> tuple[Table, Table]:
            return state[0] + state[1], sweeps.push(state[1])

        visits = lax.fori_loop(0, num_steps, spread, (jnp.zeros_like(first), first))[0]
        flows += sweeps._replace(edges=take(controller.edges, selection.order)).push(visits)
        return flows, _choose(nodes, flows, max_nodes, cautious)

    everyone = jnp.arange(len(starts), dtype=jnp.int32)
    everyone = jnp.where(controller.in_use(), everyone, 0)
    unmerged = _Selection(everyone, controller.used, everyone)
    return lax.fori_loop(0, jnp.where(cautious, 1, _PASSES), refine, (starts, unmerged))[1]


def _choose(
    nodes: Nodes, flows: Float[Array, "N S"], max_nodes: int, cautious: Array
) -> _Selection:
    """Keep the nodes that would take over most of the flow."""
    alphas, count, size = nodes.alphas, nodes.controller.used, len(flows)

    def heirs(places: Array) -> tuple[Array, Array]:
        own = take(alphas, places)
        own -= 4 * ROUNDINGS * jnp.finfo(own.dtype).eps * jnp.abs(own)

        def is_allowed(block: Array) -> Array:
            anything = jnp.ones((len(block), len(own)), bool)
            return lax.cond(cautious, lambda: (block[:, None] >= own).all(-1), lambda: anything)

        return best_among(alphas, count, take(flows, places), is_allowed)

    chosen = best_for_many(heirs, count, size, flows.dtype)[1]
    shares = jnp.zeros(size, flows.dtype).at[chosen].add(flows.sum(1))
    order = jnp.argsort(-shares).astype(jnp.int32)
    num_used = (shares > 0).sum(dtype=jnp.int32)
    num_kept = jnp.minimum(num_used, max_nodes)
    ranks = jnp.zeros_like(order).at[order].set(jnp.arange(size, dtype=jnp.int32))[chosen]

    kept = take(alphas, order[: whole_blocks(max_nodes)])
    _, others = best_for_many(
        lambda places: best_among(kept, num_kept, take(flows, places)),
        jnp.where(num_used > num_kept, count, 0),
        size,
        flows.dtype,
    )
    order = jnp.where(jnp.arange(size) < num_kept, order, order[0])
    return _Selection(order, num_kept, jnp.where(ranks < num_kept, ranks, others))
