"""Branches and loops that stay cheap under `vmap`."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

T = TypeVar("T")


@jax.custom_batching.custom_vmap
def all_in_batch(flag: Array) -> Array:
    """`flag`, or under `vmap` whether it holds for every member.

    A batched predicate makes `lax.cond` run both branches. This one is never batched, so use it
    to choose a shortcut whose alternative is right for every member. Booleans carry no
    derivative, which keeps `custom_vmap` out of reverse mode.
    """
    return flag


@all_in_batch.def_vmap
def _(axis_size: int, in_batched: Any, flag: Array) -> tuple[Array, bool]:
    return all_in_batch(jnp.all(flag)), False


def any_in_batch(flag: Array) -> Array:
    return ~all_in_batch(~flag)


def batch_size(inputs: Any) -> Array:
    """The members of all the `vmap`s around that map over `inputs`: a constant to the compiler."""
    flags = [x.ravel()[:1] == 0 for x in jax.tree.leaves(inputs)]
    return _times_members(jnp.int32(1), jnp.concatenate(flags).any())


@jax.custom_batching.custom_vmap
def _times_members(number: Array, flag: Array) -> Array:
    return number


@_times_members.def_vmap
def _(axis_size: int, in_batched: Any, number: Array, flag: Array) -> tuple[Array, bool]:
    return _times_members(number * axis_size, flag.any()), False


def select(flag: Array, chosen: T, otherwise: T) -> T:
    """`jnp.where` on pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(flag, a, b), chosen, otherwise)


def update_if(flag: Array, update: Callable[[], T], otherwise: T) -> T:
    """`update()` if `flag`. Under `vmap` the work is skipped when no member needs it."""
    return lax.cond(
        any_in_batch(flag), lambda: select(flag, update(), otherwise), lambda: otherwise
    )


def skip_unless(flag: Array, compute: Callable[[], T], shortcut: T) -> T:
    """Like `update_if`, if `compute()` is right for every member: no selection is needed."""
    return lax.cond(any_in_batch(flag), compute, lambda: shortcut)


def map_members(function: Callable[..., T], axes: Any, arguments: tuple) -> T:
    """`jax.vmap(function, axes)(*arguments)`, for a function made of small sequential steps.

    A CPU compiles such a loop into one kernel only for a single member, so it takes them in turn.
    """
    function = jax.jit(function)
    leaves, structure = jax.tree.flatten(arguments)
    mapped = [axis is not None for axis in structure.flatten_up_to(axes)]

    def member(own: list[Array]) -> T:
        entries = iter(own)
        pairs = zip(leaves, mapped, strict=True)
        return function(*structure.unflatten(next(entries) if m else leaf for leaf, m in pairs))

    return lax.platform_dependent(
        [leaf for leaf, is_mapped in zip(leaves, mapped, strict=True) if is_mapped],
        cpu=lambda own: lax.map(member, own),
        default=jax.vmap(member),
    )


def member_by_member(function: Callable[..., T]) -> Callable[..., T]:
    """`function`, whose members `vmap` takes in turn on a CPU. It must not be differentiated."""
    function = jax.jit(function)
    in_turn: Any = jax.custom_batching.sequential_vmap(function)
    return lambda *arguments: lax.platform_dependent(*arguments, cpu=in_turn, default=function)
