"""Helpers that match patterns in a graph and replace parts of it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np

from ..graph import Array, Graph, GraphBuilder, Node, Tensor, compose
from ..graph.layers import (
    UNBOUNDED,
    Broadcast,
    Concat,
    Elementwise,
    Layer,
    Recurrent,
    Reshape,
    Transpose,
)
from ..graph.tensor import FLOAT32
from .folding import FoldingBuilder

WIDEST_ROW = 2**20  # wider cells and norms are not matched, since a file can declare any width

L = TypeVar("L", bound=Layer)


class Editor(FoldingBuilder):
    """A builder that knows how each tensor was made. Names are made unique only at the end."""

    def __init__(self, graph: Graph | None = None) -> None:
        super().__init__()
        if graph:
            self.producers.update(graph.producers)

    def made_by(self, x: Tensor, kind: type[L]) -> L | None:
        """Return the layer that computed x, if it is of this kind."""
        node = self.producers.get(x)
        return node.layer if node and isinstance(node.layer, kind) else None

    def recurrent(self, x: Tensor, output: int) -> tuple[Node, Recurrent] | None:
        """Return the recurrent node and its layer, if x is that output of one."""
        node = self.producers.get(x)
        if node and isinstance(node.layer, Recurrent) and node.outputs[output] is x:
            return node, node.layer
        return None

    def source(self, x: Tensor) -> Tensor:
        """Return the first input of the layer that computed x."""
        return self.producers[x].operands[0]

    def unreshaped(self, x: Tensor) -> Tensor:
        while self.made_by(x, Reshape):
            x = self.source(x)
        return x

    def untransposed(self, x: Tensor) -> tuple[Tensor, tuple[int, ...]]:
        """Return x before any transposition, and the order that its axes have in x."""
        turn = self.made_by(x, Transpose)
        return (self.source(x), turn.order) if turn else (x, tuple(range(x.rank)))

    def arguments(self, x: Tensor, function: str) -> tuple[Tensor, ...]:
        """Return the operands if this function, without clamp or quantization, produced x."""
        layer = self.made_by(x, Elementwise)
        if layer and (layer.function, layer.bounds, layer.output) == (function, UNBOUNDED, None):
            return self.producers[x].operands
        return ()

    def either_way(self, x: Tensor, function: str) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the two operands of a commutative function, in both orders."""
        arguments = self.arguments(x, function)
        return zip(arguments, reversed(arguments), strict=True)

    def fill(self, x: Tensor) -> Array | None:
        """Return the stored value if x is a constant, or a broadcast, of one value."""
        data = (self.source(x) if self.made_by(x, Broadcast) else x).data
        if data is None or not data.size or (data != data.flat[0]).any():
            return None
        return np.asarray(data.flat[0])

    def is_zero(self, x: Tensor) -> bool:
        return bool(self.fill(x) == x.zero_point)

    def spliced(self, graph: Graph, new: Mapping[Tensor, Tensor]) -> Graph:
        """Replace some of the graph's tensors by others of the same shape, old or newly built."""
        if not new:
            return graph

        def current(x: Tensor) -> Tensor:
            while x in new:
                x = new[x]
            return x

        nodes = {
            y: dataclasses.replace(node, inputs=tuple(x and current(x) for x in node.inputs))
            for node in (*graph.nodes, *self.nodes)
            for y in node.outputs[:1]
        }
        wanted = [current(y) for node in graph.nodes for y in node.outputs]
        result = dataclasses.replace(
            graph,
            outputs=tuple(map(current, graph.outputs)),
            variables=tuple(
                dataclasses.replace(v, written=current(v.written)) for v in graph.variables
            ),
        )
        producers = {y: node for node in nodes.values() for y in node.outputs}
        ordered = ancestors([*wanted, *result.results], producers)
        return dataclasses.replace(result, nodes=ordered).pruned()

    def _unique(self, name: str) -> str:
        return name


def with_layers(graph: Graph, replacement: Callable[[Node], Layer | None]) -> Graph:
    """Give nodes other layers with the same outputs. A replacement of None keeps the layer."""
    nodes = (
        dataclasses.replace(node, layer=layer) if (layer := replacement(node)) else node
        for node in graph.nodes
    )
    return dataclasses.replace(graph, nodes=tuple(nodes))


def with_extra_outputs(graph: Graph, tensors: Sequence[Tensor]) -> Graph:
    """Append unnamed outputs, so that these tensors survive rewriting."""
    names = (*graph.output_names, *[""] * len(tensors))
    return dataclasses.replace(graph, outputs=(*graph.outputs, *tensors), output_names=names)


def without_extra_outputs(graph: Graph, count: int) -> Graph:
    """Drop the last `count` outputs, but not the nodes that compute them."""
    kept = len(graph.outputs) - count
    outputs, names = graph.outputs[:kept], graph.output_names[:kept]
    return dataclasses.replace(graph, outputs=outputs, output_names=names)


def with_unique_names(graph: Graph) -> Graph:
    """Number the nodes that share a name. The first of them keeps it."""
    names, seen = GraphBuilder(), set()
    names.reserve({node.name for node in graph.nodes})
    nodes = []
    for node in graph.nodes:
        name = names._unique(node.name) if node.name in seen else node.name
        nodes.append(dataclasses.replace(node, name=name))
        seen.add(name)
    return dataclasses.replace(graph, nodes=tuple(nodes))


def ancestors(
    results: Sequence[Tensor], producers: Mapping[Tensor, Node], given: Iterable[Tensor] = ()
) -> tuple[Node, ...]:
    """Return the nodes that compute the results from the `given` tensors, in running order."""
    ordered: dict[Node, None] = {}
    seen = set(given)
    pending: list[Tensor | Node] = list(reversed(results))
    while pending:
        item = pending.pop()
        if isinstance(item, Node):
            ordered[item] = None
        elif item not in seen and (node := producers.get(item)):
            seen.update(node.outputs)
            pending += (node, *reversed(node.operands))
    return tuple(ordered)


def dependencies(results: Sequence[Tensor], producers: Mapping[Tensor, Node]) -> set[Tensor]:
    """Return the results and every tensor that they are computed from."""
    return {*results, *(x for node in ancestors(results, producers) for x in node.operands)}


def dependents(
    graph: Graph,
    sources: Iterable[Tensor],
    through: Callable[[Node], Iterable[Tensor]] = lambda node: node.operands,
) -> set[Tensor]:
    """Return the sources and all that is computed from them, `through` these operands of a node."""
    found = set(sources)
    for node in graph.nodes:
        if not found.isdisjoint(through(node)):
            found.update(node.outputs)
    return found


def like(builder: GraphBuilder, x: Tensor, other: Tensor) -> Tensor:
    """Reshape x to the other tensor's shape."""
    return compose.reshape(builder, x, other.shape)


def channel_values(x: Tensor) -> Array | None:
    """Return the last axis of a float constant, if it is the same along all the other axes."""
    if x.data is None or x.dtype != FLOAT32 or not x.size:
        return None
    rows = x.data.reshape(-1, *x.sizes[-1:] or (1,))
    return rows[0] if (rows == rows[0]).all() else None


def readers(graph: Graph, x: Tensor) -> list[Node | None]:
    """Return the nodes that read x or a reshape of it, with None for a result of the graph."""
    found: list[Node | None] = [None] if x in graph.results else []
    for node in graph.consumers[x]:
        found += readers(graph, node.outputs[0]) if isinstance(node.layer, Reshape) else [node]
    return found


def joined_parts(b: Editor, x: Tensor) -> list[Tensor]:
    """Return the tensors that were concatenated on the last axis to make x, or else x itself."""
    joined = b.unreshaped(x)
    join = b.made_by(joined, Concat)
    if not join or join.axis != joined.rank - 1 or joined.shape[-1] != x.shape[-1]:
        return [x]
    return [piece for part in b.producers[joined].operands for piece in joined_parts(b, part)]
