"""The graphs of a stream: the model with its state as further inputs and outputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from ..errors import InputError, UnsupportedError
from ..graph import Graph, Node, Tensor, dims
from ..graph.layers import Convert, Recurrent
from . import boundary


@dataclass(frozen=True)
class Carrying:
    """Both graphs take the inputs that are not carried, and give the outputs and then the state."""

    first: Graph  # takes next the carried inputs, and starts all else as `session.run` does
    later: Graph  # takes next the whole state
    carried: tuple[Tensor, ...]
    state: tuple[Tensor, ...]  # the carried inputs come first
    ends: tuple[Tensor, ...]  # what the state is set to


def checked_carry(carry: Mapping[str, str] | None) -> dict[str, str]:
    """A user's `carry`."""
    if carry is None:
        return {}
    if not isinstance(carry, Mapping) or not all(isinstance(x, str) for x in carry.values()):
        raise InputError(f"carry is {carry!r}, but needs to map output names to input names")
    return dict(carry)


def carrying(graph: Graph, carry: Mapping[str, str], raw: bool) -> Carrying:
    """`carry` maps the name of an output to that of the input that it feeds."""
    builder, pairs = boundary.beside(graph), _pairs(graph, carry)
    ends = [
        y
        if (y.dtype, y.quantization) == (x.dtype, x.quantization)
        else builder.one(Convert(dtype=x.dtype, output=x.quantization), y, name=f"carry {x.name}")
        for x, y in pairs.items()
    ]
    state, variables = list(pairs), {}
    for variable in graph.variables:
        variables[variable.read] = _state_input(variable.name, variable.read)
        ends.append(variable.written)
    state += variables.values()

    nodes, dependent = [], {*graph.inputs, *variables}
    for node in graph.nodes:
        if not dependent.isdisjoint(node.operands):
            dependent.update(node.outputs)
        if isinstance(node.layer, Recurrent):
            node, own = _with_state_inputs(node, node.layer, dependent)
            state += own
            ends += own.values()
        nodes.append(node)

    def variant(nodes: tuple[Node, ...], extra: list[Tensor]) -> Graph:
        shown = dataclasses.replace(graph, nodes=(*nodes, *builder.nodes))
        shown = shown if raw else boundary.with_float_outputs(shown)
        return dataclasses.replace(
            shown,
            inputs=(*(x for x in graph.inputs if x not in pairs), *extra),
            outputs=(*shown.outputs, *ends),
            output_names=(*shown.output_names, *(x.name for x in state)),
        )

    later = variant(tuple(nodes), state)
    feeder = boundary.beside(later)
    feeder.inputs += later.inputs
    return Carrying(
        boundary.from_the_start(variant(graph.nodes, list(pairs))),
        boundary.fed_by(later, feeder, variables),
        tuple(pairs),
        tuple(state),
        tuple(ends),
    )


def _pairs(graph: Graph, carry: Mapping[str, str]) -> dict[Tensor, Tensor]:
    inputs = {x.name: x for x in graph.inputs}
    outputs = dict(zip(graph.output_names, graph.outputs, strict=True))
    pairs = {}
    for source, target in carry.items():
        if source not in outputs or target not in inputs or inputs[target] in pairs:
            raise InputError(
                f"cannot carry {source!r} to {target!r}: each of the inputs {list(inputs)} "
                f"can be fed by one of the outputs {list(outputs)}"
            )
        x, y = inputs[target], outputs[source]
        if dims.shapes_differ(x.shape, y.shape):
            raise InputError(
                f"cannot carry {source!r} {list(y.shape)} to {target!r} {list(x.shape)}"
            )
        pairs[x] = y
    return pairs


def _with_state_inputs(
    node: Node, layer: Recurrent, dependent: set[Tensor]
) -> tuple[Node, dict[Tensor, Tensor]]:
    """The node reading its own state from new inputs, and the output that sets each of them."""
    if layer.reverse:
        raise UnsupportedError(
            f"layer {node.name!r} runs backward, so it needs the whole sequence and cannot stream"
        )
    *starts, valid = layer.operands(node.inputs)
    own = {}
    for i, (name, end) in enumerate(zip(layer.state_names, node.outputs[1:], strict=True)):
        if starts[i] not in dependent:
            starts[i] = start = _state_input(f"{node.name}.{name}", end)
            own[start] = end
    return dataclasses.replace(node, inputs=(node.inputs[0], *starts, valid)), own


def _state_input(name: str, like: Tensor) -> Tensor:
    shape = tuple(
        n if isinstance(n, int) else dims.free(f"{name}[{i}]") for i, n in enumerate(like.shape)
    )
    return Tensor(shape, like.dtype, like.quantization, name=name)
