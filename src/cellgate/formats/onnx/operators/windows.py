"""Convolution and pooling. ONNX has channels first, and our layers have them last."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Literal

from ....errors import ModelError
from ....graph import Dim, Tensor, compose, dims
from ....graph.compose import apply
from ....graph.layers import Conv, Pool
from ...composites import functions as fn
from ...composites import products, rearranging
from ..scope import Scope
from ..table import Ints, choice, operator

Padding = tuple[tuple[Dim, Dim], ...]


@dataclass(frozen=True, kw_only=True)
class Sliding:
    """The attributes that convolutions and pools have."""

    auto_pad: str = "NOTSET"
    dilations: Ints = ()
    kernel_shape: Ints = ()
    pads: Ints = ()
    strides: Ints = ()


@dataclass(frozen=True)
class Window:
    """Each field has an entry for each axis of space."""

    extents: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: Padding

    @staticmethod
    def of(x: Tensor, extents: Ints, given: Sliding) -> Window:
        n, strides, dilations = x.rank - 2, given.strides, given.dilations
        options = tuple(extents), tuple(strides or [1] * n), tuple(dilations or [1] * n)
        pads = given.pads or [0] * (2 * n)
        if n < 1 or len(pads) != 2 * n or any(len(o) != n or min(o) < 1 for o in options):
            raise ModelError(
                f"window {list(extents)}, strides {list(strides)}, dilations {list(dilations)} "
                f"and pads {list(pads)} do not fit an input of shape {list(x.shape)}"
            )
        same = tuple(map(compose.same_padding, x.shape[2:], *options))
        paddings: dict[str, Padding] = {
            "NOTSET": tuple(zip(pads[:n], pads[n:], strict=True)),
            "VALID": ((0, 0),) * n,
            "SAME_UPPER": same,
            "SAME_LOWER": tuple((after, before) for before, after in same),
        }
        return Window(*options, choice("auto_pad", given.auto_pad or "NOTSET", paddings))

    @property
    def spans(self) -> list[int]:
        return [(n - 1) * gap + 1 for n, gap in zip(self.extents, self.dilations, strict=True)]

    def overhang(self, x: Tensor) -> list[Dim]:
        """The further padding for a last, partial window, unless that would start in padding."""
        found = []
        for n, span, stride, (before, after) in zip(
            x.shape[2:], self.spans, self.strides, self.padding, strict=True
        ):
            room = before + n + after - span
            last = dims.minimum((room + stride - 1) // stride, (before + n - 1) // stride)
            found.append(dims.maximum(last * stride - room, 0))
        return found


def _channels_last(b: Scope, x: Tensor) -> Tensor:
    return compose.move_axis(b, x, 1, -1)


def _channels_first(b: Scope, x: Tensor) -> Tensor:
    return compose.move_axis(b, x, -1, 1)


def _layer(b: Scope, weights: Tensor, bias: Tensor | None, window: Window, groups: int) -> Conv:
    """From weights [outputs, channels / groups, *window]."""
    return Conv(
        weights=Tensor.of(weights.array.transpose(0, *range(2, weights.rank), 1)),
        bias=bias and Tensor.of(b.constant(bias, "the bias")),
        strides=window.strides,
        dilations=window.dilations,
        padding=window.padding,
        groups=groups,
    )


@operator("Conv", Sliding)
def conv(
    b: Scope,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    options: Sliding,
) -> Tensor:
    extents = b.constant(weights, "the weights").shape[2:]
    window = Window.of(x, extents, options)
    return _channels_first(b, b.one(_layer(b, weights, bias, window, group), _channels_last(b, x)))


@operator("ConvTranspose", Sliding)
def conv_transpose(
    b: Scope,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    output_padding: Ints = (),
    output_shape: Ints = (),
    options: Sliding,
) -> Tensor:
    stored = b.constant(weights, "the weights")  # [channels, outputs / groups, *window]
    window = Window.of(x, stored.shape[2:], options)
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
    layer = _layer(b, by_output, bias, window, group).replace(padding=tuple(cuts))
    return _channels_first(b, products.conv_transpose(b, _channels_last(b, x), layer))


def _pool(
    b: Scope,
    function: Literal["max", "mean"],
    x: Tensor,
    window: Window,
    overhang: bool,
    padding_counts: bool = False,
) -> Tensor:
    extra = window.overhang(x) if overhang else [0] * len(window.extents)
    y, padding = _channels_last(b, x), window.padding
    if padding_counts:
        y, padding = rearranging.pad(b, y, [(0, 0), *padding, (0, 0)]), ((0, 0),) * len(padding)
    layer = Pool(
        function=function,
        window=window.extents,
        strides=window.strides,
        dilations=window.dilations,
        padding=tuple((lo, hi + more) for (lo, hi), more in zip(padding, extra, strict=True)),
    )
    return _channels_first(b, b.one(layer, y))


@operator("MaxPool", Sliding)
def max_pool(
    b: Scope,
    x: Tensor,
    *,
    ceil_mode: bool = False,
    storage_order: int = 0,
    options: Sliding,
) -> Tensor:
    window = Window.of(x, options.kernel_shape, options)
    return _pool(b, "max", x, window, ceil_mode)


@operator("AveragePool", Sliding)
def average_pool(
    b: Scope,
    x: Tensor,
    *,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    options: Sliding,
) -> Tensor:
    window = Window.of(x, options.kernel_shape, options)
    return _pool(b, "mean", x, window, ceil_mode, count_include_pad)


@operator("LpPool", Sliding)
def lp_pool(
    b: Scope,
    x: Tensor,
    *,
    ceil_mode: bool = False,
    p: int = 2,
    options: Sliding,
) -> Tensor:
    window = Window.of(x, options.kernel_shape, options)
    powers = apply(b, "pow", apply(b, "abs", x), p)
    if ceil_mode:
        pairs = zip(window.padding, window.overhang(x), strict=True)
        padding = tuple((before, after + more) for (before, after), more in pairs)
        window = Window(window.extents, window.strides, window.dilations, padding)
    mean = _pool(b, "mean", powers, window, False, True)
    return _root(b, fn.affine(b, mean, math.prod(window.extents)), p)


@operator("GlobalLpPool")
def global_lp_pool(b: Scope, x: Tensor, *, p: int = 2) -> Tensor:
    return _root(b, _global("sum", b, apply(b, "pow", apply(b, "abs", x), p)), p)


def _root(b: Scope, x: Tensor, p: int) -> Tensor:
    if p < 1:
        raise ModelError(f"p is {p}, but needs to be 1 or more")
    return apply(b, "pow", x, 1 / p)


def _global(function: Literal["max", "mean", "sum"], b: Scope, x: Tensor) -> Tensor:
    return _channels_first(b, fn.reduce(b, function, _channels_last(b, x), range(1, x.rank - 1)))


operator("GlobalMaxPool")(functools.partial(_global, "max"))
operator("GlobalAveragePool")(functools.partial(_global, "mean"))
