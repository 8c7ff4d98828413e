"""Reads elementwise functions and conversions."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from ....graph import Quantization, Tensor, compose
from ....graph.layers import Bounds, Elementwise
from ....graph.tensor import FLOAT32, INT16
from ....ops.values import Value, apply
from ..file import schema
from .lookup_tables import with_lookup_tables
from .operator_call import OperatorCall, Translation

# TensorFlow's own operators, which converters keep where the format has no built-in one.
_FLEX_UNARY = "acos acosh asin asinh atan atanh cosh erf expm1 log1p sinh softplus tan"
_FLEX = {
    **{f"Flex{name.capitalize()}": name for name in _FLEX_UNARY.split()},
    "FlexAddV2": "add",
    "FlexMul": "multiply",
    "FlexRealDiv": "divide",
    "FlexSub": "subtract",
}
FUNCTIONS = schema.FUNCTIONS | _FLEX


def _apply(
    call: OperatorCall, function: str, inputs: Sequence[Tensor], bounds: Bounds | None = None
) -> Tensor:
    output = call.quantization if inputs[-1].quantization else None
    layer = Elementwise(function=function, bounds=bounds or call.bounds, output=output)
    return call.builder.one(layer, *inputs, name="clamp" if function == "identity" else function)


def _add_or_subtract(call: OperatorCall) -> Tensor:
    """LiteRT has an older int16 kernel for scales that are powers of two, unless a file opts out.

    It rounds the finer operand to the output's scale before the sum, and not the sum itself.
    """
    operands, output = call.tensors(), call.quantization
    chosen = call.operator.options is not None and call.options["power_of_two"]
    if chosen and output and call.dtype == INT16:
        exponents = np.log2([output.step, *(x.scale for x in operands)])
        if (np.abs(exponents - exponents.round()) < 1e-3).all():
            operands = [_shifted_to_output(call, x, output) for x in operands]
    return _apply(call, FUNCTIONS[call.name], operands)


def _shifted_to_output(call: OperatorCall, x: Tensor, output: Quantization) -> Tensor:
    """A right shift that rounds ties away from zero. In float32 it is exact."""
    bits = round(math.log2(output.step / x.scale))
    if bits <= 0:
        return x
    steps = Value(call.builder, call.stored(x)) / 2**bits
    return call.from_stored((steps + apply("sign", steps) * 0.5).tensor)


def _select(call: OperatorCall) -> Tensor:
    """Unlike that of SELECT_V2, the condition may be a vector along the first axis."""
    test, yes, no = (call.tensor(position) for position in range(3))
    if test.rank == 1:
        test = compose.unsqueeze(call.builder, test, *range(1, yes.rank))
    return _apply(call, "where", [test, yes, no])


def _leaky_relu(call: OperatorCall) -> Tensor:
    """For an integer input, the slope is stored as 1 or -1, with its magnitude as the scale."""
    x, alpha = call.tensor(), call.options["alpha"]
    if x.quantization is None:
        return compose.apply(call.builder, "prelu", x, alpha)
    zero = int(x.dtype.kind == "u")
    stored = np.array(zero + (alpha > 0) - (alpha < 0), x.dtype)
    return _apply(call, "prelu", [x, Tensor.of(stored, Quantization(abs(alpha) or 1, zero))])


def _dequantize(call: OperatorCall) -> Tensor:
    return (
        call.real_parameter(0)
        if call.is_constant(0)
        else call.builder.convert(call.tensor(), FLOAT32)
    )


OPERATORS: dict[str, Translation] = {
    **dict.fromkeys(FUNCTIONS, lambda call: _apply(call, FUNCTIONS[call.name], call.tensors())),
    **dict.fromkeys(
        schema.CLAMPS,
        lambda call: _apply(call, "identity", call.tensors(), schema.CLAMPS[call.name]),
    ),
    **dict.fromkeys(("ADD", "SUB"), _add_or_subtract),
    "ADD_N": lambda call: functools.reduce(lambda *pair: _apply(call, "add", pair), call.tensors()),
    "SQUARE": lambda call: _apply(call, "multiply", [call.tensor()] * 2),
    "SELECT": _select,
    "CAST": lambda call: call.from_stored(call.stored(call.tensor())),
    "LEAKY_RELU": _leaky_relu,
    "QUANTIZE": lambda call: call.builder.convert(call.tensor(), call.dtype, call.quantization),
    "DEQUANTIZE": _dequantize,
}
OPERATORS = with_lookup_tables(OPERATORS)
