"""The base of the tensor-core GEMM kernels. Kernels take all sizes when they run."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ....graph import DType
from ...kernels.code import Buffer, Symbolic
from ..kernels.code import UINT32, variable_type
from ..kernels.product import ceil_div
from ..kernels.source import GpuKernel
from . import ptx
from .addressing import Addressing
from .fragments import TILE_ROWS, Accumulators, OperandFormat, SplitSumReader, first_sum
from .ptx import WARP, NvidiaCode
from .row_scales import FixedScale, RowScales

Store = Callable[[Symbolic, Sequence[Symbolic]], None]  # takes a row's number and its results

# One term of four columns of `Fragments.weights`, in float32.
_PLAIN_WEIGHTS = """
noinline_function float4 plain_weights(
    global const uint *weights, int k, int planes, int plane_words) {
    float4 w = 0;
    for (int plane = k / 16 * planes; plane < (k / 16 + 1) * planes; plane++) {
        global const uint *pairs = weights + plane * plane_words + k % 16 / 2 * 2;
        uint4 two = make_uint4(pairs[0], pairs[1], pairs[16], pairs[17]) << (k % 2 ? 0 : 16);
        w = w + make_float4(upper_f16(two.x), upper_f16(two.y), upper_f16(two.z), upper_f16(two.w));
    }
    return w;
}
"""


@dataclass(frozen=True)
class Epilogue(ABC):
    """What becomes of a product's results."""

    @abstractmethod
    def signature(self) -> dict[str, DType | None]: ...

    def before(self, code: NvidiaCode, args: Mapping[str, Any], item: Symbolic) -> None:
        """Other work that the launch's `blocks` thread blocks share, before they multiply."""
        return

    @abstractmethod
    def begin(self, code: NvidiaCode, args: Mapping[str, Any], column: Symbolic) -> Store:
        """The function that stores four columns, of which at least the first is in bounds."""


@dataclass(frozen=True)
class BlockShape:
    """A thread block's tile, and how its warps divide it."""

    columns: int
    rows: int
    warps: tuple[int, int, int]  # along the columns, the rows and the depth

    @property
    def threads(self) -> int:
        return WARP * self.warps[0] * self.warps[1] * self.warps[2]

    def count(self, rows: int, columns: int) -> int:
        count: int = ceil_div(rows, self.rows) * ceil_div(columns, self.columns)
        return count

    def corner(self, thread: Symbolic) -> tuple[Symbolic, Symbolic, Symbolic]:
        """A warp's first column and row in the block, and its number along the depth."""
        warp, (wide, row_tiles, _) = thread // WARP, self.warps
        left, top = (
            warp % wide * (self.columns // wide),
            warp // wide % row_tiles * (self.rows // row_tiles),
        )
        return left, top, warp // (wide * row_tiles)


class Work(NamedTuple):
    """What one thread block works on."""

    code: NvidiaCode
    args: Mapping[str, Any]
    memory: Buffer  # shared
    top: Symbolic  # its first row
    left: Symbolic  # its first column
    scales: FixedScale


@dataclass(frozen=True)
class TiledProduct(GpuKernel):
    """The warps' sums pass through shared memory, so that the stores are coalesced."""

    operands: OperandFormat
    block: BlockShape
    alignment: int  # of the rows, in bytes: 1, 4 or 16
    addressing: Addressing
    epilogue: Epilogue
    most_words: int  # of shared memory that a block may use
    crowded: bool  # whether to save registers, so that two blocks fit one multiprocessor

    def new_code(self, max_threads: int) -> NvidiaCode:
        return NvidiaCode(self.block.threads)

    def prelude(self) -> str:
        return ptx.PRELUDE + _PLAIN_WEIGHTS

    def signature(self) -> dict[str, DType | None]:
        rows, matrix = self.addressing.signature(self.operands.source), self.operands.signature()
        sizes = dict.fromkeys(("depth", "columns", "padded", "blocks"))
        return rows | matrix | sizes | self.epilogue.signature()

    @property
    def shared_words(self) -> int:
        block = self.block
        return max(self.stage_words, block.warps[2] * block.rows * (block.columns + 4))

    @property
    @abstractmethod
    def stage_words(self) -> int:
        """The words of shared memory that `accumulate` needs."""

    @property
    @abstractmethod
    def row_threads(self) -> int:
        """How many neighbouring threads split the floats of one row."""

    @abstractmethod
    def accumulate(self, work: Work) -> list[Accumulators]:
        """A warp's sums, for each eight of its rows."""

    def write(self, code: NvidiaCode, args: Mapping[str, Any], item: Symbolic) -> None:
        block, result, thread = self.block, self.operands.result, code.thread
        across, pitch = ceil_div(args["columns"], block.columns), block.columns + 4
        top, left = item // across * block.rows, item % across * block.columns
        part_words = block.rows * pitch
        memory = code.shared(UINT32, self.shared_words, "stages")
        self.epilogue.before(code, args, item)
        parts = Buffer(code, f"((local {variable_type(result)} *){memory.text})", result)
        scales = FixedScale(code, code.read(args["scales"], 1))
        if self.operands.scales_rows:
            scales = RowScales(code, block.rows, self.row_threads)
        with scales.attempts():
            sums = self.accumulate(Work(code, args, memory, top, left, scales))
            code.barrier()
            (warp_left, warp_top, part), (row, column) = block.corner(thread), first_sum(code)
            mine = parts + (part * part_words + (warp_top + row) * pitch + warp_left + column)
            for number, eight in enumerate(sums):
                eight.store(mine + number * TILE_ROWS * pitch, pitch)

        quads = block.columns // 4
        column = thread % quads * 4
        with code.when(left + column < args["columns"]):
            gatherer = SplitSumReader(code, args["bias"] + (left + column), args["scales"], 4)
            height = code.minimum(args["rows"] - top, block.rows)
            store, first = self.epilogue.begin(code, args, left + column), thread // quads
            with code.unrolled(4, height, first, block.threads // quads) as row:
                place = parts + (row * pitch + column)
                places = [place + k * part_words for k in range(block.warps[2])]
                repair = functools.partial(self._repair, code, args, top + row, left + column)
                store(top + row, gatherer.results(places, repair, scales.inverse(row)))

    def _repair(
        self, code: NvidiaCode, args: Mapping[str, Any], row: Symbolic, column: Symbolic, sums: str
    ) -> None:
        """A row with a number that its halves cannot hold has no finite sums. They are redone."""
        addressing, weights = self.addressing, args["weights"] + column * 8
        with code.block(f"if (!isfinite({sums}.x))"):
            corner = addressing.row(code, args, row)
            code.line(f"{sums} = 0;")
            with code.unrolled(1, args["depth"]) as k:
                term = addressing.term(code, args, k)
                x = code.read(args["x"], *addressing.element(args, corner, term))
                sizes = f"{k.text}, {self.operands.planes}, 8 * {args['padded'].text}"
                code.line(f"{sums} = {sums} + plain_weights({weights.text}, {sizes}) * {x.text};")
            code.line(f"{sums} = {sums} * {code.read(args['scales'], 1).text};")
