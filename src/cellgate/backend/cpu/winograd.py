"""Float 3 by 3 convolutions with 16 multiplies for each 2 by 2 outputs, in place of 36.

This is Winograd's F(2, 3) along both axes (Lavin and Gray, "Fast Algorithms for Convolutional
Neural Networks"). Along one, for inputs d and weights g:

    m = (d0 - d2, d1 + d2, d2 - d1, d1 - d3) * (g0, (g0 + g1 + g2) / 2, (g0 - g1 + g2) / 2, g2)
    y = (m0 + m1 + m2, m1 - m2 - m3)

Each of the 16 terms is summed over the channels by a matrix product. No output depends on anything
outside its window, and rounding errors are about those of the plain sum.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...arithmetic.lanes import Value
from ...graph import DType, Node, Tensor
from ...graph.layers import UNBOUNDED, Conv
from ...graph.recording import larger, runs, smaller
from ...graph.tensor import FLOAT32
from ...lowering.matrix import Matrix
from ..kernels import walk
from ..kernels.code import Code, Symbolic
from ..kernels.kernel import Argument, Call, Kernel, Operation
from ..kernels.products import bounded, bounds_of
from ..kernels.typical import typical_shape
from .conv import Unfolding, padded
from .dense import Product
from .isa import InstructionSet
from .product import round_up

_TERMS = 16
_FEWEST_CHANNELS, _FEWEST_TILES = 16, 6
_MOST_TURNS = 16  # through the scratch memory; each costs time to plan
_NO_BOUNDS = np.array(UNBOUNDED, np.float32)


def _of_inputs(d0: Value, d1: Value, d2: Value, d3: Value) -> Sequence[Value]:
    return d0 - d2, d1 + d2, d2 - d1, d1 - d3


def _of_weights(g0: Value, g1: Value, g2: Value) -> Sequence[Value]:
    return g0, (g0 + g1 + g2) / 2, (g0 - g1 + g2) / 2, g2


def _of_products(m0: Value, m1: Value, m2: Value, m3: Value) -> Sequence[Value]:
    return m0 + m1 + m2, m1 - m2 - m3


def _both_ways(change: Callable[..., Sequence[Value]], grid: Iterable[Any]) -> list[Value]:
    """Along the rows of a square and then down its columns. The result is in row-major order."""
    columns = map(change, *(change(*row) for row in grid))
    return [value for row in zip(*columns, strict=True) for value in row]


@dataclass(frozen=True)
class Transforming(Kernel):
    """An item is a tile, counted from `skipped`; lanes are channels.

    It goes from the input to a row of `terms`, or `back` from one to the output. Its pixels are
    the layer's dilations apart: `down` and `across`.
    """

    back: bool

    def signature(self) -> dict[str, DType | None]:
        sizes = dict.fromkeys(
            ("skipped", "row", "term", "height", "width", "channels", "down", "across")
        )
        buffers = dict.fromkeys(("image", "terms", *["bounds"] * self.back), FLOAT32)
        return {**buffers, **sizes, **walk.signature("tiles")}

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        batch, top, left = walk.offsets(code, args, "tiles", args["skipped"] + item, 3)
        height, width, channels = args["height"], args["width"], args["channels"]
        corner = args["image"] + ((batch * height + top) * width + left) * channels
        down, across = ([i * args[gap] for i in range(4)] for gap in ("down", "across"))
        pixels = [[corner + (i * width + j) * channels for j in across] for i in down]
        terms = [args["terms"] + (item * args["row"] + i * args["term"]) for i in range(_TERMS)]
        clamp = bounded(code, args)
        for span in code.spans(channels):
            if self.back:
                products = (map(span.load, terms[i : i + 4]) for i in range(0, _TERMS, 4))
                for n, value in enumerate(_both_ways(_of_products, products)):
                    with code.when((top + down[n // 2] < height) & (left + across[n % 2] < width)):
                        span.store(pixels[n // 2][n % 2], clamp(value))
            else:
                values = _both_ways(_of_inputs, (map(span.load, row) for row in pixels))
                for term, value in zip(terms, values, strict=True):
                    span.store(term, value)


def suits(node: Node, matrix: Matrix, isa: InstructionSet) -> bool:
    """Not on microcontrollers, which cannot spare the room for 16 weights in place of 9."""
    layer, (_, *space, _) = node.layer, typical_shape(node.outputs[0])
    assert isinstance(layer, Conv)
    tiles = math.prod(
        -(-n // (2 * gap)) * gap for n, gap in zip(space, layer.dilations, strict=True)
    )
    return (
        not matrix.form.integer
        and isa.pointer_bits == 64
        and layer.extents == (3, 3)
        and {layer.groups, *layer.strides} == {1}
        and min(layer.weights.sizes[0], layer.weights.sizes[-1]) >= _FEWEST_CHANNELS
        and _FEWEST_TILES <= tiles < math.prod(space) / 2
    )


class WinogradConv(Operation):
    def __init__(self, node: Node, matrix: Matrix, isa: InstructionSet) -> None:
        assert isinstance(node.layer, Conv)
        grid = matrix.weights.reshape(node.layer.weights.sizes).transpose(1, 2, 0, 3)
        bias = np.zeros((_TERMS, grid.shape[2]), np.float32)
        bias[5] = matrix.bias  # the term that every output adds
        with np.errstate(all="ignore"):
            weights = np.stack(_both_ways(_of_weights, grid))
        self._product = Product(node, dataclasses.replace(matrix, weights=weights, bias=bias), isa)
        self._isa, self._bounds = isa, bounds_of(node.layer)
        self._padding, self._dilations = Unfolding(FLOAT32, 2), node.layer.dilations
        self.kernels = [self._padding, *map(Transforming, (False, True)), *self._product.kernels]

    def calls(self, node: Node) -> list[Call]:
        (y,), product, isa = node.outputs, self._product, self._isa
        (batch, *space, _), (down, across) = y.sizes, self._dilations
        rows, columns = (-(-n // (2 * gap)) for n, gap in zip(space, self._dilations, strict=True))
        calls, x = padded(node, self._padding, [2 * down * rows, 2 * across * columns])
        grid = (batch, rows, down, columns, across)
        corners = [(1, 0, 0, 0, 0), (0, 2 * down, 1, 0, 0), (0, 0, 0, 2 * across, 1)]
        tiles = {
            **walk.arguments("tiles", walk.collapsed(grid, corners)),
            "down": down,
            "across": across,
        }
        # A vector more keeps neighbouring rows out of each other's places in the cache.
        widths = _TERMS * product.depth + isa.lanes, product.outputs + isa.lanes
        count = math.prod(grid)
        step = round_up(
            larger(isa.cache_bytes // 16 // sum(widths) or 1, count // _MOST_TURNS), isa.block_rows
        )
        inputs, sums = (Tensor((smaller(step, count), n), FLOAT32) for n in widths)

        def transform(image: Tensor, terms: Tensor, skipped: int, items: int) -> Call:
            (_, height, width, channels), row = image.sizes, terms.sizes[1]
            args: dict[str, Argument] = {"image": image, "terms": terms, "bounds": self._bounds}
            args |= {"height": height, "width": width, "channels": channels, **tiles}
            args |= {"skipped": skipped, "row": row, "term": (row - isa.lanes) // _TERMS}
            return Call(Transforming(image is y), args, items, 4 * items * channels)

        for skipped, length in runs(count, step):
            calls += [
                transform(x, inputs, skipped, length),
                product.multiply(
                    inputs, [walk.Axis(length, widths[:1])], sums, 0, bounds=_NO_BOUNDS
                ),
                transform(y, sums, skipped, length),
            ]
        return calls
