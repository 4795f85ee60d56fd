"""Finite POMDPs as environments."""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from probjax._core import checks
from probjax._core.arguments import one_of
from probjax._core.arrays import as_indices
from probjax._core.kernel import kernel
from probjax._core.pytree import Pytree
from probjax._numerics.alias import AliasTable
from probjax.envs._base import LIMIT, BuiltIn
from probjax.envs._tabular import Tabular, from_mdp
from probjax.mdp._dynamics import Dynamics, row_sums, take
from probjax.mdp._model import MDP, next_states, probabilities
from probjax.pomdp._acting import conditioned, predicted
from probjax.pomdp._arguments import MODEL
from probjax.pomdp._model import POMDP


class Hidden(BuiltIn):
    """A POMDP that shows its symbols. `from_pomdp` makes it.

    Attributes:
        process: what happens unseen.
        symbols: the distributions of the observations, [1 or A, S, O].
    """

    process: Tabular
    symbols: AliasTable

    @property
    def num_observations(self) -> int | None:
        return self.symbols.shape[-1] + 1

    @property
    def num_actions(self) -> int:
        return self.process.num_actions

    @property
    def discount(self) -> Array:
        return self.process.discount

    @property
    def num_words(self) -> tuple[int, int]:
        return 1, 2

    def checked(self, name: str) -> Self:
        self.process.checked(f"{name}.process")
        return self

    def check_state(self, name: str, value: Any) -> None:
        self.process.check_state(name, value)

    def _start(self, words: Array) -> tuple[Array, Any]:
        return jnp.int32(self.symbols.shape[-1]), self.process._start(words)[1]

    def _move(self, words: Array, value: Any, action: Array) -> tuple[Array, Any, Array, Array]:
        _, state, reward, ended = self.process._move(words, value, action)
        row = self._sensor(action) * self.symbols.shape[1] + state
        symbol = self.symbols.draw(row, words[1])
        return symbol, state, reward, ended

    def _sensor(self, action: Array) -> Array | int:
        return 0 if self.symbols.shape[0] == 1 else action


class Tracked(Pytree):
    """The hidden state, and the belief in it."""

    state: Int[Array, ""]
    belief: Float[Array, " S"]


class Believed(Hidden):
    """A POMDP that shows the belief that follows from its symbols."""

    initial: Float[Array, " S"]
    probs: Float[Array, "S A B"]
    successors: Int[Array, "S A B"] | None = dataclasses.field(metadata={"convert": as_indices})
    emissions: Float[Array, "#A O S"]

    @property
    def num_observations(self) -> None:
        return None

    def check_state(self, name: str, value: Any) -> None:
        super().check_state(f"{name}.state", value.state)
        checks.normalized(f"{name}.belief", value.belief)

    def _start(self, words: Array) -> tuple[Array, Any]:
        return self.initial, Tracked(super()._start(words)[1], self.initial)

    def _move(self, words: Array, value: Any, action: Array) -> tuple[Array, Any, Array, Array]:
        symbol, state, reward, ended = super()._move(words, value.state, action)
        dynamics = Dynamics(self.probs, self.successors, jnp.ones_like(self.probs.T[0]))
        factors = take(self.emissions, (self._sensor(action), symbol))
        belief = conditioned(*predicted(dynamics, value.belief, action), factors)
        return belief, Tracked(state, belief), reward, ended


@kernel(model=MODEL, max_steps=LIMIT, observe=one_of("symbol", "belief"))
def from_pomdp(model: POMDP, *, max_steps: int | None = None, observe: str = "symbol") -> Hidden:
    """The environment whose state is hidden. An absorbing state without reward ends the episode.

    Args:
        observe: "symbol" shows the model's observation. None comes before the first action, so
            `reset` shows the extra symbol O. "belief" shows `model.initial`, and from then on what
            `pomdp.update` makes of each action and symbol.

    >>> import jax
    >>> from probjax.problems import tiger
    >>> key = jax.random.key(0)
    >>> int(from_pomdp(tiger()).reset(key)[0])
    2
    >>> env = from_pomdp(tiger(), observe="belief")
    >>> belief = env.step(jax.random.key(1), env.reset(key)[1], 0)[0]
    >>> print(belief.sort())
    [0.15 0.85]
    """
    rewards = model.rewards[..., 0] if model.rewards.shape[-1] == 1 else model.rewards
    seen = MDP(model.transitions, rewards, model.discount)
    hidden = from_mdp(seen, model.initial), AliasTable.of(model.emissions)
    if observe == "symbol":
        return Hidden(*hidden, max_steps=max_steps)
    probs = probabilities(seen) / row_sums(probabilities(seen))[..., None]
    return Believed(
        *hidden, model.initial, probs, next_states(seen), model.emissions.mT, max_steps=max_steps
    )
