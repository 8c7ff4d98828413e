"""A loop nest over several strided tensors, passed to a kernel as a table of lengths and strides.

One kernel thus serves every rank and shape.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...graph import DType
from ...graph.recording import always, table
from ...graph.tensor import INT32
from .code import Code, Symbolic
from .kernel import Argument

SHORT = 8  # an inner axis shorter than this is not vectorized if another is much longer
ITEM_ELEMENTS = 4096  # elements of one item: few enough to share out, enough to hide the call


class Axis(NamedTuple):
    length: int
    strides: tuple[int, ...]  # one for each tensor


def coalesced(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> list[Axis]:
    """Merge the adjacent axes that are contiguous in every tensor, and drop those of length 1."""
    axes: list[Axis] = []
    for length, steps in zip(shape, zip(*strides, strict=True), strict=True):
        if length == 1:
            continue
        if axes and axes[-1].strides == tuple(length * step for step in steps):
            length *= axes.pop().length
        axes.append(Axis(length, steps))
    return axes


def split_at(shape: tuple[int, ...], axis: int) -> tuple[int, int, int]:
    """The shape as [outer, length, inner] around an axis."""
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def take_last(axes: list[Axis], tensors: int) -> Axis:
    """Remove the innermost axis; if there is none, one of length 1 stands in."""
    return axes.pop() if axes else Axis(1, (0,) * tensors)


def signature(name: str) -> dict[str, DType | None]:
    return {name: INT32, f"{name} rank": None}


def arguments(name: str, axes: Sequence[Axis]) -> dict[str, Argument]:
    rows = [(axis.length, *axis.strides) for axis in reversed(axes) if not always(axis.length, 1)]
    numbers = [n for row in rows for n in row]
    return {name: table(numbers) if rows else None, f"{name} rank": len(rows)}


def offsets(
    code: Code, args: Mapping[str, Any], name: str, number: Symbolic, tensors: int
) -> list[Symbolic]:
    """Unravel a row-major position of the nest into an offset in each tensor."""
    rest, *totals = (code.variable(first) for first in (number, *[code.index(0)] * tensors))
    with code.loop(args[f"{name} rank"]) as axis:
        row = args[name] + axis * (tensors + 1)
        length, *strides = (code.index(code.load(row, i)) for i in range(tensors + 1))
        position = rest.get() % length
        rest.set(rest.get() // length)
        for total, stride in zip(totals, strides, strict=True):
            total.set(total.get() + position * stride)
    return [total.get() for total in totals]
