"""PyTorch's fake quantization, which rounds floats to the levels of an integer type."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ....errors import UnsupportedError
from ....ops.values import Value, apply


def _fake_quantize(x: Value, scale: Any, zero_point: Any, quant_min: int, quant_max: int) -> Value:
    step, zero = (x.lift(p).cast(x.dtype) for p in (scale, zero_point))
    step, zero = (p.reshape(()) if p.tensor.size == 1 else p for p in (step, zero))
    return apply("round", x * (1 / step)).clip(quant_min - zero, quant_max - zero) * step


def _by_channel(x: Value, scale: Value, zero_point: Value, axis: int, *limits: int) -> Value:
    shape = (-1, *[1] * (x.rank - 1 - x.axis(axis)))
    return _fake_quantize(x, scale.reshape(shape), zero_point.reshape(shape), *limits)


def _with_observer(x: Value, observing: Value, enabled: Value, *arguments: Any) -> Value:
    _, _, scale, zero_point, _, low, high, axis, per_channel, *_ = (*arguments, False)
    if observing.array.any():
        raise UnsupportedError("its observer is on, so each call would change its scales")
    if not enabled.array.any():
        return x
    if per_channel:
        return _by_channel(x, scale, zero_point, axis, low, high)
    return _fake_quantize(x, scale, zero_point, low, high)


FAKE_QUANTIZATION: dict[str, Callable[..., Value]] = {
    "fake_quantize_per_tensor_affine": _fake_quantize,
    "fake_quantize_per_channel_affine": _by_channel,
    "fused_moving_avg_obs_fake_quant": _with_observer,
}
