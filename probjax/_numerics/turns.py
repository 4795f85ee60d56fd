"""Batches of long sequential runs on a CPU."""

import functools
from collections.abc import Callable

import jax

from probjax._core.batching import member_by_member
from probjax._numerics.closures import opened


def in_turns[T](run: Callable[[], T]) -> T:
    """`run()`, which may close over anything. Under `vmap` a CPU takes the members in turn.

    A loop of small steps is one kernel only for a single member. Derivatives take the plain route.
    """
    # The program holds no tracer: those that `run` closes over become its arguments.
    whole = opened(run, with_derivative=False)
    plain = functools.partial(whole.func)
    chosen = jax.custom_jvp(member_by_member(plain))
    chosen.defjvp(functools.partial(jax.jvp, plain))
    return chosen(*whole.args)
