"""Convolutions on the matrix product, which reads windows in place or after im2col."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .....errors import InputError
from .....graph import DType, Node, Tensor
from .....graph.layers import Conv
from .....graph.layers.movement import row_major
from .....graph.recording import runs, smaller, table
from .....lowering.matrix import Matrix
from ....kernels import loop_nest, windows
from ....kernels.code import Buffer, Code, Symbolic
from ....kernels.kernel import Argument, Call, Kernel, Operation, Scratch
from ....kernels.windows import SEGMENT, Segment
from ...llvm.code import LlvmCode
from ..matmul.dense import Product
from ..matmul.gemm import Gemm
from ..matmul.indirection import row_arguments


def _segment_start(number: int, positions: int) -> int:
    """The row-major number of a segment's first position, in lines of that many."""
    line, segment = divmod(number, -(-positions // SEGMENT))
    return line * positions + segment * SEGMENT


@dataclass(frozen=True)
class Im2col(Kernel):
    """Writes each position's window as a row. A work item is a `Segment` after the `skipped` ones.

    Along the last axis a window is `runs` runs of `run` adjacent elements, `gap` apart.
    """

    dtype: DType
    rank: int

    def signature(self) -> dict[str, DType | None]:
        names = ("skipped", "top", "channels", "channel", "depth", "runs", "run", "gap", "zero")
        buffers = {"x": self.dtype, "rows": self.dtype}
        return {**buffers, **dict.fromkeys(names), **windows.signature(self.rank)}

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        assert isinstance(code, LlvmCode)
        window, line, first, stop = Segment.at(code, args, self.rank, args["skipped"] + item)
        last, depth, run = self.rank - 1, args["depth"], args["run"]
        length, stride, before = (
            args[f"{name} {last}"] * args["channels"] for name in ("length", "stride", "before")
        )
        rows = args["rows"] + (line - args["top"]) * depth

        def fill(place: Buffer, count: Symbolic) -> None:
            for span in code.spans(count):
                span.store(place, code.cast(args["zero"], self.dtype))

        with code.when(window.size * args["runs"] * run < depth):  # it has taps in the padding
            fill(rows + first * depth, (stop - first) * depth)
        with window.taps() as (tap, place), code.loop(args["runs"]) as i:
            start = i * args["gap"] + args["channel"] - before  # of the run at position 0
            source = args["x"] + (place * length + start)
            target = rows + (tap * args["runs"] + i) * run

            def clipped(at: Symbolic) -> None:
                low = code.clamp(-(start + at * stride), 0, run)
                high = code.clamp(length - (start + at * stride), low, run)
                fill(target + at * depth, low)
                for span in code.spans(high - low):
                    span.store(target + (at * depth + low), span.load(source + (at * stride + low)))
                fill(target + (at * depth + high), run - high)

            # Copy the runs that reach into the padding first, from both ends of the segment.
            left, right = code.variable(first), code.variable(stop)
            with code.repeat(lambda: (left.get() < stop) & (start + left.get() * stride < 0)):
                clipped(left.get())
                left.set(left.get() + 1)
            limit = length - run - start + stride
            with code.repeat(lambda: (right.get() > left.get()) & (right.get() * stride > limit)):
                right.set(right.get() - 1)
                clipped(right.get())
            for span in code.spans(run):
                with code.loop(right.get(), left.get()) as at:
                    span.store(target + at * depth, span.load(source + at * stride))


class _Convolution(Operation):
    _gathers = False  # whether the product reads its rows in pieces

    def __init__(self, node: Node, matrix: Matrix, gemm: Gemm, threads: int, groups: int) -> None:
        """`groups` is less than the layer's number of groups if `merged` made the matrix."""
        assert isinstance(node.layer, Conv)
        self._width = matrix.weights.shape[-1] // math.prod(node.layer.extents)
        self._products = [
            Product(node, part, gemm, threads, group, self._gathers)
            for group, part in enumerate(_by_group(matrix, groups))
        ]
        self._channels = range(0, self._width, gemm.group)  # where each group starts
        self._im2col = Im2col(matrix.form.source, windows.rank_of(node))
        self.kernels = [self._im2col, *self._products[0].kernels]


class Im2colConv(_Convolution):
    """Copies each window to a row, for integer products that cannot read windows in place."""

    def calls(self, node: Node) -> list[Call]:
        layer, (x,), (y,), product = node.layer, node.operands, node.outputs, self._products[0]
        assert isinstance(layer, Conv)
        channels, extent, width = x.sizes[-1], layer.extents[-1], self._width
        joined = width == channels and layer.dilations[-1] == 1
        positions = y.sizes[-2]
        step = -(-product.rows_at_once // smaller(positions, SEGMENT))
        most = smaller(step * smaller(positions, SEGMENT), math.prod(y.sizes[:-1]))
        rows = Scratch(most * product.depth * x.dtype.itemsize)
        staged = product.staged(most, product.depth)
        common: dict[str, Argument] = {
            "x": x,
            "rows": rows,
            "channels": channels,
            "depth": product.depth,
            "runs": 1 if joined else extent,
            "run": extent * width if joined else width,
            "gap": layer.dilations[-1] * channels,
            "zero": x.zero_point,
            **windows.arguments(node),
        }
        calls = []
        for skipped, items in runs(windows.segments(y), step):
            top = _segment_start(skipped, positions)
            count = _segment_start(skipped + items, positions) - top
            for group, product in enumerate(self._products):
                args = {**common, "skipped": skipped, "top": top, "channel": group * width}
                calls.append(Call(self._im2col, args, items, count * product.depth // 2))
                calls += product.calls(
                    rows, count, y, top * y.sizes[-1] + group * product.outputs, staged
                )
        return calls


class DirectConv(_Convolution):
    """The input is padded and staged once, by lines, and its windows are read from there."""

    _gathers = True

    def calls(self, node: Node) -> list[Call]:
        (y,), product = node.outputs, self._products[0]
        calls, x = padded(node, self._im2col, y.sizes[1:-1])
        *lines, length, channels = x.sizes
        sizes = math.prod(lines), length * channels
        staging, rows, pitch = product.stage(x, *sizes, product.staged(*sizes))
        axes, taps = window_places(node, x, pitch)
        for group, product in enumerate(self._products):
            own = table([tap + (group * self._width + i) for tap in taps for i in self._channels])
            staging.append(product.multiply(rows, axes, y, group * product.outputs, places=own))
        return calls + staging


def float_rows(node: Node, im2col: Im2col) -> tuple[list[Call], dict[str, Argument], list[int]]:
    """For a kernel that reads the rows of a float dense layer or convolution where they lie.

    Returns the calls that pad the input, the arguments "x" and those of `row_arguments`, and where
    each tap starts in a row.
    """
    (x,), (y,) = node.operands, node.outputs
    calls, rows, taps = list[Call](), [loop_nest.Axis(math.prod(y.sizes[:-1]), x.sizes[-1:])], [0]
    if isinstance(node.layer, Conv):
        calls, x = padded(node, im2col, y.sizes[1:-1])
        rows, taps = window_places(node, x, math.prod(x.sizes[-2:]))
    return calls, {"x": x, **row_arguments(rows)}, taps


def window_places(node: Node, x: Tensor, pitch: int) -> tuple[list[loop_nest.Axis], list[int]]:
    """Where each window starts in the padded input, whose lines are `pitch` apart, and each tap."""
    layer, (*lines, _, channels) = node.layer, x.sizes
    assert isinstance(layer, Conv)
    strides, taps = (*row_major((*lines, pitch))[:-1], channels), [0]
    steps = [n * step for n, step in zip((1, *layer.strides), strides, strict=True)]
    for extent, gap, stride in zip(layer.extents, layer.dilations, strides[1:], strict=True):
        taps = [tap + i * gap * stride for tap in taps for i in range(extent)]
    return loop_nest.coalesced(node.outputs[0].sizes[:-1], [steps]) or [
        loop_nest.Axis(1, (0,))
    ], taps


def padded(node: Node, im2col: Im2col, positions: Sequence[int]) -> tuple[list[Call], Tensor]:
    """Pad the node's input for that many output positions. Returns the calls and the result."""
    layer, (x,) = node.layer, node.operands
    assert isinstance(layer, Conv)
    axes = zip(positions, layer.strides, layer.extents, layer.dilations, strict=True)
    lengths = [(n - 1) * stride + (extent - 1) * gap + 1 for n, stride, extent, gap in axes]
    (batch, *space, channels), args = x.sizes, windows.arguments(node)
    if all(args[f"before {i}"] == 0 and lengths[i] <= n for i, n in enumerate(space)):
        return [], x
    y, line = x.like((batch, *lengths, channels)), lengths[-1] * channels
    if problem := next(y.problems(), None):
        raise InputError(f"layer {node.name!r}: the input with its padding {problem}")
    # im2col does the padding, with each whole line as one window.
    for axis, n in enumerate((*lengths[:-1], 1)):
        args |= {f"positions {axis}": n, f"extent {axis}": 1, f"stride {axis}": 1}
    args |= {"x": x, "rows": y, "channels": channels, "zero": x.zero_point}
    args |= {"depth": line, "runs": 1, "run": line, "gap": 0, "skipped": 0, "top": 0, "channel": 0}
    return [Call(im2col, args, math.prod(y.sizes[:-2]), math.prod(y.sizes))], y


def merged(layer: Conv, matrix: Matrix, count: int) -> Matrix:
    """Merge each `count` groups into one, whose weights are zero across the old groups."""
    outputs, *_, width = layer.weights.sizes
    own = np.arange(outputs) // (outputs // layer.groups) % count
    chosen = (own[:, None] == np.arange(count))[:, None, :, None]
    zeros = matrix.weight_zero.astype(matrix.weights.dtype).reshape(-1, 1, 1, 1)
    weights = np.where(chosen, matrix.weights.reshape(outputs, -1, 1, width), zeros)
    return dataclasses.replace(matrix, parts=weights.reshape(1, outputs, -1))


def _by_group(matrix: Matrix, groups: int) -> list[Matrix]:
    arrays = matrix.weights, matrix.bias, matrix.weight_zero, matrix.scales
    pieces = zip(*(np.split(array, groups, 1) for array in arrays), strict=True)
    return [
        dataclasses.replace(matrix, parts=weights, bias=bias, weight_zero=zero, scales=scales)
        for weights, bias, zero, scales in pieces
    ]
