"""Graph to graph: fold constants, recognise recurrent cells, free axes, simplify."""

from ..graph import Graph


def prepare(graph: Graph) -> Graph:
    """What every graph goes through between a reader and a model."""
    return graph
