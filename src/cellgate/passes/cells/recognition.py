"""Replaces the layers that compute one step of a cell by one recurrent layer."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping, Sequence

from ...graph import Graph, Tensor, compose
from ...graph.layers import Dense, Elementwise, LayerNorm, Lstm, Movement, Recurrent, Reshape
from ...graph.tensor import FLOAT32
from ..editing import joined_parts, like
from ..rules import simplify
from ..rules.simplifier import Simplifier
from .chaining import as_steps
from .equivalence import agree
from .expressions import as_rows
from .masks import absorb_masks
from .matching import Matcher, Step
from .row_sources import RowSource

_STEP_LAYERS = 100  # the most in one step, and far more than any cell has


def recognise(graph: Graph, carried: Mapping[Tensor, Tensor], loop: bool = False) -> Graph:
    """Make a layer of each step in a simplified graph, which may be the body of a `loop`.

    `carried` maps the state of a loop or a variable to its next value.
    """
    found = absorb_masks(_with_first_steps(_with_steps(as_steps(graph, loop), carried)))
    return graph if found is graph else simplify(found)


def _with_steps(graph: Graph, carried: Mapping[Tensor, Tensor]) -> Graph:
    b = Simplifier(graph=graph)
    matcher = Matcher(b, graph, carried)
    verified: set[Hashable] = set()
    new: dict[Tensor, Tensor] = {}
    for node in graph.nodes:
        y = node.outputs[0]
        if not (isinstance(node.layer, Elementwise) and y.dtype == FLOAT32 and y.rank and y.size):
            continue
        for step in matcher.steps(y):
            if any(result in new for result in step.results):
                continue
            # The steps of a run are matched alike, so one numerical check serves them all.
            pairs, key = _replacement(b, step, _name(b, step)), b.identities.key(step.layer)
            if key in verified or agree(b.producers, step.leaves, pairs):
                verified.add(key)
                new |= pairs
                break
    return b.spliced(graph, new)


def _replacement(b: Simplifier, step: Step, name: str) -> dict[Tensor, Tensor]:
    """Add a step's layer, and map the tensors that it replaces to its outputs."""
    x = compose.concat(b, [as_rows(b, source, step.rows) for source in step.sources], 1)
    states = (
        compose.broadcast_to(b, compose.reshape(b, state, (-1, shape[1])), shape)
        for state, shape in zip(step.states, [s.shape for s in step.layer.states(x)], strict=False)
    )
    _, *ends = b.add(step.layer, x, *states, name=name)
    return {old: like(b, end, old) for old, end in zip(step.results, ends, strict=True) if old}


def _name(b: Simplifier, step: Step) -> str:
    """Name a step by the scope that its last layers share, such as `model/lstm_1/lstm_cell`."""
    node = b.producers[next(filter(None, step.results))]
    names = [node.name, *(b.producers[x].name for x in node.operands if x in b.producers)]
    levels = zip(*(name.split(";")[0].split("/")[:-1] for name in names), strict=False)
    shared = itertools.takewhile(lambda level: len(set(level)) == 1, levels)
    return "/".join(level[0] for level in shared).strip("/") or step.layer.kind


def _with_first_steps(graph: Graph) -> Graph:
    """Recognise first steps whose zero state an exporter has folded away.

    Too little is left of such a step to match it. So where a recognised step's state comes from
    plain layers, test whether they compute the same cell from a zero state.
    """
    b = Simplifier(graph=graph)
    new: dict[Tensor, Tensor] = {}
    tried: set[Hashable] = set()
    for node in graph.nodes:
        layer, x = node.layer, node.inputs[0] if node.inputs else None
        if not isinstance(layer, Recurrent) or not x or x.rank != 2 or x.dtype != FLOAT32:
            continue
        states = [_unmasked(b, state) for state in layer.operands(node.inputs)[:-1] if state]
        projects = isinstance(layer, Lstm) and layer.projection is not None
        if len(states) < len(layer.state_names) or b.identities.key(layer) in tried:
            continue
        sources = _first_sources(b, states, projects)
        if sum(source.size for source in sources) == x.size and new.keys().isdisjoint(states):
            tried.add(b.identities.key(layer))
            step = Step(layer, x.shape[0], list(sources), (), states, list(sources.values()))
            pairs = _replacement(b, step, node.name)
            new |= pairs if agree(b.producers, step.leaves, pairs) else {}
    return b.spliced(graph, new)


def _unmasked(b: Simplifier, x: Tensor) -> Tensor:
    """Return y if x is where(mask, y, 0), or else x."""
    choice = b.arguments(x := b.unreshaped(x), "where")
    return b.unreshaped(choice[1]) if choice and b.is_zero(choice[2]) else x


def _first_sources(b: Simplifier, states: Sequence[Tensor], projects: bool) -> dict[Tensor, Tensor]:
    """Return the inputs of the products behind these states, each with its leaf.

    The result is empty if the states depend on anything else.
    """
    sources: dict[Tensor, Tensor] = {}
    pending, seen = list(states), set[Tensor]()
    if projects and b.made_by(states[0], Dense):
        pending[0] = b.source(states[0])
    while pending:
        x = pending.pop()
        if x in seen or x.data is not None or b.fill(x) is not None:
            continue
        seen.add(x)
        node = b.producers.get(x)
        if found := RowSource.of(b, x):
            sources |= _multiplied(b, found)
        elif (
            len(seen) < _STEP_LAYERS
            and node
            and isinstance(node.layer, Elementwise | LayerNorm | Movement | Reshape)
        ):
            pending += reversed(node.operands)
        else:
            return {}
    return sources


def _multiplied(b: Simplifier, product: RowSource) -> dict[Tensor, Tensor]:
    """Return the nonzero parts of a product's input, each with its leaf."""
    whole, (x, _) = product.node.operands[0], product.moved_input(b)
    if x.size != whole.size:
        return {x: whole}
    return {
        b.unreshaped(part): b.unreshaped(part)
        for part in joined_parts(b, whole)
        if not any(map(b.is_zero, b.arguments(part, "multiply") or [part]))
    }
