"""Keras's layers that take one input and have no state."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ...errors import UnsupportedError
from ...graph import Array, dims
from ...graph.tensor import INT32
from ...ops import activations, norms, products, reductions, windows
from ...ops.einsum import einsum
from ...ops.values import Value, apply, where
from ...ops.windows import Pooling, per_axis
from .attention import masked_softmax
from .layer_call import KerasCall
from .masks import with_mask
from .operations import normalize, relu


def _kernel(call: KerasCall, name: str = "kernel") -> Array:
    if mode := getattr(call.layer, "quantization_mode", None):
        raise UnsupportedError(f"its weights are {mode}: read the float model, then quantize it")
    kernel: Array = call.weight(name)
    return kernel


def _dense(call: KerasCall, x: Value) -> Value:
    bias = call.weight("bias")
    weights, offsets = x.lift(_kernel(call).T), None if bias is None else x.lift(bias)
    return call.activated(products.dense(x.cast(float), weights, offsets))


def _einsum_dense(call: KerasCall, x: Value) -> Value:
    y, bias = einsum(call.layer.equation, x, x.lift(_kernel(call))), call.weight("bias")
    return call.activated(y if bias is None else y + bias)


def _embedding(call: KerasCall, x: Value) -> Value:
    ids = x if x.dtype.kind in "iu" else x.cast(INT32)
    y = x.lift(_kernel(call, "embeddings")).gather(0, ids, False, call.layer.name)
    return with_mask(y, apply("not_equal", x, 0) if call.layer.mask_zero else None)


def _masking(call: KerasCall, x: Value) -> Value:
    mask = apply("not_equal", x, float(call.layer.mask_value)).reduce("max", -1)
    return with_mask(where(mask.unsqueeze(-1), x, 0.0), mask)


def _channels_last(
    function: Callable[[KerasCall, Value], Value],
) -> Callable[[KerasCall, Value], Value]:
    """Make a translation for `channels_last` serve the other `data_format` too."""

    def wrapped(call: KerasCall, x: Value) -> Value:
        if getattr(call.layer, "data_format", None) != "channels_first":
            return function(call, x)
        return function(call, x.move_axis(1, -1)).move_axis(-1, 1)

    return wrapped


def _convolve(call: KerasCall, x: Value, weights: Array, bias: Array | None, groups: int) -> Value:
    layer = call.layer
    options = (layer.strides, layer.dilation_rate, layer.padding, groups)
    return windows.conv(x.cast(float), np.moveaxis(weights, -1, 0), bias, *options)


def _conv(call: KerasCall, x: Value) -> Value:
    return _convolve(call, x, _kernel(call), call.weight("bias"), call.layer.groups)


def _depthwise(call: KerasCall, x: Value, with_bias: bool = True) -> Value:
    kernel = _kernel(
        call, "depthwise_kernel" if hasattr(call.layer, "depthwise_kernel") else "kernel"
    )
    weights = kernel.reshape(*kernel.shape[:-2], 1, -1)
    return _convolve(call, x, weights, call.weight("bias") if with_bias else None, kernel.shape[-2])


def _separable(call: KerasCall, x: Value) -> Value:
    weights = np.moveaxis(_kernel(call, "pointwise_kernel"), -1, 0)
    return windows.conv(_depthwise(call, x, False), weights, call.weight("bias"), 1, 1, "valid")


def _conv_transpose(call: KerasCall, x: Value) -> Value:
    layer, cuts = call.layer, []
    extras = per_axis(layer.output_padding, x.rank - 2)
    for extent, stride, gap, extra in zip(
        layer.kernel_size, layer.strides, layer.dilation_rate, extras, strict=True
    ):
        reach = (extent - 1) * gap + 1
        if layer.padding == "same":
            cut = reach - stride if extra is None else reach // 2 * 2 - extra
            before = max(cut, 0) // 2
        else:
            cut, before = min(reach - stride, 0) if extra is None else -extra, 0
        cuts.append((before, cut - before))
    weights, bias = np.moveaxis(_kernel(call), -2, 0), call.weight("bias")
    return windows.conv(x, weights, bias, layer.strides, layer.dilation_rate, cuts, transposed=True)


def _activated(
    function: Callable[[KerasCall, Value], Value],
) -> Callable[[KerasCall, Value], Value]:
    """As `_channels_last`, followed by the layer's activation."""
    return lambda call, x: call.activated(_channels_last(function)(call, x))


def _pool(function: Pooling, call: KerasCall, x: Value) -> Value:
    layer = call.layer
    window = windows.WindowGeometry.over(
        x.shape[1:-1], layer.pool_size, layer.strides, 1, layer.padding
    )
    return windows.pool(x, function, window)


def _global_pool(function: Pooling, call: KerasCall, x: Value) -> Value:
    first = 2 if call.layer.data_format == "channels_first" else 1
    axes, keep = range(first, first + x.rank - 2), call.layer.keepdims
    if function == "max" or x.rank != 3 or not call.mask:
        return with_mask(x.reduce(function, axes, keep), None)
    live = call.mask.unsqueeze(3 - first)
    return where(live, x, 0.0).reduce("sum", axes, keep) / live.reduce("sum", axes, keep)


def _pad_widths(option: Any, x: Value) -> dict[int, tuple[int, int]]:
    return dict(enumerate([tuple(option)] if x.rank == 3 else map(tuple, option), 1))


def _crop(call: KerasCall, x: Value) -> Value:
    margins = _pad_widths(call.layer.cropping, x)
    return windows.pad(x, {axis: (-a, -b) for axis, (a, b) in margins.items()})


def _upsample(call: KerasCall, x: Value) -> Value:
    if getattr(call.layer, "interpolation", "nearest") != "nearest":
        raise UnsupportedError(f"{call.layer.interpolation} interpolation")
    for axis, count in enumerate(per_axis(call.layer.size, x.rank - 2), 1):
        x = x.repeat(axis, count)
    return x


def _flatten(call: KerasCall, x: Value) -> Value:
    x = x.move_axis(1, -1) if call.layer.data_format == "channels_first" and x.rank > 1 else x
    return x.reshape((x.shape[0], dims.product(x.shape[1:])))


def _batch_norm(call: KerasCall, x: Value) -> Value:
    statistics = map(call.weight, ("gamma", "beta", "moving_mean", "moving_variance"))
    axis, *others = x.axes(call.layer.axis)
    if others:
        raise UnsupportedError("more than one axis")
    return norms.batch_norm(x, axis, list(statistics), call.layer.epsilon)


def _layer_norm(call: KerasCall, x: Value) -> Value:
    layer, gamma = call.layer, call.weight("gamma")
    if getattr(layer, "rms_scaling", False):  # divides by the deviation, but does not centre
        return (
            x
            * apply("rsqrt", reductions.variance(x, layer.axis, True) + layer.epsilon)
            * x.lift(gamma)
        )
    return norms.layer_norm(x, layer.axis, gamma, call.weight("beta"), layer.epsilon)


def _group_norm(call: KerasCall, x: Value) -> Value:
    if call.mask:
        raise UnsupportedError("a mask")
    y = norms.group_norm(x, call.layer.axis, call.layer.groups, call.layer.epsilon)
    return norms.per_channel(y, call.layer.axis, call.weight("gamma"), call.weight("beta"))


def _normalization(call: KerasCall, x: Value) -> Value:
    mean = x.lift(call.weight("mean"))
    deviation = x.lift(np.maximum(np.sqrt(call.weight("variance")), 1e-7))
    return x * deviation + mean if call.layer.invert else (x - mean) / deviation


def _leaky_relu(call: KerasCall, x: Value) -> Value:
    slope = call.layer.alpha if call.is_legacy else call.layer.negative_slope
    return activations.leaky_relu(x, float(slope))


def _identity(call: KerasCall, x: Value) -> Value:
    return x


_TRAINING_ONLY = (
    "Dropout SpatialDropout1D SpatialDropout2D SpatialDropout3D GaussianNoise GaussianDropout "
    "AlphaDropout ActivityRegularization Identity"
)

# These set the masks of their outputs.
MASK_SETTING: dict[str, Callable[..., Any]] = {"Embedding": _embedding, "Masking": _masking}

# These pass their input's mask on, if the layer supports masking.
MASK_PRESERVING: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_TRAINING_ONLY.split(), _identity),
    "Dense": _dense,
    "EinsumDense": _einsum_dense,
    "Activation": lambda call, x: call.activated(x),
    "ReLU": lambda call, x: relu(
        x, call.layer.negative_slope, call.layer.max_value, call.layer.threshold
    ),
    "LeakyReLU": _leaky_relu,
    "ThresholdedReLU": lambda call, x: relu(x, threshold=call.layer.theta),
    "PReLU": lambda call, x: apply("prelu", x, call.weight("alpha")),
    "ELU": lambda call, x: activations.elu(x, float(call.layer.alpha)),
    "Softmax": lambda call, x: masked_softmax(call, x, call.mask, call.layer.axis),
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _layer_norm,
    "GroupNormalization": _group_norm,
    "RMSNormalization": lambda call, x: (
        norms.rms_norm(x, call.layer.axis, call.layer.epsilon) * call.weight("scale")
    ),
    "UnitNormalization": lambda call, x: normalize(
        x, call.layer.axis, 2, 1e-6 if call.is_legacy else 1e-12
    ),
    "Normalization": _normalization,
    "Rescaling": lambda call, x: (
        x.cast(float) * np.float64(call.layer.scale) + np.float64(call.layer.offset)
    ),
    "Flatten": _flatten,
    "Reshape": lambda call, x: x.reshape((x.shape[0], *call.layer.target_shape)),
    "Permute": lambda call, x: x.transpose((0, *call.layer.dims)),
    "RepeatVector": lambda call, x: x.unsqueeze(1).broadcast_to(
        (x.shape[0], call.layer.n, x.shape[1])
    ),
}
for _space in ("1D", "2D", "3D"):
    MASK_PRESERVING |= {
        f"Conv{_space}": _activated(_conv),
        f"Conv{_space}Transpose": _activated(_conv_transpose),
        f"MaxPooling{_space}": _channels_last(functools.partial(_pool, "max")),
        f"AveragePooling{_space}": _channels_last(functools.partial(_pool, "mean")),
        f"ZeroPadding{_space}": _channels_last(
            lambda call, x: windows.pad(x, _pad_widths(call.layer.padding, x))
        ),
        f"Cropping{_space}": _channels_last(_crop),
        f"UpSampling{_space}": _channels_last(_upsample),
    }
    MASK_SETTING |= {
        f"GlobalMaxPooling{_space}": functools.partial(_global_pool, "max"),
        f"GlobalAveragePooling{_space}": functools.partial(_global_pool, "mean"),
    }
for _space in ("1D", "2D"):
    MASK_PRESERVING[f"DepthwiseConv{_space}"] = _activated(_depthwise)
    MASK_PRESERVING[f"SeparableConv{_space}"] = _activated(_separable)
