"""The places where a graph matches its source only at the length at which it was read."""

from __future__ import annotations

import contextlib
from collections import Counter

from ...errors import ModelError
from ...graph import Dim, Graph, Shape, Specialization
from ...graph.layers import Slice
from .usage import AxisUsage, main_input

_TWO_STEPS = "a loop that is unrolled for two steps looks like the first step and the last"


def live_specializations(graph: Graph) -> tuple[Specialization, ...]:
    """Return the reader's specializations that still matter.

    Those of dead tensors do not. Nor do the indices of an unrolled loop, which the passes roll up,
    unless it has only two steps.
    """
    live, unrolled = {*graph.inputs, *graph.producers}, _unrolled_axes(graph)
    found = {
        (each.tensor, each.axis): each
        for each in graph.specializations
        if each.tensor in live and (each.tensor.shape, each.axis) not in unrolled
    }
    for x in (node.operands[0] for node in graph.nodes if isinstance(node.layer, Slice)):
        for axis in (a for a, n in enumerate(x.shape) if n == 2 and (x.shape, a) in unrolled):
            found[x, axis] = Specialization(x, axis, _TWO_STEPS)
    return tuple(found.values())


def has_specialized_steps(graph: Graph) -> bool:
    """Whether a specialization lies on an axis that a stream could take for time."""
    x = main_input(graph.inputs)
    if graph.variables or not x or not (specializations := live_specializations(graph)):
        return False
    for axis in (axis for axis, n in enumerate(x.shape) if isinstance(n, int) and n > 1):
        with contextlib.suppress(ModelError):  # lengths too involved to follow allow no stream
            usage = AxisUsage(graph, x, axis)
            specialized = any(usage.positions.get(s.tensor) == s.axis for s in specializations)
            if specialized and usage.mixed and not usage.features:
                return True
    return False


def _unrolled_axes(graph: Graph) -> set[tuple[Shape, int]]:
    """Return the shapes and axes of which every element is sliced out by itself."""
    taken: set[tuple[Shape, int, Dim]] = {
        (node.operands[0].shape, axis, node.layer.starts[axis])
        for node in graph.nodes
        if isinstance(node.layer, Slice)
        for axis, count in enumerate(node.layer.counts)
        if count == 1 != node.operands[0].shape[axis]
    }
    counts = Counter((shape, axis) for shape, axis, _ in taken)
    return {(shape, axis) for (shape, axis), n in counts.items() if n == shape[axis]}
