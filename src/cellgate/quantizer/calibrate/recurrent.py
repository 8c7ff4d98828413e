"""Collects statistics of the values inside a float recurrent layer.

A kernel does not show the state between steps, so the layer is run again, one step at a time.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from ...graph import Array, GraphBuilder, Node, compose
from ...reference.recurrent import by_step, valid_steps
from ...session.runner import Runner
from ..cells import Recipe
from ..statistics import CellStatistics, SpreadCollector, moment_collector
from .observer import Block, Values, stacks

_BATCH_ROWS = 2048  # steps times sequences that are gathered, to be run as one batch
_SAMPLED_ROWS = 2048


class RecurrentCollector:
    """`moments` are those of x and the h before it, side by side."""

    def __init__(self, node: Node, recipe: Recipe, backend: str) -> None:
        self.node, self._layer = node, (layer := recipe.layer)
        self._step = _one_step(recipe, backend)
        depth = layer.input_size + layer.output_size
        self.moments, self._rows = moment_collector(1, depth), SpreadCollector(depth, _SAMPLED_ROWS)
        self._hidden = SpreadCollector(layer.cells)
        projected = recipe.before_projection() is not None
        self._hidden_moments = moment_collector(1, layer.cells) if projected else None
        self._cell_peak, self._start, self._resting = 0.0, (0.0, 0.0), True
        # Sequences of one length. Each has x, which steps are valid, and the initial states.
        self._waiting: list[Sequence[Array]] = []
        self._waiting_rows = 0

    def add(self, block: Block) -> None:
        node, layer = self.node, self._layer
        inputs = zip(("x", *layer.state_names, "valid"), node.inputs, strict=False)
        given: dict[str, Values] = {
            name: block.values[x] if x.data is None else [x.data] * len(block.samples)
            for name, x in inputs
            if x is not None
        }
        # Along a stream, each chunk starts from the state that the one before it has left.
        for name, end in zip(layer.state_names, node.outputs[1:], strict=True):
            if (carried := block.state.get(f"{node.name}.{name}")) is not None:
                given[name] = [carried, *block.values[end][:-1]]
        for arrays in stacks(*given.values()):
            self._queue(dict(zip(given, arrays, strict=True)))

    def result(self) -> CellStatistics | None:
        """None if no valid step has reached the layer. This also completes `moments`."""
        self._flush()
        if not self._hidden:
            return None
        moments = self._hidden_moments.result() if self._hidden_moments else None
        rows, hidden = self._rows.result().reservoir, self._hidden.result()
        return CellStatistics(self._cell_peak, self._start, rows, hidden, moments, self._resting)

    def _queue(self, inputs: Mapping[str, Array]) -> None:
        """Each of the layer's inputs has a first axis of samples, which joins its batch axis."""
        layer = self._layer

        def batch_axis(stack: Array) -> int:
            has_steps = stack.ndim == (3 if stack.dtype == bool else 4)
            return int(layer.time_major and has_steps)

        joined = {name: np.concatenate(list(x), batch_axis(x)) for name, x in inputs.items()}
        x, live = by_step(layer, joined["x"]), valid_steps(layer, joined["x"], joined.get("valid"))
        steps, batch = live.shape
        states = [
            joined.get(name, np.zeros((batch, width), np.float32))
            for name, width in zip(
                layer.state_names, (layer.output_size, layer.cells), strict=False
            )
        ]
        if self._waiting and self._waiting[0][0].shape[1] != steps:
            self._flush()
        self._waiting.append((x.swapaxes(0, 1), live.T, *states))
        self._waiting_rows += live.size
        if self._waiting_rows >= _BATCH_ROWS:
            self._flush()

    def _flush(self) -> None:
        """Run the waiting sequences as one batch, and collect their valid steps."""
        if not self._waiting:
            return
        layer = self._layer
        x, live, *states = map(np.concatenate, zip(*self._waiting, strict=True))
        self._waiting, self._waiting_rows = [], 0
        low, high = self._start
        self._start = float(states[0].min(initial=low)), float(states[0].max(initial=high))
        peak = np.abs(states[-1]).max(initial=self._cell_peak)

        before = np.empty((*live.shape, layer.output_size), np.float32)
        hidden, cells = np.empty((2, *live.shape, layer.cells), np.float32)
        for t in range(live.shape[1])[:: -1 if layer.reverse else 1]:
            before[:, t] = states[0]
            step = map(np.ascontiguousarray, (x[:, t], live[:, t]))
            hidden[:, t], *states = self._step.run((*step, *states))
            cells[:, t] = states[-1]

        self._cell_peak = float(np.abs(cells).max(initial=peak))
        self._resting = self._resting and not before[live].any()
        rows = np.concatenate([x[live], before[live]], 1)
        for collector, values in (
            (self._rows, rows),
            (self.moments, rows),
            (self._hidden, hidden[live]),
            (self._hidden_moments, hidden[live]),
        ):
            if collector is not None:
                collector.add(values)


def _one_step(recipe: Recipe, backend: str) -> Runner:
    """Takes x, which rows are valid, and the states. Gives h before any projection, and those."""
    layer, net = recipe.layer, GraphBuilder()
    x, valid = net.input("x", ("batch", layer.input_size)), net.input("valid", ("batch",), "bool")
    described = zip(layer.state_names, layer.states(x), strict=True)
    states = [net.input(name, like.shape) for name, like in described]
    hidden, *ends = net.add(layer.replace(reverse=False), x, *states, valid)
    if inner := recipe.before_projection():
        both = compose.concat(net, [x, states[0]], 1)
        hidden = net.one(inner.replace(reverse=False), both, None, *states[1:])
    graph = net.graph([hidden, *ends], ["hidden", *layer.state_names])
    return Runner(graph, backend=backend, threads=1)
