"""Writing a file so that a full disk or a kill leaves the old one whole."""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import Any

from .errors import FileError


def write_atomically(path: Path, data: bytes, *, durable: bool = True) -> None:
    """Raises `OSError`. A symbolic link is followed, and an old file's permissions are kept."""
    if path.exists() and not path.is_file():  # a device or a pipe must not be replaced
        path.write_bytes(data)
        return
    path = path.resolve()
    partial = path.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        with partial.open("xb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def path_of(given: Any) -> Path:
    """A user's path, which may be anything."""
    if not isinstance(given, str | os.PathLike):
        raise FileError(f"a path is needed, not {type(given).__name__}")
    if "\0" in (text := os.fsdecode(given)):
        raise FileError(f"{text!r} is not a valid path")
    return Path(text)


def save(path: str | os.PathLike[str], data: bytes) -> None:
    """Write a file that a user asked for."""
    try:
        write_atomically(path_of(path), data)
    except OSError as error:
        raise FileError(f"cannot write {os.fspath(path)!r}: {error.strerror}") from None
