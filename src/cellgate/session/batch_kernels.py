"""Chooses kernels for a batch of chunks that give each chunk the bits that it has alone.

A session prepares a layer once, for the shapes that the model declares. The graph of a batch has
other shapes, for which a backend might choose a kernel that adds floats in another order.
"""

from __future__ import annotations

import dataclasses

from ..graph import Graph, Node, Size
from ..graph.layers import Conv, Dense, LayerNorm, Recurrent, Reduce, Reshape, Softmax, Weighted
from ..graph.scan import Scan, nested_nodes
from ..graph.tensor import FLOAT32
from .program import Program

# The axes of the input whose lengths choose between kernels that round differently.
_DECIDING_AXES: dict[type, slice] = {
    Conv: slice(1, -1),
    LayerNorm: slice(-1, None),
    Softmax: slice(-1, None),
    Reduce: slice(None),
}


def prepared_for_batches(graph: Graph, single: Program) -> Graph | None:
    """The batch's graph as the backend runs it. None if the chunks should run one by one.

    `single` is the program for one chunk, whose nodes have the same names.
    """
    devices = single.devices
    graph = devices.optimized(dataclasses.replace(graph, nodes=tuple(map(_renewed, graph.nodes))))
    if (
        not devices.replays
    ):  # only the CPU promises the same bits, and has a loop over single chunks
        return graph
    originals = {node.name: node for node in nested_nodes(single.graph.nodes)}
    loops = [node for node in graph.nodes if isinstance(node.layer, Scan)]
    if any(_depends_on_lengths(originals.get(node.name)) for node in nested_nodes(loops)):
        return None  # a loop prepares its body afresh
    if any(map(_has_product, nested_nodes(loops))) and not any(map(_has_product, graph.nodes)):
        return None  # one cycle of state runs through all the products, so none takes more rows
    for node in graph.nodes:
        if isinstance(node.layer, Reduce) and node.dtype == FLOAT32:
            original = originals.get(node.name)
            if not original or original not in single.graph.nodes or original.kind != node.kind:
                return None
            devices.reuse(node, original)
    return graph


def _renewed(node: Node) -> Node:
    """These layers round alike in all their kernels, so a copy may get those for many rows."""
    layer = node.layer
    integer = isinstance(layer, Conv) and layer.weights.dtype.kind != "f"
    if integer or isinstance(layer, Dense | Recurrent):
        return dataclasses.replace(node, layer=layer.replace())
    return node


def _depends_on_lengths(node: Node | None) -> bool:
    """Whether a layer's rounding might change if it were prepared with its free lengths fixed."""
    if not node or node.dtype != FLOAT32 or type(node.layer) not in _DECIDING_AXES:
        return False
    return any(
        isinstance(n, Size) for n in node.operands[0].shape[_DECIDING_AXES[type(node.layer)]]
    )


def _has_product(node: Node) -> bool:
    """A loop of one recurrent layer counts, since it runs as that layer."""
    if isinstance(node.layer, Scan):
        body = [inner for inner in node.layer.body.nodes if not isinstance(inner.layer, Reshape)]
        return len(body) == 1 and isinstance(body[0].layer, Recurrent)
    return isinstance(node.layer, Weighted | Recurrent)
