"""Branches and loops that stay cheap under `vmap`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from probjax._core.sharding import likely_layout, outside_vmap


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


def select[T](flag: Array, chosen: T, otherwise: T) -> T:
    """`jnp.where` on pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(flag, a, b), chosen, otherwise)


def update_if[T](flag: Array, update: Callable[[], T], otherwise: T) -> T:
    """`update()` if `flag`. Under `vmap` the work is skipped when no member needs it."""
    return lax.cond(
        any_in_batch(flag), lambda: select(flag, update(), otherwise), lambda: otherwise
    )


def skip_unless[T](flag: Array, compute: Callable[[], T], shortcut: T) -> T:
    """Like `update_if`, if `compute()` is right for every member: no selection is needed."""
    return lax.cond(any_in_batch(flag), compute, lambda: shortcut)


def on_own_members[T](batched: Callable[..., T], is_mapped: Any, arguments: tuple) -> T:
    """`batched(*arguments)`, where each device of a mesh gets its own members of the batch.

    A loop over the whole batch would make every device do all of it. This is for batching rules,
    and must not be differentiated.
    """
    leaves, structure = jax.tree.flatten(arguments)
    flags = jax.tree.leaves(is_mapped)
    layout = likely_layout(_parted(leaves, flags)[0])
    if not layout.axes:
        return batched(*arguments)

    def whole(*leaves: Any) -> T:
        return batched(*structure.unflatten(leaves))

    def split(*leaves: Any) -> T:
        with outside_vmap():
            return layout.map(lambda *parts: whole(*_merged(*parts)), *_parted(leaves, flags))

    nestable = jax.custom_batching.custom_vmap(split)

    @nestable.def_vmap
    def _(_: int, is_outer: Any, *leaves: Any) -> tuple[T, Any]:
        """Of nested batches, the devices share the outermost that they can."""
        axes = tuple(0 if flag else None for flag in is_outer)
        if likely_layout(_parted(leaves, is_outer)[0]).axes:
            result = on_own_members(jax.vmap(whole, axes), is_outer, leaves)
        else:
            result = jax.vmap(split, axes)(*leaves)
        return result, jax.tree.map(lambda _: True, result)

    return nestable(*leaves)


def map_members[T](function: Callable[..., T], axes: Any, arguments: tuple) -> T:
    """`jax.vmap(function, axes)(*arguments)`, for a function made of small sequential steps.

    A CPU compiles such a loop into one kernel only for a single member, so it takes them in turn.
    """
    function = jax.jit(function)
    is_mapped = [axis is not None for axis in jax.tree.structure(arguments).flatten_up_to(axes)]
    in_turn = functools.partial(_in_turn, function, is_mapped)

    def batched(*arguments: Any) -> T:
        return lax.platform_dependent(*arguments, cpu=in_turn, default=jax.vmap(function, axes))

    return on_own_members(batched, is_mapped, arguments)


def member_by_member[T](function: Callable[..., T]) -> Callable[..., T]:
    """`function`, whose members `vmap` takes in turn on a CPU. It must not be differentiated."""
    function = jax.jit(function)
    in_turn: Any = jax.custom_batching.custom_vmap(function)

    @in_turn.def_vmap
    def _(_: int, is_mapped: Any, *arguments: Any) -> tuple[T, Any]:
        batched = functools.partial(_in_turn, in_turn, jax.tree.leaves(is_mapped))
        result = on_own_members(batched, is_mapped, arguments)
        return result, jax.tree.map(lambda _: True, result)

    return lambda *arguments: lax.platform_dependent(*arguments, cpu=in_turn, default=function)


def _in_turn[T](function: Callable[..., T], is_mapped: list[bool], *arguments: Any) -> T:
    leaves, structure = jax.tree.flatten(arguments)
    own, shared = _parted(leaves, is_mapped)
    return lax.map(lambda own: function(*structure.unflatten(_merged(own, shared))), own)


def _parted(leaves: Sequence[Any], is_mapped: list[bool]) -> tuple[list[Any], list[Any]]:
    pairs = list(zip(leaves, is_mapped, strict=True))
    return [x if flag else None for x, flag in pairs], [None if flag else x for x, flag in pairs]


def _merged(own: list[Any], shared: list[Any]) -> list[Any]:
    return [b if a is None else a for a, b in zip(own, shared, strict=True)]
