"""From a value to the manifest's tree and a list of arrays."""

import math
from typing import Any

import numpy as np
from jax.tree_util import Partial, PyTreeDef

from probjax._core.pytree import Pytree
from probjax._saving import arrays, names
from probjax._saving.format import MAX_DEPTH
from probjax._saving.parts import (
    MAPPINGS,
    SEQUENCES,
    children_of,
    fields_of,
    settings_of,
    skeleton_of,
)

_CONTAINERS = {cls: kind for kind, cls in (SEQUENCES | MAPPINGS).items()}


class Encoder:
    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []

    def encode(
        self, value: Any, place: str = "value", depth: int = 0, is_static: bool = False
    ) -> Any:
        """`is_static` says that the value is part of a program, not of its data."""
        if depth > MAX_DEPTH:
            raise ValueError(f"cannot save a value nested more than {MAX_DEPTH} deep, or in itself")

        def part(child: Any, step: str, static: bool = False) -> Any:
            return self.encode(child, place + step, depth + 1, is_static or static)

        def fields() -> dict[str, Any]:
            pairs = fields_of(cls).items()
            return {name: part(getattr(value, name), f".{name}", static) for name, static in pairs}

        cls = type(value)
        if value is None or cls in (bool, int, str) or (cls is float and math.isfinite(value)):
            return value
        if arrays.is_storable(value):
            note, data = arrays.stored(value, place)
            self.arrays.append(data)
            return {"kind": "array", "index": len(self.arrays) - 1, **note}
        if cls in SEQUENCES.values():
            items = [part(item, f"[{i}]") for i, item in enumerate(value)]
            return {"kind": _CONTAINERS[cls], "items": items}
        if cls in MAPPINGS.values():
            _require_plain_keys(value, place)
            keys = [part(key, ".keys()") for key in value]
            items = [part(item, f"[{key!r}]") for key, item in value.items()]
            return {"kind": _CONTAINERS[cls], "keys": keys, "items": items}
        if cls is range:
            return {"kind": "range", "start": value.start, "stop": value.stop, "step": value.step}
        if cls is PyTreeDef:
            return {"kind": "structure", "of": part(skeleton_of(value), "")}
        if cls is Partial:
            parts = {x: part(getattr(value, x), f".{x}") for x in ("func", "args", "keywords")}
            return {"kind": "partial", **parts}
        if name := names.of_class(cls):
            return {"kind": "record", "name": name, "fields": fields()}
        if name := names.of_function(value):
            return {"kind": "function", "name": name}

        # The rest is the user's own. Its name serves only to tell them what `like` must supply.
        if isinstance(value, Pytree):
            return {"kind": "own_record", "name": cls.__name__, "fields": fields()}
        if node := children_of(value):
            labels, children, _ = node
            items = [part(child, label) for label, child in zip(labels, children, strict=True)]
            parts = {"labels": labels, "items": items, "settings": settings_of(value, labels)}
            return {"kind": "own_tree", "name": cls.__name__, **parts}
        if callable(value) or is_static:
            name = str(getattr(value, "__name__", cls.__name__))
            return {"kind": "own_function" if callable(value) else "own_object", "name": name}
        raise TypeError(
            f"cannot save {place}: a {cls.__name__} is not an array, a plain Python value or a "
            "pytree. Convert it first: a table to a dict of NumPy columns, a path or a date to str"
        )


def _require_plain_keys(mapping: dict, place: str) -> None:
    def is_plain(key: Any) -> bool:
        if type(key) is tuple:
            return all(map(is_plain, key))
        return key is None or type(key) in (bool, int, float, str) or isinstance(key, np.generic)

    for key in mapping:
        if not is_plain(key):
            raise TypeError(
                f"cannot save {place}: keys must be strings, numbers or tuples of them, not {key!r}"
            )
