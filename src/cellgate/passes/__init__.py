"""Graph to graph: fold constants, recognise recurrent cells, free axes, simplify."""

import numpy as np

from ..graph import Graph
from . import cells
from .axes import free_axes
from .editing import with_unique_names
from .joining import join_once
from .loops import without_loops
from .rules import simplify
from .variables import absorb_variables, carry_split_runs


@np.errstate(all="ignore")  # weights that overflow become infinite, as they would when run
def prepare(graph: Graph) -> Graph:
    """What every graph goes through between a reader and a model."""
    graph = without_loops(join_once(graph))
    graph = cells.recognise(graph, {v.read: v.written for v in graph.variables})
    graph = absorb_variables(cells.roll_up(graph))
    return carry_split_runs(with_unique_names(simplify(free_axes(graph))))
