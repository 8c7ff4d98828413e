"""The values inside a float recurrent layer, found by running it one step at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ...graph import Array, GraphBuilder, compose
from ...session.runner import Runner
from ..cells import Recipe

_ROWS = 2048  # steps times sequences


@dataclass(frozen=True)
class CellValues:
    """A layer's inner values, with one row for each valid step of each sequence."""

    inputs: Array  # [rows, inputs + outputs]: x and the h that came before it
    hidden: Array  # [rows, cells]: h before any projection
    start: Array  # [sequences, outputs]: the first h
    cell_peak: float  # the largest magnitude of the last state


class CellObserver:
    """Passes a layer's inner values to `take`. It runs sequences of one length as a batch."""

    def __init__(self, recipe: Recipe, backend: str, take: Callable[[CellValues], None]) -> None:
        self._layer = layer = recipe.layer
        self._take, self._rows = take, 0
        self._waiting: list[tuple[Array, ...]] = []
        net = GraphBuilder()
        x = net.input("x", ("batch", layer.input_size))
        likes = zip(layer.state_names, layer.states(x), strict=True)
        states = [net.input(name, like.shape) for name, like in likes]
        self._widths = [state.sizes[1] for state in states]
        valid = net.input("valid", ("batch",), "bool")
        _, *results = net.add(layer.replace(reverse=False), x, *states, valid)
        if inner := recipe.before_projection():
            both = compose.concat(net, [x, states[0]], 1)
            results.append(net.one(inner.replace(reverse=False), both, None, *states[1:]))
        names = [*layer.state_names, "hidden"][: len(results)]
        self._runner = Runner(net.graph(results, names), backend=backend, threads=1)

    def add(self, operands: Sequence[Array | None]) -> None:
        """Queue one call, given the layer's inputs: x, each state, and the mask or lengths."""
        layer, (whole, *given, valid) = self._layer, operands
        assert whole is not None

        def by_step(array: Array) -> Array:
            if whole.ndim == 2:
                return array[None]
            return np.ascontiguousarray(array if layer.time_major else array.swapaxes(0, 1))

        x = by_step(whole)
        steps, batch = x.shape[:2]
        if valid is None:
            live = np.ones((steps, batch), bool)
        else:
            live = by_step(valid) if valid.dtype == bool else np.arange(steps)[:, None] < valid
        states = [
            np.zeros((batch, width), np.float32) if state is None else state
            for state, width in zip(given, self._widths, strict=True)
        ]
        if self._waiting and len(self._waiting[0][0]) != steps:
            self.flush()
        self._waiting.append((x, live, *states))
        self._rows += steps * batch
        if self._rows >= _ROWS:
            self.flush()

    def flush(self) -> None:
        if not self._waiting:
            return
        layer, parts = self._layer, zip(*self._waiting, strict=True)
        x, live, *states = map(np.concatenate, parts, (1, 1, *[0] * len(self._widths)))
        self._waiting, self._rows, (steps, batch) = [], 0, live.shape
        before = np.empty((steps, batch, layer.output_size), np.float32)
        hidden, cells = np.empty((2, steps, batch, layer.cells), np.float32)
        first, last, count = states[0], np.abs(states[-1]).max(initial=0), len(states)
        for t in range(steps)[:: -1 if layer.reverse else 1]:
            before[t] = states[0]
            results = self._runner.run((x[t], *states, live[t]))
            states, unprojected = list(results[:count]), results[count:]
            hidden[t], cells[t] = unprojected[0] if unprojected else states[0], states[-1]
        rows = np.concatenate([x[live], before[live]], 1)
        self._take(CellValues(rows, hidden[live], first, float(np.abs(cells).max(initial=last))))
