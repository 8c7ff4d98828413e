"""Joins steps that share their weights and pass on their state into one sequence layer."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from ...graph import Graph, Node, Tensor, compose
from ...graph.identity import Identities
from ...graph.layers import Recurrent
from ...graph.tensor import BOOL
from ..axes.recurrences import outputs_its_state, takes_one_step
from ..editing import Editor, readers
from ..rules import simplify, stacking


@dataclass
class _Chain:
    """Consecutive steps of one layer.

    A chain reads only chains of lower levels, so joining each into one layer makes no cycle.
    """

    layer: Recurrent
    nodes: list[Node]
    level: int


def as_steps(graph: Graph, everywhere: bool) -> Graph:
    """Rewrite sequences of one step as steps: all of them, or those that continue each other."""
    b, key = Editor(graph), Identities().key
    single = {
        node: layer
        for node in graph.nodes
        if isinstance(layer := node.layer, Recurrent) and takes_one_step(node, layer)
    }
    chosen = dict(single) if everywhere else {}
    for node, layer in single.items():
        h = layer.operands(node.inputs)[0]
        before = b.producers.get(b.unreshaped(h)) if h else None
        if before in single and key(single[before]) == key(layer):
            chosen |= {before: single[before], node: layer}
    new: dict[Tensor, Tensor] = {}
    for node, layer in chosen.items():
        axis = int(not layer.time_major)
        x = compose.squeeze(b, node.operands[0], axis)
        y, *ends = b.add(layer, x, *node.inputs[1:], name=node.name)
        new.update(zip(node.outputs, (compose.unsqueeze(b, y, axis), *ends), strict=True))
    return b.spliced(graph, new)


def roll_up(graph: Graph) -> Graph:
    """Make one layer of each run of steps, and of the layers that are applied at each of them."""
    b = Editor(graph)
    new: dict[Tensor, Tensor] = {}
    for chain in _chains(b, graph):
        if len(chain.nodes) > 1:
            new |= _joined(b, chain)
    return simplify(b.spliced(graph, new), stacking.RULES)


def _chains(b: Editor, graph: Graph) -> list[_Chain]:
    identities, chains = Identities(), []
    levels: defaultdict[Tensor, int] = defaultdict(int)
    ends: dict[Node | None, _Chain] = {}
    for node in graph.nodes:
        layer, level = node.layer, max((levels[x] for x in node.operands), default=0)
        if isinstance(layer, Recurrent) and node.operands[0].rank == 2:
            h, *_, valid = layer.operands(node.inputs)
            before = b.producers.get(h) if h else None
            chain = ends.get(before)
            if (
                before
                and chain
                and identities.key(layer) == identities.key(chain.layer)
                and all(levels[x] < chain.level for x in (node.operands[0], valid) if x)
                and _follows(graph, layer, node, before)
            ):
                del ends[before]
                chain.nodes.append(node)
            else:
                chains.append(chain := _Chain(layer, [node], level + 1))
            ends[node], level = chain, chain.level
        levels.update(dict.fromkeys(node.outputs, level))
    return chains


def _follows(graph: Graph, layer: Recurrent, node: Node, before: Node) -> bool:
    """Whether a step takes the state of the one before, of which other layers read only y."""
    (h, *rest, valid), (y, new_h, *new_rest) = layer.operands(node.inputs), before.outputs
    earlier_valid = layer.operands(before.inputs)[-1]
    h_is_y = outputs_its_state(before, layer)
    hidden = new_rest if h_is_y else [new_h, *new_rest]
    return (
        (h is new_h or (h is y and h_is_y))
        and rest == new_rest
        and all(readers(graph, state) == [node] for state in hidden)
        and [v and v.dtype for v in (valid, earlier_valid)] in ([None, None], [BOOL, BOOL])
        and node.operands[0].quantization == before.operands[0].quantization
    )


def _joined(b: Editor, chain: _Chain) -> dict[Tensor, Tensor]:
    """Add a chain's sequence layer, and map the outputs of its steps to parts of the result."""
    layer, (first, *_, last) = chain.layer, chain.nodes
    x = compose.stack(b, [node.operands[0] for node in chain.nodes], 1)
    masks = [mask for node in chain.nodes if (mask := layer.operands(node.inputs)[-1])]
    valid = compose.stack(b, masks, 1) if masks else None
    forward = layer.replace(time_major=False, reverse=False)
    y, *ends = b.add(forward, x, *layer.operands(first.inputs)[:-1], valid, name=first.name)
    new: dict[Tensor, Tensor] = {}
    for step, node in enumerate(chain.nodes):
        new |= dict.fromkeys(node.outputs[:2], compose.take(b, y, 1, step))
    return new | dict(zip(last.outputs[1:], ends, strict=True))
