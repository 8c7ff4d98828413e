"""PyTorch's elementwise functions, activations and reductions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ....errors import UnsupportedError
from ....graph import layers as ly
from ....graph.layers.reductions import Reduction
from ....graph.tensor import BOOL, FLOAT32
from ....ops import activations, elementwise, norms, reductions
from ....ops.values import Axes, Value, apply, where
from ..symbolic_shapes import shape_env

_RANDOM = "it draws random numbers"
_EXTREMES: tuple[Reduction, ...] = ("min", "max")
_SYNONYMS = {
    "negative": "neg",
    "multiply": "mul",
    "sign": "sgn",
    "equal": "eq __eq__",
    "not_equal": "ne __ne__",
    "less": "lt __lt__",
    "less_equal": "le __le__",
    "greater": "gt __gt__",
    "greater_equal": "ge __ge__",
    "bitwise_not": "__invert__",
    "bitwise_and": "__and__ __rand__ __iand__",
    "bitwise_or": "__or__ __ror__ __ior__",
    "bitwise_xor": "__xor__ __rxor__ __ixor__",
    "sigmoid": "special_expit",
    "erf": "special_erf",
    "trunc": "fix",
}


def _with_other(function: Callable[..., Value]) -> Callable[..., Value]:
    """Give the second operand of a function PyTorch's name for it."""
    return lambda x, other=None: function(x) if other is None else function(x, other)


def _add(x: Any, other: Any, alpha: float = 1) -> Value:
    return apply("add", x, other if alpha == 1 else other * alpha)


def _subtract(x: Any, other: Any, alpha: float = 1) -> Value:
    return apply("subtract", x, other if alpha == 1 else other * alpha)


def _divide(x: Value, other: Any, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return elementwise.floor_divide(x, other)
    if rounding_mode == "trunc":
        return elementwise.ELEMENTWISE["trunc"](apply("divide", x, other))
    return x / x.lift(other)


def _round(x: Value, decimals: int = 0) -> Value:
    nearest = elementwise.ELEMENTWISE["round"]
    return nearest(x * 10.0**decimals) / 10.0**decimals if decimals else nearest(x)


def _logit(x: Value, eps: float | None = None) -> Value:
    x = x if eps is None else x.clip(eps, 1 - eps)
    return apply("log", x / (1 - x))


def _nan_to_num(x: Value, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Value:
    if x.dtype != FLOAT32:
        return x
    largest = float(np.finfo(FLOAT32).max)
    x = where(apply("equal", x, math.inf), largest if posinf is None else posinf, x)
    x = where(apply("equal", x, -math.inf), -largest if neginf is None else neginf, x)
    return where(apply("not_equal", x, x), nan or 0.0, x)


def _softplus(x: Value, beta: float = 1, threshold: float = 20) -> Value:
    scaled = x.affine(beta)
    smooth = apply("softplus", scaled).affine(1 / beta)
    # From the usual threshold on, the two are the same float32.
    return smooth if threshold >= 20 else where(apply("greater", scaled, threshold), x, smooth)


def _prelu(x: Value, weight: Value) -> Value:
    return apply("prelu", x, weight.reshape((-1, *[1] * (x.rank - 2))))


def dropout(x: Value, p: float, train: bool) -> Value:
    if train and p:
        raise UnsupportedError(_RANDOM)
    return x


def _rrelu(x: Value, lower: float, upper: float, training: bool) -> Value:
    if training:
        raise UnsupportedError(_RANDOM)
    return activations.leaky_relu(x, (lower + upper) / 2)


def _axes(dim: Axes) -> Axes:
    return None if dim in ((), []) else dim


def _reduction(function: Reduction, dtype: Any = None) -> Callable[..., Value]:
    return lambda x, dim=None, keepdim=False: x.cast(dtype or x.dtype).reduce(
        function, _axes(dim), keepdim
    )


def _extreme(function: Reduction, x: Value, dim: Any = None, keepdim: bool = False) -> Any:
    """`max` and `min`: of all elements, along an axis with the indices, or of two tensors."""
    if isinstance(dim, Value):
        return apply(f"{function}imum", x, dim)
    y = x.reduce(function, dim, keepdim)
    return y if dim is None else (y, reductions.arg_max(x, dim, keepdim, function == "min"))


def _variance(
    x: Value, dim: Any = None, unbiased: bool = True, keepdim: bool = False, correction: Any = None
) -> Value:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    return reductions.variance(
        x, _axes(dim), keepdim, int(unbiased) if correction is None else correction
    )


def _vector_norm(x: Value, ord: Any = 2, dim: Axes = None, keepdim: bool = False) -> Value:
    return reductions.vector_norm(x, ord, _axes(dim), keepdim)


def _norm(x: Value, ord: Any = None, dim: Axes = None, keepdim: bool = False) -> Value:
    if ord not in (None, "fro") and len(x.axes(dim)) > 1:
        raise UnsupportedError(f"matrix norm {ord!r}")
    return reductions.vector_norm(x, 2 if ord in (None, "fro") else ord, dim, keepdim)


def _cosine_similarity(x1: Value, x2: Value, dim: int = 1, eps: float = 1e-8) -> Value:
    rank = max(x1.rank, x2.rank)
    x1, x2 = (x.unsqueeze(*range(rank - x.rank)) for x in (x1, x2))
    axis, n = x1.axis(dim), max(x1.shape[dim], x2.shape[dim], key=shape_env(x1).hint)
    a, b = (x.broadcast_to((*x.shape[:axis], n, *x.shape[axis + 1 :])) for x in (x1, x2))
    a, b = (norms.normalize(x, axis, 2, eps) for x in (a, b))
    return (a * b).reduce("sum", axis)


def _top(x: Value, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Value]:
    return x.feed(ly.TopK(axis=x.axis(dim), count=k, largest=largest))


def _sort(x: Value, dim: int = -1, descending: bool = False, stable: bool = False) -> list[Value]:
    return _top(x, x.shape[dim], dim, descending)


def _with_mean(spread: Callable[..., Value]) -> Callable[..., tuple[Value, Value]]:
    def both(x: Value, dim: Any = None, *rest: Any, **options: Any) -> tuple[Value, Value]:
        y = spread(x, dim, *rest, **options)
        return y, x.reduce("mean", None if isinstance(dim, bool) else _axes(dim)).reshape(y.shape)

    return both


def _deviation(*args: Any, **options: Any) -> Value:
    return apply("sqrt", _variance(*args, **options))


def _nansum(x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    return where(apply("equal", x, x), x, 0.0).reduce("sum", _axes(dim), keepdim)


def _nanmean(x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    return _nansum(x, dim, keepdim) / apply("equal", x, x).reduce("sum", _axes(dim), keepdim)


def _kthvalue(x: Value, k: Any, dim: int = -1, keepdim: bool = False) -> list[Value]:
    ranked = [y.take_run(dim, k - 1, 1) for y in _top(x, k, dim, largest=False)]
    return ranked if keepdim else [y.squeeze(dim) for y in ranked]


def _median(x: Value, dim: int | None = None, keepdim: bool = False) -> Any:
    """The lower of two middle values, or NaN if there is any."""
    if dim is None:
        return _median(x.reshape([-1]), 0)[0]
    value, index = _kthvalue(x, (x.shape[dim] + 1) // 2, dim, keepdim)
    top = x.reduce("max", dim, keepdim)
    return where(apply("equal", top, top), value, top), index


def _distance(
    x1: Value, x2: Value, p: float = 2, eps: float = 1e-6, keepdim: bool = False
) -> Value:
    return reductions.vector_norm(x1 - x2 + eps, p, -1, keepdim)


ARITHMETIC: dict[str, Callable[..., Any]] = {
    # `torch.equal` compares whole tensors, and gives a Python bool.
    **{name: _with_other(f) for name, f in elementwise.ELEMENTWISE.items() if name != "equal"},
    **{
        n: _with_other(elementwise.ELEMENTWISE[f])
        for f, names in _SYNONYMS.items()
        for n in names.split()
    },
    **activations.ACTIVATIONS,
    "add": _add,
    **dict.fromkeys(("sub", "subtract"), _subtract),
    **dict.fromkeys(("div", "divide"), _divide),
    **dict.fromkeys(("clamp", "clip"), lambda x, min=None, max=None: x.clip(min, max)),
    **dict.fromkeys(
        ("dropout", "alpha_dropout", "feature_dropout", "feature_alpha_dropout"), dropout
    ),
    "rsub": lambda x, other, alpha=1: _subtract(other, x, alpha),
    "remainder": lambda x, other: apply("modulo", x, other),
    "fmod": lambda x, other: apply("remainder", x, other),
    "pow": lambda x, exponent: elementwise.power(x, exponent),
    "round": _round,
    "frac": lambda x: x - apply("trunc", x),
    **dict.fromkeys(("logit", "special_logit"), _logit),
    "xlogy": lambda x, other: where(
        apply("equal", x, 0), other * 0.0, x * apply("log", x.lift(other))
    ),
    "sinc": lambda x: where(apply("equal", x, 0), 1.0, apply("sin", x * math.pi) / (x * math.pi)),
    "heaviside": lambda x, values: where(apply("equal", x, 0), values, apply("greater", x, 0)),
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "nan_to_num": _nan_to_num,
    "clamp_min": lambda x, min: x.clip(min),
    "clamp_max": lambda x, max: x.clip(None, max),
    "lerp": lambda x, end, weight: x + weight * (end - x),
    "addcmul": lambda x, tensor1, tensor2, value=1: _add(x, tensor1 * tensor2, value),
    "addcdiv": lambda x, tensor1, tensor2, value=1: _add(x, tensor1 / tensor2, value),
    "where": lambda condition, input, other: where(condition, input, other),
    "masked_fill": lambda x, mask, value: where(mask, x.lift(value).cast(x.dtype), x),
    # Activations
    "leaky_relu": lambda x, negative_slope=0.01: activations.leaky_relu(x, negative_slope),
    "rrelu": _rrelu,
    "prelu": _prelu,
    "gelu": lambda x, approximate="none": activations.gelu(x, approximate == "tanh"),
    "glu": lambda x, dim=-1: activations.glu(x, dim),
    "hardtanh": lambda x, min_val=-1.0, max_val=1.0: x.clip(min_val, max_val),
    "hardsigmoid": activations.hard_sigmoid,
    "hardswish": functools.partial(apply, "hard_swish"),
    "hardshrink": lambda x, lambd=0.5: activations.shrink(x, lambd),
    "softshrink": lambda x, lambd=0.5: activations.shrink(x, lambd, lambd),
    "softplus": _softplus,
    "threshold": lambda x, threshold, value: activations.threshold(x, threshold, value),
    "softmax": lambda x, dim, _=None: activations.softmax(x, dim),
    "log_softmax": lambda x, dim, _=None: activations.softmax(x, dim, log=True),
    # Reductions
    "sum": _reduction("sum"),
    "mean": _reduction("mean"),
    "prod": _reduction("product"),
    "amax": _reduction("max"),
    "amin": _reduction("min"),
    "any": _reduction("max", BOOL),
    "all": _reduction("min", BOOL),
    "count_nonzero": _reduction("sum", BOOL),
    "max": functools.partial(_extreme, "max"),
    "min": functools.partial(_extreme, "min"),
    "argmax": lambda x, dim=None, keepdim=False: reductions.arg_max(x, dim, keepdim, False),
    "argmin": lambda x, dim=None, keepdim=False: reductions.arg_max(x, dim, keepdim, True),
    "var": _variance,
    "std": _deviation,
    "var_mean": _with_mean(_variance),
    "std_mean": _with_mean(_deviation),
    "aminmax": lambda x, dim=None, keepdim=False: [x.reduce(f, dim, keepdim) for f in _EXTREMES],
    "nansum": _nansum,
    "nanmean": _nanmean,
    "median": _median,
    "kthvalue": _kthvalue,
    "pairwise_distance": _distance,
    "cdist": lambda x1, x2, p, _: _distance(x1.unsqueeze(-2), x2.unsqueeze(-3), p, 0),
    "linalg_vecdot": lambda x, y, dim=-1: (x * y).reduce("sum", dim),
    "cumprod": lambda x, dim: reductions.cumulative_product(x.as_accumulator(), dim),
    "logsumexp": lambda x, dim, keepdim=False: reductions.log_sum_exp(x, _axes(dim), keepdim),
    "linalg_vector_norm": _vector_norm,
    "linalg_norm": _norm,
    "cosine_similarity": _cosine_similarity,
    "cumsum": lambda x, dim: reductions.cumulative_sum(x.as_accumulator(), dim),
    "topk": _top,
    "sort": _sort,
    "argsort": lambda *args, **options: _sort(*args, **options)[1],
}
