"""Makes the arena small: the order in which nodes run, and where their buffers lie."""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Sequence

from ...graph import Graph, Node, Tensor
from ...graph.layers import Reshape
from ..kernels.memory import Block, byte_size, first_fit


def in_lowest_peak_order(graph: Graph) -> Graph:
    """The graph in its own order or in depth-first order, whichever has the lower peak memory."""
    nodes = min(graph.nodes, _on_demand(graph), key=lambda order: _peak(graph, order))
    return dataclasses.replace(graph, nodes=nodes)


def _on_demand(graph: Graph) -> tuple[Node, ...]:
    """Depth first from the results, taking the operand with the longest history first.

    What is quick to compute is then computed just before it is needed, such as the input product
    of each step of an unrolled loop.
    """
    depth: dict[Node, int] = {}

    def producers(tensors: Sequence[Tensor]) -> list[Node]:
        made = (graph.producers[x] for x in tensors if x in graph.producers)
        return sorted(made, key=depth.__getitem__)

    for node in graph.nodes:
        depth[node] = 1 + max(map(depth.__getitem__, producers(node.operands)), default=0)
    order: dict[Node, None] = {}
    pending = producers(graph.results)
    while pending:
        if missing := [node for node in producers(pending[-1].operands) if node not in order]:
            pending.append(missing[-1])
        else:
            order[pending.pop()] = None
    return tuple(order)


def _peak(graph: Graph, order: Sequence[Node]) -> int:
    """The most bytes that the tensors between the nodes take at once."""
    owner: dict[Tensor, Tensor] = {}  # a reshape shares its input's memory
    lives: dict[Tensor, tuple[int, int]] = {}
    for turn, node in enumerate(order):
        read = [owner.get(x, x) for x in node.operands]
        lives |= {x: (lives[x][0], turn) for x in read if x in lives}
        if isinstance(node.layer, Reshape):
            owner[node.outputs[0]] = read[0]
        else:
            lives |= dict.fromkeys(node.outputs, (turn, turn))
    changes, results = [0] * (len(order) + 1), {owner.get(y, y) for y in graph.results}
    for x in lives.keys() - results:
        changes[lives[x][0]] += byte_size(x)
        changes[lives[x][1] + 1] -= byte_size(x)
    return max(itertools.accumulate(changes))


def allocate(blocks: Sequence[Block], alignment: int) -> tuple[list[int], int]:
    """Each block's offset and the arena's size, by the better of two heuristics."""
    plans = first_fit(blocks, alignment), _largest_first(blocks, alignment)
    return min(plans, key=lambda plan: plan[1])


def _largest_first(blocks: Sequence[Block], alignment: int) -> tuple[list[int], int]:
    """As TFLite Micro plans: each block goes in the lowest gap that is free for all its life."""
    offsets, arena = [0] * len(blocks), 0
    taken: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)  # starts and ends, by turn
    for number in sorted(range(len(blocks)), key=lambda number: -blocks[number].size):
        size, first, last = blocks[number]
        size, start, turns = size + -size % alignment, 0, range(first, last + 1)
        for begin, end in sorted({span for turn in turns for span in taken[turn]}):
            if begin - start >= size:
                break
            start = max(start, end)
        for turn in turns:
            taken[turn].append((start, start + size))
        offsets[number], arena = start, max(arena, start + size)
    return offsets, arena
