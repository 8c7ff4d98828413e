"""From a file to a prepared graph, through the cache of loaded models.

A model that is found in the cache needs neither a reader nor the passes, so they are imported only
when they are used. The key covers the file's content, the options and cellgate's own source.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import cache, files, startup
from ..errors import FileError, InputError
from ..formats.external_data import ExternalData
from ..formats.header import Header
from ..graph import Array, Graph

if TYPE_CHECKING:
    from ..formats.tflite.file.decoded import File
    from ..passes.axes.request import Free

LARGEST_CACHED = 128 << 20  # bytes; a larger file is read about as fast as an entry is checked
_KIND = "models"


def content(source: str | os.PathLike[str] | bytes) -> tuple[bytes, Path | None]:
    """The bytes of what a user gave as a model, and its path if it has one."""
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source), None
    path = files.path_of(source)
    try:
        return path.read_bytes(), path
    except OSError as error:
        raise FileError(f"cannot read {os.fspath(source)!r}: {error.strerror}") from None


def is_tflite(data: bytes) -> bool:
    return data[4:8] == b"TFL3"


@startup.accelerated()
def read(
    source: str | os.PathLike[str] | bytes,
    fixed: Mapping[str, Any] | None = None,
    free: Free = None,
    signature: str | None = None,
) -> tuple[Graph, Header]:
    """The arguments are those of `load`."""
    if not isinstance(fixed, Mapping | None):
        raise InputError(f"fixed is {fixed!r}, but needs to map input names to values")
    fixed = dict(fixed or {})
    data, path = content(source)
    key = _key(data, fixed, free, signature)
    external = ExternalData(path, LARGEST_CACHED - len(data))
    if entry := cache.find(_KIND, key):
        graph, header, digests = entry
        if external.holds(digests):
            return graph, header

    from ..passes import prepare
    from ..passes.axes.request import requested

    request = requested(free)
    if is_tflite(data):
        from ..formats.tflite.read import reader

        graph, header = reader.read(data, fixed, request, signature)
    else:
        from ..formats import onnx

        model = onnx.parse(data)
        del data  # each step copies the weights, and no more than two copies are alive at a time
        if signature is not None:
            raise InputError(f"signature is {signature!r}, but only .tflite files have signatures")
        model = onnx.without_weights(model, external)
        graph = prepare(onnx.read(model, fixed, external), request)
        header = onnx.header_of(model)
    if external.digests is not None:
        cache.store(_KIND, key, (graph, header, external.digests))
    return graph, header


@startup.accelerated()
def read_with_explicit_state(
    file: File, subgraph: int, shapes: Mapping[int, Sequence[int]]
) -> tuple[Graph, dict[str, Array]]:
    """As `explicit_state.read`."""
    key = _key(file.data, "explicit state", subgraph, shapes)
    found: tuple[Graph, dict[str, Array]] | None = cache.find(_KIND, key)
    if not found:
        from ..formats.tflite.read import explicit_state

        cache.store(_KIND, key, found := explicit_state.read(file, subgraph, shapes))
    return found


def _key(data: bytes, *options: Any) -> str | None:
    # A .tflite file's weights are used where they lie, so an entry stops paying sooner.
    if len(data) > (LARGEST_CACHED // 8 if is_tflite(data) else LARGEST_CACHED):
        return None
    return cache.key_of(hashlib.sha256(data).digest(), *options)
