"""Loops over the taps of a convolution or pooling window, skipping those in the padding."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from ...graph import DType, Node, Tensor, dims
from ...graph.layers.windows import Windowed
from .code import Code, Symbolic
from .kernel import Argument

SEGMENT = 96
_SIZES = ("length", "positions", "extent", "stride", "dilation", "before")


def rank_of(node: Node) -> int:
    """The number of spatial axes. A dense layer has none, and so a window of one tap."""
    return len(node.layer.extents) if isinstance(node.layer, Windowed) else 0


def signature(rank: int) -> dict[str, DType | None]:
    return {f"{name} {axis}": None for axis in range(rank) for name in _SIZES}


def arguments(node: Node) -> dict[str, Argument]:
    layer, x, y = node.layer, node.operands[0], node.outputs[0]
    if not isinstance(layer, Windowed):
        return {}
    before = [dims.known(pair[0]) for pair in layer.padding]
    sizes = (x.sizes[1:-1], y.sizes[1:-1], layer.extents, layer.strides, layer.dilations, before)
    return {
        f"{name} {axis}": n
        for name, values in zip(_SIZES, sizes, strict=True)
        for axis, n in enumerate(values)
    }


class TapRange(NamedTuple):
    """A window on one axis. Tap t lies at `origin + t * dilation`."""

    origin: Symbolic
    first: Symbolic  # the taps from `first` up to `stop` lie inside the input
    stop: Symbolic


def _tap_range(code: Code, args: Mapping[str, Any], axis: int, position: Symbolic) -> TapRange:
    length, _, extent, stride, dilation, before = (args[f"{name} {axis}"] for name in _SIZES)
    origin = position * stride - before
    first, stop = (code.variable(code.maximum(n, 0)) for n in (-origin, length - origin))
    with code.when(dilation != 1):  # dividing takes longer than a small window does
        for distance in (first, stop):
            distance.set((distance.get() + dilation - 1) // dilation)
    return TapRange(origin, first.get(), code.minimum(stop.get(), extent))


class Window(NamedTuple):
    """A window on the first few spatial axes, in one row of the batch."""

    code: Code
    args: Mapping[str, Any]
    batch: Symbolic
    reaches: tuple[TapRange, ...]

    @staticmethod
    def at(code: Code, args: Mapping[str, Any], rank: int, number: Symbolic) -> Window:
        """The window at an output position, given by its row-major number over `rank` axes."""
        reaches: tuple[TapRange, ...] = ()
        for axis in reversed(range(rank)):
            positions = args[f"positions {axis}"]
            reaches = (_tap_range(code, args, axis, number % positions), *reaches)
            number = number // positions
        return Window(code, args, number, reaches)

    def further(self, position: Symbolic) -> Window:
        """This window extended to the next axis, at an output position there."""
        reach = _tap_range(self.code, self.args, len(self.reaches), position)
        return self._replace(reaches=(*self.reaches, reach))

    @property
    def size(self) -> Symbolic:
        """The number of taps inside the input."""
        total = self.code.index(1)
        for reach in self.reaches:
            total = total * self.code.maximum(reach.stop - reach.first, 0)
        return total

    @contextmanager
    def taps(self) -> Iterator[tuple[Symbolic, Symbolic]]:
        """Loop over the taps. Gives the row-major numbers of a tap and of its input position."""
        code, args = self.code, self.args
        tap, place = code.index(0), self.batch
        with ExitStack() as loops:
            for axis, reach in enumerate(self.reaches):
                t = loops.enter_context(code.loop(reach.stop, reach.first))
                tap = tap * args[f"extent {axis}"] + t
                place = place * args[f"length {axis}"] + reach.origin + t * args[f"dilation {axis}"]
            yield tap, place


class Segment(NamedTuple):
    """Up to `SEGMENT` positions in one line of the output, along its last spatial axis."""

    window: Window  # on the other axes
    line: Symbolic  # the row-major number of the line's first position
    first: Symbolic
    stop: Symbolic

    @staticmethod
    def at(code: Code, args: Mapping[str, Any], rank: int, number: Symbolic) -> Segment:
        positions = args[f"positions {rank - 1}"]
        segments = (positions + (SEGMENT - 1)) // SEGMENT
        line, first = number // segments, number % segments * SEGMENT
        stop = code.minimum(first + SEGMENT, positions)
        return Segment(Window.at(code, args, rank - 1, line), line * positions, first, stop)


def segments(y: Tensor) -> int:
    return math.prod(y.sizes[:-2]) * -(-y.sizes[-2] // SEGMENT)
