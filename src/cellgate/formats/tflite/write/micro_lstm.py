"""Writes one step of TFLite Micro's integer LSTM as plain operators, with the fused one's bits.

On a CMSIS-NN build the fused operator starts from zero at every call, and never writes its state
out. A layer that needs either is written with operators on which all builds agree.

The int8 layer rescales int32 sums to int16, which no single operator does on such a build: its
16x8 products round with a 15-bit multiplier. So they run at a multiplier of 1, on digits of the
input that are too small to overflow int16. The digits' sums are then put together in int32, and
QUANTIZE rescales them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from ....arithmetic.fixed_point import quantize_multiplier
from ....graph import Quantization, Tensor, compose
from ....graph.layers import Conv, Dense, Elementwise, Gather, Lstm
from ....graph.tensor import INT8, INT16, INT32, INT64
from .emitter import Emitter, PendingOperator, number

_UNIT, _Q12, _Q15 = Quantization(1.0), Quantization(2**-12), Quantization(2**-15)


def micro_step(w: Emitter, layer: Lstm, x: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    """h and c after one step on x [batch, inputs]."""

    def apply(function: str, output: Quantization | None, *operands: Tensor) -> Tensor:
        return w.one(Elementwise(function=function, output=output), *operands)

    (h, c), gates = state, layer.gates.values()
    products = _exact_products if x.dtype == INT8 else _wide_products
    inputs = products(w, x, [gate.input for gate in gates], [gate.bias for gate in gates])
    recurrent = products(w, h, [gate.recurrent for gate in gates], [None] * len(gates))
    opened = {
        name: apply("tanh" if name == "cell" else "sigmoid", _Q15, apply("add", _Q12, a, b))
        for name, a, b in zip(layer.gates, inputs, recurrent, strict=True)
    }
    kept = apply("multiply", c.quantization, opened["forget"], c)
    added = apply("multiply", c.quantization, opened["input"], opened["cell"])
    c = apply("add", c.quantization, kept, added)
    if layer.cell_clip > 0:
        limit = int(min(float(np.float32(min(layer.cell_clip, 2**17))) / c.scale, 2**15 - 1))
        c = w.op("MINIMUM", [c, number(limit, c)], c.like(c.shape))
        c = w.op("MAXIMUM", [c, number(-limit, c)], c.like(c.shape))
    wide = apply("multiply", Quantization(h.scale), opened["output"], apply("tanh", _Q15, c))
    return [w.convert(wide, h.dtype, h.quantization), c]


def _wide_products(
    w: Emitter, x: Tensor, matrices: Sequence[Tensor], biases: Sequence[Tensor | None]
) -> list[Tensor]:
    """The gate products of an int16 layer, in Q3.12.

    They are convolutions, since that kernel computes its multiplier in double and the dense one
    does not.
    """
    image = compose.reshape(w, x, (1, 1, *x.shape))
    window = {"strides": (1, 1), "dilations": (1, 1), "padding": ((0, 0), (0, 0))}
    results = []
    for matrix, bias in zip(matrices, biases, strict=True):
        weights = Tensor.of(matrix.array[:, None, None], Quantization(matrix.scale))
        y = w.one(Conv(weights=weights, bias=bias, output=_Q12, **window), image)  # type: ignore[arg-type]
        results.append(compose.reshape(w, y, y.shape[2:]))
    return results


def _exact_products(
    w: Emitter, x: Tensor, matrices: Sequence[Tensor], biases: Sequence[Tensor | None]
) -> list[Tensor]:
    """The gate products of an int8 layer: each matrix times x, plus its bias, in Q3.12."""
    weights = np.concatenate([matrix.array for matrix in matrices]).astype(INT64)
    bits = _digit_bits(w, int(np.abs(weights).sum(1).max()))
    count, batch, largest = math.ceil(8 / bits), x.sizes[0], 2**bits - 1
    table = np.arange(256) >> bits * np.arange(count)[:, None] & largest
    places = compose.apply(w, "add", w.op("CAST", [x], Tensor(x.shape, INT32)), 128)
    digits = w.one(Gather(axis=1, from_end=False), Tensor.of(table.astype(INT8), _UNIT), places)
    digits = w.convert(compose.reshape(w, digits, (count * batch, -1)), INT16, _UNIT)

    # A digit is never negative, so this offset centres a row's sums in the range of int16.
    offsets = np.split(-(weights.sum(1) * largest // 2), len(matrices))
    parts = [
        w.one(Dense(weights=Tensor.of(m.array, _UNIT), bias=Tensor.of(b), output=_UNIT), digits)
        for m, b in zip(matrices, offsets, strict=True)
    ]
    joined = compose.concat(w, parts, 1)
    sums = w.op("CAST", [joined], Tensor(joined.shape, INT32))
    total = compose.take_run(w, sums, 0, 0, batch)
    for i in range(1, count):
        part = compose.take_run(w, sums, 0, i * batch, batch)
        total = compose.apply(w, "add", total, compose.apply(w, "multiply", part, 1 << bits * i))
    bias = np.concatenate([b.array if b else np.zeros(len(offsets[0]), INT64) for b in biases])
    bias = bias - weights.sum(1) * (128 + x.zero_point)
    bias -= np.concatenate(offsets) * sum(1 << bits * i for i in range(count))
    total = compose.apply(w, "add", total, Tensor.of(bias.astype(INT32)))
    cells = len(offsets[0])
    return [
        _rescaled(w, compose.take_run(w, total, 1, i * cells, cells), x.scale * m.scale * 2**12)
        for i, m in enumerate(matrices)
    ]


def _digit_bits(w: Emitter, row_sum: int) -> int:
    """The widest digits whose products with a row of this total magnitude span at most 16 bits."""
    for bits in (4, 3, 2, 1):
        if (2**bits - 1) * row_sum < 2**16 - 1:
            return bits
    raise w.lacks("form of so wide an integer LSTM that keeps its state on a CMSIS-NN build")


def _rescaled(w: Emitter, sums: Tensor, multiplier: float) -> Tensor:
    """QUANTIZE divides two float32 scales, so it gets a pair whose ratio has the same 31 bits."""
    fraction, exponent = math.frexp(multiplier)
    ratio = Fraction(math.floor(fraction * 2**31 + 0.5), 2**31).limit_denominator(2**24)
    source = math.ldexp(ratio.numerator, exponent)
    if quantize_multiplier(source / ratio.denominator) != quantize_multiplier(multiplier):
        raise w.lacks(f"exact rescaling by {multiplier} outside its fused LSTM")
    labelled = w.copy(sums, Tensor(sums.shape, INT32, Quantization(source)))
    narrow = Tensor(sums.shape, INT16, Quantization(float(ratio.denominator)))
    w.operators.append(PendingOperator("QUANTIZE", [labelled], [narrow]))
    # Vela refuses a whole file in which RESHAPE changes a scale, but lets CAST do so.
    return w.op("CAST", [narrow], Tensor(sums.shape, INT16, _Q12))
