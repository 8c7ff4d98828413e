"""Replaces the modules that PyTorch's own quantization has made by ones that can be traced.

`quantize_dynamic` makes layers with packed weights, which a tracer cannot see. Each is replaced by
the float layer that it came from, with parameters that remember their int8 values.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import nn

from ...errors import UnsupportedError
from ...ops.products import dynamic_weights
from .copies import INT8_WEIGHTS

_PACKAGES = ("torch.ao.nn.quantized", "torch.ao.nn.intrinsic.quantized")
_SEQUENCE_OPTIONS = ("num_layers", "bias", "batch_first", "bidirectional")


def with_float_layers(module: nn.Module) -> nn.Module:
    """Replace the module's dynamically quantized layers by float ones, in place."""
    if int(getattr(module, "observer_enabled", 0)):
        return _ObservingFakeQuantize(module)
    package = type(module).__module__
    if package.startswith(_PACKAGES) and "functional" not in package:
        return _float_layer(module).eval()
    for name, child in module.named_children():
        # The observer of a weight sees only constants, so PyTorch itself can run it.
        if name != "weight_fake_quant" and (new := with_float_layers(child)) is not child:
            setattr(module, name, new)
    return module


class _ObservingFakeQuantize(nn.Module):
    """A `FakeQuantize` whose observer updates its range on each call, even in eval mode."""

    low: torch.Tensor
    high: torch.Tensor

    def __init__(self, original: Any) -> None:
        super().__init__()
        observer = original.activation_post_process
        known = type(observer).__name__ in ("MinMaxObserver", "MovingAverageMinMaxObserver")
        if not known or observer.qscheme != torch.per_tensor_affine:
            raise UnsupportedError(
                f"a {type(observer).__name__} changes its scales at each call: call "
                "module.apply(torch.ao.quantization.disable_observer) first"
            )
        self.rate, self.least_step = getattr(observer, "averaging_constant", 0), float(observer.eps)
        self.limits = observer.quant_min, observer.quant_max
        self.enabled = bool(original.fake_quant_enabled)
        self.register_buffer("low", observer.min_val.reshape(()).clone())
        self.register_buffer("high", observer.max_val.reshape(()).clone())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for end, seen, wider in ((self.low, x.min(), torch.min), (self.high, x.max(), torch.max)):
            averaged = torch.where(end.isinf(), seen, end + self.rate * (seen - end))
            end.copy_(averaged if self.rate else wider(end, seen))
        (first, last), low = self.limits, self.low.clamp(max=0)
        step = ((self.high.clamp(min=0) - low) / (last - first)).clamp(min=self.least_step)
        zero = (first - (low / step).round()).clamp(first, last).int()
        return (
            torch.fake_quantize_per_tensor_affine(x, step, zero, first, last) if self.enabled else x
        )


def _float_layer(packed: Any) -> nn.Module:
    kind = type(packed).__name__
    layer: nn.Module
    if kind == "Embedding":
        table: nn.Module = nn.Embedding.from_pretrained(packed.weight().dequantize())  # type: ignore[no-untyped-call]
        return table
    if ".dynamic." not in type(packed).__module__:
        raise UnsupportedError(
            f"its {kind} is statically quantized: pass the module as it was before "
            "torch.ao.quantization.convert, and quantize the result with cellgate.quantize"
        )
    if kind in ("Linear", "LinearReLU"):
        weights = {"weight": packed.weight(), "bias": packed.bias()}
        layer = nn.Linear(packed.in_features, packed.out_features, False, device="meta")
    elif kind in ("LSTM", "GRU", "LSTMCell", "GRUCell", "RNNCell"):
        weights = packed.get_weight() | packed.get_bias()
        names = ("bias",) if kind.endswith("Cell") else _SEQUENCE_OPTIONS
        options = {name: getattr(packed, name) for name in names}
        options |= {"nonlinearity": packed.nonlinearity} if kind == "RNNCell" else {}
        layer = getattr(nn, kind)(packed.input_size, packed.hidden_size, device="meta", **options)
    else:
        raise UnsupportedError(f"its {kind} is quantized: leave that kind out of quantize_dynamic")
    for name, weight in weights.items():
        if weight is not None and hasattr(layer, name):
            setattr(layer, name, _parameter(weight))
    return nn.Sequential(layer, nn.ReLU()) if kind == "LinearReLU" else layer


def _parameter(weight: torch.Tensor) -> nn.Parameter:
    parameter = nn.Parameter(weight.dequantize().detach(), requires_grad=False)
    if weight.is_quantized:
        if weight.qscheme() == torch.per_tensor_affine:
            scales, zeros = np.array(weight.q_scale()), np.array(weight.q_zero_point())
        else:
            scales = weight.q_per_channel_scales().numpy()
            zeros = weight.q_per_channel_zero_points().numpy()
        setattr(parameter, INT8_WEIGHTS, dynamic_weights(weight.int_repr().numpy(), scales, zeros))
    return parameter
