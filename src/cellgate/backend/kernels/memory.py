"""Where each tensor of a bound graph lives while a plan runs."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ...graph import Array, Graph, Node, Tensor
from ...graph.layers import Recurrent, Reshape
from .kernel import Call, Operation, Part, Scratch

_MEMORY = (Tensor, Part, Scratch)


@dataclass(frozen=True)
class Place:
    region: Literal["arena", "input", "output"]
    index: int  # which input or output
    offset: int  # bytes


@dataclass(frozen=True, eq=False)
class Step:
    """A call whose tensors have places. A constant stays an array."""

    name: str  # of its node
    call: Call
    args: dict[str, Place | Array | int | None]
    paired: bool = False  # it may run at the same time as the step before


@dataclass(frozen=True, eq=False)
class Layout:
    steps: list[Step]
    arena: int  # bytes


def byte_size(tensor: Tensor) -> int:
    return math.prod(tensor.sizes) * tensor.dtype.itemsize


def lay_out(
    graph: Graph,
    operations: Mapping[str, Operation],
    copy: Callable[[Tensor, Tensor], Call],
    alignment: int = 64,
    pair: bool = False,
) -> Layout:
    """Give every tensor a place, reusing the arena as tensors die.

    A reshape shares its input's memory, and results are computed straight into the outputs; only an
    output that is an input, a constant or another output is made by `copy(source, target)`. An
    output of a recurrent layer that nothing reads is passed as None. With `pair`, two recurrent
    layers in a row that do not need each other, such as two directions, share no memory.
    """
    root: dict[Tensor, Tensor] = {}
    work: list[tuple[Node, list[Call]]] = []
    for node in graph.nodes:
        if isinstance(node.layer, Reshape):
            root[node.outputs[0]] = root.get(node.operands[0], node.operands[0])
        elif any(map(byte_size, node.outputs)):
            work.append((node, operations[node.name].calls(node)))

    places: dict[Tensor | Scratch, Place] = {
        x: Place("input", i, 0) for i, x in enumerate(graph.inputs)
    }
    for index, (name, y) in enumerate(zip(graph.output_names, graph.outputs, strict=True)):
        target = source = root.get(y, y)
        if source in places or source.data is not None:
            target = source.like(source.shape)
            work.append(
                (Node(name, Reshape(shape=y.shape), (source,), (target,)), [copy(source, target)])
            )
        places[target] = Place("output", index, 0)

    last_read = {root.get(x, x): i for i, (node, _) in enumerate(work) for x in node.operands}
    arena, steps = _Arena(alignment), []

    def resolve(value: Tensor | Part | Scratch, turn: int, optional: bool) -> Place | Array | None:
        whole, skip = (value.tensor, value.offset) if isinstance(value, Part) else (value, 0)
        if isinstance(whole, Tensor):
            whole = root.get(whole, whole)
            if whole.data is not None:
                return np.ravel(whole.data)[skip:] if skip else whole.data
            if optional and whole not in places and whole not in last_read:
                return None
            skip *= whole.dtype.itemsize
        if whole not in places:
            size, until = (
                (whole.size, turn)
                if isinstance(whole, Scratch)
                else (byte_size(whole), last_read.get(whole, turn))
            )
            places[whole] = Place("arena", 0, arena.take(size, turn, until))
        place = places[whole]
        return Place(place.region, place.index, place.offset + skip) if skip else place

    lone: Node | None = None  # the node before, if it is recurrent and has no partner
    for position, (node, calls) in enumerate(work):
        optional = node.outputs if isinstance(node.layer, Recurrent) else ()
        reads = {root.get(x, x) for x in node.operands} if optional else set()
        paired = pair and bool(optional) and lone is not None and reads.isdisjoint(lone.outputs)
        lone, turn = node if optional and not paired else None, position - paired
        for call in calls:
            if call.items:
                args = {
                    name: resolve(value, turn, value in optional)
                    if isinstance(value, _MEMORY)
                    else value
                    for name, value in call.args.items()
                }
                steps.append(Step(node.name, call, args, paired))
    return Layout(steps, arena.size)


class _Arena:
    """First fit."""

    def __init__(self, alignment: int) -> None:
        self.alignment, self.size = alignment, 0
        self.blocks: list[tuple[int, int, int]] = []  # start, end, last turn in use

    def take(self, size: int, turn: int, until: int) -> int:
        size = -(-size // self.alignment) * self.alignment
        self.blocks = [block for block in self.blocks if block[2] >= turn]
        start = 0
        for begin, end, _ in self.blocks:
            if begin - start >= size:
                break
            start = end
        bisect.insort(self.blocks, (start, start + size, until))
        self.size = max(self.size, start + size)
        return start
