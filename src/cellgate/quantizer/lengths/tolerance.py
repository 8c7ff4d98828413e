"""How much accuracy a quantized model may lose on inputs that are unlike its samples in length."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ...graph import Array, Graph, Tensor
from ..roles import channels
from ..search.evaluation import Evaluator
from ..search.fidelity import AIM, Errors, Fidelity, decibels, differences
from ..search.objective import Candidate

_LOSS = 6.0  # dB by which another length may fall below the reported accuracy
_OUTLIERS = 1 / 32  # of the rows


@dataclass(frozen=True)
class Tolerance:
    """A model has to reach the aim, or nearly its reported accuracy."""

    aim: float  # dB
    gaps: Mapping[str, float]  # dB that each output loses on samples held out, at the same lengths

    @staticmethod
    def of(
        seen: Mapping[str, Fidelity], held_out: Mapping[str, Fidelity], min_snr: float | None
    ) -> Tolerance:
        gaps = {n: seen[n].snr - y.snr for n, y in held_out.items() if y.snr < seen[n].snr}
        return Tolerance(max(AIM, min_snr or AIM), gaps)

    def margin(self, candidate: Candidate, others: Evaluator, relative: bool = False) -> float:
        """By how many dB the candidate does better than it has to on these other inputs.

        Unless `relative`, an output that is merely fainter, as in the first steps, is not held
        against the model: its error is then set against the power that it has on the samples.
        """
        totals = others.totals(_TrimmedErrors)
        others.add(totals, candidate.trial())
        margins = []
        for name, own in candidate.outputs.items():
            other = totals[name].result()
            if other.snr == math.inf or own.grade == -math.inf:
                continue
            fainter = 0.0 if relative else max(decibels(own.power, other.power), 0.0)
            offset = own.snr - own.grade if own.snr < math.inf else 0.0  # by which the SNR flatters
            level = other.snr - offset + fainter if other.power or relative else math.inf
            nearly = own.grade - _LOSS - min(self.gaps.get(name, 0.0), _LOSS)
            margins.append(level - min(nearly, self.aim))
        return min(margins, default=math.inf)


class _TrimmedErrors(Errors):
    """Leaves the worst few rows out of the SNR.

    In a classifier, a single close call can swing the SNR by 10 dB at any length. A scale that does
    not hold spoils many rows.
    """

    def __init__(self, graph: Graph, y: Tensor) -> None:
        super().__init__(graph, y)
        self._channels, self._noises = channels(y), [np.zeros(0)]

    def add(self, exact: Array, found: Array) -> None:
        super().add(exact, found)
        _, errors = differences(exact, found)
        self._noises.append(np.square(errors).reshape(-1, self._channels).sum(1))

    def result(self) -> Fidelity:
        (signal, noise), rows = self.powers, np.sort(np.concatenate(self._noises))
        if len(rows) and np.isfinite(rows[-1]):
            noise = float(rows[: len(rows) - int(len(rows) * _OUTLIERS)].mean()) * len(rows)
        return replace(super().result(), snr=decibels(signal, noise))
