"""Writes a recurrent layer as a loop of plain operators, for cells that have no fused one."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ....arithmetic.cell import Product, Row
from ....arithmetic.primitives import Value
from ....graph import Tensor, compose
from ....graph.layers import Dense, Elementwise, Lstm, Recurrent, Reduce
from ....lowering.cells import lower
from .decomposed import integer_step
from .emitter import Emitter
from .layer_lanes import Traced, TracingLanes
from .micro_lstm import micro_step
from .while_loop import write_while


class _TracedRow(Row):
    """The whole batch at one step, as the cell's own equations see it."""

    lanes: TracingLanes

    def __init__(self, w: Emitter, layer: Recurrent, x: Tensor) -> None:
        self.lanes, self.recurrence = TracingLanes(w), lower(layer, x)
        self.values: dict[str, Value] = {}

    def input(self, gate: str) -> Value:
        return self.values[f"{gate}.input"]

    def product(self, target: str) -> Value:
        return self.values[f"{target}.product"]

    def constant(self, name: str) -> Value:
        return np.asarray(self.recurrence.constants[name])

    def get(self, name: str) -> Value:
        return self.values[name]

    def set(self, name: str, value: Value) -> None:
        self.values[name] = value

    def add(self, name: str, value: Value) -> None:
        total = self.lanes.emitter.one(Reduce(function="sum", axes=(1,)), value.tensor)
        self.values[name] = Traced(self.lanes.emitter, total)


def _dense(layer: Recurrent, weights: Tensor, bias: Tensor | None) -> Dense:
    if weights.dtype.itemsize > 1:
        weights = Tensor.of(weights.real()) if weights.quantization else weights
    real = Tensor.of(bias.real()) if bias else None
    return Dense(weights=weights, bias=real, symmetric=layer.symmetric)


def _products(layer: Recurrent) -> dict[str, Dense]:
    """The dense layer for the target of each of the cell's `Product` phases."""
    extra = layer.recurrent_biases
    found = {n: _dense(layer, gate.recurrent, extra.get(n)) for n, gate in layer.gates.items()}
    if isinstance(layer, Lstm) and layer.projection:
        found["projection"] = _dense(layer, layer.projection.weights, layer.projection.bias)
    return found


def _step(
    w: Emitter, layer: Recurrent, x: Tensor, state: Sequence[Tensor], live: Tensor | None
) -> list[Tensor]:
    """The state after one step on x [batch, inputs].

    A row that is not `live` keeps its old state.
    """
    if isinstance(layer, Lstm) and layer.scales and not layer.decomposed:
        ends = micro_step(w, layer, x, state)
    else:
        ends = (integer_step if layer.decomposed else _float_step)(w, layer, x, state)
    if live is None:
        return ends
    test = compose.unsqueeze(w, live, 1)
    return [
        w.one(Elementwise(function="where", output=new.quantization), test, new, old)
        for new, old in zip(ends, state, strict=True)
    ]


def _float_step(w: Emitter, layer: Recurrent, x: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    row, products = _TracedRow(w, layer, x), _products(layer)
    old = {n: Traced(w, s) for n, s in zip(layer.state_names, state, strict=True)}
    row.values |= old
    for name, gate in layer.gates.items():
        sums = w.one(_dense(layer, gate.input, None if gate.norm else gate.bias), x)
        row.set(f"{name}.input", Traced(w, sums))
    for phase in row.recurrence.cell.phases:
        if not isinstance(phase, Product):
            phase.run(row)
            continue
        for target in phase.targets:
            product = w.one(products[target], row.get(phase.source).tensor)
            row.set(f"{target}.product", Traced(w, product))
    return [row.get(name).tensor for name in old]


def emit_unfused(
    w: Emitter,
    layer: Recurrent,
    sequences: Sequence[Tensor],
    starts: Sequence[Tensor],
    stack_outputs: bool,
) -> list[Tensor]:
    """Run forward over x [batch, steps, inputs], which a mask may follow in `sequences`.

    Returns y, which repeats at masked steps, and the final state. Without `stack_outputs`, y is
    only the last step.
    """
    count = len(starts)

    def step(w: Emitter, given: list[Tensor]) -> list[Tensor]:
        x, *mask = given[count:]
        ends = _step(w, layer, x, given[:count], mask[0] if mask else None)
        return [*ends, *ends[:stack_outputs]]

    made = write_while(w, sequences[0].sizes[1], (starts, sequences, ()), step, axis=1)
    return [made[count] if stack_outputs else made[0], *made[:count]]
