"""Writes a recurrent layer as a loop, for the cells that no fused operator computes."""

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
    """By the target of each of the cell's `Product` phases."""
    extra = layer.recurrent_biases
    found = {n: _dense(layer, gate.recurrent, extra.get(n)) for n, gate in layer.gates.items()}
    if isinstance(layer, Lstm) and layer.projection:
        found["projection"] = _dense(layer, layer.projection.weights, layer.projection.bias)
    return found


def _step(
    w: Emitter, layer: Recurrent, x: Tensor, state: Sequence[Tensor], live: Tensor | None
) -> list[Tensor]:
    """The state after x [batch, inputs]. Rows that are not `live` [batch] keep theirs."""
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


def looped(
    w: Emitter,
    layer: Recurrent,
    sequences: Sequence[Tensor],
    starts: Sequence[Tensor],
    gathering: bool,
) -> list[Tensor]:
    """Forward over x [batch, steps, inputs], and a mask if `sequences` has one after it.

    Gives y, which holds at masked steps, and the state. Unless `gathering`, y is the last step.
    """
    count = len(starts)

    def step(w: Emitter, given: list[Tensor]) -> list[Tensor]:
        x, *mask = given[count:]
        ends = _step(w, layer, x, given[:count], mask[0] if mask else None)
        return [*ends, *ends[:gathering]]

    made = write_while(w, sequences[0].sizes[1], (starts, sequences, ()), step, axis=1)
    return [made[count] if gathering else made[0], *made[:count]]
