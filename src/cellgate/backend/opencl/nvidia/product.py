"""The product of many rows by a matrix, on tensor cores. Kernels take all sizes when they run."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ....graph import DType
from ...kernels.code import Buffer, Symbolic
from ...kernels.kernel import Argument, Call
from ..code import UINT32, held
from ..limits import Limits
from ..product import Rows, pieces
from ..source import GroupKernel
from . import ptx
from .fragments import FRAGMENT_WORDS, TILE_COLUMNS, TILE_ROWS, Fragments, Operands, Sums, gather
from .ptx import WARP, NvidiaCode

_TILE_WORDS = WARP * FRAGMENT_WORDS


@dataclass(frozen=True)
class Ending(ABC):
    """What becomes of a product's results."""

    @abstractmethod
    def signature(self) -> dict[str, DType | None]: ...

    @abstractmethod
    def store(
        self,
        code: NvidiaCode,
        args: Mapping[str, Any],
        row: Symbolic,
        column: Symbolic,
        results: Sequence[Symbolic],
    ) -> None:
        """Four neighbouring results, of which at least the first is inside the matrix."""


@dataclass(frozen=True)
class Block:
    """A work-group's share, and how its warps divide it."""

    columns: int
    rows: int
    warps: tuple[int, int, int]  # along the columns, the rows and the depth
    reach: int  # tiles of depth that a warp takes from each stage
    stages: int  # of the pipeline from global to local memory

    @property
    def lanes(self) -> int:
        return WARP * self.warps[0] * self.warps[1] * self.warps[2]

    @property
    def depth_tiles(self) -> int:
        return self.warps[2] * self.reach

    def stage_words(self, operands: Operands) -> tuple[int, int]:
        """Of the weights and of the rows."""
        weights = self.depth_tiles * operands.planes * self.columns // TILE_COLUMNS * _TILE_WORDS
        return (
            weights,
            self.depth_tiles * self.rows * operands.depth * operands.source.itemsize // 4,
        )

    def local_words(self, operands: Operands) -> int:
        sums = self.warps[2] * self.rows * (self.columns + 4)
        return max(sums, self.stages * sum(self.stage_words(operands)))

    def cycles(self, operands: Operands, rows: int, columns: int, depth: int, units: int) -> float:
        """An estimate: the slower of the tensor cores and the shared cache, and the ends."""
        stages = pieces(pieces(depth, operands.depth), self.depth_tiles)
        tiles = self.depth_tiles * self.columns // TILE_COLUMNS * self.rows // TILE_ROWS
        stage = max(1.5 * tiles * operands.instructions(), sum(self.stage_words(operands)) / 7)
        groups = pieces(rows, self.rows) * pieces(columns, self.columns)
        waves: int = pieces(groups, units)
        return float(waves * (stages * stage + 800 + self.rows * self.columns * self.warps[2] / 16))


BLOCKS = (
    Block(32, 32, (1, 1, 8), 1, 4),
    Block(64, 64, (2, 1, 4), 1, 4),
    Block(128, 64, (4, 2, 1), 2, 3),
    Block(256, 128, (4, 2, 1), 2, 4),
)


@dataclass(frozen=True)
class TensorProduct(GroupKernel):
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

    def write(self, code: NvidiaCode, args: Mapping[str, Any], item: Symbolic) -> None:
        block, operands, lane = self.block, self.operands, code.lane
        across = pieces(args["columns"], block.columns)
        top, left = item // across * block.rows, item % across * block.columns
        memory = code.local(UINT32, block.local_words(operands), "stages")
        stage_words = sum(block.stage_words(operands))
        warp, (wide, tall, deep) = lane // WARP, block.warps
        columns, rows = block.columns // wide, block.rows // tall
        corner = (warp % wide * columns, warp // wide % tall * rows, warp // (wide * tall))
        sums = [Sums(code, operands, columns // TILE_COLUMNS) for _ in range(rows // TILE_ROWS)]

        fetch = _Fetch(self, code, args, top, left)
        count, ahead = pieces(fetch.tiles, block.depth_tiles), block.stages - 1
        with code.loop(count + ahead) as step:
            code.line(f"await_copies({ahead - 1});")
            code.barrier()
            with code.when(step < count):
                fetch.start(memory + step % block.stages * stage_words, step * block.depth_tiles)
            code.line("commit_copies();")
            with code.when(step >= ahead):
                self._multiply(code, memory + (step + 1) % block.stages * stage_words, corner, sums)

        code.barrier()
        pitch = block.columns + 4
        parts = Buffer(code, f"((local {held(operands.result)} *){memory.text})", operands.result)
        mine = parts + ((corner[2] * block.rows + corner[1]) * pitch + corner[0])
        for number, tile in enumerate(sums):
            tile.store(mine + number * TILE_ROWS * pitch, pitch)
        code.barrier()
        quads = block.columns // 4
        column = lane % quads * 4
        with code.when(left + column < args["columns"]):
            bias = code.raw("uint4", f"*(global uint4 *){(args['bias'] + (left + column)).text}")
            height = code.minimum(args["rows"] - top, block.rows)
            code.line("#pragma unroll 4")
            with code.loop(height, f"lane / {quads}", block.lanes // quads) as row:
                places = [parts + ((k * block.rows + row) * pitch + column) for k in range(deep)]
                self.ending.store(
                    code, args, top + row, left + column, gather(code, places, 4, bias)
                )

    def _multiply(
        self, code: NvidiaCode, stage: Buffer, corner: tuple[Symbolic, ...], sums: list[Sums]
    ) -> None:
        block, operands, lane = self.block, self.operands, code.lane % WARP
        plane_words = block.columns // TILE_COLUMNS * _TILE_WORDS
        lane_words = 2 if operands.integer else 4
        for i in range(block.reach):
            k = corner[2] * block.reach + i
            weights = stage + (
                k * operands.planes * plane_words + corner[0] * 8 + lane * FRAGMENT_WORDS
            )
            tiles = [
                [
                    code.raw(
                        "uint4",
                        f"*(local uint4 *){(weights + (p * plane_words + m * _TILE_WORDS)).text}",
                    )
                    for p in range(operands.planes)
                ]
                for m in range(block.columns // block.warps[0] // TILE_COLUMNS)
            ]
            first = ((k * block.rows + corner[1]) * 4 + lane) * lane_words
            for n, tile in enumerate(sums):
                place = stage + first + (block.stage_words(operands)[0] + n * WARP * lane_words)
                kind = "uint2" if operands.integer else "float4"
                rows = code.raw(kind, f"*(local {kind} *){place.text}")
                tile.add(tiles, [rows] if operands.integer else operands.split(code, rows))


class _Fetch:
    """Copies a stage: weights [depth tile, plane, columns], then rows [depth tile, row]."""

    def __init__(
        self,
        kernel: TensorProduct,
        code: NvidiaCode,
        args: Mapping[str, Any],
        top: Symbolic,
        left: Symbolic,
    ) -> None:
        block, operands = kernel.block, kernel.operands
        self._kernel, self._code, self._args = kernel, code, args
        self.tiles = pieces(args["depth"], operands.depth)
        self._weights = args["weights"] + left * 8
        self._unit = max(kernel.alignment, 4)
        elements = self._unit // operands.source.itemsize
        per_tile = operands.depth // elements
        self._rows = []  # for each of this lane's copies: its number, row start and place in depth
        for first in range(0, block.stage_words(operands)[1] * 4 // self._unit, block.lanes):
            i = code.lane + first
            row = code.minimum(top + i // per_tile % block.rows, args["rows"] - 1)
            k = i // (per_tile * block.rows) * operands.depth + i % per_tile * elements
            self._rows.append((i, Rows.start(args, row), k))

    def start(self, stage: Buffer, tile: Symbolic) -> None:
        code, args, block, operands = (
            self._code,
            self._args,
            self._kernel.block,
            self._kernel.operands,
        )
        weight_words, row_words = block.stage_words(operands)
        plane_words = block.columns * 8
        for first in range(0, weight_words, 4 * block.lanes):
            word = code.lane * 4 + first
            plane = tile * operands.planes + word // plane_words
            wanted = plane < self.tiles * operands.planes
            source = self._weights + (
                code.where(wanted, plane, 0) * args["padded"] * 8 + word % plane_words
            )
            code.line(f"copy16({(stage + word).text}, {source.text}, {wanted.text});")
        for i, start, offset in self._rows:
            k, word = tile * operands.depth + offset, i * (self._unit // 4)
            target = stage + (word + weight_words)
            with code.when(word < row_words):
                if self._kernel.alignment >= 4:
                    wanted = k < args["depth"]
                    source = args["x"] + (start + code.where(wanted, k, 0))
                    code.line(f"copy{self._unit}({target.text}, {source.text}, {wanted.text});")
                else:
                    four = (
                        code.read(args["x"], start + k + j, k + j < args["depth"]) for j in range(4)
                    )
                    code.line(
                        f"*{target.text} = as_uint((uchar4)({', '.join(v.text for v in four)}));"
                    )


def choose_block(matrix: Fragments, rows: int, columns: int, limits: Limits) -> Block:
    operands = matrix.operands
    fitting = (b for b in BLOCKS if 4 * b.local_words(operands) <= limits.tensor_local)
    return min(fitting, key=lambda b: b.cycles(operands, rows, columns, matrix.depth, limits.units))


def multiply(
    matrix: Fragments,
    rows: Rows,
    columns: int,
    limits: Limits,
    ending: Ending,
    args: Mapping[str, Argument],
) -> Call:
    """`args` are the ending's."""
    size = matrix.depth * matrix.operands.source.itemsize
    alignment = next(n for n in (16, 4, 1) if size % n == 0)
    block = choose_block(matrix, rows.count, columns, limits)
    sizes = {"depth": matrix.depth, "columns": columns, "padded": len(matrix.bias)}
    return Call(
        TensorProduct(matrix.operands, block, alignment, ending),
        {**rows.args, "weights": matrix.weights, "bias": matrix.bias, **sizes, **args},
        pieces(rows.count, block.rows) * pieces(columns, block.columns),
    )
