"""Beliefs about where actions lead: counts of what was seen, beside a prior."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int, UInt32

from probjax._core.arrays import as_indices
from probjax._core.pytree import Model
from probjax._numerics.cells import after, cell, with_cell
from probjax._numerics.gamma import dirichlet, softmax_first
from probjax._numerics.linalg import fold, sum_last
from probjax._numerics.scan import entry, with_entry
from probjax._numerics.words import below, stream, uniform
from probjax.mdp._dynamics import IN_BOUNDS
from probjax.mdp._model import Sparse


class Dirichlet(Model):
    """Any state may follow, by probabilities that are Dirichlet(concentration + counts).

    Attributes:
        counts: how often each state followed each state and action. With a first axis of 1, the
            next state depends on the action alone.
        concentration: the prior's, in any shape that broadcasts to the counts.
    """

    counts: Float[Array, "#S A S"]
    concentration: Float[Array, "#S #A #S"]

    def with_one(
        self, state: Array, action: Array, arrival: Array, weight: Array | int = 1
    ) -> tuple[Self, Array]:
        """With one more step, if `weight` is 1, and whether that found room."""
        index = self._row(state), action, arrival
        counts = with_cell(self.counts, cell(self.counts, *index) + weight, *index)
        return self.replace(counts=counts), jnp.array(True)

    def with_many(
        self, states: Array, actions: Array, arrivals: Array, given: Array
    ) -> tuple[Self, Array]:
        _, num_actions, num_states = shape = self.counts.shape
        places = (self._row(states) * num_actions + actions) * num_states + arrivals
        counts = self.counts.ravel().at[places].add(given, **IN_BOUNDS)
        return self.replace(counts=counts.reshape(shape)), jnp.array(True)

    def _row(self, state: Array) -> Array:
        return state * (len(self.counts) > 1)

    def all_counts(self) -> Float[Array, "#S A S"]:
        return self.counts

    def chances(self, counts: Float[Array, "... A S"], states: Any = ...) -> Array:
        """The posterior mean in the rows of `states`, if they had these counts."""
        weights = counts + jnp.broadcast_to(self.concentration, self.counts.shape)[states]
        # The derivative of a quotient squares its divisor, which may be tiny.
        weights /= lax.stop_gradient(_row_totals(weights))
        return weights / _row_totals(weights)

    def draw(self, seeds: UInt32[Array, "6 2"]) -> tuple[Float[Array, "S A #S"], None]:
        """Probabilities from the posterior, with the axes reversed."""
        weights = (self.counts + self.concentration).T
        return dirichlet(seeds[2:], weights.reshape(len(weights), -1)).reshape(weights.shape), None


class SparseDirichlet(Model):
    """Few states may follow (Friedman and Singer, 1999). Their number k is drawn first, then the
    states themselves, evenly, and then their probabilities, from a symmetric Dirichlet.

    Attributes:
        counts, next_states: how often which states followed, in the order that they were first
            seen. A slot whose count is 0 is free.
        concentration: that of each of the k states.
        sparsity: the prior probability of k, from 1 to B, is proportional to k^-sparsity.
    """

    counts: Float[Array, "S A B"]
    next_states: Int[Array, "S A B"] = dataclasses.field(metadata={"convert": as_indices})
    concentration: Float[Array, ""]
    sparsity: Float[Array, ""]

    def with_one(
        self, state: Array, action: Array, arrival: Array, weight: Array | int = 1
    ) -> tuple[Self, Array]:
        width = self.counts.shape[-1]
        counts, next_states, slot = into_slots(
            self.counts,
            self.next_states,
            lambda slot: (state, action, slot),
            width,
            arrival,
            weight,
        )
        return self.replace(counts=counts, next_states=next_states), (slot < width) | (weight == 0)

    def with_many(
        self, states: Array, actions: Array, arrivals: Array, given: Array
    ) -> tuple[Self, Array]:
        """Slot by slot: a free one goes to the first of its pair's steps that has none yet."""
        shape, length = self.counts.shape, len(states)
        pairs = states * shape[1] + actions
        counts, labels = (x.reshape(-1, shape[-1]) for x in (self.counts, self.next_states))
        is_taken, steps = counts > 0, jnp.arange(length, dtype=jnp.int32)

        def fill(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            slot, labels, slots = state
            is_waiting = slots < 0
            first = jnp.full(len(labels), length, jnp.int32)
            first = first.at[pairs].min(jnp.where(is_waiting, steps, length))
            is_new = ~entry(is_taken, slot, 1) & (first < length)
            label = jnp.where(is_new, arrivals.at[first].get(mode="clip"), entry(labels, slot, 1))
            slots = jnp.where(is_waiting & (label[pairs] == arrivals), slot, slots)
            return slot + 1, with_entry(labels, label, slot, 1), slots

        start = jnp.int32(0), labels, -given.astype(jnp.int32)
        _, labels, slots = lax.while_loop(
            lambda state: (state[0] < shape[-1]) & (state[2] < 0).any(), fill, start
        )
        counts = counts.at[pairs, slots].add(given).reshape(shape)
        return self.replace(counts=counts, next_states=labels.reshape(shape)), (slots >= 0).all()

    def all_counts(self) -> Float[Array, "S A S"]:
        return spread(self.counts, self.next_states)

    def chances(self, counts: Float[Array, "... K"], states: Any = ...) -> Float[Array, "... K"]:
        """The posterior mean of states, or slots, with these counts."""
        seen, unseen = self.rates(counts)
        return jnp.where(counts > 0, (counts + self.concentration) * seen, unseen)

    def rates(self, counts: Float[Array, "... K"]) -> tuple[Array, Array]:
        """The posterior mean per unit of weight of a state that was seen, and of each other one."""
        total, known = counts.sum(-1, keepdims=True), (counts > 0).sum(-1, keepdims=True)
        # Only histories of probability 0 have more, and they must not give NaN.
        known = jnp.minimum(known, self.counts.shape[-1])
        sizes, probs = self._size_posterior(total, known)
        shares = probs / (total + sizes * self.concentration)
        unseen = (shares * self.concentration * (sizes - known)).sum(0)
        return shares.sum(0), unseen / jnp.maximum(len(self.counts) - known, 1)

    def _size_posterior(self, total: Array, known: Array) -> tuple[Array, Array]:
        """Each k, along a new first axis, and its probability after `total` steps that reached
        `known` states: P(k) k! / (k - known)! Gamma(k c) / Gamma(k c + total)."""
        dtype, width = total.dtype, self.counts.shape[-1]
        sizes = jnp.arange(1, width + 1, dtype=dtype).reshape(-1, *[1] * total.ndim)
        weights = sizes * self.concentration
        log_factorials = lax.lgamma(jnp.arange(1, width + 2, dtype=dtype))
        spare = sizes.astype(jnp.int32) - known
        logs = lax.lgamma(sizes + 1) - self.sparsity * jnp.log(sizes) + lax.lgamma(weights + 1)
        # With Gamma(x) = Gamma(x + 1) / x, tiny concentrations cancel out.
        logs += jnp.where(total > 0, -jnp.log(sizes), 0) - _log_rise(total + (total == 0), weights)
        logs -= log_factorials.at[spare].get(mode="clip", wrap_negative_indices=False)
        return sizes, softmax_first(jnp.where(spare >= 0, logs, -jnp.inf))

    def draw(self, seeds: UInt32[Array, "6 2"]) -> tuple[Array, Int[Array, "B A S"]]:
        """Probabilities and next states from the posterior, with the axes reversed."""
        counts, labels = lax.optimization_barrier((self.counts.T, self.next_states.T))
        is_seen, slots = counts > 0, jnp.arange(len(counts), dtype=jnp.int32)[:, None, None]
        known = fold(jnp.add, is_seen.astype(jnp.int32))
        probs = lax.stop_gradient(self._size_posterior(fold(jnp.add, counts), known)[1])
        level = uniform(stream(seeds[0], *known.shape), counts.dtype)
        passed = lax.scan(lambda sum_, p: (sum_ + p, sum_), 0 * level, probs)[1]
        is_possible = lax.optimization_barrier(is_seen | (passed < level))
        weights = jnp.where(is_possible, counts + self.concentration, 0)
        ranks = below(stream(seeds[1], *counts.shape), len(self.counts) - slots)
        return dirichlet(seeds[2:], weights), _filled_up(labels, is_seen, ranks)


def _row_totals(table: Array) -> Array:
    return sum_last(lambda part: part, table)[..., None]


def _log_rise(total: Array, weight: Array) -> Array:
    """log Gamma(total + weight), up to a term without `weight`, for a total of at least 1.

    This is Stirling's series two places further on. It keeps its digits where the total is large.
    """
    shifted = total + 2
    end = shifted + weight
    series = (end - 0.5) * jnp.log1p(weight / shifted) + weight * (jnp.log(shifted) - 1)
    series += (1 / 12 - (1 / 360 - 1 / 1260 / end**2) / end**2) / end
    return series - jnp.log((1 + weight / total) * (1 + weight / (total + 1)))


def _filled_up(labels: Array, is_seen: Bool[Array, "B ..."], ranks: Array) -> Array:
    """The labels, and in the free slots the states of these ranks among those not in earlier ones.

    The ranks of all slots are a Lehmer code: this codes the labels, and then decodes the whole.
    """
    slots = jnp.arange(len(labels), dtype=jnp.int32)

    def renumber(codes: Array, change: Any, reverse: bool) -> Array:
        def step(codes: Array, slot: Array) -> tuple[Array, None]:
            pivot = lax.optimization_barrier(entry(codes, slot))
            return jnp.where(slots[:, None, None] > slot, change(codes, pivot), codes), None

        return lax.scan(step, codes, slots[:-1], reverse=reverse)[0]

    codes = jnp.where(is_seen, renumber(labels, lambda x, pivot: x - (x > pivot), False), ranks)
    return renumber(codes, lambda x, pivot: x + (x >= pivot), True)


def into_slots(
    counts: Array,
    labels: Array,
    index_of: Callable[[Array], tuple[Array, ...]],
    width: int,
    arrival: Array,
    weight: Array | int = 1,
) -> tuple[Array, Array, Array]:
    """Count `arrival` in its own or the next free one of `width` slots.

    Returns the counts, the labels, and the slot, which is `width` if all were taken.
    """

    def look(state: tuple[Array, Array]) -> tuple[Array, Array]:
        slot = state[0] + 1
        label = lax.optimization_barrier(cell(labels, *index_of(slot)))
        is_taken = cell(lax.stop_gradient(counts), *index_of(after(label, slot))) > 0
        return slot, is_taken & (label != arrival)

    slot, is_full = lax.while_loop(
        lambda state: state[1] & (state[0] < width - 1), look, (jnp.int32(-1), jnp.array(True))
    )
    index = index_of(slot)
    labels = with_cell(labels, jnp.where(weight > 0, arrival, cell(labels, *index)), *index)
    index = index_of(after(labels, slot))
    return with_cell(counts, cell(counts, *index) + weight, *index), labels, slot + is_full


def spread(counts: Float[Array, "S A B"], labels: Int[Array, "S A B"]) -> Float[Array, "S A S"]:
    """Counts in slots as counts for every state."""

    def row(counts: Array, labels: Array, zeros: Array) -> Array:
        return zeros.at[labels].add(counts)

    zeros = jnp.zeros(len(counts), counts.dtype)
    return jax.vmap(jax.vmap(row, (0, 0, None)), (0, 0, None))(counts, labels, zeros)


def as_transitions(probs: Array, next_states: Array | None, num_states: int) -> Array | Sparse:
    """A draw in the form that an MDP takes."""
    probs = jnp.broadcast_to(probs.T, (num_states, *probs.T.shape[1:]))
    return probs if next_states is None else Sparse(next_states.T, probs)
