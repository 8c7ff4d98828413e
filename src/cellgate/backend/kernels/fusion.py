"""Joins elementwise layers, and the slices that feed them, so that one kernel does them all."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator

from ...graph import DType, Graph, GraphBuilder, Node, Size, Tensor, compose
from ...graph.layers import Elementwise, MatMul, OutputStage, Reshape
from ...graph.layers.base import remembered
from ...graph.layers.movement import Viewing
from ...graph.scan import Scan
from ...graph.tensor import FLOAT16, FLOAT32
from ...lowering import pointwise
from ...lowering.fused import Fused
from . import requantization

_STEPS = 24  # in one kernel, at most: longer ones run out of registers and are shared less


def fuse(graph: Graph) -> Graph:
    graph = dataclasses.replace(graph, nodes=tuple(_with_sums_apart(graph)))
    graph = dataclasses.replace(graph, nodes=tuple(_with_loops_fused(graph)))
    exact = not any(map(may_stretch, graph.nodes))
    rounded = graph.rounded_types
    nodes: list[Node] = []
    # A group stays open until something outside it needs one of its values.
    group_of: dict[Tensor, list[Node]] = {}

    def close(group: list[Node]) -> None:
        nodes.append(_joined(graph, group))
        for member in group:
            del group_of[member.outputs[0]]

    for node in graph.nodes:
        joins, members = _can_join(node, exact, rounded), list[Node]()
        feeding = {id(group_of[x]): group_of[x] for x in node.operands if x in group_of}
        for group in feeding.values():
            alike = group[0].outputs[0].shape == node.outputs[0].shape
            if joins and alike and len(members) + len(group) < _STEPS:
                members += group
            else:
                close(group)
        if joins:
            members.append(node)
            group_of.update((member.outputs[0], members) for member in members)
        else:
            nodes.append(node)
    while group_of:
        close(next(iter(group_of.values())))
    return dataclasses.replace(graph, nodes=tuple(nodes)).pruned()


def _with_sums_apart(graph: Graph) -> Iterator[Node]:
    taken = {node.name for node in graph.nodes}
    names = (name for i in itertools.count() if (name := f"rescale {i}") not in taken)
    for node in graph.nodes:
        yield from (
            requantization.split(node, next(names))
            if requantization.needs_requantization(node)
            else (node,)
        )


def _with_loops_fused(graph: Graph) -> Iterator[Node]:
    """A loop whose body is a cell becomes one recurrent layer, and other bodies are fused."""
    b = GraphBuilder()
    b.reserve(node.name for node in graph.nodes)
    for node in graph.nodes:
        if not isinstance(scan := node.layer, Scan):
            yield node
            continue
        from ...lowering.custom_cells import as_recurrent

        if not (layer := as_recurrent(scan)):
            yield dataclasses.replace(node, layer=_with_fused_body(scan))
        else:
            (*starts, x), first = node.operands, len(b.nodes)
            batch = starts[0].size // layer.cells
            inputs = (
                compose.reshape(b, x, (scan.steps, batch, layer.input_size)),
                *(compose.reshape(b, start, (batch, layer.cells)) for start in starts),
            )
            y, *ends = outputs = layer.outputs(*inputs)
            b.nodes.append(Node(node.name, layer, inputs, outputs))
            for made, wanted in zip((*ends, y), node.outputs, strict=False):
                b.add(Reshape(shape=wanted.shape), made)
                b.nodes[-1] = dataclasses.replace(b.nodes[-1], outputs=(wanted,))
            yield from b.nodes[first:]


@remembered
def _with_fused_body(scan: Scan) -> Scan:
    """Always the same layer, so that a session's streams share its packed weights."""
    return scan.replace(body=fuse(scan.body))


def may_stretch(node: Node) -> bool:
    """Whether two different lengths meet, one of them free: it could turn out to be 1.

    Shapes that look equal after such a node need not be.
    """
    if not isinstance(node.layer, Elementwise | MatMul):
        return False
    shapes = [x.shape[::-1][2 * isinstance(node.layer, MatMul) :] for x in node.operands]
    axes = (set(lengths) - {1} for lengths in itertools.zip_longest(*shapes, fillvalue=1))
    return any(sum(isinstance(n, Size) for n in lengths) > 1 for lengths in axes)


def _can_join(node: Node, exact: bool, rounded: set[DType]) -> bool:
    return (
        isinstance(node.layer, pointwise.Pointwise)
        and (exact or all(isinstance(n, int) for n in node.outputs[0].shape))
        and all(x.dtype != FLOAT16 for x in (*node.operands, *node.outputs))
        # A session finds where values are rounded to float32, to measure what that costs.
        and not (node.operands[0].dtype in rounded and node.outputs[0].dtype == FLOAT32)
        and not all(map(_is_number, node.operands))
        # Only the layer itself checks a free last axis against the length of its bias.
        and not (isinstance(node.layer, OutputStage) and _ends_free(node.operands[0]))
    )


def _ends_free(x: Tensor) -> bool:
    return any(isinstance(n, Size) for n in x.shape[-1:])


def _is_number(x: Tensor) -> bool:
    return x.data is not None and x.data.size == 1


def _joined(graph: Graph, body: list[Node]) -> Node:
    made, members = [member.outputs[0] for member in body], set(body)
    read = dict.fromkeys(x for member in body for x in member.operands)
    sources = tuple(x for x in read if x not in made and not _is_number(x))
    inputs, views = zip(*(_origin(graph, x) for x in sources), strict=True)
    wanted = graph.results
    results = tuple(y for y in made if y in wanted or not members.issuperset(graph.consumers[y]))
    layer = Fused(body=tuple(body), sources=sources, views=views, results=results or (made[-1],))
    named = next(filter(pointwise.refuses_nan, body), body[-1])  # for the error's sake
    return Node(named.name, layer, inputs, layer.results)


def _origin(graph: Graph, x: Tensor) -> tuple[Tensor, tuple[Viewing, ...]]:
    """The tensor that `x` is a view of, and the layers in between."""
    origin, chain, kept = x, tuple[Viewing, ...](), tuple[Viewing, ...]()
    while (node := graph.producers.get(x)) and isinstance(node.layer, Viewing):
        before, reshape = node.operands[0], isinstance(node.layer, Reshape)
        if reshape and [n for n in x.shape if n != 1] != [n for n in before.shape if n != 1]:
            break
        x, chain = before, (node.layer, *chain)
        if not reshape:  # which costs nothing where it stands
            origin, kept = x, chain
    return origin, kept
