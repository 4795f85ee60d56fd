"""The outer loop of every agent, and the learning curve that it keeps."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from probjax._core.arguments import Argument, Static, count
from probjax._core.kernel import raise_unless
from probjax._core.progress import ProgressBar
from probjax._core.pytree import Pytree
from probjax._numerics.scan import entry, stacked_zeros, with_entry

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
    def of(cls, rewards: Array, is_last: Array, earned: Array) -> Tally:
        """For each step."""
        return cls(jnp.where(is_last, earned, 0), is_last.astype(jnp.int32), rewards)


class Schedule(NamedTuple):
    """`num_steps` steps in rounds of `size`, after a short one for what is left over."""

    num_steps: int
    size: int
    num_points: int
    label: str | None

    def run[T](
        self, play: Callable[[T, int], tuple[T, Tally, Array]], state: T, first_step: Array
    ) -> tuple[T, dict[str, Array]]:
        """The last state and the curves.

        `play(state, size)` plays a round, and also returns what the open episodes have earned.
        """
        num_rounds, rest = divmod(self.num_steps, self.size)
        num_points = min(self.num_points, num_rounds)
        stops = np.arange(1, num_points + 1, dtype=np.int64) * num_rounds // num_points
        state, sums, earned = self._tallies(play, state, stops.astype(np.int32), rest)
        steps = (rest + stops * self.size).astype(np.int32)
        means = sums.returns / jnp.maximum(sums.episodes, 1)
        return state, {
            "returns": _filled(means, sums.episodes > 0, earned),
            "rewards": sums.rewards / jnp.asarray(np.diff(steps, prepend=0), means.dtype),
            "episodes": sums.episodes,
            "steps": first_step + steps,
        }

    def require_room(self, first_step: Array) -> None:
        message = f"a run, with all that resumes it, can have at most {MOST_STEPS:,} steps"
        raise_unless(first_step <= MOST_STEPS - self.num_steps, message)

    def _tallies[T](self, play: Any, state: T, stops: Any, rest: int) -> tuple[T, Tally, Array]:
        """Each point's sums, and what the open episodes had earned by its end."""
        bar = None if self.label is None else ProgressBar(self.label, len(stops))
        play = jax.jit(play, static_argnums=1)
        curves = stacked_zeros(jax.eval_shape(lambda: play(state, self.size)[1:]), len(stops))
        if rest:
            state, *parts = play(state, rest)
            curves = with_entry(curves, tuple(parts), jnp.int32(0))

        def one_round(carry: Any, _: None) -> tuple[Any, None]:
            state, curves, point, played = carry
            state, tally, earned = play(state, self.size)
            tally = jax.tree.map(jnp.add, tally, entry(curves[0], point))
            is_due = played + 1 == entry(jnp.asarray(stops), point)
            if bar is not None:
                lax.cond(is_due, bar.tick, lambda: None)
            curves = with_entry(curves, (tally, earned), point)
            return (state, curves, point + is_due, played + 1), None

        carry = state, curves, jnp.int32(0), jnp.int32(0)
        (state, curves, point, _), _ = lax.scan(one_round, carry, length=int(stops[-1]))
        if bar is not None:
            bar.close(point)
        return state, *curves


def _filled(means: Array, is_known: Array, otherwise: Array) -> Array:
    def hold(last: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        known = jnp.where(inputs[0], inputs[1], last)
        return known, known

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
