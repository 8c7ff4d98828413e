"""Transposes that move the last axis, done in registers on square tiles."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ....graph import DType, Node
from ....graph.layers import Transpose
from ...kernels import loop_nest
from ...kernels.code import Buffer, Code, Symbolic
from ...kernels.copies import CopyOperation, storage_type
from ...kernels.kernel import Argument, Call, Kernel
from ..llvm.code import LlvmCode

_BLOCK = 64  # rows and columns of one item
SIDE, HALF = 8, 4  # of a tile
_STRIP = 2 * SIDE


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
            code.loop(code.minimum(left + _BLOCK, columns), left, SIDE) as j,
            code.loop(code.minimum(strip + _STRIP, rows), strip, SIDE) as i,
        ):
            row, column = code.minimum(i, rows - SIDE), code.minimum(j, columns - SIDE)
            x = args["x"] + (source + row * down + column)
            y = args["y"] + (target + column * across + row)
            for first in (0, HALF):
                parts = [x + (n * down + first) for n in range(SIDE)]
                for n, vector in enumerate(load_columns(code, parts), first):
                    code.store_vector(y + n * across, vector)


def load_columns(code: LlvmCode, rows: Sequence[Buffer]) -> list[Symbolic]:
    """The first `HALF` columns of `SIDE` rows, each as a vector.

    Loading halves of vectors takes the place of the shuffles that cross 128-bit lanes.
    """
    halves = [code.load_vector(row, HALF) for row in rows]
    return _halves_transposed(code, [code.join(halves[n::HALF]) for n in range(HALF)])


def store_columns(code: LlvmCode, rows: Sequence[Buffer], columns: list[Symbolic]) -> None:
    """The inverse of `load_columns`."""
    for n, vector in enumerate(_halves_transposed(code, columns)):
        for row, half in zip(rows[n::HALF], code.split(vector, HALF), strict=True):
            code.store_vector(row, half)


def column_runs(code: LlvmCode, columns: Symbolic) -> Iterator[Symbolic]:
    """Write a loop over runs of `HALF` columns, the last of which overlaps the one before."""
    with code.loop(columns, step=HALF) as start:
        yield code.minimum(start, columns - HALF)


def _halves_transposed(code: LlvmCode, rows: list[Symbolic]) -> list[Symbolic]:
    """Transpose the 4 x 4 matrix in each half of four vectors, by interleaving twice."""
    low = [k // HALF * HALF + k % HALF // 2 + k % 2 * SIDE for k in range(SIDE)]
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
        if not columns or min(rows.length, columns.length) < SIDE:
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
