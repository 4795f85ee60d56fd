"""Point-based backups (Pineau, Gordon and Thrun, 2003), which add nodes to a controller."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from probjax._numerics.linalg import dot, transposed
from probjax._numerics.scan import written
from probjax.mdp._dynamics import take
from probjax.pomdp._blocks import best_among, best_for_many, places_of
from probjax.pomdp._controller import ROUNDINGS, Controller, backup
from probjax.pomdp._problem import Problem


class Nodes(NamedTuple):
    """A controller, its values, and the belief for which each node was made."""

    controller: Controller
    alphas: Float[Array, "N S"]
    witnesses: Float[Array, "N S"]

    def best_at(self, belief: Float[Array, " S"]) -> tuple[Array, Array]:
        """The value at `belief`, and the node that has it."""
        values = jnp.where(self.controller.in_use(), dot(self.alphas, belief), -jnp.inf)
        return values.max(), values.argmax()

    def resized(self, size: int) -> Nodes:
        def resize(x: Array) -> Array:
            spare = [(0, max(size - len(x), 0))] + [(0, 0)] * (x.ndim - 1) if x.ndim else []
            return jnp.pad(x[:size], spare) if x.ndim else x

        return jax.tree.map(resize, self)


def grow(
    problem: Problem, nodes: Nodes, trail: Float[Array, "T P S"], least_gain: Array
) -> tuple[Nodes, Array]:
    """Back up each step's beliefs, the last step first. There must be room for all of them.

    Also returns the work done, in multiplications.
    """
    dtype, signs = trail.dtype, problem.emissions.reshape(-1, trail.shape[-1])
    # An observation that a belief rules out still needs an edge, for the other states.
    _, defaults = best_for_many(
        lambda places: best_among(nodes.alphas, nodes.controller.used, take(signs, places)),
        jnp.int32(len(signs)),
        len(signs),
        dtype,
    )

    def step(nodes: Nodes, beliefs: Array) -> tuple[Nodes, Array]:
        actions, edges, current, num_rows = _best_nodes(problem, nodes, beliefs, defaults)
        alphas = backup(problem, nodes.alphas, actions, edges)
        rounding = 4 * ROUNDINGS * jnp.finfo(dtype).eps * (jnp.abs(alphas) * beliefs).sum(1)
        gains = (alphas * beliefs).sum(1) - current > least_gain + rounding
        same = (actions[:, None] == actions) & (edges[:, None] == edges).all(-1) & gains
        is_new = gains & ~jnp.tril(same, -1).any(1)
        work = (num_rows.astype(dtype) * nodes.controller.used) * beliefs.shape[1]
        return _appended(nodes, (actions, edges, alphas, beliefs), is_new), work

    nodes, work = lax.scan(step, nodes, trail, reverse=True)
    return nodes, work.sum()


def _best_nodes(
    problem: Problem, nodes: Nodes, beliefs: Float[Array, "P S"], defaults: Int[Array, " A*O"]
) -> tuple[Int[Array, " P"], Int[Array, "P O"], Float[Array, " P"], Array]:
    """The best action and edges for each belief, its value so far, and the outcomes searched."""
    _, num_signs, num_states = problem.emissions.shape
    count, predicted = nodes.controller.used, problem.each_action(problem.predict, beliefs)
    chances = dot(problem.emissions, predicted)
    predicted = transposed(predicted.swapaxes(0, 1).reshape(num_states, -1))
    # Only the possible outcomes are searched. In a large model they are usually few.
    possible = chances.ravel() > 0
    outcomes, ranks, num_rows = places_of(possible)

    def find(places: Array) -> tuple[Array, Array]:
        signs, paths = jnp.divmod(take(outcomes, places), len(beliefs))
        joint = take(predicted, signs // num_signs * len(beliefs) + paths)
        joint *= take(problem.emissions.reshape(-1, num_states), signs)
        return best_among(nodes.alphas, count, joint)

    values, edges = (x[ranks] for x in best_for_many(find, num_rows, len(ranks), beliefs.dtype))
    futures = jnp.where(possible, values, 0).reshape(chances.shape).sum(1)
    edges = jnp.where(possible, edges, defaults.repeat(len(beliefs))).reshape(chances.shape)
    q_values = dot(problem.rewards, beliefs.T) + problem.discount * futures
    actions = q_values.argmax(0).astype(jnp.int32)
    current = best_among(nodes.alphas, count, beliefs)[0]
    return actions, edges[actions, :, jnp.arange(len(beliefs))], current, num_rows


def _appended(nodes: Nodes, rows: tuple[Any, ...], is_new: Array) -> Nodes:
    (actions, edges, count), (order, _, num_new) = nodes.controller, places_of(is_new)
    tables = actions, edges, nodes.alphas, nodes.witnesses
    actions, edges, alphas, witnesses = written(tables, tuple(take(x, order) for x in rows), count)
    return Nodes(Controller(actions, edges, count + num_new), alphas, witnesses)
