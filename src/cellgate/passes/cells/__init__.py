"""Recognises LSTM, GRU and simple RNN cells by what they compute."""

from collections.abc import Mapping

from ...graph import Graph, Tensor
from ..rules import simplify, stacking
from .chaining import as_steps, chain_steps
from .masks import absorb_masks
from .steps import recognise_first_steps, recognise_steps


def recognise(graph: Graph, carried: Mapping[Tensor, Tensor], loop: bool = False) -> Graph:
    """Make a layer of each step of a simplified graph, which may be the body of a `loop`.

    `carried` maps each source that a loop or a variable remembers to its next value.
    """
    found = absorb_masks(recognise_first_steps(recognise_steps(as_steps(graph, loop), carried)))
    return graph if found is graph else simplify(found)


def roll_up(graph: Graph) -> Graph:
    """Make one layer of each run of steps, and of what is done at each step around it."""
    return simplify(chain_steps(graph), stacking.RULES)
