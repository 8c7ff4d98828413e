"""Folds `where(mask, new state, old state)` into the step that computes the new state."""

from __future__ import annotations

from collections.abc import Sequence

from ...graph import Graph, Node, Tensor, compose
from ...graph.layers import Recurrent
from ..editing import Editor, like, readers


def absorb_masks(graph: Graph) -> Graph:
    """Give a mask to each step whose results are read only where that mask is true."""
    b = Editor(graph)
    new: dict[Tensor, Tensor] = {}
    for node in graph.nodes:
        if isinstance(layer := node.layer, Recurrent) and node.operands[0].rank == 2:
            new |= _masked(b, graph, node, layer)
    return b.spliced(graph, new)


def _masked(b: Editor, graph: Graph, node: Node, layer: Recurrent) -> dict[Tensor, Tensor]:
    """Add the masked step, and map the tensors that it replaces. The map is empty for no match."""
    x, (*starts, valid), (y, *ends) = node.operands[0], layer.operands(node.inputs), node.outputs
    if valid or readers(graph, y):
        return {}
    masks, kept = set(), {}
    for i, (start, end) in enumerate(zip(starts, ends, strict=True)):
        for reader in readers(graph, end):
            if not reader or not (selection := _selection(b, reader, ends, end)):
                return {}
            test, inverted, otherwise = selection
            masks.add((test, inverted))
            stays = start and b.unreshaped(otherwise) is b.unreshaped(start)
            if stays or (b.is_zero(otherwise) and (not start or b.is_zero(start))):
                kept[reader.outputs[0]] = i
    if len(masks) != 1 or not kept:
        return {}
    test, inverted = masks.pop()
    mask = compose.reshape(b, compose.apply(b, "not", test) if inverted else test, x.shape[:1])
    _, *held = b.add(layer.replace(hold_output=True), x, *starts, mask, name=node.name)
    return dict(zip(ends, held, strict=True)) | {z: like(b, held[i], z) for z, i in kept.items()}


def _selection(
    b: Editor, reader: Node, ends: Sequence[Tensor], end: Tensor
) -> tuple[Tensor, bool, Tensor] | None:
    """Match a `where` that selects rows of a new state.

    Returns its condition, whether false selects those rows, and its other operand.
    """
    y = reader.outputs[0]
    if not (operands := b.arguments(y, "where")):
        return None
    test, *values = operands
    new = [b.unreshaped(value) in ends for value in values]
    by_row = test.size == end.shape[0] and test.shape[-1:] in ((), (1,))
    if sum(new) != 1 or not by_row or (y.size, y.shape[-1:]) != (end.size, end.shape[1:]):
        return None
    return b.unreshaped(test), new[1], values[new[0]]
