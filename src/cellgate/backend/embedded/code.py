"""What the embedded kernels need from a code generator, and the scalar forms of it."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ...arithmetic.activations16 import Activations16
from ...arithmetic.primitives import Multiplier, Value
from ...graph import DType
from ...graph.tensor import INT16, INT32
from ...lowering.matrix import Form
from ..kernels.code import Buffer, Code, Failure, Span, Symbolic

PANEL = 4  # columns of a matrix whose sums the microkernel keeps in registers


class EmbeddedCode(Code):
    """A `Code` for microcontrollers. Its class attributes and class methods decide how weights are
    packed.

    The defaults describe a processor that multiplies one pair of elements at a time.
    """

    frame: Buffer  # its first element is 0, or one more than a position in `Failure`
    failure_checks = 0  # how many calls of `fail` have been written
    unroll = 4  # groups in one iteration of the microkernel's loop

    @classmethod
    def operand(cls, form: Form) -> DType:
        """The element type of the rows that the microkernel reads."""
        return INT16 if form.dynamic else form.source

    @classmethod
    def group(cls, operand: DType) -> tuple[int, ...]:
        """The depths that one `multiply_add` covers, in the order that a column stores them."""
        return (0,)

    @classmethod
    def stage_lanes(cls, form: Form) -> int:
        """How many cells a recurrent layer with products of this form computes at once."""
        return 1

    def multiply_add(
        self, sums: Sequence[Symbolic], row: Buffer, weights: Buffer, aligned: bool
    ) -> list[Symbolic]:
        """Add to each column's sum the products of one group of the row with its weights.

        The row has the `operand` type or is int8 or int16. If `aligned`, it starts at a word.
        """
        dtype = sums[0].dtype
        element = self.cast(self.load(row), dtype)
        return [
            self.fma(element, self.cast(self.load(weights, column), dtype), total)
            for column, total in enumerate(sums)
        ]

    def moving_spans(self, count: Value, dtype: DType) -> Iterator[Span]:
        """As `spans`, for a loop that only moves elements of at most this size."""
        return self.spans(count)

    def padded_spans(self, count: Value, lanes: int) -> Iterator[Span]:
        """As `spans` for up to one tile of cells, in buffers that are padded to whole vectors."""
        with self.loop(count) as i:
            yield ScalarSpan(self, i)

    def fail(self, condition: Symbolic, failure: Failure) -> None:
        self.failure_checks += 1
        with self.when(self.across("max", condition)):
            self.store(self.frame, 0, list(Failure).index(failure) + 1)

    @functools.cached_property
    def subroutines(self) -> set[str]:
        """The names of the functions that kernels share and that are already defined."""
        return set()

    @abstractmethod
    def view(self, buffer: Buffer, dtype: DTypeLike) -> Buffer:
        """The same memory with elements of another type."""

    @abstractmethod
    def stack(self, dtype: DTypeLike, count: int) -> Buffer:
        """A local array."""

    @abstractmethod
    def present(self, buffer: Buffer) -> Symbolic:
        """Whether an optional buffer was given."""

    @abstractmethod
    def repeat(self, condition: Callable[[], Symbolic]) -> AbstractContextManager[None]:
        """`while condition():`"""

    @abstractmethod
    def function(
        self, name: str, signature: Mapping[str, DType | None]
    ) -> AbstractContextManager[dict[str, Any]]:
        """Define a function of buffers and integers (None), even inside another."""

    @abstractmethod
    def invoke(self, name: str, args: Sequence[Value]) -> None:
        """Call a function that `function` defined."""


@dataclass(frozen=True, eq=False)
class ScalarSpan(Span):
    """A span of one element."""

    code: Code
    position: Symbolic

    @property
    def index(self) -> Symbolic:
        return self.position

    def load(self, buffer: Buffer, stride: Value = 1) -> Symbolic:
        return self.code.load(buffer, self.position * stride)

    def store(self, buffer: Buffer, value: Value, stride: Value = 1) -> None:
        self.code.store(buffer, self.position * stride, value)

    def keep(self, value: Value, neutral: Value) -> Symbolic:
        kept: Symbolic = value
        return kept


class WideActivations(Activations16):
    """The same steps on int32 values, which saves a scalar core from narrowing after each one."""

    def __init__(self, lanes: ScalarCode) -> None:
        super().__init__(lanes)
        self.high = lambda a, b: lanes.narrow_multiply_add(a, b, 2**14) >> 15
        self.add = lambda a, b: lanes.clamp(a + b, -(2**15), 2**15 - 1)

    def sigmoid(self, a: Value) -> Value:
        return self.lanes.cast(super().sigmoid(self.lanes.cast(a, INT32)), INT16)

    def tanh(self, a: Value, integer_bits: int) -> Value:
        return self.lanes.cast(super().tanh(self.lanes.cast(a, INT32), integer_bits), INT16)

    def quarter_square(self, t2: Value) -> Value:
        """That is 0, 1 or 2, and this line steps up close enough to where it does."""
        return (t2 * 302) >> 16


class ScalarCode(EmbeddedCode):
    """Code for 32-bit processors without vectors. The overrides give the definitions' bits in fewer
    instructions."""

    def spans(self, count: Value, width: int = 0, start: Value = 0) -> Iterator[Span]:
        with self.loop(count, start) as i:
            yield ScalarSpan(self, i)

    def wide_spans(self, count: Value, vectors: int) -> Iterator[Span]:
        return self.spans(count)

    def activations16(self, a: Value) -> Activations16:
        return WideActivations(self)

    def narrow_multiply_add(self, a: Value, b: Value, c: int) -> Value:
        """a * b + c in int32, where a and b fit int16."""
        return a * b + c

    def scale_by_mantissa(self, x: Value, mantissa: Value) -> Value:
        """`high_product` of int32 values, where the mantissa is not negative."""
        return self.high_product(x, mantissa)

    def rescale(self, x: Value, by: Multiplier) -> Value:
        """The high product is above -2**31 and below 2**31 - 1, so neither addition overflows."""
        x, mantissa, left, right = self.alike(x, *by)
        high = self.scale_by_mantissa(x << left, mantissa)
        rounded = (((high + (high >> 31)) >> ((right - 1) & 31)) + 1) >> 1
        return self.where(right == 0, high, rounded)

    def scaled_product(self, gate: Value, x: Value, bits: int) -> Value:
        """The product is below 2**30 in magnitude, which leaves room to add the half."""
        if not 0 < bits < 31:
            return super().scaled_product(gate, x, bits)
        product = self.cast(gate, INT32) * self.cast(x, INT32)
        result = (product + (product >> 31) + (1 << (bits - 1))) >> bits
        return self.cast(result, INT16) if bits >= 15 else result

    def round_to_integer(self, function: str, x: Value) -> Value:
        """`rint` or `trunc` without libm, which quantizing a float would otherwise need."""
        whole_from, size = 2.0**23, self.abs(x)
        rounded = size + whole_from - whole_from
        if function == "trunc":
            rounded = self.where(rounded > size, rounded - 1.0, rounded)
        signed = self.bitcast(rounded, np.uint32) | (self.bitcast(x, np.uint32) & (1 << 31))
        return self.where(size < whole_from, self.bitcast(signed, np.float32), x)
