"""Convolutions. ONNX has the channels first, and our layers have them last."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from ....errors import ModelError
from ....graph import Dim, Tensor, dims
from ....graph.layers import Conv
from ....ops.conv_transpose import conv_transpose
from ....ops.values import Value
from ....ops.windows import WindowGeometry, overlap_add
from ..builder import OnnxBuilder
from ..registry import Ints, choice, operator


@dataclass(frozen=True, kw_only=True)
class WindowOptions:
    """The attributes that convolutions and pools have."""

    auto_pad: str = "NOTSET"
    dilations: Ints = ()
    kernel_shape: Ints = ()
    pads: Ints = ()
    strides: Ints = ()

    def window(self, space: Sequence[Dim], extents: Ints) -> WindowGeometry:
        pads, n = self.pads or [0] * (2 * len(space)), len(space)
        if len(pads) != 2 * n or not {len(self.strides), len(self.dilations)} <= {0, n}:
            raise ModelError(f"its pads, strides or dilations do not fit lengths {list(space)}")
        paddings = {
            "NOTSET": list(zip(pads[:n], pads[n:], strict=True)),
            "VALID": "valid",
            "SAME_UPPER": "same",
            "SAME_LOWER": "same_lower",
        }
        padding = choice("auto_pad", self.auto_pad or "NOTSET", paddings)
        return WindowGeometry.over(
            tuple(space), extents, self.strides or 1, self.dilations or 1, padding
        )


def _layer(
    b: OnnxBuilder, weights: Tensor, bias: Value | None, window: WindowGeometry, groups: int
) -> Conv:
    """A `Conv` from weights [outputs, channels / groups, *window]."""
    return Conv(
        weights=Tensor.of(np.moveaxis(weights.array, 1, -1), weights.quantization),
        bias=Tensor.of(b.constant(bias.tensor, "the bias")) if bias else None,
        groups=groups,
        **window.options,
    )


@operator("Conv", WindowOptions)
def conv(
    b: OnnxBuilder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    options: WindowOptions,
) -> Value:
    window = options.window(x.shape[2:], b.constant(weights.tensor, "the weights").shape[2:])
    layer = _layer(b, weights.tensor, bias, window, group)
    return x.move_axis(1, -1).through(layer).move_axis(-1, 1)


@operator("ConvTranspose", WindowOptions)
def transposed_conv(
    b: OnnxBuilder,
    x: Value,
    weights: Tensor,
    bias: Value | None = None,
    *,
    group: int = 1,
    output_padding: Ints = (),
    output_shape: Ints = (),
    options: WindowOptions,
) -> Value:
    stored = b.constant(weights, "the weights")  # [channels, outputs / groups, *window]
    window = options.window(x.shape[2:], stored.shape[2:])
    space = x.rank - 2
    extra = output_padding or [0] * space
    if group < 1 or len(stored) % group or not stored.size:
        raise ModelError(f"weights {list(stored.shape)} do not divide into {group} groups")
    if len(extra) != space or len(output_shape) not in (0, space, x.rank):
        raise ModelError(f"output_padding or output_shape does not fit shape {list(x.shape)}")
    cuts = []
    for axis, (n, stride) in enumerate(zip(x.shape[2:], window.strides, strict=True)):
        before, after = window.padding[axis]
        if output_shape or options.auto_pad.startswith("SAME"):
            wanted = output_shape[axis - space] if output_shape else n * stride
            total = (n - 1) * stride + window.spans[axis] + extra[axis] - wanted
            surplus = dims.maximum(total, 0)
            before = surplus // 2 if options.auto_pad == "SAME_UPPER" else surplus - surplus // 2
            after = total - before
        cuts.append((before, after - extra[axis]))
    grouped = stored.reshape(group, -1, *stored.shape[1:]).swapaxes(1, 2)
    by_output = Tensor.of(grouped.reshape(-1, *grouped.shape[2:]))
    rule: Literal["fixed", "other"] = "other" if output_shape else "fixed"
    layer = _layer(
        b, by_output, bias, replace(window, padding=tuple(cuts), padding_rule=rule), group
    )
    return x.move_axis(1, -1).composed(conv_transpose, layer).move_axis(-1, 1)


@operator("Col2Im", WindowOptions)
def fold(
    b: OnnxBuilder, x: Value, image: Tensor, block: Tensor, *, options: WindowOptions
) -> Value:
    lengths = b.dims(image, "image_shape")
    return overlap_add(x, lengths, options.window(lengths, b.ints(block, "block_shape")))
