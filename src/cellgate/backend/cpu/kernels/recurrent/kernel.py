"""The kernel that runs any recurrent cell over a whole sequence.

A work item is one slice of the cells (see `slices.py`) of one *group* of the batch's rows.
It takes the group a *block* of rows at a time. For each *chunk* of steps it multiplies all their
inputs at once, so that only the recurrence is left in the time loop.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Literal

from .....arithmetic.cell import Cell, Product, Stage, Summary, Width
from .....arithmetic.primitives import Multiplier
from .....graph import DType
from .....graph.tensor import BOOL, INT32, UINT8
from ....kernels.code import Buffer, Code, Failure, Symbolic
from ....kernels.kernel import Kernel
from ...llvm import frame
from ...llvm.code import LlvmCode
from ...runtime import lockstep
from ..matmul.gemm import Gemm
from .memory import Memory
from .slices import WIDTHS
from .stages import LayerMemory, RowMemory, Sums, VectorRow

_SIZES = (
    *("steps", "batch", "cells", "outputs", "depth", "first", "direction"),
    *(f"{name}_{axis}" for name in ("x", "y", "valid") for axis in ("step", "row")),
    *("share", "block", "chunk", "slices", "granule", "poll_every"),
    *("thread", "upstream", "upstream threads"),
    *("item_bytes", "record_bytes", "staged_inputs", "input_sums", "input_row"),
)


@dataclass(frozen=True)
class RecurrentKernel(Kernel):
    cell: Cell
    states: tuple[str, ...]
    products: tuple[Gemm, ...]  # of the input, then of each `Product` phase
    numbers: tuple[tuple[str, DType], ...]  # constants, a word of 8 bytes each in "numbers"
    arrays: tuple[tuple[str, DType], ...]  # the other constants
    kinds: tuple[tuple[str, type[Multiplier]], ...]  # of the multipliers
    span: int  # cells that a stage works on at once
    interleaved_rows: tuple[int, int]  # how many rows of a batch it takes together, and their span
    valid: DType | None  # the type of the lengths or the mask
    idle: Literal["zero", "state"] | None  # y at a step that is not valid
    sliced: bool = False  # whether there may be more than one slice
    history: bool = False  # whether it can also store each state after every `period` steps

    def signature(self) -> dict[str, DType | None]:
        vectors = self.cell.vectors
        buffers = {
            "x": self.products[0].form.source,
            "y": vectors[self.cell.result].dtype,
            "valid": self.valid or BOOL,
        }
        ends = ("in", "out", *["history"] * self.history)
        buffers |= {f"{name} {end}": vectors[name].dtype for name in self.states for end in ends}
        buffers |= {
            "scratch": UINT8,
            "numbers": UINT8,
            **{f"constant {name}": t for name, t in self.arrays},
        }
        buffers |= {f"weights {i}": UINT8 for i in range(len(self.products))}
        sizes = [*_SIZES, *(f"at {name}" for name in vectors)]
        for i in range(len(self.products)):
            sizes += f"panels {i}", *(f"{part} {i}" for part in ("sums", "staged") if i)
        sizes += ("exchange", "exchange_row") * self.sliced + ("period",) * self.history
        return {**buffers, **dict.fromkeys(sizes)}

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        assert isinstance(code, LlvmCode)
        TimeLoop(self, code, args, item).emit()

    def load_constants(
        self, code: LlvmCode, args: Mapping[str, Any]
    ) -> dict[str, Buffer | Symbolic]:
        """The cell's constants by name: the value of each number, and the buffer of each array."""
        numbers: dict[str, Buffer | Symbolic] = {
            name: code.load(code.view(args["numbers"] + 8 * i, dtype))
            for i, (name, dtype) in enumerate(self.numbers)
        }
        return numbers | {name: args[f"constant {name}"] for name, _ in self.arrays}


def _parts(cell: Cell) -> list[tuple[list[int], list[Stage | Summary]]]:
    """A step as runs of products, by their numbers, each with the stages that follow it."""
    parts: list[tuple[list[int], list[Stage | Summary]]] = [([], [])]
    numbers = itertools.count(1)
    for phase in cell.phases:
        if not isinstance(phase, Product):
            parts[-1][1].append(phase)
        elif parts[-1][1]:
            parts.append(([next(numbers)], []))
        else:
            parts[-1][0].append(next(numbers))
    return parts


class TimeLoop(Memory):
    """Writes the code of one work item."""

    def __init__(
        self, kernel: RecurrentKernel, code: LlvmCode, args: Mapping[str, Any], item: Symbolic
    ) -> None:
        super().__init__(code, args, item, kernel.cell, kernel.products, kernel.sliced)
        self.kernel, self.span, self.parts = kernel, kernel.span, _parts(kernel.cell)
        self.constants = kernel.load_constants(code, args)

    def emit(self) -> None:
        code, args = self.code, self.args
        start = self.group * args["share"]
        stop = code.minimum(start + args["share"], args["batch"])
        with code.loop(stop, start, args["block"]) as first:
            self.first_row, self.rows = first, code.minimum(stop - first, args["block"])
            with self.turn(), self.on_stage_owner():
                with code.loop(self.rows) as row:
                    self.load_state(row)
                self.publish(self.parts[0][0], code.index(0))
            self.run_chunks(last_block=first + self.rows == stop)
            with self.turn(), self.on_stage_owner(), code.loop(self.rows) as row:
                for name in self.kernel.states:
                    with code.when(code.present(args[f"{name} out"])):
                        target = args[f"{name} out"] + (first + row) * self.length(name)
                        self.copy(self.vector(row, name), target, *self.own(name))

    def load_state(self, row: Symbolic) -> None:
        code, args = self.code, self.args
        for name in self.kernel.states:
            vector, given = self.vector(row, name), args[f"{name} in"]
            with code.loop(self.length(name), step=self.kernel.span) as i:
                code.store_vector(vector + i, code.spread(self.at_rest(name), self.kernel.span))
            with code.when(code.present(given)):
                start = given + (self.first_row + row) * self.length(name)
                self.copy(start, vector, 0, self.length(name))
            for number, phase in self.phases.items():
                if phase.source == name and name in self.staged(row):
                    self.stage_operand(number, (row, row + 1))
        if self.kernel.valid not in (None, BOOL):
            length = code.cast(code.load(args["valid"], self.first_row + row), "int64")
            code.fail((length < 0) | (length > code.cast(args["steps"], "int64")), Failure.LENGTH)

    def at_rest(self, name: str) -> Symbolic:
        value = self.constants[f"({name} at rest)"]
        assert isinstance(value, Symbolic)
        return value

    def run_chunks(self, last_block: Symbolic) -> None:
        code, args = self.code, self.args
        chunks = code.variable(code.index(0))
        with code.repeat(
            lambda: (chunks.get() * args["chunk"] < args["steps"]) & frame.running(code)
        ):
            first = chunks.get() * args["chunk"]
            steps, rows = self.chunk_at(first)
            self.chunk_start, self.chunk_stop = first, first + steps
            self.multiply_inputs(first, steps, rows)
            with code.loop(steps) as i:
                self.run_step(first + i, rows, i * rows, last_block & (i + 1 == steps))
            chunks.set(chunks.get() + 1)
            if code.hosted:
                with code.when(chunks.get() % args["poll_every"] == 0):
                    frame.service(code, frame.POLL)

    def chunk_at(self, first: Symbolic) -> tuple[Symbolic, Symbolic]:
        """How many steps a chunk has, and how many rows up to the last that is live in it."""
        code = self.code
        steps = code.minimum(self.args["chunk"], self.args["steps"] - first)
        if self.kernel.valid is None:
            return steps, self.rows
        rows = code.variable(code.index(0))
        with code.loop(self.rows) as row, code.loop(steps) as i:
            rows.set(code.where(self.live(first + i, row), row + 1, rows.get()))
        return steps, rows.get()

    def staged_input(self, number: Symbolic | int) -> Buffer:
        """One of the chunk's rows of x, as the input product takes it."""
        stride = self.products[0].row_bytes(self.args["depth"])
        return self.code.advance(self.scratch, self.args["staged_inputs"] + number * stride)

    def multiply_inputs(self, first: Symbolic, steps: Symbolic, rows: Symbolic) -> None:
        """Each slice stages all the rows, which is faster than fetching them from other cores."""
        code, args, products = self.code, self.args, self.products[0]
        stride = products.row_bytes(args["depth"])

        def places(i: Symbolic) -> tuple[Buffer, Buffer]:
            return args["x"] + self.position("x", first + i // rows, i % rows), self.staged_input(i)

        with self.turn():
            if code.hosted:
                lockstep.await_steps(
                    code, args["upstream"], args["upstream threads"], first + steps
                )
            products.stage_rows(code, (0, steps * rows), args["depth"], places)
            self.multiply(
                0,
                rows,
                rows=self.staged_input(0),
                row_stride=stride,
                count=steps * rows,
                depth=args["depth"],
                sums=self.input_sums(),
                sum_stride=self.args["input_row"],
                backward=0,
            )

    def multiply(self, product: int, live_rows: Symbolic, /, **arguments: Any) -> None:
        """Store the current slice's sums of a product, for steps that have so many rows."""
        weights, panels = self.args[f"weights {product}"], self.panels(product)
        self.products[product].store_sums(self.code, weights=weights, **panels, **arguments)

    def run_step(self, step: Symbolic, rows: Symbolic, skipped: Symbolic, report: Any) -> None:
        """Its input sums come after `skipped` rows of them. `report` is for a wavefront."""
        code = self.code

        def multiply(products: Sequence[int]) -> None:
            for i in products:
                self.multiply_vector(i, step, rows)

        for number, (products, stages) in enumerate(self.parts, 1):
            last = number == len(self.parts)
            for i in filter(self.may_split_rows, products):
                with code.when(self.splits_rows(i, rows)), self.turn():
                    self.quantize_own_rows(i, step, rows)
            if self.normed:
                with self.turn():
                    multiply(products)
            following = self.parts[number % len(self.parts)][0], step + int(last)
            with self.turn():
                self.prefetch_stores(step, *following)
                multiply([] if self.normed else products)
                with self.on_stage_owner():
                    self.run_stages(stages, step, rows, skipped)
                    self.publish(*following)
                    if last:
                        with code.when(code.present(self.args["y"])), code.loop(self.rows) as row:
                            self.store_result(step, row)
                    if last and self.kernel.history:
                        self.store_history(step)
                if last and code.hosted:
                    with code.when(report):
                        thread = self.args["thread"] + self.first_item + self.slice
                        lockstep.report_steps(code, thread, step + 1)

    def multiply_vector(self, i: int, step: Symbolic, rows: Symbolic) -> None:
        code, args, length = self.code, self.args, self.length(self.phases[i].source)
        if self.may_split_rows(i):
            with code.when(self.splits_rows(i, rows)):
                self.gather_quantized_rows(i, rows)
        with code.when(~self.splits_rows(i, rows)) if self.may_split_rows(i) else nullcontext():
            self.gather_operand(i, step, rows)
        self.multiply(
            i,
            rows,
            rows=self.operand(i),
            row_stride=args["record_bytes"],
            count=rows,
            depth=length,
            sums=self.in_record(0, f"sums {i}", INT32),
            sum_stride=args["record_bytes"] >> 2,
            backward=step & 1,
        )

    def gather_operand(self, i: int, step: Symbolic, rows: Symbolic) -> None:
        """Fetch the other slices' parts of what a product multiplies, and stage it if need be."""
        code, products, source = self.code, self.products[i], self.phases[i].source
        length, stale = self.length(source), code.literal(products.has_row_words, BOOL)
        if self.lockstep:
            stale |= self.slices > 1
            with self.when_sliced(), code.loop(rows) as row:
                self.copy(self.exchange(i, step, row), self.vector(row, source), 0, length)
        if products.has_row_words or (self.lockstep and products.form.integer):
            with code.when(stale):
                self.stage_operand(i, (0, rows))

    def stage_operand(self, product: int, rows: tuple[Any, Any]) -> None:
        source = self.phases[product].source

        def places(row: Symbolic) -> tuple[Buffer, Buffer]:
            return self.vector(row, source), self.in_record(row, f"staged {product}", UINT8)

        self.products[product].stage_rows(self.code, rows, self.length(source), places)

    def live(self, step: Symbolic, row: Symbolic) -> Any:
        code, args = self.code, self.args
        if self.kernel.valid is None:
            return code.literal(True, BOOL)
        if self.kernel.valid == BOOL:
            return code.load(args["valid"], self.position("valid", step, row))
        return self.time(step) < code.index(code.load(args["valid"], self.first_row + row))

    def run_stages(
        self, stages: Sequence[Stage | Summary], step: Symbolic, rows: Symbolic, skipped: Symbolic
    ) -> None:
        code, (count, span) = self.code, self.kernel.interleaved_rows
        layer = LayerMemory(self.cell, self.stage_ranges(), self.constants, dict(self.kernel.kinds))
        done = code.variable(code.index(0))

        def group_is_live() -> Any:
            members = (code.minimum(done.get() + i, self.rows - 1) for i in range(count))
            lives = (self.live(step, row) for row in members)
            return functools.reduce(operator.and_, lives, done.get() + count <= rows)

        if count > 1:
            with code.repeat(group_is_live):
                group = [self.row_memory(done.get() + i, skipped) for i in range(count)]
                VectorRow(code, layer, group, span).run(stages)
                done.set(done.get() + count)
        with code.loop(rows, done.get()) as row, code.when(self.live(step, row)):
            self.prefetch_row(step, row, *layer.ranges["outputs"])
            VectorRow(code, layer, [self.row_memory(row, skipped)], self.kernel.span).run(stages)

    def stage_ranges(self) -> dict[Width, tuple[Symbolic, Symbolic]]:
        return {width: self.stage_range(width) for width in WIDTHS}

    def product_sums(self, row: Symbolic, product: int) -> list[Buffer]:
        """The partial sums that add up to a row's results."""
        return [self.in_record(row, f"sums {product}", self.products[product].form.result)]

    def row_memory(self, row: Symbolic, skipped: Symbolic) -> RowMemory:
        def by_target(parts: Sequence[Buffer], targets: Sequence[str]) -> dict[str, Sums]:
            return {
                name: Sums([part + t * self.code.isa.lanes for part in parts], len(targets))
                for t, name in enumerate(targets)
            }

        products: dict[str, Sums] = {}
        for i, phase in self.phases.items():
            products |= by_target(self.product_sums(row, i), phase.targets)
        inputs = self.input_sums() + (skipped + row) * self.args["input_row"]
        return RowMemory(
            by_target([inputs], self.cell.gates),
            products,
            {name: self.vector(row, name) for name in self.cell.vectors},
            self.staged(row),
        )

    def store_history(self, step: Symbolic) -> None:
        code, args, period = self.code, self.args, self.args["period"]
        first = step // period * args["batch"] + self.first_row
        for name in self.kernel.states:
            history, length = args[f"{name} history"], self.length(name)
            wanted = code.present(history) & ((step + 1) % period == 0)
            with code.when(wanted), code.loop(self.rows) as row:
                self.copy(self.vector(row, name), history + (first + row) * length, *self.own(name))

    def store_result(self, step: Symbolic, row: Symbolic) -> None:
        code, result, live = self.code, self.cell.result, self.live(step, row)
        y, (start, stop) = self.args["y"] + self.position("y", step, row), self.own(result)
        with code.when(live):
            self.copy(self.vector(row, result), y, start, stop)
        with code.when(~live):
            if self.kernel.idle == "state":
                self.copy(self.vector(row, "h"), y, start, stop)
            elif self.kernel.idle == "zero":
                for span in code.spans(stop - start):
                    span.store(y + start, self.at_rest("y"))
