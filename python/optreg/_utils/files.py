"""Writing a file so that it is either complete or untouched."""

import os
import shutil
from os import PathLike
from pathlib import Path

from optreg.exceptions import DataError

FilePath = str | PathLike[str]


def write_atomically(path: FilePath, content: str | bytes) -> None:
    if not isinstance(path, str | PathLike):
        raise DataError("invalid_path", t"Expected the path of a file to write, not {path!r}.")
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    try:
        # A device or a pipe cannot be replaced.
        if Path(path).exists() and not Path(path).is_file():
            Path(path).write_bytes(data)
        else:
            _replace_file(Path(path).expanduser().resolve(), data)
    except OSError as error:
        raise DataError(
            "write_failed",
            t"Cannot write {os.fspath(path)!r}: {error.strerror}. Choose another path.",
        ) from None


def _replace_file(target: Path, data: bytes) -> None:
    temporary = target.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        with temporary.open("xb") as file:
            if target.exists():
                shutil.copymode(target, temporary)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
