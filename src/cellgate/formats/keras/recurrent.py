"""Keras's recurrent layers and their wrappers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ...arithmetic.functions import Activation
from ...errors import UnsupportedError
from ...graph.layers import Recurrent
from ...graph.tensor import BOOL, FLOAT32, INT32
from ...ops import cells, windows
from ...ops.pytrees import tree_leaves
from ...ops.reductions import cumulative_sum
from ...ops.values import Value, concat, where
from .layer_call import KerasCall, LayerWalker
from .loops import assign_state, scan_cell, state_variable
from .masks import mask_of, with_mask
from .package import builtin_name, is_builtin, kind_of, sublayers

_ACTIVATIONS = {
    **{n: Activation(n) for n in ("tanh", "sigmoid", "relu", "relu6", "softsign", "softplus")},
    "linear": Activation("identity"),
    "elu": Activation("elu", 1.0),
    "leaky_relu": Activation("leaky_relu", 0.2),
    "hard_tanh": Activation("relu_n1_to_1"),
}
_MERGES: dict[str, Callable[[Value, Value], Value]] = {
    "concat": lambda a, b: concat([a, b], -1),
    "sum": lambda a, b: a + b,
    "mul": lambda a, b: a * b,
    "ave": lambda a, b: (a + b) * 0.5,
}


def _activation(call: KerasCall, function: Any) -> Activation | None:
    name = builtin_name(function)
    if name == "hard_sigmoid":
        return Activation(name, call.walker.keras.hard_sigmoid_slope, 0.5)
    return _ACTIVATIONS.get(name)


def _layer(call: KerasCall, cell: Any, **options: Any) -> Recurrent | None:
    """Our recurrent layer for a cell, or None for a custom cell or an activation that ours lack."""
    kind = kind_of(cell)
    if kind not in ("LSTMCell", "GRUCell", "SimpleRNNCell"):
        return None
    options["activation"] = _activation(call, cell.activation)
    if kind != "SimpleRNNCell":
        options["gate_activation"] = _activation(call, cell.recurrent_activation)
    if None in options.values():
        return None
    w, u, bias = map(call.walker.keras.array, (cell.kernel, cell.recurrent_kernel, cell.bias))
    biases = 1 + (kind == "GRUCell" and cell.reset_after)
    parts = np.zeros((biases, w.shape[1]), FLOAT32) if bias is None else bias.reshape(biases, -1)
    if kind == "GRUCell":
        return cells.gru(("update", "reset", "candidate"), w.T, u.T, *parts, **options)
    return (cells.lstm if kind == "LSTMCell" else cells.rnn)(w.T, u.T, *parts, **options)


def _custom_cell(
    call: KerasCall, rnn: Any, cell: Any, x: Value, state: list[Any], mask: Value | None
) -> list[Value]:
    """Run a cell that has no layer of ours as a loop over its `call`."""

    def step(inner: LayerWalker, frame: Value, before: list[Value]) -> Any:
        return inner.expand(cell, cell.call, frame, before)

    shapes = [(x.shape[0], n) for n in tree_leaves(cell.state_size)]
    return scan_cell(call, rnn, step, x, mask, shapes, state)


def _convolutional(call: KerasCall, inputs: Any) -> Any:
    """ConvLSTM. The inputs of all steps are convolved at once, before the loop."""
    rnn, cell, (x, *state) = call.layer, call.layer.cell, tree_leaves(inputs)
    state = tree_leaves(call.arguments.get("initial_state") or state or [None, None])
    if channels_first := cell.data_format == "channels_first":
        x, state = x.move_axis(2, -1), [part and part.move_axis(1, -1) for part in state]
    w, u, bias = map(call.walker.keras.array, (cell.kernel, cell.recurrent_kernel, cell.bias))
    w, u, images = np.moveaxis(w, -1, 0), np.moveaxis(u, -1, 0), x.cast(FLOAT32).merge(0, 1)
    sums = windows.conv(images, w, bias, cell.strides, cell.dilation_rate, cell.padding)

    def step(inner: LayerWalker, frame: Value, before: list[Value]) -> list[Value]:
        total = frame + windows.conv(before[0], u, None, 1, 1, "same")
        i, f, new, o = (total.take_run(-1, k * cell.filters, cell.filters) for k in range(4))
        i, f, o = (inner.activate(cell.recurrent_activation, gate) for gate in (i, f, o))
        c = f * before[1] + i * inner.activate(cell.activation, new)
        h = o * inner.activate(cell.activation, c)
        return [h, h, c]

    shapes = [(x.shape[0], *sums.shape[1:-1], cell.filters)] * 2
    frames, mask = sums.reshape((*x.shape[:2], *sums.shape[1:])), call.mask and call.mask.cast(BOOL)
    y, *ends = scan_cell(call, rnn, step, frames, mask, shapes, state)
    if channels_first:
        y, ends = y.move_axis(-1, 2), [end.move_axis(-1, 1) for end in ends]
    y = y.flip([1] * rnn.go_backwards)
    output = y if rnn.return_sequences else y.take(1, -1) if mask else ends[0]
    return _layer_outputs(call, [output], ends)


def _initial_state(call: KerasCall, rnn: Any, x: Value) -> list[Value]:
    """The result of a user's `get_initial_state`, or [] if the layer starts from zeros."""
    methods = (getattr(part, "get_initial_state", None) for part in sublayers(rnn))
    if all(map(is_builtin, filter(None, methods))) or (rnn.stateful and not call.is_legacy):
        return []  # `reset_state` of Keras 3 writes zeros, whatever that method gives
    rows = np.zeros((2, 2, x.tensor.sizes[2]), FLOAT32) if call.is_legacy else 2
    parts = list(map(call.walker.keras.array, tree_leaves(rnn.get_initial_state(rows))))
    if not any(part.any() for part in parts):
        return []
    if not all(np.array_equal(part[:1], part[1:]) for part in parts):
        raise UnsupportedError("its initial state is random, or differs from row to row")
    return [x.lift(part[:1]).broadcast_to((x.shape[0], *part.shape[1:])) for part in parts]


def _direction(call: KerasCall, rnn: Any, x: Value, given: list[Value], flip: bool) -> list[Value]:
    """Run one RNN, and return its output followed by its final state.

    `flip` reverses the output sequence, as `Bidirectional` does for its backward layer.
    """
    time_major = getattr(rnn, "time_major", False)  # tf-keras has this
    mask = call.mask and call.mask.cast(BOOL)
    if given and not call.is_legacy and not call.arguments.get("mask"):
        mask = None  # Keras 3 passes a mask on by itself only to a call of one tensor argument
    if time_major:
        x, mask = x.swap_axes(0, 1), mask and mask.swap_axes(0, 1)
    given, kept = given or _initial_state(call, rnn, x), []
    if given and rnn.stateful and call.is_legacy:
        # tf-keras takes the given state only while the layer's own is all zeros.
        kept = [state_variable(x, (x.shape[0], *part.shape[1:])) for part in given]
        used = concat([part.cast(BOOL) for part in kept], 1).reduce("max", (0, 1))
        given = [where(used, own, part) for own, part in zip(kept, given, strict=True)]
    hold, ends = bool(mask) and not rnn.zero_output_for_mask, list[Value]()
    last = 0 if rnn.go_backwards else -1
    for cell in rnn.cell.cells if kind_of(rnn.cell) == "StackedRNNCells" else [rnn.cell]:
        count = len(tree_leaves(cell.state_size))
        state: list[Any] = given[len(ends) : len(ends) + count] if given else [None] * count
        stateful = bool(rnn.stateful) and not kept
        options = {"reverse": rnn.go_backwards, "hold_output": hold, "stateful": stateful}
        if layer := _layer(call, cell, **options):
            x, *end = x.feed(layer, *state, mask, name=rnn.name)
        else:
            x, *end = _custom_cell(call, rnn, cell, x, state, mask)
        final = end[0] if layer and (hold or not mask) else x.take(1, last)
        ends += end
    for read, last_value in zip(kept, ends, strict=False):
        assign_state(rnn, read, last_value)
    if mask and hold and (given or rnn.stateful):
        # Before a row's first unmasked step, Keras's output is zero whatever the state.
        seen = cumulative_sum(mask.cast(INT32), 1, reverse=rnn.go_backwards)
        x, final = (
            where(seen.unsqueeze(2), x, 0.0),
            where(seen.take(1, last).unsqueeze(1), final, 0.0),
        )
    if not rnn.return_sequences:
        return [final, *ends]
    y = x.flip([1] * (rnn.go_backwards != flip))
    return [y.swap_axes(0, 1) if time_major else y, *ends]


def _inputs(call: KerasCall, inputs: Any) -> tuple[Value, list[Value]]:
    x, *state = tree_leaves(inputs)
    if x.rank != 3 or call.arguments.get("constants"):
        raise UnsupportedError("constants, or an input that is not [batch, steps, features]")
    given = call.arguments.get("initial_state")
    return x.cast(FLOAT32), state if given is None else tree_leaves(given)


def _layer_outputs(call: KerasCall, outputs: list[Value], ends: list[Value]) -> Any:
    outputs = [with_mask(y, call.mask if call.layer.return_sequences else None) for y in outputs]
    outputs += ends if call.layer.return_state else []
    return outputs[0] if len(outputs) == 1 else outputs


def _rnn(call: KerasCall, inputs: Any) -> Any:
    y, *ends = _direction(call, call.layer, *_inputs(call, inputs), flip=False)
    return _layer_outputs(call, [y], ends)


def _bidirectional(call: KerasCall, inputs: Any) -> Any:
    layer, (x, state) = call.layer, _inputs(call, inputs)
    half = len(state) // 2
    a, *first = _direction(call, layer.forward_layer, x, state[:half], flip=False)
    b, *second = _direction(call, layer.backward_layer, x, state[half:], flip=True)
    merged = [_MERGES[layer.merge_mode](a, b)] if layer.merge_mode else [a, b]
    return _layer_outputs(call, merged, first + second)


def _cell(call: KerasCall, x: Value) -> Any:
    layer = _layer(call, call.layer)
    if layer is None:
        return call.walker.expand(call.layer, call.layer.call, x, call.arguments["states"])
    _, *end = x.feed(layer, *tree_leaves(call.arguments["states"]), name=call.layer.name)
    return [end[0], end]


def _time_distributed(call: KerasCall, x: Value) -> Value:
    inner = call.layer.layer
    if kind_of(inner) == "Dense":  # it works on the last axis anyway
        return with_mask(call.walker.call(inner, x), call.mask)
    mask = call.mask.merge(0, 1) if call.mask and call.mask.rank > 2 else None
    y = call.walker.call(inner, with_mask(x.merge(0, 1), mask))
    own = mask_of(y) if call.is_legacy else None
    if own:
        mask = own.reshape((*x.shape[:2], *own.shape[1:]))
    elif call.is_legacy and call.mask:
        mask = call.mask.reduce("max", range(2, call.mask.rank))
    else:
        mask = call.mask
    return with_mask(y.reshape((*x.shape[:2], *y.shape[1:])), mask)


# These set the masks of their outputs.
RECURRENT: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("RNN", "LSTM", "GRU", "SimpleRNN"), _rnn),
    **dict.fromkeys(("LSTMCell", "GRUCell", "SimpleRNNCell"), _cell),
    **dict.fromkeys(("ConvLSTM1D", "ConvLSTM2D", "ConvLSTM3D"), _convolutional),
    "Bidirectional": _bidirectional,
    "TimeDistributed": _time_distributed,
}
