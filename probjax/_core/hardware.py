"""The sizes and layouts that suit each kind of processor, and the choice between them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
from jax import lax

T = TypeVar("T")


class Tuning(NamedTuple):
    """A CPU wants work that fits its cache. A GPU pays for each launch, so it wants few and wide
    operations.

    Attributes:
        parallel_steps, parallel_width, parallel_entries: a series is parallel in time if it has
            at least so many steps, its state at most so many entries, and the matrices of all
            its steps, in a whole batch, at most so many.
        lane_entries, least_lanes: the entries of the matrices that all lanes hold at one step,
            and the fewest lanes.
    """

    parallel_steps: float
    parallel_width: int
    parallel_entries: int
    lane_entries: int
    least_lanes: int


CPU = Tuning(
    parallel_steps=math.inf,
    parallel_width=0,
    parallel_entries=0,
    lane_entries=2**9,
    least_lanes=8,
)
GPU = Tuning(
    parallel_steps=64,
    parallel_width=32,
    parallel_entries=2**28,
    lane_entries=2**20,
    least_lanes=64,
)

# JAX keys its caches on this, so a function traced under one tuning is not reused under another.
_assumed = jax.make_user_context()


def assuming(tuning: Tuning | None) -> Any:
    """A context in which only `tuning` is traced, on any platform. None leaves the choice open."""
    return _assumed(_assumed.value if tuning is None else tuning)


def certain_tuning() -> Tuning | None:
    """The tuning of a program that runs at once, if there is no doubt about its platform."""
    return _assumed.value or (CPU if jax.default_backend() == "cpu" else None)


def possible_tunings() -> tuple[Tuning, ...]:
    return (CPU, GPU) if _assumed.value is None else (_assumed.value,)


def tuned(choose: Callable[[Tuning], Any], run: Callable[[Any], T]) -> T:
    """`run(choose(tuning))` for the platform that the program is compiled for.

    The results must have the same shapes. Both are traced only if the choices differ.
    """
    first, *others = map(choose, possible_tunings())
    if all(other == first for other in others):
        return run(first)

    def branch(tuning: Tuning) -> Callable[[], T]:
        def run_tuned() -> T:
            with assuming(tuning):
                return run(choose(tuning))

        return run_tuned

    return lax.platform_dependent(cpu=branch(CPU), default=branch(GPU))
