"""Turns the body of a loop into a `Cell`, so that the loop gets the recurrent kernels.

That works if the rows of the batch never meet, all states have one size, and the body is made of
matrix products, elementwise functions and sums along a row. A kernel has a lane for each element of
the state. Going back from the results, each tensor is asked for the one element that each lane
needs. So slices, reshapes and transposes vanish, and only select the rows of the matrices.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..graph import Array, Dim, Node, Tensor, dims
from ..graph import layers as ly
from ..graph.layers.base import remembered
from ..graph.scan import Scan
from ..graph.tensor import BOOL, FLOAT32
from .batch_rows import BatchRows, Origin
from .matrix import Matrix, matrix
from .recurrence import CustomRecurrent, Recurrence
from .terms import NoCell, Terms, need, scheduled

_MOST_LAYERS = 200  # a larger kernel is slow to compile, and gains little over separate ones
_WIDEST_SPARSE = 96  # up to this state, a matrix for each head is faster as one with zeros
_BY_ROW = ("parts", "bias", "weight_zero", "scales")  # of a `Matrix`


class ExactScan(Scan):
    """A loop that has to round as its layers do outside one, and so never becomes a cell."""


@remembered
def as_recurrent(scan: Scan) -> CustomRecurrent | None:
    """A recurrent layer that equals the loop, or None if its body is no cell.

    The layer takes the sequence as [steps, batch, inputs], and each state as [batch, width].
    """
    body, (states, sequences, wholes) = scan.body, scan.groups(scan.body.inputs)
    if isinstance(scan, ExactScan):
        return None
    if not states or len(sequences) != 1 or wholes or len(body.outputs) > len(states) + 1:
        return None
    floats = all(x.dtype == FLOAT32 for x in (*body.inputs, *body.outputs))
    if scan.conditional or not floats or len(body.nodes) > _MOST_LAYERS:
        return None
    for count in reversed(range(states[0].rank)):  # of the leading axes that are the batch
        try:
            recurrence = _Body(scan, dims.product(states[0].shape[:count])).recurrence()
        except NoCell:
            continue
        return CustomRecurrent(recurrence=recurrence, time_major=True)
    return None


class _Body:
    """Translates the tensors of a loop's body into `Terms`, and collects its matrices."""

    def __init__(self, scan: Scan, batch: Dim) -> None:
        self.body, self.rows, self.terms = scan.body, BatchRows(scan.body, batch), Terms()
        *states, self.step_input = scan.body.inputs
        self.states = dict(zip(states, scan.state_names, strict=True))
        self.lanes = self.rows.numbered(states[0]).ravel()
        self.blocks: defaultdict[int | None, list[Matrix]] = defaultdict(list)  # by their source
        self.constants: dict[str, Array] = {}
        self._known: dict[tuple[Any, ...], int] = {}

    def recurrence(self) -> Recurrence:
        width = len(self.lanes)
        for y in (*self.body.inputs, *self.body.outputs):  # have their rows first
            need(dims.product(y.shape[: self.rows.axes.get(y, range(0)).start]) == 1)
        results = list(map(self.whole, self.body.outputs))
        need(width > 1 and None in self.blocks and len(self.blocks) > 1)
        counts = {source: len(blocks) for source, blocks in self.blocks.items()}
        cell, sources = scheduled(self.terms, list(self.states.values()), results, counts)
        first, *rest = (_stacked(self.blocks[source]) for source in (None, *sources))
        widths: Any = {"cells": width, "outputs": width}
        return Recurrence(cell, widths, first, tuple(rest), self.constants)

    def whole(self, x: Tensor) -> int:
        """The term of a tensor that has an element for each lane."""
        need(self.rows.numbered(x).size == len(self.lanes))
        need(not self.terms[term := self.term(x, self.lanes)].scalar)
        return term

    def term(self, x: Tensor, elements: Array) -> int:
        """The term that has, in lane i, element `elements[i]` of x."""
        origins = list(self.rows.origins(x, elements))
        key = tuple((x, at.tobytes(), chosen.tobytes()) for x, at, chosen in origins)
        if key not in self._known:
            self._known[key] = self.translated(origins)
        return self._known[key]

    def translated(self, origins: Sequence[Origin]) -> int:
        (x, elements, _), nodes = origins[0], [self.body.producers.get(o.tensor) for o in origins]
        if all(node and isinstance(node.layer, ly.Dense | ly.MatMul) for node in nodes):
            return self.product(origins)
        need(len(origins) == 1 and x.dtype in (FLOAT32, BOOL))
        if x.data is not None:
            need(x.dtype == FLOAT32)
            return self.constant(x.data.ravel()[elements])
        if not (node := nodes[0]):
            need(x in self.states and np.array_equal(elements, self.lanes))
            return self.terms.read("get", self.states[x])
        match layer := node.layer:
            case ly.Elementwise():
                operands = (
                    self.term(a, self.rows.broadcast(a, x)[elements]) for a in node.operands
                )
                return self.clamped(self.terms.apply(layer.function, *operands), layer.bounds)
            case ly.Reduce(function="sum" | "mean"):
                (source,) = node.operands
                added = self.rows.broadcast(x, source) == _only(elements)
                return self.total(self.in_blocks(source, np.flatnonzero(added)), layer.function)
            case ly.LayerNorm():
                return self.normalized(layer, node.operands[0], elements)
        raise NoCell

    def constant(self, values: Array | float) -> int:
        array = np.atleast_1d(np.asarray(values, FLOAT32))
        name, uniform = f"constant {len(self.constants)}", len(np.unique(array.view("u4"))) == 1
        self.constants[name] = np.array(array[0] if uniform else array)
        return self.terms.read("constant", name, scalar=uniform)

    def clamped(self, term: int, bounds: ly.Bounds) -> int:
        for function, bound in zip(("maximum", "minimum"), bounds, strict=True):
            if math.isfinite(bound):
                term = self.terms.apply(function, term, self.constant(bound))
        return term

    def in_blocks(self, x: Tensor, elements: Array) -> list[int]:
        """One term for each run of as many elements as there are lanes."""
        need(len(elements) % len(self.lanes) == 0)
        return [self.term(x, block) for block in elements.reshape(-1, len(self.lanes))]

    def total(self, blocks: Sequence[int], function: str) -> int:
        """The sum or the mean of these terms, over all lanes."""
        apply, key = self.terms.apply, (function, *blocks)
        if key not in self._known:
            total = apply("sum", functools.reduce(functools.partial(apply, "add"), blocks))
            if function == "mean":
                total = apply("multiply", total, self.constant(1 / (len(blocks) * len(self.lanes))))
            self._known[key] = total
        return self._known[key]

    def normalized(self, layer: ly.LayerNorm, x: Tensor, elements: Array) -> int:
        need(layer.weights.data is not None and layer.bias.data is not None)
        apply, n = self.terms.apply, layer.weights.sizes[0]
        blocks = self.in_blocks(x, _only(elements // n) * n + np.arange(n))
        mean = self.total(blocks, "mean")
        centred = [apply("subtract", block, mean) for block in blocks]
        variance = self.total([apply("multiply", term, term) for term in centred], "mean")
        if (key := (layer, variance)) not in self._known:
            self._known[key] = apply("rsqrt", apply("add", variance, self.constant(layer.epsilon)))
        scaled = apply(
            "multiply", apply("subtract", self.term(x, elements), mean), self._known[key]
        )
        weights, bias = (self.constant(p.array[elements % n]) for p in (layer.weights, layer.bias))
        return apply("add", apply("multiply", scaled, weights), bias)

    def product(self, origins: Sequence[Origin]) -> int:
        """One block of a product, whose lanes may come from several layers with the same source."""
        nodes = [self.body.producers[origin.tensor] for origin in origins]
        parts = [self.matrix_rows(n, o.elements) for n, o in zip(nodes, origins, strict=True)]
        bounds = {getattr(node.layer, "bounds", ly.UNBOUNDED) for node in nodes}
        need(len(bounds) == len({x for x, _ in parts}) == 1)
        x, lanes = parts[0][0], np.concatenate([np.flatnonzero(o.chosen) for o in origins])
        joined = _stacked([rows for _, rows in parts], axis=1)
        source = None if x is self.step_input else self.whole(x)
        self.blocks[source].append(_selected(joined, np.argsort(lanes)))
        return self.clamped(self.terms.product(source, len(self.blocks[source]) - 1), bounds.pop())

    def matrix_rows(self, node: Node, elements: Array) -> tuple[Tensor, Matrix]:
        """The tensor that a layer multiplies, and the rows over all of it for these elements."""
        layer, x, (y,) = node.layer, node.operands[0], node.outputs
        *outer, columns = self.rows.shape(y)
        need(x.data is None and y.dtype == FLOAT32)
        inputs = np.broadcast_to(self.rows.numbered(x), (*outer, x.sizes[-1]))
        inputs = inputs.reshape(-1, x.sizes[-1])[elements // columns]
        if isinstance(layer, ly.Dense):
            need(all(p.data is not None for _, p in layer.parameters()))
            whole = matrix(FLOAT32, [layer.weights], [layer.bias], symmetric=layer.symmetric)
            rows = _selected(whole, elements % columns)
        else:
            need((data := node.operands[1].data) is not None)
            each = np.expand_dims(np.swapaxes(np.asarray(data), -1, -2), -3)
            each = np.broadcast_to(each, (*outer, columns, x.sizes[-1]))
            rows = matrix(FLOAT32, [Tensor.of(each[np.unravel_index(elements, (*outer, columns))])])
        distinct, inverse = np.unique(inputs, return_inverse=True)
        origin, *others = self.rows.origins(x, distinct)
        depth = self.rows.numbered(origin.tensor).size
        need(not others and len(np.unique(origin.elements)) == len(distinct))
        sparse = depth != x.sizes[-1]
        need(not sparse or (depth <= _WIDEST_SPARSE and not rows.form.integer))
        weights = np.zeros((len(elements), depth), rows.weights.dtype)
        np.put_along_axis(
            weights, origin.elements[inverse].reshape(inputs.shape), rows.weights[0], 1
        )
        return origin.tensor, dataclasses.replace(rows, parts=weights[None])


def _only(numbers: Array) -> int:
    """The one value that all the numbers need to have."""
    need((numbers == numbers[0]).all())
    return int(numbers[0])


def _selected(whole: Matrix, rows: Array) -> Matrix:
    chosen: Any = {name: getattr(whole, name)[0][rows][None] for name in _BY_ROW}
    return dataclasses.replace(whole, **chosen)


def _stacked(parts: Sequence[Matrix], axis: int = 0) -> Matrix:
    """Join matrices as further targets, or on axis 1 as further rows."""
    need(len({part.form for part in parts}) == 1)
    joined: Any = {
        name: np.concatenate([getattr(p, name) for p in parts], axis) for name in _BY_ROW
    }
    return dataclasses.replace(parts[0], **joined)
