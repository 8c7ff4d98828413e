"""Audio front ends: `keras.ops`, which returns a spectrum as a pair, and `tf.signal`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ...errors import UnsupportedError
from ...graph import Array
from ...graph.tensor import FLOAT32
from ...ops import complex_numbers, fourier, windows
from ...ops.complex_numbers import Complex
from ...ops.values import Value
from .package import cast, dtype_of


def _window(name: Any, length: int) -> Array:
    coefficients = {"hann": (0.5, -0.5), "hamming": (0.54, -0.46), None: (1.0,)}
    if not isinstance(name, str | None) or name not in coefficients:
        raise UnsupportedError("a window other than Hann's, Hamming's or none")
    return fourier.cosine_window(coefficients[name], length)


def _short_time(x: Value, window: Array, step: int, length: int) -> list[Value]:
    rows = x.cast(FLOAT32).unsqueeze(0).merge(0, -2).unsqueeze(2)
    z = fourier.stft(rows, window, step, True, length)
    return [part.reshape((*x.shape[:-1], *part.shape[1:])) for part in (z.real, z.imag)]


def _stft(
    x: Value,
    sequence_length: int,
    sequence_stride: int,
    fft_length: int,
    window: Any = "hann",
    center: bool = True,
) -> list[Value]:
    shape = fourier.centred(_window(window, sequence_length), fft_length, "fft_length")
    x = windows.pad(x, {x.rank - 1: (center * (fft_length // 2),) * 2}, "reflect")
    return _short_time(x, shape, sequence_stride, fft_length)


def _tensorflow_stft(
    x: Value, frame_length: int, frame_step: int, fft_length: int | None = None
) -> Complex:
    """TensorFlow's Hann window is periodic only at an even length."""
    size, odd = fourier.checked_length(frame_length, "frame_length"), frame_length % 2
    window = np.pad(_window("hann", size - odd), (0, odd))
    return Complex(*_short_time(x, window, frame_step, fft_length or 1 << (size - 1).bit_length()))


def _rfft(x: Value, fft_length: Any = None) -> list[Value]:
    z = fourier.dft(x, fft_length or x.shape[-1], False, True)
    return [z.real, z.imag]


def _irfft(x: list[Value], fft_length: Any = None) -> Any:
    return fourier.dft(Complex(*x), fft_length or 2 * (x[0].shape[-1] - 1), True, True)


def _frames(x: Value, sequence_length: int, sequence_stride: int) -> Value:
    return windows.frames(x, x.rank - 1, sequence_length, sequence_stride)


def _overlap_and_add(x: Value, frame_step: int) -> Value:
    size = fourier.checked_length(x.shape[-1], "the length of a frame")
    samples = ((x.shape[-2] - 1) * frame_step + size,)
    window = windows.WindowGeometry.over(samples, [size], frame_step, 1, "valid")
    return windows.overlap_add(x.swap_axes(-1, -2), samples, window).squeeze(-2)


def _cast(x: Value, dtype: Any) -> Any:
    wanted = dtype_of(dtype)
    return complex_numbers.as_complex(x.cast(FLOAT32)) if wanted.kind == "c" else cast(x, dtype)


OPERATORS: dict[str, Callable[..., Any]] = {
    "stft": _stft,
    "rfft": _rfft,
    "irfft": _irfft,
    "extract_sequences": _frames,
}

TENSORFLOW: dict[str, Callable[..., Any]] = {
    "stft": _tensorflow_stft,
    "frame": _frames,
    "overlap_and_add": _overlap_and_add,
    "complex": complex_numbers.joined,
    "cast": _cast,
}
