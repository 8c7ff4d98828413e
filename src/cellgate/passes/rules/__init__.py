"""Local rewrites. Each is exact on integers, and changes floats by rounding at most."""

from collections.abc import Mapping

from ...graph import Graph, Tensor
from . import fusing, movement, norms, sequences, sinking
from .simplifier import Rules, apply

RULES: Rules = (*movement.RULES, *sequences.RULES, *sinking.RULES, *fusing.RULES, *norms.RULES)


def simplify(graph: Graph, more: Rules = (), given: Mapping[Tensor, Tensor] | None = None) -> Graph:
    """Apply the rules, and `more`. `given` has constants in place of some of the sources."""
    return apply((*RULES, *more), graph, given)
