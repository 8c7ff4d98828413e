"""Writes into a quantized graph which lengths it accepts, and at which it is usually saved."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from ...graph import Dim, Graph, Size, dims, rewrite
from ...graph.layers import Require
from ...graph.variants import beside
from ..calibrate.samples import Samples
from .probes import ProbedAxis


class Interval(NamedTuple):
    """The lengths that are accepted. None is no bound."""

    low: int | None
    high: int | None

    def __str__(self) -> str:
        if self.low is None:
            return f"up to {self.high:,}"
        if self.high is None:
            return f"from {self.low:,} up"
        return f"from {self.low:,} to {self.high:,}"


def with_bounds(graph: Graph, bounds: Mapping[ProbedAxis, Interval]) -> Graph:
    """The graph with a check of each bounded axis, on the first input that has it and is read."""
    for axis, (low, high) in bounds.items():
        x, size = next(
            (x, n)
            for x in sorted(graph.inputs, key=lambda x: not graph.consumers[x])
            for n in x.shape
            if isinstance(n, Size) and repr(n) in axis.names
        )
        inside = dims.less((low or 0) - 1, size) * (dims.less(size, high + 1) if high else 1)
        message = (
            f"the quantized model keeps its accuracy only for lengths {Interval(low, high)} on "
            f"{axis.label}; quantize it with samples of the lengths that you need"
        )
        builder = beside(graph)
        checked = builder.one(Require(condition=inside, message=message), x, name="lengths")
        nodes = (
            replace(n, inputs=tuple(checked if t is x else t for t in n.inputs))
            for n in graph.nodes
        )
        graph = replace(graph, nodes=(*builder.nodes, *nodes))
    return graph


def with_usual_lengths(graph: Graph, samples: Samples, bounded: Iterable[ProbedAxis]) -> Graph:
    """Give the samples' commonest length to each free axis that has no usual one to be saved at.

    A `bounded` axis gets it too, since it might refuse the length that the model was exported with.
    """
    names = {name for axis in bounded for name in axis.names}
    shapes = dict(zip((x.name for x in samples.inputs), samples.commonest_shapes, strict=True))

    def axis(dim: Dim, length: int) -> Dim:
        unset = isinstance(dim, Size) and (dims.usual(dim) is None or repr(dim) in names)
        return dims.free(repr(dim), length) if unset else dim

    inputs = {
        x: replace(x, shape=tuple(map(axis, x.shape, shapes[x.name])))
        for x in graph.inputs
        if x.name in shapes
    }
    return rewrite(graph, lambda *_: None, inputs)
