"""A slice that slides along its input, as overlapping frames do. No model has such a layer."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ..graph import Dim, Tensor, dims
from ..graph.layers import Movement, Slice
from ..graph.layers.movement import Move, View, Viewing, row_major


@dataclass(frozen=True, eq=False, kw_only=True)
class SlidingSlice(Viewing, Movement):
    """Stacks `count` slices on a new first axis. Each lies `hop` further along `axis`."""

    kind = "slice"
    first: Slice  # of fixed sizes
    count: Dim
    axis: int
    hop: int

    def problems(self, x: Tensor) -> Iterator[str]:
        starts = list(self.first.starts)
        starts[self.axis] += (self.count - 1) * self.hop
        yield from self.first.problems(x)
        yield from self.first.replace(starts=tuple(starts)).problems(x)

    def outputs(self, x: Tensor) -> tuple[Tensor]:
        return (x.like((self.count, *self.first.counts)),)

    def view(self, shape: tuple[int, ...], view: View) -> tuple[tuple[int, ...], View]:
        sizes, first = self.first.view(shape, view)
        strides = (self.hop * view.strides[self.axis], *first.strides)
        return (dims.known(self.count), *sizes), View(first.offset, strides)

    def moves(self, output: tuple[int, ...], *inputs: tuple[int, ...]) -> list[Move]:
        _, source = self.view(inputs[0], View(0, row_major(inputs[0])))
        return [Move(0, output, source, View(0, row_major(output)))]
