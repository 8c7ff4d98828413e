"""Keeps an integer LSTM's gates right where their input term saturates.

The integer LSTM computes sat(Wx + b) + Rh, where sat clips to ±8. If Wx + b is 12 and Rh is -9,
the gate sees -1 where it should see 3. Two remedies are tried on each row that this harms:

- Move the clip. Part of the bias would be better on the recurrent side, which has none. But a
  trained layer often has a direction v in which h hardly varies, so that v·h ≈ 1. Adding d to the
  bias and taking d * v from the row of R leaves the sum almost as it was.
- Shrink the whole row. The gate turns more gently, but at the right place.
"""

from __future__ import annotations

import numpy as np

from ...graph import Array, Tensor
from ...graph.layers import Gate, Lstm
from .recipe import with_gates

_LIMIT = 8.0
_MOVES = np.arange(-8, 8.5, 0.5, dtype=np.float32)
_SHRINKS = np.geomspace(1, 0.25, 9, dtype=np.float32)
_RIDGE = 0.01  # keeps v short, so that R stays small and rounding h stays harmless
_NEGLIGIBLE = 1e-5  # as a gate's squared error
_LEAST_GAIN = 2.0  # by which a row's error has to fall for the row to be changed


def desaturated(layer: Lstm, rows: Array) -> Lstm:
    """The layer with the harmed rows changed. `rows` are x and the h before it, side by side.

    Layer norm has no such clip, and a peephole term is not modelled, so such layers stay as is.
    """
    if layer.forget_gate.norm or layer.forget_gate.peephole:
        return layer
    x, h = np.split(rows.astype(np.float32), [layer.input_size], 1)
    squares = h.T.astype(np.float64) @ h / len(h)
    steady = np.linalg.solve(squares + _RIDGE * np.eye(layer.output_size), h.mean(0))
    gates = {
        name: _desaturated_gate(
            gate, 1.0 if name == "cell" else 0.5, x, h, steady.astype(np.float32)
        )
        for name, gate in layer.gates.items()
    }
    return with_gates(layer, gates)


def _desaturated_gate(gate: Gate, slope: float, x: Array, h: Array, steady: Array) -> Gate:
    """The gate's function is tanh(slope * sum), but for a scale and an offset."""
    weights, recurrent, bias = gate.input.real(), gate.recurrent.real(), gate.bias.real()
    first, second, one = weights @ x.T + bias[:, None], recurrent @ h.T, h @ steady
    exact = np.tanh(slope * (first + second))

    def error(cells: Array | slice, move: float = 0.0, shrink: float = 1.0) -> Array:
        clipped = np.clip(shrink * (first[cells] + move), -_LIMIT, _LIMIT)
        found = np.tanh(slope * (clipped + shrink * (second[cells] - move * one)))
        # Fourth powers, since a gate that is seldom flipped does more harm than one often nudged.
        squares: Array = np.sqrt(np.mean(np.square(np.square(found - exact[cells])), 1))
        return squares

    least = error(slice(None)) / _LEAST_GAIN
    if (least < _NEGLIGIBLE).all():
        return gate
    moves, shrinks = np.zeros_like(bias), np.ones_like(bias)
    for shrink in _SHRINKS.tolist():
        # A row that is shrunk errs by about this much, so better ones need no more trials.
        (cells,) = np.nonzero(least > max(_NEGLIGIBLE, 0.02 * (1 - shrink) ** 2))
        for move in _MOVES.tolist():
            errors = error(cells, move, shrink)
            better = cells[errors < least[cells]]
            least[cells] = np.minimum(least[cells], errors)
            moves[better], shrinks[better] = move, shrink
    recurrent = (recurrent - np.outer(moves, steady)) * shrinks[:, None]
    return gate.replace(
        input=Tensor.of(weights * shrinks[:, None]),
        recurrent=Tensor.of(recurrent),
        bias=Tensor.of((bias + moves) * shrinks),
    )
