"""Operators on sequences of tensors, which exist only while a model is being read."""

from __future__ import annotations

from ....errors import ModelError, UnsupportedError
from ....graph import Dim, Tensor, compose, dims
from ....graph.compose import axis_of
from ....ops import movement
from ....ops.control_flow.trip import TensorList
from ..builder import OnnxBuilder
from ..registry import operator
from .indexing import gather


def _length(sequence: TensorList) -> Dim:
    return dims.total(run.shape[0] for run in sequence.runs)


def _cut(
    b: OnnxBuilder, sequence: TensorList, position: Tensor
) -> tuple[list[Tensor], list[Tensor]]:
    """Split a sequence into the runs before a position and those from it on."""
    index, length = b.dim(position, "the position"), _length(sequence)
    if not isinstance(index, int) or not isinstance(length, int):
        raise UnsupportedError("this sequence needs a fixed length and a fixed position")
    if not -length <= index <= length:
        raise ModelError(f"there is no position {index} in a sequence of {length}")
    left = index + length * (index < 0)
    before, after = [], []
    for run in sequence.runs:
        count = min(left, run.sizes[0])
        left -= count
        before += [compose.take_range(b, run, 0, None, count)] if count else []
        after += [compose.take_range(b, run, 0, count)] if count < run.sizes[0] else []
    return before, after


def _cut_at_item(
    b: OnnxBuilder, sequence: TensorList, position: Tensor
) -> tuple[list[Tensor], list[Tensor]]:
    before, after = _cut(b, sequence, position)
    if not after:
        raise ModelError("the position is past the end of the sequence")
    return before, after


@operator("SequenceEmpty")
def empty(b: OnnxBuilder, *, dtype: int = 0) -> TensorList:
    return TensorList()


@operator("SequenceConstruct")
def construct(b: OnnxBuilder, *items: Tensor) -> TensorList:
    return TensorList(tuple(compose.unsqueeze(b, item, 0) for item in items))


@operator("SequenceLength")
def length(b: OnnxBuilder, sequence: TensorList) -> Tensor:
    return b.lengths(_length(sequence))


@operator("SequenceAt")
def at(b: OnnxBuilder, sequence: TensorList, position: Tensor) -> Tensor:
    kinds = {(run.shape[1:], run.dtype) for run in sequence.runs}
    fixed = position.data is not None and isinstance(_length(sequence), int)
    if len(sequence.runs) == 1 or (len(kinds) == 1 and not fixed):
        return gather(b, compose.concat(b, sequence.runs, 0), compose.reshape(b, position, ()))
    return compose.take(b, _cut_at_item(b, sequence, position)[1][0], 0, 0)


@operator("SequenceInsert")
def insert(
    b: OnnxBuilder, sequence: TensorList, item: Tensor, position: Tensor | None = None
) -> TensorList:
    """Either end can take an item even if the sequence's length is not fixed."""
    if position is None:
        before, after = list(sequence.runs), []
    elif b.dim(position, "the position") == 0:
        before, after = [], list(sequence.runs)
    else:
        before, after = _cut(b, sequence, position)
    return TensorList((*before, compose.unsqueeze(b, item, 0), *after))


@operator("SequenceErase")
def erase(b: OnnxBuilder, sequence: TensorList, position: Tensor | None = None) -> TensorList:
    before, (first, *after) = _cut_at_item(b, sequence, position or Tensor.of(-1))
    rest = [compose.take_range(b, first, 0, 1)] if first.shape[0] != 1 else []
    return TensorList((*before, *rest, *after))


@operator("SplitToSequence")
def split(
    b: OnnxBuilder, x: Tensor, sizes: Tensor | None = None, *, axis: int = 0, keepdims: bool = True
) -> TensorList:
    axis = axis_of(axis, x.rank)
    if sizes and sizes.rank:
        return construct(b, *movement.split(b, x, axis, b.dims(sizes, "split")))
    n, each = x.shape[axis], b.integer(sizes, "split") if sizes else 1
    if each == 1:  # `keepdims` counts even if the 1 is given, as ONNX Runtime and PyTorch have it
        run = compose.move_axis(b, x, axis, 0)
        return TensorList((compose.unsqueeze(b, run, axis + 1) if keepdims else run,))
    if each < 1 or not isinstance(n, int):
        raise UnsupportedError(f"an axis of length {n} cannot be split into parts of {each}")
    starts = range(0, n, each)
    return construct(b, *(compose.take_range(b, x, axis, start, start + each) for start in starts))


@operator("ConcatFromSequence")
def concat(b: OnnxBuilder, sequence: TensorList, *, axis: int, new_axis: bool = False) -> Tensor:
    if not sequence.runs:
        raise ModelError("the sequence is empty")
    pieces = []
    for run in sequence.runs:
        place = axis_of(axis, run.rank - (not new_axis))
        piece = compose.move_axis(b, run, 0, place)
        if not new_axis:
            joined = piece.shape[place] * piece.shape[place + 1]
            shape = (*piece.shape[:place], joined, *piece.shape[place + 2 :])
            piece = compose.reshape(b, piece, shape)
        pieces.append(piece)
    return compose.concat(b, pieces, axis)
