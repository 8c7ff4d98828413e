"""The audio front end: windows, Fourier transforms and mel filters."""

from __future__ import annotations

import functools

import numpy as np

from .... import limits
from ....errors import ModelError
from ....graph import Tensor
from ....graph.compose import axis_of
from ....ops import fourier
from ....ops.complex_numbers import Complex
from ....ops.fourier import checked_length
from ....ops.values import Value, stack
from ..builder import OnnxBuilder
from ..registry import operator
from ..tensors import dtype_of


def _window(
    coefficients: tuple[float, ...],
    b: OnnxBuilder,
    size: Value,
    *,
    output_datatype: int = 1,
    periodic: bool = True,
) -> Value:
    n = checked_length(b.integer(size.tensor, "the size"), "the size", limits.LAYERS)
    window = fourier.cosine_window(coefficients, n, periodic)
    return size.lift(Tensor.of(window)).cast(dtype_of(output_datatype))


operator("HannWindow")(functools.partial(_window, (0.5, -0.5)))
operator("BlackmanWindow")(functools.partial(_window, (0.42, -0.5, 0.08)))


@operator("HammingWindow")
def hamming_window(
    b: OnnxBuilder,
    size: Value,
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    output_datatype: int = 1,
    periodic: bool = True,
) -> Value:
    coefficients = (alpha, -beta) if b.opset >= 29 else (25 / 46, -21 / 46)
    return _window(coefficients, b, size, output_datatype=output_datatype, periodic=periodic)


def _parts(x: Value) -> int:
    if x.rank < 2 or x.shape[-1] not in (1, 2):
        raise ModelError(f"the last axis of {list(x.shape)} is not (real) or (real, imaginary)")
    return x.tensor.sizes[-1]


@operator("DFT")
def fourier_transform(
    b: OnnxBuilder,
    x: Value,
    points: Tensor | None = None,
    along: Tensor | None = None,
    *,
    axis: int | None = None,
    inverse: bool = False,
    onesided: bool = False,
) -> Value:
    parts = [x.take(-1, i) for i in range(_parts(x))]
    usual = 1 if b.opset < 20 else -2
    axis = axis_of(b.integer(along, "axis") if along else usual if axis is None else axis, x.rank)
    given = checked_length(x.shape[axis], "the length of the signal")
    usual_length = 2 * (given - 1) if inverse and onesided else given
    length = b.integer(points, "dft_length") if points else usual_length
    real, *imag = (part.move_axis(axis, -1) for part in parts)
    z = fourier.dft(Complex(real, *imag) if imag else real, length, inverse, onesided)
    results = [z.real, z.imag] if isinstance(z, Complex) else [z]
    return stack([y.move_axis(-1, axis) for y in results], -1)


@operator("STFT")
def short_time_transform(
    b: OnnxBuilder,
    x: Value,
    step: Tensor,
    window: Tensor | None = None,
    points: Tensor | None = None,
    *,
    onesided: bool = True,
) -> Value:
    x = x.unsqueeze(2) if x.rank == 2 else x
    size = b.integer(points, "frame_length") if points else window.size if window else None
    length = checked_length(size, "frame_length")
    if window and window.shape != (length,):
        raise ModelError(f"the window has shape {list(window.shape)}, but needs [{length}]")
    _parts(x)
    shape = b.constant(window, "the window") if window else np.ones(length)
    z = fourier.stft(x, shape, b.integer(step, "frame_step"), onesided)
    return stack([z.real, z.imag], -1)


@operator("MelWeightMatrix")
def mel_weights(
    b: OnnxBuilder,
    bands: Tensor,
    points: Tensor,
    rate: Tensor,
    low: Tensor,
    high: Tensor,
    *,
    output_datatype: int = 1,
) -> Value:
    """Triangles whose corners lie on whole frequency bins, evenly spaced in mels."""
    count = checked_length(b.integer(bands, "num_mel_bins"), "num_mel_bins")
    length = checked_length(b.integer(points, "dft_length"), "dft_length")
    edges = np.array([b.scalar(low, "the lower edge"), b.scalar(high, "the upper edge")])
    first, last = np.log1p(edges / 700)
    hertz = 700 * np.expm1(first + np.arange(count + 2) * (last - first) / (count + 2))
    corners = (length + 1) * hertz // b.integer(rate, "sample_rate")
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    bins = np.arange(length // 2 + 1)[:, None]
    sides = np.where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    weights = np.where(bins == peak, 1, sides.clip(0, None))
    return Value(b, Tensor.of(weights)).cast(dtype_of(output_datatype))
