"""Which microkernel and storage a matrix gets. Integer results are the same with all of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .....graph import Array, Dim
from .....graph.dims import bounds, usual
from .....graph.tensor import FLOAT16, INT16, UINT8
from .....lowering.matrix import Matrix
from ....base import Options
from ...llvm.instruction_set import InstructionSet
from ...llvm.processor import SIGN_MAGNITUDE
from .gemm import Gemm

_SHALLOW = 32  # under this depth, neither staging whole rows nor AMX pays for itself
_SHALLOWEST_PAIRED_ROW = 128  # under this depth, a single row does not repay the list of pairs
_MANY_ROWS = 4
_DEEPEST_PAIRED = 1 << 16  # since the list of groups holds depths as uint16
# The time for a group in a quad, in a pair, and in sign-magnitude form.
_QUAD_COST, _PAIR_COST, _SIGN_MAGNITUDE_COST = 1.0, 1.13, 1.55
_FEWEST_WIDE_COLUMNS = 128  # fewer would lose too much to the padding of wide panels
_WIDE_PANEL_GAIN = 1.1  # for a single row, from half as many loops and broadcasts
_SAMPLED_PANELS = 8
_FEWEST_HALVES = 1 << 13  # weights; fewer are in the first-level cache anyway


class Target(NamedTuple):
    """What a session's operations are prepared for."""

    isa: InstructionSet
    threads: int = 1
    float16: bool = False
    may_be_chunked: Callable[[str, int], bool] = Options.may_be_chunked


def rounded_to_float16(matrix: Matrix) -> Matrix:
    """Round a float matrix, unless one of its weights would overflow."""
    if matrix.form.integer:
        return matrix
    with np.errstate(over="ignore"):
        halves = np.asarray(matrix.parts, FLOAT16)
    overflows = np.any(halves.view(np.uint16) & 0x7FFF == 0x7C00)
    return matrix if overflows else replace(matrix, parts=halves)


def has_many_rows(batch: Dim, *others: Dim) -> bool:
    """Whether a product is likely to get several rows. A free batch is taken to be what the
    model was exported with, or else one row."""
    return any((usual(n) or bounds(n)[0]) >= _MANY_ROWS for n in (batch, *others)) or not all(
        isinstance(n, int) for n in others
    )


def select_gemm(
    isa: InstructionSet, matrix: Matrix, windows: bool = False, many_rows: bool = True
) -> Gemm:
    """Choose the microkernel. `windows` asks for one that can read a row in pieces."""
    gemm = _microkernel(isa, matrix, windows, many_rows)
    size = len(matrix.parts) * matrix.parts[0].size * gemm.storage.itemsize
    # With narrow vectors the shared cache keeps up by itself, and only main memory is too slow.
    largest_cached = isa.cache_bytes // 4 if isa.bytes == 64 else 2 * isa.cache_bytes
    if gemm.paired and many_rows:  # prefetching slows that loop, which has no registers to spare
        largest_cached *= 4
    elif gemm.tiles:  # prefetches compete with tile loads for the buffers that serve cache misses
        largest_cached *= 2
    return replace(gemm, prefetches=size > largest_cached)


def _microkernel(isa: InstructionSet, matrix: Matrix, windows: bool, many_rows: bool) -> Gemm:
    form, depth = matrix.form, matrix.parts[0].shape[-1]
    if not form.integer:
        return Gemm(isa, form, half=isa.converts_halves and _are_halves(matrix))
    if form.source == INT16 or isa.operand != SIGN_MAGNITUDE:
        tiles = isa.matrix_tiles and form.source != INT16 and depth >= _SHALLOW and not windows
        return Gemm(isa, form, tiles=tiles)
    few_registers = isa.registers <= 16
    if (_SHALLOW if many_rows else _SHALLOWEST_PAIRED_ROW) <= depth <= _DEEPEST_PAIRED:
        rows = 4 if few_registers else isa.tile_rows
        narrow, wide = (
            Gemm(replace(isa, operand=UINT8, tile_rows=rows, tile_vectors=n), form, paired=True)
            for n in (2, 4)
        )
        if (cost := _paired_cost(narrow, matrix.weights)) < _SIGN_MAGNITUDE_COST:
            columns = len(matrix.parts) * len(matrix.parts[0])
            may_widen = few_registers and not many_rows and columns >= _FEWEST_WIDE_COLUMNS
            gains = may_widen and _paired_cost(wide, matrix.weights) < cost * _WIDE_PANEL_GAIN
            return wide if gains else narrow
    if windows or depth < _SHALLOW:
        return Gemm(replace(isa, operand=INT16), form)
    return Gemm(replace(isa, tile_rows=3 if few_registers else isa.tile_rows, tile_vectors=4), form)


def _are_halves(matrix: Matrix) -> bool:
    """Whether the weights are float16, or are many and would lose nothing as float16."""
    first = matrix.parts[0]
    if first.dtype == FLOAT16 or first.size * len(matrix.parts) < _FEWEST_HALVES:
        return bool(first.dtype == FLOAT16)
    with np.errstate(over="ignore"):
        return all(np.array_equal(w.astype(FLOAT16), w) for w in (first[0], *matrix.parts))


def _paired_cost(gemm: Gemm, weights: Array) -> float:
    """The mean time for a group, judged by a sample of the columns."""
    from .pairing import pair_up

    columns, across = weights.reshape(-1, weights.shape[-1]), gemm.panel_columns
    panels = min(_SAMPLED_PANELS, -(-len(columns) // across))
    chosen = columns[np.linspace(0, len(columns) - 1, panels * across).astype(int)]
    whole = np.pad(chosen, ((0, 0), (0, -chosen.shape[1] % gemm.group)))
    grouped = gemm.by_group(whole.reshape(panels, across, -1))
    pairs = pair_up(grouped)
    time = 4 * pairs.quads * _QUAD_COST + 2 * (pairs.counts - 2 * pairs.quads) * _PAIR_COST
    return float(time.mean() / grouped.shape[1])
