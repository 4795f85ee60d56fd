"""The choice between a sequential pass over a series and one that is parallel in time."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from probjax._core.arguments import Static, one_of
from probjax._core.batching import all_in_batch, batch_size
from probjax._core.hardware import Tuning, possible_tunings, tuned, tuned_lazily
from probjax._core.kernel import full_precision

METHOD = one_of("auto", "sequential", "parallel")
AUTO = Static("auto")
_ANY_NUMBER = 2**31 - 1


class Job(NamedTuple):
    """What decides the path: the user's `method`, and the sizes of `members` like series."""

    method: Static
    length: int
    width: int
    members: int = 1

    def most_members(self, tuning: Tuning) -> int:
        """The largest batch that runs in parallel in time. A larger one is wide enough as it is."""
        if self.method != AUTO:
            return _ANY_NUMBER if self.method.value == "parallel" else 0
        if self.length < tuning.parallel_steps or self.width > tuning.parallel_width:
            return 0
        return min(self.length, tuning.parallel_entries // (self.length * self.width**2))

    def lanes(self, tuning: Tuning) -> int:
        """The most lanes for each series, or 0 for the sequential path."""
        if not 0 < self.members <= self.most_members(tuning):
            return 0
        return max(tuning.lane_entries // (self.members * self.width**2), tuning.least_lanes)

    @property
    def is_sequential(self) -> bool:
        return not any(map(self.lanes, possible_tunings()))


def run_by_method[T](
    job: Job,
    parallel: Callable[..., tuple[T, Array]],
    sequential: Callable[..., T],
    *arguments: Any,
) -> T:
    """`parallel(*arguments, lanes)` if that is the path and says that it is sound, and otherwise
    `sequential(*arguments)`. It must not be differentiated: `custom_vmap` has no reverse mode."""
    if job.is_sequential:
        return sequential(*arguments)
    # A None among the arguments would break forward mode through `custom_vmap`.
    leaves, structure = jax.tree.flatten(arguments)
    in_order = jax.jit(lambda leaves: sequential(*structure.unflatten(leaves)))

    def in_parallel(leaves: list[Array], lanes: int) -> tuple[T, Array]:
        return parallel(*structure.unflatten(leaves), lanes)

    @jax.custom_batching.custom_vmap
    def general(leaves: list[Array]) -> T:
        shapes = jax.eval_shape(in_order, leaves)

        def attempt(tuning: Tuning, leaves: list[Array]) -> tuple[T, Array]:
            lanes = job.lanes(tuning)
            return in_parallel(leaves, lanes) if lanes else _declined(shapes)

        tried = tuned_lazily(attempt, _declined(shapes), leaves)
        return _if_sound(*tried, lambda: in_order(leaves))

    @general.def_vmap
    @full_precision
    def _(number: int, batched: Any, leaves: list[Array]) -> tuple[T, Any]:
        if not any(batched[0]):  # Only tangents are mapped.
            results = in_order(leaves)
            return results, jax.tree.map(lambda _: False, results)
        axes = ([0 if flag else None for flag in batched[0]],)

        def together(leaves: list[Array], lanes: int) -> tuple[T, Array]:
            results, is_sound = jax.vmap(lambda own: in_parallel(own, lanes), axes)(leaves)
            return results, is_sound.all()

        batch = job._replace(members=job.members * number)
        results = run_by_method(batch, together, jax.vmap(in_order, axes), leaves)
        return results, jax.tree.map(lambda _: True, results)

    return general(leaves)


def derive_by_method[T](
    job: Job,
    run: Callable[[int], tuple[T, Array]],
    inputs: Any,
    is_safe: Callable[[int], Array | bool] = lambda lanes: True,
) -> T:
    """`run(lanes)`, or `run(0)` if that is not the path or not sound, in a form that JAX can
    differentiate. `inputs` tell the size of a batch, if only to the compiler.

    An overflow would reach the derivative even from a result that is not used, so `is_safe(lanes)`
    must rule that out beforehand.
    """
    if job.is_sequential:
        return run(0)[0]
    sequential, members = jax.jit(lambda: run(0)[0]), batch_size(inputs)
    decline = functools.partial(_declined, jax.eval_shape(sequential))

    def attempt(plan: tuple[int, int]) -> tuple[T, Array]:
        lanes, most_members = plan
        if not lanes:
            return decline()
        may_run = lax.cond(members <= most_members, lambda: is_safe(lanes), lambda: False)
        return lax.cond(all_in_batch(may_run), lambda: run(lanes), decline)

    tried = tuned(lambda tuning: (job.lanes(tuning), job.most_members(tuning)), attempt)
    return _if_sound(*tried, sequential)


def _declined(shapes: Any) -> tuple[Any, Array]:
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes), jnp.array(False)


def _if_sound[T](result: T, is_sound: Array, sequential: Callable[[], T]) -> T:
    """The sequential pass stands outside the choice of platform, so that it is traced once. Where
    it is the path, the compiler sees a constant, and drops the rest."""
    return lax.cond(all_in_batch(is_sound), lambda: result, sequential)
