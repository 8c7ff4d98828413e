"""A builder that turns each layer into .tflite operators as it is added."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from ....errors import UnsupportedError
from ....graph import Dim, DType, Node, Tensor
from ....graph.layers import Layer
from ....ops.builders.shapes import ShapeBuilder
from ..file import schema
from . import operator_support
from .operator_support import Target

LayerWriter: TypeAlias = Callable[["Emitter", Any, Node], Tensor | Sequence[Tensor]]


@dataclass(frozen=True)
class PendingOperator:
    """An operator whose tensors have not been numbered yet."""

    name: str  # a built-in's, or else it is a custom operator
    inputs: Sequence[Tensor | None]
    outputs: Sequence[Tensor]
    options: Mapping[str, Any] = field(default_factory=dict)
    intermediates: Sequence[Tensor] = ()


@dataclass(frozen=True)
class PendingSubgraph:
    """A subgraph that has no index yet. As the value of an option, it stands for that index."""

    emitter: Emitter
    inputs: Sequence[Tensor] = ()
    outputs: Sequence[Tensor] = ()


class Emitter(ShapeBuilder):
    """A layer's writer may add simpler layers, so all of `graph.compose` and `ops` works here.

    A graph whose axes cannot be fixed has no `writers`, so each layer becomes a custom operator.
    """

    def __init__(self, target: Target, writers: Mapping[type[Layer], LayerWriter]) -> None:
        super().__init__()
        self.target, self.runtime = target, operator_support.RUNTIMES[target]
        self.operators: list[PendingOperator] = []
        self.state: set[Tensor] = set()  # the variable tensors of fused operators
        self.handles: set[Tensor] = set()  # of resource variables
        self.channel_axes: dict[Tensor, int] = {}  # where a tensor's scales are not on axis 0
        self.unread: set[Tensor] = set()  # outputs of layers that need not be computed
        self.unavailable: dict[Tensor, str] = {}  # results that no operator gives, and why
        self.writers = writers

    def add(self, layer: Layer, *inputs: Tensor | None, name: str = "") -> tuple[Tensor, ...]:
        outputs = super().add(layer, *inputs, name=name)
        return outputs if outputs[0].data is not None else self.translate(self.nodes[-1])

    def inner(self) -> Emitter:
        """An emitter for a subgraph."""
        return Emitter(self.target, self.writers)

    def translate(self, node: Node) -> tuple[Tensor, ...]:
        """Emit the operators for a node, and return the tensors that hold its outputs."""
        writer = self.writers.get(type(node.layer))
        if writer is None:
            raise self.lacks(f"operator for a {node.kind} layer")
        made = writer(self, node.layer, node)
        return (made,) if isinstance(made, Tensor) else tuple(made)

    def lacks(self, what: str) -> UnsupportedError:
        """The error that says what the target runtime does not have."""
        return UnsupportedError(f"{self.runtime} has no {what}")

    def has(self, name: str, dtype: DType) -> bool:
        """Whether the target runtime has this operator's kernel for a type."""
        return operator_support.has_kernel(self.target, name, dtype)

    def op(
        self, name: str, inputs: Sequence[Tensor | None], y: Tensor, /, **options: Any
    ) -> Tensor:
        """Emit an operator with the one output y, and return y."""
        self.emit(PendingOperator(name, inputs, [y], options))
        return y

    def emit(self, operator: PendingOperator) -> None:
        """Append an operator, if the target has a kernel for its types and ranks."""
        name, operands = operator.name, [x for x in operator.inputs if x is not None]
        x = operands[-1 if name == "SELECT_V2" else 0]
        if not self.has(name, x.dtype):
            raise self.lacks(f"{name} for {x.dtype}")
        broadcasts = name in schema.FUNCTIONS and len({x.shape for x in operands}) > 1
        for tensor in (*operands, *operator.outputs):
            self.check(tensor)
            if name != "RESHAPE" and tensor.rank > operator_support.most_axes(
                self.target, name, broadcasts
            ):
                raise self.lacks(f"{name} for {tensor.rank} axes")
        self.operators.append(operator)

    def check(self, x: Tensor) -> None:
        if x in self.unavailable:
            raise self.lacks(self.unavailable[x])
        if x.size == 0 and x.data is None:
            raise self.lacks(f"dependable kernels for an empty tensor {list(x.shape)}")

    def copy(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        y = y or x.like(x.shape)
        return self.op("RESHAPE", [x, ints(y.shape)], y)


def ints(values: Sequence[Dim] | Sequence[Sequence[Dim]] | int) -> Tensor:
    return Tensor.of(np.array(values, np.int32))


def number(value: float, like: Tensor) -> Tensor:
    """A scalar constant that stores `value`, with the type and the quantization of `like`."""
    return Tensor.of(np.array(value, like.dtype), like.quantization)
