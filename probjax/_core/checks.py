"""Shape and value checks.

A value check is written once, in JAX, and used in two ways. Inside a compiled kernel it yields
a flag that turns the result into NaN. On concrete values it raises an error that says where.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import eval_context

from probjax._core.arrays import is_missing, is_traced
from probjax._core.meshes import eagerly, is_spread, to_host
from probjax._core.reductions import everywhere

# Probabilities typed with a few digits are renormalised; anything further off is a mistake.
SUM_TOLERANCE = 1e-4
_FEW = 4096

_verdicts: contextvars.ContextVar[list[Array] | None] = contextvars.ContextVar(
    "verdicts", default=None
)


@contextlib.contextmanager
def collecting(verdicts: list[Array] | None) -> Iterator[None]:
    """Make `require` append its verdicts to a list or, given None, raise."""
    token = _verdicts.set(verdicts)
    try:
        yield
    finally:
        _verdicts.reset(token)


def require(
    name: str,
    demand: str,
    holds: Callable[..., Array],
    *arrays: Any,
    quick: Callable[..., Array] | None = None,
    explain: Callable[..., str] | None = None,
) -> None:
    """Demand that `holds(*arrays)` is true everywhere.

    `holds` is a module-level function, so that its compilation is cached. On large arrays it is
    skipped if `quick(*arrays)`, a cheaper condition that implies it, is true.
    The error shows the first array's entry at fault, or else `explain(*index)`.
    """
    verdicts = _verdicts.get()
    if verdicts is not None:
        arrays = lax.stop_gradient(arrays)

        def all_hold() -> Array:
            return everywhere(holds(*arrays))

        if quick is None or np.size(arrays[0]) <= _FEW:
            verdicts.append(all_hold())
        else:
            verdicts.append(lax.cond(quick(*arrays), lambda: True, all_hold))
    elif not is_traced(arrays):
        with eval_context():
            found = jax.jit(holds)(*arrays)
            is_fine = found.all() if is_spread(found) else np.asarray(found).all()
        if not is_fine:
            passed = to_host(found)
            index = tuple(int(i) for i in np.unravel_index(passed.argmin(), passed.shape))
            if explain is not None:
                raise ValueError(f"{name} must {demand}, but {explain(*index)}")
            with eagerly():
                entry = to_host(arrays[0][index] if index else arrays[0])
            text = " ".join(np.array2string(entry, threshold=9, precision=6).split())
            raise ValueError(f"{name} must {demand}, but {name}{list(index) or ''} is {text}")


def shape_error(name: str, array: Any, wanted: str) -> ValueError:
    """The error for an array whose shape is not the one described by `wanted`."""
    return ValueError(f"{name} has shape {np.shape(array)}, but must have shape {wanted}")


def with_shape(name: str, array: Any, axes: str, shape: tuple[int, ...]) -> Array:
    """`array` if it has `shape`, whose axes are named in `axes`. A scalar stands for one entry."""
    if np.shape(array) == shape:
        return array
    if np.size(array) == 1 and np.ndim(array) < len(shape) and np.prod(shape) == 1:
        return jnp.reshape(array, shape)
    raise shape_error(name, array, f"[{axes}] = {shape}" if shape else "(), a scalar")


def over_steps(name: str, array: Array, num_steps: int, spare: Array | int | None) -> Array:
    """`array` with an entry for each step. Given a `spare` one, the last may be left out."""
    if spare is not None and len(array) == num_steps - 1:
        return jnp.concatenate([array, jnp.full((1, *array.shape[1:]), spare, array.dtype)])
    if len(array) != num_steps:
        wanted = f"{(num_steps, *array.shape[1:])}, with an entry for each of {num_steps} steps"
        raise shape_error(name, array, wanted)
    return array


def as_rows(
    name: str, array: Array, axes: str, width: int | None, given: Array | None = None
) -> Array:
    """Data with one row per point or step, NaN where missing. One column may be a vector.

    If `array` has been reshaped, errors speak of the one `given`.
    """
    given = array if given is None else given
    rows = array[:, None] if array.ndim == 1 else array
    if rows.ndim != 2 or rows.shape[1] == 0 or width not in (None, rows.shape[1]):
        if given.ndim < array.ndim:
            raise shape_error(name, given, f"[{axes[3:]}] = ({width},), for one step")
        sizes = "" if width is None else f" = ({axes[0]}, {width})"
        raise shape_error(name, given, f"[{axes}]{sizes}")
    require_no_infinity(name, array.reshape(given.shape))
    return rows


def require_no_infinity(name: str, array: Array) -> None:
    require(
        name,
        f"have no inf in {array.dtype} (NaN marks a missing value)",
        _not_inf,
        array,
        quick=has_finite_sum,
    )


def require_every_column(name: str, rows: Array) -> None:
    quick = has_finite_sum if jnp.issubdtype(rows.dtype, jnp.floating) else None
    explain = "column {} has none".format
    require(name, "have a value in every column", _has_a_value, rows, quick=quick, explain=explain)


def require_finite(name: str, array: Array) -> None:
    require(name, "be finite", jnp.isfinite, array, quick=has_finite_sum)


def require_non_negative(name: str, array: Array, also: str = "") -> None:
    require(name, f"{also}be finite and not negative", _non_negative, array)


def require_fraction(name: str, array: Array) -> None:
    require(name, "be from 0 to 1", is_fraction, array)


def require_indices(name: str, indices: Array, start: int, stop: int) -> None:
    require(name, f"hold indices from {start} to {stop - 1}", _in_range, indices, start, stop)


def normalized(name: str, probs: Array) -> Array:
    """Probabilities over the last axis, rid of rounding, and differentiated as given."""
    require(name, "be probabilities that sum to 1", _is_distribution, probs)
    return probs / lax.stop_gradient(probs.sum(-1, keepdims=True))


def is_one(sums: Array) -> Array:
    return jnp.abs(sums - 1) <= SUM_TOLERANCE + 4 * jnp.finfo(sums.dtype).eps


def _is_distribution(probs: Array) -> Array:
    return is_one(probs.sum(-1)) & (probs.min(-1) >= 0)


def has_finite_sum(array: Array) -> Array:
    return jnp.isfinite(array.sum())


def _has_a_value(rows: Array) -> Array:
    return (~is_missing(rows)).reshape(len(rows), -1).any(0)


def _not_inf(array: Array) -> Array:
    return ~jnp.isinf(array)


def _non_negative(array: Array) -> Array:
    return (array >= 0) & (array < jnp.inf)


def is_fraction(array: Array) -> Array:
    return (array >= 0) & (array <= 1)


def _in_range(indices: Array, start: int, stop: int) -> Array:
    return (indices >= start) & (indices < stop)
