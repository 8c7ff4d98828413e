"""Reads the operators that move elements or compute shapes."""

from __future__ import annotations

import numpy as np

from ....errors import ModelError
from ....graph import Dim, Shape, Tensor, compose, dims
from ....graph.layers import Gather, Pad
from ....graph.layers.base import broadcast
from ....graph.tensor import FLOAT32
from ....ops.builders import specializations
from ....ops.builders.shapes import ShapeBuilder
from ....ops.movement import split, update_slice
from .operator_call import OperatorCall, Translation


def zeros(builder: ShapeBuilder, like: Tensor, shape: Shape = ()) -> Tensor:
    """A tensor of real zeros, with the type and the quantization of `like`."""
    zero = Tensor.of(np.array(like.zero_point, like.dtype), like.quantization)
    return compose.broadcast_to(builder, zero, shape)


def _update_slice(call: OperatorCall) -> Tensor:
    """A constant start is clamped so that the block fits. A computed one has to fit by itself."""
    x, update = call.tensor(0), call.tensor(1)
    starts = [
        dims.maximum(dims.minimum(start, n - count), 0) if isinstance(start, int) else start
        for start, n, count in zip(call.dims(2, x.rank), x.shape, update.shape, strict=False)
    ]
    return update_slice(call.builder, x, update, starts)


def _reshape(call: OperatorCall) -> Tensor:
    if call.has(1) and call.tensor(1).rank == 1:
        shape = call.dims(1)
    else:  # in old files [0] is a scalar's shape
        shape = [] if call.options["shape"] == (0,) else list(call.options["shape"])
    return compose.reshape(call.builder, call.tensor(), shape)


def _squeeze(call: OperatorCall) -> Tensor:
    x = call.tensor()
    if axes := call.options["axes"]:
        return compose.squeeze(call.builder, x, *axes)
    return call.builder.squeeze_unit_axes(x, range(x.rank))


def _slice(call: OperatorCall) -> Tensor:
    x = call.tensor()
    for axis, (start, count) in enumerate(
        zip(call.dims(1, x.rank), call.dims(2, x.rank), strict=True)
    ):
        length = x.shape[axis] - start if count == -1 else count
        x = compose.take_run(call.builder, x, axis, start, length)
    return x


def _strided_slice(call: OperatorCall) -> Tensor:
    builder, x, index = call.builder, call.tensor(), call.tensor(1)
    if index.shape == (1,) and builder.dims_of(index) is None and _takes_one(call):
        return call.one(Gather(), x, compose.squeeze(builder, index, 0))
    starts = call.dims(1)
    stops, steps, count = call.dims(2, len(starts)), call.ints(3, len(starts)), len(starts)

    def marked(mask: str, i: int) -> bool:
        return bool(call.options[mask] >> i & 1)

    dropped: list[int] = []  # axes of the input
    added: list[int] = []  # axes of the output
    axis = 0
    for i, (start, stop, step) in enumerate(zip(starts, stops, steps, strict=True)):
        if marked("ellipsis", i):
            end = x.rank - sum(not marked("new_axis", j) for j in range(i + 1, count))
            axis = max(axis, end)
            continue
        if marked("new_axis", i):
            added.append(axis - len(dropped) + len(added))
            continue
        n = x.shape[compose.axis_of(axis, x.rank)]
        if marked("shrink", i):
            specializations.note_index(builder, x, axis, 0 if marked("begin", i) else start)
            first = 0 if marked("begin", i) else start + dims.less(start, 0) * n
            x = compose.take_run(builder, x, axis, first, 1)
            dropped.append(axis)
        else:
            begin = None if marked("begin", i) else start
            if call.options["offset"]:  # from where the slice really starts
                stop += _first_index(n, begin, step)
            ends = begin, None if marked("end", i) else stop
            specializations.note_range(builder, x, axis, *ends, step)
            x = compose.take_range(builder, x, axis, *ends, step)
        axis += 1
    return compose.unsqueeze(builder, compose.squeeze(builder, x, *dropped), *added)


def _first_index(n: Dim, start: Dim | None, step: int) -> Dim:
    low, high = (0, n) if step > 0 else (-1, n - 1)
    if start is None:
        return low if step > 0 else high
    return dims.minimum(dims.maximum(start + dims.less(start, 0) * n, low), high)


def _takes_one(call: OperatorCall) -> bool:
    """Whether a slice is `x[i]`."""
    masks = [call.options[mask] & 1 for mask in ("shrink", "begin", "ellipsis", "new_axis")]
    return masks == [1, 0, 0, 0]


def _split(call: OperatorCall) -> list[Tensor]:
    x, count = call.tensor(1), max(len(call.operator.outputs), 1)
    axis = call.axis(0, x.rank)
    return split(call.builder, x, axis, [x.shape[axis] // count] * count)


def _split_unevenly(call: OperatorCall) -> list[Tensor]:
    x, lengths = call.tensor(), call.dims(1, len(call.operator.outputs))
    axis = call.axis(2, x.rank)
    rest = x.shape[axis] - dims.total(n for n in lengths if n != -1)
    return split(call.builder, x, axis, [rest if n == -1 else n for n in lengths])


def _unpack(call: OperatorCall) -> list[Tensor]:
    x = call.tensor()
    axis = compose.axis_of(call.options["axis"], x.rank)
    pieces = split(call.builder, x, axis, [1] * len(call.operator.outputs))
    return [compose.squeeze(call.builder, piece, axis) for piece in pieces]


def _rescaled_operands(call: OperatorCall) -> list[Tensor]:
    """The operands at the output's scale."""
    return [
        call.builder.convert(x, x.dtype, call.quantization) if x.quantization else x
        for x in call.tensors()
    ]


def pad_widths(call: OperatorCall, position: int, axes: int) -> tuple[tuple[Dim, Dim], ...]:
    values = call.dims(position, 2 * axes)
    return tuple(zip(values[::2], values[1::2], strict=True))


def _pad(call: OperatorCall) -> Tensor:
    x = call.tensor()
    fill = call.tensor(2) if call.has(2) else zeros(call.builder, x)
    return call.one(Pad(widths=pad_widths(call, 1, x.rank)), x, fill)


def _space_to_batch(call: OperatorCall) -> Tensor:
    builder, x, blocks = call.builder, call.tensor(), _blocks(call)
    n = len(blocks)
    widths = ((0, 0), *pad_widths(call, 2, n), *[(0, 0)] * (x.rank - n - 1))
    x = call.one(Pad(widths=widths), x, zeros(builder, x))
    batch, rest = x.shape[0], x.shape[n + 1 :]
    space = [length // block for length, block in zip(x.shape[1:], blocks, strict=False)]
    cut = [dim for pair in zip(space, blocks, strict=True) for dim in pair]
    x = compose.reshape(builder, x, [batch, *cut, dims.product(rest)])
    x = compose.transpose(builder, x, [*range(2, 2 * n + 1, 2), 0, *range(1, 2 * n + 2, 2)])
    return compose.reshape(builder, x, [batch * dims.product(blocks), *space, *rest])


def _batch_to_space(call: OperatorCall) -> Tensor:
    builder, x, blocks = call.builder, call.tensor(), _blocks(call)
    n = len(blocks)
    batch, space, rest = x.shape[0] // dims.product(blocks), x.shape[1 : n + 1], x.shape[n + 1 :]
    x = compose.reshape(builder, x, [*blocks, batch, *space, dims.product(rest)])
    order = [axis for i in range(n) for axis in (n + 1 + i, i)]
    x = compose.transpose(builder, x, [n, *order, 2 * n + 1])
    lengths = [length * block for length, block in zip(space, blocks, strict=True)]
    x = compose.reshape(builder, x, [batch, *lengths, *rest])
    for axis, (before, after) in enumerate(pad_widths(call, 2, n), 1):
        x = compose.take_run(builder, x, axis, before, x.shape[axis] - before - after)
    return x


def _blocks(call: OperatorCall) -> list[int]:
    blocks, x = call.ints(1), call.tensor()
    if not 0 < len(blocks) < x.rank or min(blocks) < 1:
        raise ModelError(f"blocks {blocks} do not fit an input of shape {list(x.shape)}")
    return blocks


def _gather(call: OperatorCall) -> Tensor:
    """GATHER and EMBEDDING_LOOKUP. An int8 table is dequantized if the output is float."""
    table, rows = (1, 0) if call.name == "EMBEDDING_LOOKUP" else (0, 1)
    as_float = call.dtype == FLOAT32 and call.is_constant(table)
    data = call.real_parameter(table) if as_float else call.tensor(table)
    indices, shared = call.tensor(rows), call.options.get("batch_dims", 0)
    axis = compose.axis_of(call.options.get("axis", 0), data.rank)
    layer = Gather(axis=axis, batch_axes=shared + indices.rank * (shared < 0), from_end=False)
    return call.one(layer, data, indices)


OPERATORS: dict[str, Translation] = {
    "RESHAPE": _reshape,
    "SQUEEZE": _squeeze,
    "EXPAND_DIMS": lambda call: compose.unsqueeze(call.builder, call.tensor(), *call.ints(1, 1)),
    "TRANSPOSE": lambda call: compose.transpose(call.builder, call.tensor(), call.ints(1)),
    "SLICE": _slice,
    "STRIDED_SLICE": _strided_slice,
    "DYNAMIC_UPDATE_SLICE": _update_slice,
    "SPLIT": _split,
    "SPLIT_V": _split_unevenly,
    "UNPACK": _unpack,
    "PACK": lambda call: compose.stack(
        call.builder, _rescaled_operands(call), call.options["axis"]
    ),
    "CONCATENATION": lambda call: call.activated(
        compose.concat(call.builder, _rescaled_operands(call), call.options["axis"])
    ),
    "REVERSE_V2": lambda call: call.lifted().flip(call.ints(1)).tensor,
    "PAD": _pad,
    "PADV2": _pad,
    "SPACE_TO_BATCH_ND": _space_to_batch,
    "BATCH_TO_SPACE_ND": _batch_to_space,
    "GATHER": _gather,
    "EMBEDDING_LOOKUP": _gather,
    "BROADCAST_TO": lambda call: compose.broadcast_to(call.builder, call.tensor(), call.dims(1)),
    "FILL": lambda call: compose.broadcast_to(call.builder, call.tensor(1), call.dims(0)),
    "ZEROS_LIKE": lambda call: zeros(call.builder, call.tensor(), call.tensor().shape),
    "SHAPE": lambda call: call.builder.lengths(call.tensor().shape, call.dtype),
    "RANK": lambda call: call.builder.lengths(call.tensor().rank, call.dtype),
    "BROADCAST_ARGS": lambda call: call.builder.lengths(
        broadcast(tuple(call.dims(0)), tuple(call.dims(1))), call.dtype
    ),
}
