"""Rewrites positional embeddings of the form `table[:steps]`, so that they can stream."""

from __future__ import annotations

from collections.abc import Sequence

from ...graph import Graph, GraphBuilder, Node, Tensor, dims, rewrite
from ...graph import layers as ly
from ...graph.tensor import INT32
from ...passes.rules.shapes import with_axis
from .time_dims import TimeDims


def with_tables_indexed(graph: Graph, time: TimeDims) -> Graph:
    """Where `table[:steps]` meets a sequence, look up each step's row by its position instead.

    Past the table's end that is an error, as it is in the long call.
    """

    def indexed(b: GraphBuilder, x: Tensor, y: Tensor) -> Tensor | None:
        """Return the lookup that replaces x in the elementwise layer that computes y, if any."""
        node, axes = graph.producers.get(x), time.axes(y)
        if not node or not isinstance(layer := node.layer, ly.Slice) or len(axes) != 1:
            return None
        table, axis, steps = node.operands[0], axes[0] + x.rank - y.rank, y.shape[axes[0]]
        if table.data is None or axis < 0 or table.shape[axis] == 1:
            return None
        first = with_axis(table.shape, axis, dims.minimum(steps, table.shape[axis]))
        if (x.shape, set(layer.starts), set(layer.steps)) != (first, {0}, {1}):
            return None
        positions = b.one(ly.Range(count=steps, dtype=INT32), name=f"{node.name}.positions")
        return b.one(ly.Gather(axis=axis), table, positions, name=f"{node.name}.rows")

    def rule(
        b: GraphBuilder, node: Node, inputs: Sequence[Tensor | None]
    ) -> Sequence[Tensor] | None:
        if not isinstance(node.layer, ly.Elementwise):
            return None
        pairs = zip(node.operands, inputs, strict=True)
        operands = [indexed(b, old, node.outputs[0]) or new for old, new in pairs]
        return b.add(node.layer, *operands, name=node.name)

    slices = (node for node in graph.nodes if isinstance(node.layer, ly.Slice))
    if all(node.operands[0].data is None for node in slices):
        return graph
    return rewrite(graph, rule)
