"""Reads WHILE: as a `Scan` where it walks along sequences, and else trip by trip."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from ... import limits
from ...errors import ModelError, UnsupportedError
from ...graph import Dim, Graph, Node, Size, Tensor, compose, dims, rewrite
from ...graph.builder import GraphBuilder
from ...graph.layers import Concat, Elementwise, Gather, Scan, Slice
from ..shapes import ShapeBuilder
from . import schema
from .file import entry
from .read_movement import zeros
from .scope import Call, EmptyList, Translation, Value, tensor


class _NoScan(Exception):
    """The loop has to be unrolled."""


def _while(call: Call) -> Sequence[Value]:
    condition, body = (call.file.subgraph(call.options[key]) for key in ("condition", "body"))
    values = call.values()
    if not len(values) == len(body.inputs) == len(body.outputs) or len(condition.outputs) != 1:
        raise ModelError("its operands do not fit its condition and its body")
    try:
        return _Loop(call, condition, body).scanned(values)
    except _NoScan:
        return _unrolled(call, condition, body, values)


def _unrolled(
    call: Call, condition: schema.Subgraph, body: schema.Subgraph, values: list[Value]
) -> Sequence[Value]:
    scope = call.scope.inner()
    for _ in range(limits.UNROLLED_TRIPS + 1):
        going = scalar(call.builder, scope.run(condition, values)[0])
        if not isinstance(going, int):
            raise UnsupportedError(
                "the number of trips depends on data, or is free and the loop is no plain walk "
                "along a sequence"
            )
        if not going:
            call.scope.state = scope.state
            return values
        values = scope.run(body, values)
    raise ModelError(f"the loop makes more than {limits.UNROLLED_TRIPS:,} trips, the limit")


def scalar(builder: ShapeBuilder, value: Value) -> Dim | None:
    """The one element of an integer or bool tensor, if lengths alone decide it."""
    known = builder.dims_of(value) if isinstance(value, Tensor) and value.size == 1 else None
    found: Dim | None = None if known is None else known.flat[0]
    return found


@dataclass(frozen=True)
class _Sequence:
    """What a body reads one element of at each step."""

    source: Tensor  # outside the loop
    axis: int
    start: Dim
    stride: int


class _Loop:
    """Translates the body once, with each counter as its start plus the symbol `step`.

    Reads at that symbol then become the scan's sequences, and writes at it its results.
    """

    def __init__(self, call: Call, condition: schema.Subgraph, body: schema.Subgraph) -> None:
        self.call, self.condition, self.body = call, condition, body
        self.step = dims.Size((((dims.Symbol(f"step {call.scope.depth}", 0),), 1),))
        self.moving = [k for k, i in enumerate(body.inputs) if body.outputs[k] != i]

    def scanned(self, values: list[Value]) -> Sequence[Value]:
        counters = {k: stride for k in self.moving if (stride := self._stride(k, values))}
        steps = self._steps(values, counters)
        if steps == 0:
            return values
        if any(isinstance(values[k], EmptyList) for k in self.moving):
            values = self._with_lists_filled(values, counters)
        builder, inputs, outputs = self._translate(self.body, values, counters)
        starts = {k: tensor(values[k]) for k in self.moving}
        ends = {k: tensor(outputs[k]) for k in self.moving}
        for k, end in ends.items():
            if dims.shapes_differ(end.shape, starts[k].shape) or end.dtype != starts[k].dtype:
                raise _NoScan
        written = {
            k: found for k in self.moving if (found := self._written(builder, inputs[k], ends[k]))
        }
        carried = [k for k in self.moving if k not in written]
        wholes = {
            x: tensor(values[k])
            for k, x in enumerate(inputs)
            if k not in starts and isinstance(x, Tensor) and x.data is None
        }
        results = [*(ends[k] for k in carried), *(item for _, item in written.values())]
        graph, sequences = self._stepwise(builder, results, wholes)
        own = [tensor(inputs[k]) for k in carried]
        used = {x for node in graph.nodes for x in node.operands}.union(graph.outputs)
        wholes = {x: outer for x, outer in wholes.items() if x in used}
        if used.intersection(tensor(inputs[k]) for k in written) or any(
            map(self._steered, graph.nodes)
        ):
            raise _NoScan
        body = Graph((*own, *sequences, *wholes), graph.nodes, graph.outputs, graph.output_names)
        made = self.call.builder.add(
            Scan(body=body, steps=steps, carried=len(own), sequences=len(sequences)),
            *(starts[k] for k in carried),
            *(self._walked(sequence, steps) for sequence in sequences.values()),
            *wholes.values(),
        )
        final = dict(zip((*carried, *written), made, strict=True))
        for k, (axis, _) in written.items():
            final[k] = self._stacked(starts[k], final[k], axis, steps)
        for k, stride in counters.items():
            last = self._start(values[k]) + stride * steps
            final[k] = compose.reshape(
                self.call.builder, self.call.builder.lengths(last, starts[k].dtype), starts[k].shape
            )
        return [final.get(k, value) for k, value in enumerate(values)]

    def _start(self, value: Value) -> Dim:
        start = scalar(self.call.builder, value)
        assert start is not None
        return start

    def _stride(self, k: int, values: list[Value]) -> int:
        """What the body adds to an integer that starts at a known value; 0 for any other."""
        body, call = self.body, self.call
        makers = [operator for operator in body.operators if body.outputs[k] in operator.outputs]
        if scalar(call.builder, values[k]) is None or len(makers) != 1:
            return 0
        (maker,) = makers
        others = [index for index in maker.inputs if index != body.inputs[k]]
        name = call.file.name(maker)
        if (len(maker.inputs), len(others)) != (2, 1) or call.file.options(maker).get("activation"):
            return 0
        fixed = {i: values[n] for n, i in enumerate(body.inputs) if n not in self.moving}
        amount = fixed.get(others[0]) or call.file.constant(
            entry(body.tensors, others[0], "tensor")
        )
        stride = scalar(call.builder, amount) if amount else None
        sign = {"ADD": 1, "SUB": -(maker.inputs[0] == body.inputs[k])}.get(name, 0)
        return stride * sign if isinstance(stride, int) else 0

    def _translate(
        self, subgraph: schema.Subgraph, values: list[Value], counters: dict[int, int]
    ) -> tuple[ShapeBuilder, list[Value], list[Value]]:
        """One step in a builder of its own: that builder, and the step's inputs and outputs."""
        builder, inputs = ShapeBuilder(), list(values)
        for k, value in enumerate(values):
            if not isinstance(value, Tensor) or (k not in self.moving and value.data is not None):
                continue
            inputs[k] = x = Tensor(value.shape, value.dtype, value.quantization, name=f"loop {k}")
            if k in counters:
                builder.assume(x, self._start(value) + counters[k] * self.step)
            elif k not in self.moving and (known := self.call.builder.dims_of(value)) is not None:
                builder.assume(x, known)
        scope = self.call.scope.inner(builder)
        try:
            outputs = scope.run(subgraph, inputs)
        except UnsupportedError:  # perhaps not with the counters as numbers
            raise _NoScan from None
        changing = {x for x in self.call.scope.state.values() if x.data is None}
        used = {x for node in builder.nodes for x in node.operands}.union(outputs)
        if scope.state != self.call.scope.state or changing & used:
            raise _NoScan
        return builder, inputs, outputs

    def _steps(self, values: list[Value], counters: dict[int, int]) -> Dim:
        builder, _, (going,) = self._translate(self.condition, values, counters)
        pending, bounds = [tensor(going)], []
        while pending:
            x = pending.pop()
            node = builder.producers.get(x)
            if scalar(builder, x) == 1:
                continue
            if node is None or not isinstance(node.layer, Elementwise) or len(bounds) > 16:
                raise _NoScan
            if node.layer.function == "and":
                pending += node.operands
            else:
                bounds.append(
                    self._limit(node.layer.function, [scalar(builder, x) for x in node.operands])
                )
        if not bounds:
            raise _NoScan
        return dims.maximum(functools.reduce(dims.minimum, bounds), 0)

    def _limit(self, function: str, sides: list[Dim | None]) -> Dim:
        """The first step at which a comparison with a counter fails."""
        if function not in ("less", "less_equal", "greater", "greater_equal"):
            raise _NoScan
        low, high = sides if function.startswith("less") else sides[::-1]
        if low is None or high is None:
            raise _NoScan
        gap, stride = self._linear(high - low + function.endswith("equal"))
        if stride >= 0:
            raise _NoScan
        return (gap - stride - 1) // -stride

    def _linear(self, index: Dim | None) -> tuple[Dim, int]:
        """(start, stride) of an index that moves evenly with the step, else a stride of 0."""
        if index is None:
            return 0, 0
        assert self.step.symbol
        start, second = (dims.substitute(index, {self.step.symbol.name: n}) for n in (0, 1))
        stride = second - start
        even = isinstance(stride, int) and start + stride * self.step == index
        return start, dims.known(stride) if even else 0

    def _with_lists_filled(self, values: list[Value], counters: dict[int, int]) -> list[Value]:
        _, _, outputs = self._translate(self.body, values, counters)
        return [
            zeros(self.call.builder, end, end.shape)
            if isinstance(start, EmptyList) and isinstance(end, Tensor)
            else start
            for start, end in zip(values, outputs, strict=True)
        ]

    def _written(
        self, builder: ShapeBuilder, start: Value, end: Tensor
    ) -> tuple[int, Tensor] | None:
        """The axis and the item, if `end` is `start` with the item at the step's place."""
        node = builder.producers.get(end)
        if node is None or not isinstance(node.layer, Concat) or len(node.inputs) != 3:
            return None
        axis, (before, item, after) = node.layer.axis, node.operands
        for part, first in ((before, 0), (after, self.step + 1)):
            maker = builder.producers.get(part)
            if maker is None or not isinstance(maker.layer, Slice) or maker.inputs != (start,):
                return None
            if maker.layer.starts[axis] != first or set(maker.layer.steps) != {1}:
                return None
        if before.shape[axis] != self.step or item.shape[axis] != 1:
            return None
        return axis, compose.squeeze(builder, item, axis)

    def _stepwise(
        self, builder: ShapeBuilder, results: list[Tensor], wholes: dict[Tensor, Tensor]
    ) -> tuple[Graph, dict[Tensor, _Sequence]]:
        """The body, with a new input for each read of a sequence at the step's place."""
        sequences: dict[Tensor, _Sequence] = {}

        def rule(new: GraphBuilder, node: Node, _: object) -> list[Tensor] | None:
            found = self._read(builder, node)
            source = node.inputs[0] if node.inputs else None
            if found is None or source is None or (source not in wholes and source.data is None):
                return None
            axis, start, stride = found
            shape = source.shape[:axis] + source.shape[axis + 1 :]
            item = Tensor(shape, source.dtype, source.quantization, name=f"item {len(sequences)}")
            sequences[item] = _Sequence(wholes.get(source, source), axis, start, stride)
            added = range(axis, axis + node.outputs[0].rank - item.rank)
            return [compose.unsqueeze(new, item, *added)]

        graph = builder.graph(results, [f"result {i}" for i in range(len(results))])
        return rewrite(graph, rule), sequences

    def _read(self, builder: ShapeBuilder, node: Node) -> tuple[int, Dim, int] | None:
        """(axis, start, stride), if the node takes the step's element of its first input."""
        layer = node.layer
        if isinstance(layer, Gather) and not layer.batch_axes:
            axis, index = layer.axis, scalar(builder, node.operands[1])
        elif isinstance(layer, Slice) and set(layer.steps) == {1}:
            shape = node.operands[0].shape
            cut = [
                axis
                for axis, n in enumerate(shape)
                if (layer.starts[axis], layer.counts[axis]) != (0, n)
            ]
            if len(cut) != 1 or layer.counts[cut[0]] != 1:
                return None
            axis, index = cut[0], layer.starts[cut[0]]
        else:
            return None
        start, stride = self._linear(index)
        return (axis, start, stride) if stride else None

    def _steered(self, node: Node) -> bool:
        """Whether a layer's options still depend on the step."""
        found: set[dims.Symbol] = set()

        def note(size: Size) -> Size:
            found.update(dims.symbols(size))
            return size

        node.layer.map_dims(note)
        return self.step.symbol in found

    def _walked(self, sequence: _Sequence, steps: Dim) -> Tensor:
        builder, axis = self.call.builder, sequence.axis
        run = compose.take_run(
            builder, sequence.source, axis, sequence.start, steps, sequence.stride
        )
        return compose.move_axis(builder, run, axis, 0)

    def _stacked(self, start: Tensor, items: Tensor, axis: int, steps: Dim) -> Tensor:
        """The tensor that the items were written into."""
        builder, rest = self.call.builder, start.shape[axis] - steps
        parts = [compose.move_axis(builder, items, 0, axis)]
        if rest != 0:
            parts.append(compose.take_run(builder, start, axis, steps, rest))
        return compose.concat(builder, parts, axis)


OPERATORS: dict[str, Translation] = {"WHILE": _while}
