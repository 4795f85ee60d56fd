"""From the arguments of a call to the arrays and settings that a kernel is compiled for."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from probjax._core.arguments import STANDARD, Argument, Arguments
from probjax._core.arrays import default_float


class Parameters:
    """Those of one function. A small call spends much of its time here."""

    def __init__(self, function: Callable[..., Any], kinds: dict[str, Argument]) -> None:
        self._signature = inspect.signature(function)
        found = self._signature.parameters.values()
        self.kinds = {p.name: kinds.get(p.name) or STANDARD[p.name] for p in found}
        self._defaults = {p.name: p.default for p in found}
        self._bound = functools.cache(self._bind)
        self._converted_default = functools.cache(self._convert_default)

    def converted(self, args: tuple, kwargs: dict[str, Any]) -> list[Any]:
        """A value for each of `kinds`, in their order."""
        given = dict(zip(self._bound(len(args), *kwargs), args, strict=True), **kwargs)
        _require_aligned(given)
        values, precision = [], default_float()
        for name, kind in self.kinds.items():
            if self._defaults[name] is None:
                value = given.get(name)
                value = kind.infer(given) if value is None else value
                values.append(None if value is None else kind.convert(name, value))
            elif name in given:
                values.append(kind.convert(name, given[name]))
            else:
                values.append(self._converted_default(name, precision))
        return values

    def _bind(self, num_positional: int, *keywords: str) -> list[str]:
        """The names of the positional arguments, if a call of this form is valid."""
        self._signature.bind(*range(num_positional), **dict.fromkeys(keywords))
        return list(self.kinds)[:num_positional]

    def _convert_default(self, name: str, _: Any) -> Any:
        return self.kinds[name].convert(name, self._defaults[name])


def _require_aligned(given: Arguments) -> None:
    """Rows are paired by position, where pandas would pair them by label."""
    tables = [name for name, value in given.items() if hasattr(value, "iloc")]
    for name in tables[1:]:
        own, first = given[name].index, given[tables[0]].index
        is_alike = len(own) == len(first) and own.nlevels == first.nlevels
        if is_alike and not own.equals(first) and own.symmetric_difference(first, sort=False).empty:
            raise ValueError(
                f"{name} has the row labels of {tables[0]} in another order. Pass "
                f"{name}.loc[{tables[0]}.index] to pair rows by label, or {name}.to_numpy() to "
                "pair them by position"
            )
