"""Frees the batch of a graph whose rows never meet."""

from __future__ import annotations

from ...graph import Dim, Graph, Size, Tensor, dims
from ...graph.layers import Recurrent
from ...graph.scan import Scan
from ..editing import dependencies
from .axis_maps import Axis
from .request import refusal
from .resizing import freed
from .solver import Conflict, solve
from .usage import main_input


def with_free_batch(graph: Graph) -> Graph:
    """Free the first axis of the main input, or the second if that input is time-major."""
    inputs, rows = _feeding_first_recurrence(graph)
    if not (main := main_input(x for x in inputs if x.rank)):
        raise refusal("batch", "no input has one")
    leading = main.shape[: 1 if rows is None else 2]
    free = (n for n in leading if isinstance(n, Size))
    if any(rows is None or n.symbol in dims.symbols(rows) for n in free):
        return graph
    reason = f"input {main.name!r} has no axis that is the batch of its recurrent layer"
    for length in dict.fromkeys(n for n in leading if isinstance(n, int) and n):
        try:
            found = solve(graph, Axis("batch", length), main, [(a,) for a in range(len(leading))])
        except Conflict as conflict:
            reason = str(conflict) if length == leading[0] else reason
            continue
        # Where the real batch cannot be freed, a single step must not pass for it.
        if 0 in found.of(main) or not found.contradicts_origins:
            return freed(found)
    raise refusal("batch", reason)


def _feeding_first_recurrence(graph: Graph) -> tuple[list[Tensor], Dim | None]:
    """Return the inputs behind the first recurrent layer's sequence, and that layer's batch.

    Without such a layer, the results are all the inputs and None.
    """
    for node in graph.nodes:
        if isinstance(layer := node.layer, Recurrent):
            sequence, rows = node.operands[0], layer.batch(node.operands[0])
        elif isinstance(layer, Scan) and layer.sequences and node.operands[layer.carried].rank > 2:
            sequence = node.operands[layer.carried]
            rows = dims.product(sequence.shape[1:-1])
        else:
            continue
        read = dependencies([sequence], graph.producers)
        return [x for x in graph.inputs if x in read], rows
    return list(graph.inputs), None
