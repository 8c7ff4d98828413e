"""A Keras RNN around a custom cell, as a `Scan`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...errors import UnsupportedError
from ...graph import Shape, Tensor, Variable
from ...graph.tensor import FLOAT32
from ...ops.control_flow.sequence_loop import SequenceLoop
from ...ops.control_flow.trip import Trip
from ...ops.pytrees import tree_leaves
from ...ops.values import Value, where
from .layer_call import KerasCall, LayerWalker
from .package import cast

# Takes the body's walker, one step's input and the state. Returns the output and the new state.
CellStep = Callable[[LayerWalker, Value, list[Value]], Any]


def scan_cell(
    call: KerasCall,
    rnn: Any,
    step: CellStep,
    x: Value,
    mask: Value | None,
    shapes: Sequence[Shape],
    given: Sequence[Value | None],
) -> list[Value]:
    """Run a cell along axis 1. Returns the outputs, in the input's order, and the final state.

    A part of the state that is not `given` starts from zeros, or in a stateful layer from where the
    last call ended.
    """
    kept = {
        i: state_variable(x, shape)
        for i, shape in enumerate(shapes)
        if rnn.stateful and not given[i]
    }
    zero = cast(x.lift(0.0), rnn.compute_dtype or "float32", explicit=False)
    starts = [given[i] or kept.get(i) or zero.broadcast_to(shape) for i, shape in enumerate(shapes)]
    sequences = [v.swap_axes(0, 1).flip([0] * rnn.go_backwards) for v in (x, mask) if v]
    inner = call.walker.nested()
    loop = SequenceLoop(
        Trip(x.builder, inner.builder),
        [start.tensor for start in starts],
        [sequence.tensor for sequence in sequences],
    )
    before = [Value(inner.builder, part) for part in loop.state]
    frame, *valid = (Value(inner.builder, item) for item in loop.items)
    y, *after = tree_leaves(step(inner, frame, list(before)))
    if len(after) != len(before):
        raise UnsupportedError("the cell has several outputs")
    if mask:

        def select(new: Value, old: Value | float) -> Value:
            return where(valid[0].reshape((y.shape[0], *[1] * (new.rank - 1))), new, old)

        after = list(map(select, after, before))
        if rnn.zero_output_for_mask:
            y = select(y, 0.0)
        else:  # a masked step repeats the last output, so that is carried too
            last = y.lift(loop.carry(x.lift(np.float32(0)).broadcast_to(y.shape).tensor))
            after.append(y := select(y, last))
    *ends, outputs = map(x.lift, loop.finish([part.tensor for part in (*after, y)], rnn.name))
    for i, read in kept.items():
        assign_state(rnn, read, ends[i])
    return [outputs.flip([0] * rnn.go_backwards).swap_axes(0, 1), *ends[: len(shapes)]]


def state_variable(x: Value, shape: Shape) -> Value:
    """A part of a stateful layer's state, as the last call left it."""
    if not all(isinstance(n, int) for n in shape):
        raise UnsupportedError("it is stateful, but its batch is not fixed")
    return Value(x.builder, Tensor(shape, FLOAT32))


def assign_state(rnn: Any, read: Value, end: Value) -> None:
    """Leave `end` in a `state_variable` for the next call."""
    variables, first = read.builder.variables, np.zeros(read.tensor.sizes, FLOAT32)
    variables.append(Variable(f"{rnn.name}.state {len(variables)}", read.tensor, end.tensor, first))
