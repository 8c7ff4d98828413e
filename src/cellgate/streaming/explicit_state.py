"""The graphs that a stream runs: the model with its state as further inputs and outputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ..errors import InputError
from ..graph import Array, Graph, Node, Shape, Tensor, dims
from ..graph.layers import Broadcast, Convert
from ..graph.variants import beside, fed_by, from_the_start
from ..passes.axes.recurrences import Recurrence
from .chunking.contexts import Context
from .stream_plan import StreamPlan


@dataclass(frozen=True, eq=False)
class State:
    """One array that a stream carries."""

    read: Tensor  # an input of the graph of later calls; it bears the state's name
    written: Tensor  # its value for the next call
    first: Array | None  # its first value, to be broadcast; None if the graph computes that
    first_shape: Shape | None = None  # of a window's context, whose length may change


@dataclass(frozen=True)
class ExplicitState:
    """Both graphs take the inputs that are not carried, and give the outputs and then the state."""

    first: Graph  # takes next the `supplied` state, and starts the rest as `session.run` does
    later: Graph  # takes next the whole state
    state: tuple[State, ...]
    supplied: tuple[State, ...]  # the carried inputs, or else the contexts of windows


def with_explicit_state(plan: StreamPlan) -> ExplicitState:
    """Build both graphs. Nodes keep their names and layers, and so share a session's weights."""
    graph = plan.graph
    builder, pairs = beside(graph), _carried_pairs(graph, plan.carry)
    state = []
    for x, y in pairs.items():
        if (y.dtype, y.quantization) != (x.dtype, x.quantization):
            y = builder.one(
                Convert(dtype=x.dtype, output=x.quantization), y, name=f"carry {x.name}"
            )
        state.append(State(x, y, np.array(x.zero_point, x.dtype)))
    reads = {v.read: v.read.as_input(v.name) for v in graph.variables}
    for v in graph.variables:
        shape = v.first_shape if isinstance(v, Context) else None
        state.append(State(reads[v.read], v.written, v.initial, shape))
    contexts = [s for s in state if s.first_shape is not None]
    supplied = (*state[: len(pairs)], *contexts)
    nodes = tuple(
        _with_state_inputs(graph, node, plan.layers.get(node.name, ()), state)
        for node in graph.nodes
    )

    def variant(nodes: tuple[Node, ...], given: tuple[State, ...]) -> Graph:
        return dataclasses.replace(
            graph,
            inputs=(*(x for x in graph.inputs if x not in pairs), *(s.read for s in given)),
            nodes=(*nodes, *builder.nodes),
            outputs=(*graph.outputs, *(s.written for s in state)),
            output_names=(*graph.output_names, *(s.read.name for s in state)),
        )

    def with_variables_fed(graph: Graph) -> Graph:
        feeder = beside(graph)
        feeder.inputs += graph.inputs
        return fed_by(graph, feeder, reads)

    first = (with_variables_fed if contexts else from_the_start)(variant(graph.nodes, supplied))
    later = with_variables_fed(variant(nodes, tuple(state)))
    return ExplicitState(first, later, tuple(state), supplied)


def _carried_pairs(graph: Graph, carry: Mapping[str, str]) -> dict[Tensor, Tensor]:
    """Check `carry`, and map each input that it names to the output that feeds it."""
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
    graph: Graph, node: Node, positions: tuple[int, ...], state: list[State]
) -> Node:
    """Return the node starting from new inputs for these states, and add them to `state`."""
    if not positions or not (recurrence := Recurrence.of(node)):
        return node
    starts = recurrence.starts
    for i in positions:
        start, end = starts[i], recurrence.ends[i]
        starts[i] = read = end.as_input(f"{node.name}.{recurrence.state_names[i]}")
        state.append(State(read, end, _first_value(graph, start, end)))
    return dataclasses.replace(node, inputs=recurrence.starting_from(starts))


def _first_value(graph: Graph, start: Tensor | None, like: Tensor) -> Array | None:
    """Return an initial state as an array to be broadcast, or None if the graph computes it."""
    if start is None:
        return np.array(like.zero_point, like.dtype)
    producer = graph.producers.get(start)
    return (
        producer.operands[0] if producer and isinstance(producer.layer, Broadcast) else start
    ).data
