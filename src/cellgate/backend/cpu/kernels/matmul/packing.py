"""The memory layout of a matrix product's operands, and the packing of its weights.

Weights are cut into *panels* of `tile_vectors` vectors of columns. A panel is one run of memory: a
header of per-column words, then for each group of the depth the panel's vectors. Integer rows are
first *staged*: converted to the type that `dot` takes, and followed by the `ROW_` words.

With u = q + shift the staged value of q, z' = z + shift and C the column sums of w - wz,

    sum (w - wz)(q - z)  =  sum w u  -  z' C  -  wz sum u

The second term is folded into the bias unless each row has its own z. With `SIGN_MAGNITUDE`, `dot`
takes |u| times ~w for a negative u, which is w u + u, so the sum of the negative u comes off too.
Each float sum adds its terms in the order of the depth, so it does not depend on the tile.
"""

from __future__ import annotations

import contextlib
import mmap
from dataclasses import dataclass

import numpy as np

from .....arithmetic.primitives import Value
from .....graph import Array, DType
from .....graph.tensor import FLOAT16, FLOAT32, INT8, INT16, INT32, UINT8
from .....lowering.matrix import Form, Matrix
from ....kernels.code import Buffer, Symbolic
from ...llvm.code import LlvmCode
from ...llvm.instruction_set import InstructionSet
from ...llvm.processor import SIGN_MAGNITUDE

ROW_SUM, ROW_NEGATIVES, ROW_ZERO, ROW_SCALE = range(4)  # the words after a staged row
# The int32 words after a paired panel's header: how many groups are in quads and how many there are
# in all, the bytes from the panel's start to its weights and to the next panel, and then a list of
# uint16, which says at which element of the depth each group starts.
PAIR_QUAD_GROUPS, PAIR_GROUPS, PAIR_WEIGHTS, PAIR_STRIDE, PAIR_LIST = range(5)
_AMX_DEPTH = 64  # bytes in a row of a tile register
_PACKED_AT_ONCE = 1 << 19  # bytes, so that packing needs no second copy of the weights
_HUGE_PAGE = 2 << 20


def round_up(n: Value, multiple: int) -> Value:
    return (n + (multiple - 1)) // multiple * multiple


def aligned_bytes(size: int) -> Array:
    """Allocate zeroed bytes. Large blocks get huge pages, which spread evenly over a cache."""
    if size < _HUGE_PAGE // 6 or not hasattr(mmap, "MADV_HUGEPAGE"):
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
    columns: int  # in all the panels, with their padding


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
        if self.operand == SIGN_MAGNITUDE:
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
    def shift(self) -> int:
        """What staging adds to each integer, to bring it into the range of `operand`."""
        if self.operand == INT16:
            return 0
        return 128 * ((self.operand == UINT8) - (self.form.source == UINT8))

    @property
    def has_row_words(self) -> bool:
        """Whether staging needs a whole row at once, as `stage_rows` has and `staged` has not."""
        return bool(self.form.dynamic or self.form.offset_weights or self.operand == SIGN_MAGNITUDE)

    def padded_depth(self, depth: Value) -> Value:
        return round_up(depth, _AMX_DEPTH if self.tiles else self.group)

    def panel_bytes(self, depth: Value) -> Value:
        """The size of a panel, unless it is paired: those say their own size."""
        column = self.padded_depth(depth) * self.storage.itemsize
        return self.header_bytes + column * self.panel_columns

    def panel_stride(self, code: LlvmCode, weights: Buffer, depth: Symbolic) -> Symbolic:
        if not self.paired:
            return code.index(self.panel_bytes(depth))
        words = code.view(code.view(weights, UINT8) + self.header_bytes, INT32)
        return code.index(code.load(words, PAIR_STRIDE))

    def row_bytes(self, depth: Value) -> Value:
        """The size of a staged row. A float row needs no staging, and may have any stride."""
        size = round_up(depth, self.group) * self.operand.itemsize + 16 * self.has_row_words
        return round_up(size, self.isa.bytes)

    def pack(self, matrix: Matrix, run: int) -> Packed:
        """Interleave the targets, `run` columns of each at a time, and pad the last runs."""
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
            if self.form.dynamic == "symmetric":  # every row has the same z'
                words["sums"] = np.int32(self.shift) * words["sums"]
            elif not self.form.dynamic:
                words["bias"] = (
                    matrix.bias - np.int32(matrix.source_zero + self.shift) * words["sums"]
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

    def row_words(self, code: LlvmCode, row: Buffer, depth: Value) -> Buffer:
        return code.view(code.view(row, UINT8) + (self.row_bytes(depth) - 16), INT32)
