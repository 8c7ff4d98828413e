"""PyTorch's Fourier transforms, and its functions of complex tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ....errors import UnsupportedError
from ....graph import Array, Dim
from ....ops import complex_numbers, fourier, windows
from ....ops.complex_numbers import Complex, as_complex, by_part
from ....ops.values import Value, concat, stack
from ..symbolic_shapes import shape_env
from .arithmetic import ARITHMETIC
from .movement import MOVEMENT


def _of_several(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda tensors, dim=0: by_part(function)(list(map(as_complex, tensors)), dim)


def _pad(x: Complex, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    return by_part(MOVEMENT["pad"])(x, pad, mode, as_complex(value or 0))


def _transform(
    inverse: bool, onesided: bool, x: Any, n: Dim | None = None, dim: int = -1, norm: Any = None
) -> Any:
    def moved(x: Any, source: int, target: int) -> Any:
        move = by_part(Value.move_axis) if isinstance(x, Complex) else Value.move_axis
        return move(x, source, target)

    env = shape_env(x.real if isinstance(x, Complex) else x)
    given = env.specialize(x.shape[dim])
    length = (
        env.specialize(n) if n is not None else 2 * (given - 1) if inverse and onesided else given
    )
    scale = length ** ({"ortho": 0.5, "forward": 1}.get(norm, 0) * (1 if inverse else -1))
    return moved(fourier.dft(moved(x, dim, -1), length, inverse, onesided, scale), -1, dim)


def _window(window: Value | None, length: int | None, n_fft: int) -> Array:
    return fourier.centred(window.array if window else np.ones(length or n_fft), n_fft, "n_fft")


def _stft(
    x: Value,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Value | None = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Any:
    """The form that `torch.stft` calls once it has padded the signal."""
    if align_to_window:
        raise UnsupportedError("align_to_window")
    weights = _window(window, win_length, n_fft) * n_fft ** (-0.5 * normalized)
    signal = x.unsqueeze(*range(2 - x.rank)).unsqueeze(2)
    step, half = hop_length or n_fft // 4, onesided is not False
    z = fourier.stft(signal, weights, step, half)
    parts = [part.swap_axes(1, 2).squeeze(*range(2 - x.rank)) for part in (z.real, z.imag)]
    return Complex(*parts) if return_complex else stack(parts, -1)


def _istft(
    x: Complex,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Value | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Dim | None = None,
    return_complex: bool = False,
) -> Value:
    if return_complex:
        raise UnsupportedError("return_complex")
    shape, half, added = _window(window, win_length, n_fft), n_fft // 2 + 1, range(3 - x.real.rank)
    parts = [part.unsqueeze(*added).take_run(1, 0, half) for part in (x.real, x.imag)]
    frames = concat([part.swap_axes(1, 2) for part in parts], 2)
    basis = fourier.basis(half, 2, n_fft, True, True).swapaxes(2, 3).reshape(1, n_fft, -1)

    def overlapped(frames: Value, weights: Array) -> Value:
        margins = [(center * (n_fft // 2), center * (n_fft // 2) * (length is None))]
        y = windows.conv(frames, weights, None, hop_length or n_fft // 4, 1, margins, 1, True)
        return y.squeeze(2).take_range(1, None, length)

    signal = overlapped(frames, basis * shape[:, None] * n_fft ** (0.5 * normalized))
    ones = frames.lift(1.0).broadcast_to((1, frames.shape[1], 1))
    y = signal / overlapped(ones, shape[None, :, None] ** 2)
    missing = 0 if length is None else length - y.shape[1]
    return windows.pad(y, {1: (0, missing)}).squeeze(*added)


_TRANSFORMS = {
    f"fft_{'i' * inverse}{'r' * onesided}fft": functools.partial(_transform, inverse, onesided)
    for inverse in (False, True)
    for onesided in (False, True)
}
_MOVES = (
    "view reshape flatten unflatten squeeze unsqueeze permute transpose swapaxes movedim T mT "
    "expand repeat chunk split unbind select narrow unfold flip roll __getitem__ "
    "contiguous clone detach cpu"
)

# Functions of real tensors.
TO_COMPLEX: dict[str, Callable[..., Any]] = {
    **_TRANSFORMS,
    "stft": _stft,
    "complex": complex_numbers.joined,
    "polar": complex_numbers.polar,
    "view_as_complex": lambda x: Complex(x.take(-1, 0), x.take(-1, 1)),
}

# Functions with a complex argument.
OF_COMPLEX: dict[str, Callable[..., Any]] = {
    **_TRANSFORMS,
    **{name: by_part(MOVEMENT[name]) for name in _MOVES.split()},
    **{name: by_part(ARITHMETIC[name]) for name in ("sum", "mean", "neg")},
    **{name: _of_several(MOVEMENT[name]) for name in ("cat", "concat", "stack")},
    **complex_numbers.ARITHMETIC,
    "rsub": lambda x, other: complex_numbers.ARITHMETIC["subtract"](other, x),
    "pad": _pad,
    "view_as_real": lambda x: stack([x.real, x.imag], -1),
    "istft": _istft,
}
