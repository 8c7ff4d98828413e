"""Where each tensor of a bound graph lives while a plan runs."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from ...graph import Array, Graph, Node, Tensor
from ...graph.layers import Concat, Recurrent, Reshape
from ...graph.recording import always, example, larger
from .kernel import Call, Operation, Part, Scratch, StridedOperation

_MEMORY = (Tensor, Part, Scratch)


@dataclass(frozen=True)
class Place:
    """An address, relative to one of the buffers of a run."""

    region: Literal["arena", "input", "output"]
    index: int  # which input or output
    offset: int  # bytes


@dataclass(frozen=True, eq=False)
class Step:
    """A call whose tensors have places. A constant stays an array."""

    name: str  # of its node
    call: Call
    args: dict[str, Place | Array | int | None]
    overlaps: bool = False  # it may run at the same time as the step before
    upstream: int = 0  # if so, how many steps back the one is whose outputs it reads step by step


@dataclass(frozen=True, eq=False)
class MemoryPlan:
    steps: list[Step]
    arena: int  # bytes


def byte_size(tensor: Tensor) -> int:
    return math.prod(tensor.sizes) * tensor.dtype.itemsize


def lay_out(
    graph: Graph,
    operations: Mapping[str, Operation],
    copy: Callable[[Tensor, Tensor], Call],
    alignment: int = 64,
    threads: int = 1,
    allocate: Callable[[Sequence[Block], int], tuple[list[int], int]] | None = None,
) -> MemoryPlan:
    """Give every tensor a place, reusing the arena as tensors die.

    A reshape shares its input's memory, and results are computed straight into the outputs; only an
    output that is an input, a constant or another output is made by `copy(source, target)`. An
    output of a recurrent layer that nothing reads is passed as None. Up to `threads` recurrent
    layers in a row share no memory if they can run at the same time: see `_upstream`.
    `allocate` takes the place of `first_fit`.
    """
    root: dict[Tensor, Tensor] = {}
    work: list[tuple[Node, list[Call]]] = []
    joined = _joined_in_place(graph, operations)
    for node in graph.nodes:
        if isinstance(node.layer, Reshape):
            root[node.outputs[0]] = root.get(node.operands[0], node.operands[0])
        elif any(map(byte_size, node.outputs)):
            operation = operations[node.name]
            if isinstance(operation, StridedOperation) and node.outputs[0] in joined:
                work.append((node, operation.calls_into(node, joined[node.outputs[0]])))
            else:
                done = any(x in joined for x in node.operands)
                work.append((node, [] if done else operation.calls(node)))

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

    def whole_of(value: Any) -> Tensor | Scratch:
        whole: Tensor | Scratch = value.tensor if isinstance(value, Part) else value
        return root.get(whole, whole) if isinstance(whole, Tensor) else whole

    blocks: dict[Tensor | Scratch, Block] = {}
    running: list[tuple[str, Call, bool, int]] = []
    wave: list[Node] = []  # the recurrent nodes just before that may run at the same time
    for position, (node, calls) in enumerate(work):
        optional = node.outputs if isinstance(node.layer, Recurrent) else ()
        upstream = _upstream(node, wave, root) if optional and 0 < len(wave) < threads else None
        overlaps = upstream is not None
        wave = [*wave, node] if overlaps else [node] * bool(optional)
        turn = position - (len(wave) - 1) * overlaps
        for call in (call for call in calls if not always(call.items, 0)):
            running.append((node.name, call, overlaps, upstream or 0))
            for whole in [whole_of(x) for x in call.args.values() if type(x) in _MEMORY]:
                if whole in places or whole in blocks:
                    continue
                if isinstance(whole, Scratch):
                    blocks[whole] = Block(whole.size, turn, turn)
                elif whole.data is None and (whole in last_read or whole not in optional):
                    blocks[whole] = Block(byte_size(whole), turn, last_read.get(whole, turn))
    offsets, arena = (allocate or first_fit)(list(blocks.values()), alignment)
    places |= {x: Place("arena", 0, offset) for x, offset in zip(blocks, offsets, strict=True)}

    def resolve(value: Any) -> Place | Array | None:
        whole, skip = whole_of(value), value.offset if isinstance(value, Part) else 0
        if isinstance(whole, Tensor) and whole.data is not None:
            return np.ravel(whole.data)[skip:] if skip else whole.data
        if not isinstance(value, Part):
            return places.get(whole)
        if (place := places.get(whole)) is None:
            return None
        return Place(place.region, place.index, place.offset + skip * value.tensor.dtype.itemsize)

    def resolved(call: Call) -> dict[str, Any]:
        return {name: resolve(x) if type(x) in _MEMORY else x for name, x in call.args.items()}

    steps = [Step(name, call, resolved(call), at_once, up) for name, call, at_once, up in running]
    return MemoryPlan(steps, arena)


def _joined_in_place(graph: Graph, operations: Mapping[str, Operation]) -> dict[Tensor, Part]:
    """Where to write results that only a concatenation reads, such as two directions'."""

    def movable(x: Tensor) -> bool:
        node = graph.producers.get(x)
        return (
            node is not None
            and isinstance(operations.get(node.name), StridedOperation)
            and x is node.outputs[0]
            and graph.only_consumer(x) is not None
        )

    found: dict[Tensor, Part] = {}
    for node in graph.nodes:
        layer, parts = node.layer, node.operands
        if (
            isinstance(layer, Concat)
            and layer.axis == parts[0].rank - 1
            and all(map(movable, parts))
        ):
            starts = itertools.accumulate((x.sizes[-1] for x in parts[:-1]), initial=0)
            found |= {x: Part(node.outputs[0], n) for x, n in zip(parts, starts, strict=True)}
    return found


def _upstream(node: Node, wave: Sequence[Node], root: Mapping[Tensor, Tensor]) -> int | None:
    """Whether a recurrent node can run at the same time as these, which come just before it.

    That is 0 if it needs none of them, as with two directions, and None if it has to wait for
    them. If it reads only the outputs of one, in the order in which they are made, it can follow
    that one as a wavefront, and this gives how far back that one is.
    """
    x, *others = (root.get(x, x) for x in node.operands)
    made = {y: earlier for earlier in wave for y in earlier.outputs}
    if any(other in made for other in others):
        return None
    if x not in made:
        return 0
    source = made[x]

    def order(each: Node) -> tuple[Any, ...]:
        layer, x = each.layer, each.operands[0]
        assert isinstance(layer, Recurrent)
        return layer.reverse, layer.time_major, layer.steps(x), layer.batch(x)

    in_order = x is source.outputs[0] and order(source) == order(node)
    return len(wave) - wave.index(source) if in_order else None


class Block(NamedTuple):
    """A buffer in the arena, which is live from node number `first` to `last`."""

    size: int  # bytes
    first: int
    last: int


def first_fit(blocks: Sequence[Block], alignment: int) -> tuple[list[int], int]:
    """The offset of each block, and the size of the arena.

    The sizes decide only which block lies on which, and the offsets follow from that. So they
    are right for any other sizes too, and recorded lengths leave no guard here.
    """
    sizes = [(block.size + (alignment - 1)) // alignment * alignment for block in blocks]
    spans: list[tuple[int, int, int]] = []  # start, end, number
    live: list[tuple[int, int, int]] = []
    beneath: list[list[int]] = [[] for _ in blocks]
    for number, (block, size) in enumerate(zip(blocks, map(example, sizes), strict=True)):
        live, start = [span for span in live if blocks[span[2]].last >= block.first], 0
        for begin, end, _ in live:
            if begin - start >= size:
                break
            start = end
        spans.append((start, start + size, number))
        position = bisect.bisect(live, spans[-1])
        live.insert(position, spans[-1])
        for lower, upper in itertools.pairwise(live[max(position - 1, 0) : position + 2]):
            beneath[upper[2]].append(lower[2])
    offsets, ends = [0] * len(blocks), [0] * len(blocks)
    for _, _, number in sorted(spans):
        offsets[number] = functools.reduce(larger, (ends[i] for i in beneath[number]), 0)
        ends[number] = offsets[number] + sizes[number]
    return offsets, functools.reduce(larger, ends, 0)
