"""Trial runs of a graph beside the framework that it was read from."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ... import passes, reference
from ...errors import InputError
from ...graph import Array, Graph, GraphBuilder, Size, binding, dims
from ...graph.layers import Require

Framework = Callable[[Mapping[str, Array]], Sequence[Array]]  # from inputs by name to outputs

# Of the largest output. The loosest allows for a framework that computes in 16 bits.
_TOLERANCES = (1e-3, 1e-2, 0.05)


def disagreements(
    graph: Graph,
    arrays: Mapping[str, Array],
    theirs: Sequence[Array],
    tolerance: float = _TOLERANCES[-1],
) -> list[str]:
    """The names of the outputs that differ; none if the graph refuses these inputs."""
    try:
        bound = binding.bind_to_arrays(graph, [arrays[x.name] for x in graph.inputs])
        starts = {v.read: np.broadcast_to(v.initial, v.read.sizes) for v in bound.variables}
        values = reference.run(bound, starts | {x: arrays[x.name] for x in bound.inputs})
    except InputError:
        return []
    outputs = zip(graph.output_names, map(values.__getitem__, bound.outputs), theirs, strict=True)
    return [name for name, a, b in outputs if a.shape != b.shape or _far(a, b, tolerance)]


def _far(ours: Array, theirs: Array, tolerance: float) -> bool:
    """Whole numbers are let off, since a near tie can change an index by any amount."""
    if ours.dtype.kind != "f":
        return False
    finite = np.isfinite(theirs)
    error, size = np.abs(ours[finite] - theirs[finite]), np.abs(theirs[finite])
    return bool(error.max(initial=0) > tolerance * size.max(initial=1e-3))


def _tolerance(graph: Graph, example: Mapping[str, Array], framework: Framework) -> float:
    """The tightest that the example meets ten times over."""
    theirs = framework(example)
    met = (n for n in _TOLERANCES[:-1] if not disagreements(graph, example, theirs, n / 10))
    return next(met, _TOLERANCES[-1])


def freed(graph: Graph, example: Mapping[str, Array], framework: Framework) -> Graph:
    """The prepared graph, which refuses other lengths of an axis that it must not have freed.

    The passes free a fixed batch or number of steps where the layers allow. They cannot know that
    a constant came from that length, as in `total / len(rows)`; a run at another length shows it.
    """
    prepared, lengths = passes.prepare(graph), {}
    for before, after in zip(graph.inputs, prepared.inputs, strict=True):
        for old, new in zip(before.shape, after.shape, strict=True):
            if isinstance(old, int) and isinstance(new, Size):
                lengths[new] = old
    builder, outputs = GraphBuilder(), prepared.outputs
    builder.reserve(node.name for node in prepared.nodes)
    tolerance = _tolerance(prepared, example, framework) if lengths else 0

    def differs(size: Size, count: int) -> bool:
        arrays = dict(example)
        for x in prepared.inputs:
            for axis in (axis for axis, dim in enumerate(x.shape) if dim == size):
                arrays[x.name] = arrays[x.name].take(range(count), axis, mode="wrap")
        try:
            theirs = framework(arrays)
        except Exception:  # then it has no answer to differ from
            return False
        return bool(disagreements(prepared, arrays, theirs, tolerance))

    for size, n in lengths.items():
        if differs(size, n + 1) or differs(size, 2 * n + 3):
            message = f"the model's code used the length of {size} as a number, so it must be {n}"
            require = Require(condition=dims.equal(size, n), message=message)
            outputs = tuple(builder.one(require, y) for y in outputs)
    return dataclasses.replace(prepared, nodes=(*prepared.nodes, *builder.nodes), outputs=outputs)
