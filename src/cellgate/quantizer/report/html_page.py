"""A comparison as one HTML page, with its plots in SVG."""

from __future__ import annotations

import html
import math
from collections.abc import Iterator, Sequence

from ...text import plain
from . import formatting
from .differences import Difference

_STYLE = """
:root { color-scheme: light dark; --ink: #2563c9; --faint: #8884 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 70rem; margin: 2rem auto; padding: 0 1rem }
h1, figcaption, td:first-child { overflow-wrap: anywhere }
h1 { font-size: 1.5rem } h2 { font-size: 1.1rem; margin-top: 2rem }
p, th, .card span { color: #777; font-weight: normal }
section { display: flex; flex-wrap: wrap; gap: 1rem }
.card, figure { border: 1px solid var(--faint); border-radius: 6px; margin: 0; padding: .7rem 1rem }
.card b { display: block; font-size: 1.4rem } .card span { display: block }
figure { width: 31rem; max-width: 90% }
.wide { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { border-bottom: 1px solid var(--faint); padding: .25rem .6rem; text-align: left }
td:first-child { min-width: 9rem } :is(th, td) + :is(th, td) { white-space: nowrap }
:is(th, td):is(:nth-child(4), :nth-child(5), :nth-child(6)) { text-align: right }
td:last-child { width: 25%; min-width: 6rem }
.bar { background: var(--ink); height: .7rem; border-radius: 2px }
svg text { font-size: 12px; fill: #777 } svg line { stroke: var(--faint) }
svg polyline { fill: none; stroke: var(--ink); stroke-width: 2 }
"""
_FULL_BAR = 60.0  # dB
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 470, 12, 170  # the edges of a plot's frame


def render(
    title: str,
    samples: int,
    totals: Sequence[Sequence[str]],
    outputs: Sequence[Difference],
    layers: Sequence[Difference],
) -> str:
    cards = "".join(
        f'<div class="card"><span>{name}</span><b>{change}</b>{before} → {after}</div>'
        for name, before, after, change in totals
    )
    plots = "".join(map(_figure, layers))
    footnote = f"<p>{formatting.RESCALED}</p>" if any(layer.rescaled for layer in layers) else ""
    drift = (
        "<h2>Drift</h2><p>The SNR of each recurrent layer's output over time. A line that keeps "
        f"falling means that errors build up in the state.</p><section>{plots}</section>"
    )
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{_text(title)}</title><style>{_STYLE}</style></head>
<body><h1>{_text(title)}</h1>
<p>Measured on {samples:,} samples. The time is for one sample.</p>
<section>{cards}</section>
<h2>Outputs</h2>{_table(outputs)}
{drift if plots else ""}
<h2>Layers</h2><p>Each layer's error includes that of the layers before it.</p>
{_table(layers)}{footnote}
</body></html>
"""


def _text(value: str) -> str:
    return html.escape(plain(value))


def _table(rows: Sequence[Difference]) -> str:
    """The last column, drift, has plots of its own; a bar of the SNR takes its place."""
    heads = (*formatting.HEADS[:-1], f"SNR, 0 to {_FULL_BAR:g} dB")
    lines = ["<tr>" + "".join(f"<th>{head}</th>" for head in heads) + "</tr>"]
    for row in rows:
        cells = "".join(f"<td>{_text(cell)}</td>" for cell in formatting.cells(row)[:-1])
        share = min(max(row.snr / _FULL_BAR, 0), 1)
        bar = f'<div class="bar" style="width:{share:.0%}"></div>' if row.agreement is None else ""
        lines.append(f"<tr>{cells}<td>{bar}</td></tr>")
    return '<div class="wide"><table>' + "\n".join(lines) + "</table></div>"


def _figure(layer: Difference) -> str:
    points = [(step + 1, snr) for step, snr in layer.drift if math.isfinite(snr)]
    if len(points) < 2:
        return ""
    return (
        f"<figure><figcaption>{_text(layer.name)}</figcaption>"
        f'<svg viewBox="0 0 490 210" role="img" aria-label="SNR by step">{"".join(_plot(points))}'
        "</svg></figure>"
    )


def _plot(points: Sequence[tuple[int, float]]) -> Iterator[str]:
    steps, levels = zip(*points, strict=True)
    low, high = 10 * math.floor(min(levels) / 10), 10 * math.floor(max(levels) / 10) + 10

    def across(step: float) -> float:
        return float(
            round(_LEFT + (_RIGHT - _LEFT) * (step - steps[0]) / (steps[-1] - steps[0]), 1)
        )

    def down(level: float) -> float:
        return float(round(_BOTTOM - (_BOTTOM - _TOP) * (level - low) / (high - low), 1))

    for level in range(low, high + 1, 5 * math.ceil((high - low) / 25)):
        y = down(level)
        yield f'<line x1="{_LEFT}" x2="{_RIGHT}" y1="{y}" y2="{y}"/>'
        yield f'<text x="{_LEFT - 6}" y="{y + 4}" text-anchor="end">{level} dB</text>'
    for step in (steps[0], steps[len(steps) // 2], steps[-1]):
        yield f'<text x="{across(step)}" y="{_BOTTOM + 18}" text-anchor="middle">{step:,}</text>'
    yield f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_BOTTOM + 36}" text-anchor="middle">step</text>'
    line = " ".join(f"{across(step)},{down(level)}" for step, level in points)
    yield f'<polyline points="{line}"/>'
