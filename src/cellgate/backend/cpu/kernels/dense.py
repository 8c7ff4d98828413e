"""Dense layers on the packed matrix product."""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ....graph import Array, DType, Node, Tensor
from ....graph.dims import select
from ....graph.layers import Weighted
from ....graph.recording import below, clamped, larger, runs, smaller
from ....graph.tensor import FLOAT32, INT32, UINT8
from ....lowering.matrix import Matrix
from ...kernels import loop_nest
from ...kernels.code import Buffer, Code, Symbolic
from ...kernels.conv import bounds_of, output_clamp
from ...kernels.kernel import Argument, Call, Kernel, Operation, Part, Scratch
from ..llvm.code import LlvmCode
from .gemm import Gemm
from .gemm_selection import Target, has_many_rows, rounded_to_float16, select_gemm
from .packing import Packed, round_up

_BLOCK_PANELS = 8  # of one item, at most
_STAGED_ROWS = 4  # of one item
_ITEMS_EACH = 4  # for each thread, where there are enough panels
_TILE_COST = {1: 1.25, 2: 1.08}  # of a multiply in a tile that is so few vectors wide

# The arguments that say where rows start: in `lines` of `line` rows, `step` elements apart.
ROWS: dict[str, DType | None] = {
    "line": None,
    "step": None,
    "count": None,
    **loop_nest.signature("lines"),
}


def _fitted(products: Gemm, outputs: int) -> Gemm:
    """With the tile whose panels waste the least on this many outputs."""
    isa = products.isa

    def cost(vectors: int) -> float:
        columns: int = round_up(outputs, vectors * isa.lanes)
        return columns * _TILE_COST.get(vectors, 1)

    widths, sums = [*range(isa.tile_vectors, 0, -1)], isa.tile_rows * isa.tile_vectors
    if sums == 24 and not products.form.integer:  # 32 registers also hold a tile of 5 by 5
        widths, sums = [*widths, 5], 25
    vectors = min(widths, key=cost)
    rows = min(8, sums // vectors)
    isa = dataclasses.replace(isa, tile_vectors=vectors, tile_rows=rows)
    return dataclasses.replace(products, isa=isa)


@dataclass(frozen=True)
class StagingKernel(Kernel):
    """An item makes a few rows ready for an integer product."""

    products: Gemm

    def signature(self) -> dict[str, DType | None]:
        return {"x": self.products.form.source, "rows": UINT8, "depth": None, "count": None}

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        assert isinstance(code, LlvmCode)
        depth, first = args["depth"], item * _STAGED_ROWS
        self.products.stage_rows(
            code,
            (first, code.minimum(first + _STAGED_ROWS, args["count"])),
            depth,
            lambda i: (args["x"] + i * depth, args["rows"] + i * self.products.row_bytes(depth)),
        )


@dataclass(frozen=True)
class GemmKernel(Kernel):
    """An item is a block of rows by a block of panels. A last panel that is not full goes alone.

    `places` says where each group of the depth lies in a row. Each block of panels has its rows
    `block step` further on. Items go along the rows of the result, or `by columns`.
    """

    products: Gemm
    result: DType

    def signature(self) -> dict[str, DType | None]:
        names = ("depth", "outputs", "y row", "backward", "by columns")
        sizes = dict.fromkeys((*names, "blocks", "block rows", "block panels", "block step"))
        last = {"bounds": FLOAT32} if self.result == FLOAT32 else {"bias": INT32}
        rows = {"rows": self.products.operand, "places": INT32, **ROWS}
        return {**rows, "weights": UINT8, "y": self.result, **last, **sizes}

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        assert isinstance(code, LlvmCode)
        across, tall = self.products.panel_columns, args["block rows"]
        blocks, panels, backward = args["blocks"], args["block panels"], args["backward"] != 0
        by_columns = args["by columns"] != 0
        run = code.where(by_columns, (args["count"] + (tall - 1)) // tall, blocks)
        outer, inner = item // run, item % run
        top, turn = (
            code.where(by_columns, inner, outer) * tall,
            code.where(by_columns, outer, inner),
        )
        block = code.where(backward, blocks - 1 - turn, turn)
        count, full = code.minimum(args["count"] - top, tall), args["outputs"] // across
        first = block * panels
        ragged = first >= full
        first = code.minimum(first, full)
        last = code.where(ragged, full + 1, code.minimum(first + panels, full))
        # Tiles write whole vectors, so a last panel that is not full goes through a buffer.
        y, spare = (
            args["y"] + top * args["y row"],
            code.stack(self.result, code.isa.block_rows * across),
        )
        detour = code.address(spare + (0 - full * across))
        target = code.pointer(code.where(ragged, detour, code.address(y)), self.result)
        stride = code.where(ragged, across, args["y row"])
        clamp = output_clamp(code, args)

        def finish(row: Symbolic, column: Symbolic, sums: Symbolic) -> None:
            if self.result != FLOAT32:
                sums = sums + code.load_vector(args["bias"] + column, sums.width)
            code.store_vector(target + (row * stride + column), clamp(code.cast(sums, self.result)))

        rows, windows = args["rows"] + block * args["block step"], None
        if self.products.tiles:  # whose rows are one line, and lie whole
            rows, row_stride = rows + top * args["step"], args["step"]
        else:
            row_stride = code.index(self.products.operand.itemsize)
            windows = row_starts(code, args, top, count), args["places"]
        self.products.multiply(
            code,
            rows,
            row_stride,
            count,
            args["weights"],
            args["depth"],
            (first, last),
            finish,
            backward,
            windows,
        )
        with code.when(ragged), code.loop(count) as row:
            for span in code.spans(args["outputs"] - full * across):
                span.store(
                    y + (row * args["y row"] + full * across), span.load(spare + row * across)
                )


def row_arguments(rows: Sequence[loop_nest.Axis]) -> dict[str, Argument]:
    """`ROWS`, for a row at each position of these axes."""
    *lines, line = rows
    count = math.prod(axis.length for axis in rows)
    return {
        "line": line.length,
        "step": line.strides[0],
        "count": count,
        **loop_nest.arguments("lines", lines),
    }


def row_starts(code: LlvmCode, args: Mapping[str, Any], top: Symbolic, count: Symbolic) -> Buffer:
    """Those of up to a block of rows."""
    starts, done = code.stack(code.index_type, code.isa.block_rows), code.variable(code.index(0))
    with code.repeat(lambda: done.get() < count):
        first, length = done.get(), args["line"]
        (origin,) = loop_nest.offsets(code, args, "lines", (top + first) // length, 1)
        skipped = (top + first) % length - first
        done.set(code.minimum(count, length - skipped))
        for span in code.spans(done.get() - first):
            span.store(starts + first, origin + (skipped + first + span.index) * args["step"])
    return starts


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
    """

    def __init__(
        self, node: Node, matrix: Matrix, products: Gemm, threads: int, group: int = 0
    ) -> None:
        self._staging = StagingKernel(products) if matrix.form.integer else None
        layer, products = node.layer, _fitted(products, matrix.weights.shape[1])
        self._threads = threads
        assert isinstance(layer, Weighted)
        self._targets, self.outputs, self.depth = matrix.weights.shape
        self._places = np.arange(0, self.depth, products.group, dtype=np.int32)
        self._products, self._gemm_kernel = products, GemmKernel(products, node.dtype)
        self.kernels = [kernel for kernel in (self._staging, self._gemm_kernel) if kernel]
        real = node.dtype == FLOAT32
        layout = products, matrix.weights.shape, matrix.weights.dtype, group
        key = layer.weights, layer.bias if real else None, layout
        self._weights = _shared[key] = _shared.get(key) or _packed(products, matrix)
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
        isa = self._products.isa
        blocks: int = (
            isa.cache_bytes // 4 // (isa.block_rows * self._products.row_bytes(self.depth))
        )
        return max(2, blocks) * isa.block_rows * self._threads

    def staged(self, count: int, depth: int) -> Scratch:
        """The memory that `stage` needs for up to this many rows."""
        return Scratch(count * self._products.row_bytes(depth))

    def stage(
        self, x: Argument, count: int, depth: int, staged: Scratch
    ) -> tuple[list[Call], Argument, int]:
        """The calls that make adjacent rows ready; where they then lie, and how far apart."""
        if not self._staging:
            return [], x, depth
        args: dict[str, Argument] = {"x": x, "rows": staged, "depth": depth, "count": count}
        call = Call(self._staging, args, -(-count // _STAGED_ROWS), count * (depth + 200))
        return [call], staged, self._products.row_bytes(depth) // self._products.operand.itemsize

    def calls(self, x: Argument, count: int, y: Tensor, start: int, staged: Scratch) -> list[Call]:
        """From `count` adjacent rows to those of `y`, from its element `start` on."""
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
        """Of staged rows that start at each position of these axes; `changes` are the kernel's."""
        products, packed = self._products, self._weights.packed
        count = math.prod(axis.length for axis in rows)
        full, rest = divmod(self.outputs, products.panel_columns)
        row_blocks, room = -(-count // products.isa.block_rows), products.isa.cache_bytes // 2
        even = round_up(-(-count // larger(row_blocks, 1)), products.full_rows)
        block_rows = clamped(even, 1, products.isa.block_rows)
        row_blocks = -(-count // block_rows)
        panels = full // self._targets
        if self._targets == 1:
            panels = min(_BLOCK_PANELS, room * packed.panels // packed.data.size)
            if self._threads > 1:
                panels = smaller(panels, full * row_blocks // (_ITEMS_EACH * self._threads))
            panels = larger(panels, select(below(3, count), 1, products.breadth()))
        blocks = -(-full // panels) + bool(rest)
        args: dict[str, Argument] = {
            "rows": x,
            "places": self._places,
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
        return Call(self._gemm_kernel, args, row_blocks * blocks, products.work(count, packed))


def _packed(products: Gemm, matrix: Matrix) -> _Weights:
    run = round_up(matrix.weights.shape[1], products.panel_columns)
    if matrix.form.result == FLOAT32:
        return _Weights(products.pack(matrix, run), None)
    bare = dataclasses.replace(matrix, bias=np.zeros_like(matrix.bias), source_zero=0)
    depth = matrix.weights.shape[-1]
    sums = matrix.weights[0].sum(-1, dtype=np.int32) - depth * matrix.weight_zero[0]
    return _Weights(products.pack(bare, run), sums)


class DenseOperation(Operation):
    """A dense layer, or a convolution that is one."""

    def __init__(self, node: Node, matrix: Matrix, target: Target) -> None:
        matrix = rounded_to_float16(matrix) if target.float16 else matrix
        many_rows = has_many_rows(*node.outputs[0].shape[:-1] or (1,))
        products = select_gemm(target.isa, matrix, many_rows=many_rows)
        self._product = Product(node, matrix, products, target.threads)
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
