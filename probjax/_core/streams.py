"""Data that comes in batches, again for each pass, because it does not fit in memory."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from probjax._core.arrays import as_array, as_indices
from probjax._core.meshes import is_spread

Batch = dict[str, Any]
Batches = Iterable[Any] | Callable[[], Iterable[Any]]

# Equal batches and a shorter last one need no padding.
_EXACT_SHAPES = 2
_SHORTEST = 16


class Stream:
    """Each batch is an array, which is the first of `fields`, or a mapping of them.

    Every new shape is compiled, so past the first few, batches are padded to powers of two.
    `step_rank(observations)` is the number of axes in a step; points have none. A time-varying
    model has a `length`, to which shorter sequences are padded.
    """

    def __init__(
        self,
        batches: Batches,
        fields: tuple[str, ...],
        step_rank: Callable[[Any], int] | None = None,
        length: int = 0,
    ) -> None:
        if isinstance(batches, Iterator):
            raise TypeError(
                "batches is an iterator, which one pass uses up, but EM makes a pass for each "
                "iteration: give the function that makes it"
            )
        self._batches, self._fields = batches, fields
        self._step_rank, self._length = step_rank, length
        self._shapes: list[tuple[int, ...]] = []
        self._columns: list[Any] | None = None

    def map[T](self, function: Callable[..., T]) -> Iterator[T]:
        """`function(**batch)` for each batch that has data and weight. Errors say which it was."""
        for index, given in enumerate(self._one_pass()):
            try:
                batch = self._as_batch(given)
                counts = (batch[name].any() for name in batch.keys() & {"weights", "lengths"})
                if batch[self._fields[0]].shape[:1] != (0,) and all(counts):
                    yield self._call(function, batch)
            except ValueError as error:
                raise ValueError(f"in batch {index}: {error}") from None

    def _one_pass(self) -> Iterable[Any]:
        source: Any = self._batches
        source = source() if callable(source) and not isinstance(source, Iterable) else source
        is_one_batch = hasattr(source, "__array__") or isinstance(source, Mapping | str)
        if is_one_batch or not isinstance(source, Iterable):
            raise TypeError(
                "batches must be a list of batches, or a function that returns an iterator of "
                f"them, but gave a value of type {type(source).__name__}"
            )
        return source

    def _as_batch(self, given: Any) -> Batch:
        first = self._fields[0]
        if given is None or isinstance(given, tuple):
            kind = type(given).__name__
            raise ValueError(f"a batch must be an array or a dict of {self._fields}, not a {kind}")
        batch = given if isinstance(given, Mapping) else {first: given}
        batch = {name: x for name, x in batch.items() if x is not None}
        if first not in batch or not set(batch) <= set(self._fields):
            wanted = f"{first!r}, and may have {self._fields[1:]}"
            raise ValueError(f"a dict must have the key {wanted}, but has {tuple(batch)}")
        if hasattr(batch[first], "columns"):
            columns = list(batch[first].columns)
            self._columns = self._columns or columns
            if columns != self._columns:
                raise ValueError(f"the columns are {columns}, but were {self._columns} before")
        return {name: as_array(name, x) for name, x in batch.items()}

    def _call[T](self, function: Callable[..., T], batch: Batch) -> T:
        shape = batch[self._fields[0]].shape
        if shape not in self._shapes and len(self._shapes) < _EXACT_SHAPES:
            self._shapes.append(shape)
        if (shape in self._shapes and not self._length) or any(map(is_spread, batch.values())):
            return function(**batch)
        try:
            return function(**self._padded(batch))
        except ValueError, IndexError:
            # The message must speak of the batch as it was given.
            return function(**batch)

    def _padded(self, batch: Batch) -> Batch:
        data = batch[self._fields[0]]
        if self._step_rank is None:
            return _with_spare_rows(batch, data.shape[0])
        if "lengths" not in batch and data.ndim <= self._step_rank(data) + 1:
            batch = {name: x if name == "weights" else x[None] for name, x in batch.items()}
        number, length = batch[self._fields[0]].shape[:2]
        lengths = as_indices("lengths", batch.get("lengths", np.full(number, length)))
        if np.max(lengths) > length:
            raise ValueError("padding would hide that a sequence is too long")
        extra = max(self._length - length, 0) if self._length else _spare(length, _SHORTEST)
        longer = functools.partial(_extended, axis=1, extra=extra)
        batch = {
            name: x if name in ("weights", "lengths") else longer(x) for name, x in batch.items()
        }
        return _with_spare_rows(batch | {"lengths": lengths}, number, least=1)


def _with_spare_rows(batch: Batch, number: int, least: int = _SHORTEST) -> Batch:
    """The last row is repeated with no weight, so that the batch passes the same checks."""
    extra = _spare(number, least)
    weights = np.atleast_1d(batch.get("weights", np.ones(number, np.float32)))
    rest = {name: _extended(x, 0, extra) for name, x in batch.items() if name != "weights"}
    return rest | {"weights": np.pad(weights, (0, extra))}


def _spare(size: int, least: int) -> int:
    return max(1 << (size - 1).bit_length(), least) - size


def _extended(array: Any, axis: int, extra: int) -> np.ndarray:
    widths = [(0, extra * (i == axis)) for i in range(array.ndim)]
    return np.pad(array, widths, mode="edge")
