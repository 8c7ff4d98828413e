"""Gives a graph of a fixed number of steps a symbolic one, which defines its long call."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ...errors import ModelError, UnsupportedError
from ...graph import Graph, Node, Tensor
from ...graph import layers as ly
from ...graph.scan import Scan
from ...passes.axes.axis_maps import AxisMap, scan_map
from ...passes.axes.axis_placement import AxisPlacement
from ...passes.axes.resizing import freed
from ...passes.axes.slices import SliceKind, slice_kind
from ...passes.axes.usage import AxisUsage, is_pointwise, joint_placement
from ...passes.editing import with_unique_names
from .refusals import COUNTS_STEPS, NEEDS_ALL, cannot_stream

_UNROLLED = 'begins a loop that is unrolled at one length (free="steps" may keep it a loop)'
_EITHER_END = "takes a part of a fixed number of steps, which could be counted from either end"

# Unless the user has said that an axis is steps, `x[:, 0]` is as likely to choose a channel.
_UNCLEAR_SLICES = {
    SliceKind.AMBIGUOUS: _EITHER_END,
    SliceKind.FIRST: _EITHER_END,
    SliceKind.REVERSED: NEEDS_ALL,
}


def with_symbolic_steps(graph: Graph, usages: Sequence[AxisUsage]) -> Graph:
    """Free these axes of the inputs. Raises `UnsupportedError` if a layer needs their length."""
    placement = joint_placement(graph, usages)
    blocked = {node for usage in usages for node in usage.blocked}
    unrolled = any(usage.unrolled for usage in usages)
    for node in graph.nodes:
        if node in blocked:
            raise cannot_stream(node.name, NEEDS_ALL)
        for axis_map in placement.maps.get(node, ()):
            for reason in _obstacles(placement, node, axis_map):
                raise cannot_stream(node.name, _UNROLLED if unrolled else reason)
    try:
        # The long call has a whole number of chunks, so "same" padding stays as it is.
        return with_unique_names(freed(placement, keep_padding=True))
    except ModelError as error:
        raise UnsupportedError(f"the model cannot stream: {error}") from None


def _obstacles(placement: AxisPlacement, node: Node, axis_map: AxisMap) -> Iterator[str]:
    """Yield the reasons why a layer that the steps pass has no clear meaning for more of them."""
    layer, x, axis = node.layer, node.operands[0], axis_map[0]
    merged = placement.rows(x) != 1
    match layer:
        case ly.Slice() if axis is not None:
            kind = slice_kind(placement, node, layer, axis)
            if kind in _UNCLEAR_SLICES or (merged and kind != SliceKind.ALL):
                yield _UNCLEAR_SLICES.get(kind, _EITHER_END)
        case ly.Conv() | ly.Pool() if axis and not is_pointwise(layer, axis):
            # A pool that covers all the steps would cover all of them at any length.
            is_global = isinstance(layer, ly.Pool) and layer.extents[axis - 1] == x.shape[axis]
            if is_global or merged or layer.padding_rule == "other":
                yield NEEDS_ALL
        case ly.Reduce(function="sum" | "product") if axis_map[1] is None:
            yield NEEDS_ALL  # a divisor for this length may have gone into weights or scales
        case Scan() if axis_map != scan_map(node, layer):
            yield "is a loop that has the steps as rows"
    for operand, a in zip(node.operands, axis_map, strict=False):
        computed = operand.data is None and not placement.of(operand)
        if a is not None and computed and not _is_repeated(placement.graph, operand, a):
            yield COUNTS_STEPS


def _is_repeated(graph: Graph, x: Tensor, axis: int) -> bool:
    """Whether a tensor that does not come from the steps is the same at each of them."""
    node = graph.producers.get(x)
    source = node.operands[0] if node and isinstance(node.layer, ly.Broadcast) else x
    return ((1,) * x.rank + source.shape)[axis - x.rank] == 1
