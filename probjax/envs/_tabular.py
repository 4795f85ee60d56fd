"""Finite MDPs as environments."""

import dataclasses

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from probjax._core import checks
from probjax._core.arguments import count
from probjax._core.arrays import as_array, as_indices
from probjax._core.kernel import kernel
from probjax._numerics.drawing import pick_in_row, thresholds
from probjax._numerics.scan import entry
from probjax._numerics.words import uniform
from probjax.envs._base import BuiltIn
from probjax.mdp import _arguments
from probjax.mdp._bellman import prepare
from probjax.mdp._model import MDP

_FLAGS = {"convert": as_array}


class Tabular(BuiltIn):
    """An MDP whose state is observed. `from_mdp` makes it.

    Attributes:
        starts, moves: the cumulative probabilities of the first state, and of each successor.
        successors: the next states, or None if the model is dense.
        rewards: per action or per successor; 0 for a forbidden action.
        allowed: the actions that are not forbidden.
        terminal: the states that end an episode.
        discount: the model's.
    """

    starts: Float[Array, " S"]
    moves: Float[Array, "S A B"]
    successors: Int[Array, "S A B"] | None = dataclasses.field(metadata={"convert": as_indices})
    rewards: Float[Array, "S A #B"]
    allowed: Bool[Array, "S A"] = dataclasses.field(metadata=_FLAGS)
    terminal: Bool[Array, " S"] = dataclasses.field(metadata=_FLAGS)
    discount: Float[Array, ""]

    @property
    def num_observations(self) -> int:
        return self.allowed.shape[-2]

    @property
    def num_actions(self) -> int:
        return self.allowed.shape[-1]

    @property
    def num_words(self) -> tuple[int, int]:
        return 1, 1

    def checked(self, name: str) -> "Tabular":
        checks.with_shape(f"{name}.starts", self.starts, "S", (self.num_observations,))
        # This is NaN if `from_mdp` was traced on a bad model.
        checks.require_fraction(f"{name}.discount", self.discount)
        return self

    def check_state(self, name: str, value: Array) -> None:
        checks.require_indices(name, value, 0, self.num_observations)

    def _start(self, words: Array) -> tuple[Array, Array]:
        state = pick_in_row(self.starts, 0, uniform(words[0], self.starts.dtype))
        return state, state

    def _move(self, words: Array, value: Array, action: Array) -> tuple[Array, Array, Array, Array]:
        row = value * self.num_actions + action
        branch = pick_in_row(self.moves, row, uniform(words[0], self.moves.dtype))
        place = row * self.moves.shape[-1] + branch
        state = branch if self.successors is None else entry(self.successors.reshape(-1), place)
        reward = entry(self.rewards.reshape(-1), row if self.rewards.shape[-1] == 1 else place)
        return state, state, reward, entry(self.terminal, state)


@kernel(model=_arguments.MODEL, initial=_arguments.DISTRIBUTION, max_steps=count(1))
def from_mdp(model: MDP, initial: Float[Array, " S"], *, max_steps: int | None = None) -> Tabular:
    """The environment that starts from the distribution `initial` and observes the state.

    An absorbing state without reward ends the episode.

    >>> import jax
    >>> env = from_mdp(MDP([[[0, 1]], [[0, 1]]], [3, 0], 0.9), [1, 0])
    >>> observation, state = env.reset(jax.random.key(0))
    >>> observation, state, reward, terminated, truncated = env.step(jax.random.key(1), state, 0)
    >>> int(observation), float(reward), bool(terminated)
    (1, 3.0, True)
    """
    problem = prepare(model)
    dynamics, rewards = problem.dynamics, jnp.where(model.rewards == -jnp.inf, 0, model.rewards)
    unpaid = (problem.stakes() == 0).all(0)
    return Tabular(
        thresholds(initial),
        thresholds(dynamics.probs * dynamics.scales.T[..., None]),
        dynamics.successors,
        rewards,
        -jnp.inf < problem.rewards.T,
        dynamics.absorbing() & unpaid,
        model.discount,
        max_steps=max_steps,
    )
