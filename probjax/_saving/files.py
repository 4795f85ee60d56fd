"""`save` and `load`."""

import os
from typing import Any

import jax

from probjax._core.replacing import replacing
from probjax._saving.archive import Archive, write_archive
from probjax._saving.decoding import Decoder
from probjax._saving.encoding import Encoder
from probjax._saving.format import Unreadable


def save(path: str | os.PathLike[str], value: Any) -> None:
    """Write a model, a result, or any nesting of them with arrays and plain Python values.

    If anything fails, a file that was already there stays as it was. Code is never stored: where
    `value` holds functions or classes of your own, `load` needs `like=`.

    Args:
        path: the file, an .npz archive. No suffix is added.

    >>> import pathlib, tempfile, probjax as pj
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "coin.npz")
    ...     save(path, pj.hmm.Categorical([[0.25, 0.75]]))
    ...     load(path)
    Categorical(probs=[[0.25, 0.75]])
    """
    name = _checked(path)
    encoder = Encoder()
    with jax.ensure_compile_time_eval():
        tree = encoder.encode(value)
    with replacing(name) as file:
        write_archive(file, tree, encoder.arrays)


def load(path: str | os.PathLike[str], *, like: Any = None) -> Any:
    """Read what `save` wrote, bit for bit. Nothing in the file is run.

    Args:
        like: a value of the same form, needed only if the saved one held functions or classes of
            your own. They are taken from the same places in it. Its arrays are not used, so the
            result of `jax.eval_shape` will do.

    Raises:
        ValueError: the file is damaged, foreign or from a newer release; it needs `like`; or it
            holds 64-bit JAX arrays while `jax_enable_x64` is off.
    """
    name = _checked(path)
    with open(name, "rb") as file, jax.ensure_compile_time_eval():
        try:
            archive = Archive(file)
            value = Decoder(archive).decode(archive.tree, like)
            archive.require_all_taken()
        except Unreadable as fault:
            raise ValueError(f"cannot load {name}: {fault}") from None
    return value


def _checked(path: Any) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a Path, not {type(path).__name__}")
    return os.fsdecode(path)
