"""A product whose operands come through a pipeline of stages in shared memory.

A stage holds weights as [depth tile, plane, columns], and then some cache lines of each row.
"""

from __future__ import annotations

from dataclasses import dataclass

from ...kernels.code import Buffer, Symbolic
from ..kernels.product import ceil_div
from .fragments import FRAGMENT_WORDS, TILE_COLUMNS, TILE_ROWS, Accumulators, load_operands, split
from .ptx import WARP, NvidiaCode
from .tiled_product import TiledProduct, Work

_LINE = 128  # bytes in a cache line, and in one pass through the banks of shared memory
_MOST_WORDS = 24 << 10  # of all stages, so that two thread blocks fit one multiprocessor of Hopper


@dataclass(frozen=True)
class StagedProduct(TiledProduct):
    @property
    def depth_tiles(self) -> int:
        """The tiles of depth in a stage."""
        deep = self.block.warps[2]
        return max(deep, _LINE * min(2, deep) // self.operands.tile_bytes)

    @property
    def weight_words(self) -> int:
        return self.depth_tiles * self.operands.planes * self.block.columns * 8

    @property
    def row_words(self) -> int:
        """The words of one row in a stage."""
        return self.depth_tiles * self.operands.tile_bytes // 4

    @property
    def row_threads(self) -> int:
        return self.row_words // 4

    @property
    def words(self) -> int:
        """The words of one stage."""
        return self.weight_words + self.block.rows * self.row_words

    @property
    def stages(self) -> int:
        return max(2, min(4, min(_MOST_WORDS, self.most_words) // self.words))

    @property
    def stage_words(self) -> int:
        return self.stages * self.words

    def row_word(self, row: Symbolic, byte: Symbolic) -> Symbolic:
        """Where in a stage a row's byte is. Neighbouring rows start in different banks."""
        shifted = byte ^ row * self.operands.tile_bytes % _LINE
        word: Symbolic = self.weight_words + row * self.row_words + shifted // 4
        return word

    def accumulate(self, work: Work) -> list[Accumulators]:
        code, args = work.code, work.args
        block, operands, (wide, row_tiles, deep) = self.block, self.operands, self.block.warps
        tiles = block.columns // wide // TILE_COLUMNS
        sums = [
            Accumulators(code, operands, tiles) for _ in range(block.rows // row_tiles // TILE_ROWS)
        ]
        pipeline = _Pipeline(self, work)
        for first in range(self.stages - 1):
            pipeline.start(code.index(first))
        with code.loop(ceil_div(args["depth"], operands.depth * self.depth_tiles)) as step:
            stage = pipeline.finish(step)
            for k in range(0, self.depth_tiles, deep):
                self._multiply(code, stage, k, sums)
                if not k:  # the tensor cores have work by now
                    pipeline.start(step + (self.stages - 1))
        code.line("await_copies(0);")
        return sums

    def _multiply(
        self, code: NvidiaCode, stage: Buffer, first: int, sums: list[Accumulators]
    ) -> None:
        """A warp's part of its next tile of depth."""
        block, operands, thread = self.block, self.operands, code.thread % WARP
        (left, top, part), plane_words = block.corner(code.thread), block.columns * 8
        k, size = part + first, operands.tile_bytes

        def load(kind: str, place: Buffer) -> str:
            return code.raw(kind, f"*(local {kind} *){place.text}")

        weights = stage + (k * operands.planes * plane_words + left * 8 + thread * FRAGMENT_WORDS)
        tiles = [
            [
                load("uint4", weights + (p * plane_words + column * 8))
                for p in range(operands.planes)
            ]
            for column in range(0, block.columns // block.warps[0], TILE_COLUMNS)
        ]
        place = stage + self.row_word(top + thread // 4, k * size + thread % 4 * (size // 4))
        for n, eight in enumerate(sums):
            eight.add(tiles, load_operands(code, operands, place + n * TILE_ROWS * self.row_words))


class _Pipeline:
    def __init__(self, kernel: StagedProduct, work: Work) -> None:
        code, args, memory, top, left, self._scales = work
        self._kernel, self._code, self._args, self._memory = kernel, code, args, memory
        self._weights = args["weights"] + left * 8
        # A thread copies the same bytes of several rows, so that a warp reads whole cache lines.
        self._unit = max(kernel.alignment, 4)
        across = 4 * kernel.row_words // self._unit
        self._byte = code.thread % across * self._unit
        self._rows = []
        for first in range(0, kernel.block.rows, code.width // across):
            row = code.thread // across + first
            start = kernel.addressing.row(code, args, top + row)
            self._rows.append((kernel.row_word(row, self._byte), start))

    def _stage(self, step: Symbolic) -> Buffer:
        return self._memory + step % self._kernel.stages * self._kernel.words

    def start(self, step: Symbolic) -> None:
        """Start the asynchronous copy of a stage. Past the depth it is filled with zeros."""
        code, terms = self._code, self._kernel.depth_tiles * self._kernel.operands.depth
        with code.when(step * terms < self._args["depth"]):
            self._copy(step)
        code.line("commit_copies();")

    def _copy(self, step: Symbolic) -> None:
        code, args, kernel, stage = self._code, self._args, self._kernel, self._stage(step)
        operands, plane_words = kernel.operands, kernel.block.columns * 8
        planes = ceil_div(args["depth"], operands.depth) * operands.planes
        for first in range(0, kernel.weight_words, 4 * code.width):
            word = code.thread * 4 + first
            plane = step * (kernel.depth_tiles * operands.planes) + word // plane_words
            offset = code.minimum(plane, planes - 1) * args["padded"] * 8 + word % plane_words
            source, wanted = self._weights + offset, plane < planes
            code.line(f"copy16({(stage + word).text}, {source.text}, {wanted.text});")
        k = step * (kernel.depth_tiles * operands.depth) + self._byte // operands.source.itemsize
        addressing, each = kernel.addressing, range(4 if kernel.alignment == 1 else 1)
        terms = [addressing.term(code, args, k + j) for j in each]
        for word, row in self._rows:
            target, elements = stage + word, [addressing.element(args, row, t) for t in terms]
            if kernel.alignment >= 4:
                ((offset, wanted),) = elements
                source = args["x"] + code.where(wanted, offset, 0)
                # Windows overlap, so their elements are worth keeping in the first-level cache.
                cached = "cached_" * (bool(addressing.padded) and self._unit == 16)
                code.line(f"{cached}copy{self._unit}({target.text}, {source.text}, {wanted.text});")
            else:
                four = ", ".join(code.read(args["x"], *element).text for element in elements)
                code.line(f"*{target.text} = as_uint(make_uchar4({four}));")

    def finish(self, step: Symbolic) -> Buffer:
        """Wait for a stage. Floats are split where they lie, four at a time."""
        code, kernel, stage = self._code, self._kernel, self._stage(step)
        code.line(f"await_copies({kernel.stages - 2});")
        if not (operands := kernel.operands).integer:
            if self._unit == 16:  # a thread sees what it copied itself
                places = [stage + word for word, _ in self._rows]
            else:
                code.barrier()
                firsts = range(kernel.weight_words, kernel.words, 4 * code.width)
                places = [stage + (code.thread * 4 + first) for first in firsts]
            floats = [code.raw("float4", f"*(local float4 *){place.text}") for place in places]
            for i, (place, four) in enumerate(zip(places, floats, strict=True)):
                halves = split(code, operands, self._scales.scaled(i, four))
                words = ", ".join(f"{half}.{c}" for half in halves for c in "xy")
                kind = f"uint{2 * len(halves)}"
                code.line(f"*(local {kind} *){place.text} = make_{kind}({words});")
        code.barrier()
        return stage
