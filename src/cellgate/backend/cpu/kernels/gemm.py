"""The matrix product: loops over the tiles of packed weights and staged rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ....arithmetic.primitives import Value
from ....graph import DType
from ....graph.tensor import BOOL, FLOAT16, FLOAT32, UINT8
from ...kernels.code import Buffer, Symbolic
from ..llvm.code import LlvmCode
from .microkernel import Tile
from .packing import FEWEST_TILED_ROWS, Packing
from .prefetching import Prefetcher

_BUSY_SUMS = 8  # vectors of sums that keep two multipliers of four cycles' latency busy
_SLAB_BYTES = 16 << 10  # of converted weights, which stay in the first-level cache
_NEAR_BYTES = 96 << 10  # weights that mostly stay in the first-level cache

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


class _Panel(NamedTuple):
    data: Buffer
    column: Symbolic  # the first


@dataclass(frozen=True)
class Gemm(Packing):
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
        windows: tuple[Buffer, Buffer] | None = None,
    ) -> None:
        """Multiply `count` rows, `row_stride` bytes apart, by a range of panels.

        `finish` is written once for each vector of each tile shape, so it should be short. Going
        `backward` on every other call starts with the panels that are still in the cache.

        Rows that lie in pieces have `windows`: for each row, at how many `row_stride`s it starts;
        and for each group of the depth, at which element from there.
        """
        loops = _Loops(
            self, code, code.view(rows, UINT8), row_stride, count, depth, finish, windows
        )
        loops.run(code.view(weights, UINT8), code.index(panels[0]), code.index(panels[1]), backward)

    def breadth(self, rows: int = 1) -> int:
        """How many panels so few rows are multiplied by at once."""
        vectors, sums = self.isa.tile_vectors, self.isa.tile_vectors * self.isa.tile_rows
        if self.form.integer:
            return 1 if rows > 1 or self.paired else min(_BUSY_SUMS, sums) // vectors
        return min(-(-_BUSY_SUMS // (rows * vectors)), sums // (rows * vectors))

    def store_sums(self, code: LlvmCode, **args: Any) -> None:
        """`multiply` into rows of raw sums, by a subroutine that a kernel's products share.

        The arguments are those of `_SUBROUTINE`.
        """
        form = self.form
        variant = self.half, self.paired, self.tiles, self.prefetches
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


class _Loops(NamedTuple):
    """Writes one `Gemm.multiply`."""

    products: Gemm
    code: LlvmCode
    rows: Buffer
    row_stride: Symbolic
    row_count: Symbolic
    depth: Symbolic
    finish: Finish
    windows: tuple[Buffer, Buffer] | None

    def run(
        self, weights: Buffer, first: Symbolic, last: Symbolic, backward: Symbolic | None
    ) -> None:
        products, code, count, depth = self.products, self.code, self.row_count, self.depth
        stride, tall = products.panel_stride(code, weights, depth), products.isa.tile_rows

        def panel_at(turn: Symbolic) -> _Panel:
            n = turn if backward is None else code.where(backward, first + last - 1 - turn, turn)
            return _Panel(weights + n * stride, n * products.panel_columns)

        turn = code.variable(first)
        if products.tiles:
            with code.when(count >= FEWEST_TILED_ROWS):
                self.run_on_amx(weights, (first, last), backward)
                turn.set(last)

        # Few rows have too few sums to hide the latency of adding to them, so they take several
        # panels; unless panels are wide and memory is the limit, which feeds one stream faster.
        wide = products.isa.tile_vectors * products.isa.bytes > 128
        near = (last - first) * stride <= _NEAR_BYTES if wide else True
        for height in (1, 2, 3):
            if (breadth := products.breadth(height)) > 1:
                with (
                    code.when((count == height) & near),
                    code.loop(last - (breadth - 1), first, breadth) as i,
                ):
                    self.tile(height, code.index(0), [panel_at(i + j) for j in range(breadth)])
                    turn.set(i + breadth)

        with code.loop(last, turn.get()) as i:
            panel, ahead = panel_at(i), None
            if products.prefetches and not products.tiles:
                each = products.group * (2 if products.paired else 1)  # depth for one prefetch
                turns = (count + (tall - 1)) // tall * (depth // each)
                ahead = Prefetcher(code, panel_at(i + 1).data, stride, turns)
            in_slabs = products.half and products.isa.slow_halves
            widens = count > 2 * tall if in_slabs else code.literal(False, BOOL)
            with code.when(~widens):
                heights = range(1, FEWEST_TILED_ROWS if products.tiles else tall + 1)
                for height, row in self.row_tiles(heights):
                    self.tile(height, row, [panel], ahead if 2 * height > tall else None)
            if in_slabs:
                with code.when(widens):
                    self.widen_and_multiply(panel, ahead)

    def run_on_amx(
        self, weights: Buffer, panels: tuple[Symbolic, Symbolic], backward: Symbolic | None
    ) -> None:
        from .amx_gemm import AmxGemm, Block, Operands

        products, vectors = self.products, range(self.products.isa.tile_vectors)
        assert not self.windows

        def epilogue(block: Block, rows: Sequence[Symbolic]) -> None:
            column = block.number * products.panel_columns
            for row in rows:
                for v, result in enumerate([block.result(0, v, row) for v in vectors]):
                    self.finish(row, column + v * products.isa.lanes, result)

        operands = Operands(products, self.rows, self.row_stride, weights, self.depth)
        AmxGemm(self.code, [operands], self.row_count, len(vectors)).run(panels, backward, epilogue)

    def row_tiles(self, heights: range) -> Iterator[tuple[int, Symbolic]]:
        """A loop over the rows, whose body is written for each height. Gives the first row too.

        The last two tiles share their rows evenly, so that neither has too few sums.
        """
        code, tall = self.code, self.products.isa.tile_rows
        row = code.variable(code.index(0))
        with code.repeat(lambda: row.get() < self.row_count):
            left = self.row_count - row.get()
            chosen = code.where(left <= tall, left, code.minimum((left + 1) >> 1, tall))
            for height in heights:
                with code.when(chosen == height):
                    yield height, row.get()
            row.set(row.get() + chosen)

    def starts(self, height: int, row: Symbolic) -> list[Buffer]:
        numbers = [row + i for i in range(height)]
        places = [self.code.load(self.windows[0], n) for n in numbers] if self.windows else numbers
        return [self.rows + place * self.row_stride for place in places]

    def element(self, k: Symbolic) -> Symbolic:
        """Where the group at depth k starts in a row."""
        return self.code.load(self.windows[1], k // self.products.group) if self.windows else k

    def tile(
        self, height: int, row: Symbolic, panels: Sequence[_Panel], ahead: Prefetcher | None = None
    ) -> None:
        products, code = self.products, self.code
        sums = Tile(code, products, self.starts(height, row), [panel.data for panel in panels])
        if products.paired:
            sums.add_pairs(self.element, ahead)
        else:
            with code.loop(self.depth, step=products.group) as k:
                sums.add(k, self.element(k))
                if ahead:
                    ahead.fetch()
        self.finish_tile(sums, row, panels)

    def finish_tile(self, sums: Tile, row: Symbolic, panels: Sequence[_Panel]) -> None:
        isa = self.products.isa
        for i, results in enumerate(sums.results(self.depth)):
            for j, result in enumerate(results):
                panel, vector = divmod(j, isa.tile_vectors)
                self.finish(row + i, panels[panel].column + vector * isa.lanes, result)

    def widen_and_multiply(self, panel: _Panel, ahead: Prefetcher | None) -> None:
        """For many rows and float16 weights, whose conversion would take the multipliers' time.

        Each *slab* of the depth is converted once for all the rows. Between slabs the sums wait
        in memory, so their terms are added in the usual order.
        """
        code, products = self.code, replace(self.products, half=False)
        across, lanes, tall = products.panel_columns, code.width, products.isa.tile_rows
        thickness = _SLAB_BYTES // (4 * across)
        slab = code.stack(FLOAT32, (1 + thickness) * across)  # a panel: the bias, then weights
        waiting = code.stack(FLOAT32, products.isa.block_rows * across)
        for i in range(0, across, lanes):
            code.store_vector(slab + i, code.load_vector(code.view(panel.data, FLOAT32) + i, lanes))
        halves = code.view(panel.data + products.header_bytes, FLOAT16)
        with code.loop(self.depth, step=thickness) as first:
            count = code.minimum(self.depth - first, thickness)
            with code.loop(count * across, step=across) as start:
                for i in range(0, across, lanes):
                    wide = code.load_halves(halves + (first * across + start + i))
                    code.store_vector(slab + (across + start + i), wide)
            for height, row in self.row_tiles(range((tall + 1) // 2, tall + 1)):
                sums = Tile(code, products, self.starts(height, row), [code.view(slab, UINT8)])
                totals = [total for vectors in sums.sums for (total,) in vectors]
                places = [waiting + (row * across + i * lanes) for i in range(len(totals))]
                with code.when(first > 0):
                    for total, place in zip(totals, places, strict=True):
                        total.set(code.load_vector(place, lanes))
                with code.loop(count) as k:
                    sums.add(k, self.element(first + k))
                    if ahead:
                        ahead.fetch()
                with code.when(first + count < self.depth):
                    for total, place in zip(totals, places, strict=True):
                        code.store_vector(place, total.get())
                with code.when(first + count == self.depth):
                    self.finish_tile(sums, row, [panel])
