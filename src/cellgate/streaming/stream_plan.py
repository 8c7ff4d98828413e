"""Decides what a stream carries from one chunk to the next.

A source with state of its own is called on each chunk, and carries that state and no other. Any
other source gives what one long call on the chunks so far would, and carries what runs along time.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..errors import Error, InputError, UnsupportedError
from ..graph import Dim, Graph, Node, Size, Tensor, dims
from ..graph.layers import Gather, Layer, MatMul, Recurrent, Reduce, Weighted
from ..graph.scan import Scan
from ..passes.axes.recurrences import recurrences
from ..passes.editing import dependents, with_layers
from .chunking.contexts import Context
from .chunking.time_axis import check_axis, chunked


@dataclass(frozen=True, eq=False)
class StreamPlan:
    """The state is `carry`'s inputs, the graph's variables and the `layers`' recurrent state."""

    graph: Graph  # for one chunk; the source itself, unless its windows need contexts
    layers: Mapping[str, tuple[int, ...]]  # by a recurrent layer's name, which states are carried
    carry: Mapping[str, str] = field(default_factory=dict)  # output names to the inputs they feed
    steps: Dim | None = None  # the length of the time axis, in a source without state of its own

    @property
    def running_sums(self) -> set[str]:
        """The layers that add up all the steps so far, which only their float form can do."""
        held = {
            v.layer for v in self.graph.variables if isinstance(v, Context) and v.role == "held"
        }
        return held & {
            node.name
            for node in self.graph.nodes
            if isinstance(node.layer, Reduce) and node.layer.function in ("sum", "mean")
        }


def plan(
    graph: Graph,
    carry: Mapping[str, str] | None = None,
    axis: int | None = None,
    *,
    watched: int = 0,
    winograd: bool = True,
) -> StreamPlan:
    """Plan the stream of a model. Raises `UnsupportedError`, naming the layer, if it has none.

    Args:
        carry: maps the name of an output to that of the input that it feeds.
        axis: the time axis of the main input, where the graph does not show it.
        watched: this many first outputs are inner tensors that calibration observes. They need not
            equal those of a long call.
        winograd: start each chunk on a boundary between the long call's Winograd tiles, so that a
            float convolution rounds as it does there.
    """
    carry, axis = checked_carry(carry), graph.calls.axis if axis is None else axis
    if graph.calls.no_stream:
        raise UnsupportedError(f"the model cannot stream: {graph.calls.no_stream}")
    if axis is not None:
        check_axis(graph, axis)
    if carry or keeps_state(graph) or (axis is None and _returns_its_state(graph, watched)):
        return StreamPlan(graph, stateful_layers(keeping_variable_tensors(graph)), carry)
    found = chunked(graph, axis, watched, winograd)
    along = (r for r in recurrences(found.graph) if r.node.name in found.layers)
    layers = {r.node.name: tuple(range(len(r.ends))) for r in along}
    return StreamPlan(found.graph, layers, steps=found.steps)


def chunked_axes(graph: Graph) -> set[tuple[str, int]]:
    """The layers whose windows span chunks in any stream of a model, each with its input's axis."""
    found = set()
    for axis in (None, *range(max((x.rank for x in graph.inputs), default=0))):
        with contextlib.suppress(Error):
            variables = plan(graph, axis=axis).graph.variables
            contexts = (v for v in variables if isinstance(v, Context))
            found |= {(v.layer, v.axis) for v in contexts if v.axis is not None}
    return found


def checked_carry(carry: Mapping[str, str] | None) -> dict[str, str]:
    """Check a user's `carry`, and return it as a dict."""
    if carry is None:
        return {}
    if not isinstance(carry, Mapping) or not all(isinstance(x, str) for x in carry.values()):
        raise InputError(f"carry is {carry!r}, but needs to map output names to input names")
    return dict(carry)


def keeps_state(graph: Graph) -> bool:
    """Whether the source remembers anything by itself, in variables or stateful layers."""
    layers = (node.layer for node in graph.nodes if isinstance(node.layer, Recurrent))
    return bool(graph.variables or graph.calls.no_stream) or any(layer.stateful for layer in layers)


def is_stateful(graph: Graph, carry: Mapping[str, str] | None, stateful: bool | None) -> bool:
    """Whether calls follow each other as a stream's do, given the user's two arguments."""
    if stateful not in (None, True, False):
        raise InputError(f"stateful is {stateful!r}, but needs to be True, False or None")
    if checked_carry(carry):
        if stateful is False:
            raise InputError(
                "carry feeds each call from the one before, so stateful cannot be False"
            )
        return True
    stateful = graph.calls.stateful if stateful is None else stateful
    return keeps_state(graph) if stateful is None else bool(stateful)


def keeping_variable_tensors(graph: Graph) -> Graph:
    """Make the layers with variable tensors stateful, as they are in a model with other state."""

    def stateful(node: Node) -> Layer | None:
        if isinstance(node.layer, Recurrent) and node.layer.variable_tensors:
            return node.layer.replace(stateful=True, variable_tensors=False)
        return None

    return with_layers(graph, stateful)


def stateful_layers(graph: Graph) -> dict[str, tuple[int, ...]]:
    """Return the stateful layers' states, except those that the graph sets anew in each call."""
    varying = dependents(graph, graph.sources)
    return {
        node.name: tuple(
            i for i, start in enumerate(layer.operands(node.inputs)[:-1]) if start not in varying
        )
        for node in graph.nodes
        if isinstance(layer := node.layer, Recurrent) and layer.stateful
    }


def batch_axis(graph: Graph, x: Tensor) -> int | None:
    """Return the axis of a tensor that is the model's batch, if that is free.

    The batch is the recurrent layers' rows, or else each input's first axis that is not steps.
    """
    steps = {s for each in recurrences(graph) for s in dims.symbols(each.steps)}
    layers = [(n.layer, n.operands[0]) for n in graph.nodes if isinstance(n.layer, Recurrent)]
    rows = {s for layer, y in layers for s in dims.symbols(layer.batch(y))} - steps
    for y in () if layers else graph.inputs:
        rows |= next((own for own in map(dims.symbols, y.shape) if not own & steps), set())
    own = (axis for axis, n in enumerate(x.shape) if isinstance(n, Size) and n.symbol in rows)
    return next(own, None)


def _returns_its_state(graph: Graph, watched: int) -> bool:
    """Whether a recurrent state is an input and an output, so that the caller carries it."""
    from_inputs = [dependents(graph, [x], _without_weights) for x in graph.inputs]
    for each in recurrences(graph):
        # A state that is computed from the sequence itself, as in Viterbi decoding, is no input.
        operands = zip(each.node.operands, each.axis_map, strict=False)
        sequences = {x for x, axis in operands if axis is not None and each.steps != 1}
        given = set().union(*(xs for xs in from_inputs if xs.isdisjoint(sequences)))
        if each.reverse or given.isdisjoint(each.starts):
            continue
        ends = each.node.outputs if each.steps == 1 else each.ends
        if not dependents(graph, ends, _without_weights).isdisjoint(graph.outputs[watched:]):
            return True
    return False


def _without_weights(node: Node) -> Sequence[Tensor]:
    """Return the operands that reach a node's output without meeting weights or a lookup table."""
    if isinstance(node.layer, Weighted | MatMul | Recurrent | Scan):
        return ()
    return node.operands[:1] if isinstance(node.layer, Gather) else node.operands
