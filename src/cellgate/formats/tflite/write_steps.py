"""Writes a float recurrent layer step by step, for the cells that no fused operator computes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...arithmetic.cell import Product, Row
from ...arithmetic.lanes import Value
from ...graph import Tensor, compose
from ...graph.layers import Dense, Gru, Lstm, Recurrent, Reduce
from ...lowering.lstm import lower
from .emitter import Emitter
from .tracing import Traced, TracingLanes

MOST_STEPS = 1024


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
        self.values[name] = Traced(self.lanes, total)


def _dense(layer: Recurrent, weights: Tensor, bias: Tensor | None) -> Dense:
    if weights.dtype.itemsize > 1:
        weights = Tensor.of(weights.real()) if weights.quantization else weights
    real = Tensor.of(bias.real()) if bias else None
    return Dense(weights=weights, bias=real, symmetric=layer.symmetric)


def _products(layer: Recurrent) -> dict[str, Dense]:
    """By the target of each of the cell's `Product` phases."""
    extra = {"candidate": layer.candidate_bias} if isinstance(layer, Gru) else {}
    found = {n: _dense(layer, gate.recurrent, extra.get(n)) for n, gate in layer.gates.items()}
    if isinstance(layer, Lstm) and layer.projection:
        found["projection"] = _dense(layer, layer.projection.weights, layer.projection.bias)
    return found


def unrolled(
    w: Emitter, layer: Recurrent, x: Tensor, starts: Sequence[Tensor], mask: Tensor | None
) -> list[Tensor]:
    """Forward over [batch, steps, inputs]. Gives y, which holds at masked steps, and the state."""
    if x.sizes[1] > MOST_STEPS:
        raise w.lacks(
            f"fused operator for this cell, and {x.sizes[1]} steps are too many to unroll"
        )
    row, products = _TracedRow(w, layer, x), _products(layer)
    inputs = {
        name: w.one(_dense(layer, gate.input, None if gate.norm else gate.bias), x)
        for name, gate in layer.gates.items()
    }
    state = {n: Traced(row.lanes, s) for n, s in zip(layer.state_names, starts, strict=True)}
    ys = []
    for step in range(x.sizes[1]):
        row.values = dict(state)
        for name, sums in inputs.items():
            row.set(f"{name}.input", Traced(row.lanes, compose.take(w, sums, 1, step)))
        for phase in row.recurrence.cell.phases:
            if not isinstance(phase, Product):
                phase.run(row)
                continue
            for target in phase.targets:
                product = w.one(products[target], row.get(phase.source).tensor)
                row.set(f"{target}.product", Traced(row.lanes, product))
        live = mask and Traced(row.lanes, compose.take_run(w, mask, 1, step, 1))
        state = {
            name: row.get(name) if live is None else row.lanes.where(live, row.get(name), old)
            for name, old in state.items()
        }
        ys.append(state["h"].tensor)
    return [compose.stack(w, ys, 1), *(value.tensor for value in state.values())]
