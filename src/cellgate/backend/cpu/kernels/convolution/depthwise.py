"""Convolutions in which each channel has a window of its own."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .....arithmetic.conversions import centred
from .....graph import DType, Node
from .....graph.layers import Conv
from .....graph.tensor import FLOAT32, INT32
from .....lowering.matrix import Matrix
from ....kernels import windows
from ....kernels.code import Code, Symbolic
from ....kernels.conv import bounds_of, output_clamp
from ....kernels.kernel import Argument, Call, Kernel, Operation
from ....kernels.windows import Segment
from ...llvm.code import LlvmCode

_LONGEST_TILE = 8


@dataclass(frozen=True)
class Depthwise(Kernel):
    """A work item is a `Segment`, and lanes are channels. The window's last axis is unrolled."""

    source: DType
    result: DType
    rank: int
    extent: int
    stride: int
    dilation: int
    tile: int  # positions whose sums are in registers together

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
        last, channels, clamp = self.rank - 1, args["channels"], output_clamp(code, args)
        length = args[f"length {last}"]
        # Which (position, tap) pairs use the input at each distance from the tile's origin.
        uses: dict[int, list[tuple[int, int]]] = {}
        for i, t in itertools.product(range(self.tile), range(self.extent)):
            uses.setdefault(i * self.stride + t * self.dilation, []).append((i, t))
        with code.loop(stop, first, self.tile) as at:
            origin = at * self.stride - args[f"before {last}"]
            # Padding reads the nearest element, and then clears all its bits.
            offsets, masks = code.stack(code.index_type, len(uses)), code.stack(INT32, len(uses))
            for n, distance in enumerate(sorted(uses)):
                inside = code.clamp(origin + distance, 0, length - 1)
                code.store(offsets, n, inside * channels)
                code.store(masks, n, -code.cast(inside == origin + distance, INT32))
            for span in code.spans(channels):
                totals = [code.variable(span.load(args["bias"])) for _ in range(self.tile)]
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
                            totals[i].set(code.fma(value, weights[t], totals[i].get()))
                y = args["y"] + (line + at) * channels
                for i, total in enumerate(totals):
                    with code.when(at + i < stop):
                        span.store(y + i * channels, clamp(code.cast(total.get(), self.result)))

    def _centred(self, code: Code, args: Mapping[str, Any], x: Symbolic) -> Symbolic:
        return x if x.dtype == FLOAT32 else centred(code, x, code.cast(args["zero"], INT32))


def _tile(node: Node) -> int:
    """As short as covers a line in the fewest tiles. A streaming model may have one position."""
    positions = node.outputs[0].shape[-2]
    if not isinstance(positions, int) or not 0 < positions <= windows.SEGMENT:
        return _LONGEST_TILE
    return -(-positions // -(-positions // _LONGEST_TILE))


class DepthwiseOperation(Operation):
    def __init__(self, node: Node, matrix: Matrix) -> None:
        layer = node.layer
        assert isinstance(layer, Conv)
        window = (layer.extents[-1], layer.strides[-1], layer.dilations[-1], _tile(node))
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
