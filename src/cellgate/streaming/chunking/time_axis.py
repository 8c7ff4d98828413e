"""Finds the time axis of a model without state of its own, and its stream along that axis."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from ...errors import InputError, UnsupportedError
from ...graph import Dim, Graph, Tensor, dims
from ...graph.layers import Require
from ...passes.axes.recurrences import recurrences
from ...passes.axes.usage import main_input
from . import frames
from .candidates import AxisGroup, axis_groups, candidates, chosen, group_of
from .chunk_graph import chunk_graph
from .fixed_length import with_symbolic_steps
from .refusals import UnclearTimeError
from .time_dims import TimeDims


@dataclass(frozen=True)
class Chunked:
    """A graph whose results, chunk after chunk, equal those of the long call."""

    graph: Graph  # its variables are contexts
    layers: frozenset[str] = frozenset()  # the recurrent layers that run along time
    steps: Dim | None = None  # of a chunk; None if no layer depends on the other chunks


def check_axis(graph: Graph, axis: int) -> Tensor:
    """Check a user's `axis`, and return the input whose axes it counts."""
    x = main_input(graph.inputs)
    if x is None or isinstance(axis, bool | float) or axis not in range(-x.rank, x.rank):
        shape = f"input {x.name!r} has {x.rank} axes" if x else "the model has no input"
        raise InputError(f"axis is {axis!r}, but {shape}")
    return x


def chunked(graph: Graph, axis: int | None, watched: int, winograd: bool) -> Chunked:
    """Convert a graph along an axis of its main input, or find that axis. See `plan`."""
    visible = dataclasses.replace(graph, outputs=graph.outputs[watched:])
    groups = axis_groups(visible)
    if axis is not None:
        x = check_axis(graph, axis)
        if x.shape[axis] == 1:
            return _by_frames(graph, watched)
        return _along(graph, group_of(groups, x, axis % x.rank), watched, winograd)
    likely = candidates(groups)
    if _takes_frames(visible, likely):
        return _by_frames(graph, watched)
    streams, errors = {}, {}
    for group in likely:
        try:
            streams[group] = _along(graph, group, watched, winograd)
        except UnsupportedError as error:
            errors[group] = error
    if streams:
        return streams[chosen(groups, list(streams), list(errors))]
    if errors:
        raise errors[max(errors, key=lambda group: (group.recurrent, group.main.is_free))]
    # No layer works along any axis. Each chunk stands alone, unless the graph hides something.
    inner = [group for group in groups if group.main.axis and not group.features]
    for main in (group.main for group in inner):
        if not main.is_free and main.axis < main.input.rank - 1:
            _check_not_traced(graph, main.input, main.axis)
    conditions = (node.layer.condition for node in graph.nodes if isinstance(node.layer, Require))
    guarded = {symbol for condition in conditions for symbol in dims.symbols(condition)}
    for group in inner:  # a branch on the length may take another way in the long call
        if guarded & dims.symbols(group.main.length):
            return _along(graph, group, watched, winograd)
    for x in (x for x in graph.inputs if 1 in x.shape[1:-1]):
        raise UnsupportedError(
            f"no layer looks beyond the single step of input {x.name!r}. A cell that was exported "
            "for one step leaves no trace of its state: export several steps, or the state as "
            f"inputs and outputs. If there is no state, confirm it with axis={x.shape.index(1, 1)}"
        )
    return Chunked(graph)


def _along(graph: Graph, group: AxisGroup, watched: int, winograd: bool) -> Chunked:
    main, long_call = group.main, graph
    if not main.is_free:
        _check_not_traced(graph, main.input, main.axis)
        long_call = with_symbolic_steps(graph, group.usages)
    inputs = dict(zip(graph.inputs, long_call.inputs, strict=True))
    lengths = (inputs[usage.input].shape[usage.axis] for usage in group.usages)
    time = TimeDims(long_call, {symbol for n in lengths for symbol in dims.symbols(n)})
    chunk, layers = chunk_graph(long_call, time, watched, fixed=not main.is_free, winograd=winograd)
    return Chunked(chunk if chunk.variables else graph, layers, main.length)


def _by_frames(graph: Graph, watched: int) -> Chunked:
    if (x := check_axis(graph, 0)).rank > 2 and 1 in x.shape:
        _check_not_traced(graph, x, x.shape.index(1))
    chunk, layers = frames.frame_graph(graph, watched)
    return Chunked(chunk if chunk.variables else graph, layers, 1)


def _check_not_traced(graph: Graph, x: Tensor, axis: int) -> None:
    """Refuse a fixed axis of a source that has a long call of its own, which its graph hides."""
    if graph.calls.traced:
        raise UnsupportedError(
            f"the source's code fixes axis {axis} of input {x.name!r} at {x.shape[axis]}, so its "
            'result for more steps is unknown. If it works the same, read it with free="steps"'
        )


def _takes_frames(graph: Graph, likely: Sequence[AxisGroup]) -> bool:
    """Whether time is an axis of length 1, or no axis at all. Raises if another could be too."""
    across = frames.layers_across_frames(graph)
    stepping = {node for group in likely for usage in group.usages for node in usage.recurrent}
    if not across or not stepping.isdisjoint(across):
        return False
    if any(group.main.unrolled or (group.main.is_free and group.recurrent) for group in likely):
        return False
    x = check_axis(graph, 0)
    unit = [axis for axis, n in enumerate(x.shape) if n == 1]
    if x.rank > 2 and not unit:
        return False
    # Without a recurrent layer of one step, the only sign is causal padding along a unit axis.
    if not frames.single_steps(graph) and (
        1 not in x.shape[1:] or (likely and not frames.is_causal(graph))
    ):
        return False
    if _has_one_way_sequence(graph):
        others = [group.main.axis for group in likely if group.recurrent]
        raise UnclearTimeError(x, sorted([*unit[-1:], *others]) if others else range(1, x.rank))
    return True


def _has_one_way_sequence(graph: Graph) -> bool:
    """Whether recurrent layers run forward over several steps, and none runs backward over them."""
    steps = [(each.steps, each.reverse) for each in recurrences(graph)]
    return any(n != 1 and (n, True) not in steps for n, _ in steps)
