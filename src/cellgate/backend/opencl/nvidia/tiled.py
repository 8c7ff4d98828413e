"""What the products of many rows by a matrix share. Kernels take all sizes when they run."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ....graph import DType
from ...kernels.code import Buffer, Symbolic
from ..code import UINT32, held
from ..product import Rows, pieces
from ..source import GroupKernel
from . import ptx
from .fragments import TILE_ROWS, Operands, Sums, first_sum, gather
from .ptx import WARP, NvidiaCode

Store = Callable[[Symbolic, Sequence[Symbolic]], None]  # takes a row's number and its results


@dataclass(frozen=True)
class Ending(ABC):
    """What becomes of a product's results."""

    @abstractmethod
    def signature(self) -> dict[str, DType | None]: ...

    @abstractmethod
    def begin(self, code: NvidiaCode, args: Mapping[str, Any], column: Symbolic) -> Store:
        """For four columns, of which at least the first is inside the matrix."""


@dataclass(frozen=True)
class Block:
    """A work-group's share, and how its warps divide it."""

    columns: int
    rows: int
    warps: tuple[int, int, int]  # along the columns, the rows and the depth

    @property
    def lanes(self) -> int:
        return WARP * self.warps[0] * self.warps[1] * self.warps[2]

    def groups(self, rows: int, columns: int) -> int:
        groups: int = pieces(rows, self.rows) * pieces(columns, self.columns)
        return groups

    def corner(self, lane: Symbolic) -> tuple[Symbolic, Symbolic, Symbolic]:
        """A warp's first column and row in the block, and its number along the depth."""
        warp, (wide, tall, _) = lane // WARP, self.warps
        left, top = warp % wide * (self.columns // wide), warp // wide % tall * (self.rows // tall)
        return left, top, warp // (wide * tall)


@dataclass(frozen=True)
class TiledProduct(GroupKernel):
    """The warps' sums meet in local memory, so that results are written row by row."""

    operands: Operands
    block: Block
    alignment: int  # of the rows, in bytes: 1, 4 or 16
    ending: Ending

    def new_code(self) -> NvidiaCode:
        return NvidiaCode(self.block.lanes)

    def prelude(self) -> str:
        return ptx.PRELUDE

    def signature(self) -> dict[str, DType | None]:
        matrix = {"weights": UINT32, "bias": self.operands.result}
        sizes = dict.fromkeys(("depth", "columns", "padded"))
        return Rows.signature(self.operands.source) | matrix | sizes | self.ending.signature()

    @property
    @abstractmethod
    def stage_words(self) -> int:
        """Of the local memory that `accumulate` needs."""

    @abstractmethod
    def accumulate(
        self,
        code: NvidiaCode,
        args: Mapping[str, Any],
        memory: Buffer,
        top: Symbolic,
        left: Symbolic,
    ) -> list[Sums]:
        """A warp's sums, for each eight of its rows."""

    def write(self, code: NvidiaCode, args: Mapping[str, Any], item: Symbolic) -> None:
        block, result, lane = self.block, self.operands.result, code.lane
        across, pitch = pieces(args["columns"], block.columns), block.columns + 4
        top, left = item // across * block.rows, item % across * block.columns
        part_words = block.rows * pitch
        memory = code.local(UINT32, max(self.stage_words, block.warps[2] * part_words), "stages")
        sums = self.accumulate(code, args, memory, top, left)
        code.barrier()

        parts = Buffer(code, f"((local {held(result)} *){memory.text})", result)
        (warp_left, warp_top, part), (row, column) = block.corner(lane), first_sum(code)
        mine = parts + (part * part_words + (warp_top + row) * pitch + warp_left + column)
        for number, eight in enumerate(sums):
            eight.store(mine + number * TILE_ROWS * pitch, pitch)
        code.barrier()

        quads = block.columns // 4
        column = lane % quads * 4
        with code.when(left + column < args["columns"]):
            bias = code.raw("uint4", f"*(global uint4 *){(args['bias'] + (left + column)).text}")
            height = code.minimum(args["rows"] - top, block.rows)
            store, first = self.ending.begin(code, args, left + column), lane // quads
            with code.unrolled(4, height, first, block.lanes // quads) as row:
                place = parts + (row * pitch + column)
                places = [place + k * part_words for k in range(block.warps[2])]
                store(top + row, gather(code, places, 4, bias))
