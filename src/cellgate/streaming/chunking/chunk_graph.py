"""Rebuilds a graph, layer by layer, to give for each chunk the steps that it completes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...graph import Dim, Graph, Node, Size, Tensor, dims
from ...graph import layers as ly
from ...graph.scan import Scan
from ...passes.axes.axis_maps import ANY_BATCH
from ...passes.axes.recurrences import Recurrence
from ...passes.axes.solver import all_maps
from ...passes.rules.shapes import with_axis
from . import time_layers
from .contexts import Chunk, maybe_empty
from .position_tables import with_tables_indexed
from .refusals import COUNTS_STEPS, NEEDS_ALL, RUNS_BACKWARD, cannot_stream
from .scope import Scope
from .time_dims import TimeDims


def chunk_graph(
    long_call: Graph, time: TimeDims, watched: int, *, fixed: bool, winograd: bool
) -> tuple[Graph, frozenset[str]]:
    """Return the graph of one chunk, and the names of the recurrent layers that run along time.

    If `fixed`, every chunk has the usual length of the time symbols. `plan` explains the other
    options. Raises `UnsupportedError` at the first layer that cannot equal the long call.
    """
    graph = with_tables_indexed(long_call, time)
    scope = Scope(graph, time, winograd)
    sizes = {s.name: s.usual if fixed and s.usual else maybe_empty(s) for s in time.symbols}
    for x in graph.inputs:
        new = replace(x, shape=tuple(dims.substitute(n, sizes) for n in x.shape))
        scope.builder.inputs.append(new)
        scope.record(x, Chunk(new, scope.time_axis(x, x.name)) if time.axes(x) else new)
    converter = _Converter(scope, {s for size in sizes.values() for s in dims.symbols(size)})
    for node in graph.nodes:
        for y, result in zip(node.outputs, converter.add(node), strict=True):
            scope.record(y, result)
    outputs = [
        scope.exact(y).x if y in scope.chunks and i >= watched else scope.new(y)
        for i, y in enumerate(graph.outputs)
    ]
    return scope.builder.graph(outputs, graph.output_names), frozenset(converter.recurrent)


class _Converter:
    def __init__(self, scope: Scope, input_lengths: set[dims.Symbol]) -> None:
        self._scope, self._input_lengths = scope, input_lengths
        self.recurrent: set[str] = set()

    def add(self, node: Node) -> Sequence[Chunk | Tensor]:
        """Add a node's counterpart, and return the counterparts of its outputs."""
        scope = self._scope
        layer = node.layer.map_dims(scope.time.simplified)
        timed = [x for x in node.operands if x in scope.chunks]
        if not scope.summaries.isdisjoint(node.operands):
            if timed or scope.time.axes(node.outputs[0]):
                raise cannot_stream(node.name, "uses the end or all of the sequence at every step")
            scope.summaries.update(node.outputs)
        if isinstance(layer, ly.Require) and layer.condition == 0:
            raise cannot_stream(node.name, f"refuses a long sequence ({layer.message})")
        if not timed:
            return self._timeless(node, layer)
        x, axis = timed[0], scope.chunks[timed[0]].axis
        match layer:
            case ly.Reshape():
                return [time_layers.reshape(scope, node, layer, x)]
            case ly.Transpose() | ly.Require():
                return [time_layers.unchanged(scope, node, layer, x)]
            case ly.Slice():
                return [time_layers.sliced(scope, node, layer, x)]
            case ly.Pad() if timed == [node.operands[0]]:
                return [time_layers.pad(scope, node, layer, x)]
            case ly.Concat() if layer.axis == axis:
                return [time_layers.concat(scope, node, layer)]
            case ly.Conv() | ly.Pool() if 0 < axis < x.rank - 1:
                return [time_layers.window(scope, node, layer, x)]
            case ly.CumulativeSum() if layer.axis == axis:
                return [time_layers.cumulative_sum(scope, node, layer, x)]
            case ly.Reduce() if axis in layer.axes:
                return [time_layers.reduction(scope, node, layer, x)]
        return self._step_by_step(node, layer, timed)

    def _timeless(self, node: Node, layer: ly.Layer) -> Sequence[Chunk | Tensor]:
        """Add a layer that reads no steps. It may still repeat a value for each, or number them."""
        scope = self._scope
        inputs, y = [x and scope.new(x) for x in node.inputs], node.outputs[0]
        if isinstance(layer, ly.Broadcast) and scope.time.axes(y):
            axis = scope.time_axis(y, node.name)
            if like := scope.by_length.get(y.shape[axis]):
                layer = layer.replace(shape=with_axis(layer.shape, axis, like.count))
                return [Chunk(scope.builder.add_as(node, layer, *inputs)[0], axis, like.rows)]
        like = scope.by_length.get(layer.count) if isinstance(layer, ly.Range) else None
        if like and like.rows == 1:
            return [time_layers.positions(scope, node, like.count)]

        def checked(size: Size) -> Dim:
            if scope.time.grows(size) and not isinstance(layer, ly.Require):
                raise cannot_stream(node.name, COUNTS_STEPS)
            return size

        return scope.builder.add_as(node, layer.map_dims(checked), *inputs)

    def _step_by_step(
        self, node: Node, layer: ly.Layer, timed: list[Tensor]
    ) -> Sequence[Chunk | Tensor]:
        """Add a recurrent layer along time, or a layer that treats steps as the rows of a batch."""
        scope, tensors = self._scope, (*node.operands, *node.outputs)
        axis_map = tuple(
            scope.time_axis(x, node.name) if scope.time.axes(x) else None for x in tensors
        )
        found = Recurrence.of(node)
        recurrence = found if found and axis_map == found.axis_map else None
        if recurrence and recurrence.reverse:
            raise cannot_stream(node.name, RUNS_BACKWARD)
        if not recurrence and axis_map not in all_maps(node, ANY_BATCH):
            raise cannot_stream(node.name, NEEDS_ALL)
        if len({scope.chunks[x].rows for x in timed} | ({1} if recurrence else set())) > 1:
            raise cannot_stream(node.name, NEEDS_ALL)
        if isinstance(layer, ly.Choose) and scope.time.grows(layer.condition):
            raise cannot_stream(node.name, COUNTS_STEPS)
        chunks = {x: scope.chunks[x] for x in timed}
        if any(chunk.pad_before for chunk in chunks.values()):
            chunks = {x: scope.padded(x) for x in timed}
        if recurrence or len({chunk.pad_after for chunk in chunks.values()}) > 1:
            chunks = {x: scope.exact(x) for x in timed}
        first = chunks[timed[0]]
        if isinstance(layer, ly.Broadcast):
            layer = layer.replace(shape=with_axis(layer.shape, axis_map[-1] or 0, first.count))
        if isinstance(layer, Scan):
            layer = self._loop(node, layer, timed[0].shape[first.axis], first, bool(recurrence))
        new = {x: self._aligned(node, chunk, first) for x, chunk in chunks.items()}
        inputs = (x and new.get(x, scope.new(x)) for x in node.inputs)
        outputs = scope.builder.add_as(node, layer, *inputs)
        if recurrence:
            self.recurrent.add(node.name)
            scope.summaries.update(recurrence.ends)
        placed = zip(outputs, axis_map[len(node.operands) :], strict=True)
        return [y if axis is None else replace(first, x=y, axis=axis) for y, axis in placed]

    def _loop(self, node: Node, scan: Scan, length: Dim, chunk: Chunk, along_time: bool) -> Scan:
        """Resize a loop from `length` steps to a chunk's. They are its own, or rows in its body."""

        def in_body(size: Size) -> Dim:
            if self._scope.time.grows(size) and (along_time or size != length):
                raise cannot_stream(node.name, COUNTS_STEPS)
            return chunk.count if size == length else size

        if along_time:
            return scan.replace(steps=0).map_dims(in_body).replace(steps=chunk.count)
        return scan.map_dims(in_body)

    def _aligned(self, node: Node, chunk: Chunk, first: Chunk) -> Tensor:
        """Guard an operand from being broadcast just because its first step comes later."""
        if dims.symbols(chunk.count - first.count) <= self._input_lengths:
            return chunk.x
        message = f"layer {node.name!r} needs a longer first chunk, or inputs of equal lengths"
        check = ly.Require(condition=dims.equal(chunk.count, first.count), message=message)
        return self._scope.builder.one(check, chunk.x)
