"""Finds the batch axes of each tensor in a loop's body, and traces elements through data movement.

`custom_cells` states a body as the equations of one row of the batch, so it needs to know which
elements make up a row, and which earlier elements they are copies of.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..graph import Array, Dim, Graph, Node, Tensor, dims
from ..graph import layers as ly
from .terms import need

_KINDS = ly.Elementwise | ly.Dense | ly.MatMul | ly.LayerNorm | ly.Reduce | ly.Reshape
_MOVES = ly.Reshape | ly.Slice | ly.Transpose | ly.Broadcast | ly.Concat
_LARGEST = 2**20  # elements in one row of a tensor


class Origin(NamedTuple):
    """The traced elements marked in `chosen` are copies of these `elements` of a tensor."""

    tensor: Tensor
    elements: Array
    chosen: Array


class BatchRows:
    """The batch axes of a body's tensors. Elements are numbered in row-major order within a row.

    Raises `NoCell` unless every layer is of a known kind and treats each row independently.
    """

    def __init__(self, body: Graph, batch: Dim) -> None:
        self.body, self.batch = body, batch
        self.axes = {x: self._find(x, 1) for x in body.inputs}  # those that make up the batch
        for node in body.nodes:
            need(isinstance(node.layer, _KINDS | _MOVES) and node.outputs[0].size != 0)
            self.axes[node.outputs[0]] = range(0) if batch == 1 else self._follow(node)

    def shape(self, x: Tensor) -> tuple[int, ...]:
        """Return the shape of one row, with length 1 on the axes of the batch."""
        shape = [1 if a in self.axes.get(x, ()) else n for a, n in enumerate(x.shape)]
        need(all(isinstance(n, int) for n in shape))
        need(math.prod(sizes := tuple(map(dims.known, shape))) <= _LARGEST)
        return sizes

    def numbered(self, x: Tensor) -> Array:
        return np.arange(math.prod(shape := self.shape(x))).reshape(shape)

    def broadcast(self, x: Tensor, y: Tensor) -> Array:
        """For each element of y, that of x which is broadcast to it."""
        return np.broadcast_to(self.numbered(x), self.shape(y)).ravel()

    def origins(self, x: Tensor, elements: Array) -> Iterator[Origin]:
        """The tensors that hold these elements before any layer only moves them."""
        node = self.body.producers.get(x)
        if not node or not isinstance(node.layer, _MOVES):
            yield Origin(x, elements, np.ones(len(elements), bool))
            return
        moved, start = self._moved(node)[elements], 0
        for part in node.operands:
            size = self.numbered(part).size
            inside, start = (start <= moved) & (moved < start + size), start + size
            for origin in self.origins(part, moved[inside] - start + size) if inside.any() else ():
                chosen = inside.copy()
                chosen[inside] = origin.chosen
                yield origin._replace(chosen=chosen)

    def _moved(self, node: Node) -> Array:
        """For each element of the output, its position in all the inputs, one after another."""
        layer, x, y = node.layer, node.operands[0], node.outputs[0]
        numbers = self.numbered(x)
        if isinstance(layer, ly.Slice):
            need(all(isinstance(start, int) for start in layer.starts))
            runs = zip(map(dims.known, layer.starts), self.shape(y), layer.steps, strict=True)
            numbers = numbers[np.ix_(*(start + step * np.arange(n) for start, n, step in runs))]
        elif isinstance(layer, ly.Transpose):
            numbers = numbers.transpose(layer.order)
        elif isinstance(layer, ly.Broadcast):
            numbers = self.broadcast(x, y)
        elif isinstance(layer, ly.Concat):
            parts = [self.numbered(part) for part in node.operands]
            starts = np.cumsum([0, *(part.size for part in parts)])
            numbers = np.concatenate([*map(np.add, parts, starts)], layer.axis)
        return numbers.ravel()

    def _find(self, x: Tensor, outer: Dim) -> range:
        """The axes of the batch, given how many elements lie outside them."""
        if self.batch == 1:
            return range(0)
        start = next(
            (a for a, n in enumerate(x.shape) if n != 1 and dims.product(x.shape[:a]) == outer),
            x.rank,
        )
        stops = (
            a for a in range(start, x.rank + 1) if dims.product(x.shape[start:a]) == self.batch
        )
        need(axes := range(start, next(stops, start)))
        return axes

    def _follow(self, node: Node) -> range:
        layer, y = node.layer, node.outputs[0]
        varying = [x for x in node.operands if x.data is None]
        need(varying)
        x, own = varying[0], self.axes[varying[0]]
        if isinstance(layer, ly.Reshape):
            return self._find(y, dims.product(x.shape[: own.start]))
        if isinstance(layer, ly.Transpose):
            axes = range(first := layer.order.index(own.start), first + len(own))
            need(layer.order[first : axes.stop] == tuple(own))
            return axes
        axes = range(own.start + y.rank - x.rank, own.stop + y.rank - x.rank)
        for other in node.operands:
            shift = y.rank - other.rank
            aligned = ((1,) * shift + other.shape)[axes.start : axes.stop]
            if other.data is None:
                need([a + shift for a in self.axes[other]] == list(axes))
                need(aligned == y.shape[axes.start : axes.stop])
            else:  # the last two axes of a matrix meet no row
                lengths = aligned[: y.rank - 2 - axes.start] if node.kind == "matmul" else aligned
                need(set(lengths) <= {1} and not isinstance(layer, ly.Concat))
        if isinstance(layer, ly.Dense | ly.MatMul | ly.LayerNorm):
            need(axes.stop < y.rank)
        if isinstance(layer, ly.Slice):
            need(all((layer.starts[a], layer.steps[a]) == (0, 1) for a in axes))
        return axes
