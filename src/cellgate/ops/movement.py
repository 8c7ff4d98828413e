"""Operations that move or number elements.

They need only a plain builder, and keep quantization.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import DTypeLike

from ..errors import ModelError
from ..graph import Dim, GraphBuilder, Tensor, compose, dims
from ..graph.compose import apply, axis_of
from ..graph.layers import Gather, Lengths, Pad, Range, Require
from ..graph.tensor import INT64

PadMode = Literal["reflect", "symmetric", "edge", "wrap"]
Widths = Sequence[tuple[Dim, Dim]]  # (before, after) for each axis


def arange(b: GraphBuilder, count: Dim, dtype: DTypeLike = INT64) -> Tensor:
    return b.one(Range(count=count, dtype=np.dtype(dtype)))


def length_scalar(b: GraphBuilder, n: Dim, dtype: DTypeLike = INT64) -> Tensor:
    return compose.reshape(b, b.one(Lengths(values=(n,), dtype=np.dtype(dtype))), ())


def pad(b: GraphBuilder, x: Tensor, widths: Widths, fill: Tensor | None = None) -> Tensor:
    """Pad with a constant, which is zero by default."""
    if all(pair == (0, 0) for pair in widths):
        return x
    fill = fill or Tensor.of(np.array(x.zero_point, x.dtype), x.quantization)
    return b.one(Pad(widths=tuple(widths)), x, fill)


def crop(b: GraphBuilder, x: Tensor, widths: Widths) -> Tensor:
    """Cut off what the negative ones among `widths` ask for."""
    for axis, (before, after) in enumerate(widths):
        start, end = dims.maximum(-before, 0), dims.maximum(-after, 0)
        x = compose.take_run(b, x, axis, start, x.shape[axis] - start - end)
    return x


def positive(widths: Widths) -> Widths:
    """The widths, with 0 for each negative one."""
    return [(dims.maximum(before, 0), dims.maximum(after, 0)) for before, after in widths]


def pad_from_itself(b: GraphBuilder, x: Tensor, widths: Widths, mode: PadMode) -> Tensor:
    """`numpy.pad` in the modes that copy from x.

    A free axis has to be longer than a mirrored margin.
    """
    for axis, (before, after) in enumerate(widths):
        n, margins = x.shape[axis], (before, after)
        if mode != "edge" and any(width != 0 and dims.less(width, n) == 0 for width in margins):
            place = apply(b, "subtract", arange(b, before + n + after), length_scalar(b, before))
            x = b.one(Gather(axis=axis), x, _source_index(b, place, n, mode))
        else:
            head = [_border(b, x, axis, before, mode, True)] if before != 0 else []
            tail = [_border(b, x, axis, after, mode, False)] if after != 0 else []
            x = compose.concat(b, [*head, x, *tail], axis)
    return x


def _border(b: GraphBuilder, x: Tensor, axis: int, width: Dim, mode: PadMode, head: bool) -> Tensor:
    n = x.shape[axis]
    if mode == "edge":
        edge = compose.take_run(b, x, axis, 0 if head else n - 1, 1)
        return compose.broadcast_to(b, edge, (*x.shape[:axis], width, *x.shape[axis + 1 :]))
    if mode == "wrap":
        return compose.take_run(b, x, axis, n - width if head else 0, width)
    skipped = int(mode == "reflect")
    return compose.take_run(b, x, axis, width - 1 + skipped if head else n - 1 - skipped, width, -1)


def _source_index(b: GraphBuilder, place: Tensor, n: Dim, mode: PadMode) -> Tensor:
    """The index, in an axis of length n, that each position inside or outside it copies."""
    if mode == "wrap":
        return apply(b, "modulo", place, length_scalar(b, n))
    period, mirror = (2 * n - 2, 2 * n - 2) if mode == "reflect" else (2 * n, 2 * n - 1)
    phase = apply(b, "modulo", place, length_scalar(b, dims.maximum(period, 1)))
    return apply(b, "minimum", phase, apply(b, "subtract", length_scalar(b, mirror), phase))


def split(b: GraphBuilder, x: Tensor, axis: int, lengths: Sequence[Dim]) -> list[Tensor]:
    n = x.shape[axis_of(axis, x.rank)]
    message = f"an axis of length {n} cannot be split into {list(lengths)}"
    if dims.differ(dims.total(lengths), n):
        raise ModelError(message)
    if not isinstance(fits := dims.equal(dims.total(lengths), n), int):
        x = b.one(Require(condition=fits, message=message), x)
    starts = itertools.accumulate(lengths, initial=0)
    return [compose.take_run(b, x, axis, *run) for run in zip(starts, lengths, strict=False)]


def update_slice(b: GraphBuilder, x: Tensor, update: Tensor, starts: Sequence[Dim]) -> Tensor:
    """x with a block replaced by `update`.

    `starts` has the block's position on the leading axes.
    """
    if x.rank != update.rank or len(starts) > x.rank:
        raise ModelError(f"a block of {list(update.shape)} does not fit in {list(x.shape)}")
    for axis, start in enumerate(starts):
        n, count = x.shape[axis], update.shape[axis]
        if n == count or (start == 0 and axis and not dims.differ(n, count)):
            continue
        if axis + 1 < len(starts) and dims.shapes_differ(
            x.shape[axis + 1 :], update.shape[axis + 1 :]
        ):
            band = compose.take_run(b, x, axis, start, count)
            update = update_slice(b, band, update, [0] * (axis + 1) + list(starts[axis + 1 :]))
        before = compose.take_run(b, x, axis, 0, start)
        after = compose.take_run(b, x, axis, start + count, n - start - count)
        return compose.concat(b, [before, update, after], axis)
    return update


def tile(b: GraphBuilder, x: Tensor, repeats: Sequence[Dim]) -> Tensor:
    if len(repeats) != x.rank:
        raise ModelError(f"repeats {list(repeats)} do not fit an input of shape {list(x.shape)}")
    for axis, count in enumerate(repeats):
        if count != 1:
            before, n, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
            copies = compose.broadcast_to(
                b, compose.unsqueeze(b, x, axis), (*before, count, n, *after)
            )
            x = compose.reshape(b, copies, (*before, count * n, *after))
    return x


def depth_to_space(b: GraphBuilder, x: Tensor, block: int, channel_first: bool = False) -> Tensor:
    """x is [batch, height, width, channels], and its channels are [block, block, rest].

    With `channel_first` they are [rest, block, block], as in PyTorch's pixel shuffle.
    """
    batch, height, width, channels = _image(x, block)
    rest = channels // (block * block)
    inner = (rest, block, block) if channel_first else (block, block, rest)
    order = (0, 1, 4, 2, 5, 3) if channel_first else (0, 1, 3, 2, 4, 5)
    y = compose.transpose(b, compose.reshape(b, x, (batch, height, width, *inner)), order)
    return compose.reshape(b, y, (batch, height * block, width * block, rest))


def space_to_depth(b: GraphBuilder, x: Tensor, block: int, channel_first: bool = False) -> Tensor:
    """The inverse of `depth_to_space`."""
    batch, height, width, channels = _image(x, block)
    rows, columns = height // block, width // block
    y = compose.reshape(b, x, (batch, rows, block, columns, block, channels))
    y = compose.transpose(b, y, (0, 1, 3, 5, 2, 4) if channel_first else (0, 1, 3, 2, 4, 5))
    return compose.reshape(b, y, (batch, rows, columns, channels * block * block))


def _image(x: Tensor, block: int) -> tuple[Dim, ...]:
    if x.rank != 4 or block < 1:
        raise ModelError(f"blocks of {block} do not fit an input of shape {list(x.shape)}")
    return x.shape
