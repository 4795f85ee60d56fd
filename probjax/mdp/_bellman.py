"""The Bellman backup, on dense and sparse models alike.

Tables over actions and states are [A, S] here, so that operations run along the states.
"""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from probjax._numerics.linalg import dot, sum_last
from probjax.mdp._model import MDP, Sparse, allowed_actions, probabilities

T = TypeVar("T")


class Dynamics(NamedTuple):
    """Where actions lead.

    Attributes:
        probs: as given, so that a large model is never copied.
        successors: the next states, or None if dense.
        scales: the factors that make each row sum to 1; 0 for a forbidden action.
    """

    probs: Float[Array, "S A B"]
    successors: Int[Array, "S A B"] | None
    scales: Float[Array, "A S"]

    def at_successors(self, values: Float[Array, " S"]) -> Array:
        return values if self.successors is None else _take(values, self.successors)

    def average(self, terms: Float[Array, "S A B"]) -> Float[Array, "A S"]:
        """The expectation of a quantity per successor."""
        return sum_last(jnp.multiply, self.probs, terms).T * self.scales

    def expect(self, values: Float[Array, " S"]) -> Float[Array, "A S"]:
        """The expectation of `values` at the next state."""
        if self.successors is None:
            sums = dot(self.probs.reshape(-1, len(values)), values).reshape(len(values), -1)
        else:
            sums = sum_last(lambda p, s: p * _take(values, s), self.probs, self.successors)
        return sums.T * self.scales

    def under(self, policy: Int[Array, " S"]) -> "Dynamics":
        """The Markov chain of `policy`, as dynamics with one action."""
        probs, successors = pick_rows((self.probs, self.successors), policy)
        return Dynamics(probs, successors, pick(self.scales, policy)[None])

    def staying(self) -> Bool[Array, "A S"]:
        """Whether an action is sure to leave the state as it is."""
        states = jnp.arange(len(self.probs), dtype=jnp.int32)
        if self.successors is None:
            chances = self.probs[states, :, states]
        else:
            origins = jnp.broadcast_to(states[:, None, None], self.probs.shape)
            chances = sum_last(lambda p, s, o: p * (s == o), self.probs, self.successors, origins)
        return chances.T * self.scales >= 1 - jnp.finfo(chances.dtype).eps


class Problem(NamedTuple):
    """A checked MDP, ready for backups.

    Attributes:
        rewards: the expected rewards, -inf where forbidden.
        payments: the rewards per successor, if they were given so, with 0 for -inf.
    """

    dynamics: Dynamics
    rewards: Float[Array, "A S"]
    payments: Float[Array, "S A B"] | None
    discount: Float[Array, ""]

    def under(self, policy: Int[Array, " S"]) -> "Problem":
        rewards, payments = pick(self.rewards, policy)[None], pick_rows(self.payments, policy)
        return Problem(self.dynamics.under(policy), rewards, payments, self.discount)

    def backup(self, values: Float[Array, " S"]) -> Float[Array, "A S"]:
        """Q(s, a) = R(s, a) + discount * sum over s' of P(s' | s, a) V(s')"""
        return self.rewards + self.discount * self.dynamics.expect(values)

    def stakes(self) -> Float[Array, "A S"]:
        """The expected size of the reward, whatever its sign; 0 for a forbidden action."""
        paid = self.payments
        sizes = jnp.abs(self.rewards) if paid is None else self.dynamics.average(jnp.abs(paid))
        return jnp.where(self.rewards == -jnp.inf, 0, sizes)

    def terminal(self) -> Bool[Array, " S"]:
        """The states in which nothing happens ever again."""
        idle = self.dynamics.staying() & (self.rewards == 0)
        return (idle | (self.rewards == -jnp.inf)).all(0)


def prepare(model: MDP) -> Problem:
    probs, rewards = probabilities(model), model.rewards
    allowed = allowed_actions(probs, rewards).T
    # Rows are rid of rounding, but differentiated as given.
    scales = jnp.where(allowed, 1 / sum_last(lax.stop_gradient, probs).T, 0)
    successors = model.transitions.next_states if isinstance(model.transitions, Sparse) else None
    dynamics = Dynamics(probs, successors, scales)
    if rewards.ndim == 2:
        return Problem(dynamics, rewards.T, None, model.discount)
    payments = jnp.where(rewards == -jnp.inf, 0, rewards)
    expected = jnp.where(allowed, dynamics.average(payments), -jnp.inf)
    return Problem(dynamics, expected, payments, model.discount)


def pick(table: Float[Array, "A S"], policy: Int[Array, " S"]) -> Float[Array, " S"]:
    """The entry of each state's action."""
    states = jnp.arange(len(policy), dtype=policy.dtype)
    return _take(table.reshape(-1), policy * len(policy) + states)


def pick_rows(arrays: T, policy: Int[Array, " S"]) -> T:
    """Cut each array [S, A, ...] in a pytree down to [S, 1, ...], for each state's action."""

    def rows(array: Array) -> Array:
        indices = jnp.arange(len(policy), dtype=policy.dtype) * array.shape[1] + policy
        return _take(array.reshape(-1, *array.shape[2:]), indices)[:, None]

    return jax.tree.map(rows, arrays)


def greedy(
    q_values: Float[Array, "A S"], first: Array | int = 0
) -> tuple[Float[Array, " S"], Int[Array, " S"]]:
    """The best value in each state, and its action. Ties go to the next from `first` on."""
    best, size = q_values.max(0), len(q_values)
    ranks = (jnp.arange(size, dtype=jnp.int32)[:, None] - first) % size
    return best, (jnp.where(q_values == best, ranks, size - 1).min(0) + first) % size


def _take(array: Array, indices: Array) -> Array:
    # XLA clamps indices itself, and a bad one has spoiled the result already.
    return array.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
