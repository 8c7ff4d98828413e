"""The functions behind PyTorch's layers: products, convolutions, pooling, norms and attention."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ....errors import UnsupportedError
from ....graph import Dim
from ....graph.tensor import BOOL, FLOAT32
from ....ops import activations, indexing, norms, products, resampling, windows
from ....ops.einsum import einsum, tensordot
from ....ops.values import Value, apply, concat, where
from ....ops.windows import Pooling, WindowGeometry, per_axis
from ..symbolic_shapes import shape_env
from .arithmetic import dropout


def _channels_last(function: Callable[..., Value], space: int) -> Callable[..., Value]:
    """Adapt a function of [batch, *space, channels] to PyTorch's [(batch), channels, *space]."""

    def wrapped(x: Value, *arguments: Any, **options: Any) -> Value:
        batched = x if x.rank == space + 2 else x.unsqueeze(0)
        y = function(batched.move_axis(1, -1), *arguments, **options).move_axis(-1, 1)
        return y if batched is x else y.squeeze(0)

    return wrapped


def _conv(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Value:
    if not isinstance(padding, str):
        padding = [(n, n) for n in per_axis(padding, x.rank - 2)]
    weights, offsets = np.moveaxis(weight.array, 1, -1), None if bias is None else bias.array
    return windows.conv(x, weights, offsets, stride, dilation, padding, groups)


def _conv_transpose(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Value:
    weights = np.concatenate([np.moveaxis(w, 0, -1) for w in np.split(weight.array, groups)])
    margins = zip(per_axis(padding, x.rank - 2), per_axis(output_padding, x.rank - 2), strict=True)
    cut, offsets = [(n, n - extra) for n, extra in margins], None if bias is None else bias.array
    return windows.conv(x, weights, offsets, stride, dilation, cut, groups, transposed=True)


def _pool(
    function: Pooling,
    x: Value,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
) -> Value:
    options = (kernel_size, stride or kernel_size, padding, dilation)
    window, strides, margins, dilations = (per_axis(option, x.rank - 2) for option in options)
    if window == x.shape[1:-1] and not any(margins) and set(dilations) == {1}:
        return x.reduce(function, range(1, x.rank - 1), keep=True)
    window, strides = (tuple(map(shape_env(x).specialize, option)) for option in (window, strides))
    sliding = WindowGeometry.over(
        x.shape[1:-1], window, strides, dilations, [(n, n) for n in margins]
    )
    return windows.pool(x, function, sliding, ceil_mode, count_include_pad)


def _average_pool(
    x: Value,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    if divisor_override:
        raise UnsupportedError("divisor_override")
    return _pool("mean", x, kernel_size, stride, padding, 1, ceil_mode, count_include_pad)


def _adaptive_pool(function: Pooling, space: int, x: Value, output_size: Any) -> Any:
    for axis, count in enumerate(per_axis(output_size, space), x.rank - space):
        if count == 1:
            x = x.reduce(function, axis, keep=True)
        elif count not in (None, x.shape[axis]):
            n = x.shape[axis]
            ends = [(i * n // count, -(-(i + 1) * n // count)) for i in range(count)]
            runs = [x.take_run(axis, start, stop - start) for start, stop in ends]
            x = concat([run.reduce(function, axis, keep=True) for run in runs], axis)
    return x if function == "mean" else (x, None)  # without the indices


def _upsample(linear: bool, x: Value, output_size: Any, *rest: Any) -> Value:
    align_corners, factors = linear and rest[0], rest[-1]
    scales = {axis: factors and factors[axis - 2] for axis in range(2, x.rank)}
    counts = {
        axis: output_size[axis - 2] if scale is None else _scaled_length(x, axis, scale)
        for axis, scale in scales.items()
    }
    for axis in resampling.in_cheapest_order(x, counts):
        n, count, scale = x.shape[axis], counts[axis], scales[axis]
        if count == n and (linear or scale in (None, 1)):
            continue
        if not linear and x.rank > 3 and scale and scale % 1 and count in (n, 2 * n):
            raise UnsupportedError(f"PyTorch's kernels disagree at scale_factor {scale}: give size")
        if linear:
            alignment: resampling.Alignment = "align_corners" if align_corners else "half_pixel"
            coordinates = resampling.source_coordinates(x, axis, count, alignment, scale)
            x = resampling.interpolate(x, axis, coordinates)
        else:  # the rounding of this float32 step decides which neighbour is nearest
            step = x.lift(n) / x.lift(count) if scale is None else 1 / scale
            x = resampling.nearest(x, axis, x.arange(count) * step, "floor")
    return x


def _scaled_length(x: Value, axis: int, scale: float) -> Dim:
    n = x.shape[axis]
    return n * int(scale) if scale == int(scale) else int(shape_env(x).specialize(n) * scale)


def _unfold(x: Value, size: Any, dilation: Any, padding: Any, stride: Any) -> Value:
    options = zip(
        *(per_axis(option, 2) for option in (size, stride, dilation, padding)), strict=True
    )
    first = x.rank - 2
    for axis, (*window, margin) in zip((first, first + 2), options, strict=True):
        x = windows.frames(windows.pad(x, {axis: (margin, margin)}), axis, *window)
    order = [*range(first), first + 1, first + 3, first, first + 2]
    return x.transpose(order).merge(-2).merge(first - 1, -2)


def _fold(x: Value, image: Any, size: Any, dilation: Any, padding: Any, stride: Any) -> Value:
    image, extents = per_axis(image, 2), [shape_env(x).specialize(n) for n in per_axis(size, 2)]
    shape_env(x).specialize(x.shape[-2])
    margins = [(n, n) for n in per_axis(padding, 2)]
    return windows.overlap_add(
        x, image, WindowGeometry.over(image, extents, stride, dilation, margins)
    )


def _loss(error: Callable[[Value], Value], x: Value, target: Value, reduction: int) -> Value:
    y = error(x - target)
    return y.reduce("mean" if reduction == 1 else "sum") if reduction else y


def _batch_norm(x: Value, *arguments: Any) -> Value:
    weight, bias, mean, variance, own_statistics, _, epsilon, _ = arguments
    if not own_statistics:
        return norms.batch_norm(x, 1, (weight, bias, mean, variance), epsilon)
    y = norms.standardize(x, [0, *range(2, x.rank)], epsilon)
    return norms.per_channel(y, 1, weight, bias)


def _instance_norm(x: Value, *arguments: Any) -> Value:
    weight, bias, _, _, own_statistics, _, epsilon, _ = arguments
    if not own_statistics:
        return _batch_norm(x, *arguments)
    return norms.instance_norm(x, weight, bias, epsilon)


def _group_norm(x: Value, groups: int, weight: Any, bias: Any, eps: float, *_: Any) -> Value:
    shape_env(x).specialize(x.shape[1])
    return norms.per_channel(norms.group_norm(x, 1, groups, eps), 1, weight, bias)


def _layer_norm(
    x: Value, shape: Sequence[Dim], weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Value:
    for given, wanted in zip(x.shape[::-1], shape[::-1], strict=False):
        shape_env(x).equate(given, wanted)
    return norms.layer_norm(
        x, range(-len(shape), 0), weight and weight.array, bias and bias.array, eps
    )


def _rms_norm(x: Value, shape: Sequence[Dim], weight: Any = None, eps: Any = None) -> Value:
    y = norms.rms_norm(
        x, range(-len(shape), 0), float(np.finfo(FLOAT32).eps) if eps is None else eps
    )
    return y if weight is None else y * weight


def _attention(
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    value = dropout(value, dropout_p, True)
    if enable_gqa:
        key, value = (x.repeat(-3, query.shape[-3] // x.shape[-3]) for x in (key, value))
    scale = shape_env(query).specialize(query.shape[-1]) ** -0.5 if scale is None else scale
    scores = products.matmul(query * scale, key.swap_axes(-1, -2))
    if is_causal:
        scores = where(indexing.lower_triangle(scores), scores, -math.inf)
    if attn_mask is None:
        return products.matmul(activations.softmax(scores), value)
    scores = where(attn_mask, scores, -math.inf) if attn_mask.dtype == BOOL else scores + attn_mask
    hidden = apply("equal", scores.reduce("max", -1, keep=True), -math.inf)  # such rows give zeros
    return products.matmul(where(hidden, 0.0, activations.softmax(scores)), value)


def _add_product(x: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
    if x.dtype != FLOAT32:
        beta, alpha = int(beta), int(alpha)  # PyTorch casts them to the tensors' type
    product = products.matmul(a, b).affine(alpha)
    return product + x.affine(beta) if beta else product


def _bilinear(a: Value, b: Value, weight: Value, bias: Value | None = None) -> Value:
    y = einsum("...i,oij,...j->...o", a, weight, b)
    return y if bias is None else y + bias


LAYERS: dict[str, Callable[..., Any]] = {
    "linear": lambda x, weight, bias=None: products.dense(x, weight, bias),
    **dict.fromkeys(("matmul", "mm", "bmm", "mv", "dot"), products.matmul),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), _add_product),
    "outer": lambda a, b: a.unsqueeze(1) * b,
    "inner": lambda a, b: tensordot(a, b, (-1, -1)),
    "tensordot": lambda a, b, *axes: tensordot(a, b, axes),
    "bilinear": _bilinear,
    "einsum": lambda equation, operands: einsum(equation, *operands),
    "im2col": _unfold,
    "col2im": _fold,
    "mse_loss": functools.partial(_loss, lambda error: error * error),
    "l1_loss": functools.partial(_loss, functools.partial(apply, "abs")),
    "scaled_dot_product_attention": _attention,
    "batch_norm": _batch_norm,
    "instance_norm": _instance_norm,
    "group_norm": _group_norm,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
}
for _space, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    LAYERS |= {
        f"conv{_space}d": _channels_last(_conv, _space),
        f"conv_transpose{_space}d": _channels_last(_conv_transpose, _space),
        f"max_pool{_space}d": _channels_last(functools.partial(_pool, "max"), _space),
        f"avg_pool{_space}d": _channels_last(_average_pool, _space),
        f"adaptive_max_pool{_space}d": functools.partial(_adaptive_pool, "max", _space),
        f"adaptive_avg_pool{_space}d": functools.partial(_adaptive_pool, "mean", _space),
        f"upsample_nearest{_space}d": functools.partial(_upsample, False),
        f"upsample_{_linear}{_space}d": functools.partial(_upsample, True),
    }
