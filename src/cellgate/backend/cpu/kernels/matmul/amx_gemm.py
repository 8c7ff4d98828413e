"""Int8 matrix products on AMX's tile registers.

A tile instruction multiplies up to 16 rows of 64 bytes by 16 columns, into int32 sums that wrap as
the vector ones do. It takes the weights just as they are packed for `vpdpbusd`, so the same panels
serve the vector microkernel when there are few rows.

Tile instructions run beside vector ones, so the loop is software-pipelined. A *block* is one tile
of rows by up to four vectors of columns. Its sums are stored to a buffer in the first-level cache,
and its epilogue runs while the next block is multiplied. The two only overlap if their instructions
alternate finely: a run of tile instructions stalls the core, above all when the other hardware
thread is busy.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from .....graph.tensor import INT32, UINT8
from ....kernels.code import Buffer, Symbolic
from ...isa.amx import TILE_BYTES, TILE_ROWS, AmxCode
from ...llvm.code import LlvmCode
from .microkernel import Columns
from .packing import Packing, round_up

# Tile registers. The sums take 0 to 3, and the others are used in turn.
_ROWS, _WEIGHTS = (4, 5), (6, 7)
_LINE = 64  # bytes
# Vector instructions between two tile instructions, at most. One of the core's two vector
# multipliers is off while tiles are at work, so they should not be spread further than helps.
_GAP = 48
_PREFETCHES = 4  # cache lines for each tile of weights that is loaded


class Operands(NamedTuple):
    """Of one product: staged rows that are `stride` bytes apart, and packed weights."""

    products: Packing
    rows: Buffer
    stride: Symbolic
    weights: Buffer
    depth: Symbolic


class Block(NamedTuple):
    """A block whose sums are in the buffer, as its epilogue sees it."""

    gemm: AmxGemm
    number: Symbolic  # along the columns
    stop: Symbolic  # the end of its rows
    origin: Symbolic  # where in the buffer the sums of row 0 would be

    def result(self, product: int, vector: int, row: Symbolic) -> Symbolic:
        """What `Gemm.multiply` would give for one of the block's vectors in one of its rows."""
        gemm, operands = self.gemm, self.gemm.operands[product]
        columns = gemm.columns(operands, self.number, vector)
        place = gemm.sums(self.origin, row, product * gemm.vectors + vector)
        total = columns.start() + gemm.code.load_vector(place, gemm.code.width)
        return columns.result(total, operands.rows + row * operands.stride, operands.depth)


class AmxGemm:
    """Writes one or more products of `count` rows, in blocks that are `vectors` wide."""

    def __init__(
        self, code: LlvmCode, operands: Sequence[Operands], count: Symbolic, vectors: int
    ) -> None:
        assert isinstance(code, AmxCode)
        self.code: AmxCode = code
        self.operands, self.vectors, self._count = operands, vectors, count
        self._tiles = (count + (TILE_ROWS - 1)) // TILE_ROWS
        # An odd number of vectors spreads the rows of sums over the cache's sets.
        self._pitch = (len(operands) * vectors | 1) * code.width
        self._buffer = code.stack(INT32, 2 * TILE_ROWS * self._pitch)

    def columns(self, operands: Operands, block: Symbolic, vector: int) -> Columns:
        """One of a block's vectors. A block that is narrower than a panel may lie across two."""
        products, across = operands.products, operands.products.isa.tile_vectors
        panel, number = block, vector
        if across != self.vectors:
            index: Any = block * self.vectors + vector
            panel, number = index // across, index % across
        start = operands.weights + panel * products.panel_bytes(operands.depth)
        return Columns(self.code, products, start, number)

    def sums(self, origin: Symbolic, row: Symbolic, vector: Any) -> Buffer:
        code = self.code
        return code.advance(self._buffer, origin + row * self._pitch + vector * code.width)

    def run(
        self,
        blocks: tuple[Symbolic, Symbolic],
        backward: Symbolic | None,
        epilogue: Callable[[Block, Sequence[Symbolic]], None],
        at_once: int = 4,
        unroll: int = 1,
    ) -> None:
        """Multiply by a range of blocks along the columns, as `Gemm.multiply` does by panels.

        `epilogue` gets the numbers of a block's rows, `at_once` at a time. The last row is repeated
        to make up that many. Each call is interleaved with `unroll` tiles of the depth.
        """
        code, count, (first, last) = self.code, self._count, blocks
        # All tiles of rows have one height. The last may overlap the one before, and so reads no
        # further than the rows go.
        height = code.minimum(round_up((count + self._tiles - 1) // self._tiles, at_once), count)
        waiting = [code.variable(code.index(0)) for _ in Block._fields[1:]]
        row = code.variable(code.index(0))  # the next for the epilogue
        half = code.variable(code.index(0))  # where the half of the buffer that is free starts

        def number(turn: Symbolic) -> Any:
            return turn if backward is None else code.where(backward, first + last - 1 - turn, turn)

        def finish_rows() -> None:
            numbers = [code.minimum(row.get() + i, previous.stop - 1) for i in range(at_once)]
            epilogue(previous, numbers)
            row.set(row.get() + at_once)

        code.configure_tiles([*[height] * _WEIGHTS[0], *[code.index(TILE_ROWS)] * len(_WEIGHTS)])
        # One more turn, which multiplies nothing, runs the epilogue of the last block.
        with (
            code.loop(last + 1, first) as turn,
            code.loop(code.where(turn < last, self._tiles, 1)) as tile,
        ):
            previous = Block(self, *(variable.get() for variable in waiting))
            stop = code.minimum((tile + 1) * height, count)
            origin = half.get() - (stop - height) * self._pitch
            with code.loop(code.where(turn < last, code.index(len(self.operands)), 0)) as product:
                tiles = _Tiles(self, product, (number(turn), number(turn + 1)), tile, stop - height)
                for register in range(self.vectors):
                    code.zero_tile(register)
                k, reach = code.variable(code.index(0)), unroll * TILE_BYTES
                with code.repeat(lambda: k.get() < tiles.depth):
                    overlaps = (row.get() < previous.stop) & (k.get() + reach <= tiles.depth)
                    with code.when(overlaps):
                        instructions = list(tiles.instructions(k.get(), unroll))
                        code.writer.interleave(finish_rows, instructions, _GAP * 8 * code.isa.bytes)
                    with code.when(~overlaps):
                        for instruction in tiles.instructions(k.get(), 1):
                            instruction()
                    k.set(k.get() + code.where(overlaps, code.index(reach), TILE_BYTES))
                for v in range(self.vectors):
                    place = self.sums(origin, stop - height, product * self.vectors + v)
                    code.store_tile(v, place, code.index(4 * self._pitch))
            with code.repeat(lambda: row.get() < previous.stop):
                finish_rows()
            for variable, value in zip(waiting, (number(turn), stop, origin), strict=True):
                variable.set(value)
            row.set(tile * height)
            half.set(TILE_ROWS * self._pitch - half.get())
        code.release_tiles()


class _Tiles:
    """Where the tiles of one product are, for the block that starts at row `top`."""

    def __init__(
        self,
        gemm: AmxGemm,
        product: Symbolic,
        numbers: tuple[Symbolic, Symbolic],
        tile: Symbolic,
        top: Symbolic,
    ) -> None:
        """`numbers` are those of this block and of the next one along the columns."""
        code = self._code = gemm.code

        def chosen(of: Callable[[Operands], Symbolic]) -> Symbolic:
            value, *others = map(of, gemm.operands)
            for i, other in enumerate(others, 1):
                value = code.where(product == i, other, value)
            return value

        def weights(block: Symbolic, vector: int) -> Buffer:
            def start(each: Operands) -> Symbolic:
                return code.address(gemm.columns(each, block, vector).weights(code.index(0)))

            return code.pointer(chosen(start), UINT8)

        self.depth = chosen(lambda each: round_up(each.depth, TILE_BYTES))
        self._stride = chosen(lambda each: each.stride)
        rows = chosen(lambda each: code.address(each.rows))
        self._rows = code.pointer(rows + top * self._stride, UINT8)
        self._weights = [weights(numbers[0], v) for v in range(gemm.vectors)]
        self._across = gemm.operands[0].products.panel_columns
        self._ahead: Buffer | None = None
        if any(each.products.prefetches for each in gemm.operands):
            # Each tile of rows fetches an equal part of the next panel, as far as it can.
            self._lines = gemm.vectors * _PREFETCHES
            part = TILE_BYTES * self._across // gemm._tiles
            self._gap = code.minimum(part // self._lines + 1, _LINE)
            size = self.depth // TILE_BYTES * self._lines * self._gap
            self._ahead = weights(numbers[1], 0) + tile * size

    def instructions(self, start: Symbolic, count: int) -> Iterator[Callable[[], None]]:
        """What adds `count` tiles of the depth to the sums, one instruction at a time."""
        code, stride = self._code, self._code.index(4 * self._across)
        for i in range(count):
            k, rows = start + i * TILE_BYTES, _ROWS[i % 2]
            yield partial(code.load_tile, rows, self._rows + k, self._stride)
            for v, weights in enumerate(self._weights):
                register = _WEIGHTS[v % 2]
                source = weights + k * self._across
                yield partial(code.load_tile, register, source, stride, streams=True)
                yield partial(self._multiply, k, v, rows, register)

    def _multiply(self, k: Symbolic, vector: int, rows: int, weights: int) -> None:
        self._code.dot_tiles(vector, rows, weights)
        if self._ahead is not None:
            for i in range(vector * _PREFETCHES, (vector + 1) * _PREFETCHES):
                self._code.prefetch(self._ahead + (k // TILE_BYTES * self._lines + i) * self._gap)
