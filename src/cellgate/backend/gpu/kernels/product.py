"""The matrix product for any device. Kernels take all sizes when they run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ....arithmetic import dynamic
from ....arithmetic.primitives import Value
from ....graph import Array, DType
from ....graph.tensor import FLOAT16, FLOAT32, INT8, INT16, INT32
from ....lowering.matrix import Form, Matrix
from ...kernels.code import Buffer, Symbolic
from ...kernels.conv import output_clamp
from ...kernels.kernel import Argument, Call, Kernel, Scratch
from .code import GpuCode, element_type, variable_type
from .source import GpuKernel

# A thread block computes 8 rows of 32 columns. Each thread takes 4 columns and every 8th term. In a
# block of fewer than 64 threads, each does several such shares.
_ROWS, _COLUMNS, _SLICES = 8, 32, 8
_QUADS = _COLUMNS // 4
_UNBOUNDED = np.array([-np.inf, np.inf], FLOAT32)


def ceil_div(count: Value, size: Value) -> Value:
    return (count + (size - 1)) // size


@dataclass(frozen=True)
class Rows:
    """`count` rows in runs of `run`. Each run starts `pitch` rows after the one before."""

    source: Argument
    count: int
    run: int = 1
    pitch: int = 1

    @property
    def args(self) -> dict[str, Argument]:
        return {"x": self.source, "rows": self.count, "run": self.run, "pitch": self.pitch}

    @staticmethod
    def signature(dtype: DType) -> dict[str, DType | None]:
        return {"x": dtype, "rows": None, "run": None, "pitch": None}

    @staticmethod
    def start(args: Mapping[str, Any], row: Symbolic) -> Symbolic:
        """A row's first element in `x`."""
        start: Symbolic = (row // args["run"] * args["pitch"] + row % args["run"]) * args["depth"]
        return start


@dataclass(frozen=True)
class ProductFormat:
    """The number format of a product, and the code for its sums, four columns at a time.

    Weights are [depth, stride]. Three rows of `stride` words hold the bias, zero points and scales.
    """

    form: Form
    storage: DType

    @property
    def sum_type(self) -> DType:
        return INT32 if self.form.integer else FLOAT32

    def signature(self, prefix: str = "") -> dict[str, DType | None]:
        names = {"weights": self.storage, "words": INT32, "source_zero": None, "stride": None}
        return {prefix + name: dtype for name, dtype in names.items()}

    def sums(
        self,
        code: GpuCode,
        args: Mapping[str, Any],
        rows: list[Buffer],
        column: Symbolic,
        depths: tuple[Value, Value, Value],
    ) -> list[str]:
        """Names of vectors of four sums, one for each row, over `code.loop(*depths)`.

        The loop is unrolled to keep many loads in flight.
        """
        vector, names = f"{variable_type(self.sum_type)}4", [code.name("sum") for _ in rows]
        code.line(f"{vector} {', '.join(f'{name} = 0' for name in names)};")
        first = args["weights"] + column
        zeros = args["words"] + (args["stride"] + column)
        with code.unrolled(max(4, 16 // len(rows)), *depths) as k:
            place = (first + k * args["stride"]).text
            load = f"*(global {element_type(self.storage)}4 *){place}"
            if self.storage == FLOAT16:
                load = f"vloada_half4(0, {place})"
            code.line(f"{vector} w = convert_{vector}({load});")
            if self.form.offset_weights:
                code.line(f"w = w - *(global int4 *){zeros.text};")
            for name, row in zip(names, rows, strict=True):
                x = code.cast(code.read(row, k), self.sum_type)
                if self.form.integer:
                    x = x - code.cast(args["source_zero"], INT32)
                    term = f"as_uint4(mul24(w, make_int4({x.text})))"
                    code.line(f"{name} = as_int4(as_uint4({name}) + {term});")
                else:
                    code.line(f"{name} = {name} + w * {x.text};")
        return names

    def finish(
        self,
        code: GpuCode,
        args: Mapping[str, Any],
        total: Symbolic,
        column: Symbolic,
        row_scale: Symbolic | None,
    ) -> Symbolic:
        """One column's result from its sum."""
        if row_scale is not None:
            scale = code.bitcast(code.read(args["words"], 2 * args["stride"] + column), FLOAT32)
            total = code.cast(total, FLOAT32) * (row_scale * scale)
        return total + code.bitcast(code.read(args["words"], column), self.form.result)


def quantize_row(code: GpuCode, form: Form, row: Buffer, depth: Value, levels: Buffer) -> Symbolic:
    """Quantize a float row into `levels`, less its zero point, and return its scale."""
    low, high, poison = (code.zero(FLOAT32) for _ in range(3))
    with code.loop(depth, code.thread, code.width) as k:
        x = code.read(row, k)
        low.set(code.where(x < low.get(), x, low.get()))
        high.set(code.where(x > high.get(), x, high.get()))
        poison.set(poison.get() + x * 0.0)
    ends = code.across("min", low.get()), code.across("max", high.get())
    scale = dynamic.row_scale(
        code, *ends, code.across("sum", poison.get()), form.dynamic == "symmetric"
    )
    with code.loop(depth, code.thread, code.width) as k:
        level = code.cast(dynamic.quantize(code, code.read(row, k), scale), INT16)
        code.write(levels, k, level - code.cast(scale.zero_point, INT16))
    found: Symbolic = scale.scale
    return found


@dataclass(frozen=True)
class QuantizeRowsKernel(GpuKernel):
    form: Form

    def signature(self) -> dict[str, DType | None]:
        return Rows.signature(FLOAT32) | {"depth": None, "levels": INT16, "row_scales": FLOAT32}

    def write(self, code: GpuCode, args: Mapping[str, Any], item: Symbolic) -> None:
        row, depth = args["x"] + Rows.start(args, item), args["depth"]
        scale = quantize_row(code, self.form, row, depth, args["levels"] + item * depth)
        code.store(args["row_scales"], item, scale)


@dataclass(frozen=True)
class GemmKernel(GpuKernel):
    """y [rows, columns]. A dynamic product's `x` is what `QuantizeRowsKernel` made."""

    terms: ProductFormat

    def signature(self) -> dict[str, DType | None]:
        form = self.terms.form
        rest = {"depth": None, "columns": None, "row_scales": FLOAT32, "y": form.result}
        if form.result == FLOAT32:
            rest["bounds"] = FLOAT32
        return (
            Rows.signature(INT16 if form.dynamic else form.source) | self.terms.signature() | rest
        )

    def write(self, code: GpuCode, args: Mapping[str, Any], item: Symbolic) -> None:
        terms, across = self.terms, args["stride"] // _COLUMNS
        top, left = item // across * _ROWS, item % across * _COLUMNS
        rows = [
            args["x"] + Rows.start(args, code.minimum(top + r, args["rows"] - 1))
            for r in range(_ROWS)
        ]
        tile = _ROWS * _COLUMNS
        parts = code.shared(terms.sum_type, _SLICES * tile, "parts")
        with code.loop(_SLICES * _QUADS, code.thread, code.width) as share:
            part, offset = share // _QUADS, share % _QUADS * 4
            sums = terms.sums(code, args, rows, left + offset, (args["depth"], part, _SLICES))
            for r, name in enumerate(sums):
                place = parts + (part * tile + offset + r * _COLUMNS)
                code.line(f"vstore4({name}, 0, {place.text});")
        code.barrier()
        with code.loop(tile, code.thread, code.width) as i:
            row, column = top + i // _COLUMNS, left + i % _COLUMNS
            with code.when((row < args["rows"]) & (column < args["columns"])):
                first, *rest = (code.read(parts, i + s * tile) for s in range(_SLICES))
                scale = code.read(args["row_scales"], row) if terms.form.dynamic else None
                result = terms.finish(code, args, sum(rest, first), column, scale)
                code.write(
                    args["y"], row * args["columns"] + column, output_clamp(code, args)(result)
                )


class PackedMatrix:
    """A matrix whose targets lie side by side as columns."""

    def __init__(self, matrix: Matrix, float16: bool) -> None:
        form, self.depth, self.columns = matrix.form, matrix.weights.shape[-1], matrix.bias.size
        storage = INT8 if form.integer else FLOAT16 if float16 and fits_half(matrix) else FLOAT32
        stride = ceil_div(self.columns, _COLUMNS) * _COLUMNS
        weights = np.zeros((self.depth, stride), storage)
        weights[:, : self.columns] = matrix.weights.reshape(self.columns, self.depth).T
        words = np.zeros((3, stride), INT32)
        for row, values in zip(
            words, (matrix.bias, matrix.weight_zero, matrix.scales), strict=True
        ):
            row[: self.columns] = values.view(INT32).ravel()
        self.terms, self.size, self._stride = ProductFormat(form, storage), weights.nbytes, stride
        self.args: dict[str, Array | int] = {
            "weights": weights,
            "words": words,
            "source_zero": matrix.source_zero,
            "stride": stride,
        }

    @property
    def kernels(self) -> list[Kernel]:
        form = self.terms.form
        return [GemmKernel(self.terms), *[QuantizeRowsKernel(form)] * bool(form.dynamic)]

    def calls(self, rows: Rows, y: Argument, bounds: Array = _UNBOUNDED) -> list[Call]:
        calls, scales = [], None
        if self.terms.form.dynamic:
            levels, scales = Scratch(2 * rows.count * self.depth), Scratch(4 * rows.count)
            args = rows.args | {"depth": self.depth, "levels": levels, "row_scales": scales}
            calls.append(Call(QuantizeRowsKernel(self.terms.form), args, rows.count))
            rows = Rows(levels, rows.count)
        args = {"depth": self.depth, "columns": self.columns, "row_scales": scales, "y": y}
        args["bounds"] = bounds
        groups = ceil_div(rows.count, _ROWS) * self._stride // _COLUMNS
        return [*calls, Call(GemmKernel(self.terms), {**rows.args, **self.args, **args}, groups)]


def fits_half(matrix: Matrix) -> bool:
    return bool(np.abs(matrix.weights).max() <= np.finfo(FLOAT16).max)
