"""A dense layer or convolution whose weights are a windowed DFT, computed by an FFT.

Audio models hold their short-time Fourier transform as such a layer. It is recognised only if each
weight equals the window times a sine or cosine to within float32 rounding.

The lanes of a vector are frames, so no butterfly crosses lanes, and a frame gets the same bits
wherever it stands. A real frame of N samples is transformed as N / 2 complex ones, in place, by
decimation in time, and one last pass separates the spectra of its even and odd samples.
"""

from __future__ import annotations

import cmath
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .....graph import Array, DType, Node
from .....graph.layers import Conv, Weighted
from .....graph.recording import smaller
from .....graph.tensor import FLOAT32, INT32
from .....lowering.matrix import Matrix
from ....kernels import windows
from ....kernels.code import Buffer, Code, Symbolic
from ....kernels.conv import bounds_of, output_clamp
from ....kernels.kernel import Argument, Call, Kernel, Operation, Scratch
from ...llvm.code import LlvmCode
from ..matmul.indirection import ROWS, row_starts
from ..transpose import HALF, SIDE, column_runs, load_columns, store_columns
from .conv import Im2col, float_rows

_RADICES = (4, 2, 3, 5)
_SHORTEST, _LONGEST = 32, 4096  # samples of a frame
_TOLERANCE = 2.0**-22  # of a weight, relative to the window: a few roundings


class Dft(NamedTuple):
    """Output `i` is `signs[i]` times element `parts[i]` of the spectrum of the windowed frame,
    which has the real and the imaginary part of each frequency in turn."""

    radices: tuple[int, ...]  # their product is half of the transform's length
    window: Array
    parts: Array
    signs: Array


def recognised(layer: Weighted, matrix: Matrix) -> Dft | None:
    outputs, depth = matrix.parts[0].shape
    if matrix.form.integer or min(depth, 2 * outputs) < _SHORTEST:
        return None
    if isinstance(layer, Conv) and {layer.groups, layer.dilations[-1], *layer.extents[:-1]} != {1}:
        return None  # the samples of a frame are not adjacent
    for length, parts, signs in _usual_layouts(outputs):
        if depth <= length <= _LONGEST and (radices := _factored(length // 2)):
            dft = Dft(radices, np.empty(0), parts, signs)
            # A few samples rule out nearly every other matrix.
            if _window(matrix.parts[0], dft, np.arange(1, depth, depth // 5)) is None:
                continue
            if (window := _window(matrix.parts[0], dft, np.arange(depth))) is not None:
                return dft._replace(window=window)
    return None


def _usual_layouts(outputs: int) -> Iterator[tuple[int, Array, Array]]:
    """The length of a one-sided transform with this many outputs, and its `parts` and `signs`."""
    i, half = np.arange(outputs), outputs // 2
    choices = [(2 * outputs - 2, 2 * i), (2 * outputs - 2, 2 * i + 1)]  # only one of the parts
    if outputs % 2 == 0:  # both parts, one after the other or interleaved
        choices += (outputs - 2, 2 * (i % half) + i // half), (outputs - 2, i)
    for length, parts in choices:
        for sign in (1, -1):
            yield length, parts, np.where(parts % 2, sign, 1)


def _factored(n: int) -> tuple[int, ...]:
    """Empty if n has a factor that is no radix."""
    found: list[int] = []
    for radix in _RADICES:
        while n % radix == 0:
            found, n = [*found, radix], n // radix
    return tuple(found) if n == 1 else ()


def _root(turns: Array, length: int) -> Array:
    """exp(-2 pi i turns / length), as a last axis of real and imaginary parts with exact zeros."""
    angles = -2 * np.pi / length * np.arange(length)
    roots: Array = np.stack([np.cos(angles), np.sin(angles)], -1).round(15)[turns % length]
    return roots


def _window(weights: Array, dft: Dft, samples: Array) -> Array | None:
    """The window at these samples, if there is one that explains their weights."""
    length, given = 2 * math.prod(dft.radices), weights[:, samples]
    roots = _root(np.arange(length), length)
    basis = roots[np.outer(dft.parts // 2, samples) % length, dft.parts[:, None] % 2]
    basis *= dft.signs[:, None]
    with np.errstate(all="ignore"):
        window: Array = (given * basis).sum(0) / np.maximum((basis**2).sum(0), 1)
        # Where all the sines are zero, a file may hold what rounding left of them.
        slack = _TOLERANCE * np.abs(window) + 1e-12 * np.abs(window).max()
        fits = (np.abs(given - window * basis) <= slack).all()
    return window if fits and window.any() else None


class _Complex(NamedTuple):
    real: Symbolic
    imag: Symbolic

    def plus(self, other: _Complex) -> _Complex:
        return _Complex(self.real + other.real, self.imag + other.imag)

    def minus(self, other: _Complex) -> _Complex:
        return _Complex(self.real - other.real, self.imag - other.imag)

    def times(self, code: LlvmCode, real: Any, imag: Any) -> _Complex:
        return _Complex(
            code.fma(self.real, real, self.imag * -imag),
            code.fma(self.real, imag, self.imag * real),
        )

    def turned(self) -> _Complex:
        """Times -i."""
        return _Complex(self.imag, -self.real)

    def conjugate(self) -> _Complex:
        return _Complex(self.real, -self.imag)


def _butterfly(code: LlvmCode, x: Sequence[_Complex]) -> list[_Complex]:
    """The DFT of a few values."""
    n = len(x)
    if n == 2:
        return [x[0].plus(x[1]), x[0].minus(x[1])]
    if n == 4:
        (a, b), (c, d) = _butterfly(code, x[::2]), _butterfly(code, x[1::2])
        return [a.plus(c), b.plus(d.turned()), a.minus(c), b.minus(d.turned())]
    found = [x[0]] * n
    for j in range(1, n):
        found[0] = found[0].plus(x[j])
        for k in range(1, n):
            root = cmath.exp(-2j * math.pi * j * k / n)
            found[k] = found[k].plus(x[j].times(code, root.real, root.imag))
    return found


@dataclass(frozen=True)
class FftKernel(Kernel):
    """The `items` take turns at vectors of frames, and each has its own part of `work`.

    `order` says where each sample goes there before the first pass.
    """

    radices: tuple[int, ...]

    def signature(self) -> dict[str, DType | None]:
        floats = dict.fromkeys(("x", "y", "window", "roots", "signs", "bias", "bounds"), FLOAT32)
        return {
            **floats,
            "order": INT32,
            "parts": INT32,
            "depth": None,
            "outputs": None,
            "work": FLOAT32,
            "items": None,
            **ROWS,
        }

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        assert isinstance(code, LlvmCode)
        work = args["work"] + item * self.work_size
        with code.loop(args["count"], item * SIDE, args["items"] * SIDE) as top:
            self._emit_frames(code, args, top, work)

    @property
    def work_size(self) -> int:
        """The floats that hold the spectra of `SIDE` frames."""
        return (2 * math.prod(self.radices) + 2) * SIDE

    def _emit_frames(
        self, code: LlvmCode, args: Mapping[str, Any], top: Symbolic, work: Buffer
    ) -> None:
        half = math.prod(self.radices)
        count = code.minimum(args["count"] - top, SIDE)
        frames = [code.minimum(count - 1, i) for i in range(SIDE)]  # spare lanes repeat the last
        starts = row_starts(code, args, top, count)

        def place(table: str, index: Symbolic) -> Buffer:
            return work + code.index(code.load(args[table], index)) * SIDE

        with code.loop(2 * half, args["depth"]) as n:
            code.store_vector(place("order", n), code.spread(code.literal(0, FLOAT32), SIDE))
        sources = [args["x"] + code.load(starts, frame) for frame in frames]
        for n in column_runs(code, args["depth"]):
            for i, sample in enumerate(load_columns(code, [x + n for x in sources])):
                code.store_vector(place("order", n + i), sample * code.load(args["window"], n + i))

        self._transform(code, work, args["roots"])

        targets = [args["y"] + (top + frame) * args["outputs"] for frame in frames]
        clamp = output_clamp(code, args)

        def output(i: Symbolic) -> Any:
            sign, bias = (code.load(args[name], i) for name in ("signs", "bias"))
            return clamp(code.fma(code.load_vector(place("parts", i), SIDE), sign, bias))

        for n in column_runs(code, args["outputs"]):
            store_columns(code, [y + n for y in targets], [output(n + i) for i in range(HALF)])

    def _transform(self, code: LlvmCode, work: Buffer, roots: Buffer) -> None:
        """From the samples in their `order` to twice the spectrum."""
        half, done = math.prod(self.radices), 1

        def get(i: Symbolic | int) -> _Complex:
            return _Complex(*(code.load_vector(work + (2 * i + j) * SIDE, SIDE) for j in (0, 1)))

        def put(i: Symbolic | int, value: _Complex) -> None:
            for j, part in enumerate(value):
                code.store_vector(work + (2 * i + j) * SIDE, part)

        def root(turns: Symbolic) -> list[Symbolic]:
            return [code.load(roots, 2 * turns + j) for j in (0, 1)]

        for radix in self.radices:  # each pass joins transforms of length `done`
            with code.loop(done) as k:
                twiddles = [root(k * (2 * j * half // (done * radix))) for j in range(radix)]
                with code.loop(half, k, done * radix) as first:
                    x = [get(first + j * done) for j in range(radix)]
                    for j in range(1, radix if done > 1 else 0):
                        x[j] = x[j].times(code, *twiddles[j])
                    for j, value in enumerate(_butterfly(code, x)):
                        put(first + j * done, value)
            done *= radix
        put(half, get(0))
        with code.loop(half // 2 + 1) as k:
            a, b = get(k), get(half - k).conjugate()
            even, odd = a.plus(b), a.minus(b).turned().times(code, *root(k))
            put(k, even.plus(odd))
            put(half - k, even.minus(odd).conjugate())


class FftOperation(Operation):
    def __init__(self, node: Node, matrix: Matrix, dft: Dft, threads: int) -> None:
        assert isinstance(node.layer, Weighted)
        half = math.prod(dft.radices)
        reversed_digits = np.arange(half).reshape(dft.radices[::-1]).T.ravel()
        self._args: dict[str, Argument] = {
            "window": (dft.window / 2).astype(FLOAT32),
            "roots": _root(np.arange(2 * half), 2 * half).astype(FLOAT32),
            "order": (2 * reversed_digits[:, None] + (0, 1)).astype(INT32),
            "parts": dft.parts.astype(INT32),
            "signs": dft.signs.astype(FLOAT32),
            "bias": matrix.bias,
            "bounds": bounds_of(node.layer),
            "depth": len(dft.window),
            "outputs": len(dft.parts),
        }
        self._threads = threads
        self._work = half * (8 * len(dft.radices) + 40)
        self._kernel, self._padding = FftKernel(dft.radices), Im2col(FLOAT32, windows.rank_of(node))
        self.kernels = [self._kernel, *[self._padding] * isinstance(node.layer, Conv)]

    def calls(self, node: Node) -> list[Call]:
        (calls, rows, _), (y,) = float_rows(node, self._padding), node.outputs
        vectors = -(-math.prod(y.sizes[:-1]) // SIDE)
        items = smaller(vectors, self._threads)
        work = Scratch(items * self._kernel.work_size * FLOAT32.itemsize)
        args = {**self._args, **rows, "y": y, "work": work, "items": items}
        return [*calls, Call(self._kernel, args, items, vectors * self._work)]
