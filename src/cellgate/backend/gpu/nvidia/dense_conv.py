"""Dense layers and convolutions, with the elementwise layers that follow them."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ....graph import Array, DType, Node
from ....graph.layers import Conv, Weighted
from ....graph.tensor import FLOAT32
from ....lowering import weighted
from ...kernels import constant_pool
from ...kernels.code import Symbolic
from ...kernels.conv import bounds_of, output_clamp
from ...kernels.kernel import Argument, Call
from ...kernels.map_kernel import MapKernel
from ..kernels.code import element_type
from ..kernels.limits import Limits
from ..kernels.product import Rows, ceil_div
from . import direct_product, product_selection
from .addressing import Addressing
from .direct_product import DirectProduct
from .elementwise import FlatMapKernel
from .fragments import OperandFormat, PackedFragments
from .operation import TunedOperation
from .ptx import NvidiaCode
from .tiled_product import Epilogue, Store

_FEW_PRODUCTS = 1 << 21  # a float layer with no more takes no longer without tensor cores
_BUSY_THREADS = 1 << 17  # a direct product splits its depth until it has about this many


@dataclass(frozen=True)
class OutputEpilogue(Epilogue):
    """Clamps float results, applies the elementwise layers `then`, and stores what comes out."""

    sums: DType
    then: MapKernel | None  # its operands are the results, vectors along the columns, and y
    whole_quads: bool  # whether the number of columns is a multiple of four

    def signature(self) -> dict[str, DType | None]:
        found: dict[str, DType | None] = {"bounds": FLOAT32} if self.sums == FLOAT32 else {}
        if not self.then:
            return found | {"y": self.sums}
        _, *vectors, y = (np.dtype(operand.dtype) for operand in self.then.operands)
        found |= {f"x{i}": dtype for i, dtype in enumerate(vectors, 1)}
        return found | constant_pool.signature(self.then.steps) | {"y": y}

    def begin(self, code: NvidiaCode, args: Mapping[str, Any], column: Symbolic) -> Store:
        clamp, inside = output_clamp(code, args), [column + i < args["columns"] for i in range(4)]
        names = [f"x{i}" for i in range(1, len(self.then.operands) - 1 if self.then else 0)]
        vectors = [[code.read(args[n], column + i, inside[i]) for n in names] for i in range(4)]

        def finished(i: int, result: Symbolic) -> Symbolic:
            if not self.then:
                return clamp(result)
            keep = functools.partial(code.where, inside[i])
            return self.then.evaluate(code, args, [clamp(result), *vectors[i]], keep)[0]

        def store(row: Symbolic, results: Sequence[Symbolic]) -> None:
            y = args["y"] + (row * args["columns"] + column)
            values, kind = [finished(*pair) for pair in enumerate(results)], element_type(y.dtype)
            if self.whole_quads and kind in ("float", "int", "char", "uchar"):
                four = ", ".join(f"({kind}){value.text}" for value in values)
                code.line(f"*(global {kind}4 *){y.text} = make_{kind}4({four});")
                return
            for i, value in enumerate(values):
                code.write(y, i, value, inside[i])

        return store


class TunedProduct(TunedOperation):
    """Float results, or the integer sums of a quantized layer."""

    def __init__(self, node: Node, operands: OperandFormat, limits: Limits) -> None:
        assert isinstance(node.layer, Weighted)
        self._node, self._operands, self._limits = node, operands, limits
        self._bounds, self._depth = bounds_of(node.layer), math.prod(node.layer.weights.sizes[1:])
        self._groups = node.layer.groups if isinstance(node.layer, Conv) else 1

    @staticmethod
    def of(node: Node, limits: Limits, float16: bool) -> TunedProduct | None:
        """None if the layer needs the portable kernels."""
        layer, x = node.layer, node.operands[0]
        if node.outputs[0].quantization:
            return None
        if x.dtype != FLOAT32 and isinstance(layer, Conv) and layer.groups > 1:
            return None
        operands = OperandFormat.of(weighted.weights(node), float16, gated=False)
        return TunedProduct(node, operands, limits) if operands else None

    @functools.cached_property
    def _fragments(self) -> PackedFragments:
        return PackedFragments.pack(weighted.weights(self._node), self._operands)

    @functools.cached_property
    def _plain_weights(self) -> Array:
        return direct_product.packed(weighted.weights(self._node))

    def suits(self, node: Node) -> bool:
        layer, x = node.layer, node.operands[0]
        padded = isinstance(layer, Conv) and any(map(any, layer.padding))  # which is read as 0
        return super().suits(node) and 0 not in x.sizes and not (padded and x.zero_point)

    def calls(self, node: Node, then: Call | None = None) -> list[Call]:
        """`then` is the call of an elementwise layer that reads only the results and constants."""
        (x,), (y,) = node.operands, node.outputs
        rows, columns = math.prod(y.sizes[:-1]), y.sizes[-1]
        source = product_selection.InputRows.of(Rows(x, rows), self._depth)
        if isinstance(node.layer, Conv):
            source = product_selection.InputRows(*Addressing.of_windows(node), rows, x.sizes[-1])
        args: dict[str, Argument] = {"y": y, "bounds": self._bounds}
        steps = None
        if then:
            assert isinstance(then.kernel, FlatMapKernel)
            steps = then.kernel.map
            *vectors, result = (f"x{i}" for i in range(1, len(steps.operands)))
            args |= {
                name: then.args[name] for name in (*vectors, *constant_pool.signature(steps.steps))
            }
            args["y"] = then.args[result]
        epilogue = OutputEpilogue(y.dtype, steps, columns % 4 == 0)
        few = rows * columns * self._depth <= _FEW_PRODUCTS
        if self._operands.integer or not (few or self._groups > 1):
            return [
                product_selection.multiply(
                    self._fragments, source, columns, self._limits, epilogue, args
                )
            ]
        return [self._direct(source, columns, epilogue, args)]

    def _direct(
        self,
        source: product_selection.InputRows,
        columns: int,
        epilogue: Epilogue,
        args: Mapping[str, Argument],
    ) -> Call:
        quads = source.count * ceil_div(columns, 4)
        slices = next((n for n in (32, 8) if n * quads <= _BUSY_THREADS and 2 * n < self._depth), 1)
        sizes = {"rows": source.count, "depth": self._depth, "columns": columns}
        sizes["group columns"] = columns // self._groups
        return Call(
            DirectProduct(source.addressing, epilogue, slices, self._groups > 1),
            {**source.args, **sizes, "weights": self._plain_weights, **args},
            ceil_div(quads * slices, direct_product.THREADS),
        )
