"""Large float products on Hopper, with the asynchronous warpgroup instruction `wgmma`.

Each thread copies its own fragments of the weights, a few stages ahead. Rows are split into their
halves once, on their way to shared memory, where `wgmma` reads them for all the warps. It takes
them as [depth tile, half, 16 bytes of depth, row], and pairs a fragment's first words with the
first 16.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from ...kernels.code import Buffer, Symbolic
from ..kernels.product import ceil_div
from ..kernels.source import LaunchTraits
from .fragments import FRAGMENT_WORDS, TERMS, TILE_COLUMNS, TILE_ROWS, Accumulators, split
from .ptx import WARP, NvidiaCode
from .tiled_product import TiledProduct, Work

ROWS, WARPS = 128, 8
_TILES = 2  # of depth in a stage
_CORE_WORDS = 4 * ROWS  # 16 bytes of every row
_TILE_WORDS = 4 * _CORE_WORDS + 16  # the extra puts a stage's two tiles in different banks
_ROW_WORDS = 2 * _TILES * _TILE_WORDS  # of the stage in use and the next
_AHEAD = 3  # stages of weights in flight
_PREFETCHED = 4  # stages by which rows are fetched into the cache, before they are loaded


@dataclass(frozen=True)
class WarpgroupProduct(TiledProduct):
    @property
    def traits(self) -> LaunchTraits:
        """Two of the smaller blocks hide each other's loads and stores."""
        return LaunchTraits(resident=2 if self.crowded and self.tiles == 1 else 0)

    @property
    def tiles(self) -> int:
        """The tiles of columns for each warp."""
        return self.block.columns // WARPS // TILE_COLUMNS

    @property
    def weight_words(self) -> int:
        """The words of weights in one stage."""
        return _TILES * self.operands.planes * self.block.columns * 8

    @property
    def row_threads(self) -> int:
        return 8

    @property
    def stage_words(self) -> int:
        return _ROW_WORDS + (_AHEAD + 1) * self.weight_words

    def accumulate(self, work: Work) -> list[Accumulators]:
        code, args, memory, operands = work.code, work.args, work.memory, self.operands
        totals = [[code.raw("float", "0") for _ in range(ROWS // 2)] for _ in range(self.tiles)]
        rows, weights = _Rows(self, work), _Weights(self, work)
        code.line("#ifdef __OPENCL_VERSION__")  # whose compiler says only sm_90
        code.line('__asm__ volatile(".target sm_90a");')
        code.line("#endif")
        rows.ask(code.index(0))
        for first in range(_AHEAD):
            weights.ask(code.index(first))
        with code.unrolled(1, ceil_div(args["depth"], _TILES * operands.depth)) as step:
            stage = step % 2 * (_TILES * _TILE_WORDS)
            rows.put(stage)
            _instruction(code, "fence.proxy.async.shared::cta")
            rows.ask(step + 1)
            weights.ask(step + _AHEAD)
            _instruction(code, "wgmma.wait_group.sync.aligned 0")
            fragments = weights.take(step)
            code.barrier()
            _instruction(code, "wgmma.fence.sync.aligned")
            for k, (plane, half), m in itertools.product(range(_TILES), TERMS, range(self.tiles)):
                if max(plane, half) < operands.planes:
                    source = memory + stage + (k * _TILE_WORDS + 2 * half * _CORE_WORDS)
                    self._multiply(code, totals[m], fragments[k, plane, m], source)
            _instruction(code, "wgmma.commit_group.sync.aligned")
        _instruction(code, "wgmma.wait_group.sync.aligned 0")
        code.line("await_copies(0);")

        sums = [Accumulators(code, operands, self.tiles) for _ in range(ROWS // TILE_ROWS)]
        for n, eight in enumerate(sums):
            eight.assign([total[4 * n : 4 * n + 4] for total in totals])
        return sums

    def _multiply(self, code: NvidiaCode, totals: list[str], weights: str, rows: Buffer) -> None:
        count = len(totals)
        # In units of 16 bytes: the address, the way to the next depth, and to the next 8 rows.
        strides = _CORE_WORDS // 4 << 16 | TILE_ROWS << 32
        descriptor = f"(ulong)(local_address({rows.text}) >> 4 & 0x3fff) | (ulong){strides}"
        sums, fragment = (
            ", ".join(f"%{i}" for i in r) for r in (range(count), range(count, count + 4))
        )
        outputs = ", ".join(f'"+f"({name})' for name in totals)
        inputs = ", ".join(f'"r"({weights}.{word})' for word in "xyzw")
        code.line(
            f'__asm__ volatile("wgmma.mma_async.sync.aligned.m64n{ROWS}k16.f32.f16.f16 '
            f'{{{sums}}}, {{{fragment}}}, %{count + 4}, 1, 1, 1, 0;" '
            f': {outputs} : {inputs}, "l"({descriptor}) : "memory");'
        )


class _Weights:
    def __init__(self, kernel: WarpgroupProduct, work: Work) -> None:
        code, args, memory, _, left, _ = work
        self._kernel, self._code, self._args = kernel, code, args
        column = left + code.thread // WARP * (kernel.tiles * TILE_COLUMNS)
        self._from = code.pin_global(
            args["weights"] + (column * 8 + code.thread % WARP * FRAGMENT_WORDS)
        )
        self._to = code.pin_shared(memory + (_ROW_WORDS + code.thread * FRAGMENT_WORDS))

    def _slots(self, step: Symbolic) -> dict[tuple[int, ...], Buffer]:
        """A stage's buffers, by tile of depth, plane and tile of columns."""
        kernel, size = self._kernel, self._code.width * FRAGMENT_WORDS
        stage = self._to + step % (_AHEAD + 1) * kernel.weight_words
        keys = itertools.product(range(_TILES), range(kernel.operands.planes), range(kernel.tiles))
        return {key: stage + i * size for i, key in enumerate(keys)}

    def ask(self, step: Symbolic) -> None:
        code, args, operands = self._code, self._args, self._kernel.operands
        tiles = ceil_div(args["depth"], operands.depth)
        for (k, plane, m), slot in self._slots(step).items():
            tile = step * _TILES + k
            number = code.minimum(tile, tiles - 1) * operands.planes + plane
            source = self._from + number * args["padded"] * 8 + m * WARP * FRAGMENT_WORDS
            code.line(f"copy16({slot.text}, {source.text}, {(tile < tiles).text});")
        code.line("commit_copies();")

    def take(self, step: Symbolic) -> dict[tuple[int, ...], str]:
        self._code.line(f"await_copies({_AHEAD});")
        slots = self._slots(step).items()
        return {key: self._code.raw("uint4", f"*(local uint4 *){slot.text}") for key, slot in slots}


class _Rows:
    """A thread takes the same four floats of several rows, and holds them for one stage."""

    def __init__(self, kernel: WarpgroupProduct, work: Work) -> None:
        code, args, memory, top, _, self._scales = work
        self._kernel, self._code, self._args, thread = kernel, code, args, code.thread
        rows = [top + thread // 8 + first for first in range(0, ROWS, code.width // 8)]
        starts = [kernel.addressing.row(code, args, row) for row in rows]
        self._rows = [start._replace(offset=code.pin(start.offset)) for start in starts]
        own = top + thread // 8 + thread % len(rows) * (code.width // 8)
        self._prefetched = kernel.addressing.row(code, args, own).offset
        self._floats = [code.raw("float4", "0") for _ in self._rows]
        self._to = code.pin_shared(
            memory + (thread % 8 // 4 * _TILE_WORDS + thread // 8 * 4 + thread % 4)
        )

    def ask(self, step: Symbolic) -> None:
        code, args = self._code, self._args
        k = step * (_TILES * self._kernel.operands.depth) + code.thread % 8 * 4
        addressing, each = self._kernel.addressing, range(1 if self._kernel.alignment == 16 else 4)
        terms = [addressing.term(code, args, k + j) for j in each]
        for name, row in zip(self._floats, self._rows, strict=True):
            elements = [addressing.element(args, row, term) for term in terms]
            if self._kernel.alignment == 16:
                ((offset, wanted),) = elements
                load = f"*(global float4 *){(args['x'] + offset).text}"
                code.line(f"{name} = {wanted.text} ? {load} : make_float4(0);")
            else:
                four = (code.read(args["x"], *element).text for element in elements)
                code.line(f"{name} = make_float4({', '.join(four)});")
        # Three products hide the wait for memory, and windows are mostly in the cache already.
        if self._kernel.operands.planes == 1 and not addressing.padded:
            self._prefetch(step + _PREFETCHED)

    def _prefetch(self, step: Symbolic) -> None:
        """A row's stage is about one cache line, which one of the row's threads asks for."""
        code, k = self._code, step * (_TILES * self._kernel.operands.depth)
        with code.when((k < self._args["depth"]) & (code.thread % 8 < len(self._rows))):
            code.line(f"prefetch_l2({(self._args['x'] + (self._prefetched + k)).text});")

    def put(self, stage: Symbolic) -> None:
        code, operands = self._code, self._kernel.operands
        for i, name in enumerate(self._floats):
            halves = split(code, operands, self._scales.scaled(i, name))
            words = [f"{half}.{part}" for half in halves for part in "xy"]
            for core, word in enumerate(words):
                place = self._to + stage + (core * _CORE_WORDS + i * code.width // 2)
                code.line(f"*{place.text} = {word};")


def _instruction(code: NvidiaCode, text: str) -> None:
    code.line(f'__asm__ volatile("{text};" ::: "memory");')
