"""The border between a caller's mesh and a kernel, in which every axis is automatic.

JAX's types say which explicit axes split an array and, in `shard_map`, along which axes it varies.
Every loop and gather would have to agree with both, so a kernel sheds them on the way in.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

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

# From the rank of a result, its axis that has an entry for each row of the data, if any.
RowAxis = Callable[[int], int | None]

_NO_MESH = AbstractMesh((), ())


@jax.tree_util.register_static
class Placement(NamedTuple):
    """Where a call runs.

    Attributes:
        mesh: that of the arguments.
        axes: those of its axes that split the rows of the data.
        stays_automatic: whether the results do. With no mesh set, JAX cannot start a derivative
            outside `jit` from a result on explicit axes.
    """

    mesh: AbstractMesh
    axes: tuple[str, ...]
    stays_automatic: bool

    @classmethod
    def of(cls, arguments: Any, data: Any) -> Placement | None:
        """None if there is no mesh, which must be quick to find out."""
        leaves, in_force = jax.tree.leaves(arguments), get_abstract_mesh()
        meshes = [_mesh_of(x) for x in leaves if is_spread(x)] if in_force.empty else [in_force]
        if not meshes:
            return None
        mesh = max(meshes, key=lambda mesh: len(mesh.explicit_axes))
        # Automatic axes do not show in a tracer. They may split its rows, unless it is a sweep.
        is_sweep = any(map(_is_batch_on_mesh, leaves))
        axes = (_row_axes(leaf, may_guess=not is_sweep) for leaf in jax.tree.leaves(data))
        is_eager = in_force.empty and any(map(_has_value_and_derivative, leaves))
        return cls(mesh, next(filter(None, axes), ()), is_eager)

    def run(self, body: Callable[[Any], tuple], arguments: Any, row_axis: RowAxis | None) -> tuple:
        """`body(arguments)` while tracing.

        Along explicit axes its results are replicated, but for the `row_axis` of the first.
        """
        varying = frozenset().union(*map(_varying, jax.tree.leaves(arguments)))
        inner = _automatic(self.mesh)
        with use_abstract_mesh(inner), sharding.given(Layout(inner, self.axes)):
            results = body(jax.tree.map(self._enter, _unmarked(arguments, varying)))
            first, *others = _marked(results, varying)
        first = jax.tree.map(lambda x: self._leave(x, row_axis and row_axis(x.ndim)), first)
        return first, *jax.tree.map(self._leave, others)

    def _enter(self, array: Any) -> Any:
        if not self.mesh.explicit_axes:
            return array
        # Under vmap, a derivative cannot be resharded back to no mesh at all.
        array = array if is_spread(array) else _relabelled(array, self.mesh)
        return moved(array, _automatic(self.mesh), PartitionSpec())

    def _leave(self, array: Any, axis: int | None = None) -> Any:
        if self.stays_automatic or not self.mesh.explicit_axes:
            return array
        spec = PartitionSpec()
        if axis is not None:
            explicit = tuple(name for name in self.axes if name in self.mesh.explicit_axes)
            names = Layout(self.mesh, explicit).dividing(array.shape[axis]).axes
            spec = PartitionSpec(*[None] * axis, names or None)
        return jax.sharding.reshard(array, NamedSharding(self.mesh, spec))


def _mesh_of(leaf: Any) -> AbstractMesh:
    if isinstance(leaf, Tracer):
        mesh = jax.typeof(leaf).sharding.mesh
        return _NO_MESH if mesh.empty else mesh
    placed = getattr(leaf, "sharding", None)
    return placed.mesh.abstract_mesh if isinstance(placed, NamedSharding) else _NO_MESH


def _has_value_and_derivative(leaf: Any) -> bool:
    return isinstance(leaf, Tracer) and leaf.to_concrete_value() is not None


def _is_batch_on_mesh(leaf: Any) -> bool:
    return getattr(leaf, "batch_dim", None) is not None and is_spread(leaf)


def _row_axes(array: Any, *, may_guess: bool) -> tuple[str, ...]:
    if not is_spread(array) or array.ndim == 0:
        return ()
    placed = jax.typeof(array).sharding if isinstance(array, Tracer) else array.sharding
    if axes := placed.spec and placed.spec[0]:
        return axes if isinstance(axes, tuple) else (axes,)
    return placed.mesh.auto_axes if may_guess and isinstance(array, Tracer) else ()


def _automatic(mesh: AbstractMesh) -> AbstractMesh:
    return (
        mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
        if mesh.explicit_axes
        else mesh
    )


def _varying(array: Any) -> frozenset[str]:
    return jax.typeof(array).manual_axis_type.varying


def _unmarked[T](arrays: T, varying: frozenset[str]) -> T:
    def unmark(array: Any) -> Any:
        # The transpose of this cast adds up the devices' derivatives in an array that they share.
        if missing := tuple(varying - _varying(array)):
            array = lax.pcast(array, missing, to="varying")
        return _relabelled(array, get_abstract_mesh())

    return jax.tree.map(unmark, arrays) if varying else arrays


def _marked[T](arrays: T, varying: frozenset[str]) -> T:
    mark = functools.partial(_relabelled, mesh=get_abstract_mesh(), varying=varying)
    return jax.tree.map(mark, arrays) if varying else arrays


def moved(array: Any, target: AbstractMesh, spec: PartitionSpec) -> Any:
    """A traced array on the same mesh with other types of axes."""
    mesh = _mesh_of(array)
    if target.empty or mesh is _NO_MESH or mesh == target:
        return array
    if mesh.manual_axes != target.manual_axes:
        return _relabelled(array, target)
    return jax.sharding.reshard(array, NamedSharding(target, spec))


def _relabelled(array: Any, mesh: Any, varying: frozenset[str] = frozenset()) -> Any:
    before = jax.typeof(array).sharding.mesh, _varying(array)
    with use_abstract_mesh(before[0]):
        return _relabel.bind(array, before=before, after=(mesh, varying))


def _relabelled_type(array: ShapedArray, before: tuple, after: tuple) -> ShapedArray:
    placed = NamedSharding(after[0], PartitionSpec())
    return array.update(sharding=placed, manual_axis_type=ManualAxisType(varying=after[1]))


def _relabelled_back(slope: Any, _: Any, before: tuple, after: tuple) -> list[Any]:
    return [slope if before[0].empty else _relabelled(slope, *before)]


# The identity, which changes only the mesh in an array's type and the axes along which it varies.
_relabel = Primitive("relabel")
_relabel.def_impl(lambda array, **_: array)
_relabel.def_abstract_eval(_relabelled_type)
mlir.register_lowering(_relabel, lambda _, array, **__: [array])
batching.defvectorized(_relabel)
ad.deflinear2(_relabel, _relabelled_back)


def without_explicit_mesh() -> Any:
    """A context for tracing a function that will run inside a kernel."""
    mesh = get_abstract_mesh()
    return use_abstract_mesh(_NO_MESH if mesh.explicit_axes else mesh)


def is_spread(array: Any) -> bool:
    """Whether it lies on a mesh, and so should not be brought to the host."""
    return _mesh_of(array) is not _NO_MESH


def on_automatic_axes(array: Any) -> Any:
    """A concrete array in the same place, with a type that any operation accepts."""
    if not (is_spread(array) and _mesh_of(array).explicit_axes):
        return array
    mesh, spec = array.sharding.mesh, array.sharding.spec
    with eagerly():
        return jax.device_put(array, NamedSharding(Mesh(mesh.devices, mesh.axis_names), spec))


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Operations on concrete arrays run at once, whatever transformation or mesh is in force."""
    with eval_context():
        mesh = get_abstract_mesh()
        if not mesh.empty:
            # Inside a trace, only a new array shows whether `jax.set_mesh` has named devices.
            with use_abstract_mesh(_NO_MESH):
                mesh = _automatic(_mesh_of(jax.numpy.add(0, 0)))
        with use_abstract_mesh(mesh):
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
    """A concrete array in NumPy, even if other processes hold parts of it."""
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        with eagerly():
            array = jax.device_put(array, array.sharding.update(spec=PartitionSpec()))  # pyright: ignore
    return np.asarray(array)
