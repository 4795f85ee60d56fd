"""The sizes and layouts that suit each kind of processor, and the choice between them."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
from jax import lax

T = TypeVar("T")


class Tuning(NamedTuple):
    """A CPU wants work that fits its cache. A GPU pays for each launch, so it wants few and wide
    operations."""

    is_wide: bool


CPU = Tuning(is_wide=False)
GPU = Tuning(is_wide=True)

# JAX keys its caches on this, so a function traced under one tuning is not reused under another.
_assumed = jax.make_user_context()


def assuming(tuning: Tuning | None) -> Any:
    """A context in which only `tuning` is traced, on any platform. None leaves the choice open."""
    return _assumed(_assumed.value if tuning is None else tuning)


def certain_tuning() -> Tuning | None:
    """The tuning of a program that runs at once, if there is no doubt about its platform."""
    return _assumed.value or (CPU if jax.default_backend() == "cpu" else None)


def tuned(choose: Callable[[Tuning], Any], run: Callable[[Any], T]) -> T:
    """`run(choose(tuning))` for the platform that the program is compiled for.

    The results must have the same shapes. Both are traced only if the choices differ.
    """
    if _assumed.value is not None:
        return run(choose(_assumed.value))
    if choose(CPU) == choose(GPU):
        return run(choose(CPU))

    def branch(tuning: Tuning) -> Callable[[], T]:
        def run_tuned() -> T:
            with assuming(tuning):
                return run(choose(tuning))

        return run_tuned

    return lax.platform_dependent(cpu=branch(CPU), default=branch(GPU))
