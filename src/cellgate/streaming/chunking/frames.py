"""Streams a graph that takes exactly one step a call.

An axis of length 1 cannot be followed through reshapes, and need not be: every layer sees one
frame, and only a single-step recurrent layer or a window padded along such an axis sees others.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from ...errors import UnsupportedError
from ...graph import Graph, GraphBuilder, Node, Tensor, dims, rewrite
from ...graph import layers as ly
from ...passes.axes.recurrences import Recurrence, recurrences
from ...passes.editing import Editor, dependencies
from .contexts import Chunk, ContextBuilder, lowest
from .refusals import COUNTS_STEPS, LOOKS_AHEAD, NEEDS_ALL, RUNS_BACKWARD, cannot_stream


def single_steps(graph: Graph) -> list[Node]:
    """Return the recurrent layers that take one step."""
    return [each.node for each in recurrences(graph) if each.steps == 1]


def layers_across_frames(graph: Graph) -> list[Node]:
    """Return the layers that would see other frames in the long call."""
    old = Editor(graph)
    padding = [n for n in graph.nodes if _padded_unit_axes(n) or _joins_padding(old, n)]
    return single_steps(graph) + padding


def frame_graph(graph: Graph, watched: int = 0) -> tuple[Graph, frozenset[str]]:
    """Return the graph with a context for each causal window, and the carried layers' names."""
    stepping, old, builder = single_steps(graph), Editor(graph), ContextBuilder(graph)
    visible = dataclasses.replace(graph, outputs=graph.outputs[watched:])
    for each in recurrences(graph):
        if each.steps == 1:
            _check_recurrent(graph, each)

    def rule(_: GraphBuilder, node: Node, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        layer, (x, *rest) = node.layer, inputs or (None,)
        axes = _padded_unit_axes(node)
        if len(axes) > 1 or _joins_padding(old, node) or _upsamples(graph, node):
            raise cannot_stream(node.name, COUNTS_STEPS)
        if not (x and axes):
            return builder.add_as(node, layer, *inputs)
        return _with_context(builder, visible, node, x, axes[0], rest)

    return rewrite(graph, rule, builder=builder), frozenset(node.name for node in stepping)


def is_causal(graph: Graph) -> bool:
    """Whether the graph has a stream frame by frame."""
    try:
        frame_graph(graph)
    except UnsupportedError:
        return False
    return True


def _check_recurrent(graph: Graph, recurrence: Recurrence) -> None:
    """Check that a layer runs forward, and does not get its initial state from the frames."""
    node = recurrence.node
    if recurrence.reverse:
        raise cannot_stream(node.name, RUNS_BACKWARD)

    def inputs_behind(tensors: Sequence[Tensor]) -> set[Tensor]:
        return dependencies(tensors, graph.producers).intersection(graph.inputs)

    starts = inputs_behind(list(filter(None, recurrence.starts)))
    if starts and inputs_behind(node.operands) <= starts:
        raise cannot_stream(node.name, "starts from a state that is computed from the sequence")


def _padded_unit_axes(node: Node) -> list[int]:
    """Return the axes of length 1 along which a layer pads or strides."""
    layer = node.layer
    if not isinstance(layer, ly.Conv | ly.Pool | ly.Pad):
        return []
    if isinstance(layer, ly.Pad):
        moving = [axis for axis, pair in enumerate(layer.widths) if pair != (0, 0)]
    else:
        windows = enumerate(zip(layer.padding, layer.strides, strict=True), 1)
        moving = [axis for axis, window in windows if window != ((0, 0), 1)]
    return [axis for axis in moving if node.operands[0].shape[axis] == 1]


def _joins_padding(old: Editor, node: Node) -> bool:
    """Whether a layer joins constants or copies of a frame to an axis of length 1."""
    if not isinstance(layer := node.layer, ly.Concat) or node.outputs[0].rank < 3:
        return False
    varying = [x.shape[layer.axis] for x in set(node.operands) if old.fill(x) is None]
    return varying == [1] and len(node.operands) > 1


def _upsamples(graph: Graph, node: Node) -> bool:
    """Whether a layer repeats a frame as many times as a recurrent layer has steps."""
    repeats = isinstance(node.layer, ly.Broadcast | ly.Gather)
    if not repeats or (x := node.operands[0]).data is not None:
        return False
    copies = node.outputs[0].size // x.size
    return copies != 1 and any(each.steps == copies for each in recurrences(graph))


def _with_context(
    builder: ContextBuilder,
    graph: Graph,
    node: Node,
    x: Tensor,
    axis: int,
    rest: Sequence[Tensor | None],
) -> Sequence[Tensor]:
    """Add a padded layer, in which the frames before this one take the place of the padding."""
    layer, fill = node.layer, None
    if isinstance(layer, ly.Pad):
        (before, after), fill = layer.widths[axis], rest[0]
        causal = after == 0 and fill is not None and fill.data is not None
        causal = causal and _ends_in_one_frame(graph, node.outputs[0], before + 1)
        layer = layer.replace(widths=(*layer.widths[:axis], (0, 0), *layer.widths[axis + 1 :]))
    else:
        assert isinstance(layer, ly.Conv | ly.Pool)
        i = axis - 1
        before, after = layer.padding[i]
        if isinstance(layer, ly.Pool):
            fill = lowest(x)
        if layer.strides[i] != 1 or (isinstance(layer, ly.Pool) and layer.function == "mean"):
            raise cannot_stream(node.name, NEEDS_ALL)
        causal = before == (layer.extents[i] - 1) * layer.dilations[i]
        causal = causal and (
            after == 0 or _ends_in_one_frame(graph, node.outputs[0], after + 1, by_slice=True)
        )
        layer = layer.replace(padding=(*layer.padding[:i], (0, after), *layer.padding[axis:]))
    if not causal:
        raise cannot_stream(node.name, LOOKS_AHEAD)
    chunk = Chunk(x, axis, pad_before=dims.known(before), fill=fill)
    windows = builder.slide(node.name, chunk, chunk.pad_before + 1)
    return builder.add_as(node, layer, windows.x, *rest)


def _ends_in_one_frame(graph: Graph, x: Tensor, count: dims.Dim, by_slice: bool = False) -> bool:
    """Whether every reader of x brings its `count` frames back to one.

    A slice of the first frame does so. Unless `by_slice` is set, so does an unpadded window.
    """

    def reduces(node: Node) -> bool:
        layer, y = node.layer, node.outputs[0]
        if isinstance(layer, ly.Slice):
            cuts = zip(x.shape, layer.starts, layer.counts, strict=True)
            return (count, 0, 1) in cuts
        if isinstance(layer, ly.Conv | ly.Pool) and not by_slice:
            spans = zip(x.shape[1:], y.shape[1:], layer.padding, layer.strides, strict=False)
            return (count, 1, (0, 0), 1) in spans
        moves = isinstance(layer, ly.Transpose | ly.Reshape | ly.Convert | ly.Elementwise)
        return moves and y.size == x.size and _ends_in_one_frame(graph, y, count, by_slice)

    return x not in graph.outputs and all(map(reduces, graph.consumers[x]))
