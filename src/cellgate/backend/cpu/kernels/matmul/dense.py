"""Dense layers on the packed matrix product."""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .....graph import Array, Node, Tensor
from .....graph.dims import select
from .....graph.layers import Weighted
from .....graph.recording import below, clamped, larger, runs, smaller
from .....graph.tensor import FLOAT32
from .....lowering.matrix import Matrix
from ....kernels import loop_nest
from ....kernels.conv import bounds_of
from ....kernels.kernel import Argument, Call, Operation, Part, Scratch
from .gemm import Gemm
from .gemm_kernel import STAGED_ROWS, GemmKernel, StagingKernel
from .gemm_selection import Target, has_many_rows, rounded_to_float16, select_gemm
from .indirection import row_arguments
from .packing import Packed, round_up

_BLOCK_PANELS = 8  # of one item, at most
_ITEMS_EACH = 4  # for each thread, where there are enough panels
_TILE_COST = {1: 1.25, 2: 1.08}  # of a multiply in a tile that is so few vectors wide


def _with_best_tile(gemm: Gemm, outputs: int) -> Gemm:
    """Choose the tile whose panels waste the least on this many outputs."""
    isa = gemm.isa
    if gemm.paired and isa.tile_vectors > 2:  # tiles of several rows take two vectors at a time
        return gemm

    def cost(vectors: int) -> float:
        columns: int = round_up(outputs, vectors * isa.lanes)
        return columns * _TILE_COST.get(vectors, 1)

    widths, sums = [*range(isa.tile_vectors, 0, -1)], isa.tile_rows * isa.tile_vectors
    if sums == 24 and not gemm.form.integer:  # 32 registers also hold a tile of 5 by 5
        widths, sums = [*widths, 5], 25
    vectors = min(widths, key=cost)
    rows = min(8, sums // vectors)
    isa = dataclasses.replace(isa, tile_vectors=vectors, tile_rows=rows)
    return dataclasses.replace(gemm, isa=isa)


@dataclass(eq=False)
class _Weights:
    packed: Packed
    sums: Array | None  # of each output's centred integer weights
    users: int = 0  # alternate ones read the panels backward, starting with those still cached


# An unrolled loop has the same weights in every step, often with other zero points around them.
_shared: weakref.WeakValueDictionary[Any, _Weights] = weakref.WeakValueDictionary()


class Product:
    """Multiplies rows by the matrix of a layer, or of one `group` of its outputs.

    If the matrix has several targets, each has rows of its own, and whole panels of `outputs`.
    With `gathers`, each call of `multiply` gives the `places` of a row's groups.
    """

    def __init__(
        self,
        node: Node,
        matrix: Matrix,
        gemm: Gemm,
        threads: int,
        group: Hashable = 0,
        gathers: bool = False,
    ) -> None:
        self._staging = StagingKernel(gemm) if matrix.form.integer else None
        layer, gemm = node.layer, _with_best_tile(gemm, matrix.weights.shape[1])
        self._threads = threads
        assert isinstance(layer, Weighted)
        self._targets, self.outputs, self.depth = matrix.weights.shape
        self._gemm, self._gemm_kernel = gemm, GemmKernel(gemm, node.dtype, gathers)
        self.kernels = [kernel for kernel in (self._staging, self._gemm_kernel) if kernel]
        real = node.dtype == FLOAT32
        layout = gemm, matrix.weights.shape, matrix.weights.dtype, group
        key = layer.weights, layer.bias if real else None, layout
        self._weights = _shared[key] = _shared.get(key) or _packed(gemm, matrix)
        if self._targets > 1:
            self.outputs = self._weights.packed.columns
        self._constants: dict[str, Argument] = {"backward": self._weights.users % 2}
        self._weights.users += 1
        if self._weights.sums is None:
            self._constants["bounds"] = bounds_of(layer)
        else:
            bias = np.zeros(self._weights.packed.columns, np.int32)
            bias[: self.outputs] = (
                matrix.bias[0] - np.int32(matrix.source_zero) * self._weights.sums
            )
            self._constants["bias"] = bias

    @property
    def rows_at_once(self) -> int:
        """How many rows may wait in scratch memory and still be in the cache."""
        isa = self._gemm.isa
        blocks: int = isa.cache_bytes // 4 // (isa.block_rows * self._gemm.row_bytes(self.depth))
        return max(2, blocks) * isa.block_rows * self._threads

    def staged(self, count: int, depth: int) -> Scratch:
        """The memory that `stage` needs for up to this many rows."""
        return Scratch(count * self._gemm.row_bytes(depth))

    def stage(
        self, x: Argument, count: int, depth: int, staged: Scratch
    ) -> tuple[list[Call], Argument, int]:
        """The calls that make adjacent rows ready; where they then lie, and how far apart."""
        if not self._staging:
            return [], x, depth
        args: dict[str, Argument] = {"x": x, "rows": staged, "depth": depth, "count": count}
        call = Call(self._staging, args, -(-count // STAGED_ROWS), count * (depth + 200))
        return [call], staged, self._gemm.row_bytes(depth) // self._gemm.operand.itemsize

    def calls(self, x: Argument, count: int, y: Tensor, start: int, staged: Scratch) -> list[Call]:
        """Stage and multiply `count` adjacent rows, into `y` from its element `start` on."""
        calls, rows, step = self.stage(x, count, self.depth, staged)
        return [*calls, self.multiply(rows, [loop_nest.Axis(count, (step,))], y, start)]

    def multiply(
        self,
        x: Argument,
        rows: Sequence[loop_nest.Axis],
        y: Tensor,
        start: int,
        **changes: Argument,
    ) -> Call:
        """Multiply the staged rows that start at each position of these axes.

        `changes` replace arguments of the kernel.
        """
        gemm, packed = self._gemm, self._weights.packed
        count = math.prod(axis.length for axis in rows)
        full, rest = divmod(self.outputs, gemm.panel_columns)
        row_blocks, room = -(-count // gemm.isa.block_rows), gemm.isa.cache_bytes // 2
        even = round_up(-(-count // larger(row_blocks, 1)), gemm.full_rows)
        block_rows = clamped(even, 1, gemm.isa.block_rows)
        row_blocks = -(-count // block_rows)
        panels = full // self._targets
        if self._targets == 1:
            panels = min(_BLOCK_PANELS, room * packed.panels // packed.data.size)
            if self._threads > 1:
                panels = smaller(panels, full * row_blocks // (_ITEMS_EACH * self._threads))
            panels = larger(panels, select(below(3, count), 1, gemm.tile_panels()))
        blocks = -(-full // panels) + bool(rest)
        args: dict[str, Argument] = {
            "rows": x,
            "places": None,
            "weights": packed.data,
            "depth": self.depth,
            "outputs": self.outputs,
            "y": Part(y, start),
            "y row": y.sizes[-1],
            # Weights that do not fit in the cache are read once, and the rows many times.
            "by columns": int(packed.data.size > room) * below(count, 4 * self.outputs),
            "blocks": blocks,
            "block rows": block_rows,
            "block panels": panels,
            "block step": self.depth * (self._targets > 1),
            **row_arguments(rows),
            **self._constants,
            **changes,
        }
        return Call(self._gemm_kernel, args, row_blocks * blocks, gemm.work(count, packed))


def _packed(gemm: Gemm, matrix: Matrix) -> _Weights:
    run = round_up(matrix.weights.shape[1], gemm.panel_columns)
    if matrix.form.result == FLOAT32:
        return _Weights(gemm.pack(matrix, run), None)
    bare = dataclasses.replace(matrix, bias=np.zeros_like(matrix.bias), source_zero=0)
    depth = matrix.weights.shape[-1]
    sums = matrix.weights[0].sum(-1, dtype=np.int32) - depth * matrix.weight_zero[0]
    return _Weights(gemm.pack(bare, run), sums)


class DenseOperation(Operation):
    """A dense layer, or a convolution that is one."""

    def __init__(self, node: Node, matrix: Matrix, target: Target) -> None:
        matrix = rounded_to_float16(matrix) if target.float16 else matrix
        many_rows = has_many_rows(*node.outputs[0].shape[:-1] or (1,))
        gemm = select_gemm(target.isa, matrix, many_rows=many_rows)
        self._product = Product(node, matrix, gemm, target.threads)
        self.kernels, self._integer = self._product.kernels, matrix.form.integer

    def calls(self, node: Node) -> list[Call]:
        (x,), (y,), product = node.operands, node.outputs, self._product
        count = math.prod(y.sizes[:-1])
        parts = runs(count, product.rows_at_once) if self._integer else [(0, count)]
        staged = product.staged(parts[0][1], product.depth)
        return [
            call
            for top, rows in parts
            for call in product.calls(
                Part(x, top * product.depth), rows, y, top * product.outputs, staged
            )
        ]
