"""From a graph with free axes to one for particular input shapes."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from .. import limits
from ..errors import InputError, ModelError, UnsupportedError
from . import dims
from .builder import GraphBuilder, rewrite
from .dims import Size
from .graph import Graph, Node
from .layers import Choose, Elementwise, MatMul, Measure, PlannedConstant, Require
from .scan import Scan
from .tensor import Array, Tensor

_FREE = (
    ". If the model works the same at another number of steps or rows, say so when you load it, "
    'with free="steps" or free="batch" (--free)'
)


def controls(graph: Graph) -> tuple[int, ...]:
    """The positions of the inputs whose values steer shapes or branches."""
    if all(any(isinstance(n, int) and n > 1 for n in x.shape) for x in graph.inputs):
        return ()  # a control has one element, and asking every layer is slow
    used = {s.name for node in graph.nodes for s in node.layer.symbols() if s.low < 1}
    return tuple(i for i, x in enumerate(graph.inputs) if x.name in used)


def lengths(inputs: Sequence[Tensor], shapes: Sequence[tuple[int, ...]]) -> dict[str, int]:
    """The length of each free axis, given the shapes of the arrays."""
    found: dict[str, int] = {}
    for x, shape in zip(inputs, shapes, strict=True):
        if dims.shapes_differ(x.shape, shape):
            wanted = ", ".join(str(n) if isinstance(n, int) else "any" for n in x.shape)
            advice = _FREE * (len(shape) == x.rank)
            raise InputError(
                f"input {x.name!r} has shape {list(shape)}, but needs [{wanted}]{advice}"
            )
        for axis, (dim, n) in enumerate(zip(x.shape, shape, strict=True)):
            if isinstance(dim, Size) and found.setdefault(repr(dim), n) != n:
                raise InputError(
                    f"input {x.name!r} has length {n} on axis {axis}, "
                    f"but another axis that must equal it has {found[repr(dim)]}"
                )
    return found


def bind_to_arrays(graph: Graph, arrays: Sequence[Array]) -> Graph:
    """`bind`, for the shapes and control values of an array for each input."""
    known = lengths(graph.inputs, [array.shape for array in arrays])
    known |= {graph.inputs[i].name: int(arrays[i].item()) for i in controls(graph)}
    return bind(graph, known)


def bind(
    graph: Graph,
    values: Mapping[str, int],
    builder: GraphBuilder | None = None,
    *,
    constants: bool = True,
) -> Graph:
    """Put in every free length and control value, and check each layer again.

    The result has no `Planned` layer, unless `constants` is false, which leaves each
    `PlannedConstant` to be run. Its nodes keep their names.
    """
    for node in graph.measures:
        if not (isinstance(node.layer, Measure) and node.layer.trims):
            raise UnsupportedError(
                f"layer {node.name!r} takes a length from data, so the model's shapes cannot be "
                "fixed"
            )
        values = {**values, repr(node.layer.length): limits.ELEMENTS}
    if graph.measures:
        rest = tuple(node for node in graph.nodes if node not in graph.measures)
        graph = dataclasses.replace(graph, nodes=rest).pruned()

    stretched: list[Size] = []

    def known(size: Size) -> dims.Dim:
        return dims.substitute(size, values)

    def without_dead_branch(node: Node) -> Node:
        if not isinstance(node.layer, Choose):
            return node
        live = node.inputs[0 if dims.substitute(node.layer.condition, values) else 1]
        return dataclasses.replace(node, inputs=(live, live))

    def rule(builder: GraphBuilder, node: Node, inputs: tuple[Tensor | None, ...]) -> list[Tensor]:
        if isinstance(scan := node.layer, Scan):
            seen = scan.seen_by_body([x for x in inputs if x])
            body = bound(scan.body, dict(zip(scan.body.inputs, seen, strict=True)), None)
            scan = scan.replace(body=body, steps=dims.substitute(scan.steps, values))
            return list(builder.add(scan, *inputs, name=node.name))
        layer = node.layer.map_dims(known)
        if any(dims.symbols(n) & node.layer.symbols() for n in stretched):
            raise ModelError(
                f"layer {node.name!r} needs a length that was broadcast from 1 at run time: repeat "
                "the input that has length 1 to the length of the other"
            )
        outputs = builder.add(layer, *inputs, name=node.name)
        if isinstance(layer, Elementwise | MatMul):
            stretched.extend(_broadcast_lengths(node, outputs[0], values))
        if constants and isinstance(layer, PlannedConstant):
            return [Tensor.of(layer.value())]
        if isinstance(layer, Choose | Require):
            assert inputs[0]
            return [inputs[0]]
        return list(outputs)

    def bound(graph: Graph, sized: Mapping[Tensor, Tensor], builder: GraphBuilder | None) -> Graph:
        nodes = tuple(map(without_dead_branch, graph.nodes))
        live = graph if nodes == graph.nodes else dataclasses.replace(graph, nodes=nodes).pruned()
        return rewrite(live, rule, sized, builder)

    sized = {
        x: dataclasses.replace(x, shape=tuple(dims.substitute(n, values) for n in x.shape))
        for x in graph.sources
    }
    try:
        return bound(graph, sized, builder)
    except ModelError as error:
        shapes = ", ".join(f"{x.name!r} {list(sized[x].shape)}" for x in graph.inputs)
        raise InputError(f"the model cannot take {shapes}: {error}") from None


def _broadcast_lengths(node: Node, y: Tensor, values: Mapping[str, int]) -> Iterator[Size]:
    """The free lengths of a node's output that turn out to be 1, and are broadcast to another.

    Two free lengths that meet are taken to be equal while a graph is built. So formulas in later
    layers may have the wrong one of the two.
    """
    for axis, n in enumerate(node.outputs[0].shape, -y.rank):
        met = {x.shape[axis] for x in node.operands if x.rank >= -axis} - {1}
        if isinstance(n, Size) and len(met) > 1 and dims.substitute(n, values) != y.shape[axis]:
            yield n
