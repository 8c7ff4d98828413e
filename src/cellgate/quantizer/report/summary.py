"""What `quantize` has to say about its result."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from ..config import Scheme
from ..lengths.bounds import Interval
from ..search.fidelity import AIM, Fidelity, worst

_FEWEST_ROWS = 100  # of an output; fewer are likely to miss the inputs on which it errs most
_CHANCE = 3.0  # dB by which samples held out may fall short, since fewer were left to calibrate on


@dataclass(frozen=True)
class Report:
    """The measured accuracy of a quantized model, and what was done to each layer."""

    scheme: Scheme
    samples: int  # how many were given
    outputs: Mapping[str, Fidelity]  # on those samples; empty without any
    held_out: Mapping[str, Fidelity]  # by cross-validation; empty where none was done
    target: float  # the least SNR that was asked for, or with a metric the least score
    float_layers: Mapping[str, str]  # why, for each layer that is left in float
    notes: Mapping[str, str]  # anything else worth knowing, by layer
    integer_layers: tuple[str, ...]  # those that were quantized
    score: float | None = None  # the metric's mean on the samples
    lengths: Mapping[str, Interval] = field(default_factory=dict)  # that each bounded axis accepts

    @property
    def snr(self) -> dict[str, float]:
        """In dB for each output, on the samples."""
        return {name: output.snr for name, output in self.outputs.items()}

    @property
    def reached(self) -> bool:
        """Whether the model reaches its target, and on samples held out falls little short."""
        if self.score is not None:
            return self.score >= self.target
        return worst(self.outputs.values()) >= self.target and not self._overfitted

    @property
    def needs_attention(self) -> bool:
        """Whether there is more to say than that every layer was quantized well."""
        remarks = self.float_layers or self.notes or self.lengths
        return bool(remarks or self._sparse or not (self.reached and self.integer_layers))

    @property
    def _sparse(self) -> bool:
        return any(y.rows < _FEWEST_ROWS and y.snr < math.inf for y in self.outputs.values())

    @property
    def _overfitted(self) -> bool:
        least = min(self.target if self.score is None else AIM, worst(self.outputs.values()))
        return worst(self.held_out.values()) < least - _CHANCE

    def __str__(self) -> str:
        """Names are quoted, so that none can pass for a terminal's control codes."""
        given = f" with {self.samples:,} sample{'s' * (self.samples > 1)}" if self.samples else ""
        if self.integer_layers:
            lines = [f"Quantized to {self.scheme}{given}", *self._accuracy()]
        else:
            lines = [f"Nothing was quantized to {self.scheme}{given}: every layer is as it was"]
        lines += [f"  in float ({why}): {names}" for why, names in _grouped(self.float_layers)]
        lines += [f"  {names}: {note}" for note, names in _grouped(self.notes)]
        return "\n".join(lines)

    def _accuracy(self) -> Iterator[str]:
        if self.score is not None:
            short = f", below the target of {self.target:.4g}" * (not self.reached)
            yield f"  score {self.score:.4g}{short}"
        for name, output in self.outputs.items():
            missed = self.score is None and output.grade < self.target
            short = f", below the target of {self.target:g}" * missed
            unseen = f"; on samples held out, {self.held_out[name]}" if self.held_out else ""
            yield f"  output {name!r}: SNR {output}{short}{unseen}"
        if self._overfitted:
            yield "  the scales do not hold on other inputs: give more samples"
        elif self._sparse:
            yield "  so few samples can overstate the SNR by 10 dB: give a few hundred"
        for axis, interval in self.lengths.items():
            yield f"  {axis} takes only lengths {interval}, since others lose this accuracy"


def _grouped(texts: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Each text, and the names of the layers that it is about."""
    for text in dict.fromkeys(texts.values()):
        yield text, ", ".join(repr(name) for name, own in texts.items() if own == text)
