"""ONNX's element types, constants and declared shapes."""

from __future__ import annotations

import math

import numpy as np

from ... import limits
from ...errors import FileError, ModelError, UnsupportedError
from ...graph import Array, DType, Tensor
from ...graph.tensor import FLOAT32, FLOAT64
from ...ops.builders.precision import PrecisionBuilder
from ..external_data import Extent, ExternalData
from .protos import TensorProto, TensorShapeProto, ValueInfoProto, text

# Converters write these for "any length". They do not name one length.
_ANY_LENGTH = ("?", "*", "-1", "None")
_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_INTEGERS = ("BOOL", "INT8", "INT16", "INT32", "INT64", "UINT8", "UINT16", "UINT32", "UINT64")

# Translations see every float as float32; `PrecisionBuilder` says what the others keep.
DTYPES: dict[int, DType] = {
    **dict.fromkeys(_FLOATS, FLOAT32),
    **{getattr(TensorProto, name): np.dtype(name.lower()) for name in _INTEGERS},
}
# The floats that a file stores in another type than float32. NumPy has no bfloat16.
_STORED: dict[int, str] = {
    TensorProto.DOUBLE: "float64",
    TensorProto.FLOAT16: "float16",
    TensorProto.BFLOAT16: "uint16",
}
# Where a tensor has no raw data: the field that lists its elements, and that field's type. The
# types that are not named here have their bits in `int32_data`.
_FIELDS: dict[int, tuple[str, str]] = {
    TensorProto.FLOAT: ("float_data", "float32"),
    TensorProto.DOUBLE: ("double_data", "float64"),
    TensorProto.INT64: ("int64_data", "int64"),
    TensorProto.UINT32: ("uint64_data", "uint64"),
    TensorProto.UINT64: ("uint64_data", "uint64"),
}


def dtype_of(code: int) -> DType:
    if code in DTYPES:
        return DTYPES[code]
    if code and code in TensorProto.DataType.values():
        raise UnsupportedError(f"type {TensorProto.DataType.Name(code).lower()} is not supported")
    raise ModelError(f"there is no element type {code}")


def source_type(code: int) -> str:
    """The name of a type in the file, as `PrecisionBuilder` takes it."""
    return "bfloat16" if code == TensorProto.BFLOAT16 else _STORED.get(code) or DTYPES[code].name


def constant(b: PrecisionBuilder, proto: TensorProto, external: ExternalData) -> Tensor:
    """An initializer or a tensor attribute as a constant."""
    name, dtype = text(proto.name), dtype_of(proto.data_type)
    if min(proto.dims, default=0) < 0 or len(proto.dims) > limits.RANK:
        raise ModelError(f"tensor {name!r} has shape {list(proto.dims)}")
    if problems := list(Tensor(tuple(proto.dims), dtype).problems()):
        raise ModelError(f"tensor {name!r} {problems[0]}")
    try:
        array = _array(proto, external)
    except (ValueError, TypeError, OverflowError) as error:
        raise FileError(f"tensor {name!r} is damaged: {error}") from None
    if array.dtype == FLOAT64:
        return b.literal(array, name)
    # A bool whose byte is neither 0 nor 1 must not reach a kernel.
    array = array.view(np.uint8) != 0 if dtype.kind == "b" else array.astype(dtype, copy=False)
    return Tensor.of(array, name=name)


def _stored_type(proto: TensorProto) -> DType:
    return np.dtype(_STORED.get(proto.data_type) or DTYPES[proto.data_type])


def _array(proto: TensorProto, external: ExternalData) -> Array:
    """The elements in the type that the file stores, except that bfloat16 becomes float32."""
    stored = _stored_type(proto)
    if proto.HasField("segment"):
        raise ValueError("it is stored in segments")
    if proto.data_location == TensorProto.EXTERNAL:
        array = np.frombuffer(_external_bytes(proto, external), stored)
    elif proto.HasField("raw_data"):
        array = np.frombuffer(proto.raw_data, stored)
    else:
        field, listed = _FIELDS.get(proto.data_type, ("int32_data", "int32"))
        array = np.array(getattr(proto, field), listed)
        array = array.astype(f"u{stored.itemsize}").view(stored) if listed != stored else array
    if proto.data_type == TensorProto.BFLOAT16:
        array = (array.astype(np.uint32) << 16).view(np.float32)
    return array.reshape(tuple(proto.dims))


def _external_bytes(proto: TensorProto, external: ExternalData) -> bytes:
    entries = {text(entry.key): text(entry.value) for entry in proto.external_data}
    location, size = entries.get("location", ""), math.prod(proto.dims)
    extent = Extent(location, int(entries.get("offset", 0)), size * _stored_type(proto).itemsize)
    try:
        return external.read(extent)
    except FileError as error:
        raise FileError(f"tensor {text(proto.name)!r} is stored in {location!r}, {error}") from None


def declared(value: ValueInfoProto) -> tuple[list[int | str | None], DType]:
    """The axes and the type of a model's input. Each axis is a length, a name or None."""
    name, kind = text(value.name), value.type.tensor_type
    if not value.type.HasField("tensor_type"):
        raise UnsupportedError(f"input {name!r} is not a tensor")
    if not kind.HasField("shape"):
        raise UnsupportedError(f"input {name!r} does not say how many axes it has")
    axes = [None if n in _ANY_LENGTH else n for n in map(declared_axis, kind.shape.dim)]
    try:
        return axes, dtype_of(kind.elem_type)
    except (ModelError, UnsupportedError) as error:
        raise type(error)(f"input {name!r}: {error}") from None


def declared_axis(dim: TensorShapeProto.Dimension) -> int | str | None:
    """A length, a name, or None for an axis that has neither."""
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return text(dim.dim_param) or None
