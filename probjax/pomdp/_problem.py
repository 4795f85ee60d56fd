"""A checked model, laid out to move many beliefs or value functions at once."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from probjax._numerics.linalg import dot, fold
from probjax.mdp._bellman import prepare
from probjax.mdp._dynamics import IN_BOUNDS, take
from probjax.pomdp._model import POMDP, fully_observed

# Sums over this many successors or observations are written out, as one vector loop.
_FEW = 32


class Problem(NamedTuple):
    """Attributes:
    probs: of each of the B successors, which are all the states if `successors` is None.
    rewards: their expectation.
    """

    initial: Float[Array, " S"]
    probs: Float[Array, "A B S"]
    successors: Int[Array, "A B S"] | None
    emissions: Float[Array, "A O S"]
    rewards: Float[Array, "A S"]
    discount: Float[Array, ""]

    @classmethod
    def of(cls, model: POMDP) -> "Problem":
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

    def predict_all(self, beliefs: Float[Array, "N S"]) -> Float[Array, "N A S"]:
        """The distribution of the next state, after each action."""
        num_actions, num_states = self.rewards.shape
        if self.successors is None:
            rows = self.probs.reshape(-1, num_states)
            return dot(beliefs, rows.T).reshape(-1, num_actions, num_states)
        places = self.successors + num_states * _indices(num_actions)[:, None, None]
        moves = (self.probs[..., None] * beliefs.T).reshape(-1, len(beliefs))
        arrivals = jnp.zeros((self.rewards.size, len(beliefs)), beliefs.dtype)
        arrivals = arrivals.at[places.ravel()].add(moves, **IN_BOUNDS)
        return arrivals.T.reshape(-1, num_actions, num_states)

    def predict(self, beliefs: Float[Array, "N S"], actions: Int[Array, " N"]) -> Array:
        """The same, after each belief's own action."""
        if self.successors is None:
            return of_action(self.predict_all(beliefs), actions)
        moves = take(self.probs, actions) * beliefs[:, None]
        arrivals = jnp.zeros_like(beliefs.ravel())
        arrivals = arrivals.at[self._places(actions).ravel()].add(moves.ravel(), **IN_BOUNDS)
        return arrivals.reshape(beliefs.shape)

    def expect(self, values: Float[Array, "N S"], actions: Int[Array, " N"]) -> Array:
        """The expectation of each row at the next state, after its own action."""
        if self.successors is None:
            columns = self.probs.swapaxes(0, 1).reshape(values.shape[1], -1)
            return of_action(
                dot(values, columns).reshape(len(values), *self.rewards.shape), actions
            )
        terms = take(self.probs, actions) * take(values.ravel(), self._places(actions))
        return sum_middle(terms)

    def expect_columns(self, values: Float[Array, "S K"], action: Array) -> Float[Array, "S K"]:
        """The expectation of each column at the next state, after one action."""
        if self.successors is None:
            return dot(self.probs[action].T, values)
        return (self.probs[action][..., None] * take(values, self.successors[action])).sum(0)

    def _places(self, actions: Int[Array, " N"]) -> Int[Array, "N B S"]:
        """The successors, as indices into a flattened [N, S] array."""
        offsets = len(self.initial) * _indices(len(actions))
        return take(jnp.asarray(self.successors), actions) + offsets[:, None, None]


def of_action(table: Float[Array, "N A K"], actions: Int[Array, " N"]) -> Float[Array, "N K"]:
    return take(table, (_indices(len(actions)), actions))


def sum_middle(terms: Float[Array, "N K S"]) -> Float[Array, "N S"]:
    if terms.shape[1] > _FEW:
        return terms.sum(1)
    return fold(jnp.add, [terms[:, k] for k in range(terms.shape[1])])


def _indices(size: int) -> Array:
    return jnp.arange(size, dtype=jnp.int32)
