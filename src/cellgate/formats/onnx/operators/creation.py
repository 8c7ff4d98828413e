"""Operators that make tensors from attributes and shapes."""

from __future__ import annotations

import math

import numpy as np

from ....errors import ModelError
from ....graph import Dim, Tensor, compose
from ....graph.tensor import FLOAT32, INT64
from ....ops import indexing
from ....ops.values import Value, apply, where
from .. import tensors
from ..builder import OnnxBuilder
from ..protos import TensorProto
from ..registry import Floats, Ints, operator


@operator("Constant")
def constant(
    b: OnnxBuilder,
    *,
    value: TensorProto | None = None,
    value_float: float | None = None,
    value_floats: Floats | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
) -> Tensor:
    if value is not None:
        return tensors.constant(b, value, b.context.external)
    forms = (value_float, FLOAT32), (value_floats, FLOAT32), (value_int, INT64), (value_ints, INT64)
    for given, dtype in forms:
        if given is not None:
            return Tensor.of(np.array(given, dtype))
    raise ModelError("it has no value")


@operator("ConstantOfShape")
def constant_of_shape(b: OnnxBuilder, shape: Tensor, *, value: TensorProto | None = None) -> Tensor:
    fill = Tensor.of(0.0) if value is None else tensors.constant(b, value, b.context.external)
    return compose.broadcast_to(b, compose.reshape(b, fill, ()), b.dims(shape, "the shape"))


@operator("Shape")
def shape(b: OnnxBuilder, x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return b.lengths(x.shape[start:end])


@operator("Size")
def size(b: OnnxBuilder, x: Tensor) -> Tensor:
    return b.lengths(x.size)


@operator("Range")
def arange(
    b: OnnxBuilder, start: Value, limit: Value, delta: Value, *, stash_type: int = 1
) -> Value:
    roles = {"start": start.tensor, "limit": limit.tensor, "delta": delta.tensor}
    count: Dim
    if start.dtype.kind == "f":
        first, last, step = (b.scalar(x, role) for role, x in roles.items())
        if not step or not math.isfinite((last - first) / step):
            raise ModelError(f"there is no range from {first} to {last} in steps of {step}")
        count = max(math.ceil((last - first) / step), 0)
    else:
        count = indexing.range_length(*(b.dim(x, role) for role, x in roles.items()))
    scale, offset = (
        x.reshape(()) if x.tensor.data is None else b.scalar(x.tensor, "a bound")
        for x in (delta, start)
    )
    return start.arange(count, start.dtype).cast_like(start).affine(scale, offset)


@operator("EyeLike")
def eye_like(x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    ones = apply("equal", indexing.diagonals(x), k)
    return ones.cast(x.dtype if dtype is None else tensors.dtype_of(dtype))


@operator("Trilu")
def triangle(x: Value, k: Value | None = None, *, upper: bool = True) -> Value:
    kept = apply("greater_equal" if upper else "less_equal", indexing.diagonals(x), k or 0)
    return where(kept, x, False)


@operator("OneHot")
def one_hot(
    b: OnnxBuilder, indices: Value, depth: Value, values: Value, *, axis: int = -1
) -> Value:
    classes = b.dim(depth.cast(INT64).tensor, "depth")
    off, on = values.take(0, 0), values.take(0, 1)
    return indexing.one_hot(indexing.wrap_negative(indices, classes), classes, axis, on, off)
