"""For each kind of layer, where an axis of any length can enter and leave it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from ...graph import Array, Node, Tensor, dims
from ...graph import layers as ly
from ...graph.scan import Scan
from ...graph.tensor import BOOL

# The position of an axis in each of a node's operands and then its outputs, or None where a tensor
# lacks it. These are the `in_axes` and `out_axes` of `jax.vmap`.
AxisMap: TypeAlias = tuple[int | None, ...]


@dataclass(frozen=True)
class Axis:
    """What an axis counts, which limits what a layer may do along it.

    The rows of a "batch" never meet, and a flattening may make it the outer part of a longer axis.
    Any layer may compute along "steps". Only recurrent state links one of the "calls" to the next.
    """

    role: Literal["batch", "steps", "calls"]
    length: int

    @property
    def is_time(self) -> bool:
        return self.role != "batch"

    @property
    def is_sequence(self) -> bool:
        """Whether there are several steps. One cannot show that a layer works along time."""
        return self.role == "steps" and self.length > 1


ANY_BATCH, ANY_SEQUENCE = Axis("batch", 1), Axis("steps", 2)  # for use where no length matters


def layer_maps(node: Node, axis: Axis) -> list[AxisMap]:
    """Return the maps of a node, except those through a loop's body (see `solver.body_maps`)."""
    return [each for each in _maps(node, axis) if suits_constants(node, each)]


def suits_constants(node: Node, axis_map: AxisMap) -> bool:
    """Whether each constant with the axis is uniform along it, and another operand has it too."""
    having = [(x, a) for x, a in zip(node.operands, axis_map, strict=False) if a is not None]
    constants = [(x.data, a) for x, a in having if x.data is not None]
    varying = not having or len(constants) < len(having)
    return varying and all(is_uniform(data, a) for data, a in constants)


def is_uniform(data: Array, axis: int) -> bool:
    """Whether an array is the same at every position of an axis."""
    return bool(data.size and (data == data.take([0], axis)).all())


def scan_map(node: Node, scan: Scan) -> AxisMap:
    """Return the map of a loop's steps."""
    starts, sequences, wholes = map(len, scan.groups(node.inputs))
    inputs = (*[None] * starts, *[0] * sequences, *[None] * wholes)
    return (*inputs, *[None] * starts, *[0] * (len(node.outputs) - starts))


def recurrent_map(node: Node, layer: ly.Recurrent, time: bool) -> AxisMap:
    """Return the map of a recurrent layer's steps, or else of its batch."""
    x, (*states, valid) = node.operands[0], layer.operands(node.inputs)
    along, state = int(x.rank == 3 and layer.time_major != time), None if time else 0
    given = [state for start in states if start]
    if valid:
        given.append(along if valid.dtype == BOOL else state)
    return (along, *given, along, *[state] * len(states))


def _maps(node: Node, axis: Axis) -> Iterator[AxisMap]:
    if not node.operands:
        return
    layer, x, y = node.layer, node.operands[0], node.outputs[0]

    def all_but(*axes: int) -> Iterator[AxisMap]:
        count = len(node.operands) + len(node.outputs)
        return ((a,) * count for a in range(x.rank) if a not in axes)

    match layer:
        case ly.Elementwise():
            yield from _broadcasting(node.operands, y, y.rank)
        case ly.Convert() | ly.Require() | ly.Choose():
            yield from all_but()
        case ly.Dense() | ly.LayerNorm() | ly.OutputStage():
            yield from all_but(x.rank - 1)
        case ly.Softmax():
            yield from all_but() if axis.is_sequence else all_but(x.rank - 1)
        case ly.CumulativeSum():
            yield from all_but() if axis.role == "steps" else all_but(layer.axis)
        case ly.Concat() | ly.TopK() | ly.GatherElements() | ly.ScatterElements():
            yield from all_but(layer.axis)
            padding = isinstance(layer, ly.Concat) and x.data is not None and len(node.inputs) == 2
            if padding and axis.is_sequence:
                yield None, layer.axis, layer.axis
        case ly.Reduce() | ly.ArgMax():
            reduced = layer.axes if isinstance(layer, ly.Reduce) else (layer.axis,)
            yield from all_but(*reduced)
            yield from ((a, None) for a in reduced if axis.is_sequence)
        case ly.Transpose():
            yield from ((a, i) for i, a in enumerate(layer.order))
        case ly.Broadcast():
            yield from _broadcasting([x], y, y.rank, may_start=not axis.is_time)
        case ly.Pad():
            widths = enumerate(layer.widths)
            yield from ((a, None, a) for a, pair in widths if pair == (0, 0) or axis.is_sequence)
        case ly.Reshape():
            yield from _reshape(x, y, axis)
        case ly.Slice():
            yield from _slice(layer, x, axis)
        case ly.Conv() | ly.Pool():
            yield from _windowed(layer, y, axis)
        case ly.Gather():
            yield from _gather(layer, *node.operands)
        case ly.MatMul():
            yield from _matmul(x, node.operands[1], y, axis)
        case Scan() if axis.role == "steps" and layer.sequences:
            yield scan_map(node, layer)
        case ly.Recurrent():
            yield recurrent_map(node, layer, time=False)
            valid = layer.operands(node.inputs)[-1]
            constant_lengths = valid and valid.dtype != BOOL and valid.data is not None
            if axis.is_time and x.rank == 3 and not constant_lengths:
                yield recurrent_map(node, layer, time=True)


def _broadcasting(
    inputs: Sequence[Tensor], y: Tensor, count: int, may_start: bool = False
) -> Iterator[AxisMap]:
    """Yield the maps onto the first `count` axes of y. If `may_start`, y alone may have one."""
    for a in range(count):
        choices: list[list[int | None]] = []
        for x in inputs:
            own = a - y.rank + x.rank
            spans = own >= 0 and (x.shape[own] != 1 or (y.shape[a] == 1 and x.data is None))
            choices.append([own] * spans + [None] * (own < 0 or x.shape[own] == 1))
        for choice in itertools.product(*choices):
            if may_start or any(own is not None for own in choice):
                yield (*choice, a)


def _reshape(x: Tensor, y: Tensor, axis: Axis) -> Iterator[AxisMap]:
    if axis.is_time and not axis.is_sequence and y.rank < min(x.rank, 3):
        return  # taking the only step cannot be told from taking the last
    for a, b in itertools.product(range(x.rank), range(y.rank)):
        m, n = x.shape[a], y.shape[b]
        fits = m == n if axis.is_time else m % axis.length == 0 == n % axis.length
        in_place = fits and dims.product(x.shape[:a]) == dims.product(y.shape[:b])
        # From [1, steps, 1] to [steps, 1], the batch is dropped or merged rather than moved last.
        dropped = not axis.is_time and b == y.rank - 1 and y.rank < x.rank
        if in_place or (m == n == axis.length == 1 and not dropped):
            yield a, b


def _slice(layer: ly.Slice, x: Tensor, axis: Axis) -> Iterator[AxisMap]:
    for a, (n, count, step) in enumerate(zip(x.shape, layer.counts, layer.steps, strict=True)):
        if count == n and (step > 0 or axis.role == "steps"):
            yield a, a
        elif axis.is_sequence:
            yield a, None if count == 1 else a


def _windowed(layer: ly.Conv | ly.Pool, y: Tensor, axis: Axis) -> Iterator[AxisMap]:
    yield 0, 0
    windows = zip(layer.extents, layer.strides, layer.dilations, layer.padding, strict=True)
    for a, (extent, stride, dilation, padding) in enumerate(windows, 1):
        # A window that leaves one position is as likely to mean "all the steps".
        slides = axis.is_sequence and y.shape[a] != 1 and layer.padding_rule != "other"
        context = (extent - 1) * dilation
        causal = (stride, padding) == (1, (context, 0))
        if slides or (causal and (axis.role == "steps" or not context)):
            yield a, a


def _gather(layer: ly.Gather, *operands: Tensor) -> Iterator[AxisMap]:
    (data, indices), shared = operands, layer.batch_axes
    yield from ((a, a, a) for a in range(shared))
    yield from ((a, None, a) for a in range(shared, layer.axis))
    yield from ((None, a, layer.axis + a - shared) for a in range(shared, indices.rank))
    yield from ((a, None, a + indices.rank - shared - 1) for a in range(layer.axis + 1, data.rank))


def _matmul(a: Tensor, b: Tensor, y: Tensor, axis: Axis) -> Iterator[AxisMap]:
    yield from _broadcasting([a, b], y, y.rank - 2)
    yield a.rank - 2, None, y.rank - 2
    yield None, b.rank - 1, y.rank - 1
    if axis.is_sequence and a.data is None and b.data is None:
        yield a.rank - 1, b.rank - 2, None
