"""The audio front end: windows, Fourier transforms and mel filters.

A transform is a dense layer or a convolution with a fixed basis, which suits frames of audio.
"""

from __future__ import annotations

import functools

import numpy as np

from .... import limits
from ....errors import ModelError, UnsupportedError
from ....graph import Array, Tensor, compose
from ....graph.compose import axis_of
from ....graph.layers import Conv, Dense
from ...composites import functions as fn
from ..scope import Scope
from ..table import operator
from ..tensors import dtype_of

_LONGEST = 4096  # points; the basis grows with the square


def _window(
    cosines: tuple[float, ...],
    b: Scope,
    size: Tensor,
    *,
    output_datatype: int = 1,
    periodic: bool = True,
) -> Tensor:
    n = _bounded(b.whole(size, "the size"), "the size", limits.LAYERS)
    angles = np.arange(n) * 2 * np.pi / max(n - (not periodic), 1)
    values = sum(weight * np.cos(k * angles) for k, weight in enumerate(cosines))
    return fn.cast(b, Tensor.of(values), dtype_of(output_datatype))


operator("HannWindow")(functools.partial(_window, (0.5, -0.5)))
operator("BlackmanWindow")(functools.partial(_window, (0.42, -0.5, 0.08)))


@operator("HammingWindow")
def hamming_window(
    b: Scope,
    size: Tensor,
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    output_datatype: int = 1,
    periodic: bool = True,
) -> Tensor:
    cosines = (alpha, -beta) if b.opset >= 29 else (25 / 46, -21 / 46)
    return _window(cosines, b, size, output_datatype=output_datatype, periodic=periodic)


def _bounded(n: object, role: str, most: int = _LONGEST) -> int:
    if not isinstance(n, int) or not 0 < n <= most:
        raise UnsupportedError(f"{role} is {n}, but needs to be a fixed number from 1 to {most:,}")
    return n


def _parts(x: Tensor) -> int:
    if x.rank < 2 or x.shape[-1] not in (1, 2):
        raise ModelError(f"the last axis of {list(x.shape)} is not (real) or (real, imaginary)")
    return x.sizes[-1]


def _basis(results: int, points: int, length: int, inverse: bool = False) -> Array:
    """[results, 2, points, 2]: from each point's real and imaginary part to each result's."""
    turns = np.outer(np.arange(results), np.arange(points)) % length
    angles = np.arange(length) * (2 if inverse else -2) * np.pi / length
    cos, sin = (f(angles).astype(np.float32)[turns] for f in (np.cos, np.sin))
    return np.stack([np.stack([cos, -sin], -1), np.stack([sin, cos], -1)], 1)


@operator("DFT")
def fourier_transform(
    b: Scope,
    x: Tensor,
    points: Tensor | None = None,
    along: Tensor | None = None,
    *,
    axis: int | None = None,
    inverse: bool = False,
    onesided: bool = False,
) -> Tensor:
    parts = _parts(x)
    usual = 1 if b.opset < 20 else -2
    axis = axis_of(b.whole(along, "axis") if along else usual if axis is None else axis, x.rank)
    given = _bounded(x.shape[axis], "the length of the signal")
    to_real = inverse and onesided
    length = b.whole(points, "dft_length") if points else 2 * (given - 1) if to_real else given
    half = _bounded(length, "dft_length") // 2 + 1
    used = min(given, half if to_real else length)
    basis = _basis(half if onesided and not inverse else length, used, length, inverse)[..., :parts]
    if to_real:  # each frequency stands for its mirror image too, if it has one
        basis = basis[:, :1] * np.where(2 * np.arange(used) % length, 2, 1)[:, None]
    weights = basis.reshape(-1, used * parts) / (length if inverse else 1)
    rows = compose.move_axis(b, compose.take_run(b, x, axis, 0, used), axis, -2)
    lead = rows.shape[:-2]
    y = b.one(Dense(weights=Tensor.of(weights)), compose.reshape(b, rows, (*lead, used * parts)))
    return compose.move_axis(b, compose.reshape(b, y, (*lead, *basis.shape[:2])), -2, axis)


@operator("STFT")
def short_time_transform(
    b: Scope,
    x: Tensor,
    step: Tensor,
    window: Tensor | None = None,
    points: Tensor | None = None,
    *,
    onesided: bool = True,
) -> Tensor:
    x = compose.unsqueeze(b, x, 2) if x.rank == 2 else x
    size = b.whole(points, "frame_length") if points else window.size if window else None
    length = _bounded(size, "frame_length")
    basis = _basis(length // 2 + 1 if onesided else length, length, length)[..., : _parts(x)]
    if window:
        if window.shape != (length,):
            raise ModelError(f"the window has shape {list(window.shape)}, but needs [{length}]")
        basis = basis * b.constant(window, "the window")[:, None]
    layer = Conv(
        weights=Tensor.of(basis.reshape(-1, *basis.shape[2:])),
        strides=(b.whole(step, "frame_step"),),
        dilations=(1,),
        padding=((0, 0),),
    )
    y = b.one(layer, x)
    return compose.reshape(b, y, (*y.shape[:2], len(basis), 2))


@operator("MelWeightMatrix")
def mel_weights(
    b: Scope,
    bands: Tensor,
    points: Tensor,
    rate: Tensor,
    low: Tensor,
    high: Tensor,
    *,
    output_datatype: int = 1,
) -> Tensor:
    """Triangles whose corners lie on whole frequency bins, evenly spaced in mels."""
    count = _bounded(b.whole(bands, "num_mel_bins"), "num_mel_bins")
    length = _bounded(b.whole(points, "dft_length"), "dft_length")
    edges = np.array([b.scalar(low, "the lower edge"), b.scalar(high, "the upper edge")])
    first, last = np.log1p(edges / 700)
    hertz = 700 * np.expm1(first + np.arange(count + 2) * (last - first) / (count + 2))
    corners = (length + 1) * hertz // b.whole(rate, "sample_rate")
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    bins = np.arange(length // 2 + 1)[:, None]
    sides = np.where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    weights = np.where(bins == peak, 1, sides.clip(0, None))
    return fn.cast(b, Tensor.of(weights), dtype_of(output_datatype))
