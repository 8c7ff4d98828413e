"""Decides what a stream remembers: a recurrent layer's own state, or a variable."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from ..graph import Graph, Node, Tensor, Variable
from ..graph.layers import Broadcast, Recurrent
from .editing import Editor, readers
from .identity import Identities
from .rules import simplify


def _without_dead_variables(graph: Graph) -> Graph:
    """Those that reach no output, as the seeds of Keras's dropout layers do not."""
    live: tuple[Variable, ...] = ()
    while True:
        trimmed = dataclasses.replace(graph, variables=live).pruned()
        read = {*trimmed.results, *(x for node in trimmed.nodes for x in node.operands)}
        needed = tuple(v for v in graph.variables if v.read in read)
        if needed == live:
            return trimmed
        live = needed


def absorb_variables(graph: Graph) -> Graph:
    """A variable that only holds a layer's state becomes that layer's own.

    Streams carry a layer's state whenever it starts from a constant, so nothing is lost.
    """
    graph = _without_dead_variables(graph)
    b = Editor(graph)
    absorbed = [v for v in graph.variables if _is_state(b, graph, v)]
    if not absorbed:
        return graph
    given = {
        v.read: Tensor.of(np.broadcast_to(v.initial, v.read.sizes), v.read.quantization)
        for v in absorbed
    }
    kept = tuple(v for v in graph.variables if v not in absorbed)
    owners = {b.producers[b.unreshaped(v.written)] for v in absorbed}
    nodes = tuple(
        dataclasses.replace(node, layer=node.layer.replace(stateful=True))
        if node in owners
        else node
        for node in graph.nodes
    )
    return simplify(dataclasses.replace(graph, nodes=nodes, variables=kept), given=given)


def _is_state(b: Editor, graph: Graph, variable: Variable) -> bool:
    end = b.unreshaped(variable.written)
    node = b.producers.get(end)
    if not node or not isinstance(layer := node.layer, Recurrent) or layer.reverse:
        return False
    starts = dict(zip(node.outputs[1:], layer.operands(node.inputs), strict=False))
    start = starts.get(end)
    return (
        start is not None
        and b.unreshaped(start) is variable.read
        and readers(graph, variable.read) == [node]
        and isinstance(variable.read.size, int)
    )


def carry_split_runs(graph: Graph) -> Graph:
    """Where a run of steps stayed in pieces, a stream must not go on from the end of the first.

    The first piece reads variables instead, which the last piece sets. If other layers change the
    state between the pieces, nothing sets them, and each chunk starts anew as it does in the file.
    """
    b, key = Editor(graph), Identities().key
    runs: defaultdict[Hashable, list[tuple[Node, Recurrent]]] = defaultdict(list)
    for node in graph.nodes:
        if isinstance(layer := node.layer, Recurrent) and not layer.reverse:
            runs[tuple(map(key, layer.gates.values()))].append((node, layer))
    variables, new = list(graph.variables), {}
    for (first, layer), *others in runs.values():
        (*starts, valid), ends = layer.operands(first.inputs), first.outputs[1:]
        starts = [b.source(s) if s and b.made_by(s, Broadcast) else s for s in starts]
        pieces = _continuations(graph, first, others) if others else {}
        if not pieces or any(start and start.data is None for start in starts):
            continue
        direct = all(b.recurrent(state, -1) for state in pieces.values())
        reads = [end.like(end.shape) for end in ends]
        written = list(pieces)[-1].outputs[1:] if direct else reads
        for name, start, read, end in zip(layer.state_names, starts, reads, written, strict=True):
            initial = start.array if start else np.array(read.zero_point, read.dtype)
            variables.append(Variable(f"{first.name}.{name}", read, end, initial))
        new[first] = dataclasses.replace(first, inputs=(first.inputs[0], *reads, valid))
    nodes = tuple(new.get(node, node) for node in graph.nodes)
    return dataclasses.replace(graph, nodes=nodes, variables=tuple(variables))


def _continuations(
    graph: Graph, first: Node, others: Sequence[tuple[Node, Recurrent]]
) -> dict[Node, Tensor]:
    """Those whose state comes from the first and whose input does not, each with its last state."""
    later = set(first.outputs)
    for node in graph.nodes:
        if not later.isdisjoint(node.operands):
            later.update(node.outputs)
    states = {node: layer.operands(node.inputs)[-2] for node, layer in others}
    return {n: s for n, s in states.items() if s and s in later and n.operands[0] not in later}
