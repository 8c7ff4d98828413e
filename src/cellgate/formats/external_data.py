"""The files in which an ONNX model keeps its weights."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path
from typing import NamedTuple

from ..errors import FileError


class Extent(NamedTuple):
    """A range of bytes in a data file."""

    location: str  # relative to the model's folder
    offset: int
    size: int


class ExternalData:
    """Reads a model's data files, and hashes what it reads so that the cache can detect a change.

    `digests` becomes None once more than `most_hashed` bytes have been read.
    """

    def __init__(self, model: Path | None = None, most_hashed: int = 0) -> None:
        self._model, self._room = model, most_hashed
        self.digests: dict[Extent, bytes] | None = {}
        self._kept: dict[str, bytes] = {}

    def keep(self, data: bytes) -> str:
        """Hold data from the model's own file, under a location that no file can have."""
        location = f"\0{len(self._kept)}"
        self._kept[location] = data
        return location

    def read(self, extent: Extent) -> bytes:
        """The bytes of an extent.

        The message of a `FileError` continues the sentence "the tensor is stored in this file".
        """
        if extent.location in self._kept:
            return self._kept[extent.location]
        data = self._bytes(extent)
        self._room -= len(data)
        if self.digests is None or self._room < 0:
            self.digests = None
        else:
            self.digests[extent] = hashlib.sha256(data).digest()
        return data

    def holds(self, digests: dict[Extent, bytes]) -> bool:
        """Whether all these extents can still be read, and have the same digests."""
        try:
            return all(hashlib.sha256(self._bytes(at)).digest() == digests[at] for at in digests)
        except FileError:
            return False

    def _bytes(self, extent: Extent) -> bytes:
        if self._model is None:
            raise FileError("which can be found only if you load the model by its path")
        try:
            path = _located(self._model, extent.location)
            if not path.is_file():
                raise FileError("but the model's folder has no such file")
            if not 0 <= extent.offset <= path.stat().st_size - extent.size:
                raise FileError("which is too short for it")
            with path.open("rb") as file:
                file.seek(extent.offset)
                return file.read(extent.size)
        except (OSError, RuntimeError) as error:  # a loop of links is a RuntimeError
            raise FileError(f"which cannot be read: {error}") from None


def _located(model: Path, location: str) -> Path:
    """The path of a data file. A model must not be able to read every file that its user can.

    Symbolic links may lead within the model's folder. In Hugging Face's cache the model and its
    data are both links into one other folder, so a link may also lead to a file beside the model's
    target.
    """
    folder = model.parent.resolve()
    named = Path(os.path.normpath(folder / location))
    path = named.resolve()
    beside_target = named.is_relative_to(folder) and path.parent == model.resolve().parent
    if not path.is_relative_to(folder) and not beside_target:
        raise FileError("which is outside the model's folder")
    return path
