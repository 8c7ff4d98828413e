"""Dense layers on the packed matrix product."""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...graph import Array, DType, Node, Tensor
from ...graph.layers import Weighted
from ...graph.tensor import FLOAT32, INT32, UINT8
from ...lowering.matrix import Matrix
from ..kernels.code import Code, Symbolic
from ..kernels.kernel import Argument, Call, Kernel, Operation, Part, Scratch
from ..kernels.products import bounded, bounds_of
from .code import LlvmCode
from .isa import InstructionSet
from .product import Packed, Products, round_up

_BLOCK_PANELS = 8  # of one item
_TILE_COST = {1: 1.25, 2: 1.08}  # of a multiply in a tile that is so few vectors wide


def products_for(isa: InstructionSet, matrix: Matrix) -> Products:
    """With the tile whose panels waste the least on this many outputs."""

    def cost(vectors: int) -> float:
        columns: int = round_up(matrix.weights.shape[1], vectors * isa.lanes)
        return columns * _TILE_COST.get(vectors, 1)

    vectors = min(range(isa.tile_vectors, 0, -1), key=cost)
    rows = max(isa.tile_rows, min(8, isa.tile_rows * isa.tile_vectors // vectors))
    return Products(dataclasses.replace(isa, tile_vectors=vectors, tile_rows=rows), matrix.form)


@dataclass(frozen=True)
class Staging(Kernel):
    """An item makes one row ready for an integer product."""

    products: Products

    def signature(self) -> dict[str, DType | None]:
        return {"x": self.products.form.source, "rows": UINT8, "depth": None}

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        assert isinstance(code, LlvmCode)
        depth = args["depth"]
        row = args["rows"] + item * self.products.row_bytes(depth)
        self.products.stage_row(code, args["x"] + item * depth, depth, row)


@dataclass(frozen=True)
class Multiplying(Kernel):
    """An item is a block of rows by a block of panels. A last panel that is not full goes alone."""

    products: Products
    result: DType

    def signature(self) -> dict[str, DType | None]:
        names = ("row bytes", "count", "depth", "outputs", "y row", "blocks", "backward")
        sizes = dict.fromkeys(names)
        last = {"bounds": FLOAT32} if self.result == FLOAT32 else {"bias": INT32}
        return {"rows": UINT8, "weights": UINT8, "y": self.result, **last, **sizes}

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        assert isinstance(code, LlvmCode)
        across, tall = self.products.panel_columns, self.products.isa.block_rows
        blocks, backward = args["blocks"], args["backward"] != 0
        top, block = item // blocks * tall, item % blocks
        first = code.where(backward, blocks - 1 - block, block) * _BLOCK_PANELS
        count, full = code.minimum(args["count"] - top, tall), args["outputs"] // across
        ragged = first >= full
        first = code.minimum(first, full)
        last = code.where(ragged, full + 1, code.minimum(first + _BLOCK_PANELS, full))
        # Tiles write whole vectors, so those of the ragged panel take a detour.
        y, spare = args["y"] + top * args["y row"], code.stack(self.result, tall * across)
        detour = code.address(spare + (0 - full * across))
        target = code.pointer(code.where(ragged, detour, code.address(y)), self.result)
        stride = code.where(ragged, across, args["y row"])
        clamp = bounded(code, args)

        def finish(row: Symbolic, column: Symbolic, sums: Symbolic) -> None:
            if self.result != FLOAT32:
                sums = sums + code.load_vector(args["bias"] + column, sums.width)
            code.store_vector(target + (row * stride + column), clamp(code.cast(sums, self.result)))

        rows = args["rows"] + top * args["row bytes"]
        self.products.multiply(
            code,
            rows,
            args["row bytes"],
            count,
            args["weights"],
            args["depth"],
            (first, last),
            finish,
            backward,
        )
        with code.when(ragged), code.loop(count) as row:
            for span in code.spans(args["outputs"] - full * across):
                span.store(
                    y + (row * args["y row"] + full * across), span.load(spare + row * across)
                )


@dataclass(eq=False)
class _Weights:
    packed: Packed
    sums: Array | None  # of each output's centred integer weights
    users: int = 0  # every other one goes backward, starting with what is still in the cache


# An unrolled loop has the same weights in every step, often with other zero points around them.
_shared: weakref.WeakValueDictionary[Any, _Weights] = weakref.WeakValueDictionary()


class Product:
    """Multiplies rows by the matrix of a layer, or of one `group` of its outputs."""

    def __init__(self, node: Node, matrix: Matrix, isa: InstructionSet, group: int = 0) -> None:
        layer, products = node.layer, products_for(isa, matrix)
        assert isinstance(layer, Weighted)
        _, self.outputs, self.depth = matrix.weights.shape
        self._products, self._multiplying = products, Multiplying(products, node.dtype)
        self._staging = Staging(Products(isa, matrix.form)) if matrix.form.integer else None
        self.kernels = [kernel for kernel in (self._staging, self._multiplying) if kernel]
        real = node.dtype == FLOAT32
        key = (layer.weights, layer.bias if real else None, products, self.outputs, group)
        self._weights = _shared[key] = _shared.get(key) or _packed(products, matrix)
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
        return max(2, blocks) * isa.block_rows

    def staged(self, count: int) -> Scratch:
        """The memory that `calls` needs for up to this many rows."""
        return Scratch(count * self._products.row_bytes(self.depth))

    def calls(self, x: Argument, count: int, y: Tensor, start: int, staged: Scratch) -> list[Call]:
        """From `count` adjacent rows to those of `y`, from its element `start` on."""
        products, packed, calls = self._products, self._weights.packed, []
        row_bytes = 4 * self.depth
        if self._staging:
            staging = {"x": x, "rows": staged, "depth": self.depth}
            calls.append(Call(self._staging, staging, count, count * self.depth // 8))
            x, row_bytes = staged, products.row_bytes(self.depth)
        full, rest = divmod(self.outputs, products.panel_columns)
        blocks = -(-full // _BLOCK_PANELS) + bool(rest)
        args: dict[str, Argument] = {
            "rows": x,
            "row bytes": row_bytes,
            "count": count,
            "weights": packed.data,
            "depth": self.depth,
            "outputs": self.outputs,
            "y": Part(y, start),
            "y row": y.sizes[-1],
            "blocks": blocks,
            **self._constants,
        }
        items = -(-count // products.isa.block_rows) * blocks
        return [*calls, Call(self._multiplying, args, items, products.work(count, packed))]


def _packed(products: Products, matrix: Matrix) -> _Weights:
    if matrix.form.result == FLOAT32:
        return _Weights(products.pack(matrix), None)
    bare = dataclasses.replace(matrix, bias=np.zeros_like(matrix.bias), source_zero=0)
    depth = matrix.weights.shape[-1]
    sums = matrix.weights[0].sum(-1, dtype=np.int32) - depth * matrix.weight_zero[0]
    return _Weights(products.pack(bare), sums)


class DenseOperation(Operation):
    """A dense layer, or a convolution that is one."""

    def __init__(self, node: Node, matrix: Matrix, isa: InstructionSet) -> None:
        self._product, self._integer = Product(node, matrix, isa), matrix.form.integer
        self.kernels = self._product.kernels

    def calls(self, node: Node) -> list[Call]:
        (x,), (y,), product = node.operands, node.outputs, self._product
        count = math.prod(y.sizes[:-1])
        step = min(count, product.rows_at_once) if self._integer else count
        staged = product.staged(step)
        return [
            call
            for top in range(0, count, step)
            for call in product.calls(
                Part(x, top * product.depth),
                min(step, count - top),
                y,
                top * product.outputs,
                staged,
            )
        ]
