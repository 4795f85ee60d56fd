"""The container: an uncompressed .npz archive with a JSON manifest."""

import contextlib
import errno
import io
import json
import math
import os
import tokenize
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

from probjax._saving.format import MANIFEST, VERSION, Unreadable, damaged, entry

_FOREIGN = "it was not written by probjax.save"
# How zipfile, json and NumPy report bytes that make no sense.
_PARSING_ERRORS = (
    zipfile.BadZipFile,
    tokenize.TokenError,
    EOFError,
    OverflowError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
)


def write_archive(file: BinaryIO, tree: Any, arrays: Sequence[np.ndarray]) -> None:
    manifest = json.dumps({"version": VERSION, "value": tree}, separators=(",", ":"))
    with zipfile.ZipFile(file, "w") as archive:
        # A ZipInfo has a fixed date, so equal values give equal files.
        archive.writestr(zipfile.ZipInfo(MANIFEST), manifest)
        for index, array in enumerate(arrays):
            with archive.open(f"{index}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, array, version=(1, 0), allow_pickle=False)


class Archive:
    """A file being read. No size that it claims is believed beyond the bytes that it has."""

    def __init__(self, file: BinaryIO) -> None:
        _require_zip(file.read(4))
        with _parsing("it is cut short, or its index is broken"):
            self._zip = zipfile.ZipFile(file)
        self._untaken = set(self._zip.namelist())
        if MANIFEST not in self._untaken:
            raise Unreadable(f"{_FOREIGN}, or is damaged: the archive has no {MANIFEST}")
        members = self._zip.infolist()
        claimed = sum(member.compress_size for member in members)
        if claimed > file.seek(0, os.SEEK_END):
            raise damaged(f"its index claims {claimed:,} bytes, more than it has")
        with _parsing(MANIFEST):
            manifest = json.loads(self._take(MANIFEST))
        version = entry(manifest, "version", int)
        if version > VERSION:
            raise Unreadable(
                f"it has format version {version}, and this probjax reads up to {VERSION}: "
                "upgrade probjax"
            )
        if version < 1:
            raise damaged(f"there is no format version {version}")
        self.tree = entry(manifest, "value", object)

    def take_array(self, index: int) -> np.ndarray:
        name = f"{index}.npy"
        with _parsing(name):
            # Reading it whole verifies its checksum before any of it is parsed.
            data = self._take(name)
            stream = io.BytesIO(data)
            npy.read_magic(stream)
            shape, _, dtype = npy.read_array_header_1_0(stream)
            if dtype.hasobject:
                raise Unreadable(f"{_FOREIGN}: {name} holds pickled objects")
            size = len(data) - stream.tell()
            if not dtype.itemsize or math.prod(shape) * dtype.itemsize != size:
                raise damaged(f"{name} claims to be {dtype}{list(shape)}, but has {size:,} bytes")
            stream.seek(0)
            return npy.read_array(stream, allow_pickle=False)

    def require_all_taken(self) -> None:
        if self._untaken:
            raise damaged(f"its manifest does not mention {min(self._untaken)!r}")

    def _take(self, name: str) -> bytes:
        """Each member is given once, so the value is no larger than the file."""
        if name not in self._untaken:
            raise damaged(f"{name} is missing, or is used twice")
        if self._zip.getinfo(name).compress_type != zipfile.ZIP_STORED:
            raise damaged(f"{name} is compressed, which save never does")
        self._untaken.remove(name)
        return self._zip.read(name)


def _require_zip(start: bytes) -> None:
    if not start:
        raise Unreadable("the file is empty")
    if start.startswith(b"\x80"):
        raise Unreadable(f"{_FOREIGN}: it looks like a pickle, which is never opened")
    if not b"PK".startswith(start[:2]):
        raise Unreadable(f"{_FOREIGN}: it is not an .npz archive")


@contextlib.contextmanager
def _parsing(part: str) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise damaged(f"{part} is nested too deeply") from None
    except _PARSING_ERRORS as error:
        raise damaged(f"{part}: {error}") from None
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        raise damaged(f"{part}: an offset lies outside the file") from None
