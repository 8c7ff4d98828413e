"""Writes one step of an integer cell that has no fused operator, by running its equations."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from functools import partial

from ....arithmetic.cell import Row, Stage
from ....arithmetic.decomposed import CLAMPING, DecomposedCell, Operators
from ....arithmetic.primitives import Value
from ....graph import Quantization, Tensor
from ....graph.layers import RELU, UNBOUNDED, Bounds, Elementwise, Recurrent
from ....graph.tensor import INT16
from ....lowering.decomposed import Q15, Decomposition, decompose, hard_sigmoid_levels
from .emitter import Emitter, number
from .layer_lanes import TracingLanes


class _StepTensors(Row):
    """The tensors of one step. `_EmittingOperators` computes a product when it is read."""

    def __init__(self, w: Emitter, values: dict[str, Tensor]) -> None:
        self.lanes, self.values = TracingLanes(w), values

    def get(self, name: str) -> Value:
        return self.values[name]

    def set(self, name: str, value: Value) -> None:
        self.values[name] = value

    def _unused(self, *_: object, **__: object) -> Value:
        raise NotImplementedError

    input = product = constant = add = _unused


class _EmittingOperators(Operators):
    """The cell's operators as layers. Each value is a tensor, which carries its own scale."""

    def __init__(self, w: Emitter, steps: Decomposition, row: Row, cell: DecomposedCell) -> None:
        super().__init__(row, cell)
        self._w, self._steps = w, steps

    def get(self, name: str) -> Value:
        return self.row.get(name)

    def set(self, name: str, value: Value) -> None:
        self.row.set(name, value)
        if name == "reset h":
            self.row.set("candidate source", _widened(self._w, value))

    def input_product(self, gate: str) -> Value:
        return self._w.one(self._steps.products[f"{gate}.input"], self.row.get("x"))

    def recurrent_product(self, gate: str) -> Value:
        return self._w.one(self._steps.products[f"{gate}.recurrent"], self.get(f"{gate} source"))

    def add(self, a: Value, b: Value) -> Value:
        return self._apply("add", a, a, b)

    def multiply(self, gate: Value, x: Value) -> Value:
        return self._apply("multiply", x, gate, x)

    def multiply_complement(self, gate: Value, x: Value) -> Value:
        return self._apply("subtract", x, x, self.multiply(gate, x))

    def clamp(self, name: str, x: Value) -> Value:
        return self._apply("identity", x, x, bounds=self._steps.clamps[name][0])

    def activate(self, name: str, function: str, x: Value) -> Value:
        if function in CLAMPING:
            return self.clamp(name, x)
        if function != "hard_sigmoid":
            return self._apply(function, Q15, x)
        slope, offset = hard_sigmoid_levels(self._steps.activations[name][0])
        sloped = self._apply("multiply", Q15, x, number(slope, Q15))
        return self._apply("add", Q15, sloped, number(offset, Q15), bounds=RELU)

    def requantize(self, name: str, x: Value) -> Value:
        _, target = self._steps.conversions.get(name, (x, x))
        return self._w.convert(x, target.dtype, target.quantization)

    def _apply(
        self, function: str, like: Tensor, *operands: Tensor, bounds: Bounds = UNBOUNDED
    ) -> Tensor:
        layer = Elementwise(function=function, output=like.quantization, bounds=bounds)
        return self._w.one(layer, *operands)


def _widened(w: Emitter, x: Tensor) -> Tensor:
    """x as int16 at the same scale, since only a product of int16 values can give int16."""
    return w.convert(x, INT16, Quantization(x.scale))


def integer_step(w: Emitter, layer: Recurrent, x: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    """The state after one step on x [batch, inputs]."""
    steps, values = decompose(layer, x), dict(zip(layer.state_names, state, strict=True))
    values |= dict.fromkeys((f"{gate} source" for gate in layer.gates), _widened(w, state[0]))
    row = _StepTensors(w, values | {"x": _widened(w, x)})
    for phase in dataclasses.replace(
        steps.cell, operators=partial(_EmittingOperators, w, steps)
    ).phases:
        if isinstance(phase, Stage):
            phase.run(row)
    return [row.get(name) for name in layer.state_names]
