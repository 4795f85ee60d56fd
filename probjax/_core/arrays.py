"""Conversion of what users pass into arrays, on the host, before anything is compiled."""

import contextlib
import functools
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer, eval_context
from jax.extend.core import get_opaque_trace_state

from probjax._core.meshes import eagerly, is_spread, on_automatic_axes, to_host

# Rounding may be this share of a column's variation: it then adds 0.25% to its variance.
_MAX_ROUNDING = 0.05
_SAMPLED_ROWS = 512
_TINIEST = float(np.finfo(np.float32).smallest_subnormal)


class NotRectangular(ValueError):
    """A value is no array of numbers."""


def is_traced(tree: Any) -> bool:
    """Whether any leaf is known only to a JAX transformation."""
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(tree))


def under_transformation() -> bool:
    return get_opaque_trace_state() != _untransformed_state()


@functools.cache
def _untransformed_state() -> Any:
    with eval_context():
        return get_opaque_trace_state()


def _at_once(array: Any) -> Any:
    """A context in which operations on a concrete array are not traced. NumPy needs none."""
    return contextlib.nullcontext() if isinstance(array, np.ndarray | Tracer) else eagerly()


def default_float() -> np.dtype:
    """float32, or float64 where the user has turned it on."""
    return jax.dtypes.canonicalize_dtype(np.float64)


def as_array(name: str, value: Any) -> Any:
    """A NumPy or JAX array of real numbers. None, pandas' NA and masked entries become NaN."""
    if isinstance(value, jax.Array):
        array = value
    elif isinstance(value, np.ma.MaskedArray):
        array = np.ma.filled(value.astype(float), np.nan)
    else:
        try:
            array = np.asarray(value)
            if array.dtype == object:
                pandas = sys.modules.get("pandas")
                array = np.where(pandas.isna(array), np.nan, array) if pandas else array
                array = array.astype(float)
        except jax.errors.TracerArrayConversionError:
            array = jnp.asarray(value)
        except (TypeError, ValueError) as error:
            message = f"{name} must be a rectangular array of numbers: {str(error).rstrip('.')}."
            raise NotRectangular(message) from None
    if array.dtype.kind not in "biuf" and array.dtype != jnp.bfloat16:
        raise ValueError(f"{name} must hold real numbers, but its type is {array.dtype}")
    return array


def is_missing(array: Any) -> Any:
    """NaN among floats, and -1 among integers."""
    return jnp.isnan(array) if jnp.issubdtype(array.dtype, jnp.floating) else array == -1


def is_small(integers: Any) -> bool:
    """Whether they are known to be exact in float32."""
    if is_traced(integers):
        return False
    with _at_once(integers):
        return bool(abs(on_automatic_axes(integers)).max(initial=0) <= 2**24)


def as_floats(name: str, value: Any) -> Any:
    """An array in float32, or in float64 if that is enabled and `value` is not narrower."""
    if type(value) in (int, float) and default_float() == np.float64:
        return float(value)  # A Python scalar leaves float32 arrays in float32.
    array = as_array(name, value)
    if array.dtype == np.float32 or array.dtype == default_float():
        return array
    with np.errstate(over="ignore"):  # The value checks report the infinity.
        return array.astype(default_float())


def as_indices(name: str, value: Any) -> Any:
    """An int32 array. Whole numbers stored as floats are accepted."""
    array = as_array(name, value)
    if array.dtype == np.int32:
        return array
    if isinstance(array, Tracer):
        indices = array.astype(np.int32)
        return jnp.where(indices == array, indices, np.iinfo(np.int32).min)
    array = array if is_spread(array) else np.asarray(array)
    with _at_once(array), np.errstate(invalid="ignore"):
        indices = array.astype(np.int32)
        if (indices != array).any():
            wrong = to_host(array)[to_host(indices != array)]
            raise ValueError(f"{name} must hold integer indices, but has {wrong[0]}")
    return indices


def as_symbols(name: str, value: Any) -> Any:
    """Indices, with -1 for NaN."""
    array = as_array(name, value)
    if array.dtype.kind == "f":
        numpy = jnp if is_traced(array) or is_spread(array) else np
        with _at_once(array):
            array = numpy.nan_to_num(numpy.asarray(array), nan=-1, posinf=np.inf, neginf=-np.inf)
    return as_indices(name, array)


def count_indices(indices: Any, lengths: Any) -> int:
    """One more than the largest of concrete indices, not counting a batch's padding or gaps."""
    indices = on_automatic_axes(indices)
    numpy = jnp if is_spread(indices) else np
    with _at_once(indices):
        indices = numpy.asarray(indices)
        counts = numpy.isfinite(indices)
        if lengths is not None and indices.ndim > 1 and np.shape(lengths) == indices.shape[:1]:
            is_real = numpy.arange(indices.shape[1]) < to_host(lengths)[:, None]
            counts &= is_real.reshape(is_real.shape + (1,) * (indices.ndim - 2))
        return int(indices.max(initial=0, where=counts)) + 1


def as_data(name: str, value: Any, *, ordered: bool = False) -> Any:
    """Like `as_floats`, but refuses data whose variation would be lost to rounding.

    The variation of a column is its spread or, in `ordered` data, its change from row to row.
    """
    array = as_array(name, value)
    floats = as_floats(name, array)
    rounded = floats.dtype == np.float32 and array.dtype != np.float32
    if rounded and array.ndim and array.size and not isinstance(array, Tracer):
        shape = (-1, *array.shape[1:][-1:])
        with _at_once(array):
            rows = on_automatic_axes(array).reshape(shape)
            _check_detail(name, rows, ordered)
    return floats


def _check_detail(name: str, exact: Any, ordered: bool) -> None:
    stride = len(exact) // _SAMPLED_ROWS + 1
    sample = to_host(exact[::stride])
    if isinstance(exact, np.ndarray) and _plainly_varies(exact, sample):
        return
    with np.errstate(over="ignore"):
        rows, rounded_rows = _columns(sample), _columns(sample.astype(np.float32))
    error = _mean_size(rounded_rows, rows)
    variation = _mean_size(rows, np.roll(rows, rows.shape[1] // 2, axis=1))
    if ordered:
        following = _columns(to_host(exact[1::stride]))
        steps = _mean_size(following, rows[:, : following.shape[1]])
        variation = np.where(steps > 0, steps, variation)
    # Variation at the level of float64's own rounding is a constant, not detail.
    lost = (error > _MAX_ROUNDING * variation) & (
        variation > 64 * np.finfo(float).eps * error * 2**24
    )
    if lost.any():
        column = int(lost.argmax())
        raise ValueError(
            f"{name} has detail that float32 would erase: column {column} varies by about "
            f"{variation[column]:.3g}, and rounding would move it by {error[column]:.3g}. Subtract "
            'an offset, or turn on float64 with jax.config.update("jax_enable_x64", True)'
        )


def _plainly_varies(rows: np.ndarray, sample: np.ndarray) -> bool:
    """Whether one term of each column's variation already outweighs the largest rounding."""
    rounding = 2.0**-24 * np.fmax.reduce(np.abs(sample, dtype=float), None)
    others = np.array([rows[1 % len(rows)], sample[-(len(sample) // 2)]], float)
    with np.errstate(invalid="ignore"):
        least = np.abs(others - sample[0]).min()
    return _TINIEST < rounding < _MAX_ROUNDING * least / len(sample) < np.inf


def _columns(rows: np.ndarray) -> np.ndarray:
    return np.array(rows.T, dtype=float, order="C", ndmin=2)


def _mean_size(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The mean of |a - b| in each row, over the entries where both are finite."""
    with np.errstate(invalid="ignore"):
        distance = np.abs(a - b)
    known = np.isfinite(distance)
    return distance.sum(1, where=known) / np.maximum(known.sum(1), 1)
