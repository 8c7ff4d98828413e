"""The user's samples: checked, read once, and fed to any version of the model."""

from __future__ import annotations

import hashlib
import operator
import random
import statistics
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from ...errors import InputError, UnsupportedError
from ...graph import Graph, binding
from ...session.runner import Runner
from ...session.stream import Stream
from ...streaming import StreamPlan, checked_carry, is_stateful, plan
from .unpacking import Sample, as_samples, one_by_one, shapes_of, unstacked

Bindings: TypeAlias = tuple[tuple[str, int], ...]  # lengths and control values, by symbol

# How much is kept for measuring. Statistics are taken from every sample, however many.
_KEPT_BYTES = 16 << 20
_KEPT_SAMPLES = 4096
_REMEMBERED = 4096  # samples whose repeats are noticed


class Samples:
    """Iterate once to read them all. Afterwards `kept` holds them, or a bounded share of them.

    If calls are stateful, the samples are the chunks of a stream, and the share is its beginning.
    Otherwise it is a random one. Unless `repeats`, a sample that has come before is skipped, so
    that it does not count twice.
    """

    def __init__(
        self,
        graph: Graph,
        given: Any,
        carry: Mapping[str, str] | None,
        stateful: bool | None,
        repeats: bool = False,
    ) -> None:
        self.carry = dict(checked_carry(carry))
        self.streaming = is_stateful(graph, carry, stateful)
        self.plan = _stream_plan(graph, self.carry) if self.streaming else None
        self.axis = graph.calls.axis  # kept here, since the rewritten graphs do not inherit it
        self.inputs = [x for x in graph.inputs if x.name not in self.carry.values()]
        self.count = 0
        self.varied = False  # whether any input has had more than one value
        self.kept: list[Sample] = []
        self._graph, self._repeats = graph, repeats or self.streaming
        self._controls = {graph.inputs[i] for i in binding.controls(graph)}
        self._given = one_by_one(graph, given, self.inputs, self.streaming)

    def __length_hint__(self) -> int:
        return operator.length_hint(self._given)

    def __iter__(self) -> Iterator[Sample]:
        room, chance = _KEPT_BYTES, random.Random(0)
        cleaned = self._cleaned()
        for index, sample in enumerate(cleaned if self._repeats else _distinct(cleaned)):
            if room > 0 and len(self.kept) < _KEPT_SAMPLES:
                room -= sum(array.nbytes for array in sample)
                self.kept.append(sample)
            elif not self.streaming and (slot := chance.randrange(index + 1)) < len(self.kept):
                self.kept[slot] = sample
            pairs = zip(sample, self.kept[0], strict=True)
            self.varied = self.varied or any((a != first.flat[0]).any() for a, first in pairs)
            yield sample
        if not self.count:
            raise InputError("the samples are empty: give some inputs like those in real use")
        if not self.streaming:
            chance.shuffle(self.kept)  # so that the first few stand for all

    def read(self) -> None:
        """Go through the samples only to fill `kept`."""
        deque(self, maxlen=0)

    @property
    def commonest_shapes(self) -> tuple[tuple[int, ...], ...]:
        return statistics.mode(map(shapes_of, self.kept))

    def folds(self, count: int) -> Iterator[tuple[Samples, Samples]]:
        """Split the kept samples into parts, and yield (all the others, the part) for each.

        Nothing is yielded if they cannot be split.
        """
        kept = self.kept
        if not self.streaming and len(kept) < count:  # they may be large batches
            kept = list(_distinct(row for sample in kept for row in self.rows(sample)))
        count = min(count, len(kept))
        for i in range(count if count > 1 else 0):
            start, stop = (len(kept) * j // count for j in (i, i + 1))
            yield self.like(kept[:start] + kept[stop:]), self.like(kept[start:stop])

    def like(self, samples: Sequence[Sample]) -> Samples:
        """Other samples for the same model, which is called in the same way."""
        return Samples(self._graph, samples, self.carry, self.streaming)

    def bindings(self, sample: Sample) -> Bindings:
        """The length of each free axis, and the value of each input that steers a branch."""
        known = binding.lengths(self.inputs, shapes_of(sample))
        for x, array in zip(self.inputs, sample, strict=True):
            if x in self._controls and array.size == 1:
                known[x.name] = int(array.item())
        return tuple(known.items())

    def caller(self, runner: Runner) -> Runner | Stream:
        """What to run one sample after another on: a new stream, or else the session itself."""
        return runner.stream(self.carry, axis=self.axis) if self.streaming else runner

    def rows(self, sample: Sample) -> list[Sample]:
        """A batch as samples of one row, where the model takes those."""
        return unstacked(self._graph, dict(zip(self.inputs, sample, strict=True)), streaming=False)

    def _cleaned(self) -> Iterator[Sample]:
        for index, given in enumerate(self._given):
            try:
                found = as_samples(self._graph, given, self.inputs, self.streaming)
                # A generator may fill the same buffer again, hence the copy.
                found = [tuple(array.copy() for array in sample) for sample in found]
                for sample in found:
                    self._check(sample)
            except InputError as error:
                raise InputError(f"sample {index}: {error}") from None
            found = [sample for sample in found if all(array.size for array in sample)]
            self.count += len(found)
            yield from found

    def _check(self, sample: Sample) -> None:
        binding.lengths(self.inputs, shapes_of(sample))
        for array, x in zip(sample, self.inputs, strict=True):
            if not np.isfinite(array).all():
                raise InputError(f"input {x.name!r} has values that are not finite (NaN or inf)")


def _stream_plan(graph: Graph, carry: Mapping[str, str]) -> StreamPlan:
    try:
        return plan(graph, carry)
    except UnsupportedError as error:
        raise UnsupportedError(
            f"{error}. With stateful=False each sample is a whole sequence"
        ) from None


def _distinct(samples: Iterable[Sample]) -> Iterator[Sample]:
    seen: set[bytes] = set()
    for sample in samples:
        content = b"".join(repr(array.shape).encode() + array.tobytes() for array in sample)
        digest = hashlib.sha256(content).digest()
        if digest not in seen:
            yield sample
        if len(seen) < _REMEMBERED:
            seen.add(digest)
