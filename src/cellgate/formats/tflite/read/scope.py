"""Walks the operators of a subgraph, and tracks the values of its tensors and variables."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from .... import limits
from ....errors import FileError, InputError, ModelError, UnsupportedError
from ....graph import Tensor, Variable
from ....ops.builders.shapes import ShapeBuilder
from ..file import schema
from ..file.decoded import File, dtype_of, entry, quantization_of
from .operands import Handle, Operand, tensor

_FUSED = ("LSTM", "RNN")  # how the names of operators that write to a variable tensor end


class TooDeepError(Exception):
    """Subgraphs nest too deep.

    It is not a `cellgate.Error`, so that each enclosing loop does not catch it and try its
    fallback.
    """


@dataclass
class FileContext:
    """What all the subgraphs of a file share."""

    file: File
    translate: Callable[[Frame, schema.Operator], None]  # adds one operator's layers
    initial: dict[Handle, Tensor] = field(default_factory=dict)  # of each resource variable
    reads: dict[Handle, Tensor] = field(default_factory=dict)  # what stands for it in the graph
    translated: int = 0  # operators, counting each trip of an unrolled loop


@dataclass
class SubgraphScope:
    """The builder for a subgraph, and the current values of the resource variables."""

    context: FileContext
    builder: ShapeBuilder
    state: dict[Handle, Tensor] = field(default_factory=dict)
    depth: int = 0

    def inner(self, builder: ShapeBuilder | None = None) -> SubgraphScope:
        """A scope for a branch or a loop's body, with its own copy of the variables."""
        if self.depth >= limits.NESTING:
            raise TooDeepError
        return SubgraphScope(
            self.context, builder or self.builder, dict(self.state), self.depth + 1
        )

    def run(self, subgraph: schema.Subgraph, inputs: Sequence[Operand]) -> list[Operand]:
        if len(inputs) != len(subgraph.inputs):
            raise ModelError(f"a subgraph of {len(subgraph.inputs)} inputs is given {len(inputs)}")
        frame = Frame(self, subgraph, dict(zip(subgraph.inputs, inputs, strict=True)))
        for position, operator in enumerate(subgraph.operators):
            self.context.translated += 1
            if self.context.translated > 2 * limits.LAYERS:
                raise FileError(f"the model has more than {limits.LAYERS:,} layers, the limit")
            try:
                self.context.translate(frame, operator)
            except (InputError, ModelError, UnsupportedError) as error:
                kind = UnsupportedError if isinstance(error, UnsupportedError) else ModelError
                name = self.context.file.name(operator)
                raise kind(f"operator {position} ({name}): {error}") from None
        outputs = [frame.value(index) for index in subgraph.outputs]
        frame.close()
        return outputs


class Frame:
    """The current value of each tensor of a subgraph.

    An operator may overwrite a variable tensor.
    """

    def __init__(
        self, scope: SubgraphScope, subgraph: schema.Subgraph, values: dict[int, Operand]
    ) -> None:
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
        """Whether this is a variable tensor that only one fused operator writes."""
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
        """Add a graph variable for each variable tensor that was read before it was set."""
        for index, variable in self._variables.items():
            written = tensor(self.values[index])
            self.scope.builder.variables.append(dataclasses.replace(variable, written=written))
