"""The graph of one of PyTorch's recurrent modules, for each way in which it can be called."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..errors import InputError
from ..formats.torch.operators.recurrent import stacked, step
from ..graph import Graph, Tensor
from ..graph.tensor import INT64
from ..ops.builders.shapes import ShapeBuilder
from ..ops.values import Value


class CallForm(NamedTuple):
    """One form of call to a recurrent module."""

    kind: str
    rank: int  # of the input
    given_state: bool
    depth: int = 0  # 0 for a cell
    bidirectional: bool = False
    batch_first: bool = False
    lengths: bool = False


def module_graph(form: CallForm, weights: Sequence[Tensor]) -> Graph:
    """The graph of one recurrent module, from its input, state and lengths to its results."""
    builder, is_sequence = ShapeBuilder(), form.depth > 0
    batched = form.rank == 2 + is_sequence
    if not batched and form.rank != 1 + is_sequence:
        raise InputError(f"the input has {form.rank} axes")

    def declare(name: str, shape: list[Any], batch_axis: int) -> Value:
        shape[batch_axis:batch_axis] = ["batch"] * batched
        x = Value(builder, builder.input(name, shape))
        return x if batched else x.unsqueeze(batch_axis)

    rows, state_rows = int(is_sequence and not form.batch_first), int(is_sequence)
    (gates, inputs), (_, outputs) = weights[0].sizes, weights[1].sizes
    x = declare("input", ["steps"] * is_sequence + [inputs], rows)
    widths = {"h": outputs, "c": gates // 4} if form.kind == "lstm" else {"h": outputs}
    count = [form.depth * (1 + form.bidirectional)] * is_sequence
    state = [
        declare(name, [*count, width], state_rows) if form.given_state else None
        for name, width in widths.items()
    ]
    values = list(map(x.lift, weights))
    if is_sequence:
        lengths = x.lift(builder.input("lengths", ["batch"], INT64)) if form.lengths else None
        options = (form.depth, form.bidirectional, form.batch_first, lengths)
        y, *end = stacked(form.kind, x, state, values, *options)
        results = {"output": y if batched else y.squeeze(rows)}
    else:
        results, end = {}, step(form.kind, x, state, values)
    for name, part in zip(widths, end, strict=True):
        results[f"{name}_n"] = part if batched else part.squeeze(state_rows)
    return builder.graph([y.tensor for y in results.values()], list(results))
