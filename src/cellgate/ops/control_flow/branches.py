"""Branches. If data chooses, both are computed, and the one not taken must not fail."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator

from ...graph import Dim, GraphBuilder, Tensor, compose, dims
from ...graph.compose import apply
from ...graph.layers import Gather, GatherElements, ScatterElements
from ...graph.scan import Scan
from ..builders.shapes import ShapeBuilder
from .trip import scalar


def static_condition(b: ShapeBuilder, test: Tensor) -> Dim | None:
    """The value of a single bool, if the lengths of a call decide it once for the whole plan.

    A test of a loop's counter does not count, since it chooses anew in each trip.
    """
    known = scalar(b, test)
    return None if known is None or (b.depth and b.runtime_symbols & dims.symbols(known)) else known


@contextlib.contextmanager
def taken_if(b: GraphBuilder, test: Tensor, value: bool) -> Iterator[None]:
    """Predicate the layers that are added in this context on a single bool having this value.

    When it has the other value, their indices become 0 and their loops make no trip. So `i < len(x)
    and x[i] > 0` never reads past the end.
    """
    first = len(b.nodes)
    yield
    nodes, b.nodes[first:] = b.nodes[first:], []
    taken = compose.reshape(b, test if value else apply(b, "not", test), ())
    for node in nodes:
        inputs, given = list(node.inputs), node.operands
        if isinstance(node.layer, Gather | GatherElements | ScatterElements):
            if given[1].data is None:
                inputs[1] = apply(b, "where", taken, given[1], Tensor.of(given[1].dtype.type(0)))
        elif isinstance(node.layer, Scan) and node.layer.conditional:
            inputs[0] = apply(b, "and", given[0], taken)
        b.nodes.append(guarded := dataclasses.replace(node, inputs=tuple(inputs)))
        b.producers.update(dict.fromkeys(node.outputs, guarded))
