"""NumPy's subscripts, for reading and for writing."""

from __future__ import annotations

from typing import Any

from ..errors import UnsupportedError
from ..graph import Size, dims
from ..graph.layers import ScatterElements
from ..graph.tensor import BOOL, UINT8
from .builders import specializations
from .values import Value, concat, where

_MASKS = (BOOL, UINT8)  # PyTorch also takes uint8 as a mask


def _entries(x: Value, index: Any) -> list[Any]:
    """The index with an entry for every axis, and without an ellipsis."""
    given = index if isinstance(index, tuple) else (index,)
    entries = [x.lift(entry) if isinstance(entry, list | range) else entry for entry in given]
    if any(isinstance(e, bool) or (isinstance(e, Value) and e.dtype in _MASKS) for e in entries):
        raise UnsupportedError("a mask as an index makes the shape depend on the data")
    bounds = [n for e in entries if isinstance(e, slice) for n in (e.start, e.stop, e.step)]
    if any(isinstance(n, Value) for n in bounds):
        raise UnsupportedError("a tensor as the end of a slice makes the shape depend on the data")
    rest = [slice(None)] * (x.rank - sum(e is not None and e is not ... for e in entries))
    at = entries.index(...) if ... in entries else len(entries)
    return [*entries[:at], *rest, *entries[at + 1 :]]


def subscript(x: Value, index: Any) -> Value:
    """`x[index]`."""
    for axis, entry in enumerate(e for e in _entries(x, index) if e is not None):
        if isinstance(entry, int):
            specializations.note_index(x.builder, x.tensor, axis, entry)
        elif isinstance(entry, slice):
            specializations.note_range(
                x.builder, x.tensor, axis, entry.start, entry.stop, entry.step or 1
            )
    return _part(x, index)


def _part(x: Value, index: Any) -> Value:
    axis, arrays = 0, {}
    for entry in _entries(x, index):
        if isinstance(entry, int | Size):
            x = x.take(axis, entry)
            continue
        if entry is None:
            x = x.unsqueeze(axis)
        elif isinstance(entry, slice):
            x = x.take_range(axis, entry.start, entry.stop, entry.step or 1)
        else:
            arrays[axis] = entry
        axis += 1
    return _gathered(x, arrays) if arrays else x


def _gathered(x: Value, arrays: dict[int, Value]) -> Value:
    """Advanced indexing, in which the index arrays of several axes broadcast together."""
    axes = list(arrays)
    if len(axes) == 1:
        return x.gather(axes[0], arrays[axes[0]])
    flat = x.lift(0)
    for axis, indices in arrays.items():
        checked = x.arange(x.shape[axis]).gather(0, indices)
        flat = flat * x.shape[axis] + checked
    first = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    others = [axis for axis in range(x.rank) if axis not in arrays]
    together = x.transpose([*others[:first], *axes, *others[first:]])
    return together.merge(first, first + len(axes) - 1).gather(first, flat)


def assigned(x: Value, index: Any, new: Any) -> Value:
    """The value of x after `x[index] = new`."""
    part = x.lift(new).cast_like(x)
    if isinstance(index, Value) and index.dtype == BOOL and part.rank == 0:
        return where(index.unsqueeze(*range(index.rank, x.rank)), part, x)
    shape = _part(x, index).shape
    part = part.squeeze(*range(part.rank - len(shape))).broadcast_to(shape)
    runs = []
    for n, entry in zip(x.shape, (e for e in _entries(x, index) if e is not None), strict=True):
        if isinstance(entry, int | Size):
            start = entry + dims.less(entry, 0) * n
            runs.append((start, start + 1))
        elif isinstance(entry, slice) and entry.step in (None, 1):
            runs.append((entry.start or 0, n if entry.stop is None else entry.stop))
        else:  # the index is not one block, so scatter the elements
            places = _part(x.arange(x.tensor.size).reshape(x.shape), index)
            flat, *changes = (value.reshape([value.tensor.size]) for value in (x, places, part))
            return flat.through(ScatterElements(axis=0), *changes).reshape(x.shape)

    def replaced(old: Value, axis: int) -> Value:
        if axis == old.rank:
            return part.reshape(old.shape)
        start, stop = runs[axis]
        middle = replaced(old.take_range(axis, start, stop), axis + 1)
        before = old.take_range(axis, None, start)
        after = old.take_range(axis, before.shape[axis] + middle.shape[axis])
        return concat(
            [p for p in (before, middle, after) if p is middle or p.shape[axis] != 0], axis
        )

    return replaced(x, 0)
