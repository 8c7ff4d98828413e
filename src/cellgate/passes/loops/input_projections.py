"""The product of a cell's input, which may lie before its loop or inside it.

A cell can be recognised only with that product in the body. In a loop that stays a loop, the
product is better done outside, for all steps at once.
"""

from __future__ import annotations

import numpy as np

from ...graph import Tensor, compose, dims
from ...graph.layers import (
    UNBOUNDED,
    Dense,
    Elementwise,
    Layer,
    LayerNorm,
    Reshape,
    Slice,
    Transpose,
)
from ...graph.tensor import FLOAT32
from ..cells.affine import weight_rows
from ..cells.row_sources import RowSource
from ..editing import joined_parts, like
from ..rules.simplifier import Simplifier


def projection_of(b: Simplifier, x: Tensor) -> tuple[Tensor, list[tuple[str, Layer]]]:
    """Return the sequence that x is a projection of, and the named layers that project a step.

    Those are a product and perhaps a layer norm. Without them, the sequence is x itself.
    """
    layers: list[tuple[str, Layer]] = []
    x = _with_heads_merged(b, x) or x
    found = RowSource.of(b, x, LayerNorm)
    if found and RowSource.of(b, found.node.operands[0]):
        normalized, columns = found.moved_input(b)
        if np.array_equal(columns, np.arange(normalized.sizes[-1])):
            x, layers = normalized, [(found.node.name, found.node.layer)]
    if (found := RowSource.of(b, x)) and isinstance(dense := found.node.layer, Dense):
        x, rows = found.moved_input(b)
        weights, bias = (
            weight_rows(dense.weights, rows),
            dense.bias and weight_rows(dense.bias, rows),
        )
        layers.insert(0, (found.node.name, dense.replace(weights=weights, bias=bias)))
    return x, layers


def _with_heads_merged(b: Simplifier, x: Tensor) -> Tensor | None:
    """Return x with its last two axes as one, if they split a product into heads or gates."""
    node = b.producers.get(x)
    if x.rank < 3 or not node or not isinstance(layer := node.layer, Reshape | Slice | Transpose):
        return None
    source, merged = node.operands[0], (*x.shape[:-2], x.shape[-2] * x.shape[-1])
    if isinstance(layer, Reshape) and source.shape[-1:] == merged[-1:] and RowSource.of(b, source):
        return compose.reshape(b, source, merged)
    if source.shape[-2:] != x.shape[-2:] or not (whole := _with_heads_merged(b, source)):
        return None
    if isinstance(layer, Transpose):
        kept = layer.order[-2:] == (x.rank - 2, x.rank - 1)
        return compose.transpose(b, whole, layer.order[:-1]) if kept else None
    if isinstance(layer, Slice):
        cut = Slice(starts=layer.starts[:-1], counts=merged, steps=layer.steps[:-1])
        return b.one(cut, whole) if layer.steps[-2:] == (1, 1) else None
    return compose.reshape(b, whole, merged)


def by_parts(b: Simplifier, layer: Dense, x: Tensor) -> Tensor | None:
    """Rewrite W [x, h] as W1 x + W2 h, so that the product with x can leave the loop."""
    parts = joined_parts(b, x)
    if len(parts) == 1 or x.dtype != FLOAT32 or layer.weights.quantization:
        return None
    if not all(isinstance(part.shape[-1], int) for part in parts):
        return None
    terms, start = list[Tensor](), 0
    for part in parts:
        stop = start + dims.known(part.shape[-1])
        weights, bias = Tensor.of(layer.weights.array[:, start:stop]), None if terms else layer.bias
        product = layer.replace(weights=weights, bias=bias, bounds=UNBOUNDED)
        rows = like(b, part, x.like((*x.shape[:-1], stop - start)))
        terms.append(b.again(product, rows))
        start = stop
    total = terms[0]
    for term in terms[1:]:
        total = compose.apply(b, "add", total, term)
    return b.one(Elementwise(function="identity", bounds=layer.bounds), total)
