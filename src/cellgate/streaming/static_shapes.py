"""A stream whose every call has the same shapes, as saved files and exports need.

After an unpadded window, a stream's first chunks complete fewer steps than later ones. Here those
chunks are filled up at the front with values that mean nothing, and their total number is the
*delay* of a tensor. They must not reach any state, so a padded window sees its padding in their
place, and a recurrent layer is set to its initial state just before its first real step.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ..errors import UnsupportedError
from ..graph import (
    Array,
    Graph,
    GraphBuilder,
    Node,
    Quantization,
    Tensor,
    Variable,
    binding,
    compose,
    dims,
    rewrite,
)
from ..graph.layers import Concat, Conv, Elementwise, Pool, Recurrent, Slice
from ..graph.tensor import BOOL, INT8
from ..passes.axes.recurrences import Recurrence
from ..passes.editing import ancestors
from ..passes.folding import FoldingBuilder
from .chunking.contexts import Context, select
from .stream_plan import StreamPlan

_FLAG = Quantization(1.0)  # every runtime can keep and reset int8 variables, but not bools


def with_static_shapes(
    plan: StreamPlan, lengths: Mapping[str, int]
) -> tuple[Graph, tuple[int, ...]]:
    """Return the graph of one call, which keeps its own state, and the warm-up of each output."""
    *early, settled = _lengths_by_call(plan.graph, lengths)

    def delay(x: Tensor) -> int:
        missing = (
            dims.substitute(n, settled) - dims.substitute(n, k) for k in early for n in x.shape
        )
        return dims.known(dims.total(missing))

    def warm_up(y: Tensor) -> int:
        if any(s.name not in lengths for n in y.shape for s in dims.symbols(n)):
            return delay(y)  # its steps depend on a context
        # An output without a time axis has a result once every window before it is full.
        before = ancestors([y], plan.graph.producers)
        sizes = [node.outputs[0].size for node in before if isinstance(node.layer, Conv | Pool)]
        return sum(any(dims.substitute(n, k) == 0 for n in sizes) for k in early)

    delays = {node.name: [delay(x) for x in node.operands] for node in plan.graph.nodes if early}
    _check_no_extra_steps(plan.graph, delay)
    graph = binding.bind(plan.graph, settled, FoldingBuilder())
    empty = {v.read for v in graph.variables if plan.steps is not None and v.read.size == 0}
    padded = {  # the contexts that start with padding
        v.read: v
        for v, old in zip(graph.variables, plan.graph.variables, strict=True)
        if isinstance(old, Context) and 0 not in old.first_shape
    }

    def rule(
        b: GraphBuilder, node: Node, inputs: Sequence[Tensor | None]
    ) -> Sequence[Tensor] | None:
        layer, own_delays = node.layer, delays.get(node.name, [0, 0])
        if recurrence := Recurrence.of(dataclasses.replace(node, inputs=tuple(inputs))):
            return _add_recurrence(b, recurrence, plan.layers.get(node.name, ()), max(own_delays))
        if not isinstance(layer, Concat):
            return None
        if (v := padded.get(node.operands[0])) and own_delays[1]:
            context, x = filter(None, inputs)
            real = _after_delay(b, v.name, own_delays[1], x.sizes[layer.axis])
            real = compose.reshape(b, real, (-1, *[1] * (x.rank - 1 - layer.axis)))
            x = select(b, real, x, Tensor.of(v.initial.reshape(1), x.quantization))
            return [x] if v.read in empty else b.add(layer, context, x, name=node.name)
        if node.operands[0] in empty:
            return list(filter(None, inputs[1:]))
        return None

    kept = (v for v in graph.variables if v.read not in empty)
    variables = tuple(Variable(v.name, v.read, v.written, v.initial) for v in kept)
    graph = rewrite(dataclasses.replace(graph, variables=variables), rule)
    return graph, tuple(map(warm_up, plan.graph.outputs))


def _lengths_by_call(graph: Graph, lengths: Mapping[str, int]) -> list[dict[str, int]]:
    """Return the lengths of inputs and contexts in each call, until they no longer change."""
    axes = [
        (v, repr(n), first, after)
        for v in graph.variables
        if isinstance(v, Context)
        for n, first, after in zip(v.read.shape, v.first_shape, v.written.shape, strict=True)
        if n != first
    ]
    calls = [{**lengths, **{name: dims.known(first) for _, name, first, _ in axes}}]
    while True:
        now = calls[-1]
        then = now | {name: dims.known(dims.substitute(n, now)) for _, name, _, n in axes}
        changing = [v for v, name, _, _ in axes if then[name] != now[name]]
        if not changing:
            return calls
        for v in changing:
            if v.role == "padding":
                raise UnsupportedError(
                    f"layer {v.layer!r} leaves its padding out of a mean, so its first calls "
                    "differ from later ones"
                )
            if then in calls:
                raise UnsupportedError(
                    f"layer {v.layer!r} has a stride that does not divide the steps of a call, so "
                    "calls would give different numbers of steps; give shapes= a multiple of it"
                )
        calls.append(then)


def _check_no_extra_steps(graph: Graph, delay: Callable[[Tensor], int]) -> None:
    """Refuse padding that no window uses up, which makes the first call longer than the rest."""
    for node in graph.nodes:
        moves = isinstance(node.layer, Concat | Slice)  # as those that maintain a context do
        checked = [y for y in node.outputs if y in graph.outputs] if moves else node.operands
        if any(delay(x) < 0 for x in checked):
            raise UnsupportedError(
                f"layer {node.name!r} sees padding at the start of the sequence as further steps, "
                "so its first call would be longer than later ones"
            )


def _add_recurrence(
    b: GraphBuilder, recurrence: Recurrence, carried: Sequence[int], delay: int
) -> Sequence[Tensor]:
    """Add a recurrent layer or a loop whose `carried` states go on from call to call.

    A layer that starts from constants without delay becomes stateful. Any other keeps its state in
    variables, and is split in two if its first real step falls in the middle of a call.
    """
    node, layer, starts = recurrence.node, recurrence.node.layer, recurrence.starts
    initial = {
        i: starts[i] or Tensor.of(_zero(end), end.quantization)
        for i, end in enumerate(recurrence.ends)
        if i in carried
    }
    needs_reset = bool(carried) and (delay > 0 or any(x.data is None for x in initial.values()))
    if isinstance(layer, Recurrent):
        layer = layer.replace(stateful=bool(carried) and not needs_reset)
        if not needs_reset:
            return b.add(layer, *node.inputs, name=node.name)
        if delay and (valid := layer.operands(node.inputs)[-1]) and valid.dtype != BOOL:
            raise UnsupportedError(f"layer {node.name!r} takes lengths after an unpadded window")
        recurrence = dataclasses.replace(recurrence, node=dataclasses.replace(node, layer=layer))
    steps = dims.known(recurrence.steps)
    idle_calls, split = divmod(delay, steps) if carried else (0, 0)
    reads = {i: recurrence.ends[i].like(recurrence.ends[i].shape) for i in carried}
    state, runs = [reads.get(i, start) for i, start in enumerate(starts)], []
    if split:
        runs.append(recurrence.add_run(b, state, 0, split))
        state = list(runs[0].ends)
    if needs_reset:
        started = _after_delay(b, node.name, idle_calls + 1, 1)
        state = [
            x and (select(b, started, x, initial[i]) if i in initial else x)
            for i, x in enumerate(state)
        ]
    runs.append(last := recurrence.add_run(b, state, split, steps - split))
    for i, read in reads.items():
        name = f"{node.name}.{recurrence.state_names[i]}"
        first = _zero(read) if needs_reset else initial[i].array
        b.variables.append(Variable(name, read, last.ends[i], first))
    axes = recurrence.axis_map[len(node.operands) :]
    parts = zip(*(run.node.outputs for run in runs), strict=True)
    return [
        ys[-1] if axis is None else compose.concat(b, ys, axis)
        for ys, axis in zip(parts, axes, strict=True)
    ]


def _zero(x: Tensor) -> Array:
    return np.full(1, x.zero_point, x.dtype)


def _after_delay(b: GraphBuilder, name: str, delay: int, count: int) -> Tensor:
    """Add a shift register of `count` bools a call. The first `delay` after a reset are false."""
    flags = Tensor((delay,), INT8, _FLAG)
    joined = compose.concat(b, [flags, Tensor.of(np.ones(count, INT8), _FLAG)], 0)
    rest = compose.take_run(b, joined, 0, count, delay)
    b.variables.append(Variable(f"{name}.started", flags, rest, np.zeros((), INT8)))
    zero = Tensor.of(np.zeros(1, INT8), _FLAG)
    return b.one(Elementwise(function="greater"), compose.take_run(b, joined, 0, 0, count), zero)
