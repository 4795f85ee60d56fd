"""Batches of sequences of unequal length, as fitters take them."""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax._core import checks
from probjax._core.arguments import Argument, Arguments
from probjax._core.arrays import (
    NotRectangular,
    as_array,
    as_data,
    as_floats,
    as_indices,
    is_small,
    is_traced,
)


def pad(sequences: Iterable[Any]) -> tuple[Array, Array]:
    """Stack sequences of unequal length: the batch [B, T, ...] and the `lengths` [B] for a fitter.

    The padding is NaN, or -1 if all the sequences hold integers. Only a symbol is missing at
    -1, so pad floats if the batch is to be used without its lengths.

    >>> batch, lengths = pad([[1, 0, 2], [2]])
    >>> batch.tolist(), lengths.tolist()
    ([[1, 0, 2], [2, -1, -1]], [3, 1])
    """
    if hasattr(sequences, "ngroups"):
        raise TypeError("sequences is a groupby: pass [rows[columns] for _, rows in sequences]")
    sequences = list(sequences)
    if len({tuple(table.columns) for table in sequences if hasattr(table, "columns")}) > 1:
        raise ValueError("sequences must all have the same columns, in the same order")
    arrays = [as_array(f"sequences[{i}]", sequence) for i, sequence in enumerate(sequences)]
    filled = [array for array in arrays if array.size]
    if not filled:
        raise ValueError("sequences must hold at least one step, but is empty")
    step_shape = filled[0].shape[1:]
    for i, array in enumerate(arrays):
        if array.ndim == 0 or (len(array) and array.shape[1:] != step_shape):
            wanted = ", ".join(["T", *map(str, step_shape)])
            raise checks.shape_error(f"sequences[{i}]", array, f"[{wanted}]")

    numpy = jnp if is_traced(filled) else np
    steps = numpy.concatenate(filled)
    whole = steps.dtype.kind != "f" and (is_traced(steps) or is_small(steps))
    steps = as_indices("sequences", steps) if whole else as_data("sequences", steps, ordered=True)
    steps = numpy.concatenate([steps, numpy.full_like(steps[:1], missing_value(steps))])
    lengths = np.array([len(array) for array in arrays], np.int32)
    times = np.arange(lengths.max())
    sources = np.where(times < lengths[:, None], (lengths.cumsum() - lengths)[:, None] + times, -1)
    return jnp.asarray(steps[sources]), jnp.asarray(lengths)


def paddable(kind: Argument) -> Argument:
    """`kind`, for a fitter's data, with an error that says what to do with a ragged list."""

    def convert(name: str, value: Any) -> Any:
        try:
            return kind.convert(name, value)
        except NotRectangular as error:
            raise ValueError(
                f"{error} For sequences of unequal length, make `batch, lengths = "
                "probjax.pad(list_of_sequences)`, and pass batch with lengths=lengths"
            ) from None

    return kind._replace(convert=convert)


def missing_value(array: Any) -> float:
    return np.nan if jnp.issubdtype(array.dtype, jnp.floating) else -1


def as_batch(name: str, array: Array, lengths: Array | None, step_rank: int) -> Array:
    """A batch [B, T, ...] whose padding is marked missing. Without `lengths`, an array whose steps
    have at most `step_rank` axes is one sequence."""
    batch = array[None] if lengths is None and array.ndim <= step_rank + 1 else array
    if batch.ndim < 2 or 0 in batch.shape:
        axes = "[T, ...] or [B, T, ...]" if lengths is None else "[B, T, ...], as lengths is given"
        raise checks.shape_error(name, array, f"{axes}, and not be empty")
    if lengths is None:
        return batch
    checks.with_shape("lengths", lengths, "B", batch.shape[:1])
    return without_padding(batch, lengths, missing_value(batch))


def without_padding(batch: Array, lengths: Array, fill: float) -> Array:
    is_real = jnp.arange(batch.shape[1]) < jnp.reshape(lengths, (-1, 1))
    return jnp.where(is_real.reshape(is_real.shape + (1,) * (batch.ndim - 2)), batch, fill)


def or_ones(weights: Array | None, batch: Array, dtype: Any) -> Array:
    """The weights of a batch's sequences."""
    return jnp.ones(len(batch), dtype) if weights is None else weights


def _check_lengths(name: str, lengths: Array, arguments: Arguments) -> Array:
    checks.require_indices(name, lengths, 0, arguments["observations"].shape[1] + 1)
    checks.require(name, "not all be zero", jnp.any, lengths)
    return jnp.atleast_1d(lengths)


def _check_weights(name: str, weights: Array, arguments: Arguments) -> Array:
    weights = checks.with_shape(name, weights, "B", arguments["observations"].shape[:1])
    checks.require_non_negative(name, weights)
    checks.require(name, "not all be zero", jnp.any, weights)
    return weights


BATCH = {
    "lengths": Argument(as_indices, _check_lengths),
    "weights": Argument(as_floats, _check_weights),
}
