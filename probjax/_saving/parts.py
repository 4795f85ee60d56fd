"""Taking one level of a value apart."""

import dataclasses
from collections import OrderedDict
from typing import Any

import jax

SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple}
MAPPINGS: dict[str, type] = {"dict": dict, "ordered_dict": OrderedDict}


def fields_of(cls: Any) -> dict[str, bool]:
    """Each field of a dataclass or a named tuple, and whether it is static."""
    if issubclass(cls, tuple):
        return dict.fromkeys(cls._fields, False)  # pyright: ignore
    return {field.name: bool(field.metadata.get("static")) for field in dataclasses.fields(cls)}


def record_of(cls: Any, fields: dict[str, Any]) -> Any:
    """As JAX rebuilds a pytree: `__init__` would convert the values, and refuse some stacks."""
    if issubclass(cls, tuple):
        return tuple.__new__(cls, fields.values())
    record = object.__new__(cls)
    vars(record).update(fields)
    return record


def children_of(value: Any) -> tuple[list[str], list[Any], Any] | None:
    """The labels, children and structure of a pytree's top node. A leaf has none."""
    pairs, structure = jax.tree.flatten_with_path(value, is_leaf=lambda part: part is not value)
    if structure.node_data() is None:
        return None
    return [jax.tree_util.keystr(path) for path, _ in pairs], [x for _, x in pairs], structure


def settings_of(value: Any, labels: list[str]) -> dict[str, str]:
    """The plain fields of a dataclass that are not among its children, as text."""
    if not dataclasses.is_dataclass(value):
        return {}
    fields = {name: getattr(value, name, ...) for name in fields_of(type(value))}
    plain = {name: x for name, x in fields.items() if type(x) in (bool, int, float, str)}
    return {name: repr(x) for name, x in plain.items() if f".{name}" not in labels}


def skeleton_of(structure: Any) -> Any:
    """A tree that has this structure."""
    return structure.unflatten([0] * structure.num_leaves)
