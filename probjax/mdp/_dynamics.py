"""Where actions lead, in dense and sparse models alike.

Tables over actions and states are [A, S] here, so that operations run along the states.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int

from probjax._core.batching import update_if
from probjax._core.sharding import is_on_mesh, replicated
from probjax._numerics.linalg import dot, fold, min_last, sum_last

# XLA clamps indices itself, and a bad one has spoiled the result already.
IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
_SHARED_WORK = 2**17


class Dynamics(NamedTuple):
    """The transitions of a model.

    Attributes:
        probs: as given, so that a large model is never copied.
        successors: the next states, or None if dense.
        scales: the factors that make each row sum to 1; 0 for a forbidden action. In a Markov
            chain, the rows of all a state's actions together sum to 1.
    """

    probs: Float[Array, "S A B"]
    successors: Int[Array, "S A B"] | None
    scales: Float[Array, "A S"]

    @classmethod
    def of(cls, probs: Array, successors: Array | None) -> Dynamics:
        return cls(probs, successors, 1 / row_sums(probs).T)

    def at_successors(self, values: Array) -> Array:
        return values if self.successors is None else take(values, self.successors)

    def average(self, function: Callable[..., Array], values: Array, *others: Array) -> Array:
        """The expectation [A, S] of function(values at the successor, *others), with `others`
        given per successor."""
        terms = self._reduce(sum_last, lambda p, *rest: p * function(*rest), values, others)
        return terms * self.scales

    def least(self, function: Callable[..., Array], values: Array, *others: Array) -> Array:
        """Like `average`, but the smallest over the successors that are possible."""
        top = jnp.iinfo(values.dtype).max if values.dtype == jnp.int32 else jnp.inf

        def term(prob: Array, *rest: Array) -> Array:
            return jnp.where(prob > 0, function(*rest), top)

        return jnp.where(self.scales > 0, self._reduce(min_last, term, values, others), top)

    def _reduce(self, reduce: Callable, term: Callable, values: Array, others: tuple) -> Array:
        if self.successors is None:
            return reduce(term, self.probs, values, *others).T
        arrays = self.probs, self.successors, *others
        return reduce(lambda p, s, *rest: term(p, take(values, s), *rest), *arrays).T

    def mean(self, terms: Float[Array, "S A B"]) -> Float[Array, "A S"]:
        """The expectation of a quantity per successor."""
        return sum_last(jnp.multiply, self.probs, terms).T * self.scales

    def expect(self, values: Float[Array, " S"]) -> Float[Array, "A S"]:
        """The expectation of `values` at the next state."""
        if self.successors is not None:
            return self.average(lambda value: value, values)
        sums = dot(self.probs.reshape(-1, len(values)), values).reshape(len(values), -1)
        return sums.T * self.scales

    def drift(self, values: Float[Array, " S"]) -> Float[Array, "A S"]:
        """The expected change in `values`. It is exactly 0 where they are level."""
        return self.average(jnp.subtract, values, values[:, None, None])

    def _stays(self) -> Bool[Array, "A S"]:
        """Whether an action has no chance at all of leaving the state."""
        states = jnp.arange(len(self.probs), dtype=jnp.int32)
        if self.successors is not None:
            arrays = self.probs, self.successors, states[:, None, None]
            return sum_last(lambda p, there, here: p * (there != here), *arrays).T == 0

        def look_elsewhere() -> Array:
            elsewhere = (states[:, None] != states).astype(self.probs.dtype)
            return dot(self.probs, elsewhere[..., None])[..., 0].T == 0

        # The diagonal can rule it out without a pass over the transitions.
        likely = self.probs[states, :, states].T > 0.5
        return update_if(likely.any(), look_elsewhere, likely)

    def absorbing(self) -> Bool[Array, " S"]:
        """The states that no action in use can leave."""
        return (lax.stop_gradient(self)._stays() | (self.scales == 0)).all(0)

    def under(self, policy: Int[Array, " S"]) -> Dynamics:
        """The Markov chain of `policy`, as dynamics with one action."""
        probs, successors = pick_rows((self.probs, self.successors), policy)
        return Dynamics(probs, successors, pick(self.scales, policy)[None])

    def mixed(self, weights: Float[Array, "A S"]) -> Dynamics:
        """The Markov chain of a stochastic policy. A sparse one shares the model's arrays."""
        shared = self._replace(scales=self.scales * weights)
        return shared.merged() if self.successors is None else shared

    def merged(self) -> Dynamics:
        """A Markov chain as dynamics with one action."""
        if self.successors is None:
            return Dynamics.of(dot(self.scales.T[:, None], self.probs), None)
        arrays = self.scales.T[..., None] * self.probs, self.successors
        return Dynamics.of(*(array.reshape(len(array), 1, -1) for array in arrays))

    def stepper(
        self, discounts: Array | int = 1, backward: bool = False
    ) -> Callable[[Array], Array]:
        """The map from x to discounts * P x of a Markov chain, or its transpose, for many uses."""
        probs, successors, factors = self.probs, self.successors, self.scales * discounts
        if successors is None:
            rows, factors = probs[:, 0], factors[0]
            return lambda x: dot(factors * x, rows) if backward else factors * dot(rows, x)
        weights = probs * factors.T[..., None]
        if not backward:
            return lambda x: sum_last(
                lambda part: part, sum_last(lambda w, s: w * take(x, s), weights, successors)
            )

        # A scatter runs on one core, so a large one is split in two, unless devices share it.
        cuts = [len(probs) // 2] if probs.size > _SHARED_WORK and not is_on_mesh(probs) else []
        parts = jnp.split(weights, cuts), [part.ravel() for part in jnp.split(successors, cuts)]

        def push(x: Array) -> Array:
            zeros = jnp.zeros_like(x)
            arrivals = [
                zeros.at[places].add((w * y[:, None, None]).ravel(), **IN_BOUNDS)
                for w, places, y in zip(*parts, jnp.split(x, cuts), strict=True)
            ]
            return fold(jnp.add, lax.optimization_barrier(list(map(replicated, arrivals))))

        return push

    def departures(self) -> Float[Array, "S S"]:
        """I - P for a Markov chain. The diagonal is a sum, so that rare moves keep their digits."""
        rows, identity = self.probs * self.scales.T[..., None], jnp.eye(len(self.probs), dtype=bool)
        if self.successors is None:
            moves = rows.sum(1)
        else:
            origins = jnp.arange(len(rows))[:, None, None]
            places = origins, replicated(self.successors)
            moves = replicated(
                jnp.zeros_like(identity, rows.dtype).at[places].add(replicated(rows))
            )
        moves = jnp.where(identity, 0, moves)
        return jnp.where(identity, moves.sum(1), -moves)


def row_sums(probs: Float[Array, "*T S A B"]) -> Float[Array, "*T S A"]:
    """Divided by these, rows are rid of rounding but differentiated as given.

    A negative entry is magnified, so that the one pass shows every fault in a row.
    """
    return sum_last(lambda p: jnp.minimum(p, p * 2.0**60), lax.stop_gradient(probs))


def pick(table: Float[Array, "A S"], policy: Int[Array, " S"]) -> Float[Array, " S"]:
    """The entry of each state's action."""
    if is_on_mesh(table):
        return _at_actions(table.T, policy)[:, 0]
    states = jnp.arange(len(policy), dtype=policy.dtype)
    return take(table.reshape(-1), policy * len(policy) + states)


def pick_rows[T](arrays: T, policy: Int[Array, " S"]) -> T:
    """Cut each array [S, A, ...] in a pytree down to [S, 1, ...], for each state's action."""

    def rows(array: Array) -> Array:
        if array.shape[1] == 1:
            return array
        if is_on_mesh(array):
            return _at_actions(array, policy)
        return take(array, (jnp.arange(len(policy), dtype=policy.dtype), policy))[:, None]

    return jax.tree.map(rows, arrays)


def _at_actions(array: Array, policy: Int[Array, " S"]) -> Array:
    """Only in this form can XLA tell that each state reads its own rows, on its own device."""
    return jax.vmap(lambda rows, action: rows.at[action].get(**IN_BOUNDS))(array, policy)[:, None]


def is_chosen(table: Array, policy: Int[Array, " S"]) -> Array:
    """A mask of each state's action in an [A, S] table."""
    return jnp.arange(len(table), dtype=policy.dtype)[:, None] == policy


def greedy(
    q_values: Float[Array, "A S"], first: Array | int = 0
) -> tuple[Float[Array, " S"], Int[Array, " S"]]:
    """The best value in each state, and its action. Ties go to the next from `first` on."""
    best, size = q_values.max(0), len(q_values)
    ranks = (jnp.arange(size, dtype=jnp.int32)[:, None] - first) % size
    return best, (jnp.where(q_values == best, ranks, size - 1).min(0) + first) % size


def take(array: Array, indices: Array | tuple[ArrayLike, ...]) -> Array:
    array = replicated(array) if array.ndim == 1 else array
    return array.at[indices].get(**IN_BOUNDS)
