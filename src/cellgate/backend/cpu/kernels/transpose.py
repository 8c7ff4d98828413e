"""Transposes that move the last axis, done in registers on square tiles."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ....graph import DType, Node
from ....graph.layers import Transpose
from ...kernels import loop_nest
from ...kernels.code import Code, Symbolic
from ...kernels.copies import CopyOperation, storage_type
from ...kernels.kernel import Argument, Call, Kernel
from ..llvm.code import LlvmCode

_BLOCK = 64  # rows and columns of one item
_SIDE, _HALF = 8, 4  # of a tile
_STRIP = 2 * _SIDE


@dataclass(frozen=True)
class TransposeKernel(Kernel):
    """An item is a block of a matrix whose columns are contiguous in x, and its rows in y.

    Both sides are at least a tile long. The last tile of each overlaps the one before. Tiles are
    visited in strips that write whole cache lines, since rows often alias in the cache.
    """

    element: str

    def signature(self) -> dict[str, DType | None]:
        sizes = dict.fromkeys(("rows", "columns", "x row", "y column"))
        return {
            **dict.fromkeys("xy", np.dtype(self.element)),
            **sizes,
            **loop_nest.signature("blocks"),
        }

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        assert isinstance(code, LlvmCode)
        source, target, top, left = loop_nest.offsets(code, args, "blocks", item, 4)
        rows, columns, down, across = (args[n] for n in ("rows", "columns", "x row", "y column"))
        with (
            code.loop(code.minimum(top + _BLOCK, rows), top, _STRIP) as strip,
            code.loop(code.minimum(left + _BLOCK, columns), left, _SIDE) as j,
            code.loop(code.minimum(strip + _STRIP, rows), strip, _SIDE) as i,
        ):
            row, column = code.minimum(i, rows - _SIDE), code.minimum(j, columns - _SIDE)
            x = args["x"] + (source + row * down + column)
            y = args["y"] + (target + column * across + row)
            for first in (0, _HALF):
                # Loading halves takes the place of the shuffles that cross 128-bit lanes.
                halves = [code.load_vector(x + (n * down + first), _HALF) for n in range(_SIDE)]
                joined = [code.join(halves[n::_HALF]) for n in range(_HALF)]
                for n, vector in enumerate(_halves_transposed(code, joined), first):
                    code.store_vector(y + n * across, vector)


def _halves_transposed(code: LlvmCode, rows: list[Symbolic]) -> list[Symbolic]:
    """Transpose the 4 x 4 matrix in each half of four vectors, by interleaving twice."""
    low = [k // _HALF * _HALF + k % _HALF // 2 + k % 2 * _SIDE for k in range(_SIDE)]
    for _ in range(2):
        rows = [
            code.shuffle(rows[n], rows[n + 2], [k + high for k in low])
            for n in (0, 1)
            for high in (0, 2)
        ]
    return rows


class TransposeOperation(CopyOperation):
    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self._kernel = TransposeKernel(storage_type(node.dtype))
        self.kernels = [*self.kernels, self._kernel]

    def calls(self, node: Node) -> list[Call]:
        assert isinstance(node.layer, Transpose)
        (x,), (y,) = node.operands, node.outputs
        (move,) = node.layer.moves(y.sizes, x.sizes)
        outer = loop_nest.coalesced(y.sizes, [move.source.strides, move.target.strides])
        rows = loop_nest.take_last(outer, 2)
        columns = next((axis for axis in outer if axis.strides[0] == 1), None)
        if not columns or min(rows.length, columns.length) < _SIDE:
            return super().calls(node)
        blocks = [
            *(loop_nest.Axis(n, (*steps, 0, 0)) for n, steps in outer if steps != columns.strides),
            loop_nest.Axis(-(-columns.length // _BLOCK), (0, 0, 0, _BLOCK)),
            loop_nest.Axis(-(-rows.length // _BLOCK), (0, 0, _BLOCK, 0)),
        ]
        args: dict[str, Argument] = {"x": x, "y": y, **loop_nest.arguments("blocks", blocks)}
        args |= {"rows": rows.length, "x row": rows.strides[0]}
        args |= {"columns": columns.length, "y column": columns.strides[1]}
        items = math.prod(axis.length for axis in blocks)
        return [Call(self._kernel, args, items, math.prod(y.sizes))]
