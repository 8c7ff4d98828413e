"""Evaluates the layers that have no state."""

import itertools
from collections.abc import Callable, Sequence
from types import UnionType

import numpy as np

from ..errors import InputError, UnsupportedError
from ..graph import Array, Node, layers
from ..graph.layers.movement import View
from ..lowering import pointwise
from ..lowering.fused import Fused, seen_through
from . import indexing, products, reductions
from .lanes import LANES


def run(node: Node, arrays: Sequence[Array]) -> list[Array]:
    """The outputs of any layer that is neither recurrent nor a loop."""
    if not any(y.size for y in node.outputs):
        return [np.zeros(y.sizes, y.dtype) for y in node.outputs]
    if isinstance(node.layer, layers.TopK):
        return indexing.top_k(node.layer, arrays[0])
    if isinstance(node.layer, Fused):
        return _fused(node, node.layer, arrays)
    for family, evaluate in _FAMILIES:
        if isinstance(node.layer, family):
            return [np.asarray(evaluate(node, *arrays), node.dtype)]
    raise UnsupportedError(f"layer {node.name!r}: a {node.kind} layer cannot be run as it is")


def _pointwise(node: Node, *arrays: Array) -> Array:
    if pointwise.refuses_nan(node) and np.isnan(arrays[0]).any():
        raise InputError(f"layer {node.name!r}: NaN cannot be quantized")
    return np.asarray(pointwise.lower(node)(LANES, *arrays))


def _fused(node: Node, layer: Fused, arrays: Sequence[Array]) -> list[Array]:
    """A backend's fused layer is met here when its inputs turn out to be constants."""
    values = {}
    inputs = zip(layer.sources, node.operands, arrays, layer.views, strict=True)
    for source, x, array, chain in inputs:
        seen = itertools.pairwise(seen_through(x, chain))
        for view, (before, after) in zip(chain, seen, strict=True):
            (array,) = run(Node(node.name, view, (before,), (after,)), [array])
        values[source] = array
    for member in layer.body:
        operands = (values[x] if x.data is None else x.data for x in member.operands)
        values[member.outputs[0]] = _pointwise(member, *operands)
    return [np.broadcast_to(values[y], node.outputs[0].sizes) for y in layer.results]


def _reshape(node: Node, x: Array) -> Array:
    return x.reshape(node.outputs[0].sizes)


def _move(node: Node, *arrays: Array) -> Array:
    assert isinstance(node.layer, layers.Movement)
    y = np.empty(node.outputs[0].sizes, node.dtype)
    for move in node.layer.moves(y.shape, *(x.shape for x in arrays)):
        if all(move.extents):
            source = _viewed(np.ravel(arrays[move.input]), move.source, move.extents)
            _viewed(y.reshape(-1), move.target, move.extents)[...] = source
    return y


def _viewed(flat: Array, view: View, extents: tuple[int, ...]) -> Array:
    strides = [s * flat.itemsize * (n > 1) for s, n in zip(view.strides, extents, strict=True)]
    return np.ndarray(extents, flat.dtype, flat, view.offset * flat.itemsize, strides)


_FAMILIES: tuple[tuple[type | UnionType, Callable[..., Array]], ...] = (
    (pointwise.Pointwise, _pointwise),
    (layers.Reshape, _reshape),
    (layers.Movement, _move),
    (layers.Dense, products.dense),
    (layers.Conv, products.conv),
    (layers.MatMul, products.matmul),
    (layers.Reduce, reductions.reduce),
    (layers.Pool, reductions.pool),
    (layers.Softmax | layers.LayerNorm, reductions.normalize),
    (layers.ArgMax, reductions.arg_max),
    (layers.CumulativeSum, reductions.cumulative_sum),
    (layers.Gather, indexing.gather),
    (layers.GatherElements, indexing.gather_elements),
    (layers.ScatterElements, indexing.scatter_elements),
)
