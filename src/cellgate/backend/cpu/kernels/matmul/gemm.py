"""The matrix product: loops over the tiles of packed weights and staged rows."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from .....arithmetic.primitives import Value
from .....graph import DType
from .....graph.recording import larger, smaller
from .....graph.tensor import BOOL, FLOAT16, FLOAT32, UINT8
from ....kernels.code import Buffer, Symbolic
from ...llvm.code import LlvmCode
from .microkernel import Tile
from .packing import Packed
from .prefetching import Prefetcher
from .staging import Staging

_BUSY_SUMS = 8  # vectors of sums that keep two multipliers of four cycles' latency busy
_SLAB_BYTES = 16 << 10  # of widened float16 weights, so that they stay in the first-level cache
_NEAR_BYTES = 96 << 10  # of weights that mostly stay in the first-level cache
_FEWEST_AMX_ROWS, _AMX_ROWS = 7, 16  # that are worth a tile instruction, and that fill one

# For `Gemm.work`, in vector instructions.
_AMX_WORK = 8  # for each vector of weights and tile of rows
_FINISHING_WORK = 6  # for each vector of results
_SHARED_CACHE_BYTES = 8  # that come from the shared cache in the time of one

_SUBROUTINE: dict[str, DType | None] = {
    "rows": UINT8,
    "row_stride": None,  # bytes
    "count": None,
    "weights": UINT8,
    "depth": None,
    "first": None,  # panel
    "last": None,
    "sums": UINT8,
    "sum_stride": None,  # elements
    "backward": None,
}

# Takes a row's number, the first column and a vector of results.
Finish = Callable[[Symbolic, Symbolic, Symbolic], None]
# Gives the address of the result at a row's number and a column.
Destination = Callable[[Symbolic, Symbolic], Buffer]


class Windows(NamedTuple):
    """The indirection buffers of rows that are not evenly spaced, or that lie in pieces."""

    starts: Buffer  # for each row, in multiples of the row stride
    places: Buffer | None  # for each group of the depth, its element in a row; None if they adjoin


class _Panel(NamedTuple):
    data: Buffer
    column: Symbolic  # the first


@dataclass(frozen=True)
class Gemm(Staging):
    """A matrix product of one form on one instruction set. Sizes may be ints or values."""

    def multiply(
        self,
        code: LlvmCode,
        rows: Buffer,
        row_stride: Symbolic,
        count: Symbolic,
        weights: Buffer,
        depth: Symbolic,
        panels: tuple[Value, Value],
        finish: Finish,
        backward: Symbolic | None = None,
        windows: Windows | None = None,
        destination: Destination | None = None,
    ) -> None:
        """Multiply `count` rows, `row_stride` bytes apart, by a range of panels.

        There may be up to two blocks of rows, as a triangular recurrence has, and no depth at all.
        `finish` is written once for each vector of each tile shape, so it should be short. Going
        `backward` on every other call starts with the panels that are still in the cache. If
        `destination` says where the results go, those cache lines are fetched ahead.
        """
        rows = code.view(rows, UINT8)
        loops = _Loops(self, code, rows, row_stride, count, depth, finish, windows, destination)
        loops.run(code.view(weights, UINT8), code.index(panels[0]), code.index(panels[1]), backward)

    def tile_panels(self, rows: int = 1) -> int:
        """How many panels a tile of so few rows takes, in order to have enough sums."""
        vectors, sums = self.isa.tile_vectors, self.isa.tile_vectors * self.isa.tile_rows
        if self.form.integer:
            return 1 if rows > 1 or self.paired else min(_BUSY_SUMS, sums) // vectors
        return min(-(-_BUSY_SUMS // (rows * vectors)), sums // (rows * vectors))

    @property
    def full_rows(self) -> int:
        """How many rows it takes to keep the multipliers busy."""
        return _AMX_ROWS if self.tiles else self.isa.tile_rows

    def work(self, rows: int, packed: Packed, part: int = 1, whole: int = 1) -> int:
        """The time, in vector instructions, for these rows and a fraction of the columns.

        With few rows it is mostly that of reading the weights. As far as they fit in the core's own
        cache, that takes one and a half instructions' time for each vector.
        """
        vectors = packed.columns // self.isa.lanes * -(-packed.depth // self.group) * part // whole
        size = packed.data.size * part // whole
        uncached = max(0, size - self.isa.cache_bytes * 3 // 4)
        reading = size * 3 // (2 * self.isa.bytes) + uncached // _SHARED_CACHE_BYTES
        passes = smaller(rows, _AMX_WORK * -(-rows // _AMX_ROWS)) if self.tiles else rows
        finishing = rows * (packed.columns // self.isa.lanes * part // whole) * _FINISHING_WORK
        mixed = smaller(rows, 1) * reading + passes * vectors * 2 // 3  # they overlap in part
        return larger(passes * vectors, mixed) + finishing

    def store_sums(self, code: LlvmCode, **args: Any) -> None:
        """`multiply` into rows of raw sums, by a subroutine that a kernel's products share.

        The arguments are those of `_SUBROUTINE`.
        """
        form = self.form
        variant = self.half, self.paired, self.tiles, self.prefetches, self.panel_columns
        flags = bool(form.dynamic), form.offset_weights, *variant
        name = ".".join(map(str, ("multiply", form.result, self.operand, *flags)))
        if name not in code.writer.defined:
            with code.function(name, _SUBROUTINE) as given:
                sums = code.view(given["sums"], form.result)
                self.multiply(
                    code,
                    given["rows"],
                    given["row_stride"],
                    given["count"],
                    given["weights"],
                    given["depth"],
                    panels=(given["first"], given["last"]),
                    finish=lambda row, column, value: code.store_vector(
                        sums + row * given["sum_stride"] + column, value
                    ),
                    backward=given["backward"] != 0,
                )
        code.invoke(name, [args[key] for key in _SUBROUTINE])


def _line_starts(columns: int) -> list[int]:
    """Columns that touch each cache line of so many 32-bit results, however those are aligned."""
    return [*range(0, columns, 16), columns - 1]


class _Loops(NamedTuple):
    """Writes the loops of one `Gemm.multiply`: over panels, then rows, then the depth."""

    gemm: Gemm
    code: LlvmCode
    rows: Buffer
    row_stride: Symbolic
    row_count: Symbolic
    depth: Symbolic
    finish: Finish
    windows: Windows | None
    destination: Destination | None

    def run(
        self, weights: Buffer, first: Symbolic, last: Symbolic, backward: Symbolic | None
    ) -> None:
        gemm, code, count, depth = self.gemm, self.code, self.row_count, self.depth
        stride, tile_rows = gemm.panel_stride(code, weights, depth), gemm.isa.tile_rows

        def panel_at(turn: Symbolic) -> _Panel:
            n = turn if backward is None else code.where(backward, first + last - 1 - turn, turn)
            return _Panel(weights + n * stride, n * gemm.panel_columns)

        turn = code.variable(first)
        if gemm.tiles:
            with code.when(count >= _FEWEST_AMX_ROWS):
                self.run_on_amx(weights, (first, last), backward)
                turn.set(last)

        # A few rows have too few sums to hide the latency of adding to them, so they take several
        # panels. Wide panels that come from memory go alone, since one stream is read faster.
        wide = gemm.isa.tile_vectors * gemm.isa.bytes > 128
        near = (last - first) * stride <= _NEAR_BYTES if wide else True
        shapes = [(height, gemm.tile_panels(height)) for height in (1, 2, 3)]
        for height, tile_panels in (*shapes, (1, gemm.tile_panels() // 2)):
            if tile_panels > 1:
                with (
                    code.when((count == height) & near),
                    code.loop(last - (tile_panels - 1), turn.get(), tile_panels) as i,
                ):
                    self.tile(height, code.index(0), [panel_at(i + j) for j in range(tile_panels)])
                    turn.set(i + tile_panels)

        with code.loop(last, turn.get()) as i:
            panel, prefetcher = panel_at(i), None
            if gemm.prefetches and not gemm.tiles:
                turns = (count + (tile_rows - 1)) // tile_rows * (depth // gemm.group)
                if gemm.paired:  # one prefetch for each two groups and two vectors
                    turns = turns * gemm.isa.tile_vectors // 4
                prefetcher = Prefetcher(code, panel_at(i + 1).data, stride, turns)
            in_slabs = gemm.half and gemm.isa.slow_halves
            widens = (
                (count > 2 * tile_rows) & (depth > 0) if in_slabs else code.literal(False, BOOL)
            )
            with code.when(~widens):
                heights = range(1, _FEWEST_AMX_ROWS if gemm.tiles else tile_rows + 1)
                for height, row in self.row_tiles(heights):
                    self.tile(height, row, [panel], prefetcher if 2 * height > tile_rows else None)
            if in_slabs:
                with code.when(widens):
                    self.widen_and_multiply(panel, prefetcher)

    def run_on_amx(
        self, weights: Buffer, panels: tuple[Symbolic, Symbolic], backward: Symbolic | None
    ) -> None:
        from .amx_gemm import AmxGemm, Block, Operands

        gemm, vectors = self.gemm, range(self.gemm.isa.tile_vectors)
        assert not self.windows

        def epilogue(block: Block, rows: Sequence[Symbolic]) -> None:
            column = block.number * gemm.panel_columns
            for row in rows:
                for v, result in enumerate([block.result(0, v, row) for v in vectors]):
                    self.finish(row, column + v * gemm.isa.lanes, result)

        operands = Operands(gemm, self.rows, self.row_stride, weights, self.depth)
        AmxGemm(self.code, [operands], self.row_count, len(vectors)).run(panels, backward, epilogue)

    def row_tiles(self, heights: range) -> Iterator[tuple[int, Symbolic]]:
        """A loop over the rows, whose body is written for each height. Gives the first row too.

        The last two tiles share their rows evenly, so that neither has too few sums.
        """
        code, tile_rows = self.code, self.gemm.isa.tile_rows
        row = code.variable(code.index(0))
        with code.repeat(lambda: row.get() < self.row_count):
            left = self.row_count - row.get()
            chosen = code.where(left <= tile_rows, left, code.minimum((left + 1) >> 1, tile_rows))
            for height in heights:
                with code.when(chosen == height):
                    yield height, row.get()
            row.set(row.get() + chosen)

    def starts(self, height: int, row: Symbolic) -> list[Buffer]:
        """The address of each row of a tile."""
        code, numbers = self.code, [row + i for i in range(height)]
        if self.windows:
            return [
                self.rows + code.load(self.windows.starts, n) * self.row_stride for n in numbers
            ]
        starts = [self.rows + n * self.row_stride for n in numbers]
        if height <= 3:
            return starts
        # Through memory, or LLVM would add the stride for each row in each turn of the inner loop.
        return [code.pointer(code.variable_in_memory(code.address(s)).get(), UINT8) for s in starts]

    def element(self, k: Symbolic) -> Symbolic:
        """Where the group at depth k starts in a row."""
        if self.windows is None or self.windows.places is None:
            return k
        return self.code.load(self.windows.places, k // self.gemm.group)

    def tile(
        self,
        height: int,
        row: Symbolic,
        panels: Sequence[_Panel],
        prefetcher: Prefetcher | None = None,
    ) -> None:
        gemm, code = self.gemm, self.code
        starts, data = self.starts(height, row), [panel.data for panel in panels]
        if self.destination and height > 2:  # stores that miss the cache hold up the next tile
            for i, j in itertools.product(range(height), _line_starts(gemm.panel_columns)):
                code.prefetch(self.destination(row + i, panels[0].column + j), write=True)
        if gemm.paired:
            # The registers hold the int16 sums of a whole panel only for a single row.
            count = gemm.isa.tile_vectors if height == 1 else min(gemm.isa.tile_vectors, 2)
            with code.loop(gemm.isa.tile_vectors, step=count) as first:
                sums = Tile(code, gemm, starts, data, [first + v for v in range(count)])
                sums.add_pairs(self.element, prefetcher)
                self.finish_tile(sums, row, panels)
            return
        sums = Tile(code, gemm, starts, data)
        with code.loop(self.depth, step=gemm.group) as k:
            sums.add(k, self.element(k))
            if prefetcher:
                prefetcher.fetch()
        self.finish_tile(sums, row, panels)

    def finish_tile(self, sums: Tile, row: Symbolic, panels: Sequence[_Panel]) -> None:
        for i, results in enumerate(sums.results(self.depth)):
            for j, (vector, result) in enumerate(zip(sums.vectors, results, strict=True)):
                panel = panels[j // self.gemm.isa.tile_vectors]
                self.finish(row + i, panel.column + vector.first, result)

    def widen_and_multiply(self, panel: _Panel, prefetcher: Prefetcher | None) -> None:
        """For many rows and float16 weights, whose conversion would take the multipliers' time.

        Each *slab* of the depth is converted once for all the rows. Between slabs the sums wait
        in memory, so their terms are added in the usual order.
        """
        code, gemm = self.code, replace(self.gemm, half=False)
        columns, lanes, tile_rows = gemm.panel_columns, code.width, gemm.isa.tile_rows
        thickness = _SLAB_BYTES // (4 * columns)
        slab = code.stack(FLOAT32, (1 + thickness) * columns)  # a panel: the bias, then weights
        waiting = code.stack(FLOAT32, 2 * gemm.isa.block_rows * columns)
        for i in range(0, columns, lanes):
            code.store_vector(slab + i, code.load_vector(code.view(panel.data, FLOAT32) + i, lanes))
        halves = code.view(panel.data + gemm.header_bytes, FLOAT16)
        with code.loop(self.depth, step=thickness) as first:
            count = code.minimum(self.depth - first, thickness)
            with code.loop(count * columns, step=columns) as start:
                for i in range(0, columns, lanes):
                    wide = code.load_halves(halves + (first * columns + start + i), lanes)
                    code.store_vector(slab + (columns + start + i), wide)
            for height, row in self.row_tiles(range((tile_rows + 1) // 2, tile_rows + 1)):
                sums = Tile(code, gemm, self.starts(height, row), [code.view(slab, UINT8)])
                totals = [total for vectors in sums.sums for (total,) in vectors]
                places = [waiting + (row * columns + i * lanes) for i in range(len(totals))]
                with code.when(first > 0):
                    for total, place in zip(totals, places, strict=True):
                        total.set(code.load_vector(place, lanes))
                with code.loop(count) as k:
                    sums.add(k, self.element(first + k))
                    if prefetcher:
                        prefetcher.fetch()
                with code.when(first + count < self.depth):
                    for total, place in zip(totals, places, strict=True):
                        code.store_vector(place, total.get())
                with code.when(first + count == self.depth):
                    self.finish_tile(sums, row, [panel])
