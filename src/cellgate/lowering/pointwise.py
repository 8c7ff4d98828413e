"""The formula of each layer that computes an element from the same element of its inputs."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from ..arithmetic import conversions, micro, quantized
from ..arithmetic.formula import Formula, Table, chain, formula, tabulated
from ..arithmetic.functions import FUNCTIONS
from ..graph import Dim, DType, Node, Quantization, Size, Tensor
from ..graph.layers import UNBOUNDED, Convert, Elementwise, Layer, OutputStage
from ..graph.tensor import FLOAT32, INT8, INT16
from . import estimates
from .conversions import (
    by_micro,
    cast,
    centre,
    clamped,
    from_real,
    levels,
    multiplier,
    output_stage,
    single,
    to_real,
    zero,
)


@dataclass(frozen=True, eq=False, kw_only=True)
class Lowered(Layer):
    """A formula of one input as a layer, for a backend to put into its own graph."""

    kind = "lowered"
    formula: Formula
    dtype: DType
    output: Quantization | None

    def outputs(self, x: Tensor) -> tuple[Tensor]:
        return (Tensor(x.shape, self.dtype, self.output),)

    def map_dims(self, function: Callable[[Size], Dim]) -> Self:
        return self


Pointwise = Elementwise | Convert | OutputStage | Lowered


def lower(node: Node) -> Formula:
    """The formula of a `Pointwise` layer. A function of one quantized value becomes a table."""
    layer, x, y = node.layer, node.operands[-1], node.outputs[0]
    if isinstance(layer, Lowered):
        return layer.formula
    if isinstance(layer, Convert):
        return _convert(layer, x, y)
    if isinstance(layer, OutputStage):
        return _output_stage(layer, x, y)
    assert isinstance(layer, Elementwise)
    if x.quantization is None:
        return clamped(_function(layer.function), y.dtype, layer.bounds)
    if len(node.operands) > 1:
        return _combining(layer, node.operands, y) or _in_float(layer, node.operands, y)
    inner = _unary(layer, x, y) or _in_float(layer, (x,), y)
    if layer.function in ("identity", "abs"):
        return inner
    return formula(tabulated, inner=inner, dtype=x.dtype.name)


def refuses_nan(node: Node) -> bool:
    """Whether NaN in the node's input is an error."""
    real = node.operands[0].dtype.kind == "f"
    return isinstance(node.layer, Convert) and real and node.layer.output is not None


def _function(name: str) -> Formula:
    return formula(conversions.apply, name=name)


def _reading(readers: list[Formula], inner: Formula) -> Formula:
    return formula(conversions.after_reading, readers=tuple(readers), inner=inner)


def _convert(layer: Convert, x: Tensor, y: Tensor) -> Formula:
    if layer.implied and layer.match:
        return cast(y.dtype)
    if y.quantization is None:
        return chain(to_real(x), cast(y.dtype))
    if x.quantization and np.can_cast(x.dtype, np.int32) and not layer.ties_to_even:
        return chain(centre(x), output_stage(levels(y), x.scale / y.scale))
    return chain(to_real(x), cast(FLOAT32), from_real(y, ties_to_even=layer.ties_to_even))


def _output_stage(layer: OutputStage, x: Tensor, y: Tensor) -> Formula:
    into = levels(y)
    if layer.limits:
        into = into._replace(low=np.int32(layer.limits[0]), high=np.int32(layer.limits[1]))
    stage = output_stage(into, layer.real_multiplier(x))
    return (
        chain(formula(conversions.add_bias, bias=layer.bias.array), stage) if layer.bias else stage
    )


def _in_float(layer: Elementwise, inputs: tuple[Tensor, ...], y: Tensor) -> Formula:
    """Dequantize, compute and quantize."""
    name = layer.function
    if "f" not in FUNCTIONS[name].kinds:  # the functions of bits
        return _function(name)
    function = formula(quantized.plain_sigmoid) if name == "sigmoid" else _function(name)
    write = from_real(y, layer.bounds)
    if len(inputs) == 1:
        inverse = np.float32(single(1 / y.scale))
        into = levels(y, layer.bounds)
        write = formula(conversions.quantize_by_inverse, inverse=inverse, levels=into)
    return chain(_reading(list(map(to_real, inputs)), function), write)


def _combining(layer: Elementwise, inputs: tuple[Tensor, ...], y: Tensor) -> Formula | None:
    """The functions of two operands that have integer arithmetic."""
    name, (a, b) = layer.function, inputs[-2:]
    if FUNCTIONS[name].result == "bool":
        # On other scales LiteRT's comparison refuses, or takes different values to be equal.
        finest = 0 if layer.match else 2**-8
        usable = a.dtype != INT16 and all(finest <= x.scale < 1 for x in inputs)
        return _aligned(name, inputs, 8, 1.0) if usable else None
    into, centred = levels(y, layer.bounds), [centre(a), centre(b)]
    if name in ("add", "subtract", "squared_difference"):
        power = 2 if name == "squared_difference" else 1
        for_8_bits, for_16_bits = (7, 0) if power == 2 else (20, 15)
        headroom = for_16_bits if a.dtype == INT16 else for_8_bits
        unit = 2 * max(a.scale, b.scale)
        by = multiplier((unit / 2**headroom) ** power / y.scale)
        stage = formula(conversions.output_stage, by=by, levels=into)
        exact = chain(_aligned(name, inputs, headroom, unit), stage)
        sign = -1 if name == "subtract" else 1
        return exact if power == 2 else estimates.of_addition(exact, inputs, sign, y, into)
    rounded = _precision(layer, a)
    product = rounded(rounded(a.scale * b.scale) / y.scale)
    if name == "multiply":
        return chain(_reading(centred, _function(name)), output_stage(into, product))
    if name == "divide":
        rounded = single if layer.float32_multiplier else float
        by = multiplier(rounded(a.scale / rounded(b.scale * y.scale)))
        return _reading(centred, formula(quantized.divide, by=by, levels=into))
    if name == "prelu":
        above, below = multiplier(rounded(a.scale / y.scale)), multiplier(product)
        return _reading(centred, formula(quantized.prelu, above=above, below=below, levels=into))
    return None


def _precision(layer: Elementwise, x: Tensor) -> Callable[[float], float]:
    """How the steps of a multiplier's formula are rounded."""
    return single if layer.float32_multiplier and not by_micro(layer, x) else float


def _aligned(name: str, inputs: tuple[Tensor, ...], headroom: int, unit: float) -> Formula:
    """A function of operands that are first brought to the common scale `unit / 2**headroom`."""
    readers = [
        formula(quantized.aligned, zero=zero(x), headroom=headroom, by=multiplier(x.scale / unit))
        for x in inputs
    ]
    return _reading(readers, _function(name))


def _unary(layer: Elementwise, x: Tensor, y: Tensor) -> Formula | None:
    """The functions of one operand that have integer arithmetic."""
    name, into = layer.function, levels(y, layer.bounds)
    rounded = _precision(layer, x)
    if name in ("identity", "abs"):
        return chain(centre(x), _function(name), output_stage(into, rounded(x.scale / y.scale)))
    if name == "rsqrt":
        real = 2**-20 / rounded(rounded(math.sqrt(x.scale)) * y.scale)
        return chain(centre(x), formula(quantized.rsqrt, by=multiplier(real), levels=into))
    if name == "hard_swish" and x.dtype != INT16 and x.scale / 128 < y.scale:
        to_ramp, by = (multiplier(single(x.scale / 128 / unit)) for unit in (3 / 2**15, y.scale))
        return chain(centre(x), formula(quantized.hard_swish, to_ramp=to_ramp, by=by, levels=into))
    if name in ("sigmoid", "tanh") and by_micro(layer, x):
        return _micro_squash(layer, x, y)
    return None


def _micro_squash(layer: Elementwise, x: Tensor, y: Tensor) -> Formula | None:
    """Micro's sigmoid and tanh exist for one output scale each."""
    name, result = layer.function, (y.scale, y.zero_point)
    if x.dtype == INT8 and result == ((2**-7, 0) if name == "tanh" else (2**-8, -128)):
        by = multiplier(x.scale * 2**27)
        radius = np.int32((15 << 27) >> int(by.left))
        into = levels(y, layer.bounds)
        return chain(
            centre(x),
            formula(quantized.micro_squash8, name=name, by=by, radius=radius, levels=into),
        )
    if x.dtype != INT16 or x.zero_point or result != (2**-15, 0) or layer.bounds != UNBOUNDED:
        return None
    factor, shift = squash_constants(name, x.scale)
    if factor >= 2**15:
        return None
    numbers = {"multiplier": np.int32(factor), "shift": np.int32(shift)}
    return formula(quantized.micro_squash16, name=name, table=Table(micro.TABLE), **numbers)


def squash_constants(name: str, scale: float) -> tuple[int, int]:
    """The multiplier and shift that `micro.sigmoid` or `micro.tanh` takes for an input scale."""
    left = math.log2(scale) + 12
    if abs(left - round(left)) < 1e-3 and round(left) in ((0, 1) if name == "tanh" else (0,)):
        return 3 << round(left), 0
    real, shift = scale * 4096 * 3, 0
    while real <= 32767 / 2 and shift < 30:
        real, shift = real * 2, shift + 1
    return int(real), shift
