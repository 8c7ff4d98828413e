"""Tensors: a graph's edges, its constants and its layers' parameters."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from .. import limits
from ..errors import ModelError
from .dims import Dim, Shape, free, product

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

FLOAT32, FLOAT16, BOOL = np.dtype("float32"), np.dtype("float16"), np.dtype("bool")
FLOAT64 = np.dtype("float64")
INT8, UINT8, INT16 = np.dtype("int8"), np.dtype("uint8"), np.dtype("int16")
INT32, INT64 = np.dtype("int32"), np.dtype("int64")
WIDE_INTEGERS = tuple(map(np.dtype, ("int32", "int64", "uint32", "uint64")))  # beyond float32


@dataclass(frozen=True)
class Quantization:
    """A stored integer q means `scale * (q - zero_point)`. Scales are rounded to float32.

    A weight matrix may have a tuple of scales, one for each index of its first axis.
    """

    scale: float | tuple[float, ...]
    zero_point: int = 0

    def __post_init__(self) -> None:
        with np.errstate(over="ignore"):
            scales = np.asarray(self.scale, np.float32).ravel().tolist()
        object.__setattr__(self, "scale", scales[0] if len(scales) == 1 else tuple(scales))
        object.__setattr__(self, "zero_point", int(self.zero_point))

    @property
    def step(self) -> float:
        """The one scale of a tensor that has only one."""
        return cast(float, self.scale)

    @property
    def scales(self) -> NDArray[np.float32]:
        return np.atleast_1d(np.asarray(self.scale, np.float32))

    def problems(self, dtype: DType, channels: Dim = 1) -> Iterator[str]:
        """What is wrong with this for a tensor of that type, with up to `channels` scales."""
        scales = self.scale if isinstance(self.scale, tuple) else (self.scale,)
        if len(scales) not in (1, channels):
            yield f"has {len(scales)} scales, but needs 1" + f" or {channels}" * (channels != 1)
        if not all(0 < scale < math.inf for scale in scales):
            yield "has a scale that is not a positive number"
        if dtype.kind not in "iu":
            yield f"is {dtype}, which cannot have a scale"
        elif not np.iinfo(dtype).min <= self.zero_point <= np.iinfo(dtype).max:
            yield f"has zero point {self.zero_point}, which is outside {dtype}"


@dataclass(frozen=True, eq=False, init=False)
class Tensor:
    """A shape, a type and perhaps data. Two tensors are the same edge only if they are identical.

    Without data, a parameter is a description: enough for support queries, but not to run.
    """

    shape: Shape
    dtype: DType
    quantization: Quantization | None
    data: Array | None = field(repr=False)
    name: str
    # Whether it is an input whose float64 values in the source are rounded to float32 here.
    # So are those of an integer input that the source casts to float64.
    rounded: bool = field(repr=False)

    def __init__(
        self,
        shape: Shape,
        dtype: DTypeLike,
        quantization: Quantization | None = None,
        data: Array | None = None,
        name: str = "",
        rounded: bool = False,
    ) -> None:
        self.__dict__.update(
            shape=tuple(shape),
            dtype=np.dtype(dtype),
            quantization=quantization,
            data=data,
            name=name,
            rounded=rounded,
        )

    @staticmethod
    def of(values: ArrayLike, quantization: Quantization | None = None, name: str = "") -> Tensor:
        """A constant. It keeps a copy unless the array is read-only; float64 becomes float32."""
        data = np.asarray(values)
        dtype = FLOAT32 if data.dtype.char == "d" else data.dtype.newbyteorder("=")
        if data.flags.writeable or data.dtype != dtype or not _plain(data):
            data = np.array(data, dtype, order="C")
            data.flags.writeable = False
        return Tensor(data.shape, dtype, quantization, data, name)

    @staticmethod
    def exactly(
        values: ArrayLike, quantization: Quantization | None = None, name: str = ""
    ) -> Tensor:
        """As `of`, except that float64 stays float64."""
        if np.asarray(values).dtype != FLOAT64:
            return Tensor.of(values, quantization, name)
        data = np.array(values, FLOAT64, order="C")
        data.flags.writeable = False
        return Tensor(data.shape, FLOAT64, None, data, name)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape of a tensor that has no free axis."""
        return self.shape  # type: ignore[return-value]

    @property
    def array(self) -> Array:
        """The data as stored."""
        if self.data is None:
            raise ModelError(f"tensor {self.name or self.shape} is a description, without data")
        return self.data

    @property
    def scale(self) -> float:
        """The one scale; 1 if not quantized."""
        return self.quantization.step if self.quantization else 1.0

    @property
    def zero_point(self) -> int:
        return self.quantization.zero_point if self.quantization else 0

    def real(self) -> NDArray[np.float32]:
        """The numbers that the data means."""
        if self.quantization is None:
            return self.array.astype(np.float32, copy=False)
        scales = self.quantization.scales.reshape(-1, *[1] * (self.rank - 1))
        centred = (self.array.astype(np.int64) - self.zero_point).astype(np.float32)
        return (centred * scales).reshape(self.sizes)

    def like(self, shape: Shape) -> Tensor:
        """A new edge of this type."""
        return Tensor(shape, self.dtype, self.quantization)

    def as_input(self, name: str) -> Tensor:
        """A graph input like this tensor, with a free axis of its own for each computed length."""
        axes = enumerate(self.shape)
        shape = tuple(n if isinstance(n, int) else free(f"{name}[{i}]") for i, n in axes)
        return Tensor(shape, self.dtype, self.quantization, name=name)

    def problems(self) -> Iterator[str]:
        """What is wrong with this as an edge of a graph."""
        if self.rank > limits.RANK:
            yield f"has {self.rank} axes; the limit is {limits.RANK}"
        known = [dim for dim in self.shape if isinstance(dim, int)]
        if any(n < 0 for n in known):
            yield f"would have shape {list(self.shape)}"
        elif math.prod(filter(None, known)) > limits.ELEMENTS:
            yield f"has shape {list(self.shape)}; the limit is {limits.ELEMENTS:,} elements"
        if self.dtype.kind not in "iub" and self.dtype not in (FLOAT32, FLOAT16, FLOAT64):
            yield f"is {self.dtype}, which is not supported"
        if self.quantization:
            yield from self.quantization.problems(self.dtype)


def _plain(data: Array) -> bool:
    return data.flags.c_contiguous and data.flags.aligned
