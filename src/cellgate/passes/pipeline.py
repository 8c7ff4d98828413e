"""The order in which the passes run between a reader and a model."""

from __future__ import annotations

import contextlib

import numpy as np

from ..errors import ModelError, UnsupportedError
from ..graph import Graph, Specialization
from ..graph.layers import Recurrent
from . import cells
from .axes.freeing import free_axes
from .axes.request import NOTHING, Request
from .axes.specializations import has_specialized_steps, live_specializations
from .cells.batch_symbols import with_unified_batch
from .concats import join_once
from .editing import with_extra_outputs, with_unique_names
from .loops import optimize_loops
from .rules import simplify
from .variables import absorb_variables


@np.errstate(all="ignore")  # weights that overflow become infinite, as they would when run
def prepare(graph: Graph, free: Request = NOTHING, *, file: bool = True) -> Graph:
    """Turn a reader's graph into a model's. `free_axes` explains `free` and `file`.

    The passes drop the reader's specializations. If one of them lies on the steps, the result is
    marked as traced, so that a stream does not guess what a longer call would give.
    """
    if "steps" not in free:
        prepared = _run_passes(graph, free, (), file)
        return prepared.called(traced=True) if has_specialized_steps(graph) else prepared
    # Outputs survive rewriting, so `free_axes` can find the specialized tensors among them.
    specializations = live_specializations(graph)
    graph = with_extra_outputs(graph, [each.tensor for each in specializations])
    try:
        return _run_passes(graph, free, specializations, file)
    except UnsupportedError:
        # An exporter may have unrolled the loop of a cell that is no LSTM or GRU.
        if not graph.variables:
            from .rerolling import rerolled  # few models need it, so it is left out of start-up

            with contextlib.suppress(ModelError, UnsupportedError):
                return _run_passes(rerolled(graph), free, specializations, file)
        raise


def _run_passes(
    graph: Graph, free: Request, specializations: tuple[Specialization, ...], file: bool
) -> Graph:
    graph = _with_recurrent_layers(join_once(graph))
    graph = absorb_variables(cells.roll_up(join_once(graph)))
    graph = free_axes(graph, free, specializations, file=file)
    return with_unique_names(simplify(graph))


def _with_recurrent_layers(graph: Graph) -> Graph:
    """Recognise cells. Batch symbols are unified only if that reveals more of them."""

    def recognised(graph: Graph) -> Graph:
        graph = optimize_loops(graph)
        return cells.recognise(graph, {v.read: v.written for v in graph.variables})

    def count(graph: Graph) -> int:
        return sum(isinstance(node.layer, Recurrent) for node in graph.nodes)

    unified = with_unified_batch(graph)
    found = unified and recognised(unified)
    return found if found and count(found) > count(graph) else recognised(graph)
