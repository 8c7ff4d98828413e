"""The metadata of a file that cellgate saved: the exact graph, and a checksum of the whole file.

The file's operators are for other runtimes, at one shape. The record keeps what they cannot
express, and shares their weights. docs/saving.md describes the format, which every later release
must read.
"""

from __future__ import annotations

import dataclasses
import json
import struct
import zlib
from collections.abc import Callable, Mapping
from typing import Any

from ....errors import FileError, UnsupportedError
from ....graph import Graph, Size
from ....graph.graph import CallDefaults
from ....graph.layers import Recurrent
from ..file import schema
from ..file.decoded import File, entry

KEY = "cellgate"
DESCRIPTION = "Saved by cellgate."
VERSION = 1
_HEADER = struct.Struct("<II")  # the checksum and the version
_MOST_TEXT = 2**25
_CALLS: dict[str, Any] = {
    "stateful": bool | None,
    "axis": int | None,
    "traced": bool,
    "no_stream": str,
}


def content(graph: Graph, buffer: Callable[[Any], int]) -> bytes:
    """The record, without its checksum.

    `buffer` stores an array in the file and returns its index.
    """
    from .serialize import serialize

    calls = {name: getattr(graph.calls, name) for name in _CALLS}
    text = json.dumps(
        serialize(graph, buffer) | {"calls": calls}, separators=(",", ":"), allow_nan=False
    )
    return _HEADER.pack(0, VERSION) + zlib.compress(text.encode())


def seal(data: bytearray, at: int) -> None:
    """Fill in the checksum of the record that starts at `at`."""
    struct.pack_into("<I", data, at, _checksum(data, at))


def _checksum(data: bytes | bytearray, at: int) -> int:
    view = memoryview(data)
    return zlib.crc32(view[at + 4 :], zlib.crc32(view[:at]))


def find(file: File) -> schema.Named | None:
    return next((named for named in file.model.metadata if named.name == KEY), None)


def saved_graph(file: File, fixed: Mapping[str, Any]) -> Graph | None:
    """The graph that was saved, or None for a file that another tool wrote."""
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
    from .deserialize import deserialize

    calls = description.pop("calls", None) if isinstance(description, dict) else None
    graph = deserialize(description, file, fixed)
    graph = _with_stateful_layers(graph) if calls is None else graph
    return dataclasses.replace(graph, calls=_defaults(graph, file, {} if calls is None else calls))


def _defaults(graph: Graph, file: File, calls: Any) -> CallDefaults:
    """How the model is called. The lengths are those at which the file's operators were written."""
    if not isinstance(calls, dict) or not all(
        isinstance(v, _CALLS.get(k, ())) for k, v in calls.items()
    ):
        raise FileError("the file's record of the model is damaged: its calls are not readable")
    main, lengths = file.subgraph(0), dict[str, int]()
    declared = [entry(main.tensors, index, "tensor") for index in main.inputs]
    for x in graph.inputs:
        for saved in (t for t in declared if t.name == x.name and -1 not in t.shape_signature):
            pairs = zip(x.shape, saved.shape, strict=False)
            lengths |= {repr(n): int(m) for n, m in pairs if isinstance(n, Size) and m > 0}
    return CallDefaults(tuple(lengths.items()), **calls)


def _with_stateful_layers(graph: Graph) -> Graph:
    """The rule for a record without `calls`: any state makes every forward layer stateful."""
    layers = {n: n.layer for n in graph.nodes if isinstance(n.layer, Recurrent)}
    if not graph.variables and not any(layer.stateful for layer in layers.values()):
        return graph
    nodes = (
        dataclasses.replace(n, layer=n.layer.replace(stateful=not layers[n].reverse))
        if n in layers
        else n
        for n in graph.nodes
    )
    return dataclasses.replace(graph, nodes=tuple(nodes))
