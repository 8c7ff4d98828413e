"""What a comparison found, as a table, as JSON and as a page."""

from __future__ import annotations

import dataclasses
import json
import math
from dataclasses import dataclass
from typing import Any

from ...text import table
from . import formatting, html_page
from .differences import Difference


@dataclass(frozen=True)
class Comparison:
    """How two versions of a model differ in each output and layer, in size and in speed."""

    samples: int
    outputs: tuple[Difference, ...]
    layers: tuple[Difference, ...]  # those that compute, and that both models have
    bytes: tuple[int, int]  # of each model's .tflite file
    seconds: tuple[float, float]  # for one sample in each

    @property
    def snr(self) -> dict[str, float]:
        """In dB, by the output's name."""
        return {output.name: output.snr for output in self.outputs}

    def __str__(self) -> str:
        rows = (*self.outputs, *self.layers)
        totals = table(("", "before", "after", ""), formatting.totals(self.bytes, self.seconds))
        parts = [table(formatting.HEADS, map(formatting.cells, rows)), totals]
        if any(row.rescaled for row in rows):
            parts.insert(1, formatting.RESCALED)
        return "\n\n".join(parts)

    def json(self) -> str:
        """Strict JSON, in which a number that is not finite is null."""
        found = dataclasses.asdict(self)
        for key in ("bytes", "seconds"):
            found[key] = dict(zip(("before", "after"), found[key], strict=True))
        return json.dumps(_finite(found), indent=2)

    def html(self, title: str = "Comparison") -> str:
        """One page with plots. It has no scripts, and fetches nothing."""
        totals = formatting.totals(self.bytes, self.seconds)
        return html_page.render(title, self.samples, totals, self.outputs, self.layers)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
