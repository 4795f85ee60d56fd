"""A table kept as its rules, so that a wildcard costs nothing until its cells are needed.

Rules are numbered in the order of the file, and a cell belongs to the last one that matches it.
Rule 0 sets everything to zero. The last axis holds the columns; the others pick a row.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from probjax.pomdp._files import limits
from probjax.pomdp._files.rounding import run_starts
from probjax.pomdp._files.tokens import FormatError

# All three match any index. The last two, as a column, also say where the values come from.
ANY, IDENTITY, RESET = -1, -2, -3
_BLOCK_CELLS = 2**18

Indices = Sequence[np.ndarray]


class _Group(NamedTuple):
    """The last rule for each pattern that gives exactly these axes, sorted by their indices."""

    axes: list[int]
    keys: np.ndarray
    rules: np.ndarray


class _Spans(NamedTuple):
    """For each row, the columns `pool[first : first + length]`."""

    pool: np.ndarray
    first: np.ndarray
    length: np.ndarray


class Table:
    """Rule i gives `values[i]` to the cells that match `patterns[i]`, and is on `lines[i]`."""

    def __init__(
        self,
        name: str,
        shape: tuple[int, ...],
        patterns: np.ndarray,
        values: np.ndarray,
        lines: np.ndarray,
        start: np.ndarray,
    ) -> None:
        self.name, self.shape = name, shape
        self._patterns, self._values, self._lines, self._start = patterns, values, lines, start
        self._groups: list[_Group] = []
        forms = np.packbits(patterns >= 0, axis=1)[:, 0]
        for form in np.flatnonzero(np.bincount(forms)):
            latest_first = np.flatnonzero(forms == form)[::-1]
            axes = np.flatnonzero(patterns[latest_first[0]] >= 0).tolist()
            keys, kept = np.unique(self._keys(patterns[latest_first].T, axes), return_index=True)
            self._groups.append(_Group(axes, keys, latest_first[kept].astype(np.int32)))

    def depends_on(self, axis: int) -> bool:
        return any(axis in group.axes for group in self._groups)

    def values(self, cells: Indices) -> np.ndarray:
        """Given rows instead of cells, the value last given to the whole of each."""
        rules = self._last_rules(cells)
        values, columns = self._values[rules], self._patterns[rules, -1]
        identity, reset = columns == IDENTITY, columns == RESET
        if identity.any() or reset.any():
            values[identity] = cells[1][identity] == cells[2][identity]
            values[reset] = self._start[cells[2][reset]]
        return values

    def last_line(self, row: Sequence[int]) -> tuple[int, bool]:
        """The line that last wrote to this row, or else the file's last, and whether any did."""
        given = self._patterns[:, :-1]
        rule = np.flatnonzero(((given == row) | (given == ANY)).all(1))[-1]
        return int(self._lines[rule]), bool(rule)

    def nonzero_candidates(self, rows: Indices) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Blocks of (place in `rows`, column), in order, outside which these rows are zero."""
        whole = self._last_rules(rows)
        source, width = self._patterns[whole, -1], self.shape[-1]
        starts = np.flatnonzero(self._start)
        is_identity, is_full = source == IDENTITY, self._values[whole] != 0
        spans = [
            _Spans(np.arange(width), rows[1] * is_identity, is_identity + width * is_full),
            _Spans(starts, np.zeros_like(whole), len(starts) * (source == RESET)),
        ]
        return self._expand(rows, spans + self._overrides(rows, whole, self._values != 0))

    def overridden(self, rows: Indices) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The same for the cells that were set after the whole of their row."""
        every = np.ones(len(self._values), bool)
        return self._expand(rows, self._overrides(rows, self._last_rules(rows), every))

    def _keys(self, indices: Indices | np.ndarray, axes: list[int]) -> np.ndarray:
        keys = np.zeros(len(indices[0]), np.int64)
        for axis in axes:
            keys *= self.shape[axis]
            keys += indices[axis]
        return keys

    def _last_rules(self, indices: Indices) -> np.ndarray:
        """The last rule that covers each cell or, given rows, the whole of each row."""
        last = np.zeros(len(indices[0]), np.int32)
        for first in range(0, len(last), _BLOCK_CELLS):
            block = slice(first, first + _BLOCK_CELLS)
            for axes, keys, rules in self._groups:
                if len(indices) not in axes:
                    places, found = _find(keys, self._keys([x[block] for x in indices], axes))
                    last[block] = np.maximum(last[block], rules[places] * found)
        return last

    def _overrides(self, rows: Indices, whole: np.ndarray, wanted: np.ndarray) -> list[_Spans]:
        """The columns of the `wanted` rules for single columns that follow rule `whole`."""
        spans, num_rules = [], len(self._values)
        for axes, keys, rules in self._groups:
            kept = wanted[rules]
            if len(rows) in axes and kept.any():
                row_keys, ranks = np.unique(keys[kept] // self.shape[-1], return_inverse=True)
                # Sorted by row and then by age, the rules that a row needs are one stretch.
                order = np.sort(ranks * num_rules + rules[kept])
                places, found = _find(row_keys, self._keys(rows, axes[:-1]))
                first = np.searchsorted(order, places * num_rules + whole)
                count = (np.searchsorted(order, (places + 1) * num_rules) - first) * found
                spans.append(_Spans(self._patterns[order % num_rules, -1], first, count))
        return spans

    def _expand(
        self, rows: Indices, spans: list[_Spans]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        counts = sum((span.length for span in spans), np.zeros(len(rows[0]), np.int64))
        ends, width = np.cumsum(counts), self.shape[-1]
        if ends[-1] > limits.MAX_EXPANSION + len(self._values):
            raise FormatError(
                self.last_line([axis[counts.argmax()] for axis in rows])[0],
                f"the model is too large: {self.name} expands to {ends[-1]} cells, but wildcards "
                f"and words such as 'uniform' may add at most {limits.MAX_EXPANSION}",
            )
        cuts = np.unique(np.searchsorted(ends, np.arange(0, ends[-1], _BLOCK_CELLS), "right"))
        for low, high in itertools.pairwise([*cuts, len(ends)]):
            parts = []
            for pool, first, count in spans:
                first, count = first[low:high], count[low:high]
                places = np.repeat(first + count - np.cumsum(count), count) + np.arange(count.sum())
                parts.append(np.repeat(np.arange(low, high) * width, count) + pool[places])
            keys = np.sort(np.concatenate(parts), kind="stable")
            yield np.divmod(keys[run_starts(keys)], width)


def _find(keys: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each of `wanted` is among the sorted keys, and whether it is there at all."""
    places = np.searchsorted(keys[:-1], wanted)
    return places, keys[places] == wanted
