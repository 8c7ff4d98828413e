"""One call of a saved file or an exported object: the model, or its stream, at fixed shapes."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from ..errors import UnsupportedError
from ..graph import Graph, Node, binding, dims
from ..graph.layers import Layer, Recurrent
from ..graph.variants import from_the_start
from ..passes.axes.recurrences import recurrences
from ..passes.editing import with_layers
from .chunking.refusals import UnclearTimeError
from .static_shapes import with_static_shapes
from .stream_plan import StreamPlan, checked_carry, is_stateful, plan, stateful_layers


@dataclass(frozen=True)
class Calls:
    """A graph with all lengths known. Its state is its variables and its stateful layers."""

    graph: Graph  # a stateful layer starts from a constant, unless the graph sets it in each call
    carry: Mapping[str, str] = dataclasses.field(default_factory=dict)
    warm_up: tuple[int, ...] = ()  # for each output, how many steps after a reset are not results

    @property
    def plan(self) -> StreamPlan:
        return StreamPlan(self.graph, stateful_layers(self.graph), self.carry)


def fixed_calls(
    graph: Graph,
    lengths: Mapping[str, int],
    *,
    chosen: bool,
    stateful: bool | None = None,
    carry: Mapping[str, str] | None = None,
    axis: int | None = None,
) -> Calls:
    """Make each call equal `session.run`, or if stateful the next chunk of a stream.

    `lengths` has a length for each free axis, and `chosen` says whether the user gave them. Calls
    are stateful by default if `is_stateful` says so, or if each takes one step of the input. A
    model without a stream is refused if the user asked for one, by `stateful` or by choosing one
    step.
    """
    required = is_stateful(graph, carry, stateful)
    by_default = stateful is None and graph.calls.stateful is None
    if required or (by_default and _may_take_one_step(graph, lengths)):
        try:
            found = _plan(graph, lengths, checked_carry(carry), axis)
            if found.steps is not None:  # a free axis that the user left to us is no request
                required |= dims.substitute(found.steps, lengths if chosen else {}) == 1
            if required or found.steps is None or dims.substitute(found.steps, lengths) == 1:
                chunk, warm_up = with_static_shapes(found, lengths)
                return Calls(chunk, found.carry, warm_up)
        except UnsupportedError as error:
            if required or (chosen and _has_one_free_step(graph, lengths)):
                raise UnsupportedError(
                    f"{error}. With stateful=False each call is a whole sequence"
                ) from None
    return Calls(with_layers(from_the_start(binding.bind(graph, lengths)), _stateless))


def _stateless(node: Node) -> Layer | None:
    if isinstance(node.layer, Recurrent) and node.layer.stateful:
        return node.layer.replace(stateful=False)
    return None


def _plan(
    graph: Graph, lengths: Mapping[str, int], carry: Mapping[str, str], axis: int | None
) -> StreamPlan:
    """Plan the stream. Of several axes that could be time, take the only one with a single step."""
    try:
        return plan(graph, carry, axis, winograd=False)
    except UnclearTimeError as error:
        single = [a for a in error.axes if dims.substitute(error.input.shape[a], lengths) == 1]
        if len(single) != 1:
            raise
        return plan(graph, carry, single[0], winograd=False)


def _may_take_one_step(graph: Graph, lengths: Mapping[str, int]) -> bool:
    """A quick test, which spares most models the search for their time axis."""
    inner = (dims.substitute(n, lengths) for x in graph.inputs for n in x.shape[1:])
    steps = (dims.substitute(each.steps, lengths) for each in recurrences(graph))
    return 1 in inner or any(dims.bounds(n)[1] <= 1 for n in steps)


def _has_one_free_step(graph: Graph, lengths: Mapping[str, int]) -> bool:
    """Whether the lengths give a single step to a model whose recurrent layers all run forward."""
    found = list(recurrences(graph))
    single = any(lengths.get(s.name) == 1 for each in found for s in dims.symbols(each.steps))
    return single and not any(each.reverse for each in found)
