"""Batches of long sequential runs on a CPU."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
from jax import Array
from jax.core import eval_jaxpr

from probjax._core.batching import member_by_member

T = TypeVar("T")


def in_turns(run: Callable[[], T]) -> T:
    """`run()`, which may close over anything. Under `vmap` a CPU takes the members in turn.

    A loop of small steps is one kernel only for a single member. Derivatives take the plain route.
    """
    closed, shapes = jax.make_jaxpr(run, return_shape=True)()

    def plain(*inputs: Array) -> list[Array]:
        return eval_jaxpr(closed.jaxpr, inputs)

    chosen = jax.custom_jvp(member_by_member(plain))
    chosen.defjvp(functools.partial(jax.jvp, plain))
    return jax.tree.structure(shapes).unflatten(chosen(*closed.consts))
