"""AMX in plain vector code, so that the kernels which use it are tested on any processor."""

from dataclasses import replace

from cellgate.backend.cpu.isa import amx, host
from cellgate.backend.cpu.llvm.code import LlvmCode
from cellgate.graph.tensor import FLOAT32, INT8, INT32, UINT8

_REGISTER = amx.TILE_ROWS * amx.TILE_BYTES


class _Emulated(amx.AmxCode):
    """Tiles are stack memory. As on the real thing, a load reads only the configured rows."""

    def configure_tiles(self, heights):
        self._heights, self._tiles = heights, self.stack(UINT8, 8 * _REGISTER)

    def release_tiles(self):
        del self._tiles

    def _tile(self, register):
        return self._tiles + register * _REGISTER

    def _copy(self, *args):
        """A subroutine, as `dot_tiles` is, so that the kernels stay quick to compile."""
        if "copy_tile" not in self.writer.defined:
            sizes = dict.fromkeys(("source stride", "target stride", "rows"))
            with self.function("copy_tile", {"source": UINT8, "target": UINT8, **sizes}) as given:
                source, target, source_stride, target_stride, rows = given.values()
                with self.loop(rows) as row:
                    line = self.load_vector(source + row * source_stride, amx.TILE_BYTES)
                    self.store_vector(target + row * target_stride, line)
        self.invoke("copy_tile", args)

    def zero_tile(self, register):
        self.store_vector(zeros := self.stack(UINT8, 64), self.spread(self.literal(0, UINT8), 64))
        self._copy(zeros, self._tile(register), 0, amx.TILE_BYTES, amx.TILE_ROWS)

    def load_tile(self, register, source, stride, streams=False):
        self._copy(source, self._tile(register), stride, amx.TILE_BYTES, self._heights[register])

    def store_tile(self, register, target, stride):
        self._copy(self._tile(register), target, amx.TILE_BYTES, stride, self._heights[register])

    def dot_tiles(self, sums, rows, weights):
        assert len({sums, rows, weights}) == 3
        if "dot_tiles" not in self.writer.defined:
            tiles = {"c": INT32, "a": UINT8, "b": INT8}
            with (
                self.function("dot_tiles", {**tiles, "rows": None, "groups": None}) as given,
                self.loop(given["rows"]) as row,
                self.loop(given["groups"]) as group,
            ):
                place = given["c"] + 16 * row
                a = self.load_group(given["a"] + (amx.TILE_BYTES * row + 4 * group))
                b = self.load_vector(given["b"] + amx.TILE_BYTES * group, 64)
                self.store_vector(place, self.dot(self.load_vector(place, 16), a, b))
        heights = self._heights[sums], self._heights[weights]
        self.invoke("dot_tiles", [*map(self._tile, (sums, rows, weights)), *heights])

    def dot(self, sums, rows, weights):
        """`vpdpbusd`."""
        if weights.dtype != INT8:
            return LlvmCode.dot(self, sums, rows, weights)
        products = self.cast(self.bitcast(rows, UINT8), INT32) * self.cast(weights, INT32)
        return sum((self.shuffle(products, products, range(i, 64, 4)) for i in range(4)), sums)

    def entries(self, table, index):
        place = self.stack(FLOAT32, 32)
        self.store_vector(place, self.constant_vector(table, FLOAT32))
        return self.load(place, index & 31)

    def scaled_by_octaves(self, x, octaves):
        exponent = self.cast(self.math("floor", octaves), INT32)
        return x * self.bitcast((exponent + 127) << 23, FLOAT32)

    def register_width(self, *operands):
        """None, which turns off x86's own forms of the fixed-point operations."""
        return 0

    saturate, translate, lookup = LlvmCode.saturate, LlvmCode.translate, LlvmCode.lookup


def emulated():
    features = host.instruction_sets()[0].features
    return replace(amx.AMX, name="emulated amx", code=_Emulated, features=features, stage_vectors=1)
