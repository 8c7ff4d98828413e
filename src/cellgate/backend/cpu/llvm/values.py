"""Lanes that are LLVM vectors: the arithmetic half of the CPU's `Code`, in portable IR."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ....arithmetic import float16
from ....arithmetic.primitives import Value
from ....graph import DType
from ....graph.tensor import BOOL, FLOAT64, INT32
from ...kernels.code import Code, Combine, Symbolic
from . import ir

# For signed, unsigned and float operands.
_BINARY = {
    "+": ("add", "add", "fadd"),
    "-": ("sub", "sub", "fsub"),
    "*": ("mul", "mul", "fmul"),
    "/": ("sdiv", "udiv", "fdiv"),
    "//": ("udiv", "udiv", ""),
    "%": ("urem", "urem", ""),
    "<<": ("shl", "shl", ""),
    ">>": ("ashr", "lshr", ""),
    "&": ("and", "and", ""),
    "|": ("or", "or", ""),
    "^": ("xor", "xor", ""),
    "<": ("icmp slt", "icmp ult", "fcmp olt"),
    "<=": ("icmp sle", "icmp ule", "fcmp ole"),
    ">": ("icmp sgt", "icmp ugt", "fcmp ogt"),
    ">=": ("icmp sge", "icmp uge", "fcmp oge"),
    "==": ("icmp eq", "icmp eq", "fcmp oeq"),
    "!=": ("icmp ne", "icmp ne", "fcmp une"),
}
_FLOAT_INTRINSICS = {
    "sqrt": "sqrt",
    "floor": "floor",
    "ceil": "ceil",
    "trunc": "trunc",
    "rint": "rint",
}


def typed(value: Symbolic) -> str:
    return f"{ir.type_name(value.dtype, value.width)} {value.text}"


class VectorValues(Code):
    """A value may be any number of lanes wide; LLVM splits it into registers."""

    writer: ir.Writer

    def emit(self, instruction: str, dtype: DType, width: int = 1) -> Symbolic:
        return Symbolic(self, self.writer.value(instruction), dtype, width)

    def call(
        self, function: str, dtype: DTypeLike, width: int, *operands: Symbolic | str
    ) -> Symbolic:
        """Call an intrinsic or a C function. A string is a typed operand, such as "i1 0"."""
        dtype, texts = np.dtype(dtype), (x if isinstance(x, str) else typed(x) for x in operands)
        return Symbolic(
            self, self.writer.call(ir.type_name(dtype, width), function, *texts), dtype, width
        )

    def intrinsic(self, name: str, *operands: Value, flags: Sequence[str] = ()) -> Symbolic:
        """An overloaded `llvm.` intrinsic whose operands and result have one type."""
        same = self.alike(*operands)
        dtype, width = same[0].dtype, same[0].width
        return self.call(f"llvm.{name}.{ir.suffix(dtype, width)}", dtype, width, *same, *flags)

    def literal(self, number: Any, dtype: DTypeLike) -> Symbolic:
        dtype = np.dtype(dtype)
        return Symbolic(self, ir.literal(number, dtype), dtype)

    def constant_vector(self, numbers: Iterable[Any], dtype: DTypeLike) -> Symbolic:
        dtype, elements = np.dtype(dtype), tuple(numbers)
        return Symbolic(self, ir.vector_literal(elements, dtype), dtype, len(elements))

    def spread(self, value: Symbolic, width: int) -> Symbolic:
        if value.width == width:
            return value
        assert value.width == 1, (value.width, width)
        if value.text[0] != "%":
            return Symbolic(self, f"splat ({typed(value)})", value.dtype, width)
        vector = ir.type_name(value.dtype, width)
        one = self.writer.value(f"insertelement {vector} poison, {typed(value)}, i32 0")
        shuffle = f"shufflevector {vector} {one}, {vector} poison, <{width} x i32> zeroinitializer"
        return self.emit(shuffle, value.dtype, width)

    def shuffle(self, a: Symbolic, b: Symbolic, lanes: Iterable[int]) -> Symbolic:
        """Select lanes by number, counting through `a` and then `b`."""
        order = self.constant_vector(lanes, INT32)
        return self.emit(
            f"shufflevector {typed(a)}, {typed(b)}, {typed(order)}", a.dtype, order.width
        )

    def lane(self, value: Symbolic, number: Value) -> Symbolic:
        return self.emit(f"extractelement {typed(value)}, {typed(self.index(number))}", value.dtype)

    def with_lane(self, vector: Symbolic, number: Value, value: Symbolic) -> Symbolic:
        instruction = f"insertelement {typed(vector)}, {typed(value)}, {typed(self.index(number))}"
        return self.emit(instruction, vector.dtype, vector.width)

    def permute(self, value: Symbolic, lanes: Symbolic) -> Symbolic:
        """As `shuffle`, by lane numbers that are known only when the kernel runs."""
        result = value
        for i in range(value.width):
            result = self.with_lane(result, i, self.lane(value, self.lane(lanes, i)))
        return result

    def split(self, value: Symbolic, width: int) -> list[Symbolic]:
        if value.width == width:
            return [value]
        return [
            self.shuffle(value, value, range(i, i + width)) for i in range(0, value.width, width)
        ]

    def join(self, parts: Sequence[Symbolic]) -> Symbolic:
        """The inverse of `split`."""
        if len(parts) == 1:
            return parts[0]
        half = (len(parts) + 1) // 2
        a, b = self.join(parts[:half]), self.join(parts[half:])
        padded = b if b.width == a.width else self.shuffle(b, b, range(a.width))
        return self.shuffle(a, padded, range(a.width + b.width))

    def by_register(
        self, width: int, function: Callable[..., Symbolic], *operands: Value
    ) -> Symbolic:
        """Apply an instruction of a fixed width to values that are a multiple of it wide."""
        return self.join(
            list(map(function, *(self.split(x, width) for x in self.alike(*operands))))
        )

    def binary(self, symbol: str, a: Symbolic, b: Symbolic) -> Symbolic:
        name = _BINARY[symbol][{"i": 0, "u": 1, "b": 1, "f": 2}[a.dtype.kind]]
        return self.emit(
            f"{name} {typed(a)}, {b.text}", BOOL if "cmp" in name else a.dtype, a.width
        )

    def cast(self, x: Value, dtype: DTypeLike) -> Value:
        dtype = np.dtype(dtype)
        if not isinstance(x, Symbolic):
            return self.literal(x, dtype)
        if dtype == BOOL:
            return x if x.dtype == BOOL else x != 0
        source, target = ir.type_name(x.dtype, x.width), ir.type_name(dtype, x.width)
        if source == target:
            return Symbolic(self, x.text, dtype, x.width)
        grows, signed = x.dtype == BOOL or dtype.itemsize > x.dtype.itemsize, x.dtype.kind == "i"
        if x.dtype.kind == "f" and dtype.kind != "f":
            # Out of range the result is arbitrary, but must be one value: indices are checked.
            rounded = self.writer.value(
                f"fpto{'s' if dtype.kind == 'i' else 'u'}i {typed(x)} to {target}"
            )
            return self.emit(f"freeze {target} {rounded}", dtype, x.width)
        if x.dtype.kind == "f" and FLOAT64 in (x.dtype, dtype):
            name = "fpext" if grows else "fptrunc"
            return self.emit(f"{name} {typed(x)} to {target}", dtype, x.width)
        if x.dtype.kind == "f":  # LLVM's own conversions may call a library that is not loaded
            return (float16.widened if grows else float16.narrowed)(self, x)
        if dtype.kind == "f":
            name = "sitofp" if signed else "uitofp"
        else:
            name = ("sext" if signed else "zext") if grows else "trunc"
        return self.emit(f"{name} {typed(x)} to {target}", dtype, x.width)

    def bitcast(self, x: Value, dtype: DTypeLike) -> Value:
        """Between types of different sizes, this changes the number of lanes."""
        dtype = np.dtype(dtype)
        width = x.width * x.dtype.itemsize // dtype.itemsize
        return self.emit(f"bitcast {typed(x)} to {ir.type_name(dtype, width)}", dtype, width)

    def where(self, condition: Value, yes: Value, no: Value) -> Value:
        a, b = self.alike(yes, no)
        width = max(a.width, condition.width)
        a, b = self.spread(a, width), self.spread(b, width)
        return self.emit(f"select {typed(condition)}, {typed(a)}, {typed(b)}", a.dtype, width)

    def minimum(self, a: Value, b: Value) -> Value:
        a, b = self.alike(a, b)
        return self.where(b < a, b, a)

    def maximum(self, a: Value, b: Value) -> Value:
        a, b = self.alike(a, b)
        return self.where(b > a, b, a)

    def abs(self, x: Value) -> Value:
        if x.dtype.kind == "f":
            return self.intrinsic("fabs", x)
        return self.intrinsic("abs", x, flags=["i1 0"]) if x.dtype.kind == "i" else x

    def quotient(self, a: Value, b: Value) -> Value:
        return self.binary("/", *self.alike(a, b))

    def leading_zeros(self, x: Value) -> Value:
        return self.intrinsic("ctlz", x, flags=["i1 0"])

    def add_saturating(self, a: Value, b: Value) -> Value:
        return self.intrinsic("sadd.sat", a, b)

    def fma(self, a: Value, b: Value, c: Value) -> Symbolic:
        a, b, c = self.alike(a, b, c)
        return self.intrinsic("fmuladd", a, b, c) if a.dtype.kind == "f" else super().fma(a, b, c)

    def math(self, function: str, *operands: Value) -> Value:
        if function in _FLOAT_INTRINSICS:
            return self.intrinsic(_FLOAT_INTRINSICS[function], *operands)
        return self.transcendental(function, *operands)

    @abstractmethod
    def transcendental(self, function: str, *operands: Value) -> Value:
        """`math`, for the functions that are no single instruction."""

    def across(self, combine: Combine, value: Symbolic) -> Symbolic:
        if value.width == 1:
            return value
        kind = value.dtype.kind
        if kind == "f" and combine in ("sum", "product"):  # as a tree, in an order that is fixed
            while value.width > 2:
                low, high = self.split(value, value.width // 2)
                value = low + high if combine == "sum" else low * high
            low, high = self.lane(value, 0), self.lane(value, 1)
            return low + high if combine == "sum" else low * high
        extreme = f"f{combine}imum" if kind == "f" else f"{'s' if kind == 'i' else 'u'}{combine}"
        name = {"sum": "add", "product": "mul"}.get(combine, extreme)
        return self.call(
            f"llvm.vector.reduce.{name}.{ir.suffix(value.dtype, value.width)}",
            value.dtype,
            1,
            value,
        )
