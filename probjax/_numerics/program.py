"""A user's function as a value that `jit` can cache on, apart from the arrays it closes over.

`jax.closure_convert` remembers a function by its identity and leaves concrete arrays inside it,
so it goes stale when they change. Here the function is traced on every call, every array that it
closes over becomes an argument, and two traces are equal if they compute the same thing.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.core import eval_jaxpr
from jax.extend.core import Literal, subjaxprs
from jax.sharding import PartitionSpec, get_abstract_mesh

from probjax._core.meshes import moved

# These hold rules of transformation, as Python functions that are made anew for every trace.
_WITH_RULES = ("custom_jvp_call", "custom_vjp_call", "custom_vmap_call")


class Program:
    """The operations of a function of one pytree of arrays and of its closure.

    Equality cannot see into custom derivative rules, so it also covers the `derivative`, if given.
    """

    def __init__(self, traced: Any, derivative: Any = None) -> None:
        self._traced, self._key = traced, _describe((traced, derivative), {})
        self._hash = hash(self._key)
        meshes = get_abstract_mesh(), *(aval.sharding.mesh for aval in traced.in_avals)
        self._mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])

    def __call__(self, x: Any, closure: list[Array]) -> list[Array]:
        pairs = zip([*closure, *jax.tree.leaves(x)], self._traced.in_avals, strict=True)
        inputs = [moved(array, self._mesh, traced.sharding.spec) for array, traced in pairs]
        results = eval_jaxpr(self._traced.jaxpr, self._traced.consts, *inputs)
        return [moved(result, get_abstract_mesh(), PartitionSpec()) for result in results]

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._key == other._key


def trace(
    function: Callable[[Any], Any], x: Any, *, with_derivative: bool = True
) -> tuple[Program, list[Array]]:
    """The program and the closure for which `program(x, closure)` is the leaves of function(x)."""
    closed = jax.make_jaxpr(lambda x: function(x))(x)  # JAX has no trace of a new lambda to reuse.
    closure, run = list(closed.consts), functools.partial(eval_jaxpr, closed.jaxpr)
    inputs = jax.tree.leaves(x)
    traced = jax.make_jaxpr(run)(closure, *inputs)
    if not (with_derivative and _has_rules(traced.jaxpr)):
        return Program(traced), closure
    derivative = jax.make_jaxpr(lambda *args: jax.jvp(run, args, jax.tree.map(_tangent, args)))
    return Program(traced, derivative(closure, *inputs)), closure


def _has_rules(jaxpr: Any) -> bool:
    own = any(eqn.primitive.name in _WITH_RULES for eqn in jaxpr.eqns)
    return own or any(map(_has_rules, subjaxprs(jaxpr)))


def _tangent(array: Array) -> Any:
    is_float = jax.numpy.issubdtype(array.dtype, np.inexact)
    return array if is_float else np.zeros(array.shape, jax.dtypes.float0)


def _describe(value: Any, known: dict[int, Hashable]) -> Hashable:
    """A jaxpr or a parameter of one of its equations, in a form that compares by content."""
    if hasattr(value, "eqns"):
        if id(value) not in known:
            known[id(value)] = _describe_jaxpr(value, known)
        return known[id(value)]
    if isinstance(value, tuple | list):
        return tuple(_describe(entry, known) for entry in value)
    if hasattr(value, "__array__") and not isinstance(value, type):
        is_key = jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key)
        array = np.asarray(jax.random.key_data(value) if is_key else value)
        return array.dtype, array.shape, array.tobytes()
    return value if isinstance(value, Hashable) else repr(value)


def _describe_jaxpr(closed: Any, known: dict[int, Hashable]) -> Hashable:
    jaxpr, numbers = getattr(closed, "jaxpr", closed), {}

    def name(atom: Any) -> Hashable:
        if isinstance(atom, Literal):
            return atom.aval, _describe(np.asarray(atom.val), known)
        return atom.aval, numbers.setdefault(atom, len(numbers))

    def equation(eqn: Any) -> Hashable:
        has_rules = eqn.primitive.name in _WITH_RULES
        params = [item for item in eqn.params.items() if not has_rules or hasattr(item[1], "eqns")]
        return eqn.primitive, _describe(params, known), *map(name, [*eqn.invars, *eqn.outvars])

    return (
        _describe(getattr(closed, "consts", ()), known),
        tuple(map(name, [*jaxpr.constvars, *jaxpr.invars])),
        tuple(map(equation, jaxpr.eqns)),
        tuple(map(name, jaxpr.outvars)),
    )
