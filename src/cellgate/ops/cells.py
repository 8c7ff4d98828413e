"""Builds recurrent layers from stacked matrices, which hold the weights of all their gates.

The matrices are [gates * cells, inputs] and [gates * cells, outputs], as arrays or as constant
tensors, which may be quantized. An `order` names the gate of each block of rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from ..graph import Array, Quantization, Tensor
from ..graph.layers import Gate, Gru, Lstm, Rnn

Stacked: TypeAlias = Array | Tensor
LSTM_ORDER = ("input", "forget", "cell", "output")  # in PyTorch and in Keras


def split_gates(
    order: Sequence[str], weights: Stacked, recurrent: Stacked, bias: Array
) -> dict[str, Gate]:
    """The gates by name. The two matrices stay int8 only if both are."""
    matrices = [x if isinstance(x, Tensor) else Tensor.of(x) for x in (weights, recurrent)]
    if matrices[0].dtype != matrices[1].dtype:
        matrices = [Tensor.of(x.real()) for x in matrices]
    blocks = (_blocks(rows, len(order)) for rows in (*matrices, Tensor.of(bias)))
    return {
        name: Gate(input=w, recurrent=r, bias=offsets)
        for name, w, r, offsets in zip(order, *blocks, strict=True)
    }


def _blocks(rows: Tensor, count: int) -> list[Tensor]:
    parts = np.split(rows.array, count)
    if rows.quantization is None or not isinstance(rows.quantization.scale, tuple):
        return [Tensor.of(part, rows.quantization) for part in parts]
    scales = np.split(rows.quantization.scales, count)
    return [Tensor.of(p, Quantization(tuple(s))) for p, s in zip(parts, scales, strict=True)]


def lstm(weights: Stacked, recurrent: Stacked, bias: Array, **options: Any) -> Lstm:
    return Lstm.from_gates(split_gates(LSTM_ORDER, weights, recurrent, bias), **options)


def gru(
    order: Sequence[str],
    weights: Stacked,
    recurrent: Stacked,
    bias: Array,
    recurrent_bias: Array | None = None,
    **options: Any,
) -> Gru:
    """The candidate comes last in `order`.

    With `recurrent_bias`, the reset gate follows the product.
    """
    if recurrent_bias is not None:
        cells = len(bias) // 3
        bias = bias + np.pad(recurrent_bias[:-cells], (0, cells))
        options["candidate_bias"] = Tensor.of(recurrent_bias[-cells:])
    for name, gate in split_gates(order, weights, recurrent, bias).items():
        options[f"{name}_gate"] = gate
    return Gru(**options)


def rnn(weights: Stacked, recurrent: Stacked, bias: Array, **options: Any) -> Rnn:
    (gate,) = split_gates(["candidate"], weights, recurrent, bias).values()
    return Rnn(candidate_gate=gate, **options)
