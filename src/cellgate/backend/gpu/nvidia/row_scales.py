"""Brings the float rows of a product into the range of their float16 halves.

A gate needs only a small absolute error, so one scale serves all rows of a recurrent layer's
input. Other layers need a small relative error at any magnitude. There a block first tries the
scale that suits ordinary rows, and notes each row's largest element. If a row did not fit, the
block multiplies again, with a power of two of its own for that row.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ....graph.tensor import FLOAT32, INT32
from ...kernels.code import Symbolic
from .ptx import NvidiaCode

_ORDINARY = 2.0**6  # the first scale, which suits rows whose largest element is 0.001 to 1,000
_LOW, _HIGH = 2.0**-4, 65_000.0  # between these, the halves keep 21 bits of the largest element
_BIAS, _TARGET = 127, 14  # of a float32 exponent; the exponent that a rescaled row gets


class FixedScale:
    def __init__(self, code: NvidiaCode, scale: Symbolic) -> None:
        self._code, self._scale = code, scale

    def scaled(self, number: int, vector: str) -> list[str]:
        """The components of a float4 from one of this thread's rows."""
        return [self._code.raw("float", f"{vector}.{c} * {self._scale.text}") for c in "xyzw"]

    @contextlib.contextmanager
    def attempts(self) -> Iterator[None]:
        """Wraps the code that multiplies and stores the sums, which may be repeated."""
        yield
        self._code.barrier()

    def inverse(self, row: Symbolic) -> Symbolic | None:
        """What a row's sums are still to be multiplied by."""
        return None


class RowScales(FixedScale):
    """Each `across` neighbouring threads read the same rows, of the block's `rows`."""

    def __init__(self, code: NvidiaCode, rows: int, across: int) -> None:
        self._code, self._across = code, across
        self._rows = [
            code.thread // across + first for first in range(0, rows, code.width // across)
        ]
        self._scales = [code.variable(code.literal(_ORDINARY, FLOAT32)) for _ in self._rows]
        self._peaks = [code.zero(FLOAT32) for _ in self._rows]
        self._inverses, self._again = (
            code.shared(FLOAT32, rows, "inverses"),
            code.shared(INT32, 1, "again"),
        )

    def scaled(self, number: int, vector: str) -> list[str]:
        code, peak = self._code, self._peaks[number]
        pairs = (f"fmax(fabs({vector}.{a}), fabs({vector}.{b}))" for a, b in ("xy", "zw"))
        peak.set(code.define(f"fmax({peak.get().text}, fmax({', '.join(pairs)}))", FLOAT32))
        return FixedScale(code, self._scales[number].get()).scaled(number, vector)

    @contextlib.contextmanager
    def attempts(self) -> Iterator[None]:
        code = self._code
        code.write(self._again, 0, 0, code.thread == 0)
        with code.unrolled(1, 2):
            yield
            for row, scale, own in zip(self._rows, self._scales, self._peaks, strict=True):
                peak = own.get()
                for bit in range(self._across.bit_length() - 1):
                    peak = code.math("fmax", peak, code.swap_lanes(peak, 1 << bit))
                inverse = (2 * _BIAS << 23) - code.bitcast(scale.get(), INT32)
                code.write(
                    self._inverses,
                    row,
                    code.bitcast(inverse, FLOAT32),
                    code.thread % self._across == 0,
                )
                unfit = (peak * scale.get() < _LOW) | (peak * scale.get() > _HIGH)
                with code.when(unfit & (peak > 0.0) & (peak < float("inf"))):
                    exponent = 2 * _BIAS + _TARGET - (code.bitcast(peak, INT32) >> 23)
                    scale.set(code.bitcast(code.minimum(exponent, 2 * _BIAS - 1) << 23, FLOAT32))
                    code.write(self._again, 0, 1)
            code.barrier()
            with code.when(code.read(self._again) == 0):
                code.line("break;")

    def inverse(self, row: Symbolic) -> Symbolic | None:
        return self._code.read(self._inverses, row)
