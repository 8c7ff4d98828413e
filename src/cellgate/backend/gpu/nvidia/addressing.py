"""Where the elements of a product's rows lie.

A convolution is an implicit matrix product. Its row is a window, and the terms of the row are the
window's taps in row-major order, then the channels. So an element's position is the sum of two:
the corner of its window, and the term's place in any window.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ....graph import DType, Node
from ....graph.layers import Conv
from ...kernels import windows
from ...kernels.code import Symbolic
from ...kernels.kernel import Argument
from ..kernels.product import Rows
from . import fast_division
from .ptx import NvidiaCode

_DIVISORS = ("positions", "extent")


class Position(NamedTuple):
    offset: Symbolic  # in elements
    inside: Symbolic  # whether the product has this row, or this term
    coordinates: tuple[Symbolic, ...] = ()  # on each spatial axis


@dataclass(frozen=True)
class Addressing:
    """The index arithmetic of the rows. Without spatial axes, its arguments are those of `Rows`."""

    padded: tuple[bool, ...] = ()  # for each spatial axis, whether a window can leave the input

    @staticmethod
    def of_windows(node: Node) -> tuple[Addressing, dict[str, Argument]]:
        """The addressing of a bound convolution, and its arguments."""
        assert isinstance(node.layer, Conv)
        x, args = node.operands[0], windows.arguments(node)
        args |= {
            "x": x,
            "pitch": x.sizes[-1],
            **fast_division.arguments("channels", node.layer.weights.sizes[-1]),
        }
        for axis, sizes in enumerate(
            zip(node.outputs[0].sizes[1:-1], node.layer.extents, strict=True)
        ):
            for name, size in zip(_DIVISORS, sizes, strict=True):
                args |= fast_division.arguments(f"{name} {axis}", size)
        padded = [pair != (0, 0) for pair in node.layer.padding]
        return Addressing(tuple(padded)), args

    def signature(self, source: DType) -> dict[str, DType | None]:
        if not self.padded:
            return Rows.signature(source)
        found = {"x": source, "rows": None, "pitch": None, **windows.signature(len(self.padded))}
        for axis in range(len(self.padded)):
            for name in _DIVISORS:
                found |= fast_division.signature(f"{name} {axis}")
        return found | fast_division.signature("channels")

    def row(self, code: NvidiaCode, args: Mapping[str, Any], row: Symbolic) -> Position:
        inside, row = row < args["rows"], code.minimum(row, args["rows"] - 1)
        if not self.padded:
            return Position(Rows.start(args, row), inside)
        batch, places = self._unravel(code, args, row, "positions")
        corner = [n * args[f"stride {i}"] - args[f"before {i}"] for i, n in enumerate(places)]
        return Position(self._offset(args, batch, corner), inside, tuple(corner))

    def term(self, code: NvidiaCode, args: Mapping[str, Any], k: Symbolic) -> Position:
        inside = k < args["depth"]
        if not self.padded:
            return Position(k, inside)
        tap, channel = fast_division.divmod_by(code, args, k, "channels")
        _, taps = self._unravel(code, args, tap, "extent")
        steps = [n * args[f"dilation {i}"] for i, n in enumerate(taps)]
        return Position(self._offset(args, code.index(0), steps) + channel, inside, tuple(steps))

    def element(
        self, args: Mapping[str, Any], row: Position, term: Position
    ) -> tuple[Symbolic, Symbolic]:
        """An element's offset in x, and whether it is in bounds. Padding counts as 0."""
        wanted = row.inside & term.inside
        for axis in (axis for axis, padded in enumerate(self.padded) if padded):
            place, length = row.coordinates[axis] + term.coordinates[axis], args[f"length {axis}"]
            wanted &= place.code.cast(place, "uint32") < place.code.cast(length, "uint32")
        return row.offset + term.offset, wanted

    def _unravel(
        self, code: NvidiaCode, args: Mapping[str, Any], number: Symbolic, sizes: str
    ) -> tuple[Symbolic, list[Symbolic]]:
        places = []
        for axis in reversed(range(len(self.padded))):
            number, place = fast_division.divmod_by(code, args, number, f"{sizes} {axis}")
            places.append(place)
        return number, places[::-1]

    def _offset(self, args: Mapping[str, Any], batch: Symbolic, places: list[Symbolic]) -> Symbolic:
        for axis, place in enumerate(places):
            batch = batch * args[f"length {axis}"] + place
        offset: Symbolic = batch * args["pitch"]
        return offset
