"""A checked view of one operator's operands, options and outputs, for its translation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from .... import limits
from ....errors import ModelError, UnsupportedError
from ....graph import Array, Dim, DType, Quantization, Tensor, compose
from ....graph.layers import Bounds, Convert, Elementwise, Layer
from ....graph.tensor import FLOAT32
from ....ops.complex_numbers import Complex
from ....ops.values import Value, apply
from ..file import schema
from ..file.decoded import dtype_of, entry, quantization_of
from .operands import Operand, tensor
from .scope import Frame

_MOVES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "SLICE", "STRIDED_SLICE")


Translation: TypeAlias = Callable[["OperatorCall"], Operand | Sequence[Operand]]


class OperatorCall:
    """The operator that is being translated. Its operands are addressed by position."""

    def __init__(self, frame: Frame, operator: schema.Operator) -> None:
        self.frame, self.operator = frame, operator
        self.scope, self.builder = frame.scope, frame.scope.builder
        self.file = self.scope.context.file
        self.name, self.options = self.file.name(operator), self.file.options(operator)

    def translate(self, translation: Translation) -> None:
        """Add the layers, and store the results in the frame."""
        made = self._results(translation)
        results = made if isinstance(made, Sequence) else [made]
        if len(results) != len(self.operator.outputs):
            raise ModelError(f"it has {len(self.operator.outputs)} outputs, not {len(results)}")
        for index, value in zip(self.operator.outputs, results, strict=True):
            declared = self.frame.declared(index)
            if isinstance(value, Tensor) and declared.type in schema.TYPES:
                value = self._as_declared(value, declared)
            self.frame.values[index] = value

    def _results(self, translation: Translation) -> Operand | Sequence[Operand]:
        """Run the translation. An operator that only moves a complex tensor runs on each part."""
        values = self.frame.values
        if self.name not in _MOVES or not isinstance(whole := self.value(0), Complex):
            return translation(self)
        parts = []
        for part in (whole.real, whole.imag):
            values[self.index(0)] = part.tensor
            parts.append(Value(self.builder, tensor(translation(self))))
        values[self.index(0)] = whole
        return Complex(*parts)

    def _as_declared(self, y: Tensor, declared: schema.Tensor) -> Tensor:
        """Check the result's type, and requantize it if the file declares another scale."""
        dtype, quantization = dtype_of(declared), quantization_of(declared)
        if y.dtype != dtype:
            raise ModelError(f"output {declared.name!r} is {dtype}, but the result is {y.dtype}")
        if not quantization or y.quantization in (None, quantization):
            return y
        return self.one(Convert(dtype=dtype, output=quantization, implied=True), y)

    def has(self, position: int) -> bool:
        return position < len(self.operator.inputs) and self.operator.inputs[position] != -1

    def index(self, position: int) -> int:
        if not self.has(position):
            raise ModelError(f"operand {position} is missing")
        return self.operator.inputs[position]

    def value(self, position: int) -> Operand:
        return self.frame.value(self.index(position))

    def values(self) -> list[Operand]:
        return [self.value(position) for position in range(len(self.operator.inputs))]

    def tensor(self, position: int = 0) -> Tensor:
        return tensor(self.value(position))

    def lifted(self, position: int = 0) -> Value:
        """The operand as a `Value`, for the operations in `ops`."""
        return Value(self.builder, self.tensor(position))

    def tensors(self) -> list[Tensor]:
        """All the operands, of which there is at least one."""
        return [self.tensor(0), *map(tensor, self.values()[1:])]

    def is_constant(self, position: int) -> bool:
        value = self.value(position)
        return isinstance(value, Tensor) and value.data is not None

    def parameter(self, position: int, channel_axis: int | None = 0) -> Tensor:
        """A constant operand with `channel_axis` moved first. None means the axis of its scales."""
        value = self.value(position)
        if not isinstance(value, Tensor) or value.data is None:
            raise UnsupportedError(f"operand {position} is computed, but needs to be a constant")
        found = self.frame.declared(self.index(position)).quantization
        scaled_axis = found.axis if found and len(found.scale) > 1 and value.rank > 1 else None
        axis = (scaled_axis or 0) if channel_axis is None else channel_axis
        if scaled_axis not in (None, axis):
            raise UnsupportedError(f"tensor {value.name!r} has scales along axis {scaled_axis}")
        if not axis:
            return value
        self.file.reserve(value.data.size)
        moved = np.moveaxis(value.data, compose.axis_of(axis, value.rank), 0)
        return Tensor.of(moved, value.quantization, value.name)

    def real_parameter(self, position: int) -> Tensor:
        """A constant operand, dequantized to float32."""
        stored = self.parameter(position, None)
        if stored.dtype == FLOAT32:
            return stored
        self.file.reserve(stored.array.size)
        if stored.quantization:
            channels = stored.shape[0] if stored.shape else 1
            for problem in stored.quantization.problems(stored.dtype, channels):
                raise ModelError(f"tensor {stored.name!r} {problem}")
        found = self.frame.declared(self.index(position)).quantization
        with np.errstate(all="ignore"):
            real = stored.real()
        if found and len(found.scale) > 1 and stored.rank > 1:
            real = np.moveaxis(real, 0, found.axis)
        return Tensor.of(real, name=stored.name)

    def array(self, position: int) -> Array:
        """An integer operand as an array of dims."""
        x = self.tensor(position)
        small = isinstance(x.size, int) and x.size <= limits.LAYERS
        known = self.builder.shape_values(x) if small else None
        if known is None:
            raise UnsupportedError(f"operand {position} sets a shape, but depends on data")
        return known

    def dims(self, position: int, count: int | None = None) -> list[Dim]:
        values = list(self.array(position).flat)
        if count not in (None, len(values)):
            raise ModelError(f"operand {position} has {len(values)} values, but needs {count}")
        return values

    def ints(self, position: int, count: int | None = None) -> list[int]:
        values = self.dims(position, count)
        numbers = [n for n in values if isinstance(n, int)]
        if len(numbers) != len(values):
            raise UnsupportedError(f"operand {position} needs to be a constant")
        return numbers

    def axis(self, position: int, rank: int) -> int:
        return compose.axis_of(self.ints(position, 1)[0], rank)

    def result(self, position: int = 0) -> schema.Tensor:
        return self.frame.declared(entry(self.operator.outputs, position, "output"))

    @property
    def dtype(self) -> DType:
        """The type of the first output."""
        return dtype_of(self.result())

    @property
    def quantization(self) -> Quantization | None:
        return self.checked_quantization(self.result())

    def checked_quantization(self, declared: schema.Tensor) -> Quantization | None:
        found = quantization_of(declared)
        for problem in found.problems(dtype_of(declared)) if found else ():
            raise ModelError(f"tensor {declared.name!r} {problem}")
        return found

    @property
    def bounds(self) -> Bounds:
        """The interval of the fused activation."""
        code = self.options.get("activation", 0)
        if code not in schema.BOUNDS:
            raise UnsupportedError(f"fused activation {code} is not supported")
        return schema.BOUNDS[code]

    def one(self, layer: Layer, *inputs: Tensor | None) -> Tensor:
        return self.builder.one(layer, *inputs)

    def stored(self, x: Tensor) -> Tensor:
        """The integers that a quantized tensor stores, as floats.

        Any other tensor is returned as it is.
        """
        if x.quantization is None:
            return x
        steps = Value(self.builder, self.builder.convert(x, FLOAT32)) / x.scale
        return (apply("round", steps) + x.zero_point).tensor

    def from_stored(self, numbers: Tensor) -> Tensor:
        """The inverse of `stored`: the output that stores these numbers, at its own scale."""
        stored = self.builder.convert(numbers, self.dtype)
        if self.quantization is None:
            return stored
        steps = Value(self.builder, stored).cast(FLOAT32) - self.quantization.zero_point
        return self.builder.convert(
            (steps * self.quantization.step).tensor, self.dtype, self.quantization
        )

    def activated(self, y: Tensor) -> Tensor:
        """Apply the fused activation, for a layer that cannot fuse it."""
        if not self.options.get("activation"):
            return y
        clamp = Elementwise(function="identity", bounds=self.bounds, output=y.quantization)
        return self.one(clamp, y)
