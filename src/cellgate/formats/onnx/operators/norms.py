"""Normalization. ONNX has channels on axis 1."""

from __future__ import annotations

import numpy as np

from ....errors import UnsupportedError
from ....graph import dims
from ....ops import norms
from ....ops.reductions import moments
from ....ops.values import Value, apply
from ....ops.windows import WindowGeometry, pool
from ..builder import OnnxBuilder
from ..registry import Ints, operator

_TINY = float(np.finfo(np.float32).tiny)


@operator("BatchNormalization")
def batch_norm(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: bool = True,
    training_mode: bool = False,
) -> tuple[Value, ...]:
    statistics, running = [mean, variance], []
    if training_mode:
        measured = moments(x, [axis for axis in range(x.rank) if axis != 1])
        statistics = [moment.reshape(mean.shape) for moment in measured]
        for old, new in zip((mean, variance), statistics, strict=True):
            running.append(old * momentum + new * (1 - momentum))
    return norms.batch_norm(x, 1, [scale, bias, *statistics], epsilon), *running


@operator("InstanceNormalization")
def instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    return norms.instance_norm(x, scale, bias, epsilon)


@operator("GroupNormalization")
def group_norm(
    b: OnnxBuilder,
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    """Before opset 21 the scale and the bias are for each group, not for each channel."""
    y = norms.group_norm(x, 1, num_groups, epsilon)
    repeats = x.shape[1] // num_groups if b.opset < 21 else 1
    return norms.per_channel(y, 1, scale.repeat(0, repeats), bias.repeat(0, repeats))


@operator("LayerNormalization")
def layer_norm(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Value, ...]:
    axes, row = range(x.axis(axis), x.rank), x.shape[axis:]
    if all(p.tensor.data is not None and p.shape == row for p in (scale, bias or scale)):
        y = norms.layer_norm(x, axes, scale.array, bias.array if bias else None, epsilon)
    else:
        y = norms.standardize(x, axes, epsilon) * scale
        y = y + bias if bias else y
    mean, variance = moments(x, axes)
    return y, mean, apply("rsqrt", variance + epsilon)


@operator("RMSNormalization")
def rms_norm(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    return norms.rms_norm(x, range(x.axis(axis), x.rank), epsilon) * scale


@operator("MeanVarianceNormalization")
def mean_variance_norm(x: Value, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    mean, variance = moments(x, axes)
    return (x - mean) / (apply("sqrt", variance) + epsilon)


@operator("LpNormalization")
def lp_norm(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    if p not in (1, 2):
        raise UnsupportedError(f"p is {p}, but needs to be 1 or 2")
    return norms.normalize(x, axis, p, _TINY)


@operator("LRN")
def local_response_norm(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    channels = x.shape[x.axis(1)]
    reach = max(channels - 1, 0) if isinstance(channels, int) else size  # beyond it lie only zeros
    before, after = min((size - 1) // 2, reach), min(size // 2, reach)
    squares = (x * x).reshape((*x.shape[:2], dims.product(x.shape[2:])))
    window = WindowGeometry.over((channels,), [before + 1 + after], 1, 1, [(before, after)])
    power = pool(squares, "mean", window, count_padding=True).reshape(x.shape)
    return x / apply("pow", power.affine(alpha * window.extents[0] / size, bias), beta)
