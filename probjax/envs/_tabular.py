"""Finite MDPs as environments."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from probjax._core import checks
from probjax._core.arguments import count
from probjax._core.arrays import as_array
from probjax._core.kernel import kernel
from probjax._numerics.alias import AliasTable
from probjax._numerics.cells import after, load
from probjax.envs._base import BuiltIn
from probjax.mdp import _arguments
from probjax.mdp._bellman import prepare
from probjax.mdp._model import MDP

_FLAGS = {"convert": as_array}


class Tabular(BuiltIn):
    """An MDP whose state is observed. `from_mdp` makes it.

    Attributes:
        starts: the distribution of the first state.
        moves: that of twice the next state, plus 1 if it is terminal: one look-up gives both.
        branches: that of the successor's place in its row, if the reward depends on it.
        rewards: per action or per successor; 0 for a forbidden action.
        allowed: the actions that are not forbidden.
        terminal: the states that end an episode.
        discount: the model's.
    """

    starts: AliasTable
    moves: AliasTable
    branches: AliasTable | None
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

    def checked(self, name: str) -> Tabular:
        checks.with_shape(f"{name}.terminal", self.terminal, "S", (self.num_observations,))
        # This is NaN if `from_mdp` was traced on a bad model.
        checks.require_fraction(f"{name}.discount", self.discount)
        return self

    def check_state(self, name: str, value: Array) -> None:
        checks.require_indices(name, value, 0, self.num_observations)

    def _start(self, words: Array) -> tuple[Array, Array]:
        state = self.starts.draw(0, words[0])
        return state, state

    def _move(self, words: Array, value: Array, action: Array) -> tuple[Array, Array, Array, Array]:
        row = value * self.num_actions + action
        arrival = self.moves.draw(row, words[0])
        row = after(arrival, row)
        if self.branches is not None:
            row = row * self.branches.shape[-1] + self.branches.draw(row, words[0])
        reward = lax.optimization_barrier(load(self.rewards, row))
        return arrival >> 1, arrival >> 1, reward, arrival & 1 == 1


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
    terminal = dynamics.absorbing() & unpaid
    branches = AliasTable.of(dynamics.probs * dynamics.scales.T[..., None])
    arrivals = 2 * jnp.arange(len(terminal), dtype=jnp.int32) + terminal
    return Tabular(
        AliasTable.of(initial),
        branches.relabelled(dynamics.at_successors(arrivals)),
        branches if rewards.shape[-1] > 1 else None,
        rewards,
        ~jnp.isneginf(problem.rewards.T),
        terminal,
        model.discount,
        max_steps=max_steps,
    )
