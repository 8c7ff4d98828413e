"""The left operand of an integer product: rows that are *staged* for the microkernel.

Staging quantizes a float row, converts it to the type that `dot` takes, and stores the words that
the product's epilogue needs after it. `packing` describes the layout and the zero points.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from .....arithmetic import dynamic
from .....arithmetic.primitives import Value
from .....graph.tensor import FLOAT32, INT8, INT32
from ....kernels.code import Buffer, Symbolic
from ...llvm.code import LlvmCode
from ...llvm.processor import SIGN_MAGNITUDE
from .packing import ROW_NEGATIVES, ROW_SCALE, ROW_SUM, ROW_ZERO, Packing


class Staging(Packing):
    def staged(self, code: LlvmCode, values: Symbolic) -> Symbolic:
        """Integers as `dot` takes them, but with their signs still in place."""
        converted: Symbolic = code.cast(
            values, INT8 if self.operand == SIGN_MAGNITUDE else self.operand
        )
        return converted + self.shift % 256 if self.shift else converted

    def stage_rows(
        self,
        code: LlvmCode,
        numbers: tuple[Value, Value],
        depth: Symbolic,
        places: Callable[[Symbolic], tuple[Buffer, Buffer]],
    ) -> None:
        """Stage the rows from one number up to another. `places` gives a source and its row.

        Each row gets `row_bytes(depth)` bytes from `depth` elements, with anything in the gap.
        """
        first, stop = numbers
        if self.form.dynamic:  # in a pass of its own, where the divisions of several rows overlap
            with code.loop(stop, first) as i:
                source, row = places(i)
                words = code.view(self.row_words(code, row, depth), FLOAT32)
                scale = _row_scale(code, source, depth, self.form.dynamic == "symmetric")
                for word, value in enumerate(scale):
                    code.store(words, word, value)
        with code.loop(stop, first) as i:
            self._stage_row(code, *places(i), depth)

    def _stage_row(self, code: LlvmCode, source: Buffer, row: Buffer, depth: Symbolic) -> None:
        form, target = self.form, code.view(row, self.operand)
        words = self.row_words(code, row, depth)
        if form.dynamic:
            scale = dynamic.RowScale(*(code.load(code.view(words, FLOAT32), i) for i in range(3)))
        width = self.isa.bytes // target.dtype.itemsize
        total, negatives = (
            code.variable(code.spread(code.literal(0, INT32), width)) for _ in range(2)
        )
        for span in code.spans(depth, width):
            values = span.load(source)
            if form.integer:
                values = self.staged(
                    code, dynamic.quantize(code, values, scale) if form.dynamic else values
                )
            if self.operand == SIGN_MAGNITUDE:
                values = span.keep(values, 0)
                negatives.set(negatives.get() + code.cast(code.minimum(values, 0), INT32))
                code.store_vector(target + code.lane(span.index, 0), _sign_magnitude(code, values))
            else:
                code.store_vector(target + code.lane(span.index, 0), values)
            if form.offset_weights:
                total.set(total.get() + span.keep(code.cast(values, INT32), 0))
        if form.dynamic:
            code.store(words, ROW_ZERO, code.cast(scale.zero_point, INT32) + self.shift)
            code.store(code.view(words, FLOAT32), ROW_SCALE, scale.scale)
        if form.offset_weights:
            code.store(words, ROW_SUM, code.across("sum", total.get()))
        if self.operand == SIGN_MAGNITUDE:
            code.store(words, ROW_NEGATIVES, code.across("sum", negatives.get()))


def _sign_magnitude(code: LlvmCode, values: Symbolic) -> Symbolic:
    magnitudes, signs = (code.bitcast(x, INT32) for x in (code.abs(values), values >> 7))
    order = (i // 2 + i % 2 * signs.width for i in range(2 * signs.width))
    staged: Symbolic = code.bitcast(code.shuffle(magnitudes, signs, order), SIGN_MAGNITUDE)
    return staged


def _row_scale(
    code: LlvmCode, source: Buffer, depth: Symbolic, symmetric: bool
) -> dynamic.RowScale:
    # Magnitudes order as their bits do, with infinity and NaN last. Negative floats are the
    # greatest as unsigned integers, and positive ones as signed.
    low, high = (
        code.variable(code.spread(code.literal(start, dtype), code.width))
        for start, dtype in ((2**31, np.uint32), (0, INT32))
    )
    for span in code.spans(depth):
        values = span.keep(span.load(source), 0.0)
        for end in (low, high):
            end.set(code.maximum(end.get(), code.bitcast(values, end.get().dtype)))
    least, most = (code.bitcast(code.across("max", end.get()), FLOAT32) for end in (low, high))
    return dynamic.row_scale(code, least, most, least * 0.0 + most * 0.0, symmetric)
