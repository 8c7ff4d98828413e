"""The layers that combine elements along axes or in windows, with NumPy."""

import functools
import math

import numpy as np
from numpy.typing import DTypeLike

from ..arithmetic.norms import Each, NormRow
from ..arithmetic.reductions import Combine, neutral
from ..graph import Array, Node
from ..graph.layers import ArgMax, CumulativeSum, Reduce
from ..lowering import norms, reductions
from .lanes import LANES
from .windows import taps

_UFUNCS: dict[Combine, np.ufunc] = {
    "sum": np.add,
    "product": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}


def _total(combine: Combine, x: Array, axes: tuple[int, ...]) -> Array:
    wide = np.float64 if x.dtype.kind == "f" else x.dtype
    first = neutral(combine, x.dtype)
    return np.asarray(_UFUNCS[combine].reduce(x, axes, wide, keepdims=True, initial=first), x.dtype)


def reduce(node: Node, x: Array) -> Array:
    assert isinstance(node.layer, Reduce)
    fold, axes = reductions.lower(node), node.layer.axes
    total = _total(fold.combine, np.asarray(fold.read(LANES, x)), axes)
    return np.asarray(fold.finish(LANES, total, np.int64(math.prod(x.shape[a] for a in axes))))


def pool(node: Node, x: Array) -> Array:
    fold = reductions.lower(node)
    first = neutral(fold.combine, np.dtype(fold.dtype))
    seen = taps(node, fold.read(LANES, x), first, every=False)
    total = functools.reduce(
        _UFUNCS[fold.combine], seen, np.full(node.outputs[0].sizes, first, fold.dtype)
    )
    count = sum(taps(node, np.ones((1, *x.shape[1:-1], 1), np.int64), 0, every=False), np.int64(0))
    return np.asarray(fold.finish(LANES, total, count))


def normalize(node: Node, x: Array) -> Array:
    """Softmax or layer norm."""

    def fold(combine: Combine, dtype: DTypeLike, term: Each) -> Array:
        return _total(combine, term(x), (-1,))

    def replace(term: Each) -> Array:
        nonlocal x
        x = term(x)
        return _total("sum", x, (-1,))

    formula, vectors = norms.lower(node)
    each = formula(LANES, NormRow(x.shape[-1], fold, replace))
    return np.asarray(each(x, *vectors))


def arg_max(node: Node, x: Array) -> Array:
    """NaN counts as both the largest and the smallest value, as in NumPy."""
    layer = node.layer
    assert isinstance(layer, ArgMax)
    find = np.argmin if layer.smallest else np.argmax
    index: Array = find(np.flip(x, layer.axis) if layer.last else x, layer.axis, keepdims=True)
    return x.shape[layer.axis] - 1 - index if layer.last else index


def cumulative_sum(node: Node, x: Array) -> Array:
    assert isinstance(node.layer, CumulativeSum)
    return np.cumsum(x, node.layer.axis, x.dtype)
