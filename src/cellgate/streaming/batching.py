"""From the graph of one chunk to a graph of many: in a row for one stream, or one for each of many.

Both are a loop over a new first axis, which fission then takes apart: a layer stays in a loop only
if it lies on a cycle of the state. No rule here changes the arithmetic, so the bits stay the same.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from ..graph import Graph, dims
from ..lowering.custom_cells import ExactScan
from ..passes.cells.chaining import as_steps
from ..passes.editing import with_unique_names
from ..passes.loops import split
from ..passes.loops.bodies import body_of
from ..passes.rules import caches, movement
from ..passes.rules.simplifier import Simplifier, apply
from .packed_state import Unpacked

_COUNT = dims.free("count", usual=16)  # so that backends choose their kernels for many rows


def over_streams(step: Graph, stacked: Sequence[bool]) -> Graph:
    """A bound graph for many streams: its `stacked` inputs and all outputs gain a first axis."""
    rules = (*movement.RULES, *caches.TAP_RULES, *caches.ACROSS_PARTS_RULES)
    return _looped(apply(rules, step), stacked, 0)


def over_chunks(step: Graph, stacked: Sequence[bool], state: int) -> Graph:
    """A bound graph for many chunks. Its last `state` inputs and outputs keep their shapes."""
    return _looped(step, stacked, state)


def _looped(step: Graph, stacked: Sequence[bool], count: int) -> Graph:
    given, returned = step.inputs[: len(stacked)], step.outputs[: len(step.outputs) - count]
    sequences = [x for x, each in zip(given, stacked, strict=True) if each]
    wholes = [x for x in given if x not in sequences]
    states, ends = step.inputs[len(stacked) :], step.outputs[len(returned) :]
    body = body_of((*states, *sequences, *wholes), step.nodes, (*ends, *returned))
    outer = {
        x: dataclasses.replace(x, shape=(_COUNT, *x.shape) if x in sequences else x.shape)
        for x in step.inputs
    }
    b = Simplifier()
    b.inputs, b.name = list(outer.values()), "chunks"
    parts = Unpacked(as_steps(body, everywhere=True), count)
    starts = parts.starts(b, [outer[x] for x in states])
    body = apply((*movement.RULES, *caches.TAP_RULES), parts.body)
    scan = ExactScan(body=body, steps=_COUNT, carried=len(starts), sequences=len(sequences))
    inputs = [*starts, *(outer[x] for x in (*sequences, *wholes))]
    outputs = split(b, scan, inputs)
    finals = parts.ends(b, outputs[: len(starts)])
    graph = b.graph([*outputs[len(starts) :], *finals], step.output_names)
    return with_unique_names(apply((*movement.RULES, *caches.WINDOW_RULES), graph))
