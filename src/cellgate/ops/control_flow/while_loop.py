"""Turns a file's `while` loop into a `Scan`, for the readers of all formats.

A reader supplies the loop's test and its step, and they are translated twice. The first time, every
integer is a symbol of its own, which reveals the counters (induction variables). The second time,
each counter is its start plus a multiple of the symbol `step`. Comparisons of the counters then
give the trip count, and reads at their positions become the scan's sequences. A loop whose test
depends on anything else becomes a conditional `Scan`.
"""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any, Generic

from ...errors import ModelError, UnsupportedError
from ...graph import Dim, Tensor, compose, dims
from ...graph.layers import Dense, Elementwise, LayerNorm
from ...graph.tensor import BOOL
from ...passes.rules.shapes import with_axis
from .scan_assembly import ScanAssembly
from .trip import Builder, Carried, Growth, NotScannable, TensorList, TracedBody, Trip, scalar
from .trip_count import trip_count


class WhileLoop(ABC, Generic[Builder]):
    """`while test(values): *values, *items = step(values)`, in the graph that `outer` builds.

    A value is a tensor, a `TensorList`, or anything else that no trip changes. `constant` has the
    positions of the values that the body is known to pass on unchanged.
    """

    def __init__(self, outer: Builder, values: Sequence[Any], constant: Collection[int]) -> None:
        self.outer, self.values = outer, list(values)
        self._moving = [k for k in range(len(values)) if k not in constant]
        self._counters: dict[int, tuple[Dim, int]] = {}  # the start and the stride
        self._growing: dict[int, Growth] = {}

    @abstractmethod
    def new_builder(self) -> Builder:
        """An empty builder for the body."""

    @abstractmethod
    def test(self, builder: Builder, values: Sequence[Any]) -> Tensor:
        """Add the layers of the test, and return a single bool: whether to make another trip."""

    @abstractmethod
    def step(self, trip: Trip[Builder], values: Sequence[Any]) -> Sequence[Any]:
        """Add the layers of the body. Returns the next values, followed by any tensors to stack."""

    @abstractmethod
    def unrolled(self) -> Sequence[Any]:
        """Add the layers of every trip. Raises `UnsupportedError` if the test depends on data."""

    def first_value(self, start: Any, end: Any) -> Any:
        """The initial value to use, given that a trip turns `start` into `end`."""
        return start

    def outputs(self) -> Sequence[Any]:
        """The last values, and then the items of all trips, stacked on a new first axis."""
        try:
            return self._scanned()
        except NotScannable as reason:
            try:
                return self.unrolled()
            except UnsupportedError as error:
                raise UnsupportedError(
                    f"the loop cannot be kept as a loop, because {reason}; and it cannot be "
                    f"unrolled, because {error}"
                ) from None

    def _translate(self, probing: bool) -> TracedBody[Builder]:
        trip, reads = Trip(self.outer, self.new_builder()), []
        body = TracedBody(trip, self.values, self._growing, self._counters)
        for k, value in enumerate(self.values):
            if k not in self._moving or not isinstance(value, Tensor | TensorList):
                reads.append(trip.invariant(value))
            elif isinstance(value, TensorList):  # one more run stands for what earlier trips added
                like = value.runs[-1] if value.runs else Tensor((0,), BOOL)
                added = like.like((body.added(k), *like.shape[1:]))
                runs, at_front = (
                    trip.invariant(value).runs,
                    k in self._growing and self._growing[k].at_front,
                )
                reads.append(TensorList((added, *runs) if at_front else (*runs, added)))
            elif growth := self._growing.get(k):
                length = value.shape[growth.axis] + body.added(k)
                reads.append(value.like(with_axis(value.shape, growth.axis, length)))
            elif k in self._counters:
                start, stride = self._counters[k]
                reads.append(trip.placeholder(value, start + stride * trip.step))
            elif probing and scalar(self.outer, value) is not None and value.dtype != BOOL:
                reads.append(
                    trip.placeholder(value, trip.builder.symbol(f"value {k}", signed=True))
                )
            else:
                reads.append(trip.placeholder(value))
        try:
            results = list(self.step(trip, reads))
            body.going = self.test(trip.builder, reads)
        except (ModelError, UnsupportedError) as error:  # unrolling may still work
            raise NotScannable(error) from None
        body.reads, body.ends, body.items = reads, results[: len(reads)], results[len(reads) :]
        return body

    def _classify(self) -> None:
        """Find the counters, and the values that grow."""
        probe = self._translate(probing=True)
        starts = list(map(self.first_value, self.values, probe.ends))
        if starts != self.values:
            self.values = starts
            probe = self._translate(probing=True)
        for k in self._moving:
            read, end, b = probe.reads[k], probe.ends[k], probe.trip.builder
            start = self.values[k]
            first, before, after = scalar(self.outer, start), scalar(b, read), scalar(b, end)
            if found := probe.appended(k):
                amount = dims.total(part.shape[found[0]] for part in found[1])
                fixed = None if probe.trip.varies(amount) else amount
                self._growing[k] = Growth(found[0], fixed, probe.prepends(k))
            elif not isinstance(start, Tensor) or not isinstance(end, Tensor):
                if end != read:
                    raise NotScannable("a trip does more to a list than append to it")
            elif start.shape != end.shape and _only_broadcast(probe.trip, read, end):
                self.values[k] = compose.broadcast_to(self.outer, start, end.shape)
            elif first is not None and before is not None and after is not None:
                stride = after - before
                self._counters.update({k: (first, stride)} if isinstance(stride, int) else {})

    def _scanned(self) -> Sequence[Any]:
        self._classify()
        body, carried = self._translate(probing=False), {}
        for k in self._moving:
            if k not in self._growing and isinstance(start := self.values[k], Tensor):
                carried[k] = Carried(start, body.reads[k], end := body.ends[k])
                if dims.shapes_differ(end.shape, start.shape) or end.dtype != start.dtype:
                    raise NotScannable(
                        f"a value of shape {list(start.shape)} becomes {list(end.shape)}"
                    )
        count = trip_count(body.trip, body.going, {c.read: c for c in carried.values()})
        if count.exact:
            if count.most is None:
                raise NotScannable("nothing ends it")
            return ScanAssembly(body, carried, count.most).outputs()
        with contextlib.suppress(UnsupportedError):  # prefer unrolling, for its static shapes
            return self.unrolled()
        tests = self.test(self.outer, self.values), self.test(body.trip.builder, body.ends)
        return ScanAssembly(body, carried, count.most, tests).outputs()


def _only_broadcast(trip: Trip[Any], read: Tensor, end: Tensor) -> bool:
    """Whether an initial state is one row that the body only broadcasts, as a learned state is.

    It can then be broadcast before the loop, so that its shape is the same in every trip.
    """
    row = (*[1] * (end.rank - 1), *end.shape[-1:])
    if read.shape != row[end.rank - read.rank :] or any(map(trip.varies, end.shape)):
        return False
    single = {read}
    for node in trip.builder.nodes:
        if not single.isdisjoint(node.operands):
            if not isinstance(node.layer, Dense | Elementwise | LayerNorm):
                return False
            single.update(y for y in node.outputs if y.shape[:-1] == read.shape[:-1])
    return True
