"""Operators that reshape, slice, join or pad, independently of the data."""

from __future__ import annotations

from ....errors import ModelError
from ....graph import Dim, Size, Tensor, compose, dims
from ....graph.compose import axis_of
from ....graph.layers import Reshape
from ....graph.layers.base import broadcast, expect_broadcast
from ....ops import movement
from ....ops.builders import specializations
from ....ops.control_flow.static_body import moving_window
from ....ops.movement import PadMode
from ....passes.rules.shapes import with_axis
from ..builder import OnnxBuilder
from ..registry import Ints, choice, operator

_OPEN_END = 2**31 - 1  # exporters end open slices with the largest int32 or int64


@operator("Reshape")
def reshape(b: OnnxBuilder, x: Tensor, shape: Tensor, *, allowzero: bool = False) -> Tensor:
    lengths = b.dims(shape, "the shape")
    if not allowzero:
        lengths = [x.shape[axis_of(i, x.rank)] if n == 0 else n for i, n in enumerate(lengths)]
    return compose.reshape(b, x, lengths)


@operator("Flatten")
def flatten(b: OnnxBuilder, x: Tensor, *, axis: int = 1) -> Tensor:
    axis = axis if axis == x.rank else axis_of(axis, x.rank)
    return compose.reshape(b, x, (dims.product(x.shape[:axis]), dims.product(x.shape[axis:])))


@operator("Squeeze")
def squeeze(b: OnnxBuilder, x: Tensor, given: Tensor | None = None, *, axes: Ints = ()) -> Tensor:
    """Without axes, a free axis stays in the first reading of the file, and goes in the second."""
    axes = b.ints(given, "axes") if given else axes
    free = [] if axes else [i for i, n in enumerate(x.shape) if isinstance(n, Size)]
    gone = [axis_of(axis, x.rank) for axis in axes] or [i for i, n in enumerate(x.shape) if n == 1]
    if any(dims.differ(x.shape[axis], 1) for axis in gone):
        raise ModelError(f"axes {list(axes)} of shape {list(x.shape)} do not have length 1")
    if free and not b.context.other_ranks:
        y = b.squeeze_unit_axes(x, range(x.rank))
    else:
        y = compose.squeeze(b, x, *gone, *free)
    b.context.rank_guesses += [y] if free else []
    return y


@operator("Unsqueeze")
def unsqueeze(b: OnnxBuilder, x: Tensor, given: Tensor | None = None, *, axes: Ints = ()) -> Tensor:
    return compose.unsqueeze(b, x, *(b.ints(given, "axes") if given else axes))


@operator("Transpose")
def transpose(b: OnnxBuilder, x: Tensor, *, perm: Ints = ()) -> Tensor:
    return compose.transpose(b, x, perm or range(x.rank)[::-1])


@operator("Concat")
def concat(b: OnnxBuilder, first: Tensor, *rest: Tensor, axis: int) -> Tensor:
    """As in ONNX Runtime, an empty part need not have the others' shape.

    In a loop's body, an empty first part that does fit may be a tensor that the loop appends to.
    """
    parts = [x for x in (first, *rest) if x.size != 0] or [first, *rest]
    if b.depth and first not in parts and first.rank == parts[0].rank:
        axis = axis_of(axis, first.rank)
        fits = with_axis(parts[0].shape, axis, 0) == first.shape
        parts = [first, *parts] if fits else parts
    return compose.concat(b, parts, axis)


@operator("Expand")
def expand(b: OnnxBuilder, x: Tensor, shape: Tensor) -> Tensor:
    lengths = tuple(b.dims(shape, "the shape"))
    for problem in expect_broadcast(x.shape, lengths):
        raise ModelError(problem)
    return compose.broadcast_to(b, x, broadcast(lengths, x.shape))


@operator("Tile")
def tile(b: OnnxBuilder, x: Tensor, repeats: Tensor) -> Tensor:
    return movement.tile(b, x, b.dims(repeats, "repeats"))


@operator("Slice")
def strided_slice(
    b: OnnxBuilder,
    x: Tensor,
    first: Tensor | None = None,
    last: Tensor | None = None,
    along: Tensor | None = None,
    strides: Tensor | None = None,
    *,
    starts: Ints = (),
    ends: Ints = (),
    axes: Ints = (),
) -> Tensor:
    begins = b.dims(first, "starts") if first else starts
    stops = b.dims(last, "ends") if last else ends
    axes = b.ints(along, "axes") if along else axes or range(len(begins))
    steps = b.ints(strides, "steps") if strides else [1] * len(begins)
    if not len(begins) == len(stops) == len(axes) == len(steps):
        raise ModelError("starts, ends, axes and steps differ in length")
    for axis, start, stop, step in zip(axes, begins, stops, steps, strict=True):
        n = x.shape[axis_of(axis, x.rank)]
        # ONNX Runtime takes the largest integer for "to the end" in either direction.
        endless = isinstance(stop, int) and (stop >= _OPEN_END or (step < 0 and stop <= -_OPEN_END))
        distant = isinstance(start, int) and (
            start <= -_OPEN_END if step > 0 else start >= _OPEN_END
        )
        specializations.note_range(
            b, x, axis, None if distant else start, None if endless else stop, step
        )
        # Going backwards, ONNX starts at the first element where Python would take none.
        start = dims.maximum(start, -n) if step < 0 else start
        window = moving_window(b, x, axis, start, stop) if step == 1 else None
        x = window or compose.take_range(b, x, axis, start, None if endless else stop, step)
    return x


@operator("Split")
def split(
    b: OnnxBuilder,
    x: Tensor,
    given: Tensor | None = None,
    *,
    axis: int = 0,
    split: Ints = (),
    num_outputs: int | None = None,
) -> tuple[Tensor, ...]:
    n, count = x.shape[axis_of(axis, x.rank)], b.output_count
    lengths: list[Dim] = b.dims(given, "split") if given else [*split]
    if not lengths:
        each = (n + count - 1) // count
        lengths = [dims.maximum(dims.minimum(each, n - part * each), 0) for part in range(count)]
    if len(lengths) != count or num_outputs not in (None, count):
        raise ModelError(f"it has {count} outputs, but {num_outputs or len(lengths)} parts")
    if count == 1 and (given or split):
        specializations.note_range(b, x, axis, None, lengths[0], 1)
    return tuple(movement.split(b, x, axis, lengths))


_PAD_MODES: dict[str, PadMode | None] = {
    "constant": None,
    "reflect": "reflect",
    "edge": "edge",
    "wrap": "wrap",
}


@operator("Pad")
def pad(
    b: OnnxBuilder,
    x: Tensor,
    given: Tensor | None = None,
    fill: Tensor | None = None,
    along: Tensor | None = None,
    *,
    mode: str = "constant",
    pads: Ints = (),
    value: float = 0.0,
) -> Tensor:
    margins = b.dims(given, "pads") if given else pads
    axes = b.ints(along, "axes") if along else range(x.rank)
    if len(margins) != 2 * len(axes):
        raise ModelError(f"pads {list(margins)} do not fit {len(axes)} axes")
    widths: list[tuple[Dim, Dim]] = [(0, 0)] * x.rank
    for place, axis in enumerate(axes):
        widths[axis_of(axis, x.rank)] = margins[place], margins[place + len(axes)]
    growth = movement.positive(widths)
    if pad_mode := choice("mode", mode, _PAD_MODES):
        y = movement.pad_from_itself(b, movement.crop(b, x, widths), growth, pad_mode)
    else:
        fill = fill if fill and fill.size != 0 else Tensor.of(value) if value else None
        y = movement.crop(b, movement.pad(b, x, growth, fill), widths)
    # Pads of unknown sign leave min and max in the lengths. This reshape restores the simple form.
    lengths = tuple(n + before + after for n, (before, after) in zip(x.shape, widths, strict=True))
    return y if lengths == y.shape else b.one(Reshape(shape=lengths), y)


_BLOCK_ORDERS = {"DCR": False, "CRD": True}


@operator("DepthToSpace")
def depth_to_space(b: OnnxBuilder, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    image, order = compose.move_axis(b, x, 1, -1), choice("mode", mode, _BLOCK_ORDERS)
    return compose.move_axis(b, movement.depth_to_space(b, image, blocksize, order), -1, 1)


@operator("SpaceToDepth")
def space_to_depth(b: OnnxBuilder, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    image, order = compose.move_axis(b, x, 1, -1), choice("mode", mode, _BLOCK_ORDERS)
    return compose.move_axis(b, movement.space_to_depth(b, image, blocksize, order), -1, 1)
