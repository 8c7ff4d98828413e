"""Graph to graph: fold constants, recognise recurrent cells, free axes, simplify."""

from ..graph import Graph
from . import cells
from .axes import free_axes
from .editing import with_unique_names
from .loops import without_loops
from .rules import simplify
from .variables import absorb_variables


def prepare(graph: Graph) -> Graph:
    """What every graph goes through between a reader and a model."""
    graph = without_loops(graph)
    graph = cells.recognise(graph, {v.read: v.written for v in graph.variables})
    graph = absorb_variables(cells.roll_up(graph))
    return with_unique_names(simplify(free_axes(graph)))
