"""How a kernel takes each of its arguments, and the kinds that many kernels share."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from probjax._core import checks
from probjax._core.arrays import as_floats, is_traced
from probjax._core.meshes import RowAxis
from probjax._core.pytree import Pytree

Arguments = Mapping[str, Any]


class Argument(NamedTuple):
    """The treatment of one argument. None is passed through if it is the default.

    `convert(name, value)` runs on the host on every call, and returns arrays, or a `Static`.
    `check(name, value, arguments)` runs while tracing, and returns the value in its standard
    shape. The earlier entries of `arguments` have been checked already.
    `infer(given)`, on the host, supplies a value that was left out from those that were given.
    `row_axis(rank)` is the axis of a result that stays split over a mesh as this argument is.
    """

    convert: Callable[[str, Any], Any]
    check: Callable[[str, Any, Arguments], Any] = lambda name, value, arguments: value
    infer: Callable[[Arguments], Any] = lambda given: None
    row_axis: RowAxis | None = None


@jax.tree_util.register_static
class Static(NamedTuple):
    """A hashable value that is compiled in. The kernel's body receives it unwrapped."""

    value: Any


def instance_of(cls: type[Pytree]) -> Callable[[str, Any], Any]:
    """The `convert` of a model or result."""
    required = cls.required_fields()

    def convert(name: str, value: Any) -> Any:
        if not isinstance(value, cls):
            raise TypeError(f"{name} must be of type {cls.__name__}, not {type(value).__name__}")
        for field in required:
            if getattr(value, field) is None:
                raise ValueError(f"{name}.{field} must be given, but is None")
        return value

    return convert


def count(minimum: int) -> Argument:
    """An integer that sets a size."""

    def convert(name: str, value: Any) -> Static:
        if is_traced(value):
            raise TypeError(f"{name} sets a size, so it cannot be traced: make it static")
        if not hasattr(value, "__index__") or operator.index(value) < minimum:
            raise ValueError(f"{name} must be an integer of at least {minimum}, but is {value!r}")
        return Static(operator.index(value))

    return Argument(convert)


def one_of(*choices: str) -> Argument:
    def convert(name: str, value: Any) -> Static:
        if value not in choices:
            raise ValueError(f"{name} must be one of {choices}, but is {value!r}")
        return Static(value)

    return Argument(convert)


def some_of(*choices: str) -> Argument:
    def convert(name: str, value: Any) -> Static:
        chosen = frozenset([value] if isinstance(value, str) else value)
        if not chosen <= set(choices):
            raise ValueError(f"{name} must name some of {choices}, but is {value!r}")
        return Static(chosen)

    return Argument(convert)


def _check_non_negative(name: str, value: Array, _: Arguments) -> Array:
    checks.require_non_negative(name, checks.with_shape(name, value, "", ()))
    return value


def _check_fraction(name: str, value: Array, _: Arguments) -> Array:
    checks.require_fraction(name, checks.with_shape(name, value, "", ()))
    return value


def _convert_unless_zero(name: str, value: Any) -> Any:
    is_zero = isinstance(value, int | float | np.generic) and value == 0
    return Static(0) if is_zero else as_floats(name, value)


def _convert_key(name: str, value: Any) -> Any:
    dtype, shape = getattr(value, "dtype", np.dtype(int)), getattr(value, "shape", ())
    if shape != (() if jax.numpy.issubdtype(dtype, jax.dtypes.prng_key) else (2,)):
        raise ValueError(f"{name} must be one PRNG key, such as jax.random.key(0), not {value!r}")
    return value


AS_GIVEN = Argument(lambda _, value: value)
FLAG = Argument(lambda _, value: Static(bool(value)))
FRACTION = Argument(as_floats, _check_fraction)
NON_NEGATIVE = Argument(as_floats, _check_non_negative)
# A literal 0 is compiled in, as the Python number: what it turns off then costs nothing.
ZERO_OR_POSITIVE = Argument(_convert_unless_zero, _check_non_negative)

# These names mean the same in every kernel.
STANDARD = {
    "key": Argument(_convert_key),
    "tol": ZERO_OR_POSITIVE,
    "max_iters": count(0),
    "progress": FLAG,
}
