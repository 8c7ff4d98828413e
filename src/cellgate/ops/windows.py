"""Padding, and the windows of convolutions and pools over [batch, *space, channels]."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from .. import limits
from ..errors import ModelError, UnsupportedError
from ..graph import Array, Dim, Shape, Tensor, compose, dims
from ..graph import layers as ly
from ..graph.tensor import FLOAT32
from . import movement
from .builders import specializations
from .conv_transpose import conv_transpose
from .values import Value

Pooling = Literal["max", "mean"]

_LARGEST_BLOCK = 4096  # elements; the weights of `overlap_add` grow with the square


def per_axis(option: Any, axes: int) -> tuple[Any, ...]:
    """An option for each axis, given either one for each or one for all."""
    values = tuple(option) if isinstance(option, Sequence) else (option,)
    return values * axes if len(values) == 1 else values


def pad(
    x: Value, widths: Mapping[int, tuple[Dim, Dim]], mode: Any = "constant", fill: Any = 0
) -> Value:
    """Pad in one of NumPy's modes.

    `widths` has (before, after) by axis, and a negative width crops.
    """
    margins = []
    for axis in range(x.rank):
        pair = widths.get(axis, (0, 0))
        start, end = (-n if dims.less(n, 0) == 1 else 0 for n in pair)
        specializations.note_range(x.builder, x.tensor, axis, start, -end or None, 1)
        x = x.take_run(axis, start, x.shape[axis] - start - end)
        margins.append((pair[0] + start, pair[1] + end))
    if mode == "constant":
        return x.composed(movement.pad, margins, x.lift(fill).cast(x.dtype))
    return x.composed(movement.pad_from_itself, margins, mode)


def frames(x: Value, axis: int, size: Dim, step: int, dilation: int = 1) -> Value:
    """Replace one axis by two: the windows along it, and the elements of each window."""
    starts = x.arange((x.shape[axis] - (size - 1) * dilation - 1) // step + 1) * step
    return x.gather(axis, starts.unsqueeze(1) + x.arange(size) * dilation)


@dataclass(frozen=True)
class WindowGeometry:
    """The sliding window of a convolution or a pool.

    Each tuple has an entry for each spatial axis.
    """

    extents: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: tuple[tuple[Dim, Dim], ...]
    padding_rule: Literal["fixed", "same", "other"] = "fixed"

    @staticmethod
    def over(
        space: Shape, extents: Sequence[int], strides: Any, dilations: Any, padding: Any
    ) -> WindowGeometry:
        """The window for these spatial lengths.

        `padding` is pairs of widths, or "valid", "causal", "same" or "same_lower". An odd element
        of "same" padding goes after the data, and one of "same_lower" goes before it.
        """
        n = len(space)
        options = tuple(extents), per_axis(strides, n), per_axis(dilations, n)
        pairs = ((0, 0),) * n if isinstance(padding, str) else tuple(map(tuple, padding))
        if n < 1 or len(pairs) != n or any(len(o) != n or min(o) < 1 for o in options):
            raise ModelError(
                f"window {list(extents)}, strides {list(options[1])}, dilations {list(options[2])} "
                f"and padding {padding} do not fit lengths {list(space)}"
            )
        plain = WindowGeometry(*options, pairs)
        if padding == "same":
            same = map(compose.same_padding, space, *options)
            return replace(plain, padding=tuple(same), padding_rule="same")
        if padding == "same_lower":  # after the last window, more padding does no harm
            axes = zip(space, plain.spans, plain.strides, strict=True)
            heads = [(dims.maximum(span - (k - 1) % step, 0) // 2, span) for k, span, step in axes]
            lower = tuple((head, span - 1 - head) for head, span in heads)
            return replace(plain, padding=lower, padding_rule="other")
        if padding == "causal":
            return replace(plain, padding=tuple((span - 1, 0) for span in plain.spans))
        if isinstance(padding, str) and padding != "valid":
            raise UnsupportedError(f"padding {padding!r}")
        return plain

    @property
    def options(self) -> dict[str, Any]:
        """The options of a `Conv` or a `Pool` with this window."""
        return {name: value for name, value in vars(self).items() if name != "extents"}

    @property
    def spans(self) -> list[int]:
        """The extents with their dilation."""
        return [(n - 1) * gap + 1 for n, gap in zip(self.extents, self.dilations, strict=True)]

    def taps(self, padded: Value, first_axis: int) -> Iterator[Value]:
        """For each element of the window, in row-major order, what it sees at every position."""
        if math.prod(self.extents) > limits.UNROLLED_TRIPS:
            raise ModelError(f"window {list(self.extents)} is too large for this operator")
        for offsets in itertools.product(*map(range, self.extents)):
            x = padded
            for i, (offset, stride) in enumerate(zip(offsets, self.strides, strict=True)):
                count = dims.maximum(
                    (padded.shape[first_axis + i] - self.spans[i]) // stride + 1, 0
                )
                x = x.take_run(first_axis + i, offset * self.dilations[i], count, stride)
            yield x

    def with_ceil_mode(self) -> WindowGeometry:
        """Pad for a last, partial window, unless that window would start in the padding."""
        if self.padding_rule != "fixed":
            return self
        axes = zip(self.padding, self.strides, self.spans, strict=True)
        padding = tuple(
            (before, dims.maximum(after, dims.minimum(after + stride - 1, span - 1)))
            for (before, after), stride, span in axes
        )
        return replace(self, padding=padding)


def conv(
    x: Value,
    weights: Array | Tensor,
    bias: Array | None,
    strides: Any,
    dilations: Any,
    padding: Any,
    groups: int = 1,
    transposed: bool = False,
) -> Value:
    """A convolution with weights [outputs, *window, channels / groups].

    If it is `transposed`, the padding is cut from the output.
    """
    kernel = x.lift(weights).tensor
    layer = ly.Conv(
        weights=kernel,
        bias=None if bias is None else Tensor.of(bias),
        groups=groups,
        **WindowGeometry.over(
            x.shape[1:-1], kernel.sizes[1:-1], strides, dilations, padding
        ).options,
    )
    return x.composed(conv_transpose, layer) if transposed else x.through(layer)


def pool(
    x: Value,
    function: Pooling,
    window: WindowGeometry,
    ceil_mode: bool = False,
    count_padding: bool = False,
) -> Value:
    """A pool.

    With `count_padding`, the padding counts as zeros, except for what `ceil_mode` adds.
    """
    whole = window.with_ceil_mode() if ceil_mode else window
    if count_padding and any(pair != (0, 0) for pair in window.padding):
        x = x.composed(movement.pad, [(0, 0), *window.padding, (0, 0)])
        pairs = zip(whole.padding, window.padding, strict=True)
        whole = replace(
            whole,
            padding=tuple((0, after - counted) for (_, after), (_, counted) in pairs),
            padding_rule="fixed" if window.padding_rule == "fixed" else "other",
        )
    return x.through(ly.Pool(function=function, window=whole.extents, **whole.options))


def overlap_add(blocks: Value, image: Sequence[Dim], window: WindowGeometry) -> Value:
    """col2im: from [..., channels * elements of a window, windows] to [..., channels, *image].

    It is a transposed convolution that puts each channel at its place in the window.
    """
    size = math.prod(window.extents)
    if blocks.rank < 2 or size > _LARGEST_BLOCK:
        raise ModelError(
            f"blocks of {list(window.extents)} are too large, or do not fit {list(blocks.shape)}"
        )
    counts, cuts = [], []
    for n, span, stride, (before, after) in zip(
        image, window.spans, window.strides, window.padding, strict=True
    ):
        room = before + n + after - span
        counts.append(room // stride + 1)
        cuts.append((before, after - room % stride))
    outer = (*blocks.shape[:-2], blocks.shape[-2] // size)
    rows = blocks.reshape((dims.product(outer), size, *counts)).move_axis(1, -1)
    places = np.eye(size, dtype=FLOAT32).reshape(1, *window.extents, size)
    y = conv(rows, places, None, window.strides, window.dilations, cuts, transposed=True)
    return y.reshape((*outer, *image))
