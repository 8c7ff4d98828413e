"""Convolutions: windows unfolded for the matrix product, or a depthwise kernel of its own."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...arithmetic.conversions import centred
from ...graph import Array, DType, Node
from ...graph.layers import Conv
from ...graph.tensor import FLOAT32, INT32
from ...lowering.matrix import Matrix
from ..kernels import windows
from ..kernels.code import Code, Symbolic
from ..kernels.kernel import Argument, Call, Kernel, Operation, Scratch
from ..kernels.products import bounded, bounds_of
from ..kernels.windows import SEGMENT, Segment
from .code import LlvmCode
from .dense import Product
from .isa import InstructionSet

_TILE = 8  # positions whose depthwise sums are in registers together


def _segment_starts(node: Node) -> Array:
    """The row-major number of each segment's first position, and then how many there are."""
    *lines, positions, _ = node.outputs[0].sizes
    starts = np.arange(math.prod(lines))[:, None] * positions + np.arange(0, positions, SEGMENT)
    return np.append(starts, math.prod(lines) * positions)


@dataclass(frozen=True)
class Unfolding(Kernel):
    """Writes each position's window as a row. An item is a segment, counted from `skipped`.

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
        for span in code.spans((stop - first) * depth):
            span.store(rows + first * depth, code.cast(args["zero"], self.dtype))
        with window.taps() as (tap, place), code.loop(args["runs"]) as i:
            start = i * args["gap"] + args["channel"] - before  # of the run at position 0
            source, target = (
                args["x"] + (place * length + start),
                rows + (tap * args["runs"] + i) * run,
            )

            def clipped(at: Symbolic) -> None:
                low = code.clamp(-(start + at * stride), 0, run)
                for span in code.spans(code.clamp(length - (start + at * stride), low, run) - low):
                    span.store(target + (at * depth + low), span.load(source + (at * stride + low)))

            # From both ends, until the runs that are left lie wholly inside.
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


class ConvOperation(Operation):
    def __init__(self, node: Node, matrix: Matrix, isa: InstructionSet) -> None:
        assert isinstance(node.layer, Conv)
        self._products = [
            Product(node, part, isa, group)
            for group, part in enumerate(_by_group(matrix, node.layer.groups))
        ]
        self._unfolding = Unfolding(matrix.form.source, windows.rank_of(node))
        self.kernels = [self._unfolding, *self._products[0].kernels]

    def calls(self, node: Node) -> list[Call]:
        layer, (x,), (y,), product = node.layer, node.operands, node.outputs, self._products[0]
        assert isinstance(layer, Conv)
        channels, (*_, extent, width) = x.sizes[-1], layer.weights.sizes
        joined = layer.groups == 1 and layer.dilations[-1] == 1
        starts, step = _segment_starts(node), -(-product.rows_at_once // min(y.sizes[-2], SEGMENT))
        most = min(step * min(y.sizes[-2], SEGMENT), int(starts[-1]))
        rows, staged = Scratch(most * product.depth * x.dtype.itemsize), product.staged(most)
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
        for skipped in range(0, len(starts) - 1, step):
            items = min(step, len(starts) - 1 - skipped)
            top, count = int(starts[skipped]), int(starts[skipped + items] - starts[skipped])
            for group, product in enumerate(self._products):
                args = {**common, "skipped": skipped, "top": top, "channel": group * width}
                calls.append(Call(self._unfolding, args, items, count * product.depth // 4))
                calls += product.calls(
                    rows, count, y, top * y.sizes[-1] + group * product.outputs, staged
                )
        return calls


def _by_group(matrix: Matrix, groups: int) -> list[Matrix]:
    names = ("weights", "bias", "weight_zero", "scales")
    parts = zip(*(np.split(getattr(matrix, name), groups, 1) for name in names), strict=True)
    return [dataclasses.replace(matrix, **dict(zip(names, part, strict=True))) for part in parts]


@dataclass(frozen=True)
class Depthwise(Kernel):
    """An item is a segment; lanes are channels. The window's last axis is unrolled."""

    source: DType
    result: DType
    rank: int
    extent: int
    stride: int
    dilation: int

    @property
    def _sums(self) -> DType:
        return FLOAT32 if self.result == FLOAT32 else INT32

    def signature(self) -> dict[str, DType | None]:
        buffers = {"x": self.source, "y": self.result, "weights": self._sums, "bias": self._sums}
        last = {"bounds": FLOAT32} if self.result == FLOAT32 else {"zero": None}
        return {**buffers, **last, "channels": None, **windows.signature(self.rank)}

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        assert isinstance(code, LlvmCode)
        window, line, first, stop = Segment.at(code, args, self.rank, item)
        last, channels, clamp = self.rank - 1, args["channels"], bounded(code, args)
        length = args[f"length {last}"]
        # Which (position, tap) pairs use the input at each distance from the tile's origin.
        uses: dict[int, list[tuple[int, int]]] = {}
        for i, t in itertools.product(range(_TILE), range(self.extent)):
            uses.setdefault(i * self.stride + t * self.dilation, []).append((i, t))
        with code.loop(stop, first, _TILE) as at:
            origin = at * self.stride - args[f"before {last}"]
            # Padding reads the nearest element, and then clears all its bits.
            offsets, masks = code.stack(code.index_type, len(uses)), code.stack(INT32, len(uses))
            for n, distance in enumerate(sorted(uses)):
                inside = code.clamp(origin + distance, 0, length - 1)
                code.store(offsets, n, inside * channels)
                code.store(masks, n, -code.cast(inside == origin + distance, INT32))
            for span in code.spans(channels):
                totals = [code.variable(span.load(args["bias"])) for _ in range(_TILE)]
                with code.when(length > 0), window.taps() as (tap, place):
                    x, row = args["x"] + place * length * channels, tap * self.extent
                    weights = [
                        span.load(args["weights"] + (row + t) * channels)
                        for t in range(self.extent)
                    ]
                    for n, distance in enumerate(sorted(uses)):
                        value = self._centred(code, args, span.load(x + code.load(offsets, n)))
                        value = code.bitcast(
                            code.bitcast(value, INT32) & code.load(masks, n), self._sums
                        )
                        for i, t in uses[distance]:
                            totals[i].set(_add_product(code, totals[i].get(), value, weights[t]))
                y = args["y"] + (line + at) * channels
                for i, total in enumerate(totals):
                    with code.when(at + i < stop):
                        span.store(y + i * channels, clamp(code.cast(total.get(), self.result)))

    def _centred(self, code: Code, args: Mapping[str, Any], x: Symbolic) -> Symbolic:
        return x if x.dtype == FLOAT32 else centred(code, x, code.cast(args["zero"], INT32))


def _add_product(code: LlvmCode, total: Symbolic, a: Symbolic, b: Symbolic) -> Symbolic:
    return code.fma(a, b, total) if total.dtype == FLOAT32 else total + a * b


class DepthwiseOperation(Operation):
    def __init__(self, node: Node, matrix: Matrix) -> None:
        layer = node.layer
        assert isinstance(layer, Conv)
        window = (layer.extents[-1], layer.strides[-1], layer.dilations[-1])
        self.kernels = (Depthwise(matrix.form.source, node.dtype, windows.rank_of(node), *window),)
        weights = (matrix.weights[0] - matrix.weight_zero[0, :, None]).astype(matrix.form.result)
        self._args: dict[str, Argument] = {
            "weights": np.ascontiguousarray(weights.T),
            "bias": matrix.bias,
            "bounds": bounds_of(layer),
            "zero": matrix.source_zero,
            "channels": layer.groups,
        }
        self._taps = weights.shape[1]

    def calls(self, node: Node) -> list[Call]:
        (x,), (y,) = node.operands, node.outputs
        args = {**self._args, **windows.arguments(node), "x": x, "y": y}
        items = windows.segments(y)
        return [Call(self.kernels[0], args, items, math.prod(y.sizes) * self._taps // 8)]
