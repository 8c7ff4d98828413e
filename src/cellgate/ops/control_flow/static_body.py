"""Removes the counters' symbols from a loop's body, whose layers have to be the same in each trip.

An element that is read at an evenly moving position becomes a step of a sequence. Other layers
whose options depend on the trip are replaced by layers that take the same numbers as data.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...graph import Dim, Graph, GraphBuilder, Node, Size, Tensor, compose, dims, rewrite
from ...graph import layers as ly
from ...graph.compose import apply
from ...graph.tensor import INT64
from ..builders.shapes import ShapeBuilder
from .trip import NotScannable, Trip, scalar

_FUNCTIONS = {
    "min": "minimum",
    "max": "maximum",
    "div": "floor_divide",
}  # layers for dims' functions


class SequenceRead(NamedTuple):
    """A tensor from which the body reads one element in each trip, at `start + stride * step`."""

    source: Tensor  # outside the loop
    axis: int
    start: Dim
    stride: int

    def sequence(self, outer: GraphBuilder, steps: Dim) -> Tensor:
        run = compose.take_run(outer, self.source, self.axis, self.start, steps, self.stride)
        return compose.move_axis(outer, run, self.axis, 0)


def moving_window(b: ShapeBuilder, x: Tensor, axis: int, start: Dim, stop: Dim) -> Tensor | None:
    """`x[t : t + n]` for a loop's counter t, or None for any other slice.

    The result always has n elements, and reading past the end is an error, although Python would
    shorten the slice. On a fixed axis this returns None instead, so that the loop can still be
    unrolled.
    """
    count, moves = stop - start, b.depth and b.runtime_symbols & dims.symbols(start)
    if not moves or not isinstance(count, int) or count < 1:
        return None
    fits = count == 1 or isinstance(x.shape[axis], Size)
    return compose.take_run(b, x, axis, start, count) if fits else None


def written_item(b: GraphBuilder, end: Tensor) -> tuple[Tensor, int, Dim, Tensor] | None:
    """(old tensor, axis, position, item), if `end` is a tensor with one element replaced."""
    node = b.producers.get(end)
    if node is None or not isinstance(node.layer, ly.Concat) or len(node.inputs) != 3:
        return None
    axis, (before, item, after) = node.layer.axis, node.operands
    position, sources = before.shape[axis], set()
    for part, first in ((before, 0), (after, position + 1)):
        maker = b.producers.get(part)
        if maker is None or not isinstance(maker.layer, ly.Slice):
            return None
        if maker.layer.starts[axis] != first or set(maker.layer.steps) != {1}:
            return None
        sources.add(maker.operands[0])
    old = sources.pop()
    fits = not sources and item.shape[axis] == 1 and old.shape == end.shape
    return (old, axis, position, item) if fits else None


class StaticBody:
    """The rewritten body, as `graph`.

    With `sequences`, the keys of `sequence_reads` are new inputs.
    """

    def __init__(
        self,
        trip: Trip[Any],
        results: Sequence[Tensor],
        counters: Mapping[Size, Tensor],
        lasts: Mapping[tuple[Tensor, int], Tensor],
        sequences: bool,
    ) -> None:
        """`lasts` has the newest element of each growing value, by placeholder and axis."""
        self._trip, self._lasts, self._sequences = trip, lasts, sequences
        self._numbers = {repr(symbol): x for symbol, x in counters.items()}
        self._b, self._new = ShapeBuilder(), dict[Tensor, Tensor]()
        self.sequence_reads: dict[Tensor, SequenceRead] = {}
        graph = trip.body(results)
        self.graph: Graph = rewrite(graph, self._rule, builder=self._b)
        for node in self.graph.nodes:
            if node.layer.symbols() & trip.builder.runtime_symbols:
                raise NotScannable(f"the shapes at layer {node.name!r} change from trip to trip")

    def _rule(
        self, b: GraphBuilder, node: Node, inputs: tuple[Tensor | None, ...]
    ) -> Sequence[Tensor] | None:
        operands = [x for x in inputs if x]
        self._new.update(zip(node.operands, operands, strict=True))
        y = (self._sequences and self._item(node)) or self._by_data(node, operands)
        return [y] if y else None

    def _item(self, node: Node) -> Tensor | None:
        """Replace a read at an evenly moving position by a step of a sequence."""
        layer, trip = node.layer, self._trip
        if isinstance(layer, ly.Gather) and not layer.batch_axes:
            axis, index = layer.axis, scalar(trip.builder, node.operands[1])
        elif len(cut := _cut_axes(node)) == 1 and node.outputs[0].shape[cut[0]] == 1:
            assert isinstance(layer, ly.Slice)
            axis, index = cut[0], layer.starts[cut[0]]
        else:
            return None
        source, (start, stride) = node.operands[0], trip.linear(index)
        if not stride or (source not in trip.invariants and source.data is None):
            return None
        if dims.less(start, 0) == 1:  # counted from the end
            start += source.shape[axis]
        item = source.like(source.shape[:axis] + source.shape[axis + 1 :])
        self.sequence_reads[item] = SequenceRead(
            trip.invariants.get(source, source), axis, start, stride
        )
        return compose.unsqueeze(
            self._b, item, *range(axis, axis + node.outputs[0].rank - item.rank)
        )

    def _by_data(self, node: Node, operands: list[Tensor]) -> Tensor | None:
        """Replace a layer that has the counters' symbols by ones that read them as tensors."""
        b, layer, y, varies = self._b, node.layer, node.outputs[0], self._trip.varies
        if isinstance(layer, ly.Measure):
            self._numbers[repr(layer.length)] = operands[0]
        if any(map(varies, y.shape)):
            return None
        if (write := written_item(self._trip.builder, y)) and varies(write[2]):
            old, axis, position, item = write
            place = compose.broadcast_to(b, self._number(position), item.shape)
            return b.one(ly.ScatterElements(axis=axis), self._new[old], place, self._new[item])
        if not layer.symbols() & self._trip.builder.runtime_symbols:
            return None
        if isinstance(layer, ly.Lengths):
            numbers = compose.stack(b, [*map(self._number, layer.values)], 0)
            return b.one(ly.Convert(dtype=layer.dtype), numbers)
        if isinstance(layer, ly.Slice) and (cut := _cut_axes(node)):
            axis, whole = cut[0], node.operands[0]
            if len(cut) == y.shape[axis] == 1 and varies(whole.shape[axis]):
                is_last = layer.starts[axis] == whole.shape[axis] - 1
                return self._last([whole], axis) if is_last else None
            (x,) = operands
            for axis in cut:
                offsets = b.one(ly.Range(dtype=INT64, count=layer.counts[axis]))
                indices = apply(b, "add", offsets, self._number(layer.starts[axis]))
                x = b.one(ly.Gather(axis=axis, from_end=False), x, indices)
            return x
        return None

    def _last(self, parts: Sequence[Tensor], axis: int) -> Tensor | None:
        """The last element of the concatenation of these parts."""
        b, trip, (*rest, x) = self._b, self._trip, parts
        node, selection = trip.builder.producers.get(x), trip.builder.selections.get(x)
        if node and isinstance(node.layer, ly.Concat) and node.layer.axis == axis:
            return self._last([*rest, *node.operands], axis)
        if isinstance(n := x.shape[axis], int) and n:
            return compose.take_run(b, self._new[x], axis, n - 1, 1)
        if not (rest and selection and selection.mask and selection.padded.shape[axis] == 1):
            return self._lasts.get((x, axis))
        kept, earlier = compose.reshape(b, self._new[selection.mask], ()), self._last(rest, axis)
        return earlier and apply(b, "where", kept, self._new[selection.padded], earlier)

    def _number(self, dim: Dim) -> Tensor:
        """A dim as an int64 scalar, computed from the counters' tensors."""
        b = self._b
        if not isinstance(dim, Size) or not self._trip.varies(dim):
            return b.lengths(dim)

        def factor(part: Any) -> Tensor:
            if isinstance(part, dims.Symbol):
                x = self._numbers.get(part.name) or b.lengths(Size((((part,), 1),)))
            else:
                function = _FUNCTIONS.get(part.function, part.function)
                x = apply(b, function, self._number(part.a), self._number(part.b))
            return compose.reshape(b, b.one(ly.Convert(dtype=INT64), x), ())

        multiply, add = (functools.partial(apply, b, name) for name in ("multiply", "add"))
        terms = (functools.reduce(multiply, map(factor, fs), Tensor.of(n)) for fs, n in dim.terms)
        return functools.reduce(add, terms)


def _cut_axes(node: Node) -> list[int]:
    """The axes that a slice with steps of 1 shortens. Any other layer has none."""
    if not isinstance(layer := node.layer, ly.Slice) or set(layer.steps) != {1}:
        return []
    runs = zip(layer.starts, layer.counts, node.operands[0].shape, strict=True)
    return [axis for axis, (start, count, n) in enumerate(runs) if (start, count) != (0, n)]
