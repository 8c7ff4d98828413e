"""Writes elementwise functions and conversions."""

from __future__ import annotations

import math

import numpy as np

from ....graph import Node, Quantization, Tensor, compose
from ....graph.layers import (
    UNBOUNDED,
    Bounds,
    Convert,
    Elementwise,
    Gather,
    Layer,
    MatMul,
    OutputStage,
)
from ....graph.tensor import BOOL, FLOAT32, INT8, INT16, INT32
from ....lowering.conversions import levels
from ....ops.values import Value
from ..file import schema
from . import operator_support
from .emitter import Emitter, LayerWriter, number
from .layer_lanes import DECOMPOSITIONS, Traced, TracingLanes

_OPERATORS = {function: name for name, function in schema.FUNCTIONS.items()}
_FUSING = ("ADD", "SUB", "MUL", "DIV")
_COPYING = ("MINIMUM", "MAXIMUM", "SELECT_V2")  # right only if all scales agree
_IN_FLOAT = (*_COPYING, "FLOOR_DIV", "FLOOR_MOD")


def _fused_activation(y: Tensor, bounds: Bounds) -> int | None:
    """The code of a fused activation that clamps y as `bounds` do, if there is one."""

    def ends(interval: Bounds) -> tuple[float, ...]:
        return tuple(map(float, levels(y, interval)[1:3] if y.quantization else interval))

    return next((code for code, own in schema.BOUNDS.items() if ends(own) == ends(bounds)), None)


def clamped(w: Emitter, y: Tensor, bounds: Bounds) -> Tensor:
    if bounds == UNBOUNDED or y.dtype == BOOL:
        return y
    for name, own in schema.CLAMPS.items():
        if own == bounds and w.has(name, y.dtype):
            return w.op(name, [y], y.like(y.shape))
    span = np.iinfo(y.dtype) if y.dtype.kind != "f" else None
    lowest, highest = (span.min, span.max) if span else UNBOUNDED
    low, high = map(float, levels(y, bounds)[1:3] if y.quantization else bounds)
    if low > lowest:
        y = w.op("MAXIMUM", [y, number(min(low, highest), y)], y.like(y.shape))
    if high < highest:
        y = w.op("MINIMUM", [y, number(max(high, lowest), y)], y.like(y.shape))
    return y


def emit_with_activation(
    w: Emitter, name: str, inputs: list[Tensor | None], y: Tensor, bounds: Bounds, **options: object
) -> Tensor:
    """Emit an operator with `bounds` as its fused activation, or else with a clamp after it."""
    code = _fused_activation(y, bounds) if y.quantization or y.dtype == FLOAT32 else None
    w.op(name, inputs, y, activation=code or 0, **options)
    return clamped(w, y, bounds) if code is None else y


def _elementwise(w: Emitter, layer: Elementwise, node: Node) -> Tensor:
    inputs, y, function = list(node.operands), node.outputs[0], layer.function
    x, name = inputs[-1], _OPERATORS.get(function, function)
    if function == "identity":
        return clamped(w, w.convert(x, y.dtype, y.quantization), layer.bounds)
    if y.dtype == BOOL and (test := _against_infinity(w, function, *inputs)):
        return test
    if x.quantization and not _has_integer_kernel(w, name, inputs, y):
        return _without_integer_kernel(w, layer, name, inputs, y)
    if not x.quantization and not (w.has(name, x.dtype) and _plain_kernel(name, x)):
        return clamped(w, _without_kernel(w, function, inputs, y), layer.bounds)
    if name == "PRELU":
        inputs[0] = compose.broadcast_to(w, inputs[0], y.shape)
    if name in _FUSING:
        return emit_with_activation(w, name, [*inputs], y, layer.bounds, power_of_two=False)
    return clamped(w, w.op(name, inputs, y), layer.bounds)


def _against_infinity(w: Emitter, function: str, x: Tensor, *others: Tensor) -> Tensor | None:
    """Rewrite a comparison with infinity as one with the largest float, or return None.

    The runtimes' arithmetic clamps an infinity to the largest float.
    """
    bound = others[0].data if others and others[0].dtype == FLOAT32 else None
    if bound is None or bound.ndim or not np.isinf(bound):
        return None
    beyond, within = ("greater_equal", "less") if bound > 0 else ("less_equal", "greater")
    test = {"equal": beyond, beyond: beyond, within: within}.get(function)
    largest = math.copysign(np.finfo(FLOAT32).max, bound)
    return compose.apply(w, test, x, largest) if test else None


def _plain_kernel(name: str, x: Tensor) -> bool:
    """Whether the kernel computes what our layer does on unquantized operands.

    Kernels assume that 8-bit and 16-bit integers are quantized, unless they only copy. FLOOR_DIV
    divides floats in float64, whereas our layer floors the float32 quotient.
    """
    if x.dtype == FLOAT32:
        return name != "FLOOR_DIV"
    return x.dtype.kind not in "iu" or x.dtype.itemsize > 2 or name in (*_COPYING, "BITWISE_XOR")


def _without_kernel(w: Emitter, function: str, inputs: list[Tensor], y: Tensor) -> Tensor:
    """Write a function of unquantized operands in terms of other functions, or in a wider type."""
    x, lanes = inputs[-1], TracingLanes(w)
    values = [Traced(w, operand) for operand in inputs]
    if x.dtype == FLOAT32 and function in DECOMPOSITIONS:
        made: Value = DECOMPOSITIONS[function](lanes, *values)
    elif x.dtype == FLOAT32 and function == "pow" and (power := _small_power(inputs[1])):
        made = values[0] if power >= 1 else lanes.math("sqrt", values[0])
        for _ in range(int(power) - 1):
            made = made * values[0]
    elif x.dtype == BOOL and function == "xor":
        made = lanes.apply("not_equal", *values)
    elif function == "where" and x.dtype in (INT32, BOOL):
        test, yes, no = (lanes.cast(value, INT32) for value in values)
        made = no + test * (yes - no)
    elif x.dtype.kind in "iu" and x.dtype.itemsize < 4:
        made = lanes.apply(function, *(lanes.cast(value, INT32) for value in values))
    else:
        raise w.lacks(f"{function} for {x.dtype}")
    return compose.broadcast_to(w, w.convert(made.tensor, y.dtype), y.shape)


def _small_power(exponent: Tensor) -> float:
    power = exponent.data.item() if exponent.data is not None and exponent.size == 1 else 0
    return float(power) if power in (0.5, 1, 2, 3, 4) else 0


def _fixed_output_scale(name: str, y: Tensor) -> Quantization:
    """The only output scale that LOGISTIC and TANH take."""
    if y.dtype == INT16:
        return Quantization(2**-15)
    lowest = np.iinfo(y.dtype).min
    return Quantization(2**-8, lowest) if name == "LOGISTIC" else Quantization(2**-7, lowest + 128)


def _has_integer_kernel(w: Emitter, name: str, inputs: list[Tensor], y: Tensor) -> bool:
    """Whether the kernel takes these scales. Each refuses some, often by aborting the process."""
    x, numbers = inputs[-1], [x for x in inputs if x.quantization]
    scales = [x.scale for x in numbers]
    if not w.has(name, x.dtype) or (x.dtype == INT16 and any(x.zero_point for x in (*inputs, y))):
        return False
    if name in _COPYING:
        return all(x.quantization == y.quantization for x in numbers)
    if name in ("LOGISTIC", "TANH"):
        return y.quantization == _fixed_output_scale(name, y) and 2**-26 < x.scale < 2**3
    if y.dtype == BOOL:
        return all(2**-8 <= scale < 1 for scale in scales)
    if name in ("ADD", "SUB"):
        return 2 * max(scales) < y.scale * 2 ** (15 if x.dtype == INT16 else 20)
    if name == "SQUARED_DIFFERENCE":
        return (2 * max(scales) / 2**7) ** 2 < y.scale or x.dtype == INT16
    if name == "HARD_SWISH":
        return x.scale / 128 < y.scale
    return name not in _IN_FLOAT and math.prod(scales) / y.scale < 2**15


def _without_integer_kernel(
    w: Emitter, layer: Elementwise, name: str, inputs: list[Tensor], y: Tensor
) -> Tensor:
    """Write a lookup table, or a float operator where our own layer also computes in float."""
    x = inputs[-1]
    if len(inputs) == 1 and x.dtype.itemsize <= 2:
        return _lookup_table(w, layer, x)
    if name == "PRELU" and x.dtype == INT16:
        return clamped(w, _prelu_in_halves(w, inputs[0], x, y), layer.bounds)
    if name not in _IN_FLOAT and y.dtype != BOOL:
        raise w.lacks(f"{name} that is exact for {x.dtype} at these scales")
    real = [w.convert(x, FLOAT32) if x.quantization else x for x in inputs]
    result = w.convert(compose.apply(w, layer.function, *real), y.dtype, y.quantization)
    return clamped(w, result, layer.bounds)


def _prelu_in_halves(w: Emitter, x: Tensor, slope: Tensor, y: Tensor) -> Tensor:
    """PRELU as the sum of its positive and negative halves, each rescaled as the kernel would."""
    above = w.convert(clamped(w, x, (0.0, math.inf)), y.dtype, y.quantization)
    product = Elementwise(function="multiply", output=y.quantization)
    below = w.one(product, clamped(w, x, (-math.inf, 0.0)), slope)
    return w.one(Elementwise(function="add", output=y.quantization), above, below)


def _lookup_table(w: Emitter, layer: Layer, x: Tensor) -> Tensor:
    """A function of one 8-bit or 16-bit input, as a gather from the table of all its results."""
    ends = np.iinfo(x.dtype)
    every = Tensor.of(np.arange(ends.min, ends.max + 1).astype(x.dtype), x.quantization)
    table, stored = w.one(layer, every), w.op("CAST", [x], Tensor(x.shape, INT32))
    places = compose.apply(w, "subtract", stored, ends.min) if ends.min else stored
    if x.dtype != INT16 or w.has("GATHER", INT16):
        return w.one(Gather(from_end=False), table, places)
    # Micro looks up only bytes, so there is a table for each half.
    high, low = (
        w.convert(w.one(Gather(from_end=False), Tensor.of(half.astype(INT8)), places), INT32)
        for half in (table.array >> 8, (table.array & 255) - 128)
    )
    whole = compose.apply(w, "add", compose.apply(w, "multiply", high, 256), low)
    return w.op("CAST", [compose.apply(w, "add", whole, 128)], table.like(x.shape))


def _convert(w: Emitter, layer: Convert, node: Node) -> Tensor:
    x, y = node.operands[0], node.outputs[0]
    if (x.dtype, x.quantization) == (y.dtype, y.quantization):
        return x
    if x in w.unavailable and y.quantization:
        return _rescaled_product(w, x, y)
    if y.quantization is None:
        if x.quantization:
            return w.convert(w.op("DEQUANTIZE", [x], Tensor(x.shape, FLOAT32)), y.dtype)
        if not w.has("CAST", y.dtype):
            raise w.lacks(f"CAST to {y.dtype}")
        return w.op("CAST", [x], y)
    if layer.ties_to_even:
        steps = compose.apply(w, "divide", w.convert(x, FLOAT32), y.scale)
        x = compose.apply(w, "multiply", compose.apply(w, "round", steps), y.scale)
    elif not x.quantization:
        x = w.convert(x, FLOAT32)
    if not operator_support.can_quantize(w.target, x.dtype, y.dtype):
        raise w.lacks(f"QUANTIZE from {x.dtype} to {y.dtype}")
    if any(t.dtype == INT16 and t.zero_point for t in (x, y)):
        raise w.lacks("int16 with a zero point")
    return w.op("QUANTIZE", [x], y)


def _output_stage(w: Emitter, layer: OutputStage, node: Node) -> Tensor:
    if layer.bias or layer.limits or layer.multiplier is not None:
        raise w.lacks("output stage apart from a matrix product")
    return _rescaled_product(w, node.operands[0], node.outputs[0])


def _rescaled_product(w: Emitter, sums: Tensor, y: Tensor) -> Tensor:
    """An integer matrix product and the layer that narrows its sums are one operator."""
    product = w.producers.get(sums)
    if product is None or not isinstance(product.layer, MatMul):
        raise w.lacks("output stage apart from a matrix product")
    if not all(x.dtype == INT8 and x.quantization for x in (*product.operands, y)):
        raise w.lacks("integer BATCH_MATMUL but from int8 to int8")
    return w.op("BATCH_MATMUL", product.operands, y)


WRITERS: dict[type[Layer], LayerWriter] = {
    Elementwise: _elementwise,
    Convert: _convert,
    OutputStage: _output_stage,
}
