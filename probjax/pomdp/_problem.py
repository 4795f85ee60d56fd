"""A checked model, laid out to move many beliefs or value functions at once."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from probjax._numerics.linalg import dot, fold, transposed
from probjax.mdp._bellman import prepare
from probjax.mdp._dynamics import IN_BOUNDS, take
from probjax.pomdp._model import POMDP, fully_observed

# Sums over this many successors or observations are written out, as one vector loop.
_FEW = 32
_SHORTCUT_WIDTH, _SHORTCUT_STATES = 8, 200


class Problem(NamedTuple):
    """A POMDP with the states on the last axis.

    Attributes:
        probs: of each of the B successors, which are all the states if `successors` is None.
        rewards: their expectation.
        shortcut: the likeliest few of dense `probs`, their successors, and whether those are all.
    """

    initial: Float[Array, " S"]
    probs: Float[Array, "A B S"]
    successors: Int[Array, "A B S"] | None
    emissions: Float[Array, "A O S"]
    rewards: Float[Array, "A S"]
    discount: Float[Array, ""]
    shortcut: tuple[Array, Array, Array] | None = None

    @classmethod
    def of(cls, model: POMDP) -> Problem:
        seen = prepare(fully_observed(model))
        probs, successors, scales = seen.dynamics
        emissions = jnp.broadcast_to(model.emissions, (len(scales), *model.emissions.shape[1:]))
        return cls(
            model.initial,
            probs.transpose(1, 2, 0) * scales[:, None],
            None if successors is None else successors.transpose(1, 2, 0),
            emissions.mT,
            seen.rewards,
            model.discount,
        )

    def with_shortcut(self) -> Problem:
        """For a large dense model that may be mostly zeros. Those then have no derivative."""
        if self.successors is not None or len(self.initial) < _SHORTCUT_STATES:
            return self
        probs, successors = lax.top_k(self.probs.mT, _SHORTCUT_WIDTH + 1)
        is_all = (probs[..., -1] == 0).all()
        return self._replace(shortcut=(probs[..., :-1].mT, successors[..., :-1].mT, is_all))

    def _either(self, move: Callable, shortcut: tuple, columns: Array, action: Array) -> Array:
        dense = self._replace(shortcut=None)
        sparse = dense._replace(probs=shortcut[0], successors=shortcut[1])
        return lax.cond(
            shortcut[2], lambda: move(sparse, columns, action), lambda: move(dense, columns, action)
        )

    def expect(self, values: Float[Array, "S K"], action: Array) -> Float[Array, "S K"]:
        """The expectation of each column at the next state."""
        if self.shortcut:
            return self._either(Problem.expect, self.shortcut, values, action)
        if self.successors is None:
            return dot(self.probs[action].T, values)
        return sum_of_rows(self.probs[action].T[..., None], values, self.successors[action].T)

    def predict(self, beliefs: Float[Array, "S K"], action: Array) -> Float[Array, "S K"]:
        """For each column, the distribution of the next state."""
        if self.shortcut:
            return self._either(Problem.predict, self.shortcut, beliefs, action)
        if self.successors is None:
            return dot(self.probs[action], beliefs)
        moves = (self.probs[action][..., None] * beliefs).reshape(-1, beliefs.shape[1])
        return jnp.zeros_like(beliefs).at[self.successors[action].ravel()].add(moves, **IN_BOUNDS)

    def each_action(self, move: Callable, rows: Float[Array, "K S"]) -> Float[Array, "A S K"]:
        """`expect` or `predict`, of rows."""
        actions, stored = _indices(len(self.rewards)), transposed(rows)
        return lax.map(lambda action: move(stored, action), actions)

    def own_action(self, move: Callable, rows: Float[Array, "K S"], actions: Array) -> Array:
        """`expect` or `predict`, of rows that each have an action."""
        stored = transposed(rows)

        def add(action: Array, moved: Array) -> Array:
            return jnp.where(actions == action, move(stored, action), moved)

        return transposed(lax.fori_loop(0, len(self.rewards), add, jnp.zeros_like(stored)))


def sum_of_rows(
    weights: Float[Array, "#N K #S"], table: Float[Array, "M S"], rows: Int[Array, "N K"]
) -> Float[Array, "N S"]:
    """The sum over k of weights[n, k] * table[rows[n, k]]."""
    if rows.shape[1] > _FEW:
        return (weights * take(table, rows)).sum(1)
    terms = [weights[:, k] * take(table, rows[:, k]) for k in range(rows.shape[1])]
    return lax.optimization_barrier(fold(jnp.add, terms))


def _indices(size: int) -> Array:
    return jnp.arange(size, dtype=jnp.int32)
