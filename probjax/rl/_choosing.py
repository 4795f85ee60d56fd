"""Epsilon-greedy choices from a table, in few steps from one state to the next.

For each state, a best action and a random one are kept ready, and drawn afresh whenever the state
is left. Acting is then a look-up, and the search for the best action overlaps the next step.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from probjax._numerics.cells import load, store
from probjax._numerics.linalg import fold, larger
from probjax._numerics.words import below, uniform, words_at

_BEST, _RANDOM, _VISITS, _WIDTH = range(4)
# Two bit masks of so many actions fit one integer.
_FEW_ACTIONS = 15
# Multiplying by 2 ** 32 over the golden ratio spreads any range of words evenly over all of them.
_SPREAD = np.uint32(2654435769)


class Menu(NamedTuple):
    """The allowed actions of each state, which come first in its row, and their number."""

    actions: Int[Array, "S A"]
    sizes: Int[Array, " S"]

    @classmethod
    def of(cls, allowed: Bool[Array, "S A"]) -> Menu:
        return cls(jnp.argsort(~allowed).astype(jnp.int32), allowed.sum(1, dtype=jnp.int32))

    def draw(self, state: Array, word: Array) -> Array:
        rank = below(word * _SPREAD, load(self.sizes, state))
        return load(self.actions, state * self.actions.shape[1] + rank)


class Choices(NamedTuple):
    """A flat table of each state's best action, random action and number of visits."""

    cells: Int[Array, " 3S"]

    @classmethod
    def drawn(cls, seed: Array, table: Float[Array, "S A"], menu: Menu) -> Choices:
        states = jnp.arange(len(table), dtype=jnp.int32)
        (words,) = words_at(seed, -2 - states, 1)
        best, random = jax.vmap(_best_of)(table, words), jax.vmap(menu.draw)(states, words)
        return cls(jnp.stack([best, random, 0 * states], 1).ravel())

    def mended(self, fresh: Choices, table: Float[Array, "S A"]) -> Choices:
        """An earlier run's, but where the values or the allowed actions have been changed."""
        old = self.cells.reshape(-1, _WIDTH)
        best, random = jnp.take_along_axis(table, old[:, :_VISITS], 1).T
        holds = jnp.stack([best == table.max(1), random > -jnp.inf, jnp.ones(len(old), bool)], 1)
        return Choices(jnp.where(holds.ravel(), self.cells, fresh.cells))

    def best(self, state: Array) -> Array:
        return load(self.cells, _WIDTH * state + _BEST)

    def action(self, state: Array, word: Array, epsilon: "Array | Falling") -> Array:
        if isinstance(epsilon, Falling):
            explores = load(self.cells, _WIDTH * state + _VISITS) < epsilon.visits_at(word)
        else:
            explores = word < (epsilon * 2.0**32).astype(jnp.uint32)
        return load(self.cells, _WIDTH * state + explores)

    def having_left(self, state: Array, word: Array, menu: Menu) -> Choices:
        place = _WIDTH * state + _VISITS
        cells = store(self.cells, place, load(self.cells, place) + 1)
        return Choices(store(cells, _WIDTH * state + _RANDOM, menu.draw(state, word)))

    def having_learned(self, state: Array, word: Array, values: Float[Array, " A"]) -> Choices:
        return Choices(store(self.cells, _WIDTH * state + _BEST, _best_of(values, word)))


class Falling(NamedTuple):
    """The epsilon (1 + n / scale) ** (-1 / root) in a state that has had n visits."""

    scale: int
    root: int

    def visits_at(self, word: Array) -> Array:
        """The number of visits below which this draw explores."""
        visits = self.scale * (uniform(word, np.dtype("float32")) ** -self.root - 1)
        return jnp.ceil(jnp.where(visits < 2e9, visits, 2e9)).astype(jnp.int32)


def _best_of(values: Float[Array, " A"], word: Array) -> Array:
    """Ties go to the first from a random action on. No part of this becomes a branch."""
    number = len(values)
    first = below(word * _SPREAD, number)
    if number <= _FEW_ACTIONS:
        top = fold(larger, list(values))
        ties = sum((value >= top).astype(jnp.int32) << a for a, value in enumerate(values))
        ties = (ties | ties << number) >> first << first
        best = lax.population_count(~ties & (ties - 1))
    else:
        actions = jnp.arange(number, dtype=jnp.int32)
        ranks = jnp.where(actions < first, actions + number, actions)
        best = fold(jnp.minimum, jnp.where(values >= fold(larger, values), ranks, 2 * number - 1))
    return (best.astype(jnp.uint32) % number).astype(jnp.int32)
