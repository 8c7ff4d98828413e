"""Decides which backend runs each layer. It reads no weights and needs no device."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from ..backend import Backend
from ..errors import InputError
from ..graph import Graph, Node, Tensor, compose
from ..graph.graph import labelled
from ..graph.layers import Match
from ..graph.variants import beside
from ..lowering.lstm_faults import starts_wrong


@dataclass(frozen=True)
class Support:
    """Whether backends can run a model. It is true if there are no `reasons` why they cannot."""

    reasons: tuple[str, ...]

    def __bool__(self) -> bool:
        return not self.reasons


def preference(backend: str | Sequence[str] | None, match: Match) -> list[str]:
    """The backends to try, in order. Only `reference` reproduces some of LiteRT's faults."""
    if backend is None:
        return ["cpu", "reference"] if match == "litert" else ["cpu"]
    names = [backend] if isinstance(backend, str) else backend
    if not isinstance(names, Collection) or not names:
        raise InputError(f"backend is {backend!r}, but needs to be a name or a list of names")
    return list(names)


def place(graph: Graph, backends: Sequence[type[Backend]]) -> tuple[dict[str, str], list[str]]:
    """The first backend that supports each valid layer, and the reasons where none does."""
    placement, reasons = {}, []
    for node in graph.nodes:
        objections = []
        for backend in backends:
            if not (found := [f"{backend.name}: {reason}" for reason in backend.unsupported(node)]):
                placement[node.name] = backend.name
                break
            objections += found
        else:
            reasons += labelled(node.name, objections)
    return placement, reasons


def support(graph: Graph, backends: Sequence[type[Backend]]) -> Support:
    valid = tuple(node for node in graph.nodes if not node.problems())
    _, reasons = place(dataclasses.replace(graph, nodes=valid), backends)
    return Support((*graph.problems(), *reasons))


def matching(graph: Graph, match: Match) -> Graph:
    """The graph with every layer set to reproduce another runtime."""
    if match not in (None, "litert", "micro"):
        raise InputError(f"match is {match!r}, but needs to be 'litert', 'micro' or None")

    def matched(node: Node) -> Node:
        keep = match is None or node.layer.match is not None
        return node if keep else dataclasses.replace(node, layer=node.layer.replace(match=match))

    builder = beside(graph)

    def started(node: Node) -> Node:
        if not (match == "litert" and starts_wrong(node)) or node.problems():
            return node
        h = node.outputs[1]
        zeros = compose.broadcast_to(builder, Tensor.of(np.uint8(0), h.quantization), h.shape)
        return dataclasses.replace(node, inputs=(node.inputs[0], zeros, *node.inputs[2:]))

    nodes = [started(matched(node)) for node in graph.nodes]
    return dataclasses.replace(graph, nodes=(*builder.nodes, *nodes))
