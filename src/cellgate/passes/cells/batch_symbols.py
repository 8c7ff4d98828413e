"""Unifies the free axes that are one batch, though a file gives them different names or none.

A cell that is written out in operators only broadcasts its input against its state. It cannot be
recognised unless the two are known to have the same rows.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from ...graph import Dim, Graph, GraphBuilder, Node, Size, Tensor, dims, rewrite
from ...graph.layers import Concat, Elementwise
from ...graph.scan import Scan
from ...graph.tensor import FLOAT32


def with_unified_batch(graph: Graph) -> Graph | None:
    """Use one symbol for the rows of matrices that meet. Returns None if nothing changes."""
    groups: dict[Size, frozenset[Size]] = {}
    for equal in _equal_rows(graph):
        joined = equal.union(*(groups.get(n, ()) for n in equal))
        groups |= dict.fromkeys(joined, joined)
    names = {repr(n): first for n, group in groups.items() if n != (first := min(group, key=repr))}
    return _renamed(graph, names) if names else None


def _equal_rows(graph: Graph) -> Iterator[frozenset[Size]]:
    """Yield, for each layer that combines rows, the symbols that count its operands' rows."""
    for node in graph.nodes:
        layer, y = node.layer, node.outputs[0]
        if isinstance(layer, Scan):
            yield from _equal_rows(layer.body)
        elif y.dtype == FLOAT32 and (
            isinstance(layer, Elementwise)
            or (isinstance(layer, Concat) and layer.axis == y.rank - 1)
        ):
            rows = (dims.product(x.shape[:-1]) for x in node.operands if x.rank == y.rank)
            yield frozenset(n for n in rows if isinstance(n, Size) and n.symbol)


def _renamed(graph: Graph, names: Mapping[str, Dim]) -> Graph:
    def rename(n: Dim) -> Dim:
        return dims.substitute(n, names)

    def rule(b: GraphBuilder, node: Node, inputs: tuple[Tensor | None, ...]) -> Sequence[Tensor]:
        return b.add(node.layer.map_dims(rename), *inputs, name=node.name)

    new = {x: dataclasses.replace(x, shape=tuple(map(rename, x.shape))) for x in graph.sources}
    return rewrite(graph, rule, new)
