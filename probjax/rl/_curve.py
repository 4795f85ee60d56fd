"""The outer loop of every agent, and the learning curve that it keeps."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from probjax._core.arguments import Argument, Static, count
from probjax._core.progress import ProgressBar
from probjax._core.pytree import Pytree

T = TypeVar("T")

# Steps are counted in int32, and the numbers below 0 seed the start of a run.
MOST_STEPS = 2_000_000_000


class Training(Pytree):
    """What every agent returns. A curve has a point for each of up to `num_points` periods.

    Attributes:
        returns: the mean total reward of the episodes that ended in the period. A period without
            one repeats the point before, or else the first. If none ever ended, it is the total
            so far of those under way.
        rewards: the mean reward per step.
        episodes: the number of episodes that ended.
        steps: the steps taken by the period's end, those before a `resume` included.
        state: the rest of what `resume=` needs.
    """

    returns: Float[Array, " P"]
    rewards: Float[Array, " P"]
    episodes: Int[Array, " P"]
    steps: Int[Array, " P"]
    state: Any


class Tally(NamedTuple):
    """Sums over some steps: of the returns of ended episodes, of their number, and of rewards."""

    returns: Array
    episodes: Array
    rewards: Array

    @classmethod
    def of(cls, rewards: Array, is_last: Array, earned: Array) -> "Tally":
        """For each step."""
        return cls(jnp.where(is_last, earned, 0), is_last.astype(jnp.int32), rewards)


class Schedule(NamedTuple):
    """`num_steps` steps in rounds of `size`, of which the last may be short."""

    num_steps: int
    size: int
    num_points: int
    label: str | None

    def run(
        self, play: Callable[[T], tuple[T, Tally, Array]], state: T, first_step: Array, dtype: Any
    ) -> tuple[T, dict[str, Array]]:
        """The last state and the curves. `play` also returns what the open episodes have earned."""
        num_rounds = -(-self.num_steps // self.size)
        num_points = min(self.num_points, num_rounds)
        stops = np.arange(1, num_points + 1) * num_rounds // num_points
        bar = None if self.label is None else ProgressBar(self.label, num_points)

        def one_round(carry: Any, _: None) -> tuple[Any, None]:
            state, sums, episodes, point, played = carry
            state, tally, earned = play(state)
            row = jnp.stack(
                [tally.returns + sums[point, 0], tally.rewards + sums[point, 1], earned]
            )
            sums = lax.dynamic_update_index_in_dim(sums, row, point, 0)
            episodes = lax.dynamic_update_index_in_dim(
                episodes, episodes[point] + tally.episodes, point, 0
            )
            is_due = played + 1 == jnp.asarray(stops, jnp.int32)[point]
            if bar is not None:
                lax.cond(is_due, bar.tick, lambda: None)
            return (state, sums, episodes, point + is_due, played + 1), None

        zero = jnp.int32(0)
        carry = (
            state,
            jnp.zeros((num_points, 3), dtype),
            jnp.zeros(num_points, jnp.int32),
            zero,
            zero,
        )
        (state, sums, episodes, point, _), _ = lax.scan(one_round, carry, length=num_rounds)
        if bar is not None:
            bar.close(point)
        steps = np.minimum(stops * self.size, self.num_steps).astype(np.int32)
        return state, {
            "returns": _filled(sums[:, 0] / jnp.maximum(episodes, 1), episodes > 0, sums[:, 2]),
            "rewards": sums[:, 1] / jnp.asarray(np.diff(steps, prepend=0), dtype),
            "episodes": episodes,
            "steps": first_step + steps,
        }


def _filled(means: Array, is_known: Array, otherwise: Array) -> Array:
    def hold(last: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        return (jnp.where(*inputs, last),) * 2

    held = lax.scan(hold, means[is_known.argmax()], (is_known, means))[1]
    return jnp.where(is_known.any(), held, otherwise)


def _convert_steps(name: str, value: Any) -> Static:
    """1e6 is how people write a million steps."""
    is_whole = isinstance(value, float) and value.is_integer()
    steps = count(1).convert(name, int(value) if is_whole else value)
    if steps.value > MOST_STEPS:
        raise ValueError(f"{name} must be at most {MOST_STEPS:,}, but is {value}")
    return steps


STEPS = Argument(_convert_steps)
