"""The compiled programs of a stream plan, which all its streams share."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

from .. import streaming
from ..backend.base import Shortcut
from ..graph import Array, Graph, binding, dims
from . import boundary
from .blocks import Blocks
from .caches import remember
from .chunks import Chunks
from .devices import Devices
from .planner import Shapes
from .program import Program
from .state_bytes import Layout, pack

_BLOCKS = 16  # for different shapes of a chunk or of the state

B = TypeVar("B", bound=Blocks)


class StreamPrograms:
    """What all the streams of one session and one `carry` share."""

    def __init__(
        self,
        plan: streaming.StreamPlan,
        axis: int | None,
        devices: Devices,
        raw: bool,
        fused: Graph,
    ) -> None:
        """`fused` is the plan's graph as the backend has optimized it."""
        self.plan, self.axis, self.devices, self._raw = plan, axis, devices, raw
        self.graphs = graphs = streaming.with_explicit_state(dataclasses.replace(plan, graph=fused))
        self.state = [state.read for state in graphs.state]
        self.later = self._program(graphs.later, len(self.state))
        # Under a stride, contexts go through a cycle of shapes, and each has its own plan.
        self._shortcuts: dict[Shapes, Shortcut] = {}
        self._blocks: dict[Hashable, Any] = {}
        self._packed_starts: dict[Shapes, tuple[bytes, Layout | None]] = {}
        self._layouts: weakref.WeakValueDictionary[Shapes, Layout] = weakref.WeakValueDictionary()
        # The native loops that `run_many` and `run_streams` try before any check in Python.
        self.recording_loops: dict[Hashable, Shortcut] = {}
        self.batch_loops: dict[Hashable, Any] = {}

    @functools.cached_property
    def input_batch_axes(self) -> dict[str, int | None]:
        return {x.name: streaming.batch_axis(self.plan.graph, x) for x in self.plan.graph.inputs}

    @functools.cached_property
    def output_batch_axes(self) -> list[int | None]:
        return [streaming.batch_axis(self.plan.graph, y) for y in self.plan.graph.outputs]

    def _program(self, graph: Graph, given: int) -> Program:
        count = len(self.state)
        shown = graph if self._raw else boundary.with_float_outputs(graph, count)
        return Program(shown, self.devices, given, count)

    @functools.cached_property
    def first(self) -> Program:
        """For a first chunk, where `initial_state` gives none."""
        return self._program(self.graphs.first, len(self.graphs.supplied))

    def run(self, inputs: Any, state: list[Any]) -> list[Any]:
        """The outputs for one chunk. Only on success does `state` become the new state."""
        later, shapes = self.later, tuple([x.shape for x in state])
        with contextlib.suppress(MemoryError):  # the checked way tries again, and explains
            shortcut = self._shortcuts.get(shapes)
            if shortcut and (outputs := shortcut(inputs, state)) is not None:
                return outputs
        values = later.clean(inputs)
        if len(state) == later.state:
            outputs = later.run(values, state)
            remember(self._shortcuts, shapes, later.shortcut)
            return outputs
        shapes = tuple([value.shape for value in values])
        if (start := self.initial_state(shapes)) is None:
            start, later = self.first_values(self.graphs.supplied, shapes), self.first
        outputs = later.run(values, start)
        state[:] = start
        return outputs

    @functools.cached_property
    def _step(self) -> Graph:
        """The graph of `later`, before the backend has optimized it."""
        return streaming.with_explicit_state(self.plan).later

    def blocks(
        self,
        kind: type[B],
        shapes: Shapes,
        stacked: tuple[bool, ...],
        control_values: tuple[int, ...],
    ) -> B | None:
        """What runs many chunks with these shapes of the inputs and the state, if anything does."""
        key = kind, shapes, stacked, control_values
        found: B | None = self._blocks.get(key)
        if found is None:
            found = kind.fitting(self.later, self._step, self._raw, shapes, stacked, control_values)
            remember(self._blocks, key, found, _BLOCKS)
        return found

    def can_repeat(self, chunks: Chunks) -> bool:
        """Whether a native loop checks all of such a call. It sees one value of each control."""
        return not any(chunks.stacked[i] for i in self.later.controls)

    def layout(self, shapes: Shapes) -> Layout:
        """Of a packed state whose arrays have these shapes."""
        found = self._layouts.get(shapes)
        return found or self._layouts.setdefault(shapes, Layout(self.state, shapes))

    def packed(self, state: Sequence[Any]) -> tuple[bytes, Layout]:
        arrays = list(map(self.devices.to_host, state))
        return pack(arrays), self.layout(tuple([x.shape for x in arrays]))

    def packed_initial_state(self, shapes: Shapes) -> tuple[bytes, Layout | None]:
        """`initial_state`, packed. It has no layout if the first call computes some of it."""
        if (found := self._packed_starts.get(shapes)) is None:
            state = self.initial_state(shapes)
            found = (b"", None) if state is None else self.packed(state)
            remember(self._packed_starts, shapes, found, _BLOCKS)
        return found

    def initial_state(self, shapes: Shapes) -> list[Array] | None:
        """The whole state before a chunk of these shapes; None if the first call computes some."""
        known = binding.lengths(self.later.inputs, shapes)
        for state in self.graphs.state:
            unsized = any(dims.symbols(dims.substitute(n, known)) for n in state.written.shape)
            if state.first is None or (unsized and state not in self.graphs.supplied):
                return None
        return self.first_values(self.graphs.state, shapes)

    def first_values(self, states: Sequence[streaming.State], shapes: Shapes) -> list[Array]:
        """Of some of the state, to fit inputs of these shapes."""
        inputs = self.later.inputs
        known = binding.lengths(inputs, shapes)
        batch = 1
        if inputs and inputs[0].rank:
            batch = shapes[0][self.input_batch_axes[inputs[0].name] or 0]

        def length(*candidates: dims.Dim) -> int:
            sized = (dims.substitute(dim, known) for dim in candidates)
            return next((n for n in sized if isinstance(n, int)), batch)

        def first(state: streaming.State) -> Array:
            shape = map(length, state.first_shape or state.read.shape, state.written.shape)
            return np.full(tuple(shape), state.first, state.read.dtype)

        return list(map(first, states))
