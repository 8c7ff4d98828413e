"""Matrix products and convolution."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from .. import dims
from ..tensor import FLOAT16, FLOAT32, INT8, INT16, INT32, INT64, UINT8, DType, Quantization, Tensor
from .base import UNBOUNDED, Bounds, Layer, broadcast, expect, expect_broadcast, remembered
from .rules import expect_bounds
from .windows import Windowed


@dataclass(frozen=True, eq=False, kw_only=True)
class Weighted(Layer):
    """Multiplies by constant weights, adds a bias and clamps to the real interval `bounds`.

    The types choose the arithmetic:

    - float input and weights: float32;
    - float input and int8 weights ("dynamic"): each input row is quantized as it comes, around
      zero if `symmetric`;
    - quantized input and weights: integers, rescaled to `output`.
    """

    weights: Tensor  # [outputs, ...], with one scale or one for each output
    bias: Tensor | None = None  # [outputs]; an integer bias has scale input scale * weight scale
    bounds: Bounds = UNBOUNDED
    output: Quantization | None = None
    symmetric: bool = False

    @remembered
    def _type_problems(self, dtype: DType, quantization: Quantization | None) -> list[str]:
        return list(self._check_types(Tensor((), dtype, quantization)))

    def _check_types(self, x: Tensor) -> Iterator[str]:
        yield from expect("the input", x, dtypes=(FLOAT32, INT8, UINT8, INT16), scaled=True)
        yield from expect_bounds(self.bounds)
        real = x.dtype == FLOAT32
        types: tuple[DType, ...]
        types = (FLOAT32, FLOAT16, INT8) if real else (UINT8 if x.dtype == UINT8 else INT8,)
        yield from expect("weights", self.weights, dtypes=types, scaled=True, per_channel=True)
        if self.weights.size == 0:
            yield f"weights have shape {list(self.weights.shape)}, which is empty"
        if self.bias:
            types = (FLOAT32, FLOAT16) if real else (INT32, INT64) if x.dtype == INT16 else (INT32,)
            yield from expect("bias", self.bias, self.weights.shape[:1], types, per_channel=True)
        if real == bool(self.output):
            yield f"the input is {x.dtype}, but the output has {'a' if real else 'no'} scale"


@dataclass(frozen=True, eq=False, kw_only=True)
class Dense(Weighted):
    """[..., inputs] to [..., outputs], with weights [outputs, inputs]."""

    kind = "dense"

    def problems(self, x: Tensor) -> Iterator[str]:
        yield from self._type_problems(x.dtype, x.quantization)
        if self.weights.rank != 2 or dims.shapes_differ(x.shape[-1:], self.weights.shape[1:]):
            yield f"weights {list(self.weights.shape)} do not fit an input of shape {list(x.shape)}"

    def outputs(self, x: Tensor) -> tuple[Tensor]:
        return (Tensor(x.shape[:-1] + self.weights.shape[:1], x.dtype, self.output),)


@dataclass(frozen=True, eq=False, kw_only=True)
class Conv(Weighted, Windowed):
    """Convolves [batch, *space, channels] with weights [outputs, *window, channels / groups]."""

    kind = "conv"
    groups: int = 1

    @property
    def extents(self) -> tuple[int, ...]:
        return self.weights.sizes[1:-1]

    def problems(self, x: Tensor) -> Iterator[str]:
        yield from self._type_problems(x.dtype, x.quantization)
        if wrong := list(self._window_problems(x)):
            yield from wrong
            return
        outputs, *_, depth = self.weights.sizes
        if (
            self.groups < 1
            or outputs % self.groups
            or dims.differ(x.shape[-1], depth * self.groups)
        ):
            yield (
                f"weights {list(self.weights.shape)} in {self.groups} groups "
                f"do not fit {x.shape[-1]} input channels"
            )

    def outputs(self, x: Tensor) -> tuple[Tensor]:
        return (Tensor((*self._positions(x), self.weights.shape[0]), x.dtype, self.output),)


@dataclass(frozen=True, eq=False, kw_only=True)
class MatMul(Layer):
    """[..., rows, depth] times [..., depth, columns]; the leading axes broadcast.

    On int8 or uint8 this is the quantized matrix product: the zero points are taken off, and the
    result is the int32 sums, whose scale is the product of the inputs' scales.
    """

    kind = "matmul"
    arity = (2, 2)

    def problems(self, a: Tensor, b: Tensor) -> Iterator[str]:
        yield from expect("the first input", a, dtypes=(FLOAT32, INT8, UINT8, INT32, INT64))
        yield from expect("the second input", b, dtypes=(INT8, UINT8) if _bytes(a) else (a.dtype,))
        if a.rank < 2 or b.rank < 2 or dims.differ(a.shape[-1], b.shape[-2]):
            yield f"shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied"
        yield from expect_broadcast(a.shape[:-2], b.shape[:-2])

    def outputs(self, a: Tensor, b: Tensor) -> tuple[Tensor]:
        shape = (*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
        scale = Quantization(a.scale * b.scale) if a.quantization and b.quantization else None
        return (Tensor(shape, INT32 if _bytes(a) else a.dtype, scale),)


def _bytes(x: Tensor) -> bool:
    return x.dtype in (INT8, UINT8)
