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

from .....arithmetic.primitives import Value
from .....graph import DType, Node, Tensor
from .....graph.layers import UNBOUNDED, Conv
from .....graph.recording import larger, runs, smaller
from .....graph.tensor import FLOAT32
from .....lowering.matrix import Matrix
from ....kernels import loop_nest
from ....kernels.code import Buffer, Code, Symbolic
from ....kernels.conv import bounds_of, output_clamp
from ....kernels.kernel import Argument, Call, Kernel, Operation
from ....kernels.placeholder_shapes import placeholder_shape
from ...llvm.code import LlvmCode
from ...llvm.instruction_set import InstructionSet
from ..matmul.dense import Product
from ..matmul.gemm_kernel import GemmKernel
from ..matmul.gemm_selection import select_gemm
from ..matmul.packing import round_up
from .conv import Im2col, padded

_TERMS = 16
_FEWEST_CHANNELS, _FEWEST_TILES = 16, 6
_SMALLEST_PART = 12  # tiles; each thread reads all the weights
_LARGE_PART = 44  # tiles that repay reading the weights from the shared cache
_SIZES = ("height", "width", "channels")
_IMAGES: dict[str, DType | None] = {
    **dict.fromkeys(("input", "output", "output bounds"), FLOAT32),
    **dict.fromkeys(f"{image} {size}" for image in ("input", "output") for size in _SIZES),
    **dict.fromkeys(("down", "across")),
    **loop_nest.signature("tiles"),
}
_NO_BOUNDS = np.array(UNBOUNDED, np.float32)


def _input_transform(d0: Value, d1: Value, d2: Value, d3: Value) -> Sequence[Value]:
    return d0 - d2, d1 + d2, d2 - d1, d1 - d3


def _weight_transform(g0: Value, g1: Value, g2: Value) -> Sequence[Value]:
    return g0, (g0 + g1 + g2) / 2, (g0 - g1 + g2) / 2, g2


def _output_transform(m0: Value, m1: Value, m2: Value, m3: Value) -> Sequence[Value]:
    return m0 + m1 + m2, m1 - m2 - m3


def _transform_2d(change: Callable[..., Sequence[Value]], grid: Iterable[Any]) -> list[Value]:
    """Transform the rows of a square and then its columns. The result is in row-major order."""
    columns = map(change, *(change(*row) for row in grid))
    return [value for row in zip(*columns, strict=True) for value in row]


@dataclass(frozen=True)
class Winograd(Kernel):
    """A work item is `part` tiles, which pass through its own scratch memory a few at a time.

    A tile's 16 terms are a row of the product's input, and then a row of its output. Its pixels
    lie the layer's dilations apart: `down` and `across`.
    """

    gemm_kernel: GemmKernel

    def signature(self) -> dict[str, DType | None]:
        return {**self.gemm_kernel.signature(), **_IMAGES, "total": None, "part": None}

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        assert isinstance(code, LlvmCode)
        turn, first = args["count"], item * args["part"]
        stop = code.minimum(first + args["part"], args["total"])
        inputs, sums = (
            args["rows"] + item * turn * args["step"],
            args["y"] + item * turn * args["y row"],
        )
        with code.loop(stop, first, turn) as skipped:
            count = code.minimum(stop - skipped, turn)
            with code.loop(count) as i:
                _to_terms(code, args, skipped + i, inputs + i * args["step"])
            product = {**args, "rows": inputs, "y": sums, "count": count}
            blocks = (count + args["block rows"] - 1) // args["block rows"] * args["blocks"]
            with code.loop(blocks) as block:
                self.gemm_kernel.emit(code, product, block)
            with code.loop(count) as i:
                _from_terms(code, args, skipped + i, sums + i * args["y row"])


@dataclass(frozen=True)
class Transform(Kernel):
    """The input or the output transform alone. A work item is a tile after the `skipped` ones."""

    of_inputs: bool

    def signature(self) -> dict[str, DType | None]:
        sizes = dict.fromkeys(("step", "y row", "outputs", "skipped"))
        return {"rows": FLOAT32, "y": FLOAT32, **sizes, **_IMAGES}

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        if self.of_inputs:
            _to_terms(code, args, args["skipped"] + item, args["rows"] + item * args["step"])
        else:
            _from_terms(code, args, args["skipped"] + item, args["y"] + item * args["y row"])


def _pixels(
    code: Code, args: Mapping[str, Any], image: str, tile: Symbolic, side: int
) -> list[list[tuple[Buffer, Symbolic]]]:
    """A square from a tile's corner on: each pixel's channels, and whether it is in the image."""
    batch, top, left = loop_nest.offsets(code, args, "tiles", tile, 3)
    height, width, channels = (args[f"{image} {size}"] for size in _SIZES)
    rows, columns = (
        [n + i * args[gap] for i in range(side)] for n, gap in ((top, "down"), (left, "across"))
    )
    lines = [(args[image] + (batch * height + i) * width * channels, i < height) for i in rows]
    return [
        [(line + j * channels, inside & (j < width)) for j in columns] for line, inside in lines
    ]


def _to_terms(code: Code, args: Mapping[str, Any], tile: Symbolic, terms: Buffer) -> None:
    pixels, channels = _pixels(code, args, "input", tile, 4), args["input channels"]
    for span in code.spans(channels):
        square = ([span.load(pixel) for pixel, _ in row] for row in pixels)
        for i, value in enumerate(_transform_2d(_input_transform, square)):
            span.store(terms + i * channels, value)


def _from_terms(code: Code, args: Mapping[str, Any], tile: Symbolic, terms: Buffer) -> None:
    places = [pixel for row in _pixels(code, args, "output", tile, 2) for pixel in row]
    clamp, term = output_clamp(code, {"bounds": args["output bounds"]}), args["outputs"] // _TERMS
    for span in code.spans(args["output channels"]):
        square = ([span.load(terms + (4 * i + j) * term) for j in range(4)] for i in range(4))
        for (pixel, inside), value in zip(
            places, _transform_2d(_output_transform, square), strict=True
        ):
            with code.when(inside):
                span.store(pixel, clamp(value))


def suits(node: Node, matrix: Matrix) -> bool:
    layer, (_, *space, _) = node.layer, placeholder_shape(node.outputs[0])
    assert isinstance(layer, Conv)
    tiles = math.prod(
        -(-n // (2 * gap)) * gap for n, gap in zip(space, layer.dilations, strict=True)
    )
    return (
        not matrix.form.integer
        and layer.extents == (3, 3)
        and {layer.groups, *layer.strides} == {1}
        and min(layer.weights.sizes[0], layer.weights.sizes[-1]) >= _FEWEST_CHANNELS
        and _FEWEST_TILES <= tiles < math.prod(space) / 2
    )


class WinogradConv(Operation):
    def __init__(self, node: Node, matrix: Matrix, isa: InstructionSet, threads: int) -> None:
        assert isinstance(node.layer, Conv)
        grid = matrix.weights.reshape(node.layer.weights.sizes).transpose(1, 2, 0, 3)
        bias = np.zeros((_TERMS, grid.shape[2]), np.float32)
        bias[5] = matrix.bias  # the term that every output adds
        with np.errstate(all="ignore"):
            weights = np.stack(_transform_2d(_weight_transform, grid))
        terms = dataclasses.replace(matrix, parts=weights, bias=bias)
        self._product = Product(node, terms, select_gemm(isa, terms), threads)
        self._isa, self._bounds = isa, bounds_of(node.layer)
        self._padding, self._dilations = Im2col(FLOAT32, 2), node.layer.dilations
        (gemm_kernel,), self._threads = self._product.kernels, threads
        assert isinstance(gemm_kernel, GemmKernel)
        self._kernel = Winograd(gemm_kernel)
        # Threads that each take some tiles all read all the weights. If the weights are many and
        # the tiles few, the three phases are separate calls, in which threads split the weights.
        self._has_phases = threads > 1 and weights.nbytes > isa.cache_bytes
        phases = Transform(True), gemm_kernel, Transform(False)
        self.kernels = [self._padding, self._kernel, *phases * self._has_phases]

    def calls(self, node: Node) -> list[Call]:
        (y,), product, isa = node.outputs, self._product, self._isa
        (batch, *space, _), (down, across) = y.sizes, self._dilations
        rows, columns = (-(-n // (2 * gap)) for n, gap in zip(space, self._dilations, strict=True))
        calls, x = padded(node, self._padding, [2 * down * rows, 2 * across * columns])
        grid = (batch, rows, down, columns, across)
        corners = [(1, 0, 0, 0, 0), (0, 2 * down, 1, 0, 0), (0, 0, 0, 2 * across, 1)]
        images: dict[str, Argument] = {"input": x, "output": y, "output bounds": self._bounds}
        images |= {"down": down, "across": across}
        images |= loop_nest.arguments("tiles", loop_nest.coalesced(grid, corners))
        for image, tensor in (("input", x), ("output", y)):
            images |= {f"{image} {s}": n for s, n in zip(_SIZES, tensor.sizes[1:], strict=True)}
        # A vector more keeps neighbouring rows out of each other's places in the cache.
        widths = _TERMS * product.depth + isa.lanes, product.outputs + isa.lanes
        total = math.prod(grid)
        in_phases = self._has_phases and total < _LARGE_PART * self._threads
        return calls + (self._phases if in_phases else self._one_call)(total, widths, images)

    def _multiply(self, count: int, inputs: Tensor, sums: Tensor) -> Call:
        rows = [loop_nest.Axis(count, inputs.sizes[1:])]
        return self._product.multiply(inputs, rows, sums, 0, bounds=_NO_BOUNDS)

    def _one_call(
        self, total: int, widths: Sequence[int], images: Mapping[str, Argument]
    ) -> list[Call]:
        isa, part = self._isa, larger(-(-total // self._threads), _SMALLEST_PART)
        turn = smaller(round_up(isa.cache_bytes // 16 // sum(widths) or 1, isa.block_rows), part)
        items = -(-total // part)
        one_turn = self._multiply(turn, *(Tensor((items * turn, n), FLOAT32) for n in widths))
        args = {**one_turn.args, **images, "total": total, "part": part}
        return [Call(self._kernel, args, items, one_turn.work * -(-total // turn))]

    def _phases(
        self, total: int, widths: Sequence[int], images: Mapping[str, Argument]
    ) -> list[Call]:
        parts, calls = runs(total, 2 * self._isa.block_rows), list[Call]()
        inputs, sums = (Tensor((parts[0][1], n), FLOAT32) for n in widths)
        for skipped, count in parts:
            product = self._multiply(count, inputs, sums)
            args = {**product.args, **images, "skipped": skipped}
            before, after = (
                Call(Transform(i == 0), args, count, count * width)
                for i, width in enumerate(widths)
            )
            calls += before, product, after
        return calls
