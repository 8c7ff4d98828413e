"""Makes the chunks of a stream equal one long call, by giving windows over time a context."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ...errors import UnsupportedError
from ...graph import Graph, binding, dims
from ...graph.layers import Gather, MatMul, Recurrent, Weighted
from ..folding import FoldingBuilder
from .clock import Clock
from .contexts import Context
from .rewriting import Rewriting, cannot_stream

__all__ = ["Context", "Continuing", "continuing"]


@dataclass(frozen=True)
class Continuing:
    graph: Graph  # for one chunk; its variables are contexts
    stepping: frozenset[str]  # the recurrent layers that run along time, and so carry their state

    def steadily(self, lengths: Mapping[str, int]) -> Graph:
        """Bound for chunks of these lengths. Raises unless the first call is like every other."""
        known = dict(lengths)
        for v in self.graph.variables:
            assert isinstance(v, Context)
            pairs = zip(v.read.shape, v.first, strict=True)
            known |= {repr(n): dims.known(first) for n, first in pairs if n != first}
        graph = binding.bind(self.graph, known, FoldingBuilder())
        for v in graph.variables:
            if v.read.shape != v.written.shape:
                raise UnsupportedError(f"{v.name!r} changes its length from one call to the next")
        for node in graph.nodes:
            if node.name in self.stepping and isinstance(node.layer, Recurrent):
                if any(x and x.data is None for x in node.layer.operands(node.inputs)[:-1]):
                    raise UnsupportedError(f"layer {node.name!r} computes its first state")
        return graph


def continuing(
    graph: Graph, *, fed: bool, watched: int = 0, paired: bool = True
) -> Continuing | None:
    """None where a stream's layers are to take each chunk alone, but for their recurrent state.

    So it is in a model that sums up a chunk, and in one that was built to be called by chunks, as
    it is if outputs are `fed` back to it. If another cannot equal one long call, this raises. The
    first `watched` outputs are not the model's own. Without `paired`, floats may round otherwise.
    """
    for node in graph.nodes:
        if isinstance(node.layer, Recurrent) and node.layer.reverse:
            raise cannot_stream(node.name, "runs backward")
    clock = Clock(graph)
    if fed or not clock.symbols or _built_for_chunks(graph, clock):
        return None
    try:
        rewriting = Rewriting(graph, clock, paired)
        return Continuing(rewriting.result(watched), frozenset(rewriting.stepping))
    except UnsupportedError:
        if any(map(clock.axes, graph.outputs[watched:])):
            raise
        return None


def _built_for_chunks(graph: Graph, clock: Clock) -> bool:
    """Whether its source keeps state between calls, or takes it as an input.

    A state that weights make from an input, such as a speaker's, only starts the sequence.
    """
    given = {x for x in graph.inputs if not clock.axes(x)}
    for node in graph.nodes:
        if isinstance(layer := node.layer, Recurrent):
            if layer.stateful or not given.isdisjoint(layer.operands(node.inputs)[:-1]):
                return True
        elif not isinstance(layer, Weighted | MatMul):
            read = node.operands[:1] if isinstance(layer, Gather) else node.operands
            given.update(() if given.isdisjoint(read) else node.outputs)
    return bool(graph.variables)
