"""The rollout: acting in an environment, and starting afresh whenever an episode is over."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from probjax._core.batching import select
from probjax._core.pytree import Pytree
from probjax._numerics.cells import after
from probjax._numerics.scan import scan_rollout
from probjax.rl._simulator import Simulator


class Trajectory(Pytree):
    """Steps in an environment, one episode after another.

    Attributes:
        observations, actions, rewards: what was seen, done and earned.
        next_observations: what the step led to. At an episode's last step that is its true last
            observation, and not the next entry of `observations`.
        terminated: the episode came to its end, so nothing more is to be earned.
        truncated: it was cut short.
    """

    observations: Any
    actions: Any
    rewards: Float[Array, " T"]
    next_observations: Any
    terminated: Bool[Array, " T"]
    truncated: Bool[Array, " T"]

    @property
    def is_last(self) -> Bool[Array, " T"]:
        return self.terminated | self.truncated


class Walker(Pytree):
    """Where an episode stands, and what it has earned so far."""

    observation: Any
    state: Any
    earned: Array

    @classmethod
    def start(cls, simulator: Simulator, words: Array, dtype: Any) -> Walker:
        return cls(*simulator.start(words), jnp.zeros((), dtype))


class Actor(NamedTuple):
    """A policy driven by `num_words` random words.

    `choose(words, observation)` is what a trajectory records, and `perform` makes it an action.
    """

    num_words: int
    choose: Callable[[Array, Any], Any]
    perform: Callable[[Any], Any] = lambda choice: choice


def advance(
    simulator: Simulator,
    walker: Walker,
    action: Any,
    words: Array,
    start: Callable[[Trajectory], Walker],
) -> tuple[Walker, Trajectory, Array]:
    """One step: the walker, from `start(step)` if the episode is over, the step, and the episode's
    return so far."""
    seen, state, reward, *flags = simulator.move(words, walker.state, action)
    step = Trajectory(walker.observation, action, reward.astype(walker.earned.dtype), seen, *flags)
    earned = walker.earned + step.rewards
    return select(step.is_last, start(step), Walker(seen, state, earned)), step, earned


def words_per_step(simulator: Simulator, actor: Actor) -> int:
    return sum(simulator.num_words) + actor.num_words


def stepper(
    simulator: Simulator, actor: Actor
) -> Callable[[Walker, Array], tuple[Walker, tuple[Trajectory, Array]]]:
    """`advance` under a policy, as the body of a scan over each step's words."""
    first, second = simulator.num_words[0], sum(simulator.num_words)

    def step(walker: Walker, words: Array) -> tuple[Walker, tuple[Trajectory, Array]]:
        choice = actor.choose(words[second : second + actor.num_words], walker.observation)

        def fresh(step: Trajectory) -> Walker:
            own = (
                words[:first]
                if simulator.num_observations is None
                else after(step.rewards, words[:first])
            )
            return Walker.start(simulator, own, step.rewards.dtype)

        action = actor.perform(choice)
        walker, step, earned = advance(simulator, walker, action, words[first:second], fresh)
        return walker, (step.replace(actions=choice), earned)

    return step


def start_many(simulator: Simulator, words: Array, dtype: Any) -> Walker:
    """A walker for each column of `words`."""
    own = words[: simulator.num_words[0]]
    return jax.vmap(lambda words: Walker.start(simulator, words, dtype), 1)(own)


def walk_many(
    simulator: Simulator, actor: Actor, walkers: Walker, words: Array
) -> tuple[Walker, tuple[Trajectory, Array]]:
    """T steps of N walkers, on `words` [W, T, N]."""
    own = words[: words_per_step(simulator, actor)].swapaxes(0, 1)
    return scan_rollout(jax.vmap(stepper(simulator, actor), (0, 1)), walkers, own)
