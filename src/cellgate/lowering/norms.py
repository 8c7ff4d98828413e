"""The formulas of softmax and layer norm."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..arithmetic import fixed_point, norms
from ..arithmetic.formula import Formula, Table, formula, tabulated
from ..arithmetic.primitives import Multiplier
from ..graph import Array, Node, Tensor
from ..graph.layers import LayerNorm, Softmax
from ..graph.tensor import FLOAT32, INT16
from .conversions import from_real, multiplier, single, to_real, zero


def lower(node: Node) -> tuple[Formula, tuple[Array, ...]]:
    """A formula of `arithmetic.norms`, and any weights and bias that each element needs."""
    layer, x = node.layer, node.operands[0]
    if isinstance(layer, Softmax):
        return _softmax(layer, x, node.outputs[0]), ()
    assert isinstance(layer, LayerNorm)
    vectors = (layer.weights.array, layer.bias.array)
    if x.dtype == FLOAT32:
        return formula(norms.layer_norm, epsilon=np.float32(layer.epsilon)), vectors
    scale = min(layer.weights.scale, 2.0**18)
    guard = np.int32(fixed_point.variance_guard(scale))
    by = Multiplier(*map(np.int32, fixed_point.norm_multiplier(scale)))
    return formula(norms.layer_norm16, zero=zero(x), guard=guard, by=by), vectors


def _softmax(layer: Softmax, x: Tensor, y: Tensor) -> Formula:
    step = single(layer.beta) * x.scale
    if x.quantization and step > 2**-26 and _has_integer_kernel(layer, y):
        if x.dtype == INT16:
            exp, inverse = _table(np.exp, -10, 0), _table(np.reciprocal, 1, 2)
            return formula(
                norms.softmax16, by=multiplier(step * 65535 / 10), exp=exp, inverse=inverse
            )
        by = Multiplier(
            *map(np.int32, fixed_point.quantize_multiplier(min(step * 2**26, 2**31 - 1)))
        )
        numbers = {"by": by, "radius": np.int32((31 << 26) >> int(by.left))}
        power = formula(tabulated, inner=formula(norms.exp_of_gap, **numbers), dtype="uint8")
        if layer.log:
            return formula(norms.log_softmax8, exp=power, **numbers, dtype=y.dtype.name)
        return formula(norms.softmax8, exp=power, dtype=y.dtype.name)
    beta = np.float32(single(layer.beta))
    ends = {"read": to_real(x), "write": from_real(y), "quantized": x.dtype != FLOAT32}
    return formula(norms.softmax, beta=beta, log=layer.log, **ends)


def _has_integer_kernel(layer: Softmax, y: Tensor) -> bool:
    """The runtimes' integer softmax kernels each exist for one output scale only."""
    ends = np.iinfo(y.dtype)
    if y.dtype == INT16:
        return not layer.log and abs(y.scale * 2**15 - 1) <= 1e-3 and y.zero_point == 0
    scale, zero_point = (2**-4, ends.max) if layer.log else (2**-8, ends.min)
    return abs(y.scale / scale - 1) <= 1e-3 and y.zero_point == zero_point


def _table(function: Callable[[Array], Array], low: float, high: float) -> Table:
    """LiteRT's table of 513 values in Q0.15. Each is moved by half the error midway to the next."""

    def whole(x: Array) -> Array:
        rounded: Array = np.trunc(x + np.copysign(0.5, x))
        return rounded

    exact = function(np.linspace(low, high, 1025, dtype=np.float32)) * 2**15
    samples = whole(exact[::2])
    excess = whole((exact[2::2] + samples[:-1]) / 2) - whole(exact[1::2])
    samples[:-1] -= whole(excess / 2)
    return Table(np.minimum(samples, 2**15 - 1).astype(np.int32))
