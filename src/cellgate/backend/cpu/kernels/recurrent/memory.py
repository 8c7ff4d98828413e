"""Where the recurrent kernel keeps its values.

Each slice has scratch memory of its own, in which each row of the block has a *record* with its
vectors and the results of its products. Slices pass their parts of the state to each other through
an exchange buffer. That has two copies, used on alternate steps, so one barrier for each product
is enough.

A dynamic int8 product needs whole rows of floats to quantize. Where those are many, each slice
fetches and quantizes only some of the rows, and after one more barrier they exchange the bytes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .....graph import DType
from .....graph.tensor import UINT8
from ....kernels.code import Buffer, Symbolic
from ..matmul.gemm import Gemm
from .slices import Slices

# It takes this many slices, and elements in all the rows, to repay that barrier.
SPLIT_SLICES, SPLIT_ELEMENTS = 3, 2048


class Memory(Slices):
    """The time loop sets these attributes."""

    span: int  # vectors are padded to a multiple of this many elements
    first_row: Symbolic  # of the current block, in the batch
    rows: Symbolic  # how many the block has

    def length(self, vector: str) -> Any:
        return self.args[self.cell.vectors[vector].width]

    def in_record(self, row: Symbolic | int, place: str, dtype: DType) -> Buffer:
        scratch = self.sums_home if place.startswith("sums") else self.scratch
        return self.code.view(scratch + (row * self.args["record_bytes"] + self.args[place]), dtype)

    def vector(self, row: Symbolic | int, name: str) -> Buffer:
        return self.in_record(row, f"at {name}", self.cell.vectors[name].dtype)

    def input_sums(self) -> Buffer:
        sums = self.sums_home + self.args["input_sums"]
        return self.code.view(sums, self.products[0].form.result)

    def staged(self, row: Symbolic | int) -> dict[str, tuple[Gemm, Buffer]]:
        return {
            phase.source: (
                self.products[i],
                self.in_record(row, f"staged {i}", self.products[i].operand),
            )
            for i, phase in self.phases.items()
            if self.products[i].form.integer and not self.products[i].has_row_words
        }

    def time(self, step: Symbolic) -> Any:
        return self.args["first"] + step * self.args["direction"]

    def position(self, name: str, step: Symbolic, row: Symbolic) -> Any:
        """Of a row of the block at a step, in x, y or the mask."""
        return (
            self.time(step) * self.args[f"{name}_step"]
            + (self.first_row + row) * self.args[f"{name}_row"]
        )

    def operand(self, product: int) -> Buffer:
        """The first row that a product multiplies."""
        staged = self.products[product].form.integer
        return self.in_record(
            0, f"staged {product}" if staged else f"at {self.phases[product].source}", UINT8
        )

    def copy(self, source: Buffer, target: Buffer, start: Any, stop: Symbolic) -> None:
        width = self.code.isa.bytes // source.dtype.itemsize
        width = min(width, 1 << self.span.bit_length() - 1)
        for span in self.code.spans(stop - start, width):
            span.store(target + start, span.load(source + start))

    def exchange(self, product: int, step: Symbolic, row: Symbolic) -> Buffer:
        """Where the slices put together the row that a product multiplies at a step."""
        args, copy = self.args, 2 * (product - 1) + (step & 1)
        place = args["exchange"] + (copy * args["block"] + row) * args["exchange_row"]
        dtype = self.cell.vectors[self.phases[product].source].dtype
        return self.code.view(self.common + place, dtype)

    def publish(self, products: Sequence[int], step: Symbolic) -> None:
        """Give the other slices this one's part of what these products multiply at a step."""
        for i in products if self.lockstep else ():
            source = self.phases[i].source
            with self.when_sliced(), self.code.loop(self.rows) as row:
                self.copy(self.vector(row, source), self.exchange(i, step, row), *self.own(source))

    def may_split_rows(self, product: int) -> bool:
        return bool(self.lockstep and self.products[product].form.dynamic)

    def splits_rows(self, product: int, rows: Symbolic) -> Any:
        """Whether the slices divide the quantizing of these rows between them."""
        elements = rows * self.length(self.phases[product].source)
        return (self.slices >= SPLIT_SLICES) & (rows >= self.slices) & (elements >= SPLIT_ELEMENTS)

    def _rows_of(self, number: Symbolic, rows: Symbolic) -> tuple[Symbolic, Symbolic]:
        """The range of rows that a slice quantizes."""
        return rows * number // self.slices, rows * (number + 1) // self.slices

    def quantize_own_rows(self, product: int, step: Symbolic, rows: Symbolic) -> None:
        def places(row: Symbolic) -> tuple[Buffer, Buffer]:
            staged = self.in_record(row, f"staged {product}", UINT8)
            return self.exchange(product, step, row), staged

        length, own = self.length(self.phases[product].source), self._rows_of(self.slice, rows)
        self.products[product].stage_rows(self.code, own, length, places)

    def gather_quantized_rows(self, product: int, rows: Symbolic) -> None:
        """Copy the rows that the other slices have quantized from their scratch memory."""
        code = self.code
        size = self.products[product].row_bytes(self.length(self.phases[product].source))
        with code.loop(self.slices) as other, code.when(other != self.slice):
            start, stop = self._rows_of(other, rows)
            distance = (other - self.slice) * self.args["item_bytes"]
            with code.loop(stop, start) as row, code.loop(size, step=code.isa.bytes) as i:
                place = self.in_record(row, f"staged {product}", UINT8) + i
                code.store_vector(place, code.load_vector(place + distance, code.isa.bytes))

    def prefetch_stores(self, step: Symbolic, products: Sequence[int], later: Symbolic) -> None:
        """Take over the cache lines of y and of `publish`, or the barrier would wait for them."""
        if not self.lockstep or self.normed:
            return
        row = self.code.index(0)
        targets = [(self.exchange(i, later, row), self.phases[i].source) for i in products]
        targets.append((self.args["y"] + self.position("y", step, row), self.cell.result))
        with self.when_sliced():
            for target, vector in targets:
                self._prefetch(target, *self.own(vector))

    def prefetch_row(self, step: Symbolic, row: Symbolic, start: Symbolic, stop: Symbolic) -> None:
        """Fetch some of a row's outputs at this step, and once its inputs for the next chunk.

        Neighbouring rows lie far apart in x and y, which defeats the hardware's prefetchers.
        """
        code, args = self.code, self.args
        with code.when(code.present(args["y"])):
            self._prefetch(args["y"] + self.position("y", step, row), start, stop)
        later = step + args["chunk"]
        with code.when((start == 0) & (later < args["steps"]) & (self.rows > 1)):
            self._prefetch(
                args["x"] + self.position("x", later, row), 0, args["depth"], write=False
            )

    def _prefetch(self, buffer: Buffer, start: Any, stop: Symbolic, write: bool = True) -> None:
        with self.code.loop(stop, start, 64 // buffer.dtype.itemsize) as i:
            self.code.prefetch(buffer + i, write)
