"""What a slice along a fixed number of steps means, and what it becomes at another length.

Of 8 steps, `x[:6]` and `x[:-2]` are the same layer. Only its neighbours can tell which was written.
"""

from __future__ import annotations

import enum

from ...graph import Dim, Graph, Node
from ...graph import layers as ly
from ..rules.shapes import with_axis
from .axis_placement import AxisPlacement

_PER_ELEMENT = ly.Elementwise | ly.Convert | ly.OutputStage | ly.Movement | ly.Reshape


class SliceKind(enum.Enum):
    ALL = enum.auto()
    REVERSED = enum.auto()
    FIRST = enum.auto()
    LAST = enum.auto()
    CHOMP = enum.auto()  # drops what a window's trailing padding added, which makes it causal
    CROP = enum.auto()  # drops one end, and leaves as many steps as an input or a window has
    DELAY = enum.auto()  # drops the last steps, and is then padded or joined to something
    STRIDED = enum.auto()  # takes every nth step, from one end to the other
    AMBIGUOUS = enum.auto()


def slice_kind(placement: AxisPlacement, node: Node, layer: ly.Slice, axis: int) -> SliceKind:
    """Classify a slice whose input has the steps on this axis."""
    n, start = node.operands[0].shape[axis], layer.starts[axis]
    count, step = layer.counts[axis], layer.steps[axis]
    if count == n:
        return SliceKind.ALL if step > 0 else SliceKind.REVERSED
    if count == 1:
        return {0: SliceKind.FIRST, n - 1: SliceKind.LAST}.get(start, SliceKind.AMBIGUOUS)
    if step != 1:
        end_to_end = start in range(step) and count == (n - start - 1) // step + 1
        return SliceKind.STRIDED if end_to_end else SliceKind.AMBIGUOUS
    if start == 0 and _follows_padded_windows(placement, node, n - count):
        return SliceKind.CHOMP
    if start in (0, n - count) and count in _lengths(placement):
        return SliceKind.CROP
    if start == 0 and _is_only_padded(placement.graph, node):
        return SliceKind.DELAY
    return SliceKind.AMBIGUOUS


def resized_slice(layer: ly.Slice, axis: int, old: Dim, n: Dim) -> ly.Slice:
    """Return a slice that is not ambiguous, for an input of length n in place of `old`."""
    start, count, step = layer.starts[axis], layer.counts[axis], layer.steps[axis]
    if count == 1 != old:
        start = 0 if start == 0 else n - 1
    elif step < 0:
        start, count = n - 1, n
    else:
        count = n - old + count if step == 1 else (n - start - 1) // step + 1
    starts, counts = with_axis(layer.starts, axis, start), with_axis(layer.counts, axis, count)
    return layer.replace(starts=starts, counts=counts)


def _follows_padded_windows(placement: AxisPlacement, node: Node, padding: Dim) -> bool:
    """Whether a node's steps all come from windows of stride 1 with this much trailing padding."""
    windows = {
        (before.layer.strides[a - 1], before.layer.padding[a - 1][1])
        if isinstance(before.layer, ly.Conv | ly.Pool) and a
        else None
        for before in _nearest_producers(placement.graph, node)
        for a in placement.of(before.outputs[0])
    }
    return windows == {(1, padding)}


def _nearest_producers(graph: Graph, start: Node) -> set[Node]:
    """Return the nearest layers before a node that do not work element by element."""
    found, pending = set[Node](), [start]
    while pending:
        new = set(filter(None, map(graph.producers.get, pending.pop().operands))) - found
        found |= new
        pending += (node for node in new if isinstance(node.layer, _PER_ELEMENT))
    return {node for node in found if not isinstance(node.layer, _PER_ELEMENT)}


def _lengths(placement: AxisPlacement) -> set[Dim]:
    """Return the numbers of steps in the inputs and in the outputs of windows."""
    windows = (n.outputs[0] for n in placement.maps if isinstance(n.layer, ly.Conv | ly.Pool))
    tensors = (*placement.graph.inputs, *windows)
    return {x.shape[a] // placement.rows(x) for x in tensors for a in placement.of(x)}


def _is_only_padded(graph: Graph, node: Node) -> bool:
    (y,) = node.outputs
    padded = all(isinstance(after.layer, ly.Pad | ly.Concat) for after in graph.consumers[y])
    return padded and y not in graph.outputs
