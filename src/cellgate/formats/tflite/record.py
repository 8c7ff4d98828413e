"""The metadata of a file that we saved: the exact graph, and a checksum of the whole file.

The operators are for other runtimes, at one shape. The record keeps what they cannot say, and
shares their weights. docs/saving.md describes the format, which every later release must read.
"""

from __future__ import annotations

import json
import struct
import zlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ...errors import FileError, UnsupportedError
from ...graph import Graph
from . import flatbuffer, schema
from .file import File

if TYPE_CHECKING:
    from .assembly import Assembly

KEY = "cellgate"
DESCRIPTION = "Saved by cellgate."
VERSION = 1
_HEADER = struct.Struct("<II")  # the checksum and the version
_MOST_TEXT = 2**25


def sealed(graph: Graph, assembly: Assembly, signature: schema.Signature) -> bytes:
    from .describing import described

    text = json.dumps(described(graph, assembly.buffer), separators=(",", ":"), allow_nan=False)
    content = _HEADER.pack(0, VERSION) + zlib.compress(text.encode())
    assembly.metadata.append(schema.Named(KEY, assembly.buffer(content)))
    if sum(len(buffer.data) for buffer in assembly.buffers) > 2**31 - 2**26:
        raise UnsupportedError("the weights do not fit in the 2 GiB that a .tflite file can hold")
    data = flatbuffer.encode(assembly.model(DESCRIPTION, signature), schema.IDENTIFIER)
    seal(data, data.find(content))
    return bytes(data)


def seal(data: bytearray, at: int) -> None:
    """Fill in the checksum of the record that starts at `at`."""
    struct.pack_into("<I", data, at, _checksum(data, at))


def _checksum(data: bytes | bytearray, at: int) -> int:
    view = memoryview(data)
    return zlib.crc32(view[at + 4 :], zlib.crc32(view[:at]))


def find(file: File) -> schema.Named | None:
    return next((named for named in file.model.metadata if named.name == KEY), None)


def restored(file: File, fixed: Mapping[str, Any]) -> Graph | None:
    """The graph that was saved, or None for a file from elsewhere."""
    found = find(file)
    if found is None:
        return None
    content = bytes(file.buffer(found.index))
    checksum, version = _HEADER.unpack_from(content.ljust(_HEADER.size))
    if len(content) < _HEADER.size or checksum != _checksum(file.data, file.data.find(content)):
        raise FileError("the checksum is wrong: the file was damaged or changed after it was saved")
    if version > VERSION:
        raise UnsupportedError(
            f"the file has version {version} of cellgate's format, and this release reads up to "
            f"{VERSION}: upgrade cellgate"
        )
    try:
        description = json.loads(
            zlib.decompressobj().decompress(content[_HEADER.size :], _MOST_TEXT)
        )
    except (zlib.error, ValueError, RecursionError) as error:
        raise FileError(f"the file's record of the model is damaged: {error}") from None
    from .rebuilding import rebuilt

    return rebuilt(description, file, fixed)
