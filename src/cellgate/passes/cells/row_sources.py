"""Finds the matrix product behind a tensor, through the layers that only move its rows.

Frameworks project a whole sequence before their loop, and slice each step out of the result. Moving
the product's input in the same way gives the input of that step.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...graph import Array, Node, Tensor
from ...graph.layers import Dense, Layer, Reshape, Slice, Transpose
from ...graph.tensor import FLOAT32
from ..editing import Editor
from ..rules.shapes import with_axis


class RowSource(NamedTuple):
    """A float layer that computes rows, and the layers that then move them, in running order."""

    node: Node
    moves: list[Node]

    @staticmethod
    def of(b: Editor, x: Tensor, kind: type[Layer] = Dense) -> RowSource | None:
        """Find the layer of this kind that computed the rows of x."""
        moves = []
        while (node := b.producers.get(x)) and not isinstance(node.layer, kind):
            if not _keeps_rows(node):
                return None
            moves.append(node)
            x = node.operands[0]
        return RowSource(node, moves[::-1]) if node and x.dtype == FLOAT32 else None

    def moved_input(self, b: Editor) -> tuple[Tensor, Array]:
        """Move the layer's input as its output was moved. Also return the columns left."""
        x, columns = self.node.operands[0], np.arange(self.node.outputs[0].sizes[-1])
        for move in self.moves:
            layer, last = move.layer, move.outputs[0].rank - 1
            if isinstance(layer, Slice):
                columns = columns[layer.starts[-1] :: layer.steps[-1]][: layer.counts[-1]]
                layer = Slice(
                    starts=with_axis(layer.starts, last, 0),
                    counts=with_axis(layer.counts, last, x.shape[-1]),
                    steps=(*layer.steps[:-1], 1),
                )
            elif isinstance(layer, Reshape):
                layer = layer.replace(shape=with_axis(layer.shape, last, x.shape[-1]))
            x = b.one(layer, x)
        return x, columns


def _keeps_rows(node: Node) -> bool:
    """Whether a layer leaves the last axis as it is, or takes known columns of it."""
    match layer := node.layer:
        case Slice():
            return all(isinstance(n, int) for n in (*layer.starts[-1:], *layer.counts[-1:]))
        case Transpose():
            return layer.order[-1] == len(layer.order) - 1
        case Reshape():
            return layer.shape[-1:] == node.operands[0].shape[-1:]
    return False
