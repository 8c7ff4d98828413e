"""A loop that is known to walk along sequences, such as ONNX's `Scan` or a Keras RNN."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from ...errors import ModelError
from ...graph import Tensor, dims
from ...graph.scan import Scan
from .trip import Carried, Trip, tensors_used


class SequenceLoop:
    """A reader translates the body from `state` and `items`, and gives its results to `finish`.

    The steps are on the first axis of each sequence. Whatever the body reads in float64 is passed
    to it in float64 too.
    """

    def __init__(
        self, trip: Trip[Any], starts: Sequence[Tensor], sequences: Sequence[Tensor]
    ) -> None:
        self._trip, self._steps = trip, sequences[0].shape[0]
        if any(dims.differ(x.shape[0], self._steps) for x in sequences):
            raise ModelError(f"the sequences have lengths {[x.shape[0] for x in sequences]}")
        self._starts, self._sequences = list(starts), sequences
        self.state = [trip.placeholder(x) for x in starts]
        self.items = [trip.placeholder(x, shape=x.shape[1:]) for x in sequences]

    def carry(self, start: Tensor) -> Tensor:
        """Add a part to the end of the state, and return what the body reads it as."""
        self._starts.append(start)
        self.state.append(self._trip.placeholder(start))
        return self.state[-1]

    def finish(self, results: Sequence[Tensor], name: str = "") -> list[Tensor]:
        """Add the `Scan`. `results` is the new state, followed by the outputs of a step.

        Returns the last state, followed by those outputs stacked on a new first axis.
        """
        trip, count = self._trip, len(self.state)
        carried = list(map(Carried, self._starts, self.state, results))
        for start, _, end in carried:
            if dims.shapes_differ(start.shape, end.shape) or start.dtype != end.dtype:
                raise ModelError(f"a state of shape {list(start.shape)} becomes {list(end.shape)}")
        twins = trip.carried_twins(dict(enumerate(carried)), results[count:])
        carried += twins.values()
        body = trip.body([*(c.end for c in carried), *results[count:]])
        used, sequences = tensors_used(body), dict(zip(self.items, self._sequences, strict=True))
        for item, x in list(sequences.items()):
            if trip.builder.is_float64(item) and trip.builder.twin(item) in used:
                sequences[trip.builder.twin(item)] = trip.outer.twin(x)
        invariants = {x: outer for x, outer in trip.invariants.items() if x in used}
        layer = Scan(
            body=dataclasses.replace(
                body, inputs=(*(c.read for c in carried), *sequences, *invariants)
            ),
            steps=self._steps,
            carried=len(carried),
            sequences=len(sequences),
        )
        operands = (*(c.start for c in carried), *sequences.values(), *invariants.values())
        outputs = trip.outer.add(layer, *operands, name=name)
        for k, twin in zip(twins, outputs[count:], strict=False):
            trip.outer.set_twin(outputs[k], twin)
        return [*outputs[:count], *outputs[len(carried) :]]
