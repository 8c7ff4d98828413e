"""Finds the free axes that are one batch, though the file gives them different names or none.

A recurrent cell that is spelled out only broadcasts its input against its state. Unless the two
are known to have the same rows, it cannot be recognised.
"""

from __future__ import annotations

from collections.abc import Iterator

from ...graph import Graph, Size, Tensor
from ...graph.layers import Dense, Elementwise, Reshape, Scan, Slice


def same_batches(graph: Graph) -> dict[str, str]:
    """For each axis that meets a cell's batch, the one name that they should all have."""
    groups: dict[str, frozenset[str]] = {}
    cells: set[str] = set()
    for names, is_gate_sum in _meetings(graph):
        joined = names.union(*(groups.get(name, ()) for name in names))
        groups |= dict.fromkeys(joined, joined)
        cells |= names if is_gate_sum else set()
    return {name: min(g) for name, g in groups.items() if name != min(g) and g & cells}


def _meetings(graph: Graph) -> Iterator[tuple[frozenset[str], bool]]:
    """The first axes of each elementwise layer's matrices, and whether it adds up a gate."""
    for node in graph.nodes:
        if isinstance(node.layer, Scan):
            yield from _meetings(node.layer.body)
        elif isinstance(node.layer, Elementwise):
            rows = (x.shape[0] for x in node.operands if x.rank == 2)
            names = frozenset(n.symbol.name for n in rows if isinstance(n, Size) and n.symbol)
            shapes = [dense.weights.sizes for x in node.operands if (dense := _product(graph, x))]
            gates = any(outputs in (3 * inputs, 4 * inputs) for outputs, inputs in shapes)
            yield names, node.layer.function == "add" and len(shapes) == 2 and gates


def _product(graph: Graph, x: Tensor) -> Dense | None:
    """The dense layer that x is a part of, perhaps with a bias."""
    for _ in range(4):
        node = graph.producers.get(x)
        if node is None:
            return None
        if isinstance(node.layer, Dense):
            return node.layer
        varying = [operand for operand in node.operands if operand.data is None]
        biased = isinstance(node.layer, Elementwise) and node.layer.function == "add"
        if len(varying) != 1 or not (biased or isinstance(node.layer, Slice | Reshape)):
            return None
        (x,) = varying
    return None
