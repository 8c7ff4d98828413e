"""FlatBuffers to dataclasses and back, with every offset and length checked.

The readers that are generated from the schema check no bounds, and take longer to import (about
40 ms) than a small model takes to load. Writing is left to the `flatbuffers` package.
"""

from __future__ import annotations

import dataclasses
import functools
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from ....errors import FileError

T = TypeVar("T")

ALIGNMENT = 16  # of byte vectors, which runtimes use in place
_UNPACK = {code: struct.Struct(f"<{code}").unpack_from for code in "?bBHiIqQf"}


class Field(NamedTuple):
    """A field of a table.

    `kind` is a `struct` letter, `str`, `bytes` or a dataclass. For a vector it is a list of one
    letter or dataclass. For a union it maps the previous field's value to the fields of a dict.
    """

    name: str
    kind: Any
    default: Any


def field(kind: Any, default: Any = 0) -> Any:
    """Declare the next field of a table's dataclass."""
    return dataclasses.field(
        default=() if isinstance(kind, list) else default, metadata={"kind": kind}
    )


@functools.cache
def fields_of(table: Any) -> tuple[Field, ...]:
    return tuple(Field(f.name, f.metadata["kind"], f.default) for f in dataclasses.fields(table))


def decode(root: type[T], data: bytes) -> T:
    try:
        decoder = _Decoder(data)
        return root(*decoder.table(fields_of(root), decoder.follow(0)))  # type: ignore[arg-type]
    except struct.error:
        raise FileError("the file is damaged or cut short: it points past its own end") from None


class _Decoder:
    def __init__(self, data: bytes) -> None:
        self.data = memoryview(data)
        # Tables may share their parts, so a small file could otherwise describe a huge one.
        self.budget = 4 * len(data)

    def follow(self, at: int) -> int:
        distance: int = _UNPACK["I"](self.data, at)[0]
        return at + distance

    def table(self, layout: tuple[Field, ...], at: int) -> list[Any]:
        data = self.data
        index = at - _UNPACK["i"](data, at)[0]
        if index < 0:
            raise FileError("the file is damaged: it points before its own start")
        count = min(max(_UNPACK["H"](data, index)[0] // 2 - 2, 0), len(layout))
        offsets = struct.unpack_from(f"<{count}H", data, index + 4)
        values = [entry.default for entry in layout]
        self._spend(4)
        for i, offset in enumerate(offsets):
            if offset:
                kind = layout[i].kind
                if type(kind) is str:
                    (values[i],) = _UNPACK[kind](data, at + offset)
                else:
                    values[i] = self._object(kind, self.follow(at + offset), values[i - 1])
        return values

    def _object(self, kind: Any, at: int, tag: Any) -> Any:
        if type(kind) is dict:
            layout = kind.get(tag, ())
            return dict(zip((f.name for f in layout), self.table(layout, at), strict=True))
        if type(kind) is not list and kind not in (str, bytes):
            return kind(*self.table(fields_of(kind), at))
        (count,), start = _UNPACK["I"](self.data, at), at + 4
        if start + count > len(self.data):
            raise struct.error
        if kind is bytes:
            return self.data[start : start + count]
        self._spend(count)
        if kind is str:
            return str(self.data[start : start + count], "utf-8", "replace")
        (element,) = kind
        if type(element) is str:
            return struct.unpack_from(f"<{count}{element}", self.data, start)
        layout, places = fields_of(element), range(start, start + 4 * count, 4)
        return [element(*self.table(layout, self.follow(place))) for place in places]

    def _spend(self, amount: int) -> None:
        self.budget -= amount
        if self.budget < 0:
            raise FileError("the file is damaged: its tables overlap")


def encode(root: Any, identifier: bytes) -> bytearray:
    import flatbuffers

    builder = flatbuffers.Builder()
    builder.Finish(_encode(builder, type(root), root), identifier)
    return bytearray(builder.Output())


_PREPEND = {
    "?": "Bool", "b": "Int8", "B": "Uint8", "i": "Int32", "I": "Uint32", "q": "Int64",
    "Q": "Uint64", "f": "Float32",
}  # fmt: skip


def _encode(builder: Any, kind: Any, value: Any) -> Any:
    if kind is str:
        return builder.CreateString(value, errors="replace")
    if kind is bytes:
        builder.Prep(ALIGNMENT, len(value))
        return builder.CreateByteVector(bytes(value))
    if not isinstance(kind, list):
        return _encode_table(builder, fields_of(kind), vars(value))
    (element,) = kind
    if isinstance(element, str):
        width, prepend = struct.calcsize(element), getattr(builder, f"Prepend{_PREPEND[element]}")
    else:
        width, prepend = 4, builder.PrependUOffsetTRelative
        value = [_encode(builder, element, item) for item in value]
    builder.StartVector(width, len(value), width)
    for item in reversed(value):
        prepend(item)
    return builder.EndVector()


def _encode_table(builder: Any, layout: tuple[Field, ...], values: Mapping[str, Any]) -> Any:
    children = {}
    for i, (name, kind, default) in enumerate(layout):
        value = values.get(name, default)
        if isinstance(kind, dict) and value is not None:
            children[i] = _encode_table(builder, kind[values[layout[i - 1].name]], value)
        elif not isinstance(kind, str) and value != default:  # an empty list is written; () is not
            children[i] = _encode(builder, kind, value)
    builder.StartObject(len(layout))
    for i, (name, kind, default) in enumerate(layout):
        if i in children:
            builder.PrependUOffsetTRelativeSlot(i, children[i], 0)
        elif isinstance(kind, str):
            getattr(builder, f"Prepend{_PREPEND[kind]}Slot")(i, values.get(name, default), default)
    return builder.EndObject()
