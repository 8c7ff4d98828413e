"""Rebuilds a graph with a traced axis of any length."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from ...graph import Dim, Graph, GraphBuilder, Node, Tensor, compose, dims, rewrite
from ...graph.layers import Broadcast, Conv, Layer, Pool, Reshape, Slice
from ..editing import Editor
from ..rules.shapes import with_axis
from .tracing import Tracing


def freed(tracing: Tracing) -> Graph:
    graph, usual = tracing.graph, tracing.axis.length
    sources = [*graph.inputs, *(v.read for v in graph.variables)]
    places = {x: a for x in sources if (a := tracing.place(x)) is not None}
    first, axis = next(iter(places.items()))
    length = dims.free(f"{first.name}[{axis}]", usual)
    new = {
        x: dataclasses.replace(x, shape=with_axis(x.shape, a, length)) for x, a in places.items()
    }

    def rule(
        b: GraphBuilder, node: Node, inputs: tuple[Tensor | None, ...]
    ) -> Sequence[Tensor] | None:
        (way,) = tracing.nodes[node].ways
        if all(a is None for a in way):
            return None
        layer, y, given = node.layer, node.outputs[0], list(filter(None, inputs))
        varying = [
            (x, a) for x, a in zip(given, way, strict=False) if a is not None and x.data is None
        ]
        n = next((x.shape[a] for x, a in varying), None)
        if isinstance(layer, Broadcast | Reshape) and (target := way[-1]) is not None:
            n = n if n and tracing.axis.time else y.shape[target] // usual * length
            if isinstance(layer, Reshape):
                return [_reshaped(b, node, layer, given[0], way[0] or 0, target, n)]
            layer = layer.replace(shape=with_axis(layer.shape, target, n))
        assert n is not None
        if (a := way[0]) is not None:
            layer = _resized(layer, node.operands[0].shape[a], a, n)
        stretched = iter([_stretched(b, x, a, n) for x, a in zip(given, way, strict=False)])
        return b.add(layer, *(x and next(stretched) for x in inputs), name=node.name)

    variables = tuple(
        dataclasses.replace(v, initial=v.initial.take([0], places[v.read]))
        if v.read in places
        else v
        for v in graph.variables
    )
    return rewrite(dataclasses.replace(graph, variables=variables), rule, new, Editor())


def _stretched(b: GraphBuilder, x: Tensor, axis: int | None, n: Dim) -> Tensor:
    """A constant that is the same all along the axis follows its length."""
    if axis is None or x.data is None:
        return x
    return compose.broadcast_to(b, compose.take_run(b, x, axis, 0, 1), with_axis(x.shape, axis, n))


def _reshaped(
    b: GraphBuilder, node: Node, layer: Reshape, x: Tensor, source: int, target: int, n: Dim
) -> Tensor:
    shape = with_axis(layer.shape, target, n)
    if dims.product(x.shape[:source]) == dims.product(shape[:target]):
        return b.one(layer.replace(shape=shape), x, name=node.name)
    # At length 1 the axis moved for nothing. Now that is a transposition.
    rest = (*shape[:target], *shape[target + 1 :])
    rows = compose.reshape(b, compose.move_axis(b, x, source, 0), (n, *rest))
    return compose.move_axis(b, rows, 0, target)


def _resized(layer: Layer, old: Dim, axis: int, n: Dim) -> Layer:
    """The layer for an input whose axis has length n, not `old`."""
    if isinstance(layer, Slice):
        start = 0 if layer.starts[axis] == 0 else n - 1
        count = n if layer.counts[axis] == old else 1
        starts, counts = with_axis(layer.starts, axis, start), with_axis(layer.counts, axis, count)
        return layer.replace(starts=starts, counts=counts)
    if isinstance(layer, Conv | Pool) and axis and layer.padding_rule == "same":
        padding, i = list(layer.padding), axis - 1
        padding[i] = compose.same_padding(n, layer.extents[i], layer.strides[i], layer.dilations[i])
        return layer.replace(padding=padding)
    return layer
