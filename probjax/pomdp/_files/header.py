"""The lines that come before the entries: sizes, names, the discount and the start."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from probjax._core.arrays import default_float
from probjax.pomdp._files import limits, rounding
from probjax.pomdp._files.tokens import (
    HEADER_KEYWORDS,
    FormatError,
    Statement,
    name_fault,
    quoted,
    whole_number,
)

Names = tuple[str, ...] | range


class Header(NamedTuple):
    """What a file says besides its tables.

    Attributes:
        states, actions: their names, or a `range` if the file only counts them.
        observations: the same, or None in the file of an MDP.
        start: the probability of starting in each state.
        discount: None if the file has none.
        values: "reward", or "cost" if `read` negates the numbers.

    >>> Header(("dry", "wet"), range(3), None, np.ones(2) / 2, 0.9, "cost").states.index("wet")
    1
    """

    states: Names
    actions: Names
    observations: Names | None
    start: np.ndarray
    discount: float | None
    values: str


class Axis:
    """The states, the actions or the observations, to look up by name or number."""

    def __init__(self, noun: str, names: Names) -> None:
        self.noun, self.size = noun, len(names)
        self._known = {} if isinstance(names, range) else {x: i for i, x in enumerate(names)}

    def index(self, statement: Statement, at: int) -> int:
        word = statement.words[at]
        if (index := self._known.get(word)) is not None:
            return index
        if (index := whole_number(word)) is None:
            raise statement.error(f"unknown {self.noun} {quoted(word)}", at)
        if index >= self.size:
            cause = f"{self.noun} {quoted(word)} is out of range: they are 0 to {self.size - 1}"
            raise statement.error(cause, at)
        return index


def parse_header(statements: Iterator[Statement]) -> tuple[Header, Iterator[Statement]]:
    """The header, and the statements that follow it."""
    names: dict[str, Names] = {}
    lines: dict[str, int] = {}
    discount, values = None, "reward"
    while (statement := next(statements, None)) and statement.keyword in HEADER_KEYWORDS:
        keyword = statement.keyword
        statement.require_colon()
        if keyword in lines:
            raise statement.error(f"duplicate '{keyword}:', after that of line {lines[keyword]}")
        lines[keyword] = statement.lines[0]
        if keyword == "discount":
            (discount,) = statement.numbers(1, 1, 1, signed=False)
        elif keyword == "values":
            values = _values(statement)
        else:
            names[keyword] = _names(statement)
            _check_size(statement, names)
    if statement:
        _check_opening(statement)
    for keyword in ("states", "actions"):
        if keyword not in names and statement:
            raise statement.error(f"'{keyword}:' must come before the first '{statement.keyword}'")
        if keyword not in names:
            cause = f"the file ends without '{keyword}:'" if lines else "the file is empty"
            raise FormatError(max(lines.values(), default=1), cause)
    states = names["states"]
    start = np.full(len(states), 1 / len(states))
    if statement and statement.keyword == "start":
        start = _start(statement, Axis("state", states))
    elif statement:
        statements = itertools.chain([statement], statements)
    header = Header(states, names["actions"], names.get("observations"), start, discount, values)
    return header, statements


def _check_opening(statement: Statement) -> None:
    """A reserved word in a list of names ends the header early: say so, not what is missing."""
    if not statement.keyword:
        found = quoted(statement.words[0])
        raise statement.error(f"expected a header line such as 'states:', but found {found}", 0)
    is_list = statement.keyword == "start" and statement.words[:1] in (["include"], ["exclude"])
    statement.require_colon(int(is_list))


def _values(statement: Statement) -> str:
    word = "".join(statement.words[1:2])
    if word not in ("reward", "rewards", "cost", "costs"):
        raise statement.error(f"'values:' takes 'reward' or 'cost', not {quoted(word)}")
    statement.require_end(2)
    return word.removesuffix("s")


def _names(statement: Statement) -> Names:
    words = statement.words[1:]
    count = whole_number(words[0]) if words else 0
    if count == 0:
        cause = "needs a count of at least 1, or names that are not reserved, as T, O and R are"
        raise statement.error(f"'{statement.keyword}:' {cause}")
    if count is not None:
        statement.require_end(2)
        return range(count)
    seen: set[str] = set()
    for at, word in enumerate(words, 1):
        if fault := name_fault(word, seen):
            raise statement.error(fault, at)
        seen.add(word)
    return tuple(words)


def _check_size(statement: Statement, names: dict[str, Names]) -> None:
    states, actions, observations = (len(names.get(x, range(1))) for x in HEADER_KEYWORDS[2:])
    for product, size, limit in (
        ("states * actions", states * actions, limits.MAX_PAIRS),
        ("states * actions * observations", states * actions * observations, limits.MAX_ARRAY),
    ):
        if size > limit:
            raise statement.error(f"the model is too large: {product} may be at most {limit}")


def _start(statement: Statement, states: Axis) -> np.ndarray:
    form, *words = statement.words
    if form == ":" and words[:1] == ["uniform"]:
        statement.require_end(2)
        return np.full(states.size, 1 / states.size)
    # With one state, "start: 1" is its probability.
    is_index = len(words) == 1 and whole_number(words[0]) in range(states.size)
    if form == ":" and not is_index and not (words and words[0][0].isalpha()):
        start = np.array(statement.probabilities(1, states.size))
        if rounding.is_off(total := start.sum()):
            raise statement.error(f"the start probabilities sum to {total:.6g}, not 1")
        return start / rounding.divisors(total, default_float())
    listed = np.zeros(states.size, bool)
    for at in range(1 if form == ":" else 2, len(statement.words)):
        listed[states.index(statement, at)] = True
    chosen = ~listed if form == "exclude" else listed
    if not (listed.any() and chosen.any()):
        raise statement.error(f"'start {form}:' must list a state, and leave one to start in")
    return chosen / chosen.sum()
