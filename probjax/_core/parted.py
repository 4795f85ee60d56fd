"""Pytrees of users' making, whose leaves need not be arrays."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from probjax._core.pytree import STATIC, Pytree


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def _is_number(leaf: Any) -> bool:
    """Python's integers are left out: they may set sizes."""
    return is_array(leaf) or isinstance(leaf, float)


class Parted(Pytree):
    """A pytree as its numbers, with all else compiled in."""

    numbers: list[Any]
    others: tuple[Any, ...] = dataclasses.field(metadata=STATIC)
    structure: Any = dataclasses.field(metadata=STATIC)

    @classmethod
    def of(cls, tree: Any, is_number: Callable[[Any], bool] = _is_number) -> Parted:
        leaves, structure = jax.tree.flatten(tree)
        others = tuple(None if is_number(leaf) else leaf for leaf in leaves)
        return cls(list(filter(is_number, leaves)), others, structure)

    def whole(self) -> Any:
        numbers = iter(self.numbers)
        return self.structure.unflatten(next(numbers) if x is None else x for x in self.others)
