"""Matrices as tensor cores take them.

One instruction multiplies a *tile* of 16 columns of weights by 8 rows of the batch, over 32 bytes
of depth. Lane 4g + t of the warp holds the t-th 8 bytes of that depth for columns 2g and 2g + 1
(its *fragment*) and for row g. It gets the sums of those two columns for rows 2t and 2t + 1.

Within float16's range, a float32 number is the sum of two float16 *halves* to 22 bits, and three
products of halves are as good as one in float32. Weights are scaled into that range by a power of
two, and so are rows: see `row_scales`. With the option `float16`, only the upper halves are
multiplied.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ....graph import Array, DType
from ....graph.tensor import FLOAT16, FLOAT32, INT8, INT32, UINT8
from ....lowering.matrix import Matrix
from ...kernels.code import Buffer, Symbolic
from ..kernels.code import UINT32, variable_type
from ..kernels.product import ceil_div
from .ptx import WARP, NvidiaCode

TILE_COLUMNS, TILE_ROWS = 16, 8
FRAGMENT_WORDS = 4
TERMS = ((0, 0), (1, 0), (0, 1))  # halves of weights and rows; both lower ones are too small
PADDED_COLUMNS = 256  # packed matrices have a multiple of this many
_MOST_BITS = 40  # that anything is scaled by


@dataclass(frozen=True)
class OperandFormat:
    """The number format of a product."""

    kind: Literal["s8", "u8", "f16"]  # of the rows; integer weights are always signed
    planes: int = 1  # the halves of weights and rows that are multiplied: both, or the upper
    weight_zero: int = 0
    scales_rows: bool = False  # whether each row gets a scale of its own

    @staticmethod
    def of(matrix: Matrix, float16: bool, gated: bool = True) -> OperandFormat | None:
        """None if tensor cores cannot do this product."""
        form, zeros = matrix.form, np.unique(matrix.weight_zero)
        if form.dynamic or len(zeros) > 1 or len(matrix.weights) > 4:
            return None
        if form.source == FLOAT32:
            ordinary = np.abs(matrix.weights).max() < 2.0**_MOST_BITS
            found = (
                OperandFormat("f16", 1)
                if float16
                else OperandFormat("f16", 2, scales_rows=not gated)
            )
            return found if ordinary else None
        if form.source not in (INT8, UINT8):
            return None
        return OperandFormat("s8" if form.source == INT8 else "u8", 1, int(zeros[0]))

    @property
    def integer(self) -> bool:
        return self.kind in ("s8", "u8")

    @property
    def source(self) -> DType:
        return {"s8": INT8, "u8": UINT8}.get(self.kind, FLOAT32)

    @property
    def result(self) -> DType:
        return INT32 if self.integer else FLOAT32

    @property
    def depth(self) -> int:
        """The depth of a tile, in elements."""
        return 32 if self.integer else 16

    @property
    def tile_bytes(self) -> int:
        """The bytes of one row over the depth of a tile."""
        return self.depth * self.source.itemsize

    def instructions(self, folded: bool = False) -> int:
        """The MMA instructions for one tile. Up to four float rows are `folded`: their halves make
        eight."""
        return 1 if self.planes == 1 else 3 - folded

    def signature(self, prefix: str = "") -> dict[str, DType | None]:
        """The signature of `PackedFragments.args`."""
        types = {"weights": UINT32, "bias": self.result, "scales": FLOAT32}
        return {prefix + name: dtype for name, dtype in types.items()}


def split(code: NvidiaCode, operands: OperandFormat, parts: Sequence[str]) -> list[str]:
    """Four floats as the operands of their upper halves and, if those are used, their lower."""

    def paired(numbers: Sequence[str]) -> str:
        pairs = (f"pair_f16({numbers[i + 1]}, {numbers[i]})" for i in (0, 2))
        return code.raw("uint2", f"make_uint2({', '.join(pairs)})")

    upper = paired(parts)
    if operands.planes == 1:
        return [upper]
    words = (f"{upper}.x << 16", f"{upper}.x", f"{upper}.y << 16", f"{upper}.y")
    return [upper, paired([f"{p} - upper_f16({w})" for p, w in zip(parts, words, strict=True)])]


def load_operands(code: NvidiaCode, operands: OperandFormat, place: Buffer) -> list[str]:
    """A thread's part of a row from shared memory: integers, or what `split` gave."""
    if operands.planes == 1:
        return [code.raw("uint2", f"*(local uint2 *){place.text}")]
    words = code.raw("uint4", f"*(local uint4 *){place.text}")
    return [f"make_uint2({words}.{a}, {words}.{b})" for a, b in ("xy", "zw")]


def halves(code: NvidiaCode, x: Symbolic) -> Symbolic:
    """A float's upper half and lower half, in those halves of a word."""
    lower = f"{x.text} - upper_f16(pair_f16({x.text}, 0.0f))"
    return code.define(f"pair_f16({x.text}, {lower})", UINT32, x)


@dataclass(frozen=True, eq=False)
class PackedFragments:
    """A packed matrix. Column `spread * n + t` is element n of target t, so that a cell's gates lie
    together. One copy serves every schedule."""

    operands: OperandFormat
    weights: Array  # uint32 [depth tiles, planes, columns / 2, 4 threads, 4 words]
    bias: Array  # [columns], with the rows' zero point folded in
    scales: Array  # what float sums are to be multiplied by, and float rows beforehand
    depth: int

    def args(self, prefix: str = "") -> dict[str, Array]:
        return {prefix + name: getattr(self, name) for name in self.operands.signature()}

    @staticmethod
    def pack(
        matrix: Matrix, operands: OperandFormat, scale_rows: bool = False, spread: int = 0
    ) -> PackedFragments:
        """Pack a matrix. With `scale_rows`, rows that give sums of ordinary size come into
        float16's range."""
        targets, width, depth = matrix.weights.shape
        spread, tiles = spread or spread_of(targets), ceil_div(depth, operands.depth)
        cells = ceil_div(width * spread, PADDED_COLUMNS) * PADDED_COLUMNS // spread
        padded = np.zeros((cells, spread, tiles * operands.depth), matrix.weights.dtype)
        padded[:width, :targets, :depth] = matrix.weights.swapaxes(0, 1)
        bias, folded = np.zeros((cells, spread), operands.result), matrix.bias
        planes, up, rows_up = [padded], 1.0, 1.0
        if operands.integer:
            sums = matrix.weights.sum(-1, dtype=np.int64) - depth * operands.weight_zero
            folded = (folded - sums * matrix.source_zero).astype(INT32)
        else:
            up = 2**14 / _power_above(np.abs(padded).max())
            rows_up = 4 * _power_above(np.linalg.norm(padded, axis=-1).max()) if scale_rows else 1.0
            padded *= up
            planes = [padded.astype(FLOAT16)]
            planes += [(padded - planes[0]).astype(FLOAT16)] * (operands.planes - 1)
        bias[:width, :targets] = folded.T
        words = np.stack(planes).view(UINT32).reshape(len(planes), -1, 2, tiles, 4, 2)
        weights = np.ascontiguousarray(words.transpose(3, 0, 1, 4, 5, 2))
        scales = np.array([1 / (up * rows_up), rows_up], FLOAT32)
        return PackedFragments(
            operands, weights.reshape(*weights.shape[:4], 4), bias.ravel(), scales, depth
        )


def spread_of(targets: int) -> int:
    """Columns for each cell: 1, 2 or 4."""
    return 1 << (targets - 1).bit_length()


def _power_above(x: float) -> float:
    return 2.0 ** max(math.frexp(x)[1], -_MOST_BITS)


class Accumulators:
    """One warp's accumulators, for some tiles of columns and 8 rows."""

    def __init__(
        self, code: NvidiaCode, operands: OperandFormat, tiles: int, chains: int = 1
    ) -> None:
        """Each instruction waits for the last one in its chain, so few tiles need several."""
        self._code, self._operands, self._turn = code, operands, [0] * tiles
        self._vector = f"{variable_type(operands.result)}4"
        self._chains = [[code.raw(self._vector, "0") for _ in range(chains)] for _ in range(tiles)]
        self._row_sums = code.raw("int4", "0") if operands.weight_zero else None

    def add(self, weights: Sequence[Sequence[str]], rows: Sequence[str]) -> None:
        """One tile of depth: the planes of each tile's weights, and the rows or their halves."""
        code, mma = self._code, f"mma_{self._operands.kind}"
        for plane, half in ((p, h) for p, h in TERMS if p < len(weights[0]) and h < len(rows)):
            for tile, (chains, planes) in enumerate(zip(self._chains, weights, strict=True)):
                total = chains[self._turn[tile] % len(chains)]
                self._turn[tile] += 1
                code.line(f"{total} = {mma}({planes[plane]}, {rows[half]}, {total});")
        if self._row_sums:
            code.line(
                f"{self._row_sums} = {mma}(make_uint4(0x01010101), {rows[0]}, {self._row_sums});"
            )

    def assign(self, totals: Sequence[Sequence[str]]) -> None:
        """Each tile's four sums, from elsewhere."""
        for (chain,), four in zip(self._chains, totals, strict=True):
            self._code.line(f"{chain} = make_{self._vector}({', '.join(four)});")

    def store(
        self,
        to: Buffer,
        pitch: int,
        only: Symbolic | None = None,
        one_row: bool = False,
        folded: bool = False,
    ) -> None:
        """Write to shared memory, from this thread's `first_sum` on. `pitch`, from one row to the
        next, is 4 more than a multiple of 16, so that the threads use different banks."""
        code, pair = self._code, f"{variable_type(self._operands.result)}2"
        with contextlib.nullcontext() if only is None else code.when(only):
            for tile, chains in enumerate(self._chains):
                total = " + ".join(chains)
                if self._row_sums:
                    total += f" - {self._row_sums} * {self._operands.weight_zero}"
                total = code.raw(self._vector, total)
                rows = [f"make_{pair}({total}.{a}, {total}.{b})" for a, b in ("xz", "yw")]
                for row, sums in enumerate([" + ".join(rows)] if folded else rows[: 2 - one_row]):
                    target = to + (row * pitch + tile * TILE_COLUMNS)
                    code.line(f"*(local {pair} *){target.text} = {sums};")


def first_sum(code: NvidiaCode, folded: bool = False) -> tuple[Symbolic, Symbolic]:
    """The row and the column, in a tile, of this thread's first sum."""
    return code.thread % 4 * (1 if folded else 2), code.thread % WARP // 4 * 2


class SplitSumReader:
    """Reduces the warps' split-K partial sums to `count` (1, 2 or 4) neighbouring results."""

    def __init__(self, code: NvidiaCode, bias: Buffer, scales: Buffer, count: int) -> None:
        self._code, self._count, self._dtype = code, count, bias.dtype
        self._kind = "uint" if bias.dtype == INT32 else "float"  # integer sums wrap
        self._kind += str(count) * (count > 1)
        self._bias = code.raw(self._kind, f"*(global {self._kind} *){bias.text}")
        self._scale = code.read(scales)

    def results(
        self,
        parts: Sequence[Buffer],
        repair: Callable[[str], None] | None = None,
        row_scale: Symbolic | None = None,
    ) -> list[Symbolic]:
        """`repair` is given the name of the float sums, to change before they are scaled."""
        code, kind = self._code, self._kind
        terms = [code.raw(kind, f"*(local {kind} *){part.text}") for part in parts]
        while len(terms) > 1:
            terms = [code.raw(kind, " + ".join(terms[i : i + 2])) for i in range(0, len(terms), 2)]
        if repair and self._dtype == FLOAT32:
            repair(terms[0])
        sums, bias = (components(code, v, self._dtype, self._count) for v in (terms[0], self._bias))
        pairs = zip(sums, bias, strict=True)
        if self._dtype == INT32:
            return [total + offset for total, offset in pairs]
        if row_scale is not None:
            return [code.math("fma", total * self._scale, row_scale, b) for total, b in pairs]
        return [code.math("fma", total, self._scale, offset) for total, offset in pairs]


def components(code: NvidiaCode, vector: str, dtype: DType, count: int) -> list[Symbolic]:
    parts = [f"{vector}.{c}" for c in "xyzw"[:count]] if count > 1 else [vector]
    return [code.define(part, dtype, code.thread) for part in parts]
