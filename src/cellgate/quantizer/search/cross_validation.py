"""Measures each part of the samples with scales that were calibrated on the rest."""

from __future__ import annotations

from ..progress import Track
from .evaluation import Evaluator
from .fidelity import Fidelity
from .selection import SearchSpace

_FOLDS = 3
_PLENTY = 1000  # samples; with so many, those held out would fare like the rest
# Past either of these, one fold has to do.
_MANY_WEIGHTS = 10**6
_MANY_OBSERVATIONS = 10**5  # layers times samples


def cross_validate(
    space: SearchSpace, integer: frozenset[str], evaluator: Evaluator, track: Track
) -> dict[str, Fidelity]:
    """The fidelity of each output on samples held out. Empty if that is needless or impossible."""
    nodes, samples = evaluator.graph.nodes, evaluator.samples
    if not (space.recalibrated and integer) or len(samples.kept) >= _PLENTY:
        return {}
    totals, folds = evaluator.totals(), list(samples.folds(_FOLDS))
    weights = sum(w.array.size for node in nodes for _, w in node.layer.parameters())
    if weights > _MANY_WEIGHTS or len(nodes) * len(samples.kept) > _MANY_OBSERVATIONS:
        folds = folds[:1]
    for rest, part in track(folds, "Checking on samples held out"):
        evaluator.on(part).add(totals, space.recalibrated(rest)(integer))
    return {name: errors.result() for name, errors in totals.items() if folds}
