"""Elementwise layers and copies, with a thread for every few elements.

The portable kernel gives a thread block thousands of elements, which it works through in order.
That leaves most of a GPU idle on small tensors, and few loads in flight on large ones.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ....graph import Array, DType, Node, Tensor
from ....graph.layers import Movement
from ....graph.layers.movement import View
from ...kernels import constant_pool, loop_nest
from ...kernels.code import Buffer, Symbolic
from ...kernels.copies import CopyOperation, storage_type
from ...kernels.elementwise import ElementwiseOperation
from ...kernels.kernel import Argument, Call
from ...kernels.map_kernel import MapKernel, MapOperand
from ..kernels.product import ceil_div
from ..kernels.source import GpuKernel
from . import fast_division
from .operation import TunedOperation
from .ptx import NvidiaCode

THREADS = 256
_UNROLLED, _LARGE = 4, 1 << 18  # elements for each thread, in a tensor of at least so many


@dataclass(frozen=True)
class FlatMapKernel(GpuKernel):
    """Threads take consecutive elements of the output, and find their place on each axis."""

    map: MapKernel
    rank: int
    each: int  # elements for each thread

    def new_code(self, max_threads: int) -> NvidiaCode:
        return NvidiaCode(THREADS)

    def signature(self) -> dict[str, DType | None]:
        found: dict[str, DType | None] = {"count": None}
        for axis in range(1, self.rank):
            found |= fast_division.signature(f"length {axis}")
        for i, operand in enumerate(self.map.operands):
            found |= {f"x{i}": np.dtype(operand.dtype), f"x{i} start": None}
            found |= dict.fromkeys(f"x{i} stride {axis}" for axis in range(self.rank))
        return found | constant_pool.signature(self.map.steps)

    def write(self, code: NvidiaCode, args: Mapping[str, Any], item: Symbolic) -> None:
        positions = [(item * self.each + j) * THREADS + code.thread for j in range(self.each)]
        for position, results in zip(positions, self.compute(code, args, positions), strict=True):
            for buffer, offset, value in results:
                code.write(buffer, offset, value, position < args["count"])

    def compute(
        self, code: NvidiaCode, args: Mapping[str, Any], positions: Sequence[Symbolic]
    ) -> list[list[tuple[Buffer, Symbolic, Symbolic]]]:
        """For each position, where each result belongs and its value. All loads come first.

        A position past the end gives the last element.
        """
        buffers = [args[f"x{i}"] for i in range(len(self.map.operands))]
        read = len(buffers) - len(self.map.results)
        places = [self._offsets(code, args, code.minimum(n, args["count"] - 1)) for n in positions]
        loaded = [list(map(code.read, buffers[:read], at)) for at in places]
        results = [self.map.evaluate(code, args, given, lambda x, _: x) for given in loaded]
        return [
            list(zip(buffers[read:], at[read:], values, strict=True))
            for at, values in zip(places, results, strict=True)
        ]

    def _offsets(self, code: NvidiaCode, args: Mapping[str, Any], rest: Symbolic) -> list[Symbolic]:
        offsets = [args[f"x{i} start"] for i in range(len(self.map.operands))]
        for axis in reversed(range(self.rank)):
            place = rest
            if axis:
                rest, place = fast_division.divmod_by(code, args, rest, f"length {axis}")
            offsets = [n + place * args[f"x{i} stride {axis}"] for i, n in enumerate(offsets)]
        return offsets


class FlatMap(MapKernel):
    """A `MapKernel` whose calls are to `FlatMapKernel`."""

    def call(
        self,
        shape: Sequence[int],
        operands: Sequence[tuple[Tensor | Array, View]],
        constants: Mapping[str, Array],
    ) -> Call:
        axes = loop_nest.coalesced(shape, [view.strides for _, view in operands])
        axes, count = axes or [loop_nest.take_last([], len(operands))], math.prod(shape)
        args: dict[str, Argument] = {"count": count, **constants}
        for i, (x, view) in enumerate(operands):
            args |= {f"x{i}": x, f"x{i} start": view.offset}
        for number, axis in enumerate(axes):
            args |= fast_division.arguments(f"length {number}", axis.length)
            args |= {f"x{i} stride {number}": stride for i, stride in enumerate(axis.strides)}
        strided = tuple(MapOperand(operand.dtype, None) for operand in self.operands)
        plain = dataclasses.replace(self, operands=strided, vectors=1)
        kernel = FlatMapKernel(plain, len(axes), _UNROLLED if count >= _LARGE else 1)
        return Call(kernel, args, ceil_div(count, kernel.each * THREADS))


def strided_copy(
    shape: Sequence[int], source: tuple[Tensor, View], target: tuple[Tensor, View]
) -> Call:
    operands = (MapOperand(storage_type(target[0].dtype), None),) * 2
    return FlatMap(operands, 1, (), (0,)).call(shape, [source, target], {})


class TunedElementwise(TunedOperation):
    def __init__(self, node: Node) -> None:
        kind = CopyOperation if isinstance(node.layer, Movement) else ElementwiseOperation
        self._operation = kind(node, FlatMap)

    def calls(self, node: Node) -> list[Call]:
        return self._operation.calls(node)
