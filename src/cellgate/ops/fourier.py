"""Fourier transforms as products with a fixed basis, which suits frames of audio.

A complex signal is its *parts*: the real one, and then the imaginary one if there is any.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import UnsupportedError
from ..graph import Array, Dim, Tensor, dims
from ..graph.layers import Conv, Dense
from .complex_numbers import Complex
from .values import Value, concat

_LONGEST = 4096  # points; the basis grows with the square


def checked_length(n: object, role: str, most: int = _LONGEST) -> int:
    """n, which has to be a fixed length within the limit. `role` names it in the error."""
    if not isinstance(n, int) or not 0 < n <= most:
        raise UnsupportedError(f"{role} is {n}, but needs to be a fixed number from 1 to {most:,}")
    return n


def cosine_window(coefficients: Sequence[float], length: int, periodic: bool = True) -> Array:
    """A cosine-sum window. Hann's has the coefficients (0.5, -0.5)."""
    angles = np.arange(length) * 2 * np.pi / max(length - (not periodic), 1)
    return np.asarray(sum(weight * np.cos(k * angles) for k, weight in enumerate(coefficients)))


def centred(window: Array, length: int, role: str) -> Array:
    """The window in the middle of a frame of zeros."""
    spare = checked_length(length, role) - len(window)
    return np.pad(window, (spare // 2, spare - spare // 2))


def basis(given: int, parts: int, length: int, inverse: bool, onesided: bool) -> Array:
    """The DFT matrix for `given` points, as [outputs, their parts, points used, their parts].

    Points beyond the transform's `length` are not used, and missing ones count as zeros. A
    `onesided` spectrum has only the frequencies from 0 up, and its inverse is real.
    """
    half, to_real = checked_length(length, "the transform's length") // 2 + 1, inverse and onesided
    used = min(given, half if to_real else length)
    turns = np.outer(np.arange(half if onesided and not inverse else length), np.arange(used))
    angles = np.arange(length) * (2 if inverse else -2) * np.pi / length
    # Exact zeros keep the phase of a real frequency from jumping between pi and -pi.
    cos, sin = (f(angles).round(12).astype(np.float32)[turns % length] for f in (np.cos, np.sin))
    found = np.stack([np.stack([cos, -sin], -1), np.stack([sin, cos], -1)], 1)[..., :parts]
    if to_real:  # each frequency stands for its mirror image too, if it has one
        found = found[:, :1] * np.where(2 * np.arange(used) % length, 2, 1)[:, None]
    return found / (length if inverse else 1)


def dft(x: Value | Complex, length: Dim, inverse: bool, onesided: bool, scale: float = 1.0) -> Any:
    """The DFT of the last axis. The result is `Complex`, except for a one-sided inverse."""
    parts = [x.real, x.imag] if isinstance(x, Complex) else [x]
    given = checked_length(parts[0].shape[-1], "the length of the signal")
    points = checked_length(length, "the transform's length")
    weights = basis(given, len(parts), points, inverse, onesided) * scale
    results, count, used, _ = weights.shape
    rows = concat([part.take_run(-1, 0, used) for part in parts], -1)
    layer = Dense(weights=Tensor.of(weights.transpose(1, 0, 3, 2).reshape(count * results, -1)))
    y = rows.through(layer, name="fourier")
    return y if count == 1 else _halves(y)


def _halves(y: Value) -> Complex:
    n = y.shape[-1] // 2
    return Complex(y.take_run(-1, 0, n), y.take_run(-1, n, n))


def stft(x: Value, window: Array, step: int, onesided: bool = True, length: int = 0) -> Complex:
    """The STFT, from [batch, samples, parts] to [batch, frames, frequencies].

    The transform's `length` is by default the window's.
    """
    weights = (
        basis(len(window), dims.known(x.shape[-1]), length or len(window), False, onesided)
        * window[:, None]
    )
    layer = Conv(
        weights=Tensor.of(np.concatenate(weights.swapaxes(0, 1))),
        strides=(step,),
        dilations=(1,),
        padding=((0, 0),),
    )
    return _halves(x.through(layer, name="fourier"))
