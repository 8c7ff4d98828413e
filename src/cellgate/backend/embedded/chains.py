"""Finds the chains of layers that can take a sequence one step at a time.

In such a chain each layer reads only the one before it, and needs only a few neighbouring steps of
it. Run as a pipeline (see `pipeline.py`), it never holds the sequences between its layers.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...graph import Graph, Node, Tensor, dims
from ...graph import layers as ly
from ...lowering.pointwise import Pointwise
from ..kernels.memory import byte_size

_WORTHWHILE = 0.75  # a pipeline costs some instructions, so it must save a quarter of the memory
_SMALL = 256  # bytes that are never worth saving


@dataclass(frozen=True)
class StepWindow:
    """The steps of its input that a layer reads for each of its own."""

    span: int = 1
    stride: int = 1
    before: int = 0  # steps of padding
    fill: float = 0  # their value


@dataclass(frozen=True, eq=False)
class Link:
    """A node of a chain. Its sequences are [1, ..., steps, ...], so each step is contiguous."""

    node: Node
    position: int  # of the sequence among the node's inputs
    steps: int  # of its output
    step_layer: ly.Layer  # computes one step from one window
    step_input: Tensor  # one window
    window: StepWindow = StepWindow()

    @property
    def source(self) -> Tensor:
        x = self.node.inputs[self.position]
        assert x
        return x


@dataclass(frozen=True, eq=False, kw_only=True)
class Chain(ly.Layer):
    """Its inputs are the first link's sequence and then whatever else the links read.

    Its outputs are the last link's sequence, or its last step, and then the final states.
    """

    kind = "chain"
    arity = (1, math.inf)
    links: tuple[Link, ...]
    steps: int  # of the input
    results: tuple[Tensor, ...]

    def outputs(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(y.like(y.shape) for y in self.results)


def with_chains(graph: Graph) -> Graph:
    """Replace each chain that saves memory by one node."""
    replaced: dict[Node, Node | None] = {}
    for first in graph.nodes:
        x = next((x for x in first.operands if x.data is None), None)
        if first in replaced or x is None:
            continue
        steps = next((n for n in x.sizes if n != 1), 1)
        links = list(_links(graph, first, x, steps, replaced))
        if len(links) > 1:
            nodes, chain = _joined(graph, links, steps)
            if _saves_memory(graph, links, chain):
                replaced |= dict.fromkeys(nodes[:-1]) | {nodes[-1]: chain}
    nodes = [kept for node in graph.nodes if (kept := replaced.get(node, node))]
    return dataclasses.replace(graph, nodes=tuple(nodes))


def _links(
    graph: Graph, node: Node | None, x: Tensor, steps: int, taken: dict[Node, Node | None]
) -> Iterator[Link]:
    """The chain runs where its last node stood, so no final state may be read before that."""
    order, deadline = graph.nodes.index, len(graph.nodes)
    while node and node not in taken and order(node) < deadline:
        if not (link := _link(node, x, steps)):
            return
        yield link
        readers = (reader for end in node.outputs[1:] for reader in graph.consumers[end])
        deadline = min([deadline, *map(order, readers)])
        x, steps = node.outputs[0], link.steps
        node = graph.only_consumer(x)


def _time_axis(x: Tensor, steps: int) -> int | None:
    """The first axis that is longer than 1, if it has this many steps."""
    axis = next((axis for axis, n in enumerate(x.sizes) if n != 1), None)
    return axis if axis is not None and x.sizes[axis] == steps and byte_size(x) else None


def _with_steps(x: Tensor, axis: int, steps: int) -> Tensor:
    return x.like((*x.shape[:axis], steps, *x.shape[axis + 1 :]))


def _link(node: Node, x: Tensor, steps: int) -> Link | None:
    layer, y, axis = node.layer, node.outputs[0], _time_axis(x, steps)
    if axis is None or not byte_size(y):
        return None
    position, step = node.inputs.index(x), _with_steps(x, axis, 1)
    if isinstance(layer, ly.Conv | ly.Pool) and 0 < axis < x.rank - 1:
        return _sliding(node, layer, axis)
    if isinstance(layer, ly.Reshape) and (new_axis := _time_axis(y, steps)) is not None:
        return Link(node, 0, steps, ly.Reshape(shape=_with_steps(y, new_axis, 1).shape), step)
    if isinstance(layer, ly.Recurrent):
        along_time = position == 0 and x.rank == 3 and axis == (0 if layer.time_major else 1)
        plain = not layer.reverse and layer.operands(node.inputs)[-1] is None
        fits = along_time and plain and layer.batch(x) == 1
    elif isinstance(layer, ly.Dense | ly.Softmax | ly.LayerNorm):
        fits = axis < x.rank - 1
    elif isinstance(layer, ly.Transpose):
        fits = _time_axis(y, steps) == layer.order.index(axis)
    else:
        leading = (other.sizes[: axis + 1 - x.rank] for other in node.operands if other is not x)
        fits = isinstance(layer, Pointwise) and axis < x.rank - 1 and y.shape == x.shape
        fits = fits and all(math.prod(sizes) == 1 for sizes in leading)  # the same at every step
    return Link(node, position, steps, layer, step) if fits else None


def _sliding(node: Node, layer: ly.Conv | ly.Pool, axis: int) -> Link | None:
    (x,), (y,), i = node.operands, node.outputs, axis - 1
    span, before = (layer.extents[i] - 1) * layer.dilations[i] + 1, dims.known(layer.padding[i][0])
    function = layer.function if isinstance(layer, ly.Pool) else None
    uncounted = function == "mean" and layer.padding[i] != (0, 0)  # no value stands in for it
    if uncounted or before >= span or math.prod(y.sizes[:axis]) != 1:
        return None
    lowest = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    window = StepWindow(
        span, layer.strides[i], before, lowest if function == "max" else x.zero_point
    )
    unpadded = layer.replace(padding=(*layer.padding[:i], (0, 0), *layer.padding[axis:]))
    return Link(node, 0, y.sizes[axis], unpadded, _with_steps(x, axis, span), window)


def _takes_last_step(node: Node, steps: int) -> bool:
    layer, x = node.layer, node.operands[0]
    if not isinstance(layer, ly.Slice) or (axis := _time_axis(x, steps)) is None:
        return False
    last = tuple((steps - 1) * (i == axis) for i in range(x.rank))
    return (layer.starts, layer.counts) == (last, _with_steps(x, axis, 1).shape)


def _joined(graph: Graph, links: list[Link], steps: int) -> tuple[list[Node], Node]:
    """The nodes that a chain replaces, and its own."""
    nodes, last = [link.node for link in links], links[-1]
    y, ends = last.node.outputs[0], [end for node in nodes for end in node.outputs[1:]]
    reader = graph.only_consumer(y)
    if reader and _takes_last_step(reader, last.steps):
        between = graph.nodes[: graph.nodes.index(reader)]
        if not any(node in between for end in ends for node in graph.consumers[end]):
            nodes, y = [*nodes, reader], reader.outputs[0]
    elif not graph.consumers[y] and y not in graph.results:
        y = y.like((0,))
    others = (x for link in links for x in link.node.operands if x is not link.source)
    layer = Chain(links=tuple(links), steps=steps, results=(y, *ends))
    return nodes, Node(last.node.name, layer, (links[0].source, *others), layer.results)


def _saves_memory(graph: Graph, links: list[Link], chain: Node) -> bool:
    def held(*tensors: Tensor) -> int:
        """The caller provides the model's inputs and outputs."""
        return sum(byte_size(x) for x in tensors if x not in (*graph.inputs, *graph.results))

    working = [link for link in links if not isinstance(link.step_layer, ly.Reshape)]
    read = [chain.operands[0], *(link.node.outputs[0] for link in working[:-1])]
    written = [*read[1:], chain.outputs[0] if len(working) > 1 else links[-1].node.outputs[0]]
    whole = max(map(held, read, written))
    steps = (byte_size(x.step_input) + byte_size(x.node.outputs[0]) // x.steps for x in working)
    piped = held(chain.operands[0], chain.outputs[0]) + sum(steps)
    return piped < _WORTHWHILE * whole and whole - piped > _SMALL
