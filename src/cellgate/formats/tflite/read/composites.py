"""Reads the operators that have no layer of their own, and are composed from `ops`."""

from __future__ import annotations

from collections.abc import Callable

from ....errors import ModelError, UnsupportedError
from ....graph import Tensor
from ....graph.layers import Elementwise
from ....graph.tensor import FLOAT32
from ....ops import activations, fourier, indexing, movement, norms, reductions
from ....ops.complex_numbers import Complex, magnitude
from ....ops.elementwise import floor_divide, integer_power
from ....ops.values import Value, apply, where
from .lookup_tables import with_lookup_tables
from .movement import pad_widths
from .operator_call import OperatorCall, Translation


def _in_float(compute: Callable[[OperatorCall, Value], Value]) -> Translation:
    """Wrap a float function of operand 0 in a dequantize and a quantize, where needed."""

    def translate(call: OperatorCall) -> Tensor:
        x = call.tensor()
        real = compute(
            call, Value(call.builder, call.builder.convert(x, FLOAT32) if x.quantization else x)
        )
        y = call.activated(real.tensor)
        return call.builder.convert(y, call.dtype, call.quantization) if x.quantization else y

    return translate


def _range(call: OperatorCall) -> Tensor:
    start, stop, step = (call.lifted(i).reshape(()) for i in range(3))
    if call.dtype.kind != "f":
        count = indexing.range_length(*(call.dims(i, 1)[0] for i in range(3)))
    else:
        length = apply("ceil", (stop - start) / step).tensor.data
        if length is None or not 0 <= length < 2**31:
            raise ModelError("a range of floats needs constant ends, with the step between them")
        count = int(length)
    return start.arange(count, call.dtype).affine(step, start).tensor


def _one_hot(call: OperatorCall) -> Tensor:
    (depth,), on, off = call.dims(1, 1), call.lifted(2), call.lifted(3)
    return indexing.one_hot(call.lifted(), depth, call.options["axis"], on, off).tensor


def _mirror_pad(call: OperatorCall) -> Tensor:
    x = call.tensor()
    mode: movement.PadMode = "symmetric" if call.options["symmetric"] else "reflect"
    return movement.pad_from_itself(call.builder, x, pad_widths(call, 1, x.rank), mode)


def _power(call: OperatorCall) -> Tensor:
    x, exponent = call.lifted(0), call.lifted(1)
    if x.dtype.kind == "f" or x.tensor.quantization:
        return call.one(Elementwise(function="pow", output=call.quantization), *call.tensors())
    return integer_power(x, exponent).tensor


def _floor_divide(call: OperatorCall) -> Tensor:
    """LiteRT divides floats in float64, so it floors the exact quotient."""
    return floor_divide(call.lifted(0), call.lifted(1)).tensor


def _reverse_sequence(call: OperatorCall) -> Tensor:
    axes = call.options["batch_axis"], call.options["time_axis"]
    return indexing.reverse_sequence(call.lifted(0), call.lifted(1), *axes).tensor


def _cumulative_sum(call: OperatorCall, x: Value) -> Value:
    flags = call.options["exclusive"], call.options["reverse"]
    return reductions.cumulative_sum(x, call.axis(1, x.rank), *flags)


def _fourier(call: OperatorCall) -> Complex:
    """Converters write a one-dimensional transform as a two-dimensional one of a single row."""
    x, (rows, length) = call.tensor(), call.ints(1, 2)
    if rows != 1 or x.shape[-2:-1] != (1,):
        raise UnsupportedError("only a transform along the last axis is supported")
    spectrum: Complex = fourier.dft(Value(call.builder, x), length, False, True)
    return spectrum


def _spectrum(call: OperatorCall) -> Complex:
    if not isinstance(value := call.value(0), Complex):
        raise UnsupportedError("operand 0 needs to be the result of RFFT2D")
    return value


def _segment_product(call: OperatorCall) -> Tensor:
    """Converters compute the shapes of an einsum with it. A negative segment is left out."""
    x, segments = call.lifted(0), call.lifted(1)
    if segments.rank != 1:
        raise UnsupportedError(f"segments of shape {list(segments.shape)} need to be a vector")
    count = fourier.checked_length(call.ints(2, 1)[0], "the number of segments")
    members = apply("equal", x.arange(count, segments.dtype, trailing=1), segments)
    factors = where(members.unsqueeze(*range(2, x.rank + 1)), x, 1)
    return factors.reduce("product", 1, promote=False).tensor


OPERATORS: dict[str, Translation] = {
    "RFFT2D": _fourier,
    "REAL": lambda call: _spectrum(call).real.tensor,
    "IMAG": lambda call: _spectrum(call).imag.tensor,
    "COMPLEX_ABS": lambda call: magnitude(_spectrum(call)).tensor,
    "UNSORTED_SEGMENT_PROD": _segment_product,
    "ELU": _in_float(lambda call, x: activations.elu(x)),
    "GELU": _in_float(lambda call, x: activations.gelu(x, call.options["approximate"])),
    "L2_NORMALIZATION": _in_float(lambda call, x: norms.normalize(x, -1, 2, 1e-6)),
    "CUMSUM": _in_float(_cumulative_sum),
    "POW": _power,
    "FLOOR_DIV": _floor_divide,
    "RANGE": _range,
    "ONE_HOT": _one_hot,
    "MIRROR_PAD": _mirror_pad,
    "REVERSE_SEQUENCE": _reverse_sequence,
    "TILE": lambda call: movement.tile(call.builder, call.tensor(), call.dims(1)),
    "GATHER_ND": lambda call: indexing.gather_nd(call.lifted(0), call.lifted(1)).tensor,
    "DEPTH_TO_SPACE": lambda call: movement.depth_to_space(
        call.builder, call.tensor(), call.options["block"]
    ),
    "SPACE_TO_DEPTH": lambda call: movement.space_to_depth(
        call.builder, call.tensor(), call.options["block"]
    ),
}
OPERATORS = with_lookup_tables(OPERATORS)
