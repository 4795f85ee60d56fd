"""The border between a caller's mesh and a kernel, in which every axis is automatic.

JAX's types say which explicit axes split an array and, in `shard_map`, along which axes it varies.
Every loop and gather would have to agree with both, so a kernel sheds them on the way in.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax import lax
from jax.core import ShapedArray, Tracer, eval_context
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import (
    AbstractMesh,
    AxisType,
    ManualAxisType,
    Mesh,
    NamedSharding,
    PartitionSpec,
    get_abstract_mesh,
    use_abstract_mesh,
)

from probjax._core import sharding
from probjax._core.sharding import Layout

T = TypeVar("T")

_NO_MESH = AbstractMesh((), ())


@jax.tree_util.register_static
class Placement(NamedTuple):
    """The mesh of a call, and its axes that split the rows of the data."""

    mesh: AbstractMesh
    axes: tuple[str, ...]

    @classmethod
    def of(cls, arguments: Any, data: Any) -> "Placement | None":
        """None if there is no mesh, which must be quick to find out."""
        mesh = get_abstract_mesh()
        if mesh.empty:
            meshes = map(_mesh_of, jax.tree.leaves(arguments))
            mesh = next((mesh for mesh in meshes if mesh is not _NO_MESH), None)
        if mesh is None:
            return None
        return cls(mesh, next(filter(None, map(_row_axes, jax.tree.leaves(data))), ()))

    def enter(self, arguments: T) -> T:
        inner = NamedSharding(_automatic(self.mesh), PartitionSpec())
        return jax.sharding.reshard(arguments, inner) if self.mesh.explicit_axes else arguments

    def leave(self, results: T, *, by_row: bool = False) -> T:
        """Along explicit axes they are replicated or, `by_row`, split like the data."""
        axes = tuple(axis for axis in self.axes if by_row and axis in self.mesh.explicit_axes)
        outer = NamedSharding(self.mesh, PartitionSpec(axes) if axes else PartitionSpec())
        return jax.sharding.reshard(results, outer) if self.mesh.explicit_axes else results

    def run(self, body: Callable[[Any], tuple], arguments: Any, *, by_row: bool) -> tuple:
        """`body(arguments)` while tracing. Only its first result can be `by_row`."""
        varying = frozenset().union(*map(_varying, jax.tree.leaves(arguments)))
        inner = _automatic(self.mesh)
        with use_abstract_mesh(inner), sharding.given(Layout(inner, self.axes)):
            results = body(self.enter(_unmarked(arguments, varying)))
            first, *others = _marked(results, varying)
        return self.leave(first, by_row=by_row), *self.leave(others)


def _mesh_of(leaf: Any) -> AbstractMesh:
    if isinstance(leaf, Tracer):
        mesh = jax.typeof(leaf).sharding.mesh
        return _NO_MESH if mesh.empty else mesh
    placed = getattr(leaf, "sharding", None)
    return placed.mesh.abstract_mesh if isinstance(placed, NamedSharding) else _NO_MESH


def _row_axes(array: Any) -> tuple[str, ...]:
    if _mesh_of(array) is _NO_MESH or array.ndim == 0:
        return ()
    placed = jax.typeof(array).sharding if isinstance(array, Tracer) else array.sharding
    if axes := placed.spec and placed.spec[0]:
        return axes if isinstance(axes, tuple) else (axes,)
    # Automatic axes do not show in a tracer. Under vmap they more likely split the batch.
    is_hidden = isinstance(array, Tracer) and getattr(array, "batch_dim", None) is None
    return placed.mesh.auto_axes if is_hidden else ()


def _automatic(mesh: AbstractMesh) -> AbstractMesh:
    return mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))


def _varying(array: Any) -> frozenset[str]:
    return jax.typeof(array).manual_axis_type.varying


def _unmarked(arrays: T, varying: frozenset[str]) -> T:
    def unmark(array: Any) -> Any:
        # The transpose of this cast adds up the devices' derivatives in an array that they share.
        if missing := tuple(varying - _varying(array)):
            array = lax.pcast(array, missing, to="varying")
        return _mark.bind(array, before=varying, after=frozenset())

    return jax.tree.map(unmark, arrays) if varying else arrays


def _marked(arrays: T, varying: frozenset[str]) -> T:
    if not varying:
        return arrays
    return jax.tree.map(lambda x: _mark.bind(x, before=frozenset(), after=varying), arrays)


def _marked_type(array: ShapedArray, before: frozenset[str], after: frozenset[str]) -> ShapedArray:
    placed = array.sharding.update(mesh=get_abstract_mesh())
    return array.update(sharding=placed, manual_axis_type=ManualAxisType(varying=after))


# The identity, which changes only the axes along which an array is said to vary.
_mark = Primitive("mark_varying")
_mark.def_impl(lambda array, **_: array)
_mark.def_abstract_eval(_marked_type)
mlir.register_lowering(_mark, lambda _, array, **__: [array])
batching.defvectorized(_mark)
ad.deflinear2(_mark, lambda slope, _, before, after: [_mark.bind(slope, before=after, after=before)])


def on_automatic_axes(array: Any) -> Any:
    """A concrete array in the same place, with a type that any operation accepts."""
    if not _mesh_of(array).explicit_axes:
        return array
    mesh, spec = array.sharding.mesh, array.sharding.spec
    with eagerly():
        return jax.device_put(array, NamedSharding(Mesh(mesh.devices, mesh.axis_names), spec))


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Operations on concrete arrays run at once, whatever transformation or mesh is in force."""
    with eval_context(), use_abstract_mesh(_NO_MESH):
        yield


def inspect_off_mesh(function: Callable[[Any], Any], arguments: Any) -> None:
    """Call `function` for its errors. Concrete arguments stay so, and tracers lose their mesh."""
    leaves, structure = jax.tree.flatten(arguments)
    types = {i: jax.typeof(leaf) for i, leaf in enumerate(leaves) if isinstance(leaf, Tracer)}

    def call(traced: dict[int, Any]) -> None:
        merged = [traced[i] if i in traced else on_automatic_axes(x) for i, x in enumerate(leaves)]
        function(structure.unflatten(merged))

    with eagerly():
        plain = {
            i: jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type)
            for i, x in types.items()
        }
        jax.eval_shape(call, plain)


def to_host(array: Any) -> np.ndarray:
    """A small concrete array in NumPy, even if other processes hold parts of it."""
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        with eagerly():
            array = jax.device_put(array, array.sharding.update(spec=PartitionSpec()))  # pyright: ignore
    return np.asarray(array)
