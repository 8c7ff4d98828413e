"""Layers that only move elements. One strided copy is behind all of them."""

from __future__ import annotations

import math
import operator
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from .. import dims
from ..dims import Dim, Shape
from ..tensor import Tensor
from .base import Layer, expect_alike, expect_axes


@dataclass(frozen=True)
class View:
    """Element `i` of a copy lies at `offset + sum(i * strides)` in a row-major tensor."""

    offset: int
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Move:
    """One strided copy from an input into the output."""

    input: int
    extents: tuple[int, ...]
    source: View
    target: View


def row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(accumulate(shape[:0:-1], operator.mul, initial=1))[::-1] if shape else ()


def spread(shape: tuple[int, ...], view: View, rank: int) -> View:
    """Broadcast a view to a higher rank: its new and unit axes get the stride 0."""
    strides = (0 if n == 1 else s for n, s in zip(shape, view.strides, strict=True))
    return View(view.offset, (0,) * (rank - len(shape)) + tuple(strides))


def broadcast_strides(shape: tuple[int, ...], rank: int) -> tuple[int, ...]:
    """The strides of a row-major tensor that is broadcast to this rank."""
    return spread(shape, View(0, row_major(shape)), rank).strides


@dataclass(frozen=True, eq=False, kw_only=True)
class Movement(Layer):
    @abstractmethod
    def moves(self, output: tuple[int, ...], *inputs: tuple[int, ...]) -> list[Move]:
        """The copies, in order, that fill an output of this shape from inputs of those."""


class Viewing(Layer):
    """A layer whose output can be read where its input lies."""

    @abstractmethod
    def view(self, shape: tuple[int, ...], view: View) -> tuple[tuple[int, ...], View]:
        """The output's shape and place, from the input's."""


class _Copying(Viewing, Movement):
    def moves(self, output: tuple[int, ...], *inputs: tuple[int, ...]) -> list[Move]:
        _, source = self.view(inputs[0], View(0, row_major(inputs[0])))
        return [Move(0, output, source, View(0, row_major(output)))]


@dataclass(frozen=True, eq=False, kw_only=True)
class Reshape(Viewing):
    """The same elements in the same order. Nothing is copied."""

    kind = "reshape"
    shape: Shape
    # For each output axis, the input axis that it is known to be. This tells unit axes apart.
    origins: tuple[int | None, ...] = ()

    def problems(self, x: Tensor) -> Iterator[str]:
        if dims.differ(x.size, dims.product(self.shape)):
            yield f"shape {list(x.shape)} cannot become {list(self.shape)}"

    def outputs(self, x: Tensor) -> tuple[Tensor]:
        return (x.like(self.shape),)

    def view(self, shape: tuple[int, ...], view: View) -> tuple[tuple[int, ...], View]:
        """Only for a reshape that adds or removes unit axes."""
        strides = (s for n, s in zip(shape, view.strides, strict=True) if n != 1)
        sizes = tuple(map(dims.known, self.shape))
        return sizes, View(view.offset, tuple(0 if n == 1 else next(strides) for n in sizes))


@dataclass(frozen=True, eq=False, kw_only=True)
class Slice(_Copying):
    """On each axis, `counts` elements from `starts` on, `steps` apart. A step may be negative."""

    kind = "slice"
    starts: Shape
    counts: Shape
    steps: tuple[int, ...]

    def problems(self, x: Tensor) -> Iterator[str]:
        if not len(self.starts) == len(self.counts) == len(self.steps) == x.rank:
            yield f"needs a start, count and step for each of the input's {x.rank} axes"
            return
        for n, start, count, step in zip(
            x.shape, self.starts, self.counts, self.steps, strict=True
        ):
            ends = (start, start + (count - 1) * step)
            if count != 0 and any(
                isinstance(i, int) and isinstance(n, int) and not 0 <= i < n for i in ends
            ):
                yield f"elements {ends[0]} to {ends[1]} lie outside an axis of length {n}"

    def outputs(self, x: Tensor) -> tuple[Tensor]:
        return (x.like(self.counts),)

    def view(self, shape: tuple[int, ...], view: View) -> tuple[tuple[int, ...], View]:
        skipped = sum(dims.known(i) * s for i, s in zip(self.starts, view.strides, strict=True))
        strides = tuple(n * s for n, s in zip(self.steps, view.strides, strict=True))
        return tuple(map(dims.known, self.counts)), View(view.offset + skipped, strides)


@dataclass(frozen=True, eq=False, kw_only=True)
class Transpose(_Copying):
    """Output axis `i` is input axis `order[i]`."""

    kind = "transpose"
    order: tuple[int, ...]

    def problems(self, x: Tensor) -> Iterator[str]:
        if sorted(self.order) != list(range(x.rank)):
            yield f"{list(self.order)} is not an order of the input's {x.rank} axes"

    def outputs(self, x: Tensor) -> tuple[Tensor]:
        return (x.like(tuple(x.shape[axis] for axis in self.order)),)

    def view(self, shape: tuple[int, ...], view: View) -> tuple[tuple[int, ...], View]:
        strides = tuple(view.strides[axis] for axis in self.order)
        return tuple(shape[axis] for axis in self.order), View(view.offset, strides)


@dataclass(frozen=True, eq=False, kw_only=True)
class Broadcast(_Copying):
    """Repeats unit axes, and adds leading ones, to reach `shape`."""

    kind = "broadcast"
    shape: Shape

    def problems(self, x: Tensor) -> Iterator[str]:
        pairs = zip(reversed(x.shape), reversed(self.shape), strict=False)
        if x.rank > len(self.shape) or any(a != 1 and dims.differ(a, b) for a, b in pairs):
            yield f"shape {list(x.shape)} does not broadcast to {list(self.shape)}"

    def outputs(self, x: Tensor) -> tuple[Tensor]:
        return (x.like(self.shape),)

    def view(self, shape: tuple[int, ...], view: View) -> tuple[tuple[int, ...], View]:
        return tuple(map(dims.known, self.shape)), spread(shape, view, len(self.shape))


@dataclass(frozen=True, eq=False, kw_only=True)
class Concat(Movement):
    kind = "concat"
    arity = (1, math.inf)
    axis: int

    def problems(self, *parts: Tensor) -> Iterator[str]:
        yield from expect_axes(parts[0], self.axis)
        yield from expect_alike(*parts)
        rests = [part.shape[: self.axis] + part.shape[self.axis + 1 :] for part in parts]
        if any(
            part.rank != parts[0].rank or dims.shapes_differ(rest, rests[0])
            for part, rest in zip(parts, rests, strict=True)
        ):
            shapes = ", ".join(str(list(part.shape)) for part in parts)
            yield f"shapes {shapes} cannot be joined on axis {self.axis}"

    def outputs(self, *parts: Tensor) -> tuple[Tensor]:
        shape = list(parts[0].shape)
        shape[self.axis] = dims.total(part.shape[self.axis] for part in parts)
        return (parts[0].like(tuple(shape)),)

    def moves(self, output: tuple[int, ...], *inputs: tuple[int, ...]) -> list[Move]:
        strides, moves, start = row_major(output), [], 0
        for index, shape in enumerate(inputs):
            target = View(start * strides[self.axis], strides)
            moves.append(Move(index, shape, View(0, row_major(shape)), target))
            start += shape[self.axis]
        return moves


@dataclass(frozen=True, eq=False, kw_only=True)
class Pad(Movement):
    """Surrounds the first input with the second, a single element: (before, after) on each axis."""

    kind = "pad"
    arity = (2, 2)
    widths: tuple[tuple[Dim, Dim], ...]

    def problems(self, x: Tensor, fill: Tensor) -> Iterator[str]:
        yield from expect_alike(x, fill)
        if fill.size != 1:
            yield f"the fill value has shape {list(fill.shape)}, but needs one element"
        negative = any(isinstance(n, int) and n < 0 for pair in self.widths for n in pair)
        if len(self.widths) != x.rank or negative:
            yield f"widths {list(self.widths)} do not fit an input of shape {list(x.shape)}"

    def outputs(self, x: Tensor, fill: Tensor) -> tuple[Tensor]:
        return (x.like(tuple(a + n + b for n, (a, b) in zip(x.shape, self.widths, strict=True))),)

    def moves(self, output: tuple[int, ...], *inputs: tuple[int, ...]) -> list[Move]:
        strides, shape = row_major(output), inputs[0]
        offset = sum(dims.known(a) * s for (a, _), s in zip(self.widths, strides, strict=True))
        return [
            Move(1, output, View(0, (0,) * len(output)), View(0, strides)),
            Move(0, shape, View(0, row_major(shape)), View(offset, strides)),
        ]
