"""The operands of the matrix product: packed weights and staged rows.

Weights are cut into *panels* of `tile_vectors` vectors of columns. A panel is one run of memory: a
header of per-column words, then for each group of the depth the panel's vectors. Integer rows are
first *staged*: converted to the type that `dot` takes, and followed by what is known of the row.

With u = q + shift the staged value of q, z' = z + shift and C the column sums of w - wz,

    sum (w - wz)(q - z)  =  sum w u  -  z' C  -  wz sum u

The second term is folded into the bias unless each row has its own z. With `SIGNS_APART`, `dot`
takes |u| times ~w for a negative u, which is w u + u, so the sum of the negative u comes off too.
Each float sum adds its terms in the order of the depth, so it does not depend on the tile.
"""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ....arithmetic import dynamic
from ....arithmetic.primitives import Value
from ....graph import Array, DType
from ....graph.recording import larger, smaller
from ....graph.tensor import FLOAT16, FLOAT32, INT8, INT16, INT32, UINT8
from ....lowering.matrix import Form, Matrix
from ...kernels.code import Buffer, Symbolic
from ..llvm.code import LlvmCode
from ..llvm.instruction_set import InstructionSet
from ..llvm.processor import SIGNS_APART

ROW_SUM, ROW_NEGATIVES, ROW_ZERO, ROW_SCALE = range(4)  # the words after a staged row
# The int32 words after a paired panel's header: how many groups are in quads and how many there are
# in all, the bytes from the panel's start to its weights and to the next panel, and then a list of
# uint16, which says at which element of the depth each group starts.
PAIR_QUAD_GROUPS, PAIR_GROUPS, PAIR_WEIGHTS, PAIR_STRIDE, PAIR_LIST = range(5)
FEWEST_TILED_ROWS = 4
_TILE_ROWS, _TILE_DEPTH = 16, 64
_TILE_WORK = 3  # for each vector of weights and tile of rows, in vector instructions
_PACKED_AT_ONCE = 1 << 19  # bytes, so that packing needs no second copy of the weights
_HUGE_PAGE = 2 << 20
_FINISHING_WORK = 6  # vector instructions on each vector of results
_SHARED_CACHE_BYTES = 8  # that come from the shared cache in the time of one vector instruction


def round_up(n: Value, multiple: int) -> Value:
    return (n + (multiple - 1)) // multiple * multiple


def aligned_bytes(size: int) -> Array:
    """Zeros. Large blocks get huge pages, which spread evenly over a cache."""
    if size < _HUGE_PAGE // 4 or not hasattr(mmap, "MADV_HUGEPAGE"):
        memory, alignment = np.zeros(size + 64, np.uint8), 64
    else:
        try:
            pages = mmap.mmap(-1, round_up(size, _HUGE_PAGE) + _HUGE_PAGE, mmap.MAP_PRIVATE)
        except OSError as error:
            raise MemoryError from error
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        memory, alignment = np.frombuffer(pages, np.uint8), _HUGE_PAGE
    start = -memory.ctypes.data % alignment
    return memory[start : start + size]


@dataclass(frozen=True, eq=False)
class Packed:
    data: Array  # bytes
    depth: int
    panels: int
    columns: int  # of all the panels


@dataclass(frozen=True)
class Packing:
    """The layout of the operands of one form of product. Sizes may be ints or values."""

    isa: InstructionSet
    form: Form
    half: bool = False  # float weights are stored as float16
    paired: bool = False  # int8 weights are in the order that `pairing` gives them
    tiles: bool = False  # all but a few rows go through `amx_gemm`
    prefetches: bool = False  # the next panel is fetched while the rows pass this one

    @property
    def panel_columns(self) -> int:
        return self.isa.lanes * self.isa.tile_vectors

    @property
    def group(self) -> int:
        if self.operand == SIGNS_APART:
            return 4
        return self.isa.group_bytes // self.operand.itemsize if self.form.integer else 1

    @property
    def operand(self) -> DType:
        """The type of a staged row."""
        if not self.form.integer:
            return FLOAT32
        return INT16 if self.form.source == INT16 else self.isa.operand

    @property
    def storage(self) -> DType:
        """The type of a packed weight."""
        return INT8 if self.form.integer else FLOAT16 if self.half else FLOAT32

    @property
    def header_bytes(self) -> int:
        return 4 * len(self.header) * self.panel_columns

    @property
    def header(self) -> tuple[str, ...]:
        """The names of a panel's per-column words."""
        dynamic_words = ("sums", "scales") if self.form.dynamic else ()
        return ("bias", *dynamic_words, *("zeros",) * self.form.offset_weights)

    @property
    def _shift(self) -> int:
        if self.operand == INT16:
            return 0
        return 128 * ((self.operand == UINT8) - (self.form.source == UINT8))

    @property
    def has_row_words(self) -> bool:
        """Whether staging needs a whole row at once, as `stage_rows` has and `staged` has not."""
        return bool(self.form.dynamic or self.form.offset_weights or self.operand == SIGNS_APART)

    def padded_depth(self, depth: Value) -> Value:
        return round_up(depth, _TILE_DEPTH if self.tiles else self.group)

    def panel_bytes(self, depth: Value) -> Value:
        """Of a panel that is not paired."""
        column = self.padded_depth(depth) * self.storage.itemsize
        return self.header_bytes + column * self.panel_columns

    def panel_stride(self, code: LlvmCode, weights: Buffer, depth: Symbolic) -> Symbolic:
        if not self.paired:
            return code.index(self.panel_bytes(depth))
        words = code.view(code.view(weights, UINT8) + self.header_bytes, INT32)
        return code.index(code.load(words, PAIR_STRIDE))

    def row_bytes(self, depth: Value) -> Value:
        """Of a staged row. A float row needs no staging, and may have any stride."""
        size = round_up(depth, self.group) * self.operand.itemsize + 16 * self.has_row_words
        return round_up(size, self.isa.bytes)

    @property
    def full_rows(self) -> int:
        """How many rows it takes to keep the multipliers busy."""
        return _TILE_ROWS if self.tiles else self.isa.tile_rows

    def work(self, rows: int, packed: Packed, part: int = 1, whole: int = 1) -> int:
        """The time, in vector instructions, for these rows and a fraction of the columns.

        With few rows it is mostly that of reading the weights. As far as they fit in the core's own
        cache, that takes one and a half instructions' time for each vector.
        """
        vectors = packed.columns // self.isa.lanes * -(-packed.depth // self.group) * part // whole
        size = packed.data.size * part // whole
        uncached = max(0, size - self.isa.cache_bytes * 3 // 4)
        reading = size * 3 // (2 * self.isa.bytes) + uncached // _SHARED_CACHE_BYTES
        passes = smaller(rows, _TILE_WORK * -(-rows // _TILE_ROWS)) if self.tiles else rows
        finishing = rows * (packed.columns // self.isa.lanes * part // whole) * _FINISHING_WORK
        mixed = smaller(rows, 1) * reading + passes * vectors * 2 // 3  # they overlap in part
        return larger(passes * vectors, mixed) + finishing

    def pack(self, matrix: Matrix, run: int) -> Packed:
        """The targets take turns, each with a `run` of its columns. The last runs are padded."""
        targets, (width, depth) = len(matrix.parts), matrix.parts[0].shape
        across = self.panel_columns
        columns = round_up(targets * round_up(width, run), across)
        turn, column = np.divmod(np.arange(width), run)
        places = (turn * targets + np.arange(targets)[:, None]) * run + column

        def by_panel(array: Array) -> Array:
            padded = np.zeros(columns, array.dtype)
            padded[places] = array
            return padded.reshape(-1, across)

        def body(first: int, count: int) -> Array:
            """The weights of some panels, as [panels, columns, depth]."""
            padded = np.zeros((count * across, self.padded_depth(depth)), self.storage)
            for part, at in zip(matrix.parts, places - first * across, strict=True):
                chosen = slice(*np.searchsorted(at, (0, len(padded))))
                padded[at[chosen], :depth] = part[chosen]
            return padded.reshape(count, across, -1)

        words = {"bias": matrix.bias, "scales": matrix.scales, "zeros": matrix.weight_zero}
        if self.form.integer:
            totals = np.array([part.sum(-1, dtype=np.int32) for part in matrix.parts])
            words["sums"] = totals - depth * matrix.weight_zero
            if not self.form.dynamic:
                words["bias"] = (
                    matrix.bias - np.int32(matrix.source_zero + self._shift) * words["sums"]
                )
        header = np.hstack([by_panel(words[name]).view(np.uint8) for name in self.header])
        if self.paired:
            data = self._paired_panels(header, self.by_group(body(0, len(header))))
        else:
            data = aligned_bytes(len(header) * self.panel_bytes(depth))
            panels = data.reshape(len(header), -1)
            panels[:, : self.header_bytes] = header
            count = max(1, _PACKED_AT_ONCE // panels.shape[1])
            for first in range(0, len(panels), count):
                into = panels[first : first + count, self.header_bytes :]
                self.by_group(body(first, len(into)), into)
        return Packed(data, depth, len(header), columns)

    def by_group(self, weights: Array, into: Array | None = None) -> Array:
        """From [panels, columns, depth] to int8 [panels, groups, the bytes of all columns]."""
        # A group moves as one element, which is much faster than its bytes would.
        groups = weights.view(f"V{self.group * weights.itemsize}").swapaxes(1, 2)
        target = np.empty(groups.shape, groups.dtype) if into is None else into.view(groups.dtype)
        target = target.reshape(groups.shape)
        target[...] = groups
        return target.view(INT8)

    def _paired_panels(self, header: Array, weights: Array) -> Array:
        from .pairing import pair_up

        pairs = pair_up(weights)
        starts = (pairs.groups * self.group).astype(np.uint16)
        listed, body = (x.reshape(len(header), -1).view(np.uint8) for x in (starts, pairs.weights))
        list_start = self.header_bytes + 4 * PAIR_LIST
        start = round_up(list_start + listed.shape[1], 64)
        data = aligned_bytes(len(header) * (start + body.shape[1]))
        panels = data.reshape(len(header), -1)
        panels[:, : self.header_bytes] = header
        words = panels[:, self.header_bytes : list_start].view(INT32)
        words[:, PAIR_QUAD_GROUPS], words[:, PAIR_GROUPS] = 4 * pairs.quads, 2 * pairs.counts
        words[:, PAIR_WEIGHTS], words[:, PAIR_STRIDE] = start, panels.shape[1]
        panels[:, list_start : list_start + listed.shape[1]], panels[:, start:] = listed, body
        return data

    def staged(self, code: LlvmCode, values: Symbolic) -> Symbolic:
        """Integers as `dot` takes them, but with their signs still in place."""
        converted: Symbolic = code.cast(
            values, INT8 if self.operand == SIGNS_APART else self.operand
        )
        return converted + self._shift % 256 if self._shift else converted

    def stage_rows(
        self,
        code: LlvmCode,
        numbers: tuple[Value, Value],
        depth: Symbolic,
        places: Callable[[Symbolic], tuple[Buffer, Buffer]],
    ) -> None:
        """Stage the rows from one number up to another. `places` gives a source and its row.

        Each row gets `row_bytes(depth)` bytes from `depth` elements, with anything in the gap.
        """
        first, stop = numbers
        if self.form.dynamic:  # in a pass of its own, where the divisions of several rows overlap
            with code.loop(stop, first) as i:
                source, row = places(i)
                words = code.view(self.row_words(code, row, depth), FLOAT32)
                scale = _row_scale(code, source, depth, self.form.dynamic == "symmetric")
                for word, value in enumerate(scale):
                    code.store(words, word, value)
        with code.loop(stop, first) as i:
            self._stage_row(code, *places(i), depth)

    def _stage_row(self, code: LlvmCode, source: Buffer, row: Buffer, depth: Symbolic) -> None:
        form, target = self.form, code.view(row, self.operand)
        words = self.row_words(code, row, depth)
        if form.dynamic:
            scale = dynamic.RowScale(*(code.load(code.view(words, FLOAT32), i) for i in range(3)))
        width = self.isa.bytes // target.dtype.itemsize
        total, negatives = (
            code.variable(code.spread(code.literal(0, INT32), width)) for _ in range(2)
        )
        for span in code.spans(depth, width):
            values = span.load(source)
            if form.integer:
                values = self.staged(
                    code, dynamic.quantize(code, values, scale) if form.dynamic else values
                )
            if self.operand == SIGNS_APART:
                values = span.keep(values, 0)
                negatives.set(negatives.get() + code.cast(code.minimum(values, 0), INT32))
                code.store_vector(target + code.lane(span.index, 0), _signs_apart(code, values))
            else:
                code.store_vector(target + code.lane(span.index, 0), values)
            if form.offset_weights:
                total.set(total.get() + span.keep(code.cast(values, INT32), 0))
        if form.dynamic:
            code.store(words, ROW_ZERO, code.cast(scale.zero_point, INT32) + self._shift)
            code.store(code.view(words, FLOAT32), ROW_SCALE, scale.scale)
        if form.offset_weights:
            code.store(words, ROW_SUM, code.across("sum", total.get()))
        if self.operand == SIGNS_APART:
            code.store(words, ROW_NEGATIVES, code.across("sum", negatives.get()))

    def row_words(self, code: LlvmCode, row: Buffer, depth: Value) -> Buffer:
        return code.view(code.view(row, UINT8) + (self.row_bytes(depth) - 16), INT32)


def _signs_apart(code: LlvmCode, values: Symbolic) -> Symbolic:
    magnitudes, signs = (code.bitcast(x, INT32) for x in (code.abs(values), values >> 7))
    order = (i // 2 + i % 2 * signs.width for i in range(2 * signs.width))
    staged: Symbolic = code.bitcast(code.shuffle(magnitudes, signs, order), SIGNS_APART)
    return staged


def _row_scale(
    code: LlvmCode, source: Buffer, depth: Symbolic, symmetric: bool
) -> dynamic.RowScale:
    # Magnitudes order as their bits do, with infinity and NaN last. Negative floats are the
    # greatest as unsigned integers, and positive ones as signed.
    low, high = (
        code.variable(code.spread(code.literal(start, dtype), code.width))
        for start, dtype in ((2**31, np.uint32), (0, INT32))
    )
    for span in code.spans(depth):
        values = span.keep(span.load(source), 0.0)
        for end in (low, high):
            end.set(code.maximum(end.get(), code.bitcast(values, end.get().dtype)))
    least, most = (code.bitcast(code.across("max", end.get()), FLOAT32) for end in (low, high))
    return dynamic.row_scale(code, least, most, least * 0.0 + most * 0.0, symmetric)
