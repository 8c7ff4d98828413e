"""The product of two matrices that are both computed, and so cannot be packed beforehand."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...arithmetic.primitives import Value
from ...graph import DType, Node
from ...graph.layers.movement import broadcast_strides
from ...graph.tensor import FLOAT32
from . import loop_nest
from .accumulators import Accumulator
from .code import Code, Symbolic
from .kernel import Argument, Call, Kernel, Operation

_ROWS, _COLUMNS = 6, 256  # of one item


@dataclass(frozen=True)
class MatMulKernel(Kernel):
    """An item is a tile of `rows` rows by some columns.

    Columns are vectorized, except in a `matvec`, which has one column and is vectorized over depth.
    """

    a: DType
    b: DType
    result: DType
    rows: int
    matvec: bool

    def signature(self) -> dict[str, DType | None]:
        sizes = dict.fromkeys(("rows", "depth", "columns", "a zero", "b zero"))
        return {
            "a": self.a,
            "b": self.b,
            "y": self.result,
            **sizes,
            **loop_nest.signature("blocks"),
        }

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        def centred(name: str, x: Value) -> Value:
            x = code.cast(x, self.result)
            return x if self.result == FLOAT32 else x - code.cast(args[f"{name} zero"], self.result)

        *starts, top, left = loop_nest.offsets(code, args, "blocks", item, 5)
        a, b, y = (args[name] + start for name, start in zip("aby", starts, strict=True))
        depth, columns = args["depth"], args["columns"]
        # A partial tile repeats its last row.
        rows = [code.minimum(top + i, args["rows"] - 1) for i in range(self.rows)]
        if self.matvec:
            totals = [Accumulator(code, "sum", self.result) for _ in rows]
            for span in code.spans(depth):
                down = centred("b", span.load(b))
                for row, total in zip(rows, totals, strict=True):
                    total.add(centred("a", span.load(a + row * depth)) * down, span)
            for row, total in zip(rows, totals, strict=True):
                code.store(y, row, total.whole)
            return
        for span in code.wide_spans(code.minimum(columns - left, _COLUMNS), 2):
            totals = [Accumulator(code, "sum", self.result, span.index.width) for _ in rows]
            with code.loop(depth) as k:
                across = centred("b", span.load(b + (k * columns + left)))
                for row, total in zip(rows, totals, strict=True):
                    total.add_product(centred("a", code.load(a, row * depth + k)), across)
            for row, total in zip(rows, totals, strict=True):
                span.store(y + (row * columns + left), total.lanes)


class MatMulOperation(Operation):
    def __init__(self, node: Node) -> None:
        (a, b), (*_, rows, columns) = node.operands, node.outputs[0].shape
        tall = min(rows, _ROWS) if isinstance(rows, int) and rows else _ROWS
        self._kernel = MatMulKernel(a.dtype, b.dtype, node.dtype, tall, columns == 1)
        self.kernels = (self._kernel,)

    def calls(self, node: Node) -> list[Call]:
        (a, b), (y,), tall = node.operands, node.outputs, self._kernel.rows
        (*batch, rows, columns), depth = y.sizes, a.sizes[-1]
        strides = [broadcast_strides(x.sizes, y.rank)[:-2] for x in (a, b, y)]
        blocks = [
            *(
                loop_nest.Axis(n, (*steps, 0, 0))
                for n, steps in loop_nest.coalesced(batch, strides)
            ),
            loop_nest.Axis(-(-columns // _COLUMNS), (0, 0, 0, 0, _COLUMNS)),
            loop_nest.Axis(-(-rows // tall), (0, 0, 0, tall, 0)),
        ]
        args: dict[str, Argument] = {
            "a": a,
            "b": b,
            "y": y,
            **loop_nest.arguments("blocks", blocks),
        }
        args |= {"a zero": a.zero_point, "b zero": b.zero_point}
        args |= {"rows": rows, "depth": depth, "columns": columns}
        items = math.prod(axis.length for axis in blocks)
        return [Call(self._kernel, args, items, math.prod(y.sizes) * depth // 8)]
