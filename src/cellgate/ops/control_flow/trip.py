"""One translation of a loop's body, in a builder of its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from ...graph import Dim, Graph, Shape, Tensor, dims
from ...graph.tensor import FLOAT64
from ..builders.shapes import ShapeBuilder
from . import selections

Builder = TypeVar("Builder", bound=ShapeBuilder)


class NotScannable(Exception):
    """The loop cannot become a `Scan`, and has to be unrolled. The argument says why."""


@dataclass(frozen=True)
class TensorList:
    """A list of tensors, as *runs*.

    Each run stacks items of one shape on a first axis of any length.
    """

    runs: tuple[Tensor, ...] = ()


def scalar(builder: ShapeBuilder, value: object) -> Dim | None:
    """The one element of an integer or bool tensor, if lengths alone decide it."""
    known = builder.dims_of(value) if isinstance(value, Tensor) and value.size == 1 else None
    found: Dim | None = None if known is None else known.flat[0]
    return found


def tensors_used(graph: Graph) -> set[Tensor]:
    return {x for node in graph.nodes for x in node.operands}.union(graph.outputs)


class Carried(NamedTuple):
    """A value that each trip hands to the next."""

    start: Tensor  # outside the loop
    read: Tensor  # in the body
    end: Tensor  # in the body


class Trip(Generic[Builder]):
    """The builder of a loop's body, and how the body sees the tensors outside it."""

    def __init__(self, outer: Builder, builder: Builder) -> None:
        self.outer, self.builder = outer, builder
        builder.depth = outer.depth + 1
        self.step = builder.symbol("step")
        self.invariants: dict[Tensor, Tensor] = {}  # placeholder -> the tensor outside

    def placeholder(
        self, x: Tensor, known: Dim | None = None, shape: Shape | None = None
    ) -> Tensor:
        """An input of the body that has the type of x, and by default its shape.

        `known` is the value of its one element.
        """
        new = x.like(x.shape if shape is None else shape)
        if known is not None:
            self.builder.assume(new, known)
        elif self.outer.is_float64(x):
            self.builder.set_twin(new, Tensor(new.shape, FLOAT64))
        return new

    def invariant(self, value: Any) -> Any:
        """The body's view of a value from outside that no trip changes."""
        if isinstance(value, TensorList):
            return TensorList(tuple(map(self.invariant, value.runs)))
        if not isinstance(value, Tensor):
            return value
        if value.data is not None:
            if self.outer.is_float64(value):
                self.builder.set_twin(value, self.outer.twin(value))
            return value
        self.invariants[new := self.placeholder(value)] = value
        if self.outer.is_float64(value):
            self.invariants[self.builder.twin(new)] = self.outer.twin(value)
        self.builder.inherit(new, self.outer, value)
        return new

    def body(self, results: Sequence[Tensor]) -> Graph:
        """The layers that these results need, as a graph whose inputs are yet to be listed."""
        return self.builder.graph(results, [f"result {i}" for i in range(len(results))])

    def carried_twins(
        self, carried: Mapping[int, Carried], results: Sequence[Tensor]
    ) -> dict[int, Carried]:
        """The float64 twins of the carried values, for those that the body reads in float64."""
        b, twins = self.builder, dict[int, Carried]()
        wide = {k: c for k, c in carried.items() if b.is_float64(c.read)}
        while len(twins) < len(wide):
            ends = [c.end for c in (*carried.values(), *twins.values())]
            used = tensors_used(self.body([*ends, *results]))
            more = {
                k: Carried(self.outer.twin(c.start), b.twin(c.read), b.twin(c.end))
                for k, c in wide.items()
                if k not in twins and b.twin(c.read) in used
            }
            if not more:
                break
            twins |= more
        return twins

    def linear(self, index: Dim | None) -> tuple[Dim, int]:
        """(start, stride) of an index that is linear in the step. Any other has a stride of 0."""
        if index is None:
            return 0, 0
        start, second = (dims.substitute(index, {repr(self.step): n}) for n in (0, 1))
        stride = second - start
        even = isinstance(stride, int) and start + stride * self.step == index
        return start, dims.known(stride) if even and not self.varies(start) else 0

    def varies(self, dim: Dim) -> bool:
        """Whether a dim can change from trip to trip."""
        return not self.builder.runtime_symbols.isdisjoint(dims.symbols(dim))


class Growth(NamedTuple):
    """How a list or a tensor grows, when each trip appends to it."""

    axis: int
    amount: Dim | None  # in each trip; None if it is not always the same
    at_front: bool = False  # a list that each trip prepends to, as a backward loop does


class TracedBody(Generic[Builder]):
    """The loop's values, by position, as they start and as a trip reads and leaves them."""

    reads: Sequence[Any]
    ends: Sequence[Any]
    items: Sequence[Tensor]  # to be stacked
    going: Tensor  # the test of `reads`

    def __init__(
        self,
        trip: Trip[Builder],
        starts: Sequence[Any],
        growing: Mapping[int, Growth],
        counters: Mapping[int, tuple[Dim, int]],
    ) -> None:
        self.trip, self.starts, self.growing, self.counters = trip, starts, growing, counters

    def added(self, k: int) -> Dim:
        """How much the earlier trips have added to a value that grows."""
        amount = self.growing[k].amount if k in self.growing else None
        return (
            self.trip.builder.symbol(f"growth {k}") if amount is None else amount * self.trip.step
        )

    def prepends(self, k: int) -> bool:
        """Whether value k is a list to which a trip only adds at the front."""
        read, end = self.reads[k], self.ends[k]
        lists = isinstance(read, TensorList) and isinstance(end, TensorList)
        return lists and end.runs != read.runs and end.runs[-len(read.runs) :] == read.runs

    def appended(self, k: int) -> tuple[int, list[Tensor]] | None:
        """The axis and the parts, if a trip does nothing to value k but add those parts."""
        read, end = self.reads[k], self.ends[k]
        if isinstance(read, TensorList) and isinstance(end, TensorList):
            old, new = end.runs[: len(read.runs)], list(end.runs[len(read.runs) :])
            if self.prepends(k):
                return 0, list(end.runs[: -len(read.runs)])
            return (0, new) if old == read.runs and new else None
        both = isinstance(read, Tensor) and isinstance(end, Tensor)
        return selections.appended(self.trip.builder, read, end) if both else None
