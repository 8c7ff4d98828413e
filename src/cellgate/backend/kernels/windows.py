"""Loops over the part of a window that lies inside its input."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from ...graph import DType, Node, dims
from ...graph.layers.windows import Windowed
from .code import Code, Symbolic
from .kernel import Argument

_SIZES = ("length", "positions", "extent", "stride", "dilation", "before")


def rank_of(node: Node) -> int:
    """The number of axes of space. A dense layer has none, and so a window of one tap."""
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


class Reach(NamedTuple):
    """A window on one axis. Tap t lies at `origin + t * dilation`."""

    origin: Symbolic
    first: Symbolic  # tap inside the input
    stop: Symbolic


class Window:
    """The window at one output position, by its row-major number in [batch, *space]."""

    def __init__(self, code: Code, args: Mapping[str, Any], rank: int, number: Symbolic) -> None:
        self._code, self._args = code, args
        self.reaches: list[Reach] = []
        for axis in reversed(range(rank)):
            length, positions, extent, stride, dilation, before = (
                args[f"{name} {axis}"] for name in _SIZES
            )
            origin, number = number % positions * stride - before, number // positions
            first, stop = (
                (code.maximum(distance, 0) + dilation - 1) // dilation
                for distance in (-origin, length - origin)
            )
            self.reaches.insert(0, Reach(origin, first, code.minimum(stop, extent)))
        self._batch = number

    @property
    def count(self) -> Symbolic:
        """Of the taps inside the input."""
        total = self._code.index(1)
        for reach in self.reaches:
            total = total * self._code.maximum(reach.stop - reach.first, 0)
        return total

    @contextmanager
    def taps(self) -> Iterator[tuple[Symbolic, Symbolic]]:
        """Loops. Gives the row-major numbers of a tap in the window and of its input position."""
        code, args = self._code, self._args
        tap, place = code.index(0), self._batch
        with ExitStack() as loops:
            for axis, reach in enumerate(self.reaches):
                t = loops.enter_context(code.loop(reach.stop, reach.first))
                tap = tap * args[f"extent {axis}"] + t
                place = place * args[f"length {axis}"] + reach.origin + t * args[f"dilation {axis}"]
            yield tap, place
