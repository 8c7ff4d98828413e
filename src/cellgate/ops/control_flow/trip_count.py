"""The trip count of a loop, as far as its test shows it."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ...graph import Dim, Size, Tensor, dims
from ...graph.layers import Convert, Elementwise, Reshape
from ...graph.tensor import BOOL
from .trip import Carried, Trip, scalar

_MOST_TERMS = 64  # any further terms of a test count as data


@dataclass
class TripCount:
    """The test is a conjunction, and each of its terms may bound the number of trips."""

    bounds: list[Dim] = field(default_factory=list)
    starts: Dim = 1  # 0 if the loop makes no trip at all
    exact: bool = True  # or else data may end the loop sooner

    @property
    def most(self) -> Dim | None:
        return self.starts * functools.reduce(dims.minimum, self.bounds) if self.bounds else None


def trip_count(trip: Trip[Any], going: Tensor, carried: Mapping[Tensor, Carried]) -> TripCount:
    """Analyse `going`, the test before a trip.

    `carried` is keyed by the tensors that the body reads.
    """
    found = TripCount()

    def note(term: Dim | Tensor, delay: int) -> None:
        if isinstance(term, Tensor) and term in carried and not delay:
            # A flag that the trip before has set, as in ONNX.
            start, _, end = carried[term]
            note(start if (first := scalar(trip.outer, start)) is None else first, 0)
            for later in _terms(trip, end):
                note(later, 1)
        elif isinstance(term, Tensor):
            found.exact = False
        elif not trip.varies(term) and (not delay or term == 1):
            found.starts *= term
        elif term == 0:
            found.bounds.append(1)
        elif (limit := _first_false(trip, term)) is not None:
            found.bounds.append(dims.maximum(limit, 0) + delay)
        else:
            found.exact = False

    for term in _terms(trip, going):
        note(term, 0)
    return found


def _terms(trip: Trip[Any], going: Tensor) -> Iterator[Dim | Tensor]:
    """The terms of a conjunction. Those that depend only on counters and lengths are dims."""
    b, pending = trip.builder, [going]
    for _ in range(_MOST_TERMS):
        if not pending:
            return
        x = pending.pop()
        node = b.producers.get(x)
        match node and node.layer:
            case Elementwise(function="and"):
                pending += node.operands
            case Elementwise(function="where") if scalar(b, node.operands[2]) == 0:
                pending += node.operands[:2]
            case Reshape() | Convert() if node.operands[0].dtype == BOOL:
                pending += node.operands
            case _:
                yield x if (known := scalar(b, x)) is None else known
    yield from pending


def _first_false(trip: Trip[Any], condition: Dim) -> Dim | None:
    """The first step at which a comparison with a counter fails, if there is one."""
    for negated, dim in enumerate((condition, 1 - condition)):
        if isinstance(dim, Size) and (sides := dim.operands_of("less")):
            margin = sides[0] - sides[1] + 1 if negated else sides[1] - sides[0]  # > 0 to go on
            gap, stride = trip.linear(margin)
            return (gap - stride - 1) // -stride if stride < 0 else None
    return None
