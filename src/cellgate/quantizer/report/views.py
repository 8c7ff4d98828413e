"""Where and how to measure a layer: as the layers that read it see it.

The quantizer clips values that make no difference to their reader, such as logits far below the
largest. An error in those is no error in the model.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...graph import Graph, Node, Tensor
from ..calibrate.ranges import Response, response_of
from ..roles import function_of, is_passthrough

# Elementwise functions that saturate. If a tensor has several such readers, the first here counts.
_FLAT: dict[str, Response] = {
    "hard_swish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "sigmoid": lambda x: np.tanh(x / 2) / 2 + 0.5,
    "tanh": np.tanh,
}


class ReaderView(NamedTuple):
    """A function of a tensor, and its name."""

    name: str
    function: Response


THROUGH_TANH = ReaderView("tanh", np.tanh)


def view_of(graph: Graph, x: Tensor) -> ReaderView | None:
    """The function through which every reader sees the tensor, if there is one."""
    direct = graph.consumers[x]
    if x in graph.results or not direct:
        return None
    if [function_of(node) for node in direct] == ["softmax"] and (
        softmax := response_of(direct[0])
    ):
        return ReaderView("softmax", softmax)
    names = {function_of(node) if node else "output" for node in _readers(graph, x)}
    return next(
        (ReaderView(n, _FLAT[n]) for n in _FLAT if n in names and names <= _FLAT.keys()), None
    )


def last_move(graph: Graph, node: Node) -> Node:
    """The node at whose output to measure this one.

    That is the node itself, unless only passthrough layers read it and those lead to a softmax or
    keep only the largest values. Then it is the last such layer.
    """
    chain = [node]
    while reader := graph.only_consumer(y := chain[-1].outputs[0]):
        if not is_passthrough(reader) or reader.dtype != y.dtype:
            break
        chain.append(reader)
    view = view_of(graph, chain[-1].outputs[0])
    if view and view.name == "softmax":
        return chain[-1]
    extremes = (
        move for move in chain[::-1] if getattr(move.layer, "function", "") in ("max", "min")
    )
    return next(extremes, node)


def _readers(graph: Graph, x: Tensor) -> Iterator[Node | None]:
    """The layers that compute with the tensor's values; None stands for an output."""
    moved = [x]
    for tensor in moved:
        if tensor in graph.results:
            yield None
        for node in graph.consumers[tensor]:
            if not is_passthrough(node):
                yield node
            elif node.outputs[0] not in moved:
                moved.append(node.outputs[0])
