"""Runs any recurrent cell step by step, over the whole batch at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ..arithmetic.cell import Product, Row
from ..arithmetic.primitives import Value
from ..errors import InputError
from ..graph import Array, Node
from ..graph.layers import Recurrent
from ..lowering.cells import lower
from ..lowering.recurrence import Recurrence
from .lanes import LANES
from .matrix import product_with


class _Rows(Row):
    """All the rows of the batch at one step."""

    lanes = LANES

    def __init__(self, recurrence: Recurrence, inputs: Array, state: dict[str, Array]) -> None:
        self.recurrence, self.values = recurrence, dict(state)
        self.products: dict[str, Array] = {}
        self.inputs = dict(zip(recurrence.cell.gates, inputs.swapaxes(0, 1), strict=True))

    def input(self, gate: str) -> Value:
        return self.recurrence.cell.input_term(self, gate, self.inputs[gate])

    def product(self, target: str) -> Value:
        return self.products[target]

    def constant(self, name: str) -> Value:
        return self.recurrence.constants[name]

    def get(self, name: str) -> Value:
        return self.values[name]

    def set(self, name: str, value: Value) -> None:
        self.values[name] = value

    def add(self, name: str, value: Value) -> None:
        self.values[name] = value.sum(-1, keepdims=True)

    def observe(self, gate: str, value: Value) -> Value:
        self.values[f"{gate}.gate"] = value
        return value


def by_step(layer: Recurrent, sequence: Array) -> Array:
    """A view of a layer's input or output as [steps, batch, width]."""
    if sequence.ndim == 2:
        return sequence[None]
    return sequence if layer.time_major else sequence.swapaxes(0, 1)


def valid_steps(layer: Recurrent, x: Array, valid: Array | None) -> Array:
    """Which steps of the input count, as [steps, batch], given its mask or lengths."""
    steps, batch, _ = by_step(layer, x).shape
    if valid is None:
        return np.ones((steps, batch), bool)
    if valid.dtype == bool:
        return by_step(layer, valid[..., None])[..., 0]
    return np.arange(steps)[:, None] < valid


def run(
    node: Node,
    arrays: Sequence[Array | None],
    watch: Callable[[dict[str, Array]], None] | None = None,
) -> list[Array]:
    """The layer's output and final states. `watch` gets each step's values, by name."""
    layer, x, source = node.layer, arrays[0], node.operands[0]
    assert isinstance(layer, Recurrent)
    assert x is not None
    recurrence = lower(layer, source.like(x.shape))
    products = {phase: product_with(m) for phase, m in recurrence.products.items()}
    multiply_input = product_with(recurrence.input)

    described, *states = layer.outputs(source.like(x.shape))
    y = np.full(described.sizes, described.zero_point, described.dtype)
    *given, valid = layer.operands(tuple(arrays))
    state = {
        name: np.full(tensor.sizes, tensor.zero_point, tensor.dtype) if start is None else start
        for name, tensor, start in zip(layer.state_names, states, given, strict=True)
    }
    inputs, outputs, live = by_step(layer, x), by_step(layer, y), valid_steps(layer, x, valid)
    if valid is not None and valid.dtype != bool and ((valid < 0) | (valid > len(inputs))).any():
        raise InputError(f"layer {node.name!r}: a length is negative or past the last step")

    for t in range(len(inputs))[:: -1 if layer.reverse else 1]:
        rows = _Rows(recurrence, multiply_input(inputs[t]), state)
        for phase in recurrence.cell.phases:
            if isinstance(phase, Product):
                results = products[phase](rows.get(phase.source)).swapaxes(0, 1)
                rows.products.update(zip(phase.targets, results, strict=True))
            else:
                phase.run(rows)
        keep = live[t][:, None]
        idle = state["h"] if layer.hold_output else outputs[t]
        outputs[t] = np.where(keep, rows.get(recurrence.cell.result), idle)
        state = {name: np.where(keep, rows.get(name), old) for name, old in state.items()}
        if watch:
            watch(rows.values | state)
    return [y, *state.values()]
