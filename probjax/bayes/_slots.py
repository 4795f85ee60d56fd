"""Transition counts laid out for sweeps, whose cost follows the number of successors seen."""

from collections.abc import Callable
from typing import Self

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from probjax._core.pytree import Pytree
from probjax._numerics.linalg import fold
from probjax._numerics.scan import window
from probjax.bayes._transitions import Dirichlet, SparseDirichlet, into_slots, spread
from probjax.mdp._dynamics import take

_GROUP = 4


class Slots(Pytree):
    """The states that were seen to follow, first, and how often. No pair uses more than `width`."""

    counts: Float[Array, "B A S"]
    next_states: Int[Array, "B A S"]
    width: Int[Array, ""]

    @classmethod
    def of(cls, transitions: Dirichlet | SparseDirichlet, is_empty: bool) -> Slots:
        counts = transitions.counts
        if isinstance(transitions, SparseDirichlet):
            labels = transitions.next_states
        elif is_empty:
            labels = jnp.zeros(counts.shape, jnp.int32)
        else:
            counts, labels = lax.top_k(counts, counts.shape[-1])
        padding = [(0, -counts.shape[-1] % _GROUP), (0, 0), (0, 0)]
        width = (counts > 0).sum(-1, dtype=jnp.int32).max()
        return cls(jnp.pad(counts.T, padding), jnp.pad(labels.T, padding), width)

    def into(self, transitions: Dirichlet | SparseDirichlet) -> Dirichlet | SparseDirichlet:
        """The same prior with these counts."""
        width = transitions.counts.shape[-1]
        counts, labels = self.counts[:width].T, self.next_states[:width].T
        if isinstance(transitions, SparseDirichlet):
            return transitions.replace(counts=counts, next_states=labels)
        return transitions.replace(counts=spread(counts, labels))

    def with_one(
        self, state: Array, action: Array, arrival: Array, weight: Array | int
    ) -> tuple[Self, Array]:
        number = len(self.counts)
        counts, labels, slot = into_slots(
            self.counts,
            self.next_states,
            lambda slot: (slot, action, state),
            number,
            arrival,
            weight,
        )
        return type(self)(counts, labels, jnp.maximum(self.width, slot + 1)), slot < number

    def total(self, term: Callable[[Array, Array], Array], values: Array) -> Float[Array, "A S"]:
        """The sum of term(count, value of the next state) over each pair's slots."""

        def group(index: Array | int) -> Array:
            counts, labels = window((self.counts, self.next_states), _GROUP * index, _GROUP)
            return fold(jnp.add, term(counts, take(values, labels)))

        if len(self.counts) == _GROUP:
            return group(0)
        groups = jnp.minimum(-(-self.width // _GROUP), len(self.counts) // _GROUP)
        return lax.fori_loop(1, groups, lambda index, sum_: sum_ + group(index), group(0))
