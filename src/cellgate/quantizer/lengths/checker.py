"""Measures a quantized model at other lengths, and finds those at which it keeps its accuracy."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Set
from typing import NamedTuple

from ...errors import InputError
from ..calibrate.unpacking import Sample
from ..search.evaluation import Evaluator
from ..search.fidelity import AIM
from ..search.objective import Candidate
from .bounds import Interval
from .growth import combined_axes, stepped_axes
from .probes import ProbedAxis
from .tolerance import Tolerance


class Probe(NamedTuple):
    """Inputs that are made from the samples, with one axis at another length."""

    axis: ProbedAxis
    length: int


class LengthChecker:
    """Probes the free axes along which a model mixes values. The others are a batch."""

    def __init__(self, evaluator: Evaluator, tolerance: Tolerance) -> None:
        graph, samples = evaluator.graph, evaluator.samples
        self._evaluator, self._tolerance = evaluator, tolerance
        self._combined = frozenset[str]().union(*map(combined_axes, graph.nodes))
        mixed = self._combined.union(*map(stepped_axes, graph.nodes))
        # How a stream is cut into chunks makes no difference to a recurrent layer or a window.
        probed = self._combined if samples.streaming else mixed
        axes: list[ProbedAxis] = []
        for name in sorted(probed & {repr(n) for x in samples.inputs for n in x.shape}):
            if not any(name in axis.names for axis in axes):
                axes.append(ProbedAxis(graph, samples, name, mixed))
        self._lengths = {axis: (axis.shorter(), axis.longer()) for axis in axes}
        self._evaluator_of = functools.cache(self._new_evaluator)

    @functools.cached_property
    def extremes(self) -> list[Probe]:
        """The shortest and the longest probe of each axis. If these hold, so do those between.

        A statistic of one or two steps is a special case, such as a variance of 0, so an axis that
        is combined has a few of the shortest.
        """
        found: list[Probe] = []
        for axis, (shorter, longer) in self._lengths.items():
            for lengths, count in (shorter, 3 if axis.names & self._combined else 1), (longer, 1):
                valid = filter(self._evaluator_of, (Probe(axis, n) for n in reversed(lengths)))
                found += itertools.islice(valid, count)
        return found

    def margin(self, candidate: Candidate, probe: Probe) -> float:
        """In dB. It is negative if the candidate loses its accuracy on the probe."""
        if not (evaluator := self._evaluator_of(probe)):
            return math.inf
        relative = bool(probe.axis.names & self._combined)
        return self._tolerance.margin(candidate, evaluator, relative)

    def estimate(self, candidate: Candidate, probe: Probe) -> float:
        """Roughly the SNR on the probe, in dB above the usual aim."""
        if not (evaluator := self._evaluator_of(probe)):
            return math.inf
        outputs = evaluator.fidelity(candidate.trial(), roughly=True)
        return min(output.snr for output in outputs.values()) - AIM

    def samples(self, probes: Iterable[Probe]) -> list[Sample]:
        """Half of the probes' inputs, to calibrate on. The other half stays unseen."""
        return [sample for axis, length in probes for sample in axis.probes(length)[::2]]

    def bounds(self, candidate: Candidate, unsteady: Set[str]) -> dict[ProbedAxis, Interval]:
        """The lengths that pass, for each axis that needs a bound.

        Ranges depend on the lengths of the `unsteady` axes, so those always end at a probe.
        """

        def holds(probe: Probe) -> bool:
            return self.margin(candidate, probe) >= 0

        def bound(axis: ProbedAxis, lengths: list[int], nearest: int) -> int | None:
            ends = [p for p in self.extremes if p.axis is axis and p.length in lengths]
            if axis.names.isdisjoint(unsteady) and all(map(holds, ends)):
                return None
            passed = itertools.takewhile(lambda n: holds(Probe(axis, n)), lengths)
            return [nearest, *passed][-1]

        found = {}
        for axis, (shorter, longer) in self._lengths.items():
            low, high = bound(axis, shorter, axis.shortest), bound(axis, longer, axis.longest)
            if (interval := Interval(None if low == 1 else low, high)) != (None, None):
                found[axis] = interval
        return found

    def _new_evaluator(self, probe: Probe) -> Evaluator | None:
        """None if the float model refuses the probe, as it may for the values in it."""
        try:
            return self._evaluator.on(self._evaluator.samples.like(probe.axis.probes(probe.length)))
        except InputError:
            return None
