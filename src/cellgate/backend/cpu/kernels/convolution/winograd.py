"""Float convolutions along one or two axes, with fewer multiplies than the plain sum has.

The output is cut into tiles, with one of `toom_cook`'s algorithms along each axis. Each term of a
tile is summed over the channels, and over the filter's phases and groups, by a matrix product. So
strided and long filters gain as 3 by 3 ones do (Huang and others, "DWM: A Decomposable Winograd
Method for Convolution Acceleration").
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from .....graph import Array, Node, Tensor
from .....graph.layers import UNBOUNDED, Conv
from .....graph.recording import clamped, larger, runs, table
from .....graph.tensor import FLOAT32
from .....lowering.matrix import Matrix
from ....kernels import loop_nest, windows
from ....kernels.conv import ConvOperation
from ....kernels.kernel import Argument, Call, Operation
from ..matmul.dense import Product
from ..matmul.gemm_kernel import GemmKernel
from ..matmul.gemm_selection import Target, select_gemm
from ..matmul.indirection import row_arguments
from ..matmul.packing import round_up
from .conv import Im2col, padded
from .winograd_kernels import (
    InputTransform,
    OutputTransform,
    Winograd,
    input_tiles,
    plain_arguments,
)
from .winograd_selection import SMALLEST, Tilings, outer_taps

_SMALLEST_PART = 12  # tiles; each thread reads all the weights
_LARGE_PART = 44  # tiles that repay reading the weights from the shared cache
_ITEMS_EACH, _ITEM_TURNS = 4, 4  # items for a thread at most, and turns of such an item at least
_AT_ONCE = 1024  # filters that are transformed in the cache
_NO_BOUNDS = np.array(UNBOUNDED, np.float32)


def _weight_terms(weights: Array, tilings: Tilings) -> Array:
    """From [outputs, height, width, channels] to [terms, outputs, depth].

    The depth counts the inner groups, the pieces, the inner phases and the channels.
    """
    outer, inner = tilings
    widths = [(0, each.padded_extent - each.extent) for each in tilings]
    whole = np.pad(weights, [(0, 0), *widths, (0, 0)])
    lines = np.arange(outer.algorithm.taps)[:, None] * outer.stride + outer_taps(outer)
    taps = whole[:, lines].reshape(len(whole), *lines.shape, inner.groups, inner.algorithm.taps, -1)
    taps = taps.transpose(1, 4, 0, 3, 2, 5).reshape(len(lines), inner.algorithm.taps, -1)
    down, across = (each.algorithm.weight_matrix() for each in tilings)
    terms = np.empty((len(down), len(across), taps.shape[-1]), np.float32)
    # Not by BLAS, whose threads would go on spinning through the session's first calls.
    with np.errstate(all="ignore"):
        for first in range(0, taps.shape[-1], _AT_ONCE):
            part = taps[..., first : first + _AT_ONCE].astype(np.float64)
            rows = np.einsum("ti,ijn->tjn", down, part)
            terms[..., first : first + _AT_ONCE] = np.einsum("uj,tjn->tun", across, rows)
    return terms.reshape(len(down) * len(across), len(whole), -1)


class _Grid(NamedTuple):
    """The tiles of one call."""

    total: int
    line: int  # tiles; all of them if there is no halo between lines
    args: Mapping[str, Argument]


class WinogradConv(Operation):
    def __init__(self, node: Node, matrix: Matrix, tilings: Tilings, target: Target) -> None:
        outer, inner = self._tilings = tilings
        outputs, self._isa, self._threads = len(matrix.weights[0]), target.isa, target.threads
        grid = matrix.weights.reshape(outputs, outer.extent, inner.extent, -1)
        weights = _weight_terms(grid, tilings)
        bias = np.zeros(weights.shape[:2], np.float32)
        terms = dataclasses.replace(matrix, parts=weights, bias=bias)
        self._product = Product(node, terms, select_gemm(self._isa, terms), self._threads, tilings)
        self._terms, self._halo = len(weights), inner.groups - 1
        self._step = self._product.depth // inner.groups  # from an input tile's term to the next's

        self._plain, self._padding = ConvOperation(node), Im2col(FLOAT32, windows.rank_of(node))
        (gemm_kernel,), (plain,) = self._product.kernels, self._plain.kernels
        assert isinstance(gemm_kernel, GemmKernel)
        algorithms = outer.algorithm, inner.algorithm
        leak = any(each.algorithm != SMALLEST or each.extent != 3 for each in tilings)
        phases = InputTransform(algorithms), gemm_kernel, OutputTransform(algorithms, plain, leak)
        self._kernel = Winograd(*phases)
        # Threads that each take some tiles all read all the weights. If the weights are many and
        # the tiles few, the three phases are separate calls, in which threads split the weights.
        self._has_phases = self._threads > 1 and weights.nbytes > self._isa.cache_bytes
        self.kernels = [self._padding, self._kernel, *phases * self._has_phases]

    def calls(self, node: Node) -> list[Call]:
        layer, (y,) = node.layer, node.outputs
        assert isinstance(layer, Conv)
        space = [1, *y.sizes[1:-1]][-2:]
        # Whole tiles, and as many more positions as reach the end of the padded filter.
        positions = [
            each.tiles(n) * each.algorithm.outputs * each.dilation
            + -(-(each.padded_extent - each.extent) * each.dilation // each.stride)
            for each, n in zip(self._tilings, space, strict=True)
        ]
        calls, x = padded(node, self._padding, positions[-len(layer.extents) :])
        grid = self._grid(node, x, space)
        in_phases = self._has_phases and grid.total < _LARGE_PART * self._threads
        return calls + (self._phases if in_phases else self._one_call)(grid)

    def _grid(self, node: Node, x: Tensor, space: list[int]) -> _Grid:
        (outer, inner), (batch, *_, width, channels) = self._tilings, x.sizes
        rows, columns = (each.tiles(n) for each, n in zip(self._tilings, space, strict=True))
        down, across = outer.dilation, inner.dilation
        tall, wide = outer.algorithm.outputs * down, inner.algorithm.outputs * across
        lines, pitch = (batch, rows, down, across), width * channels
        corners = [(1, 0, 0, 0, 0), (0, tall, 1, 0, 0), (0, 0, 0, 1, wide)]
        starts = math.prod(x.sizes[1:]), tall * outer.stride * pitch, pitch, channels
        inputs = loop_nest.coalesced(
            (*lines, columns + self._halo), [(*starts, wide * inner.stride * channels)]
        )
        (plain,), pieces = self._plain.calls(node), outer_taps(outer)
        args: dict[str, Argument] = {
            "input": x,
            **loop_nest.arguments("input tiles", inputs),
            "piece starts": table([tap * down * pitch for tap in pieces]),
            "pieces": len(pieces),
            "run": inner.stride * channels,
            "line gap": outer.stride * down * pitch,
            "pixel gap": inner.stride * across * channels,
            **loop_nest.arguments("tiles", loop_nest.coalesced((*lines, columns), corners)),
            **dict(zip(("height", "width", "down", "across"), (*space, down, across), strict=True)),
            **plain_arguments(plain.args),
            "parts": plain.items // larger(batch * math.prod(space), 1),
        }
        total = math.prod(lines) * columns
        return _Grid(total, larger(columns if self._halo else total, 1), args)

    def _scratch(self, grid: _Grid, items: int, turn: int) -> tuple[Tensor, Tensor]:
        """The input terms and the sums, for items that take up to so many tiles at a time."""
        *_, most = input_tiles(grid.line - 1, turn, grid.line, self._halo)
        # An odd number of cache lines keeps terms and tiles out of each other's sets in the cache.
        inputs = Tensor((items, self._terms, round_up(most * self._step, 32) + 16), FLOAT32)
        return inputs, Tensor((items * turn, self._product.outputs + self._isa.lanes), FLOAT32)

    def _multiply(self, grid: _Grid, count: int, inputs: Tensor, sums: Tensor) -> Call:
        lines = loop_nest.Axis(grid.total // grid.line, ((grid.line + self._halo) * self._step,))
        changes = row_arguments([lines, loop_nest.Axis(grid.line, (self._step,))])
        changes |= {"count": count, "block step": inputs.sizes[-1], "bounds": _NO_BOUNDS}
        return self._product.multiply(inputs, [loop_nest.Axis(count, (0,))], sums, 0, **changes)

    def _one_call(self, grid: _Grid) -> list[Call]:
        isa, tile = self._isa, self._terms * self._step + self._product.outputs
        turn = round_up(isa.cache_bytes // 16 // tile or 1, isa.block_rows)
        each = clamped(grid.total // (_ITEM_TURNS * turn * self._threads), 1, _ITEMS_EACH)
        part = -(-grid.total // (self._threads * (each if self._threads > 1 else 1)))
        part = larger(part, _SMALLEST_PART)
        turn = -(-part // -(-part // turn))  # so that none reads the weights for only a few tiles
        items = -(-grid.total // part)
        inputs, sums = self._scratch(grid, items, turn)
        one_turn = self._multiply(grid, turn, inputs, sums)
        args = {**one_turn.args, **grid.args, "first tile": 0, "total": grid.total, "part": part}
        args |= {"halo": self._halo, "item rows": math.prod(inputs.sizes[1:])}
        return [Call(self._kernel, args, items, one_turn.work * -(-grid.total // turn))]

    def _phases(self, grid: _Grid) -> list[Call]:
        parts, calls = runs(grid.total, 2 * self._isa.block_rows), list[Call]()
        inputs, sums = self._scratch(grid, 1, parts[0][1])
        for first, count in parts:
            skipped, first_input, needed = input_tiles(first, count, grid.line, self._halo)
            product = self._multiply(grid, count, inputs, sums)
            args = {**product.args, **grid.args, "skipped": skipped}
            before, after = needed * self._terms * self._step, count * sums.sizes[1]
            calls += (
                Call(self._kernel.before, {**args, "first tile": first_input}, needed, before),
                dataclasses.replace(product, args=args),
                Call(self._kernel.after, {**args, "first tile": first}, count, after),
            )
        return calls
