"""A 1-D float convolution of many short rows, in which many taps would fall in the padding.

Each output position becomes a product of its own, over the taps that lie inside the input. Leaving
out the products with zero changes no sum, so a row has the same bits as in a call of its own.
"""

from __future__ import annotations

import dataclasses
import functools

import numpy as np

from .....graph import Node, dims
from .....graph.layers import Conv
from .....graph.recording import table
from .....lowering.matrix import Matrix
from ....kernels import loop_nest
from ....kernels.kernel import Argument, Call, Operation
from ..matmul.dense import Product
from ..matmul.gemm import Gemm

_MOST_POSITIONS, _FEWEST_ROWS = 6, 12
_MOST_WEIGHTS = 1 << 20  # since they are packed again for each range of taps


def suits(layer: Conv, matrix: Matrix) -> bool:
    return (
        layer.groups == len(layer.extents) == 1
        and layer.padding != ((0, 0),)
        and not matrix.form.integer
        and matrix.weights.size <= _MOST_WEIGHTS
        and bool(np.isfinite(matrix.weights).all())
    )


class ShortConv(Operation):
    """Runs calls of other shapes with the `usual` operation, whose kernel it shares."""

    def __init__(
        self, node: Node, usual: Operation, matrix: Matrix, gemm: Gemm, threads: int
    ) -> None:
        assert isinstance(node.layer, Conv)
        channels = node.layer.weights.sizes[-1]

        @functools.cache
        def product(first: int, stop: int) -> Product:
            taps = matrix.weights[..., first * channels : stop * channels]
            part = dataclasses.replace(matrix, parts=taps)
            return Product(node, part, gemm, threads, first, gathers=True)

        self._usual, self._product, self.kernels = usual, product, usual.kernels

    def calls(self, node: Node) -> list[Call]:
        layer, (x,), (y,) = node.layer, node.operands, node.outputs
        assert isinstance(layer, Conv)
        (batch, length, channels), (_, positions, outputs) = x.sizes, y.sizes
        if positions > _MOST_POSITIONS or batch < _FEWEST_ROWS:
            return self._usual.calls(node)
        (extent,), (stride,), (gap,) = layer.extents, layer.strides, layer.dilations
        rows, calls = [loop_nest.Axis(batch, (length * channels,))], []
        for i in range(positions):
            origin = i * stride - dims.known(layer.padding[0][0])
            if not (taps := [t for t in range(extent) if 0 <= origin + t * gap < length]):
                return self._usual.calls(node)
            places = [(origin + t * gap) * channels + c for t in taps for c in range(channels)]
            changes: dict[str, Argument] = {"places": table(places), "y row": positions * outputs}
            product = self._product(taps[0], taps[-1] + 1)
            calls.append(product.multiply(x, rows, y, i * outputs, **changes))
        return calls
