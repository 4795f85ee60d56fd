"""From text to statements: a keyword and the words up to the next one."""

import bisect
import contextlib
import math
import os
import re
from collections.abc import Container, Iterable, Iterator

from probjax._core.checks import SUM_TOLERANCE

FilePath = str | os.PathLike[str]

HEADER_KEYWORDS = ("discount", "values", "states", "actions", "observations")
_KEYWORDS = frozenset([*HEADER_KEYWORDS, "start", "T", "O", "R"])
_RESERVED = _KEYWORDS | {"include", "exclude", "uniform", "identity", "reset", "reward", "cost"}
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]*")
_NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")
# Python's float() also takes "nan", "1_0" and the digits of other scripts.
_NUMBER_CHARACTERS = re.compile(r"[0-9eE.+-]*")
_MAX_DIGITS = 18


class FormatError(Exception):
    """A line and what is wrong on it. `statements_of` adds the path."""


class Statement:
    """The words after a keyword, and the lines they stand on."""

    def __init__(self, keyword: str, line: int) -> None:
        self.keyword = keyword
        self.words: list[str] = []
        self.lines = [line]
        self.line_starts = [0]

    def line(self, at: int) -> int:
        return self.lines[bisect.bisect_right(self.line_starts, at) - 1]

    def error(self, cause: str, at: int | None = None) -> FormatError:
        """The error for the word at this index, or else for the keyword."""
        if at is None:
            return FormatError(self.lines[0], cause)
        # An unknown keyword is among the words of the statement before it.
        if at > 0 and self.words[at] == ":":
            at -= 1
        before, word, after = self.words[at - 1 : at], self.words[at], self.words[at + 1 : at + 2]
        if at in self.line_starts and before != [":"] and after == [":"] and _NAME.fullmatch(word):
            cause = f"{quoted(word + ':')} is not a keyword of the format"
        return FormatError(self.line(at), cause)

    def require_end(self, at: int) -> None:
        if at < len(self.words):
            last, found = quoted(self.words[at - 1]), quoted(self.words[at])
            raise self.error(f"expected a keyword after {last}, but found {found}", at)

    def require_colon(self, at: int = 0) -> None:
        if self.words[at : at + 1] != [":"]:
            opening = " ".join([self.keyword, *self.words[:at]])
            raise self.error(f"'{opening}' is reserved: it needs a ':' after it, and is no name")

    def numbers(self, first: int, count: int, largest: float, signed: bool) -> list[float]:
        """The words from `first` on, which must be `count` numbers of size at most `largest`."""
        words, numbers = self.words[first:], None
        if _NUMBER_CHARACTERS.fullmatch("".join(words)):
            with contextlib.suppress(ValueError):
                numbers = list(map(float, words))
        least = -largest if signed else 0
        if not numbers or min(numbers) < least or max(numbers) > largest:
            for at, word in enumerate(words, first):
                if fault := _number_fault(word, least, largest):
                    raise self.error(fault, at)
        if numbers is None or len(words) != count:
            raise self.error(
                f"too {'few' if len(words) < count else 'many'} numbers: the '{self.keyword}:' of "
                f"line {self.lines[0]} takes {count}, but has {len(words)}",
                first + count if len(words) > count else None,
            )
        return numbers

    def probabilities(self, first: int, count: int) -> list[float]:
        return self.numbers(first, count, 1 + SUM_TOLERANCE, signed=False)


def _number_fault(word: str, least: float, largest: float) -> str | None:
    if not _NUMBER.fullmatch(word):
        hint = ": use a decimal point, and only spaces between numbers" if "," in word else ""
        return f"expected a finite number, but found {quoted(word)}{hint}"
    if not math.isfinite(number := float(word)):
        return f"{quoted(word)} is too large to be finite"
    if least <= number <= largest:
        return None
    if least < 0:
        return f"{quoted(word)} is too large: the type of the model ends at {largest:.3g}"
    return f"{quoted(word)} is {'negative' if number < 0 else 'above 1'}, but must be from 0 to 1"


def name_fault(word: str, earlier: Container[str]) -> str | None:
    """Why this cannot be the next name in a list."""
    if word in _RESERVED:
        return f"{quoted(word)} is reserved, and cannot be a name"
    if not _NAME.fullmatch(word):
        return f"{quoted(word)} is not a name: an ASCII letter, then letters, digits, '-' or '_'"
    return f"duplicate name {quoted(word)}" if word in earlier else None


def whole_number(word: str) -> int | None:
    """Its value if the word is digits. Thousands of them are cut short, for int() would refuse."""
    if word.isascii() and word.isdigit():
        return int(word.lstrip("0")[:_MAX_DIGITS] or 0)
    return None


def quoted(word: str) -> str:
    return repr(word if len(word) <= 40 else word[:37] + "...")


@contextlib.contextmanager
def statements_of(path: FilePath) -> Iterator[Iterator[Statement]]:
    """The file's statements, read as they are asked for. A `FormatError` becomes a ValueError."""
    with open(os.fspath(path), encoding="utf-8-sig", errors="replace") as file:
        try:
            yield _statements(file)
        except FormatError as error:
            line, cause = error.args
            raise ValueError(f"{os.fspath(path)}, line {line}: {cause}") from None


def _statements(lines: Iterable[str]) -> Iterator[Statement]:
    """First comes whatever precedes the first keyword, if anything does, with no keyword."""
    statement = Statement("", 1)
    for number, line in enumerate(lines, 1):
        if "\0" in line:
            cause = "a zero byte: the file is probably UTF-16, or compressed. Save it as UTF-8 text"
            raise FormatError(number, cause)
        words = line.partition("#")[0].replace(":", " : ").replace("*", " * ").split()
        if words:
            statement.lines.append(number)
            statement.line_starts.append(len(statement.words))
        if _KEYWORDS.isdisjoint(words):
            statement.words += words
            continue
        for word in words:
            if word in _KEYWORDS:
                if statement.keyword or statement.words:
                    yield statement
                statement = Statement(word, number)
            else:
                statement.words.append(word)
    if statement.keyword or statement.words:
        yield statement
