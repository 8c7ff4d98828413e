"""The float product of two computed matrices, as in attention, tiled through shared memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ....graph import DType, Node
from ....graph.layers.movement import broadcast_strides
from ....graph.tensor import FLOAT32
from ...kernels import loop_nest
from ...kernels.code import Symbolic
from ...kernels.kernel import Argument, Call
from ..kernels.limits import Limits
from ..kernels.product import ceil_div
from ..kernels.source import GpuKernel
from .operation import TunedOperation
from .ptx import NvidiaCode

_SIDE = 16  # a block's threads form a square
_LOADS = 8  # of each matrix, that a thread has in flight


@dataclass(frozen=True)
class TiledMatMul(GpuKernel):
    """A thread has `each` rows by `each` columns of its block's square of results."""

    each: int

    def new_code(self, max_threads: int) -> NvidiaCode:
        return NvidiaCode(_SIDE * _SIDE)

    def signature(self) -> dict[str, DType | None]:
        sizes = dict.fromkeys(("rows", "depth", "columns"))
        return {**dict.fromkeys("aby", FLOAT32), **sizes, **loop_nest.signature("blocks")}

    def write(self, code: NvidiaCode, args: Mapping[str, Any], item: Symbolic) -> None:
        *starts, top, left = loop_nest.offsets(code, args, "blocks", item, 5)
        a, b, y = (args[name] + start for name, start in zip("aby", starts, strict=True))
        rows, depth, columns = args["rows"], args["depth"], args["columns"]
        side, own = _SIDE * self.each, range(self.each)
        deep = _LOADS * code.width // side
        a_tile = code.shared(FLOAT32, side * (deep + 1), "a")  # padded against bank conflicts
        b_tile = code.shared(FLOAT32, deep * side, "b")
        down, across = code.thread // _SIDE, code.thread % _SIDE
        totals = {pair: code.zero(FLOAT32) for pair in itertools.product(own, own)}
        with code.unrolled(1, depth, 0, deep) as first:
            loaded = []
            for n in (code.thread + i * code.width for i in range(_LOADS)):
                row, k = top + n // deep, first + n % deep
                value = code.read(a, row * depth + k, (row < rows) & (k < depth))
                loaded.append((a_tile, n + n // deep, value))
                k, column = first + n // side, left + n % side
                value = code.read(b, k * columns + column, (k < depth) & (column < columns))
                loaded.append((b_tile, n, value))
            code.barrier()
            for tile, place, value in loaded:
                code.write(tile, place, value)
            code.barrier()
            with code.unrolled(8, deep) as k:
                xs = [code.read(a_tile, (down + i * _SIDE) * (deep + 1) + k) for i in own]
                ws = [code.read(b_tile, k * side + across + j * _SIDE) for j in own]
                for (i, j), total in totals.items():
                    total.set(code.math("fma", xs[i], ws[j], total.get()))
        for (i, j), total in totals.items():
            row, column = top + down + i * _SIDE, left + across + j * _SIDE
            code.write(y, row * columns + column, total.get(), (row < rows) & (column < columns))


class TunedMatMul(TunedOperation):
    def __init__(self, limits: Limits) -> None:
        self._limits = limits

    def suits(self, node: Node) -> bool:
        """The portable kernel has a form of its own for a single column."""
        return super().suits(node) and node.outputs[0].sizes[-1] > 1

    def calls(self, node: Node) -> list[Call]:
        (a, b), (y,) = node.operands, node.outputs
        *batch, rows, columns = y.sizes
        large = min(rows, columns) > 2 * _SIDE
        busy = math.prod(y.sizes) > self._limits.multiprocessors * (4 * _SIDE) ** 2 // 2
        kernel = TiledMatMul(4 if large and busy else 1)
        side = _SIDE * kernel.each
        strides = [broadcast_strides(x.sizes, y.rank)[:-2] for x in (a, b, y)]
        blocks = [
            *(
                loop_nest.Axis(n, (*steps, 0, 0))
                for n, steps in loop_nest.coalesced(batch, strides)
            ),
            loop_nest.Axis(ceil_div(rows, side), (0, 0, 0, side, 0)),
            loop_nest.Axis(ceil_div(columns, side), (0, 0, 0, 0, side)),
        ]
        args: dict[str, Argument] = {
            "a": a,
            "b": b,
            "y": y,
            **loop_nest.arguments("blocks", blocks),
        }
        args |= {"rows": rows, "depth": a.sizes[-1], "columns": columns}
        return [Call(kernel, args, math.prod(axis.length for axis in blocks))]
