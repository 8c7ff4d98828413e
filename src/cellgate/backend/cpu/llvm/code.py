"""The CPU's `Code`: memory and control flow in LLVM IR, and the portable instruction table."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ....arithmetic.primitives import Value
from ....graph import DType
from ....graph.tensor import BOOL, FLOAT32, INT16, INT32, UINT8
from ...kernels.code import Buffer, Failure, Span, Symbolic, Variable
from . import float_math, ir
from .processor import Processor
from .values import VectorValues, typed


class LlvmCode(VectorValues):
    """A subclass for an instruction set replaces `dot`, and any definition that it can do faster.

    `frame` points at the run's words (see `frame.py`). Code that is not `hosted` runs outside
    Python: it has no threads and is never interrupted, and its frame is only the failure word.
    """

    smallest_register = 16  # bytes

    def __init__(self, isa: Processor, hosted: bool = True) -> None:
        self.isa, self.hosted, self.writer = isa, hosted, ir.Writer(isa.attributes)
        self.width, self.index_type = isa.lanes, np.dtype(f"int{isa.pointer_bits}")
        self.frame = Buffer(self, "%frame", self.index_type)

    def transcendental(self, function: str, *operands: Value) -> Value:
        if function in float_math.FUNCTIONS and self.alike(*operands)[0].dtype != np.float64:
            return float_math.FUNCTIONS[function](self, *operands)
        return float_math.from_library(self, function, *operands)

    def exp_nonpositive(self, x: Value) -> Value:
        return float_math.exp_nonpositive(self, x)

    def register_width(self, *operands: Value) -> int:
        """The lanes of these integers that fill a register; 0 if they are too few or too wide."""
        x = self.alike(*operands)[0]
        size = min(x.width * x.dtype.itemsize, self.isa.bytes)
        fits = x.dtype in (INT16, INT32) and size >= self.smallest_register
        return size // x.dtype.itemsize if fits else 0

    def together(self, *computations: Callable[[], Value]) -> list[Value]:
        """Interleave the computations, since a processor's window holds only two long chains.

        Those whose results fill half of the registers stay apart, or they would be spilled.
        """
        lines, streams, results = self.writer.lines, [], []
        for compute in computations:
            self.writer.lines = []
            results.append(compute())
            streams.append(self.writer.lines)
        self.writer.lines = lines
        straight = all(line.startswith(("  %", "  store")) for stream in streams for line in stream)
        size = sum(x.width * x.dtype.itemsize for x in results if isinstance(x, Symbolic))
        mixed = straight and 2 * size < self.isa.registers * self.isa.bytes
        lines += filter(
            None, itertools.chain(*(itertools.zip_longest(*streams) if mixed else streams))
        )
        return results

    def dot(self, sums: Symbolic, rows: Symbolic, weights: Symbolic) -> Symbolic:
        """Add to each int32 lane the products of a group of a row with that lane's weights.

        `rows` has the group's four bytes in every lane, and `weights` is from `load_weights`.
        """
        products = self.cast(self.bitcast(rows, INT16), INT32) * self.cast(weights, INT32)
        even, odd = (self.shuffle(products, products, range(i, products.width, 2)) for i in (0, 1))
        return sums + (even + odd)

    def open_sums(self, start: Symbolic) -> list[Symbolic]:
        """Split a vector of int32 sums into the accumulators that the inner loop keeps."""
        return [start]

    def add_products(
        self, parts: list[Symbolic], rows: Symbolic, weights: Symbolic
    ) -> list[Symbolic]:
        return [self.dot(parts[0], rows, weights)]

    def close_sums(self, parts: list[Symbolic]) -> Symbolic:
        return parts[0]

    def load_group(self, row: Buffer) -> Symbolic:
        """One group of a staged row, in the form that `dot` takes."""
        return self.spread(self.load(self.view(row, INT32)), self.isa.lanes)

    def load_weights(self, packed: Buffer, operand: DType) -> Symbolic:
        """One vector's int8 weights, a group for each lane in turn, as `dot` takes them."""
        weights = self.load_vector(
            packed, self.isa.lanes * self.isa.group_bytes // operand.itemsize
        )
        widened: Symbolic = self.cast(weights, INT16) if operand == INT16 else weights
        return widened

    def load_halves(self, packed: Buffer, width: int) -> Symbolic:
        """Load a vector of float16 as float32. The processor must be one that `converts_halves`."""
        halves, wide = self.load_vector(packed, width), ir.type_name(FLOAT32, width)
        return self.emit(f"fpext {typed(halves)} to {wide}", FLOAT32, width)

    # Memory

    def prefetch(self, buffer: Buffer, write: bool = False) -> None:
        """Fetch a line into the second-level cache, or to `write` it. It never faults."""
        flags = f"i32 {int(write)}", f"i32 {2 + write}", "i32 1"
        self.writer.call("void", "llvm.prefetch.p0", f"ptr {buffer.text}", *flags)

    def view(self, buffer: Buffer, dtype: DTypeLike) -> Buffer:
        return Buffer(self, buffer.text, np.dtype(dtype))

    def stack(self, dtype: DTypeLike, count: int) -> Buffer:
        dtype = np.dtype(dtype)
        return Buffer(self, self.writer.stack(count * dtype.itemsize, self.isa.bytes), dtype)

    def present(self, buffer: Buffer) -> Symbolic:
        """Whether an optional buffer was given."""
        return self.emit(f"icmp ne ptr {buffer.text}, null", BOOL)

    def address(self, buffer: Buffer) -> Symbolic:
        return self.emit(
            f"ptrtoint ptr {buffer.text} to {ir.type_name(self.index_type)}", self.index_type
        )

    def pointer(self, address: Symbolic, dtype: DTypeLike) -> Buffer:
        return Buffer(self, self.writer.value(f"inttoptr {typed(address)} to ptr"), np.dtype(dtype))

    def advance(self, buffer: Buffer, elements: Value) -> Buffer:
        if isinstance(elements, int) and elements == 0:
            return buffer
        element, index = ir.type_name(_stored(buffer.dtype)), typed(self.index(elements))
        return Buffer(
            self,
            self.writer.value(f"getelementptr {element}, ptr {buffer.text}, {index}"),
            buffer.dtype,
        )

    def load_vector(self, buffer: Buffer, width: int, volatile: bool = False) -> Symbolic:
        dtype, load = _stored(buffer.dtype), "load volatile" if volatile else "load"
        instruction = (
            f"{load} {ir.type_name(dtype, width)}, ptr {buffer.text}, align {dtype.itemsize}"
        )
        loaded: Symbolic = self.cast(self.emit(instruction, dtype, width), buffer.dtype)
        return loaded

    def store_vector(self, buffer: Buffer, value: Symbolic, volatile: bool = False) -> None:
        assert value.dtype == buffer.dtype, (value.dtype, buffer.dtype)
        stored = self.cast(value, _stored(buffer.dtype))
        store = "store volatile" if volatile else "store"
        self.writer.do(f"{store} {typed(stored)}, ptr {buffer.text}, align {buffer.dtype.itemsize}")

    def load(self, buffer: Buffer, index: Value = 0) -> Symbolic:
        if not isinstance(index, Symbolic) or index.width == 1:
            return self.load_vector(buffer + index, 1)
        result = self.spread(self.load(buffer, self.lane(index, 0)), index.width)
        for i in range(1, index.width):
            result = self.with_lane(result, i, self.load(buffer, self.lane(index, i)))
        return result

    def store(self, buffer: Buffer, index: Value, value: Value) -> None:
        self.store_vector(
            buffer + index,
            value if isinstance(value, Symbolic) else self.literal(value, buffer.dtype),
        )

    def load_partial(self, buffer: Buffer, width: int, count: Symbolic) -> Symbolic:
        """The first `count` lanes, fewer than `width`, with zeros in the rest."""
        dtype = _stored(buffer.dtype)
        zeros = self.spread(self.literal(0, dtype), width)
        if dtype.itemsize < self.isa.masks_from:
            return self.load_each(buffer, width, count, 1)
        name = f"llvm.masked.load.{ir.suffix(dtype, width)}.p0"
        live = self.lanes_below(count, width)
        loaded = self.call(
            name, dtype, width, f"ptr {buffer.text}", f"i32 {dtype.itemsize}", live, zeros
        )
        result: Symbolic = self.cast(loaded, buffer.dtype)
        return result

    def store_partial(self, buffer: Buffer, value: Symbolic, count: Symbolic) -> None:
        dtype = _stored(buffer.dtype)
        if dtype.itemsize < self.isa.masks_from:
            self.store_each(buffer, value, count, 1)
            return
        operands = typed(self.cast(value, dtype)), f"ptr {buffer.text}", f"i32 {dtype.itemsize}"
        name = f"llvm.masked.store.{ir.suffix(dtype, value.width)}.p0"
        self.writer.call("void", name, *operands, typed(self.lanes_below(count, value.width)))

    def load_each(self, buffer: Buffer, width: int, count: Value, stride: Value) -> Symbolic:
        """As `load_partial`, one element at a time."""
        spare = self.stack(buffer.dtype, width)
        self.store_vector(spare, self.spread(self.literal(0, buffer.dtype), width))
        with self.loop(count) as i:
            self.store(spare, i, self.load(buffer, i * stride))
        return self.load_vector(spare, width)

    def store_each(self, buffer: Buffer, value: Symbolic, count: Value, stride: Value) -> None:
        if isinstance(count, int):
            for lane in range(count):
                self.store(buffer, lane * stride, self.lane(value, lane))
            return
        spare = self.stack(buffer.dtype, value.width)
        self.store_vector(spare, value)
        with self.loop(count) as i:
            self.store(buffer, i * stride, self.load(spare, i))

    def lanes_below(self, count: Symbolic, width: int) -> Symbolic:
        limit: Symbolic = self.cast(count, INT32)
        return self.constant_vector(range(width), INT32) < limit

    # Control

    def variable(self, first: Symbolic) -> Variable:
        variable = _Slot(self, self.stack(first.dtype, first.width), first.width)
        variable.set(first)
        return variable

    def variable_in_memory(self, first: Symbolic) -> Variable:
        """A variable that never takes up a register, and whose value LLVM cannot reason about."""
        variable = _Slot(self, self.stack(first.dtype, first.width), first.width, volatile=True)
        variable.set(first)
        return variable

    @contextmanager
    def repeat(self, condition: Callable[[], Symbolic]) -> Iterator[None]:
        """A loop that runs while the condition holds."""
        test, body, done = (self.writer.fresh(hint) for hint in ("test", "body", "done"))
        self.writer.do(f"br label %{test}")
        self.writer.label(test)
        self.writer.do(f"br {typed(condition())}, label %{body}, label %{done}")
        self.writer.label(body)
        yield
        self.writer.do(f"br label %{test}")
        self.writer.label(done)

    @contextmanager
    def loop(self, stop: Value, start: Value = 0, step: Value = 1) -> Iterator[Symbolic]:
        counter = self.variable(self.index(start))
        with self.repeat(lambda: counter.get() < self.index(stop)):
            i = counter.get()
            yield i
            counter.set(i + self.index(step))

    @contextmanager
    def when(self, condition: Symbolic) -> Iterator[None]:
        body, done = self.writer.fresh("then"), self.writer.fresh("done")
        self.writer.do(f"br {typed(condition)}, label %{body}, label %{done}")
        self.writer.label(body)
        yield
        self.writer.do(f"br label %{done}")
        self.writer.label(done)

    def leave(self, result: str = "void") -> None:
        """Return from the function, with a "type value" if it has a result."""
        self.writer.do(f"ret {result}")
        self.writer.label(self.writer.fresh("never"))

    def spans(self, count: Value, width: int = 0, start: Value = 0) -> Iterator[Span]:
        width, count = width or self.width, self.index(count)
        whole = count & -width
        with self.loop(whole, start, width) as first:
            yield _Span(self, first, width, None)
        with self.when(whole < count):
            yield _Span(self, whole, width, count - whole)

    def wide_spans(self, count: Value, vectors: int) -> Iterator[Span]:
        width, whole = self.width * vectors, self.index(0)
        if vectors > 1 and self.isa.stage_vectors > 1:
            whole = self.index(count) & -width
            with self.loop(whole, step=width) as first:
                yield _Span(self, first, width, None)
        yield from self.spans(count, start=whole)

    def fail(self, condition: Symbolic, failure: Failure) -> None:
        with self.when(self.across("max", condition)):
            self.store(self.frame, 0, list(Failure).index(failure) + 1)

    # Functions

    @contextmanager
    def function(
        self, name: str, signature: Mapping[str, DType | None], kind: str = "internal"
    ) -> Iterator[dict[str, Any]]:
        """Define a function of the frame, buffers and integers (None); gives its arguments."""
        texts = {key: f'%"{key}:"' for key in signature}
        args = {
            key: Symbolic(self, texts[key], self.index_type)
            if dtype is None
            else Buffer(self, texts[key], dtype)
            for key, dtype in signature.items()
        }
        with self.writer.function(
            name, ["ptr %frame", *map(self._argument, args.values())], kind=kind
        ):
            yield args

    def invoke(self, name: str, args: Sequence[Value]) -> None:
        """Call a function that `function` defined."""
        self.writer.call("void", name, f"ptr {self.frame.text}", *map(self._argument, args))

    def invoke_at(self, address: Symbolic, args: Sequence[Value]) -> None:
        """As `invoke`, for a function that is known by its address."""
        texts = ", ".join([f"ptr {self.frame.text}", *map(self._argument, args)])
        self.writer.do(f"call void {self.pointer(address, UINT8).text}({texts})")

    def address_of(self, function: str) -> Symbolic:
        return self.address(Buffer(self, f"@{function}", UINT8))

    def _argument(self, value: Value) -> str:
        return f"ptr {value.text}" if isinstance(value, Buffer) else typed(self.index(value))


def _stored(dtype: DType) -> DType:
    return UINT8 if dtype == BOOL else dtype


@dataclass(frozen=True)
class _Slot(Variable):
    code: LlvmCode
    memory: Buffer
    width: int
    volatile: bool = False

    def get(self) -> Symbolic:
        return self.code.load_vector(self.memory, self.width, self.volatile)

    def set(self, value: Value) -> None:
        value = (
            value if isinstance(value, Symbolic) else self.code.literal(value, self.memory.dtype)
        )
        self.code.store_vector(self.memory, self.code.spread(value, self.width), self.volatile)


@dataclass(frozen=True, eq=False)
class _Span(Span):
    code: LlvmCode
    start: Symbolic
    width: int
    count: Symbolic | None  # of live lanes, unless all are

    @property
    def index(self) -> Symbolic:
        return self.code.constant_vector(range(self.width), self.code.index_type) + self.start

    def load(self, buffer: Buffer, stride: Value = 1) -> Symbolic:
        code = self.code
        if isinstance(stride, int) and stride == 0:
            return code.load(buffer)
        first = buffer + self.start * stride
        if isinstance(stride, int) and stride == 1:
            return (
                code.load_vector(first, self.width)
                if self.count is None
                else code.load_partial(first, self.width, self.count)
            )
        if self._is_every_other(stride):
            lanes = [i + (i >= self.width) for i in range(0, 2 * self.width, 2)]
            low, high = (code.load_vector(at, self.width) for at in self._pair(first))
            return code.shuffle(low, high, lanes)
        if self.count is None:
            return code.load(
                first, code.constant_vector(range(self.width), code.index_type) * stride
            )
        places = [code.minimum(self.count - 1, i) * stride for i in range(self.width)]
        result = code.spread(code.load(first), self.width)
        for i in range(1, self.width):
            result = code.with_lane(result, i, code.load(first, places[i]))
        return result

    def store(self, buffer: Buffer, value: Value, stride: Value = 1) -> None:
        code, first = self.code, buffer + self.start * stride
        value = code.spread(
            value if isinstance(value, Symbolic) else code.literal(value, buffer.dtype), self.width
        )
        if self._is_every_other(stride):  # the elements in between are written back as they are
            width, pair = self.width, self._pair(first)
            for odd, old in enumerate([code.load_vector(at, width) for at in pair]):
                own = [width + (i + odd * width) // 2 for i in range(width)]
                lanes = [own[i] if i % 2 == odd else i for i in range(width)]
                code.store_vector(pair[odd], code.shuffle(old, value, lanes))
        elif not (isinstance(stride, int) and stride == 1):
            code.store_each(first, value, self.width if self.count is None else self.count, stride)
        elif self.count is None:
            code.store_vector(first, value)
        else:
            code.store_partial(first, value, self.count)

    def _is_every_other(self, stride: Value) -> bool:
        return isinstance(stride, int) and stride == 2 and self.count is None and self.width > 1

    def _pair(self, first: Buffer) -> tuple[Buffer, Buffer]:
        """Two vectors that cover the span at a stride of 2. They overlap, to end where it does."""
        return first, first + (self.width - 1)

    def keep(self, value: Value, neutral: Value) -> Symbolic:
        value = self.code.spread(value, self.width)
        if self.count is not None:
            value = self.code.where(self.code.lanes_below(self.count, self.width), value, neutral)
        kept: Symbolic = value
        return kept
