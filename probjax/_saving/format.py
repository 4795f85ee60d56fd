"""What the writer and the reader agree on."""

from typing import Any

# Raise this when a name in `names` is added or a class's fields change, and have `decoding` bring
# the older form up to date: every earlier version must still load.
VERSION = 1
MANIFEST = "probjax.json"
# Far above any model's, and far below what overflows Python's stack.
MAX_DEPTH = 100


class Unreadable(Exception):
    """Why a file cannot be loaded. `load` adds the file's name."""


def damaged(cause: str) -> Unreadable:
    return Unreadable(f"the file is damaged ({cause})")


def entry[T](node: Any, key: str, kind: type[T]) -> T:
    """An entry of an object in the manifest. Of kind `object`, it may be anything."""
    if not (isinstance(node, dict) and key in node and kind in (object, type(node[key]))):
        raise damaged(f"its manifest lacks a valid {key!r}")
    return node[key]
