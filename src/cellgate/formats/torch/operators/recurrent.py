"""The recurrent functions that `nn.LSTM` and its relatives call."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ....graph import Tensor
from ....graph.layers import Projection, Recurrent
from ....graph.tensor import FLOAT32
from ....ops import cells
from ....ops.values import Value, concat, stack
from .packed import PaddedSequence

KINDS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_GRU_ORDER = ("reset", "update", "candidate")

# A cell that is called at every step of a loop is one layer, and so is packed once.
_LAYERS: weakref.WeakKeyDictionary[Tensor, dict[Any, Recurrent]] = weakref.WeakKeyDictionary()


def _layer(kind: str, weights: Sequence[Value], **options: Any) -> Recurrent:
    """The layer for two weight matrices, which two biases and a projection may follow."""
    made = _LAYERS.setdefault(weights[0].tensor, {})
    key = (kind, *(w.tensor for w in weights[1:]), *options.items())
    if key not in made:
        arrays = [weight.array for weight in weights]  # raises unless they are constants
        w, u, rest = weights[0].tensor, weights[1].tensor, arrays[2:]
        if len(rest) % 2:
            options["projection"] = Projection(weights=Tensor.of(rest.pop()))
        bias, recurrent_bias = rest or np.zeros((2, w.sizes[0]), FLOAT32)
        if kind == "lstm":
            made[key] = cells.lstm(w, u, bias + recurrent_bias, **options)
        elif kind == "gru":
            made[key] = cells.gru(_GRU_ORDER, w, u, bias, recurrent_bias, **options)
        else:
            activation = kind.removeprefix("rnn_")
            made[key] = cells.rnn(w, u, bias + recurrent_bias, activation=activation, **options)
    return made[key]


def step(
    kind: str, x: Value, state: Sequence[Value | None], weights: Sequence[Value]
) -> list[Value]:
    """The state after one step of a cell."""
    return x.feed(_layer(kind, weights), *state)[1:]


def stacked(
    kind: str,
    x: Value,
    state: Sequence[Value | None],
    weights: Sequence[Value],
    depth: int,
    bidirectional: bool,
    batch_first: bool,
    lengths: Value | None = None,
) -> list[Value]:
    """Run all the layers and directions. Returns the output and the final state.

    Each part of the state is [layers * directions, batch, width].
    """
    directions = 1 + bidirectional
    count, ends = len(weights) // (depth * directions), []
    for level in range(depth):
        outputs = []
        for direction in range(directions):
            i = level * directions + direction
            own = weights[i * count : (i + 1) * count]
            layer = _layer(kind, own, time_major=not batch_first, reverse=bool(direction))
            y, *end = x.feed(layer, *(part and part.take(0, i) for part in state), lengths)
            outputs.append(y)
            ends.append(end)
        x = concat(outputs, -1)
    return [x, *(stack(parts, 0) for parts in zip(*ends, strict=True))]


def _parts(state: Value | Sequence[Value]) -> Sequence[Value]:
    return [state] if isinstance(state, Value) else state


def _sequence(kind: str, x: Value | PaddedSequence, *arguments: Any) -> list[Any]:
    if isinstance(x, Value):
        state, weights, _, depth, _, _, bidirectional, batch_first = arguments
        return stacked(kind, x, _parts(state), weights, depth, bidirectional, batch_first)
    _, state, weights, _, depth, _, _, bidirectional = arguments
    y, *end = stacked(
        kind, x.padded, _parts(state), weights, depth, bidirectional, False, x.lengths
    )
    return [PaddedSequence(y, x.lengths), *end]


def _cell(kind: str, x: Value, state: Any, *weights: Value | None) -> list[Value]:
    return step(kind, x, _parts(state), [w for w in weights if w is not None])


RECURRENT: dict[str, Callable[..., Any]] = {
    **{kind: functools.partial(_sequence, kind) for kind in KINDS},
    **{f"{kind}_cell": functools.partial(_cell, kind) for kind in KINDS},
}
