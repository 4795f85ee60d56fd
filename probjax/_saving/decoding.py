"""From the manifest's tree back to a value."""

from collections.abc import Mapping
from typing import Any

import jax
from jax.tree_util import Partial, PyTreeDef

from probjax._core.pytree import Pytree
from probjax._saving import arrays, names
from probjax._saving.archive import Archive
from probjax._saving.format import MAX_DEPTH, Unreadable, damaged, entry
from probjax._saving.parts import (
    MAPPINGS,
    SEQUENCES,
    children_of,
    fields_of,
    record_of,
    settings_of,
    skeleton_of,
)


class Decoder:
    """`like` is walked beside the file, and is None wherever it has no matching part."""

    def __init__(self, archive: Archive) -> None:
        self._archive = archive

    def decode(self, node: Any, like: Any, place: str = "value", depth: int = 0) -> Any:
        if depth > MAX_DEPTH:
            raise damaged(f"its value is nested more than {MAX_DEPTH} deep")
        if node is None or isinstance(node, bool | int | float | str):
            return node
        depth += 1
        match kind := entry(node, "kind", str):
            case "array":
                data = self._archive.take_array(entry(node, "index", int))
                return arrays.restored(node, data, place)
            case _ if kind in SEQUENCES:
                return SEQUENCES[kind](self._sequence(node, like, place, depth))
            case _ if kind in MAPPINGS:
                return MAPPINGS[kind](self._mapping(node, like, place, depth))
            case "range" if entry(node, "step", int):
                return range(*(entry(node, key, int) for key in ("start", "stop", "step")))
            case "structure":
                return self._structure(node, like, place, depth)
            case "partial":
                return self._partial(node, like, place, depth)
            case "record":
                cls = names.class_named(entry(node, "name", str))
                return self._record(cls, node, like, place, depth)
            case "function":
                return names.function_named(entry(node, "name", str))
            case "own_record" if isinstance(like, Pytree):
                if set(fields_of(type(like))) != set(entry(node, "fields", dict)):
                    raise _needs_like(node, like, place)
                return self._record(type(like), node, like, place, depth)
            case "own_tree":
                return self._own_tree(node, like, place, depth)
            case "own_function" if callable(like):
                return like
            case "own_object" if like is not None:
                return like
            case "own_record" | "own_function" | "own_object":
                raise _needs_like(node, like, place)
            case _:
                raise damaged(f"{place} is no valid {kind!r}")

    def _sequence(self, node: dict, like: Any, place: str, depth: int) -> list[Any]:
        likes = like if isinstance(like, list | tuple) else ()
        return [
            self.decode(item, likes[i] if i < len(likes) else None, f"{place}[{i}]", depth)
            for i, item in enumerate(entry(node, "items", list))
        ]

    def _mapping(self, node: dict, like: Any, place: str, depth: int) -> dict[Any, Any]:
        keys = [self.decode(key, None, place, depth) for key in entry(node, "keys", list)]
        items = entry(node, "items", list)
        try:
            nodes = dict(zip(keys, items, strict=True))
        except TypeError, ValueError:
            nodes = None
        if nodes is None or len(nodes) != len(items):
            raise damaged(f"{place} lacks a key of its own for each item")
        likes = like if isinstance(like, Mapping) else {}
        # Places are cut short, or one long key would be copied for every item below it.
        return {
            key: self.decode(item, likes.get(key), f"{place}[{key!r:.80}]", depth)
            for key, item in nodes.items()
        }

    def _structure(self, node: dict, like: Any, place: str, depth: int) -> Any:
        like = skeleton_of(like) if isinstance(like, PyTreeDef) else None
        skeleton = self.decode(entry(node, "of", object), like, place, depth)
        try:
            return jax.tree.structure(skeleton)
        except (TypeError, ValueError) as error:
            raise damaged(f"{place} is no pytree: {error}") from None

    def _partial(self, node: dict, like: Any, place: str, depth: int) -> Partial:
        if not isinstance(like, Partial):
            like = Partial(like) if callable(like) else None
        function, args, keywords = (
            self.decode(entry(node, key, dict), getattr(like, key, None), f"{place}.{key}", depth)
            for key in ("func", "args", "keywords")
        )
        try:
            return Partial(function, *args, **keywords)
        except TypeError as error:
            raise damaged(f"{place} is no function with arguments: {error}") from None

    def _record(self, cls: type, node: dict, like: Any, place: str, depth: int) -> Any:
        saved, wanted = entry(node, "fields", dict), fields_of(cls)
        for name in wanted:
            if name not in saved:
                raise Unreadable(f"the {cls.__name__} at {place} lacks its field {name!r}")
        for name in saved:
            if name not in wanted:
                raise Unreadable(f"the {cls.__name__} at {place} has an unknown field {name!r}")
        fields = {
            name: self.decode(saved[name], getattr(like, name, None), f"{place}.{name}", depth)
            for name in wanted
        }
        return record_of(cls, fields)

    def _own_tree(self, node: dict, like: Any, place: str, depth: int) -> Any:
        items, parts = entry(node, "items", list), None if like is None else children_of(like)
        if len(items) != len(entry(node, "labels", list)):
            raise damaged(f"{place} lacks a label for each item")
        if parts is None or parts[0] != node["labels"]:
            raise _needs_like(node, like, place)
        labels, likes, structure = parts
        # Static fields come from `like`, which must not change the saved ones unnoticed.
        given = settings_of(like, labels)
        for name, saved in entry(node, "settings", dict).items():
            if given.get(name, saved) != saved:
                raise Unreadable(f"{place}.{name} was saved as {saved}, but like has {given[name]}")
        rows = zip(items, likes, labels, strict=True)
        return structure.unflatten(
            [self.decode(x, y, place + label, depth) for x, y, label in rows]
        )


def _needs_like(node: dict, like: Any, place: str) -> Unreadable:
    name, parts = entry(node, "name", str), node.get("labels") or node.get("fields")
    if isinstance(parts, list | dict):
        name += f" with the parts {list(parts)}"
    if like is None:
        remedy = "Call load(path, like=...) with a value that has it in the same place"
    else:
        remedy = f"like must have it in the same place, but has a different {type(like).__name__}"
    return Unreadable(f"{place} is your own {name}, and code is never stored. {remedy}")
