"""Keeps an integer LSTM's gates right where their input term saturates.

The integer LSTM computes sat(Wx + b) + Rh, where sat clips to ±8. If Wx + b is 12 and Rh is -9,
the gate sees -1 where it should see 3. Part of the bias would be better on the recurrent side,
which has none. But a trained layer often has a direction v in which h hardly varies, so that
v·h ≈ 1. Adding d to a cell's bias and taking d * v from its row of R then leaves the sum almost as
it was, and moves the clip by d.
"""

from __future__ import annotations

import numpy as np

from ..graph import Array, Tensor
from ..graph.layers import Gate, Lstm

_LIMIT = 8.0
_MOVES = np.arange(-8, 8.5, 0.5, dtype=np.float32)
RIDGE = [0.01]  # keeps v short, so that R stays small and rounding h stays harmless
_NEGLIGIBLE = 1e-6  # in a gate's mean squared error
_LEAST_GAIN = 2.0


def slope(name: str) -> float:
    """A gate is slope * tanh(slope * sum), but for a constant."""
    return 1.0 if name == "cell" else 0.5


def with_shared_bias(layer: Lstm, rows: Array) -> Lstm:
    """`rows` are x and the h before it, side by side. Layer norm has no such clip."""
    if layer.forget_gate.norm or layer.forget_gate.peephole:
        return layer
    x, h = np.split(rows.astype(np.float32), [layer.input_size], 1)
    squares = h.T.astype(np.float64) @ h / len(h)
    steady = np.linalg.solve(squares + RIDGE[0] * np.eye(layer.output_size), h.mean(0))
    steady = steady.astype(np.float32)
    changes = {
        f"{name}_gate": _moved(gate, slope(name), x, h, steady)
        for name, gate in layer.gates.items()
    }
    return layer.replace(**changes)


def _moved(gate: Gate, slope: float, x: Array, h: Array, steady: Array) -> Gate:
    first, second = x @ gate.input.real().T + gate.bias.real(), h @ gate.recurrent.real().T
    exact, one = np.tanh(slope * (first + second)), (h @ steady)[:, None]

    def error(move: float, cells: Array | slice) -> Array:
        total = np.clip(first[:, cells] + move, -_LIMIT, _LIMIT) + second[:, cells] - move * one
        found: Array = np.mean((np.tanh(slope * total) - exact[:, cells]) ** 2, 0)
        return found

    before = error(0.0, slice(None))
    (harmed,) = np.nonzero(before > _NEGLIGIBLE)
    if not len(harmed):
        return gate
    errors = np.array([error(move, harmed) for move in _MOVES])
    moves = np.zeros(len(before), np.float32)
    moves[harmed] = _MOVES[errors.argmin(0)] * (errors.min(0) * _LEAST_GAIN < before[harmed])
    return gate.replace(
        bias=Tensor.of(gate.bias.real() + moves),
        recurrent=Tensor.of(gate.recurrent.real() - np.outer(moves, steady)),
    )
