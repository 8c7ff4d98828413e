"""Checks that scales hold along a stream, which has no greatest length."""

from __future__ import annotations

import itertools
from collections import deque

import numpy as np

from ...errors import InputError, UnsupportedError
from ...graph import Graph, Tensor
from ...graph.layers import Conv, Pool, Recurrent
from ...streaming import plan
from ..calibrate.samples import Samples
from ..calibrate.unpacking import shapes_of
from ..roles import state_pairs
from ..search.evaluation import Evaluator
from .growth import stepped_axes

_FEWEST_PASSES, _MOST_PASSES = 3, 32  # over the samples
_STEPS = 1024  # that a replayed stream should have at least


def replayed(samples: Samples) -> Samples:
    """The chunks of a stream several times over, as one stream."""
    rows = sum(max(a.size // a.shape[-1] if a.ndim else 1 for a in chunk) for chunk in samples.kept)
    passes = min(max(-(-_STEPS // rows), _FEWEST_PASSES), _MOST_PASSES)
    return samples.like(samples.kept * passes)


def as_a_stream(evaluator: Evaluator) -> Evaluator | None:
    """An evaluator of fixed-length calls that are joined into a stream, if the model has one."""
    graph, samples = evaluator.graph, evaluator.samples
    if any(map(stepped_axes, graph.nodes)) or not (steps := _steps(graph)):
        return None
    commonest = samples.commonest_shapes
    alike = [sample for sample in samples.kept if shapes_of(sample) == commonest]
    chunks = list(itertools.islice(itertools.cycle(alike), max(_STEPS // min(steps), _MOST_PASSES)))
    try:
        found = plan(graph)
        carries = found.layers or found.graph.variables
        return evaluator.on(Samples(graph, chunks, None, True)) if carries else None
    except (InputError, UnsupportedError):
        return None


def without_stream(graph: Graph) -> Graph:
    """Make the model refuse to stream.

    A model of one step is stateful by default, so saving it then needs `stateful=False`.
    """
    why = (
        "it was quantized on separate calls, and loses its accuracy when state is carried between "
        "them; quantize it with stateful=True"
    )
    return graph.called(no_stream=why, stateful=None if max(_steps(graph)) == 1 else False)


def _steps(graph: Graph) -> list[int]:
    """For each layer that may run along time, how many steps it takes in a call."""
    found = [
        node.layer.steps(node.operands[0])
        if isinstance(node.layer, Recurrent)
        else node.operands[0].shape[1]
        for node in graph.nodes
        if isinstance(node.layer, Recurrent | Conv | Pool)
    ]
    return [max(n, 1) for n in found if isinstance(n, int)]


def growing_state(evaluator: Evaluator) -> list[Tensor]:
    """The carried inputs and variables that are larger each time that the stream is replayed."""
    graph = evaluator.graph
    pairs = state_pairs(graph, evaluator.samples.carry)
    written = {x: y for y, x in pairs if y.data is None and y.dtype.kind != "b"}
    if not written:
        return []
    chunks, ends = evaluator.samples.kept, []
    observer = evaluator.observer(graph, written.values(), _FEWEST_PASSES * len(chunks))
    for _ in range(_FEWEST_PASSES):
        (last,) = deque(observer.blocks(chunks), maxlen=1)
        finals = (last.values[y][-1] if y in last.values else 0.0 for y in written.values())
        ends.append([np.abs(final).max(initial=0) for final in finals])
    first, second, third = np.array(ends, np.float64)
    # A running sum gains as much in each pass, while a state that forgets gains less and less.
    grows = (second > 1.1 * first) & (third - second > 0.9 * (second - first))
    return [x for x, rising in zip(written, grows, strict=True) if rising]
