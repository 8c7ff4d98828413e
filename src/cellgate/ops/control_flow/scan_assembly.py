"""Adds the `Scan` for an analysed loop, and makes the loop's outputs from the scan's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import limits
from ...graph import Dim, Graph, Size, Tensor, compose, dims
from ...graph.compose import apply
from ...graph.scan import Scan
from ...graph.tensor import BOOL, INT64
from ..builders.shapes import PaddedSelection
from . import selections
from .static_body import StaticBody, written_item
from .trip import Carried, NotScannable, TensorList, TracedBody, tensors_used


class ScanAssembly:
    """Collects the state, the counters and the stacked results of one loop."""

    def __init__(
        self,
        body: TracedBody[Any],
        carried: dict[int, Carried],
        most: Dim | None,
        tests: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        """`most` bounds the trips.

        If data ends the loop, `tests` has its first and its later conditions.
        """
        self.body, self.trip, self.tests = body, body.trip, tests
        self.outer, b = body.trip.outer, body.trip.builder
        self.conditional = conditional = tests is not None
        self.results = list(body.items)
        self.written = {} if conditional else self.written_in_order(carried, most)
        self.carried = {k: c for k, c in carried.items() if k not in self.written}
        self.counters = {self.trip.step: self.counter(Tensor.of(1))}
        self.lasts: dict[tuple[Tensor, int], Carried] = {}
        self.pieces: dict[int, tuple[int, int | None]] = {}  # positions among the results
        for k, growth in body.growing.items():
            if not (found := body.appended(k)):
                raise NotScannable("what a trip appends depends on the counters")
            piece, mask = selections.padded(b, found[1], growth.axis)
            if growth.at_front != body.prepends(k) or (growth.at_front and (conditional or mask)):
                raise NotScannable("data decides what it adds to the front of a list")
            self.pieces[k] = self.result(piece), self.result(mask) if mask else None
            if isinstance(added := body.added(k), Size) and growth.amount is None:
                amount = selections.total(b, mask) if mask else b.lengths(piece.shape[growth.axis])
                self.counters[added] = self.counter(amount)
        self.steps = self.capacity(most) if conditional or most is None else most

    def result(self, y: Tensor) -> int:
        """Add a tensor to those that are stacked, and return its position."""
        self.results.append(y)
        return len(self.results) - 1

    def counter(self, amount: Tensor) -> Carried:
        """A new carried integer, which starts at 0 and grows by `amount` in each trip."""
        b, read = self.trip.builder, Tensor((), INT64)
        return Carried(Tensor.of(0), read, apply(b, "add", read, amount))

    def written_in_order(
        self, carried: dict[int, Carried], trips: Dim | None
    ) -> dict[int, tuple[int, int, bool]]:
        """Stack the new elements of each tensor of which trip i only overwrites element i.

        The elements may also be counted from the end, if the trips overwrite them all. Returns the
        axis, the position among the results and that direction, for each such tensor.
        """
        b, step, found = self.trip.builder, self.trip.step, {}
        ends = [*(x for x in self.body.ends if isinstance(x, Tensor)), *self.body.items]
        readers = self.trip.body(ends).consumers
        for k, (_, read, end) in carried.items():
            unread = len(readers[read]) == 2 and not readers[end] and ends.count(end) == 1
            if not unread or read in ends or not (write := written_item(b, end)):
                continue
            old, axis, position, item = write
            n = old.shape[axis]
            last = n - 1 - step
            backward = trips == n and position in (last, last + dims.less(last, 0) * n)
            if old is read and (position == step or backward):
                found[k] = axis, self.result(compose.squeeze(b, item, axis)), position != step
        return found

    def carry_last_elements(self) -> None:
        """Carry the newest element of each value that grows, for a body that reads `tokens[-1]`."""
        for k, (axis, _, at_front) in self.body.growing.items():
            if at_front:
                continue
            start, read, end = (
                each[k] for each in (self.body.starts, self.body.reads, self.body.ends)
            )
            if isinstance(start, TensorList):
                if not start.runs or len({(x.shape[1:], x.dtype) for x in end.runs}) > 1:
                    continue
                start, read = start.runs[-1], read.runs[-1]
                end = compose.concat(self.trip.builder, end.runs, 0)
            if dims.less(0, start.shape[axis]) == 1:
                first, later = (
                    compose.take_run(b, x, axis, x.shape[axis] - 1, 1)
                    for b, x in ((self.outer, start), (self.trip.builder, end))
                )
                self.lasts[read, axis] = Carried(first, first.like(first.shape), later)

    def capacity(self, most: Dim | None) -> Dim:
        """The limit on the trips of a loop that data ends.

        Its results are allocated for that many.
        """
        size = dims.total(y.size for y in self.results)
        nested = self.outer.depth and self.results
        limit: Dim = limits.NESTED_LOOP_TRIPS if nested else limits.LOOP_TRIPS
        limit = dims.minimum(limit, limits.LOOP_RESULT_ELEMENTS // dims.maximum(size, 1))
        if most is None:
            return limit
        by_axes = isinstance(most, Size) and all(s.low >= 0 for s in dims.symbols(most))
        return (
            most
            if by_axes or dims.bounds(most)[1] <= limits.LOOP_TRIPS
            else dims.minimum(most, limit)
        )

    def scan(self) -> tuple[dict[int, Tensor], Tensor, Sequence[Tensor]]:
        """Add the layer.

        Returns the last carried values, the number of trips and the stacked results.
        """
        trip = self.trip
        twins = trip.carried_twins(self.carried, [*self.results, *(self.tests or ())[1:]])
        state = [*self.carried.values(), *self.counters.values(), *self.lasts.values()]
        state += twins.values()
        if self.tests:
            first, later = map(compose.reshape, (self.outer, trip.builder), self.tests, ((), ()))
            state.insert(0, Carried(first, Tensor((), BOOL), later))
        counters = {symbol: c.read for symbol, c in self.counters.items()}
        ends = [*(c.end for c in state), *self.results]
        lasts = {key: c.read for key, c in self.lasts.items()}
        static = StaticBody(trip, ends, counters, lasts, sequences=not self.conditional)
        graph = static.graph
        used = tensors_used(graph)
        sequence_reads = {x: walk for x, walk in static.sequence_reads.items() if x in used}
        invariants = {x: outer for x, outer in trip.invariants.items() if x in used}
        inputs = (*(c.read for c in state), *sequence_reads, *invariants)
        if any(x.data is None for x in used.difference(inputs, graph.producers)):
            raise NotScannable("a trip reads a variable, or what earlier trips have appended")
        layer = Scan(
            body=Graph(inputs, graph.nodes, graph.outputs, graph.output_names),
            steps=self.steps,
            carried=len(state),
            sequences=len(sequence_reads),
            conditional=self.conditional,
        )
        sequences = [walk.sequence(self.outer, self.steps) for walk in sequence_reads.values()]
        made = self.outer.add(layer, *(c.start for c in state), *sequences, *invariants.values())
        after = made[self.conditional :]
        final = dict(zip(self.carried, after, strict=False))
        for k, twin in zip(twins, made[len(state) - len(twins) :], strict=False):
            self.outer.set_twin(final[k], twin)
        return final, after[len(self.carried)], made[len(state) :]

    def outputs(self) -> list[Any]:
        b, values, steps = self.outer, list(self.body.starts), self.steps
        try:
            final, trips, stacks = self.scan()
        except NotScannable:
            self.carry_last_elements()
            final, trips, stacks = self.scan()
        for k, last in final.items():
            values[k] = last
        for k, (start, stride) in {} if self.conditional else self.body.counters.items():
            number = np.full(values[k].sizes, start + stride * steps, object)
            values[k] = b.lengths(number, values[k].dtype)
        for k, (axis, result, backward) in self.written.items():
            written = compose.flip(b, stacks[result], 0) if backward else stacks[result]
            parts = [compose.move_axis(b, written, 0, axis)]
            if (rest := values[k].shape[axis] - steps) != 0:
                parts.append(compose.take_run(b, values[k], axis, steps, rest))
            values[k] = compose.concat(b, parts, axis)
        for k, (piece, mask) in self.pieces.items():
            (axis, _, at_front), kept = self.body.growing[k], None if mask is None else stacks[mask]
            pieces = compose.flip(b, stacks[piece], 0) if at_front else stacks[piece]
            more, start = self.joined(pieces, kept, axis, trips), values[k]
            if isinstance(start, TensorList):
                values[k] = TensorList((more, *start.runs) if at_front else (*start.runs, more))
            else:
                values[k] = compose.concat(b, [start, more], axis)
        count = trips if self.conditional else None
        items = stacks[: len(self.body.items)]
        return [*values, *(selections.selected(b, PaddedSelection(y, 0, count)) for y in items)]

    def joined(self, pieces: Tensor, mask: Tensor | None, axis: int, trips: Tensor) -> Tensor:
        """Concatenate the pieces that all the trips appended, without those that are masked."""
        b, each = self.outer, pieces.shape[axis + 1]
        shape = list(pieces.shape[1:])
        shape[axis] = self.steps * each
        if not self.conditional or b.depth:
            x = compose.move_axis(b, pieces, 0, axis)
            x = compose.squeeze(b, x, axis + 1) if each == 1 else compose.reshape(b, x, shape)
            count = apply(b, "multiply", trips, b.lengths(each)) if self.conditional else None
            flat = mask and compose.reshape(b, mask, (shape[axis],))
            return selections.selected(b, PaddedSelection(x, axis, count, flat))
        # Most of the capacity is unused, so it is cut off before anything is moved.
        made = b.measure(trips).item()
        shape[axis] = made * each
        x = compose.move_axis(b, compose.take_run(b, pieces, 0, 0, made), 0, axis)
        flat = mask and compose.reshape(b, compose.take_run(b, mask, 0, 0, made), (shape[axis],))
        return selections.selected(
            b, PaddedSelection(compose.reshape(b, x, shape), axis, None, flat)
        )
