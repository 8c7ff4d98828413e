"""Operators that compute each element from the same element of their inputs."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator

from ....errors import ModelError, UnsupportedError
from ....graph import Tensor, compose
from ....graph.compose import apply
from ....graph.layers import Convert, Elementwise
from ....graph.tensor import BOOL, FLOAT32, INT64
from ....ops import elementwise, values
from ....ops.values import Value
from ..builder import OnnxBuilder
from ..registry import Operand, choice, operator
from ..tensors import dtype_of, source_type

_SAME_NAME = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor Log Log1p Not Round "
    "Sigmoid Sign Sin Sinh Softplus Sqrt Tan Tanh"
)
_UNARY = {name: name.lower() for name in _SAME_NAME.split()} | {
    "Neg": "negative",
    "BitwiseNot": "not",
    "HardSwish": "hard_swish",
}
_BINARY = {
    "Sub": "subtract",
    "Mul": "multiply",
    "Div": "divide",
    "Equal": "equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "And": "and",
    "Or": "or",
    "Xor": "xor",
    "BitwiseAnd": "and",
    "BitwiseOr": "or",
    "BitwiseXor": "xor",
}
_VARIADIC = {"Sum": "add", "Max": "maximum", "Min": "minimum"}


def _unary(function: str, b: OnnxBuilder, x: Tensor) -> Tensor:
    return apply(b, function, x)


def _binary(function: str, b: OnnxBuilder, left: Tensor, right: Tensor) -> Tensor:
    return apply(b, function, left, right)


def _variadic(function: str, b: OnnxBuilder, first: Tensor, *rest: Tensor) -> Tensor:
    return functools.reduce(functools.partial(apply, b, function), rest, first)


for _translate, _rows in ((_unary, _UNARY), (_binary, _BINARY), (_variadic, _VARIADIC)):
    for _name, _function in _rows.items():
        operator(_name)(functools.partial(_translate, _function))


@operator("Identity")
def identity(b: OnnxBuilder, x: Operand) -> Operand:
    return x


@operator("Dropout")
def dropout(
    b: OnnxBuilder,
    x: Tensor,
    rate: Tensor | None = None,
    training: Tensor | None = None,
    *,
    ratio: float = 0.5,
    seed: int = 0,
) -> tuple[Tensor, Tensor]:
    if training and b.scalar(training, "training_mode") and (not rate or b.scalar(rate, "ratio")):
        raise UnsupportedError(
            "it is in training mode, and so random: export the model for inference"
        )
    return x, compose.broadcast_to(b, Tensor.of(True), x.shape) if b.output_count > 1 else x


@operator("Cast")
def cast(x: Value, *, to: int, saturate: bool = True, round_mode: str = "up") -> Tensor:
    """The other attributes apply only to 8-bit floats, which are refused."""
    return x.builder.typed_cast(x.cast(dtype_of(to)).tensor, source_type(to))


@operator("CastLike")
def cast_like(x: Value, like: Value, *, saturate: bool = True, round_mode: str = "up") -> Value:
    return x.cast_like(like)


@operator("Where")
def where(b: OnnxBuilder, condition: Tensor, yes: Tensor, no: Tensor) -> Tensor:
    return apply(b, "where", condition, yes, no)


@operator("Add")
def add(b: OnnxBuilder, left: Tensor, right: Tensor) -> Tensor:
    """An addition, or the `Where` that tf2onnx spells as `a * Cast(c) + b * Cast(Not(c))`."""
    for (test, yes), (opposite, no) in itertools.product(
        _mask_products(b, left), _mask_products(b, right)
    ):
        if _operands(b, opposite, "not") == (test,):
            return where(b, test, yes, no)
        if _operands(b, test, "not") == (opposite,):
            return where(b, opposite, no, yes)
    return apply(b, "add", left, right)


def _operands(b: OnnxBuilder, x: Tensor, function: str) -> tuple[Tensor, ...]:
    """The operands of the layer that produces x, if that layer computes `function`."""
    node = b.producers.get(x)
    if node and isinstance(node.layer, Elementwise) and node.layer.function == function:
        return node.operands
    return ()


def _mask_products(b: OnnxBuilder, x: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield (mask, value) for each way of reading x as `Cast(mask) * value`."""
    for mask, value in itertools.permutations(_operands(b, x, "multiply"), 2):
        node = b.producers.get(mask)
        if node and isinstance(node.layer, Convert) and node.operands[0].dtype == BOOL:
            yield node.operands[0], value


@operator("Mean")
def mean(b: OnnxBuilder, first: Tensor, *rest: Tensor) -> Tensor:
    return apply(b, "divide", _variadic("add", b, first, *rest), 1 + len(rest))


@operator("Reciprocal")
def reciprocal(b: OnnxBuilder, x: Tensor) -> Tensor:
    return apply(b, "divide", 1, x)


@operator("Mod")
def modulo(b: OnnxBuilder, x: Tensor, divisor: Tensor, *, fmod: bool = False) -> Tensor:
    y = apply(b, "remainder" if fmod else "modulo", x, divisor)
    if fmod or y.dtype != FLOAT32:
        return y
    signed_zero = apply(b, "multiply", apply(b, "sign", divisor), 0)
    return apply(b, "where", apply(b, "equal", y, 0), signed_zero, y)


@operator("Pow")
def power(x: Value, exponent: Value) -> Value:
    """The result has the type of x, whatever the exponent's is."""
    known = exponent.tensor.data
    single = known is not None and known.size == 1 and known.ndim <= x.rank
    if single and exponent.array.item() in elementwise.SMALL_POWERS:
        return elementwise.power(x, int(exponent.array.item()))
    if x.dtype.kind in "iu" and known is not None and not (known % 1).any():
        exponent = exponent.cast(INT64)
    if x.dtype.kind in "iu" and exponent.dtype.kind in "iu":
        return elementwise.integer_power(x, exponent)
    return values.apply("pow", x.cast(FLOAT32), exponent.cast(FLOAT32)).cast(x.dtype)


@operator("BitShift")
def shift(b: OnnxBuilder, x: Tensor, bits: Tensor, *, direction: str) -> Tensor:
    """A shift by a negative count, or by the type's width or more, moves every bit out."""
    function = choice("direction", direction, {"LEFT": "multiply", "RIGHT": "floor_divide"})
    if x.dtype.kind not in "iu":
        raise ModelError(f"the input is {x.dtype}, but needs to be an integer")
    width = 8 * x.dtype.itemsize
    valid = apply(b, "equal", apply(b, "and", bits, width - 1), bits)
    for stage in range(width.bit_length() - 1):
        used = apply(b, "not_equal", apply(b, "and", bits, 1 << stage), 0)
        factor = Tensor.of(x.dtype.type(1 << (1 << stage)))
        x = apply(b, function, x, apply(b, "where", used, factor, 1))
    signed = function == "floor_divide" and x.dtype.kind == "i"
    rest = apply(b, "minimum", apply(b, "sign", x), 0) if signed else 0
    return apply(b, "where", valid, x, rest)


@operator("IsNaN")
def is_nan(b: OnnxBuilder, x: Tensor) -> Tensor:
    return apply(b, "not_equal", x, x)


@operator("IsInf")
def is_infinite(
    b: OnnxBuilder, x: Tensor, *, detect_negative: bool = True, detect_positive: bool = True
) -> Tensor:
    low, high = (
        apply(b, "equal", x, infinity if wanted else math.nan)
        for infinity, wanted in ((-math.inf, detect_negative), (math.inf, detect_positive))
    )
    return apply(b, "or", low, high)
