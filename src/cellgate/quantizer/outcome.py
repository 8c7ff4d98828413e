"""What `quantize` has to say about its result."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from .abilities import Scheme
from .judging import worst


@dataclass(frozen=True)
class Report:
    scheme: Scheme
    samples: int  # how many were given
    snr: Mapping[str, float]  # in dB for each output, on those samples; empty without any
    target: float  # the least SNR that was asked for
    float_layers: Mapping[str, str]  # why, for each layer that is left in float
    notes: Mapping[str, str]  # anything else worth knowing, by layer

    @property
    def reached(self) -> bool:
        return worst(self.snr) >= self.target

    def __str__(self) -> str:
        """Names are quoted, so that none can pass for a terminal's control codes."""
        given = f" with {self.samples:,} sample{'s' * (self.samples > 1)}" if self.samples else ""
        lines = [f"Quantized to {self.scheme}{given}"]
        for name, snr in self.snr.items():
            short = f", below the target of {self.target:g}" if snr < self.target else ""
            lines.append(f"  output {name!r}: SNR {snr:.1f} dB{short}")
        for reason in dict.fromkeys(self.float_layers.values()):
            names = [repr(name) for name, why in self.float_layers.items() if why == reason]
            lines.append(f"  in float ({reason}): {', '.join(names)}")
        lines += [f"  {name!r}: {note}" for name, note in self.notes.items()]
        return "\n".join(lines)
