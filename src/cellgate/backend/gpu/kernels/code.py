"""The `Code` that writes a GPU kernel, in the language of `dialects`.

What portable kernels see as a vector is a thread block, with one thread for each lane.

Every value is a variable of its own. Bools and integers narrower than 32 bits are held in an `int`,
already extended, so widening them costs nothing; float16 is held in a `float`.
"""

from __future__ import annotations

import contextlib
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ....arithmetic.primitives import Multiplier, Value
from ....graph import DType
from ....graph.tensor import BOOL, FLOAT16, FLOAT32, INT16, INT32, INT64
from ...kernels.code import Buffer, Code, Combine, Failure, Span, Symbolic, Variable
from . import tables

FAILURES = tuple(Failure)  # a kernel reports one by writing its position, plus 1, to `status`
UINT32 = np.dtype(np.uint32)

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}
_COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")


def element_type(dtype: DType) -> str:
    """The C type of an element in memory."""
    if dtype.kind == "f":
        return "half" if dtype == FLOAT16 else "float"
    return "u" * (dtype.kind != "i") + _INTEGERS[dtype.itemsize]


def variable_type(dtype: DType) -> str:
    """The C type of a variable."""
    return "float" if dtype.kind == "f" else "int" if dtype.itemsize < 4 else element_type(dtype)


def _unsigned(dtype: DType) -> str:
    return "ulong" if dtype.itemsize == 8 else "uint"


class SharedArray(NamedTuple):
    kind: str  # the C type of an element
    name: str
    count: int  # type: ignore[assignment]
    size: int  # bytes, with padding up to the next array


@dataclass(frozen=True, eq=False)
class _Variable(Variable):
    code: GpuCode
    slot: Symbolic

    def get(self) -> Symbolic:
        return self.code.define(self.slot.text, self.slot.dtype, self.slot)

    def set(self, value: Value) -> None:
        self.code.line(f"{self.slot.text} = {self.code.alike(self.slot, value)[1].text};")


@dataclass(frozen=True, eq=False)
class _Span(Span):
    code: GpuCode
    position: Symbolic
    inside: Symbolic

    @property
    def index(self) -> Symbolic:
        return self.position

    def load(self, buffer: Buffer, stride: Value = 1) -> Symbolic:
        if isinstance(stride, int) and stride == 0:
            return self.code.load(buffer)
        return self.code.load(buffer, self._offset(stride), self.inside)

    def store(self, buffer: Buffer, value: Value, stride: Value = 1) -> None:
        self.code.note_store(buffer)
        self.code.write(buffer, self._offset(stride), value, self.inside)

    def keep(self, value: Value, neutral: Value) -> Symbolic:
        return self.code.where(self.inside, value, neutral)

    def _offset(self, stride: Value) -> Symbolic:
        return self.position if isinstance(stride, int) and stride == 1 else self.position * stride


class GpuCode(Code):
    """Besides `Code`, this lets kernels for GPUs alone branch and write thread by thread."""

    index_type: DType = INT64

    def __init__(self, width: int) -> None:
        self.width = width
        self.shared_arrays: list[SharedArray] = []
        self.prologue: list[str] = []  # statements that go before the body
        self._lines: list[tuple[str, str | None]] = []  # with the buffer that a barrier is for
        self._stores: Counter[str] = Counter()
        self._loaded: set[str] = set()
        self._names, self._depth = 0, 1
        self.thread = Symbolic(self, "lane", self.index_type, width)

    # Text

    def line(self, text: str) -> None:
        self._lines.append(("    " * self._depth + text, None))

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    def name(self, hint: str = "v") -> str:
        self._names += 1
        return f"{hint}{self._names}"

    def define(self, expression: str, dtype: DTypeLike, *operands: Value) -> Symbolic:
        """A new value, as wide as the widest of the operands."""
        name, dtype = self.name(), np.dtype(dtype)
        self.line(f"{variable_type(dtype)} {name} = {expression};")
        return Symbolic(
            self, name, dtype, max((getattr(v, "width", 1) for v in operands), default=1)
        )

    def text(self, value: Value) -> str:
        """The C expression of an index."""
        return value.text if isinstance(value, Symbolic) else str(value)

    def body(self) -> list[str]:
        """Threads may read what other threads wrote, so a buffer used both ways gets barriers."""
        shared = {name for name, count in self._stores.items() if count > 1 or name in self._loaded}
        return [text for text, buffer in self._lines if buffer is None or buffer in shared]

    # Values

    def literal(self, number: Any, dtype: DTypeLike) -> Symbolic:
        dtype = np.dtype(dtype)
        with np.errstate(all="ignore"):
            value: Any = np.asarray(number).astype(dtype).item()
        if dtype.kind != "f":
            digits = f"{int(value) + (value < 0)}{'u' * (variable_type(dtype)[0] == 'u')}"
            if dtype.itemsize == 8:  # the suffix L means 32 bits to NVRTC on Windows
                digits = f"(({variable_type(dtype)}){digits})"
            text = digits if value >= 0 else f"({digits} - 1)"
        elif math.isfinite(value):
            text = f"({value!r}f)"
        else:
            text = "NAN" if math.isnan(value) else f"({'-' * (value < 0)}INFINITY)"
        return Symbolic(self, text, dtype)

    def spread(self, value: Symbolic, width: int) -> Symbolic:
        return Symbolic(self, value.text, value.dtype, width)

    def _narrowed(self, expression: str, dtype: DType, *operands: Symbolic) -> Symbolic:
        if dtype == FLOAT16:
            return self.define(f"round_to_half({expression})", dtype, *operands)
        return self.define(f"({element_type(dtype)})({expression})", dtype, *operands)

    def binary(self, symbol: str, a: Symbolic, b: Symbolic) -> Symbolic:
        plain = f"{a.text} {symbol[0] if symbol == '//' else symbol} {b.text}"
        if symbol in _COMPARISONS:
            return self.define(plain, BOOL, a)
        if symbol == "/":
            return self._narrowed(f"divide({a.text}, {b.text})", a.dtype, a)
        if a.dtype.kind == "f":
            return self._narrowed(plain, a.dtype, a)
        # Only unsigned overflow is defined in C, and unsigned indices divide sooner.
        if symbol in ("+", "-", "*", "<<", "//", "%"):
            return self._narrowed(f"({_unsigned(a.dtype)}){plain}", a.dtype, a)
        return self.define(plain, a.dtype, a)

    def cast(self, x: Value, dtype: DTypeLike) -> Symbolic:
        dtype = np.dtype(dtype)
        if not isinstance(x, Symbolic):
            return self.literal(x, dtype)
        if variable_type(x.dtype) == variable_type(dtype) and np.can_cast(x.dtype, dtype):
            return Symbolic(self, x.text, dtype, x.width)
        if dtype == BOOL:
            return self.define(f"{x.text} != 0", BOOL, x)
        return self._narrowed(f"({variable_type(dtype)}){x.text}", dtype, x)

    def bitcast(self, x: Value, dtype: DTypeLike) -> Symbolic:
        dtype = np.dtype(dtype)
        if FLOAT32 in (dtype, x.dtype):
            return self.define(f"as_{variable_type(dtype)}({x.text})", dtype, x)
        return self.cast(x, dtype)

    def where(self, condition: Value, yes: Value, no: Value) -> Symbolic:
        yes, no = self.alike(yes, no)
        return self.define(f"{condition.text} ? {yes.text} : {no.text}", yes.dtype, condition, yes)

    def minimum(self, a: Value, b: Value) -> Symbolic:
        return self._extreme("min", ">", *self.alike(a, b))

    def maximum(self, a: Value, b: Value) -> Symbolic:
        return self._extreme("max", "<", *self.alike(a, b))

    def _extreme(self, function: str, beaten: str, a: Symbolic, b: Symbolic) -> Symbolic:
        if a.dtype.kind == "f":
            return self.define(f"{a.text} {beaten} {b.text} ? {b.text} : {a.text}", a.dtype, a)
        return self.define(f"{function}({a.text}, {b.text})", a.dtype, a)

    def abs(self, x: Value) -> Symbolic:
        if x.dtype.kind == "f":
            return self.define(f"fabs({x.text})", x.dtype, x)
        return self.where(x < 0, -x, x)

    def quotient(self, a: Value, b: Value) -> Symbolic:
        a, b = self.alike(a, b)
        return self.define(f"{a.text} / {b.text}", a.dtype, a)

    def leading_zeros(self, x: Value) -> Symbolic:
        return self.define(f"clz(({element_type(x.dtype)}){x.text})", x.dtype, x)

    def math(self, function: str, *operands: Value) -> Symbolic:
        values = self.alike(*operands)
        if function == "sigmoid":
            return 1.0 / (1.0 + self.math("exp", -values[0]))
        result = self.define(f"{function}({', '.join(v.text for v in values)})", FLOAT32, *values)
        return self._exact_power(result, *values) if function == "pow" else result

    def _exact_power(self, estimate: Symbolic, x: Symbolic, y: Symbolic) -> Symbolic:
        """Whole powers of whole numbers, by squaring. NVIDIA's OpenCL `pow` misses some of them."""

        def is_whole(value: Symbolic) -> Value:
            return value == self.math("rint", value)

        # From 128 up, only the exponent's parity matters: every base but 0 and ±1 overflows.
        large = self.where(is_whole(y * 0.5), self.literal(128, FLOAT32), 129.0)
        applies = is_whole(x) & is_whole(y) & (y >= 0)
        exponent = self.cast(self.where(applies & (y < 128), y, large), INT32)
        power = self.literal(1, FLOAT32)
        for bit in range(8):
            power, x = self.where(exponent & (1 << bit) != 0, power * x, power), x * x
        return self.where(applies, power, estimate)

    def saturate(self, x: Value, dtype: DTypeLike) -> Symbolic:
        limits = np.iinfo(np.dtype(dtype).name)
        inside = self.clamp(x, int(limits.min), int(limits.max))
        return self.define(inside.text, dtype, inside)

    def rescale(self, x: Value, by: Multiplier) -> Symbolic:
        """Both roundings in one sum: the second's half, less 1 below zero, goes in from bit 31."""
        x, mantissa, left, right = self.alike(x, *by)
        return self.define(f"rescale({(x << left).text}, {mantissa.text}, {right.text})", INT32, x)

    def sigmoid16(self, a: Value) -> Symbolic:
        return self._activation(a, None)

    def tanh16(self, a: Value, integer_bits: int) -> Symbolic:
        return self._activation(a, integer_bits)

    def _activation(self, a: Symbolic, integer_bits: int | None) -> Symbolic:
        return self.define(f"activations[{tables.centre(integer_bits)} + {a.text}]", INT16, a)

    # Memory

    def shared(self, dtype: DTypeLike, count: int, hint: str) -> Buffer:
        """An array in shared memory."""
        buffer = Buffer(self, self.name(hint), np.dtype(dtype))
        size = count * buffer.dtype.itemsize
        array = SharedArray(element_type(buffer.dtype), buffer.text, count, size + -size % 16)
        self.shared_arrays.append(array)
        return buffer

    def advance(self, buffer: Buffer, elements: Value) -> Buffer:
        return Buffer(self, f"({buffer.text} + {self.text(elements)})", buffer.dtype)

    def given(self, buffer: Buffer) -> Symbolic:
        """Whether an optional buffer argument was passed."""
        return self.define(f"{buffer.text} != 0", BOOL)

    def read(self, buffer: Buffer, index: Value = 0, only: Symbolic | None = None) -> Symbolic:
        """One element in each thread, or 0 where `only` is false. Barriers are up to the caller."""
        element = f"{buffer.text}[{self.text(index)}]"
        if buffer.dtype == FLOAT16:
            element = f"vload_half(0, &{element})"
        elif buffer.dtype == BOOL:
            element = f"({element} != 0)"
        text = element if only is None else f"{only.text} ? {element} : 0"
        return self.define(text, buffer.dtype, index, only)

    def write(
        self, buffer: Buffer, index: Value, value: Value, only: Symbolic | None = None
    ) -> None:
        """One element from each thread where `only` is true. Barriers are up to the caller."""
        element = f"{buffer.text}[{self.text(index)}]"
        text = (value if isinstance(value, Symbolic) else self.literal(value, buffer.dtype)).text
        store = (
            f"vstore_half({text}, 0, &{element})"
            if buffer.dtype == FLOAT16
            else f"{element} = {text}"
        )
        self.line(f"{store};" if only is None else f"if ({only.text}) {store};")

    def load(self, buffer: Buffer, index: Value = 0, only: Symbolic | None = None) -> Symbolic:
        self._loaded.add(self._possible_barrier(buffer))
        return self.read(buffer, index, only)

    def store(self, buffer: Buffer, index: Value, value: Value) -> None:
        self.note_store(buffer)
        self.write(buffer, index, value, self.thread == 0)

    def note_store(self, buffer: Buffer) -> None:
        self._stores[self._possible_barrier(buffer)] += 1

    def _possible_barrier(self, buffer: Buffer) -> str:
        argument = re.split(r"[ )]", buffer.text.lstrip("("))[0]
        self._lines.append(("    " * self._depth + "barrier(CLK_GLOBAL_MEM_FENCE);", argument))
        return argument

    def barrier(self, memory: Sequence[str] = ("LOCAL",)) -> None:
        self.line(f"barrier({' | '.join(f'CLK_{kind}_MEM_FENCE' for kind in memory)});")

    # Control

    def variable(self, first: Symbolic) -> Variable:
        return _Variable(self, self.define(first.text, first.dtype, first))

    def zero(self, dtype: DTypeLike) -> Variable:
        """A variable that starts at 0 in every thread."""
        return self.variable(self.spread(self.literal(0, dtype), self.width))

    @contextlib.contextmanager
    def loop(self, stop: Value, start: Value = 0, step: Value = 1) -> Iterator[Symbolic]:
        i, (stop, start, step) = self.name("i"), map(self.text, (stop, start, step))
        with self.block(
            f"for ({variable_type(self.index_type)} {i} = {start}; {i} < {stop}; {i} += {step})"
        ):
            yield Symbolic(self, i, self.index_type)

    def unrolled(self, times: int, *bounds: Value) -> contextlib.AbstractContextManager[Symbolic]:
        """A `loop` that the compiler unrolls so many times."""
        self.line(f"#pragma unroll {times}")
        return self.loop(*bounds)

    def when(self, condition: Symbolic) -> contextlib.AbstractContextManager[None]:
        return self.block(f"if ({condition.text})")

    def spans(self, count: Value) -> Iterator[Span]:
        with self.loop(count, 0, self.width) as first:
            position = first + self.thread
            yield _Span(self, position, position < count)

    def across(self, combine: Combine, value: Symbolic) -> Symbolic:
        slots = self.shared(
            FLOAT32 if value.dtype == FLOAT16 else value.dtype, self.width, "across"
        )
        self.write(slots, self.thread, value)
        self.barrier()
        total = self.variable(self.read(slots))
        with self.loop(self.width, 1) as i:
            a, b = total.get(), self.read(slots, i)
            if combine in ("sum", "product"):
                total.set(a + b if combine == "sum" else a * b)
            else:
                total.set(self.where(((b < a) if combine == "min" else (b > a)) | (b != b), b, a))
        self.barrier()
        return self.cast(total.get(), value.dtype)

    def fail(self, condition: Symbolic, failure: Failure) -> None:
        self.line(f"if ({condition.text}) *status = {FAILURES.index(failure) + 1};")
