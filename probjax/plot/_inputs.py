"""What users pass, checked and turned into NumPy float64, in which float32 cannot overflow."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import jax
import numpy as np

from probjax._core.arrays import as_array, is_traced
from probjax._core.checks import shape_error
from probjax._core.meshes import to_host
from probjax._core.pytree import Pytree

_ROUNDING = 1e-3


def wrong_type(name: str, value: Any, wanted: str) -> TypeError:
    return TypeError(f"{name} must be {wanted}, but is of type {type(value).__name__}")


def floats(name: str, value: Any, wanted: str = "an array") -> np.ndarray:
    if value is None or isinstance(value, Pytree | dict | str):
        raise wrong_type(name, value, wanted)
    array = as_array(name, value)
    if isinstance(array, jax.Array) and is_traced(array):
        raise TypeError(f"{name} is traced: draw outside jit, vmap and grad")
    return to_host(array).astype(float)


def rows(name: str, value: Any, axes: str, wanted: str = "an array") -> np.ndarray:
    """A table without `inf`. A vector is one column."""
    array = floats(name, value, wanted)
    if array.ndim not in (1, 2) or array.size == 0:
        hint = "; index a batch to draw one member" if array.ndim > 2 else ", and not be empty"
        raise shape_error(name, array, f"[{axes}]{hint}")
    if np.isinf(array).any():
        raise ValueError(f"{name} has inf; mark a missing value with NaN")
    return array.reshape(len(array), -1)


def require_probabilities(name: str, table: np.ndarray) -> None:
    if (table < 0).any() or (abs(table.sum(-1) - 1) > _ROUNDING).any():
        raise ValueError(f"{name} must have rows of probabilities: not negative, and summing to 1")


def checked_level(level: Any) -> float:
    value = floats("level", level, "a probability")
    if value.ndim or not 0 < value < 1:
        raise ValueError(f"level must be a probability between 0 and 1, such as 0.95, not {level}")
    return float(value)


def indices(name: str, chosen: Any, size: int) -> list[int]:
    """One index below `size`, or two different ones."""
    found = np.atleast_1d(chosen).tolist()
    is_valid = all(isinstance(i, Integral) and 0 <= int(i) < size for i in found)
    if not is_valid or len(found) not in (1, 2) or len(set(found)) < len(found):
        raise ValueError(
            f"{name} must be one index or two different ones, from 0 to {size - 1}, but is {chosen}"
        )
    return found


def require_indices(name: str, array: np.ndarray, size: int) -> None:
    """-1 and NaN stand for unknown."""
    if not (np.isin(array, np.arange(-1, size)) | np.isnan(array)).all():
        raise ValueError(f"{name} must hold whole numbers from 0 to {size - 1}, or -1 for unknown")


def checked_times(name: str, times: Any, length: int) -> np.ndarray:
    """Numbers or dates that never fall; 0, 1, ... by default."""
    if times is None:
        return np.arange(length)
    if hasattr(times, "to_timestamp") and str(getattr(times, "dtype", "")).startswith("period"):
        times = times.to_timestamp()
    if getattr(getattr(times, "dtype", None), "tz", None) is not None:
        times = getattr(times, "dt", times).tz_convert(None)
    array = np.asarray(times) if not is_traced(times) else floats(name, times)
    if array.dtype == object and array.size and hasattr(array.flat[0], "toordinal"):
        array = array.astype("datetime64[us]")
    if array.dtype.kind != "M":
        array = floats(name, times)
    if array.shape != (length,):
        raise shape_error(name, array, f"[T] = ({length},)")
    if not np.isfinite(array).all() or (array[1:] < array[:-1]).any():
        raise ValueError(f"{name} must be finite and in rising order")
    return array


def checked_names(names: Sequence[str] | None, kind: str, size: int) -> list[str]:
    if names is None:
        return [f"{kind} {i}" for i in range(size)]
    if isinstance(names, str) or len(names) < size:
        raise ValueError(f"names must have a name for each of {size} {kind}s, but is {names!r}")
    return [str(name) for name in names]
