"""Walks one subgraph, and gives each operator's translation a checked view of its operands."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from .... import limits
from ....errors import FileError, InputError, ModelError, UnsupportedError
from ....graph import Array, Dim, DType, Quantization, Tensor, Variable, compose
from ....graph.layers import Bounds, Convert, Elementwise, Layer
from ....graph.tensor import FLOAT32
from ....ops.builders.shapes import ShapeBuilder
from ....ops.complex_numbers import Complex
from ....ops.values import Value, apply
from ..file import schema
from ..file.decoded import File, dtype_of, entry, quantization_of

_MOVES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "SLICE", "STRIDED_SLICE")
_FUSED = ("LSTM", "RNN")  # how the names of operators that write to a variable tensor end


class TooDeepError(Exception):
    """It is no `cellgate.Error`, so that the fallbacks of the enclosing loops do not try again."""


@dataclass(frozen=True)
class Handle:
    """Names a resource variable."""

    name: str


@dataclass(frozen=True)
class EmptyList:
    """A tensor list before its first element shows their shape. From then on it is a tensor."""

    length: Dim


Operand: TypeAlias = Tensor | Handle | EmptyList | Complex
Translation: TypeAlias = Callable[["OperatorCall"], Operand | Sequence[Operand]]


@dataclass
class FileContext:
    """What all the subgraphs of a file share."""

    file: File
    operators: Mapping[str, Translation]
    initial: dict[Handle, Tensor] = field(default_factory=dict)  # of each resource variable
    reads: dict[Handle, Tensor] = field(default_factory=dict)  # what stands for it in the graph
    translated: int = 0  # operators, counting each trip of an unrolled loop


@dataclass
class Scope:
    """Where operators are being added, and the resource variables' values there."""

    context: FileContext
    builder: ShapeBuilder
    state: dict[Handle, Tensor] = field(default_factory=dict)
    depth: int = 0

    def inner(self, builder: ShapeBuilder | None = None) -> Scope:
        """A scope for a branch or a loop's body, with its own copy of the variables."""
        if self.depth >= limits.NESTING:
            raise TooDeepError
        return Scope(self.context, builder or self.builder, dict(self.state), self.depth + 1)

    def run(self, subgraph: schema.Subgraph, inputs: Sequence[Operand]) -> list[Operand]:
        if len(inputs) != len(subgraph.inputs):
            raise ModelError(f"a subgraph of {len(subgraph.inputs)} inputs is given {len(inputs)}")
        frame = Frame(self, subgraph, dict(zip(subgraph.inputs, inputs, strict=True)))
        for position, operator in enumerate(subgraph.operators):
            self.context.translated += 1
            if self.context.translated > 2 * limits.LAYERS:
                raise FileError(f"the model has more than {limits.LAYERS:,} layers, the limit")
            call = OperatorCall(frame, operator)
            with _blaming(f"operator {position} ({call.name})"):
                call.translate()
        outputs = [frame.value(index) for index in subgraph.outputs]
        frame.close()
        return outputs


@contextlib.contextmanager
def _blaming(label: str) -> Iterator[None]:
    try:
        yield
    except (ModelError, UnsupportedError) as error:
        raise type(error)(f"{label}: {error}") from None
    except InputError as error:
        raise ModelError(f"{label}: {error}") from None


class Frame:
    """The value of each tensor of a subgraph so far. Variable tensors are overwritten."""

    def __init__(self, scope: Scope, subgraph: schema.Subgraph, values: dict[int, Operand]) -> None:
        self.scope, self.subgraph, self.values = scope, subgraph, values
        self._variables: dict[int, Variable] = {}
        self._uses = Counter(i for o in subgraph.operators for i in (*o.inputs, *o.outputs))

    def declared(self, index: int) -> schema.Tensor:
        return entry(self.subgraph.tensors, index, "tensor")

    def value(self, index: int) -> Operand:
        if index not in self.values:
            declared = self.declared(index)
            if declared.is_variable:
                self.values[index] = self._variable(index, declared)
            elif constant := self.scope.context.file.constant(declared):
                self.values[index] = constant
            else:
                raise FileError(f"the file is damaged: nothing computes tensor {declared.name!r}")
        return self.values[index]

    def is_private_state(self, index: int) -> bool:
        """Whether a fused operator starts from a tensor that nothing else sets."""
        if index in self.values or not self.declared(index).is_variable:
            return False
        file, operators = self.scope.context.file, self.subgraph.operators
        return self._uses[index] == 1 or not (
            any(index in operator.outputs for operator in operators)
            or sum(o.inputs.count(index) for o in operators if file.name(o).endswith(_FUSED)) > 1
        )

    def _variable(self, index: int, declared: schema.Tensor) -> Tensor:
        """A variable tensor that is read before it is set keeps its value between calls."""
        read = Tensor(tuple(declared.shape), dtype_of(declared), quantization_of(declared))
        if problems := list(read.problems()):
            raise ModelError(f"variable {declared.name!r} {problems[0]}")
        if self.scope.depth:
            raise UnsupportedError(f"variable {declared.name!r} lies inside a loop or a branch")
        initial = np.broadcast_to(np.array(read.zero_point, read.dtype), read.sizes)
        self._variables[index] = Variable(f"{declared.name}:{index}", read, read, initial)
        return read

    def close(self) -> None:
        for index, variable in self._variables.items():
            written = tensor(self.values[index])
            self.scope.builder.variables.append(dataclasses.replace(variable, written=written))


def tensor(value: Operand | Sequence[Operand]) -> Tensor:
    if not isinstance(value, Tensor):
        raise ModelError(
            "a resource, an empty list or a spectrum stands where a real tensor is needed"
        )
    if value.quantization and isinstance(value.quantization.scale, tuple):
        raise UnsupportedError(f"tensor {value.name!r} has several scales, but is no weight matrix")
    return value


class OperatorCall:
    """One operator that is being translated. Operands go by position."""

    def __init__(self, frame: Frame, operator: schema.Operator) -> None:
        self.frame, self.operator = frame, operator
        self.scope, self.builder = frame.scope, frame.scope.builder
        self.file = self.scope.context.file
        self.name, self.options = self.file.name(operator), self.file.options(operator)

    def translate(self) -> None:
        made = self._made()
        results = made if isinstance(made, Sequence) else [made]
        if len(results) != len(self.operator.outputs):
            raise ModelError(f"it has {len(self.operator.outputs)} outputs, not {len(results)}")
        for index, value in zip(self.operator.outputs, results, strict=True):
            declared = self.frame.declared(index)
            if isinstance(value, Tensor) and declared.type in schema.TYPES:
                value = self._as_declared(value, declared)
            self.frame.values[index] = value

    def _made(self) -> Operand | Sequence[Operand]:
        """An operator that only moves complex elements moves each part."""
        translation, values = self.scope.context.operators[self.name], self.frame.values
        if self.name not in _MOVES or not isinstance(whole := self.value(0), Complex):
            return translation(self)
        parts = []
        for part in (whole.real, whole.imag):
            values[self.index(0)] = part.tensor
            parts.append(Value(self.builder, tensor(translation(self))))
        values[self.index(0)] = whole
        return Complex(*parts)

    def _as_declared(self, y: Tensor, declared: schema.Tensor) -> Tensor:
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
        """A constant with `channel_axis` moved first. None is the axis that its scales are on."""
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
        self.file.make_room(value.data.size)
        moved = np.moveaxis(value.data, compose.axis_of(axis, value.rank), 0)
        return Tensor.of(moved, value.quantization, value.name)

    def real_parameter(self, position: int) -> Tensor:
        """A constant as the float numbers that it means."""
        stored = self.parameter(position, None)
        if stored.dtype == FLOAT32:
            return stored
        self.file.make_room(stored.array.size)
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

    def convert(self, x: Tensor, dtype: DType, quantization: Quantization | None = None) -> Tensor:
        if (x.dtype, x.quantization) == (dtype, quantization):
            return x
        return self.one(Convert(dtype=dtype, output=quantization), x)

    def stored(self, x: Tensor) -> Tensor:
        """The numbers that a tensor stores, without its scale. They may come as floats."""
        if x.quantization is None:
            return x
        steps = Value(self.builder, self.convert(x, FLOAT32)) / x.scale
        return (apply("round", steps) + x.zero_point).tensor

    def from_stored(self, numbers: Tensor) -> Tensor:
        """The output that stores these numbers, whatever its scale is."""
        stored = self.convert(numbers, self.dtype)
        if self.quantization is None:
            return stored
        steps = Value(self.builder, stored).cast(FLOAT32) - self.quantization.zero_point
        return self.convert((steps * self.quantization.step).tensor, self.dtype, self.quantization)

    def rescaled(self, x: Tensor, quantization: Quantization | None) -> Tensor:
        return self.convert(x, x.dtype, quantization)

    def activated(self, y: Tensor) -> Tensor:
        """Applies the fused activation, for layers that have none of their own."""
        if not self.options.get("activation"):
            return y
        clamp = Elementwise(function="identity", bounds=self.bounds, output=y.quantization)
        return self.one(clamp, y)
