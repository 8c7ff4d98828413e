"""Which layers LiteRT and TFLite Micro can compute in integers. Recurrent ones are in `cells`."""

from __future__ import annotations

import math

from ..graph import DType, Node, Quantization
from ..graph.layers import Elementwise, LayerNorm, MatMul, Recurrent, Softmax, Weighted
from ..graph.scan import Scan
from ..graph.tensor import INT8, INT16
from .config import Config
from .roles import COMPARISONS, function_of, is_embedding
from .storage import Storage

# The functions that have int16 kernels, in both runtimes and in Micro.
_IN_BOTH = ("identity", "add", "subtract", "multiply", "prelu", "sigmoid", "tanh", "sum", "mean")
_IN_MICRO = (*_IN_BOTH, "abs", "squared_difference", "minimum", "maximum", "where")
# In int16 these are tables of 128 KB, which are worth it only where float is ruled out.
_TABLES = ("exp", "log", "sqrt", "rsqrt")
_FIXED_OUTPUTS: dict[tuple[DType, str], Quantization] = {
    (INT8, "sigmoid"): Quantization(2**-8, -128),
    (INT8, "softmax"): Quantization(2**-8, -128),
    (INT8, "log_softmax"): Quantization(2**-4, 127),
    (INT8, "tanh"): Quantization(2**-7),
    **{(INT16, name): Quantization(2**-15) for name in ("sigmoid", "softmax", "tanh")},
}


def fixed_output(node: Node, dtype: DType) -> Storage | None:
    """The one output scale that the runtimes' kernel for this function has, if it has only one."""
    scale = _FIXED_OUTPUTS.get((dtype, function_of(node)))
    return Storage(dtype, scale) if scale else None


def objection(node: Node, config: Config) -> str | None:
    """Why a layer that is not recurrent has to stay in float, whatever the samples are."""
    if isinstance(node.layer, Scan):
        return "a loop that is no LSTM, GRU or simple RNN has no integer form"
    if isinstance(node.layer, LayerNorm):
        return "layer norm is coarse in integers, so only full_integer converts it"
    if config.scheme == "int16" and not config.full_integer:
        supported, missing = has_int16(node, config), "TFLite Micro has no int16"
    else:
        supported, missing = _has_int8(node), "LiteRT has no int8"
    return None if supported else f"{missing} {function_of(node)}"


def has_int16(node: Node, config: Config) -> bool:
    """Whether Micro has an int16 kernel for the layer. For the other schemes, LiteRT must too."""
    name = function_of(node)
    if isinstance(node.layer, Weighted | Recurrent) or (config.full_integer and name in _TABLES):
        return True
    if config.scheme != "int16":
        return name in _IN_BOTH
    return name in _IN_MICRO or is_embedding(node) or (name == "softmax" and _has_int8(node))


def _has_int8(node: Node) -> bool:
    layer = node.layer
    if isinstance(layer, Softmax):
        return 0 < layer.beta < math.inf
    # Any function of one int8 value can be a table of 256 entries.
    table = isinstance(layer, Elementwise) and len(node.operands) == 1
    product = isinstance(layer, Weighted | MatMul) or is_embedding(node)
    return table or product or function_of(node) in (*_IN_MICRO, *COMPARISONS)
