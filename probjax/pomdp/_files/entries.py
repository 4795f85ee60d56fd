"""From the T, O and R statements to rules, each of which sets the cells that match a pattern."""

import itertools
import math
from array import array
from collections.abc import Iterator

import numpy as np

from probjax._core.arrays import default_float
from probjax.pomdp._files.header import Axis, Header
from probjax.pomdp._files.table import ANY, IDENTITY, RESET, Table
from probjax.pomdp._files.tokens import Statement

# For each word, the entries in which it may stand, as a keyword and a number of positions.
_SHORTHANDS = {
    "uniform": ({("T", 1), ("T", 2), ("O", 1), ("O", 2)}, "a row or a matrix of T or O"),
    "identity": ({("T", 1)}, "the matrix of 'T: action'"),
    "reset": ({("T", 2)}, "the row of 'T: action : state'"),
}


def parse_entries(header: Header, statements: Iterator[Statement]) -> dict[str, Table]:
    """The tables T[a, s, t] and either R[a, s, t], or O[a, t, z] and R[a, s, t, z]."""
    action, state = Axis("action", header.actions), Axis("state", header.states)
    seen = [Axis("observation", header.observations)] if header.observations else []
    rules = {"T": _Rules(action, state, state), "R": _Rules(action, state, state, *seen)}
    if seen:
        rules["O"] = _Rules(action, state, *seen)
    last_line = 1
    for statement in statements:
        if statement.keyword == "O" and not seen:
            raise statement.error("'O:' needs 'observations:' in the header")
        if statement.keyword not in rules:
            raise statement.error(
                f"'{statement.keyword}' is out of place: the header comes first, then at most "
                "one 'start', then the entries"
            )
        rules[statement.keyword].add(statement)
        last_line = statement.lines[-1]
    return {name: table.finish(name, header.start, last_line) for name, table in rules.items()}


class _Rules:
    """The rules of one table, in the order of the file."""

    def __init__(self, *axes: Axis) -> None:
        self.axes = axes
        self.shape = tuple(axis.size for axis in axes)
        self.largest = float(np.finfo(default_float()).max)
        self.patterns, self.values, self.lines = array("i"), array("d"), array("i")
        self._append([], 0, 0)

    def add(self, statement: Statement) -> None:
        positions, first = self._positions(statement)
        words, line = statement.words, statement.lines[0]
        left = self.shape[len(positions) :]
        if first < len(words) and words[first] in _SHORTHANDS:
            self._add_shorthand(statement, positions, first)
            return
        if len(left) > 2:
            raise statement.error("with observations, 'R:' takes at least an action and a state")
        if statement.keyword == "R":
            numbers = statement.numbers(first, math.prod(left), self.largest, signed=True)
        else:
            numbers = statement.probabilities(first, math.prod(left))
        if not left:
            self._append(positions, numbers[0], line)
            return
        # One rule clears the row or matrix, so that its zeros need none.
        self._append(positions, 0, line)
        cells = itertools.product(*([index] for index in positions), *map(range, left))
        self.patterns.extend(itertools.chain.from_iterable(itertools.compress(cells, numbers)))
        self.values.extend(filter(None, numbers))
        self.lines.extend(map(statement.line, itertools.compress(itertools.count(first), numbers)))

    def finish(self, name: str, start: np.ndarray, last_line: int) -> Table:
        patterns = np.asarray(self.patterns).reshape(-1, len(self.axes))
        lines = np.asarray(self.lines)
        lines[0] = last_line
        return Table(name, self.shape, patterns, np.asarray(self.values), lines, start)

    def _positions(self, statement: Statement) -> tuple[list[int], int]:
        """The indices or wildcards given, and where the words after them begin."""
        statement.require_colon()
        words, positions, at = statement.words, [], 0
        for axis in self.axes:
            if at == len(words) or words[at] != ":":
                return positions, at
            if at + 1 == len(words):
                raise statement.error(f"the entry ends where its {axis.noun} should be")
            positions.append(ANY if words[at + 1] == "*" else axis.index(statement, at + 1))
            at += 2
        if words[at : at + 1] != [":"]:
            return positions, at
        # Some writers put a colon before the number.
        if len(words) > at + 2 and at + 2 not in statement.line_starts:
            nouns = " : ".join(axis.noun for axis in self.axes)
            raise statement.error(f"too many positions: here '{statement.keyword}:' has {nouns}")
        return positions, at + 1

    def _add_shorthand(self, statement: Statement, positions: list[int], at: int) -> None:
        word = statement.words[at]
        allowed, meaning = _SHORTHANDS[word]
        if (statement.keyword, len(positions)) not in allowed:
            raise statement.error(f"'{word}' can only stand for {meaning}", at)
        statement.require_end(at + 1)
        if word == "uniform":
            self._append(positions, 1 / self.shape[-1], statement.lines[0])
        else:
            pattern = [*positions, RESET] if word == "reset" else [*positions, ANY, IDENTITY]
            self._append(pattern, 0, statement.lines[0])

    def _append(self, positions: list[int], value: float, line: int) -> None:
        self.patterns.extend(positions + [ANY] * (len(self.axes) - len(positions)))
        self.values.append(value)
        self.lines.append(line)
