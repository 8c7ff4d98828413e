"""Recognises `out[:, t] = item` in a loop, which PyTorch exports as a scatter by a grid of indices.

A scatter would copy the whole of `out` in each trip. As an update of one slice, the loop analysis
can turn it into a stacked result.
"""

from __future__ import annotations

import numpy as np

from ...graph import Dim, Tensor, dims
from ...graph import layers as ly
from ..builders.shapes import ShapeBuilder
from ..movement import update_slice
from ..values import Value


def as_slice_update(data: Value, indices: Value, updates: Value) -> Value | None:
    """The result of a `ScatterND`, if it writes one step at a position that a counter decides.

    One component of the index tuples has to be that position, and each of the others has to run
    through its whole axis, in order.
    """
    b, node = data.builder, data.builder.producers.get(indices.tensor)
    joined = node and isinstance(node.layer, ly.Concat) and node.layer.axis == indices.rank - 1
    components = node.operands if node and joined else (indices.tensor,)
    if not b.depth or len(components) != indices.shape[-1]:
        return None
    positions = [_uniform_value(b, x) for x in components]
    moving = [k for k, n in enumerate(positions) if n and b.runtime_symbols & dims.symbols(n)]
    if len(moving) != 1 or (position := positions[moving[0]]) is None:
        return None
    axis = moving[0]
    others = [(x, data.shape[k], positions[k]) for k, x in enumerate(components) if k != axis]
    if any(n == 1 and value != 0 for _, n, value in others):
        return None
    grid = [(_counting_axis(b, x), n) for x, n, _ in others if n != 1]
    if grid != [(i, n) for i, n in enumerate(indices.shape[:-1]) if n != 1]:
        return None
    item = updates.reshape((*data.shape[:axis], 1, *data.shape[axis + 1 :]))
    start = position + dims.less(position, 0) * data.shape[axis]
    return data.composed(update_slice, item, [*[0] * axis, start])


def _uniform_value(b: ShapeBuilder, x: Tensor) -> Dim | None:
    """The value that every element of x has, if lengths and counters decide it."""
    known = b.dims_of(x)
    if known is not None and len(values := set(known.flat)) == 1:
        value: Dim = values.pop()
        return value
    node = b.producers.get(x)
    if node and isinstance(node.layer, ly.Broadcast | ly.Reshape):
        return _uniform_value(b, node.operands[0])
    if node and isinstance(node.layer, ly.Slice) and x.shape == (1,):  # from `t : t + 1`
        return node.layer.starts[0] if _counting_axis(b, node.operands[0]) == 0 else None
    return None


def _counting_axis(b: ShapeBuilder, x: Tensor) -> int | None:
    """The axis along which x is 0, 1, 2 and so on, if x is the same along all the others."""
    if x.data is not None:
        grids = enumerate(np.indices(x.sizes, sparse=True))
        return next((i for i, grid in grids if grid.size > 1 and (x.data == grid).all()), None)
    node = b.producers.get(x)
    if node and isinstance(node.layer, ly.Range):
        return 0
    if not node or not isinstance(node.layer, ly.Broadcast | ly.Reshape):
        return None
    source = node.operands[0]
    if (axis := _counting_axis(b, source)) is None:
        return None
    if isinstance(node.layer, ly.Broadcast):
        moved = axis + x.rank - source.rank
        return moved if x.shape[moved] == source.shape[axis] else None
    before, after = ([i for i, n in enumerate(t.shape) if n != 1] for t in (source, x))
    same = [source.shape[i] for i in before] == [x.shape[i] for i in after]
    return after[before.index(axis)] if same and axis in before else None
