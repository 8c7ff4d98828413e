"""Decides which input axes take any length, beyond those that the source declares dynamic.

Unasked, an axis is freed only where the source defines the result: the batch of a file whose rows
never meet, and the steps of a one-step file that keeps its own state. Any other needs `free=`.
"""

from __future__ import annotations

import contextlib

from ...errors import UnsupportedError
from ...graph import Graph, Node, Specialization
from ...graph.layers import Layer, Reshape
from ..editing import with_layers, without_extra_outputs
from .batch import with_free_batch
from .request import Request
from .single_step import with_repeated_step
from .steps import with_free_steps


def free_axes(
    graph: Graph, free: Request, specializations: tuple[Specialization, ...], *, file: bool
) -> Graph:
    """Free the axes that the source or `free` allows. Raises if a request cannot be met.

    Args:
        specializations: the reader's. Their tensors are the graph's last outputs, and are dropped.
        file: whether the source is defined only at its declared sizes. A module is not: it has a
            result of its own at other sizes, so none of its axes is freed unasked.
    """
    if "steps" in free:
        graph = with_free_steps(graph, specializations)
    graph = without_extra_outputs(graph, len(specializations)).pruned()
    if "batch" in free:
        graph = with_free_batch(graph)
    elif file:
        with contextlib.suppress(UnsupportedError):
            graph = with_free_batch(graph)
    if file:
        graph = with_repeated_step(graph)
    return with_layers(graph, _without_origins)


def _without_origins(node: Node) -> Layer | None:
    """Drop a reshape's hints about unit axes, which only the solver needed."""
    return node.layer.replace(origins=()) if isinstance(node.layer, Reshape) else None
