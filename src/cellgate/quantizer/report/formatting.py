"""The figures of a comparison in words, for both the table and the page."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..search.fidelity import Fidelity
from .differences import Difference

HEADS = ("name", "kind", "type", "SNR", "largest error", "saturated", "drift")
RESCALED = "* Its channels were rescaled for quantizing, and are compared in their old units."


def snr(value: float) -> str:
    return "exact" if value == math.inf else f"{value:.1f} dB"


def cells(row: Difference) -> tuple[str, ...]:
    """One for each of `HEADS`."""
    quality = snr(row.snr) if row.agreement is None else f"{row.agreement:.2%} equal"
    if row.kind == "output" and row.agreement is None and math.isfinite(row.snr):
        quality = str(Fidelity(row.snr, row.variation))
    drift = ""
    if len(row.drift) > 1:
        (_, first), (step, last) = row.drift[0], row.drift[-1]
        drift = f"{snr(first)} at first, {snr(last)} by step {step + 1}"
    kind = f"{row.kind}, through {row.through}" if row.through else row.kind + "*" * row.rescaled
    error = f"{row.largest_error:.3g}"
    return row.name, kind, row.dtype, quality, error, f"{row.saturation:.2%}", drift


def totals(sizes: Sequence[int], seconds: Sequence[float]) -> list[tuple[str, ...]]:
    """Rows of a title, before, after and the change."""
    return [
        ("size", *(f"{n:,} bytes" for n in sizes), _change(sizes, "smaller", "larger")),
        ("time", *(f"{s * 1e6:,.1f} µs" for s in seconds), _change(seconds, "faster", "slower")),
    ]


def _change(values: Sequence[float], less: str, more: str) -> str:
    before, after = values
    return f"{before / after:.1f}x {less}" if after <= before else f"{after / before:.1f}x {more}"
