"""Writing a file so that a failure leaves the old one as it was."""

import os
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path


def replace_text(path: str | os.PathLike[str], lines: Iterable[str]) -> None:
    if Path(path).exists() and not Path(path).is_file():
        # A pipe or a device has nothing to lose, and must not be replaced by a file.
        with open(path, "w", encoding="ascii", newline="\n") as file:
            file.writelines(lines)
        return
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with open(draft, "x", encoding="ascii", newline="\n") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.writelines(lines)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        # The caller has never heard of the draft.
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        draft.unlink(missing_ok=True)
