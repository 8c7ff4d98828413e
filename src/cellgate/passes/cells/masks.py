"""A step whose results are used only where a mask is true becomes a step with that mask."""

from __future__ import annotations

from ...graph import Graph, Node, Tensor, compose
from ...graph.layers import Recurrent
from ..editing import Editor, like, readers


def absorb_masks(graph: Graph) -> Graph:
    b = Editor(graph)
    new: dict[Tensor, Tensor] = {}
    for node in graph.nodes:
        if isinstance(layer := node.layer, Recurrent) and node.operands[0].rank == 2:
            new |= _masked(b, graph, node, layer)
    return b.spliced(graph, new)


def _masked(b: Editor, graph: Graph, node: Node, layer: Recurrent) -> dict[Tensor, Tensor]:
    x, (*starts, valid), (y, *ends) = node.operands[0], layer.operands(node.inputs), node.outputs
    if valid or readers(graph, y):
        return {}
    masks, kept = set(), {}
    for i, (start, end) in enumerate(zip(starts, ends, strict=True)):
        for reader in readers(graph, end):
            choice = b.arguments(reader.outputs[0], "where") if reader else ()
            if not reader or not choice or b.unreshaped(choice[2]) in ends:
                return {}
            test, _, otherwise = choice
            by_row = test.size == x.shape[0] and test.shape[-1:] in ((), (1,))
            if not by_row or reader.outputs[0].shape[-1:] != end.shape[1:]:
                return {}
            if reader.outputs[0].size != end.size:
                return {}
            masks.add(b.unreshaped(test))
            stays = start and b.unreshaped(otherwise) is b.unreshaped(start)
            if stays or (b.is_zero(otherwise) and (not start or b.is_zero(start))):
                kept[reader.outputs[0]] = i
    if len(masks) != 1 or not kept:
        return {}
    mask = compose.reshape(b, masks.pop(), x.shape[:1])
    _, *held = b.add(layer.replace(hold_output=True), x, *starts, mask, name=node.name)
    return dict(zip(ends, held, strict=True)) | {z: like(b, held[i], z) for z, i in kept.items()}
