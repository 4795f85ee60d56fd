"""Work that each device of a mesh does on its own rows."""

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax._src import core as jax_core
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec


@jax.tree_util.register_static
class Layout(NamedTuple):
    """The axes of a mesh that split the leading axis of some arrays. By default there are none.

    Derivative rules are traced after a kernel has returned, so data must carry its layout.
    """

    mesh: AbstractMesh | None = None
    axes: tuple[str, ...] = ()

    @property
    def num_shards(self) -> int:
        return 1 if self.mesh is None else math.prod(self.mesh.shape[axis] for axis in self.axes)

    def dividing(self, length: int) -> Layout:
        """This layout with as many of its axes as split `length` rows evenly."""
        kept = self._replace(axes=())
        for axis in self.axes:
            wider = kept._replace(axes=(*kept.axes, axis))
            kept = wider if length > 0 and length % wider.num_shards == 0 else kept
        return kept if kept.num_shards > 1 else Layout()

    def map[T](self, function: Callable[..., T], rows: Any, *shared: Any) -> T:
        """`function(rows, *shared)` on each device's rows, with the results joined end to end."""
        if not self.axes:
            return function(rows, *shared)
        split, whole = PartitionSpec(self.axes), PartitionSpec()
        specs = split, *[whole] * len(shared)
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=specs, out_specs=split, check_vma=False
        )(rows, *shared)

    def sum[T](self, function: Callable[..., T], rows: Any, *shared: Any) -> T:
        """Like `map`, with the results added up."""
        if not self.axes:
            return function(rows, *shared)

        # A psum in here would make derivatives too large by the number of devices.
        def stackable(*arguments: Any) -> T:
            return jax.tree.map(lambda x: jnp.expand_dims(x, 0), function(*arguments))

        stacked = self.map(stackable, rows, *shared)
        return jax.tree.map(functools.partial(jnp.sum, axis=0), stacked)


def is_on_mesh(array: Array) -> bool:
    """Whether the compiler may have to divide an operation on `array` among devices."""
    return bool(jax.typeof(array).sharding.mesh.auto_axes)


def replicated(array: Array) -> Array:
    """`array`, whole on every device. Otherwise XLA may gather a larger one that meets it."""
    if not is_on_mesh(array):
        return array
    whole = NamedSharding(jax.typeof(array).sharding.mesh, PartitionSpec())
    return lax.with_sharding_constraint(array, whole)


def likely_layout(rows: Any) -> Layout:
    """The layout of traced arrays, whose type shows their mesh but not how they lie on it."""
    for leaf in jax.tree.leaves(rows):
        mesh = jax.typeof(leaf).sharding.mesh
        if mesh.auto_axes:
            known = tuple(axis for axis in mesh.auto_axes if axis in _vmapped_axes())
            return Layout(mesh, known or mesh.auto_axes).dividing(len(leaf))
    return Layout()


def _vmapped_axes() -> frozenset[str]:
    """The explicit axes that split the batch of an enclosing `vmap`."""
    return getattr(jax_core.get_axis_env(), "explicit_mesh_axis_names", frozenset())


def outside_vmap() -> Any:
    """A context for a batching rule, which sees the whole batch and may split it.

    JAX hides the batch's explicit axes from `shard_map` even there, and has no public way out.
    """
    hidden = _vmapped_axes()
    return jax_core.remove_explicit_mesh_axis_names(hidden) if hidden else contextlib.nullcontext()


_given: contextvars.ContextVar[Layout] = contextvars.ContextVar("layout")


@contextlib.contextmanager
def given(layout: Layout) -> Iterator[None]:
    """Tell `layout_of` how the data of the kernel that is being traced lies."""
    token = _given.set(layout)
    try:
        yield
    finally:
        _given.reset(token)


def layout_of(data: Any) -> Layout:
    """The layout of a kernel's points, sequences or states. Call it in the body, not in a rule."""
    return _given.get(Layout()).dividing(len(jax.tree.leaves(data)[0]))
