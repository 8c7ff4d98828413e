"""Finds signs that an exporter worked a constant out from the number of steps.

Such a constant would keep its value at every other length, so the length has to stay fixed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from ...graph import Graph, Node
from ...graph import layers as ly
from ...graph.tensor import FLOAT32
from .tracing import Tracing

_BY_ELEMENT = ly.Elementwise | ly.Convert | ly.OutputStage | ly.Movement | ly.Reshape


def depends_on_length(tracing: Tracing) -> bool:
    """Whether the graph of a solved tracing of time could be meant for that length alone."""
    graph, suspects = tracing.graph, {float(tracing.axis.length)}
    for node, link in tracing.nodes.items():
        layer = node.layer
        for source, *_, target in link.routes[0].ways:
            if source is None or not isinstance(n := node.operands[0].shape[source], int):
                continue
            suspects.add(n)
            if isinstance(layer, ly.Pad) and layer.widths[source] != (0, 0):
                if not _for_a_window(graph, node):
                    return True  # it may fill the steps up to some total
            elif target is None and isinstance(layer, ly.Reduce | ly.ArgMax | ly.MatMul):
                if _is_sum(node) and not _is_weighted_mean(tracing, node):
                    return True  # it may be a mean whose divisor has gone into weights or scales
                suspects.update(_corrections(n))
    suspects -= {0, 1}
    return any(_has_number(node, suspects) or _repeats(node, suspects) for node in graph.nodes)


def _repeats(node: Node, counts: set[float]) -> bool:
    """Whether it makes one of these numbers of copies, as an autoencoder does of its code."""
    if not isinstance(node.layer, ly.Broadcast):
        return False
    (x,), (y,) = node.operands, node.outputs
    before = (1,) * (y.rank - x.rank) + x.shape
    copies = [n for m, n in zip(before, y.shape, strict=True) if m == 1]
    return x.data is None and not counts.isdisjoint(copies)


def _corrections(n: int) -> tuple[float, ...]:
    """The last index, and what an unbiased variance or deviation is scaled by."""
    bessel = n / max(n - 1, 1)
    return n - 1, n**0.5, bessel, bessel**0.5


def _has_number(node: Node, numbers: set[float]) -> bool:
    """Whether an elementwise layer has one of the numbers, or its reciprocal, for an operand."""
    if not isinstance(node.layer, ly.Elementwise):
        return False
    wanted = [*numbers, *(1 / n for n in numbers)]
    for x in node.operands:
        if x.data is not None and x.data.size and (x.data == x.data.flat[0]).all():
            value = (x.real() if x.quantization else x.data).flat[0]
            # Loosely, since the constant may have been through float16.
            if np.isclose(abs(float(value)), wanted, rtol=1e-3, atol=0).any():
                return True
    return False


def _is_sum(node: Node) -> bool:
    """Of real numbers: one of plain integers counts something."""
    x, layer = node.operands[0], node.layer
    summing = isinstance(layer, ly.Reduce) and layer.function == "sum"
    return (summing or isinstance(layer, ly.MatMul)) and bool(x.dtype == FLOAT32 or x.quantization)


def _is_weighted_mean(tracing: Tracing, total: Node) -> bool:
    """Whether a softmax along time, or a division by another total, goes with a sum over time."""
    graph = tracing.graph

    def normalises(node: Node) -> bool:
        x, layer = node.operands[-1], node.layer
        if isinstance(layer, ly.Softmax):
            return x.rank - 1 in tracing.places(x)
        divides = isinstance(layer, ly.Elementwise) and layer.function == "divide"
        most = max(len(tracing.places(term)) for term in total.operands)
        return divides and x.data is None and len(tracing.places(x)) < most

    def makers(node: Node) -> Iterator[Node]:
        return filter(None, map(graph.producers.get, node.operands))

    near = (*_reached(total, makers), *_reached(total, lambda node: _readers(graph, node)))
    return any(node.operands and normalises(node) for node in near)


def _for_a_window(graph: Graph, pad: Node) -> bool:
    after = _reached(pad, lambda node: _readers(graph, node))
    ends = [node for node in after if not isinstance(node.layer, _BY_ELEMENT)]
    return bool(ends) and all(isinstance(node.layer, ly.Conv | ly.Pool) for node in ends)


def _readers(graph: Graph, node: Node) -> Iterable[Node]:
    return graph.consumers[node.outputs[0]]


def _reached(start: Node, neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """The layers that work by element on the way from a node, and the first others."""
    found, pending = set[Node](), [start]
    while pending:
        new = set(neighbours(pending.pop())) - found
        found |= new
        pending += (node for node in new if isinstance(node.layer, _BY_ELEMENT))
    return found
