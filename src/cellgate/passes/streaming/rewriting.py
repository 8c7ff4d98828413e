"""Rebuilds a graph, layer by layer, to give for each chunk the steps that it completes."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ...errors import UnsupportedError
from ...graph import Dim, Graph, Node, Size, Tensor, compose, dims
from ...graph import layers as ly
from ..axes.links import Axis, recurrent_way, ways
from ..editing import Editor
from ..rules.shapes import with_axis
from .clock import Clock
from .contexts import ContextBuilder, Slid, Steps, maybe_empty

_AHEAD = "looks at steps that are yet to come"
_WHOLE = "needs the whole sequence"
_COUNTS = "computes with the number of steps or their positions"


def cannot_stream(name: str, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"layer {name!r} {reason}, so the model cannot stream: chunks would differ from one "
        "long call. Give the whole sequence to session.run"
    )


class Rewriting:
    """Raises `UnsupportedError` at the first layer that cannot equal one long call."""

    def __init__(self, graph: Graph, clock: Clock, paired: bool) -> None:
        self._paired = paired
        self._graph, self._clock, self._old = graph, clock, Editor(graph)
        self._b = ContextBuilder()
        self._b.reserve(node.name for node in graph.nodes)
        self._steps: dict[Tensor, Steps] = {}  # for each tensor that has a time axis
        self._others: dict[Tensor, Tensor] = {}
        self._last: set[Tensor] = set()  # computed from a last step or a final state
        self._counts: dict[Dim, Dim] = {}  # from lengths in a long call to those in a chunk
        self._settled: dict[Tensor, Steps] = {}
        self.stepping: set[str] = set()  # the recurrent layers that run along time
        sizes = {symbol.name: maybe_empty(symbol) for symbol in clock.symbols}
        self._given = {symbol for size in sizes.values() for symbol in dims.symbols(size)}
        for x in graph.inputs:
            new = replace(x, shape=tuple(dims.substitute(n, sizes) for n in x.shape))
            self._b.inputs.append(new)
            self._set(x, Steps(new, self._axis(x, x.name)) if clock.axes(x) else new)
        for node in graph.nodes:
            self._add(node)

    def result(self, watched: int) -> Graph:
        """The first `watched` outputs are whatever the chunk has of them, padding or not."""
        outputs = [self._new(y) for y in self._graph.outputs[:watched]]
        for y in self._graph.outputs[watched:]:
            outputs.append(self._complete(y).x if y in self._steps else self._new(y))
        return self._b.graph(outputs, self._graph.output_names)

    def _new(self, x: Tensor) -> Tensor:
        return self._steps[x].x if x in self._steps else self._others.get(x, x)

    def _set(self, old: Tensor, new: Steps | Tensor) -> None:
        if isinstance(new, Tensor):
            self._others[old] = new
            return
        self._steps[old] = new
        if (new.head, new.tail) == (0, 0):
            self._counts.setdefault(old.shape[new.axis], new.count)

    def _axis(self, x: Tensor, name: str) -> int:
        if len(axes := self._clock.axes(x)) != 1:
            raise cannot_stream(name, _WHOLE)
        return axes[0]

    def _number(self, dim: Dim, node: Node, reason: str) -> int:
        if not isinstance(value := self._clock.constant(dim), int):
            raise cannot_stream(node.name, reason)
        return value

    def _plain(self, x: Tensor) -> Steps:
        """Its steps with no head, and none to hold back."""
        if x not in self._settled:
            steps, maker = self._steps[x], self._graph.producers.get(x)
            seen = self._b.slide(maker.name, steps).seen if maker else steps.x
            self._settled[x] = replace(steps, x=seen, head=0, tail=max(steps.tail, 0))
        return self._settled[x]

    def _complete(self, x: Tensor) -> Steps:
        """Its steps just as the long call has them."""
        if (steps := self._plain(x)).tail:
            raise cannot_stream(steps.cause, _AHEAD)
        return steps

    def _add(self, node: Node) -> None:
        layer, x = node.layer.map_dims(self._clock.plain), (*node.operands, None)[0]
        timed = [t for t in node.operands if t in self._steps]
        if not self._last.isdisjoint(node.operands):
            if timed or self._clock.axes(node.outputs[0]):
                raise cannot_stream(node.name, "uses the end of the sequence at every step")
            self._last.update(node.outputs)
        results: list[Steps | Tensor]
        if not timed:
            results = self._timeless(node, layer)
        elif x and isinstance(layer, ly.Reshape | ly.Transpose | ly.Require):
            results = [self._moved(node, layer, x)]
        elif x and isinstance(layer, ly.Slice):
            results = [self._slice(node, layer, x)]
        elif x and isinstance(layer, ly.Pad) and timed == [x]:
            results = [self._pad(node, layer, x)]
        elif isinstance(layer, ly.Concat) and layer.axis == self._steps[timed[0]].axis:
            results = [self._concat(node, layer)]
        elif x and isinstance(layer, ly.Conv | ly.Pool) and 0 < self._steps[x].axis < x.rank - 1:
            results = [self._window(node, layer, x)]
        else:
            results = self._by_step(node, layer, timed)
        for old, new in zip(node.outputs, results, strict=True):
            self._set(old, new)

    def _timeless(self, node: Node, layer: ly.Layer) -> list[Steps | Tensor]:
        """It may repeat its input for each step, or check the chunk's length."""
        inputs, (y, *_) = [x and self._new(x) for x in node.inputs], node.outputs
        if isinstance(layer, ly.Broadcast) and self._clock.axes(y):
            axis = self._axis(y, node.name)
            if count := self._counts.get(y.shape[axis]):
                layer = layer.replace(shape=with_axis(layer.shape, axis, count))
                return [Steps(self._b.again(node, layer, *inputs)[0], axis)]

        def timeless(size: Size) -> Dim:
            if self._clock.constant(size) is None and not isinstance(layer, ly.Require):
                raise cannot_stream(node.name, _COUNTS)
            return size

        return list(self._b.again(node, layer.map_dims(timeless), *inputs))

    def _by_step(self, node: Node, layer: ly.Layer, timed: list[Tensor]) -> list[Steps | Tensor]:
        """A recurrent layer along time, or any layer to which steps are as the rows of a batch."""
        tensors = (*node.operands, *node.outputs)
        way = tuple(self._axis(x, node.name) if self._clock.axes(x) else None for x in tensors)
        along = isinstance(layer, ly.Recurrent) and way == recurrent_way(node, layer, time=True)
        if not along and way not in ways(node, Axis(1, time=False)):
            raise cannot_stream(node.name, _WHOLE)
        if len({self._steps[x].rows for x in timed} | ({1} if along else set())) > 1:
            raise cannot_stream(node.name, _WHOLE)
        if isinstance(layer, ly.Choose) and self._clock.constant(layer.condition) is None:
            raise cannot_stream(node.name, _COUNTS)
        given = {x: self._steps[x] for x in timed}
        if any(steps.head for steps in given.values()):
            given = {x: self._plain(x) for x in timed}
        if along or len({steps.tail for steps in given.values()}) > 1:
            given = {x: self._complete(x) for x in timed}
        first = given[timed[0]]
        if isinstance(layer, ly.Broadcast):
            layer = layer.replace(shape=with_axis(layer.shape, way[-1] or 0, first.count))
        new = {x: self._level(node, steps, first) for x, steps in given.items()}
        outputs = self._b.again(node, layer, *(x and new.get(x, self._new(x)) for x in node.inputs))
        if along:
            self.stepping.add(node.name)
            self._last.update(node.outputs[1:])
        placed = zip(outputs, way[len(node.operands) :], strict=True)
        return [y if axis is None else replace(first, x=y, axis=axis) for y, axis in placed]

    def _level(self, node: Node, own: Steps, first: Steps) -> Tensor:
        """An operand, which must not be broadcast just because its path is slower to give a first step."""
        if dims.symbols(own.count - first.count) <= self._given:
            return own.x
        message = f"layer {node.name!r} needs a longer first chunk, or inputs of equal lengths"
        check = ly.Require(condition=dims.equal(own.count, first.count), message=message)
        return self._b.one(check, own.x)

    def _moved(self, node: Node, layer: ly.Layer, x: Tensor) -> Steps:
        steps, (y,) = self._steps[x], node.outputs
        axis = self._axis(y, node.name)
        if isinstance(layer, ly.Reshape):
            old, new = (tuple(self._clock.constant(n) or 1 for n in t.shape) for t in (x, y))
            outer, before = dims.product(old[: steps.axis]) * steps.rows, dims.product(new[:axis])
            rows = outer // before
            if rows * before != outer or 1 not in (rows, before):
                raise cannot_stream(node.name, _WHOLE)
            inner, wanted = dims.product(old[steps.axis :]), dims.product(new[axis:])
            if (rows, inner) != (steps.rows, wanted):
                steps = self._complete(x)
            if isinstance(inner, int) and isinstance(wanted, int) and rows == steps.rows == 1:
                group = wanted // math.gcd(inner, wanted)  # steps that are stacked into one
                if group > 1:
                    steps = replace(steps, x=self._b.slide(node.name, steps, group, group).seen)
            count = steps.count * dims.product(old) // dims.product(new)
            layer = layer.replace(shape=with_axis(layer.shape, axis, count))
            steps = replace(steps, rows=rows)
        return replace(steps, x=self._b.again(node, layer, steps.x)[0], axis=axis)

    def _widened(
        self, node: Node, x: Tensor, before: Dim, after: Dim, fill: Tensor | None = None
    ) -> Steps:
        """With steps added at its ends, or taken away where the number is negative."""
        steps = self._steps[x]
        reason = _AHEAD if isinstance(node.layer, ly.Conv | ly.Pool) else _COUNTS
        head, tail = (self._number(n, node, reason) for n in (before, after))
        if ((head or tail) and steps.rows != 1) or (fill and fill.data is None):
            raise cannot_stream(node.name, _WHOLE)
        fills = head > 0 or isinstance(node.layer, ly.Pad)
        alike = steps.head > 0 and steps.filling == replace(steps, fill=fill).filling
        if (fills and steps.head and not alike) or tail > 0 > steps.tail:
            steps = self._plain(x)
        return replace(
            steps,
            head=steps.head + head,
            tail=steps.tail + tail,
            fill=fill if fills else steps.fill,
            cause=steps.cause if steps.tail > 0 else node.name,
        )

    def _pad(self, node: Node, layer: ly.Pad, x: Tensor) -> Steps:
        axis, fill = self._steps[x].axis, self._new(node.operands[1])
        steps = self._widened(node, x, *layer.widths[axis], fill)
        widths = [(0, 0) if i == axis else pair for i, pair in enumerate(layer.widths)]
        if all(pair == (0, 0) for pair in widths):
            return steps
        return replace(steps, x=self._b.again(node, layer.replace(widths=widths), steps.x, fill)[0])

    def _concat(self, node: Node, layer: ly.Concat) -> Steps:
        """Padding, written as a join with a constant."""
        match node.operands:
            case (before, x) if x in self._steps and (fill := self._old.fill(before)) is not None:
                return self._widened(node, x, before.shape[layer.axis], 0, Tensor.of(fill))
        raise cannot_stream(node.name, _WHOLE)

    def _slice(self, node: Node, layer: ly.Slice, x: Tensor) -> Steps | Tensor:
        axis, value = self._steps[x].axis, self._clock.constant
        n, start, count = x.shape[axis], layer.starts[axis], layer.counts[axis]
        step = layer.steps[axis]

        def cut(x: Tensor, start: Dim, count: Dim) -> Tensor:
            starts = with_axis(layer.starts, axis, start)
            new = layer.replace(starts=starts, counts=with_axis(layer.counts, axis, count))
            whole = new.counts == x.shape and set(new.steps) == {1}
            return x if whole else self._b.again(node, new, x)[0]

        if (count, value(n - start), self._steps[x].rows) == (1, 1, 1):
            steps = self._complete(x)
            self._last.update(node.outputs)
            return cut(steps.x, steps.count - 1, 1)
        if value(start) is None or value(count) is not None or step < 1:
            raise cannot_stream(node.name, _WHOLE)
        if step == 1:
            steps = self._widened(node, x, -start, start + count - n)
            return replace(steps, x=cut(steps.x, 0, steps.count))
        if not self._clock.in_step(count, (n - start - 1) // step + 1):
            raise cannot_stream(node.name, _AHEAD)
        slid = self._slide(node, self._widened(node, x, -start, 0), 1, step)
        return Steps(cut(slid.seen, 0, slid.count), axis)

    def _window(self, node: Node, layer: ly.Conv | ly.Pool, x: Tensor) -> Steps:
        axis, i = self._steps[x].axis, self._steps[x].axis - 1
        before, after = layer.padding[i]
        function = layer.function if isinstance(layer, ly.Pool) and before != 0 else None
        if function == "mean":  # for which no value stands in, since padding is not counted
            self._steps[x] = self._plain(x)
        steps = self._widened(node, x, before, after, _lowest(x) if function == "max" else None)
        span = (layer.extents[i] - 1) * layer.dilations[i] + 1
        paired = self._paired and _may_round_by_pairs(layer, x)
        slid = self._slide(
            node, steps, span, layer.strides[i], filled=function != "mean", paired=paired
        )
        padding = (*layer.padding[:i], (slid.padding, 0), *layer.padding[axis:])
        layer = layer if padding == layer.padding else layer.replace(padding=padding)
        (y,) = self._b.again(node, layer, slid.seen)
        # The same length by a shorter formula, lest formulas double at each layer.
        y = compose.reshape(self._b, y, with_axis(y.shape, axis, slid.count))
        y = compose.take_run(self._b, y, axis, slid.repeated, slid.count - slid.repeated)
        return replace(steps, x=y, head=0, tail=max(steps.tail, 0))

    def _slide(self, node: Node, steps: Steps, span: int, stride: int, **options: bool) -> Slid:
        if steps.rows != 1 and (span, stride) != (1, 1):
            raise cannot_stream(node.name, _WHOLE)
        if steps.tail > 0 and stride > 1:
            raise cannot_stream(steps.cause, _AHEAD)
        return self._b.slide(node.name, steps, span, stride, **options)


def _may_round_by_pairs(layer: ly.Conv | ly.Pool, x: Tensor) -> bool:
    """Winograd's method for such a convolution has other formulas for even and odd positions."""
    plain = isinstance(layer, ly.Conv) and {layer.groups, *layer.strides, *layer.dilations} == {1}
    return plain and layer.extents == (3, 3) and x.dtype.kind == "f"


def _lowest(x: Tensor) -> Tensor:
    return Tensor.of(np.array(-np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min, x.dtype))
