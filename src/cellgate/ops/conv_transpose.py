"""Transposed convolution, as plain convolutions whose results are interleaved.

An output's *phase* is its position modulo the stride, and decides which taps reach it.
"""

from __future__ import annotations

import math
import operator
from itertools import chain, groupby
from typing import NamedTuple

import numpy as np

from .. import limits
from ..errors import ModelError
from ..graph import Array, GraphBuilder, Quantization, Tensor, compose
from ..graph.layers import Conv
from ..graph.tensor import FLOAT32
from .movement import crop, positive


class _Phases(NamedTuple):
    """Neighbouring phases of one axis, and the taps of the polyphase window that they use."""

    phases: range
    taps: range


def conv_transpose(b: GraphBuilder, x: Tensor, layer: Conv) -> Tensor:
    """Each input position adds the weights, times its value, to a window of the output.

    x is [batch, *space, channels]. The layer's strides lie between those windows, and its padding
    is cut from the output, or added to it where negative.
    """
    if not x.rank - 2 == len(layer.extents) == len(layer.strides) == len(layer.dilations):
        raise ModelError(f"window {list(layer.extents)} does not fit shape {list(x.shape)}")
    one_window = [(n - 1) * gap + 1 for n, gap in zip(layer.extents, layer.dilations, strict=True)]
    unpadded = layer.replace(padding=((0, 0),) * len(one_window))
    if problem := next(unpadded.problems(x.like((1, *one_window, x.shape[-1]))), None):
        raise ModelError(problem)
    # One plain convolution gives the `stride` positions that follow each input, as its channels.
    plain = _by_phase(layer)
    margins, cuts = [], []
    for i, (stride, (before, after)) in enumerate(zip(layer.strides, layer.padding, strict=True)):
        head = (plain.extents[i] - 1) * plain.dilations[i] - before // stride
        margins.append((head, (one_window[i] - 1 - after) // stride))
        length = (x.shape[i + 1] - 1) * stride + one_window[i] - before - after
        cuts.append((before - before // stride * stride, length))
    cropped = crop(b, x, [(0, 0), *margins, (0, 0)])
    plain = plain.replace(padding=tuple(positive(margins)))
    # Zeros fill the phases that have fewer taps. Times infinity or NaN they would give NaN, so in
    # floats those phases get convolutions of their own.
    runs = [
        _runs(n, stride, dilation) if x.dtype == FLOAT32 else [_Phases(range(stride), range(most))]
        for n, stride, dilation, most in zip(
            layer.extents, layer.strides, layer.dilations, plain.extents, strict=True
        )
    ]

    def joined(later: tuple[_Phases, ...]) -> Tensor:
        """The outputs in these phases of the last axes, and in all phases of the other axes."""
        axis = len(runs) - len(later)
        if not axis:
            return _convolved(b, cropped, plain, layer.strides, later)
        parts = [(joined((run, *later)), len(run.phases)) for run in runs[axis - 1]]
        return _interleaved(b, parts, axis, layer.groups)

    y = joined(())
    for axis, cut in enumerate(cuts, 1):
        y = compose.take_run(b, y, axis, *cut)
    return y


def _by_phase(layer: Conv) -> Conv:
    """The polyphase form: a stride-1 convolution with output channels [groups, *strides, rest]."""
    weights, outputs = layer.weights.array, layer.weights.sizes[0]
    taps = list(zip(layer.extents, layer.strides, layer.dilations, strict=True))
    gaps = [1 if stride == 1 else dilation for _, stride, dilation in taps]
    extents = [(n - 1) * gap // stride + 1 for (n, stride, _), gap in zip(taps, gaps, strict=True)]
    shape = [layer.groups, outputs // layer.groups, *map(operator.mul, extents, layer.strides)]
    if math.prod(shape) * weights.shape[-1] * weights.itemsize > limits.CONSTANT_BYTES:
        raise ModelError(f"strides {list(layer.strides)} or their dilations are too large")
    spread = np.full((*shape, weights.shape[-1]), layer.weights.zero_point, weights.dtype)
    places = (slice(0, n * gap, gap) for n, gap in zip(layer.extents, gaps, strict=True))
    spread[:, :, *places] = weights.reshape(*shape[:2], *weights.shape[1:])
    split = spread.reshape(*shape[:2], *chain(*zip(extents, layer.strides, strict=True)), -1)
    rank = len(extents)
    phases = np.moveaxis(split, range(3, 2 * rank + 2, 2), range(1, rank + 1))
    mirrored = np.flip(phases.reshape(-1, *extents, weights.shape[-1]), tuple(range(1, rank + 1)))

    channels = np.tile(np.arange(outputs).reshape(layer.groups, -1), math.prod(layer.strides))
    return layer.replace(
        weights=_of_channels(layer.weights, channels.ravel(), mirrored),
        bias=layer.bias and _of_channels(layer.bias, channels.ravel()),
        strides=(1,) * rank,
        dilations=tuple(map(operator.floordiv, layer.dilations, gaps)),
    )


def _of_channels(old: Tensor, channels: Array, data: Array | None = None) -> Tensor:
    """A parameter for these output channels, with their scales. `data` replaces their values."""
    known = old.quantization
    if known and known.scales.size > 1:
        known = Quantization(tuple(known.scales[channels]), known.zero_point)
    return Tensor.of(old.array[channels] if data is None else data, known)


def _runs(extent: int, stride: int, dilation: int) -> list[_Phases]:
    """Groups the phases of one axis by the taps that reach them."""
    gap = 1 if stride == 1 else dilation
    last, step = (extent - 1) * gap // stride, gap // math.gcd(gap, stride)
    taps = [range(0)] * stride
    for offset, phase in (divmod(i * gap, stride) for i in range(extent)):
        taps[phase] = range(last - offset, taps[phase].stop or last - offset + 1, step)
    grouped = ((used, list(phases)) for used, phases in groupby(range(stride), taps.__getitem__))
    return [_Phases(range(phases[0], phases[-1] + 1), used) for used, phases in grouped]


def _convolved(
    b: GraphBuilder, x: Tensor, plain: Conv, strides: tuple[int, ...], runs: tuple[_Phases, ...]
) -> Tensor:
    """The channels of the polyphase convolution's result that belong to these phases."""
    numbers = np.arange(plain.weights.sizes[0]).reshape(plain.groups, *strides, -1)
    channels = numbers[:, *(slice(run.phases.start, run.phases.stop) for run in runs)].ravel()
    bias = plain.bias and _of_channels(plain.bias, channels)
    if not all(run.taps for run in runs):
        level = np.clip(bias.real() if bias else np.zeros(channels.size), *plain.bounds)
        shape = (*plain.outputs(x)[0].shape[:-1], channels.size)
        return compose.broadcast_to(b, Tensor.of(level.astype(FLOAT32)), shape)
    weights, margins, dilations = plain.weights.array[channels], [], []
    for i, (_, taps) in enumerate(runs):
        (before, after), gap = plain.padding[i], plain.dilations[i]
        weights = weights.take(taps, i + 1)
        margins.append((before - taps[0] * gap, after - (plain.extents[i] - 1 - taps[-1]) * gap))
        dilations.append(gap * taps.step if len(taps) > 1 else 1)
    part = plain.replace(
        weights=_of_channels(plain.weights, channels, weights),
        bias=bias,
        dilations=tuple(dilations),
        padding=tuple(positive(margins)),
    )
    return crop(b, b.one(part, x), [(0, 0), *margins, (0, 0)])


def _interleaved(
    b: GraphBuilder, parts: list[tuple[Tensor, int]], axis: int, groups: int
) -> Tensor:
    """Moves an axis's phases out of the channels, to follow its positions.

    Each part comes with the number of phases that it holds.
    """
    stride = sum(count for _, count in parts)
    if stride == 1:
        return parts[0][0]
    moved = []
    for y, count in parts:
        *outer, channels = y.shape
        split = compose.reshape(b, y, (*outer, groups, count, channels // (groups * count)))
        y = compose.move_axis(b, split, -2, axis + 1)
        # The groups are merged again before a concatenation, whose axes LiteRT limits.
        moved.append(compose.reshape(b, y, (*y.shape[:-2], channels // count)) if parts[1:] else y)
    outer[axis] *= stride
    return compose.reshape(b, compose.concat(b, moved, axis + 1), (*outer, channels // count))
