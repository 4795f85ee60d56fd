"""Whole episodes side by side, in memory that does not grow with their length."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from probjax._core.batching import any_in_batch, select
from probjax._core.hardware import Tuning, tuned
from probjax._core.kernel import raise_unless
from probjax._numerics.words import words_at
from probjax.rl._simulator import UNSOUND, Simulator
from probjax.rl._walking import Actor, Trajectory, start_many, stepper, words_per_step

# How long to wait for an episode to end, if nothing sets a limit.
_PATIENCE = 100_000
_BLOCK_STEPS = 32


class Verdict(NamedTuple):
    """Whether all steps were sound, and all episodes are over."""

    is_sound: Array
    is_over: Array


class Episodes(NamedTuple):
    """An episode is over when it ends, or when its discount has fallen below rounding."""

    simulator: Simulator
    actor: Actor
    seed: Array
    discount: Array
    max_steps: int | None

    @property
    def limit(self) -> int:
        limit = self.max_steps or getattr(self.simulator.env, "max_steps", None)
        return limit if isinstance(limit, int) else _PATIENCE

    def fold[T](
        self, add: Callable[[T, Trajectory, Array], T], first: T, numbers: Array
    ) -> tuple[T, Verdict]:
        """`add(total, step, discount ** time)` over the steps of each of the numbered episodes."""

        def steps_per_block(tuning: Tuning) -> int:
            return max(1, min(self.limit, _BLOCK_STEPS, tuning.episode_steps // len(numbers)))

        return tuned(steps_per_block, functools.partial(self._fold, add, first, numbers))

    def _fold[T](
        self, add: Callable[[T, Trajectory, Array], T], first: T, numbers: Array, size: int
    ) -> tuple[T, Verdict]:
        simulator, limit, dtype = self.simulator, self.limit, self.discount.dtype
        eps = jnp.finfo(dtype).eps
        num_words, move = words_per_step(simulator, self.actor), stepper(simulator, self.actor)

        def step(carry: Any, inputs: tuple[Array, Array]) -> tuple[Any, None]:
            (walker, total, weight, sound), (time, words) = carry, inputs
            walker, (step, _) = move(walker, words)
            counts = (weight > 0) & (time < limit)
            sound &= simulator.is_sound(step) | ~counts
            following = jnp.where(step.is_last, 0, weight * self.discount)
            total, weight = select(counts, (add(total, step, weight), following), (total, weight))
            return (walker, total, weight, sound), None

        @jax.checkpoint
        def block(carry: Any, start: Array) -> Any:
            words = words_at(self.seed, numbers, size * num_words, first=(start + 1) * num_words)
            times = start + jnp.arange(size, dtype=jnp.int32)
            inputs = times, words.reshape(size, num_words, len(numbers))
            return lax.scan(jax.vmap(step, (0, (None, 1))), carry, inputs)[0]

        def unless_over(carry: Any, start: Array) -> tuple[Any, None]:
            goes_on = any_in_batch((carry[2] > eps**2).any())
            return lax.cond(goes_on, block, lambda carry, _: carry, carry, start), None

        walkers = start_many(simulator, words_at(self.seed, numbers, num_words), dtype)
        totals, weights, sound = jax.vmap(lambda _: (first, jnp.ones((), dtype), True))(numbers)
        starts = jnp.arange(0, limit, size, dtype=jnp.int32)
        (_, totals, weights, sound), _ = lax.scan(
            unless_over, (walkers, totals, weights, sound), starts
        )
        return totals, Verdict(sound.all(), (weights <= eps).all())

    def require(self, verdict: Verdict) -> None:
        raise_unless(verdict.is_sound.all(), UNSOUND)
        if self.max_steps is None:
            message = (
                f"an episode did not end in {self.limit:,} steps: give max_steps, here or to env"
            )
            raise_unless(verdict.is_over.all(), message)
