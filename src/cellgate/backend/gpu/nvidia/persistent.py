"""The persistent kernel, which takes rows of the batch through a whole sequence.

`schedule` explains how its work is divided.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np

from ....arithmetic.cell import Product, Stage, Summary, Width
from ....arithmetic.primitives import Value
from ....graph import DType
from ....graph.tensor import BOOL, FLOAT16, FLOAT32
from ...kernels.code import Symbolic, Variable
from ..kernels import sequence
from ..kernels.code import UINT32, element_type
from ..kernels.sequence import ConstantRow, Constants
from ..kernels.source import GpuKernel, LaunchTraits
from . import fallback, ptx
from .cluster_product import ClusterProduct
from .exchange import Exchange, group_words
from .fragments import FRAGMENT_WORDS, components
from .ptx import GateCode, NvidiaCode
from .resident_product import (
    BlockContext,
    PollingProduct,
    ResidentProduct,
    SingleBlockProduct,
)
from .row_sums import RowSums
from .schedule import Schedule

_PREFETCH_STEPS = 4  # input terms may have to come from main memory, which takes longer than a step


@dataclass(frozen=True)
class PersistentKernel(GpuKernel):
    """Input terms are [row, cell, 4 gates]. The layer's numbers are part of the code."""

    schedule: Schedule
    term_type: DType
    constants: Constants
    numbers: tuple[tuple[str, DType, float], ...]
    valid: DType | None
    cooperative: bool  # whether the launch makes sure that all blocks run at once
    overflows: bool  # whether the cell can take its state out of float16's range

    def new_code(self, max_threads: int) -> NvidiaCode:
        return GateCode(self.schedule.threads, self.schedule.spare_bytes)

    def prelude(self) -> str:
        return ptx.PRELUDE + ptx.CLUSTER_PRELUDE * self.schedule.clustered + fallback.PRELUDE

    @property
    def traits(self) -> LaunchTraits:
        cluster = self.schedule.blocks if self.schedule.clustered else 1
        return LaunchTraits(self.schedule.polls, cluster, overflows=self.overflows, awaits=True)

    def signature(self) -> dict[str, DType | None]:
        shape = self.schedule.shape
        signature = sequence.sequence_signature(shape.cell, self.valid)
        signature |= {"terms": self.term_type, "exchange": UINT32}
        signature |= dict.fromkeys(("groups", "group_rows", "max_polls", "y_pitch"))
        for number, operands in enumerate(shape.operands):
            signature |= operands.signature(f"{number} ")
        return signature

    def write(self, code: NvidiaCode, args: Mapping[str, Any], item: Symbolic) -> None:
        args = {**args, **{name: code.pin_global(args[name]) for name in ("terms", "y")}}
        group = item // self.schedule.blocks
        block = _ThreadBlock(self, code, args, group, item % self.schedule.blocks)
        code.line("commit_copies();")
        code.line("await_copies(0);")
        code.barrier()
        code.line("await_previous_kernel();")
        height = args["group_rows"]
        with code.loop(args["batch"], group * height, args["groups"] * height) as top:
            block.run(top, code.pin(code.minimum(height, args["batch"] - top)))
            code.barrier()
        with code.when(block.largest.get() > float(np.finfo(FLOAT16).max)):
            fallback.request(code, fallback.OVERFLOW, args["max_polls"])


class _Element(ConstantRow):
    """One cell of one row, whose values stay in one thread's registers."""

    lanes: NvidiaCode

    def __init__(self, block: _ThreadBlock, width: Width, turn: int) -> None:
        kernel, code, schedule = block.kernel, block.code, block.schedule
        super().__init__(code, kernel.constants, block.args["constants"], schedule.shape.cells)
        own, count = block.thread_elements[width], schedule.shape.width(width)
        self._block, self.turn, self.offset = block, turn, own.offset
        self.row = own.row + turn * own.stride
        self.present = (own.row < own.stride) & (self.row < block.rows)
        self.real = self.present & (own.index < count)
        self.posted = self.present & (own.index < schedule.shape.extent(width))
        # A padding element (not `real`) computes something harmless, and stores nothing.
        self.cell = code.minimum(own.index, count - 1)
        self.batch_row = block.top + code.minimum(self.row, block.rows - 1)
        self.length = sequence.read_length(code, block.args, self.batch_row)
        self.vectors: dict[str, Variable] = {}
        self.known: dict[str, Symbolic] = {}  # in the stage that is being written
        self.terms = ""

    def constant(self, name: str) -> Value:
        for key, dtype, value in self._block.kernel.numbers:
            if key == name:
                return self.lanes.literal(value, dtype)
        return super().constant(name)

    def input(self, gate: str) -> Value:
        terms = components(self.lanes, self.terms, self._block.kernel.term_type, 4)
        return terms[self._block.cell.gates.index(gate)]

    def product(self, target: str) -> Value:
        if f"{target}.product" not in self.known:
            product = next(p for p in self._block.products if target in p.phase.targets)
            results = product.results(self.turn)
            self.known |= {f"{name}.product": value for name, value in results.items()}
        return self.known[f"{target}.product"]

    def get(self, name: str) -> Value:
        if name in self.vectors:
            return self.vectors[name].get()
        if name in self.known:
            return self.known[name]
        return self._block.sums[name].total(name, self.row)

    def set(self, name: str, value: Value) -> None:
        if name in self.vectors:
            self.vectors[name].set(value)
        else:
            self.known[name] = value

    def add(self, name: str, value: Value) -> None:
        addend = self.lanes.where(self.real, value, 0)
        self._block.sums[name].add(name, self.row, self.offset, addend, self.present)


class _TermReader:
    """Reads an element's input terms, step after step."""

    def __init__(self, element: _Element, args: Mapping[str, Any], cells: int, early: bool) -> None:
        code, self._args, self._early, self._real = element.lanes, args, early, element.real
        row = args["term_first"] + element.batch_row * args["term_row"]
        self._code, self._stride = code, args["term_step"] * cells
        self._place = code.variable(row * cells + element.cell)
        self._kind = f"uint{args['terms'].dtype.itemsize}"  # as large as four terms
        self._coming = code.raw(self._kind, "0")
        if early:
            self._load(code.index(0))

    def _load(self, step: Symbolic) -> None:
        wanted = self._real & (step < self._args["count"])
        terms, place = f"((global {self._kind} *){self._args['terms'].text})", self._place.get()
        self._code.line(f"if ({wanted.text}) {self._coming} = {terms}[{place.text}];")
        later, needed = (
            place + _PREFETCH_STEPS * self._stride,
            step + _PREFETCH_STEPS < self._args["count"],
        )
        self._code.line(f"if ({(wanted & needed).text}) prefetch_l2({terms} + {later.text});")
        self._place.set(self._place.get() + self._stride)

    def take(self, step: Symbolic) -> str:
        """A vector of this step's four terms."""
        if not self._early:
            self._load(step)
        terms = self._code.raw(self._kind, self._coming)
        if self._early:
            self._load(step + 1)
        return f"as_{element_type(self._args['terms'].dtype)}4({terms})"


class _OutputWriter:
    """Writes an element of y during the step after its own, when there is time."""

    def __init__(self, element: _Element, args: Mapping[str, Any]) -> None:
        self._code, self._y, width = element.lanes, args["y"], args["y_pitch"]
        self._wanted = element.real & self._code.given(self._y)
        self._stride = args["direction"] * args["y_step"] * width
        first = sequence.position(args, args["first"], element.batch_row) * width + element.cell
        self._place = self._code.variable(first - self._stride)
        self.value = self._code.variable(element.get("h"))

    def flush(self, ready: Symbolic) -> None:
        self._code.write(self._y, self._place.get(), self.value.get(), self._wanted & ready)
        self._place.set(self._place.get() + self._stride)


class _ThreadBlock:
    """Writes the work of one thread block."""

    def __init__(
        self,
        kernel: PersistentKernel,
        code: NvidiaCode,
        args: Mapping[str, Any],
        group: Symbolic,
        number: Symbolic,
    ) -> None:
        self.kernel, self.code, self.args = kernel, code, args
        self.schedule = schedule = kernel.schedule
        self.cell, self.exchange = schedule.shape.cell, None
        self._turn = code.variable(code.index(0))
        if schedule.polls:
            memory = args["exchange"] + group * group_words(schedule)
            max_polls = None if kernel.cooperative else args["max_polls"]
            self.exchange = Exchange(code, schedule, memory, number, self._turn, max_polls)
        words = max(1, schedule.in_shared * FRAGMENT_WORDS * code.width)
        kept = code.pin_shared(code.shared(UINT32, words, "weights") + code.thread * FRAGMENT_WORDS)
        context = BlockContext(code, schedule, args, number, kept, self._turn)
        unpolled = ClusterProduct if schedule.clustered else SingleBlockProduct
        self.products: list[ResidentProduct] = [
            PollingProduct(context, i, self.exchange) if self.exchange else unpolled(context, i)
            for i in range(len(schedule.warp_tiles))
        ]
        self.largest = code.zero(FLOAT32)  # of the floats that this thread has published
        self.thread_elements = {width: context.elements_of(width) for width in get_args(Width)}
        stages = [RowSums(code, schedule, stage, self.exchange) for stage in schedule.shape.sums]
        self.sums = {name: sums for sums in stages for name in sums.names}

    def run(self, top: Symbolic, rows: Symbolic) -> None:
        """All the steps of `rows` rows from `top` on."""
        code, args, schedule = self.code, self.args, self.schedule
        self.top, self.rows = top, rows
        cells = [_Element(self, "cells", i) for i in range(schedule.rows_per_thread("cells"))]
        if schedule.clustered:  # a warp has elements if its first thread has
            self._warp_busy = code.define(
                f"read_lane({cells[0].present.text}, 0)", BOOL, code.thread
            )
        self._elements: dict[Width, list[_Element]] = {"cells": cells, "outputs": cells}
        if schedule.shape.outputs != schedule.shape.cells:
            rows_per_thread = range(schedule.rows_per_thread("outputs"))
            self._elements["outputs"] = [_Element(self, "outputs", i) for i in rows_per_thread]
        for name, element, index in self._state():
            element.vectors[name] = code.variable(
                sequence.first_state(code, args, name, index, element.real)
            )
        self._publish(self.products[0], args["count"] > 0, 0)
        writers = [_OutputWriter(e, args) for e in self._holders("h")]
        # Where steps are short, their terms are loaded a step early.
        early = not schedule.polls or len(cells) == 1
        readers = [_TermReader(e, args, schedule.shape.cells, early) for e in cells]
        with code.loop(args["count"]) as step:

            def meanwhile() -> None:
                for element, reader in zip(cells, readers, strict=True):
                    element.terms = reader.take(step)
                for writer in writers:
                    writer.flush(step > 0)

            live = self._step(step, meanwhile)
            for element, writer in zip(self._holders("h"), writers, strict=True):
                writer.value.set(sequence.output(element, self.cell, args, live[element]))
        for writer in writers:
            writer.flush(args["count"] > 0)
        for name, element, index in self._state():
            target = args[f"{name} out"]
            code.write(target, index, element.get(name), element.real & code.given(target))

    def _holders(self, name: str) -> list[_Element]:
        return self._elements[self.cell.vectors[name].width]

    def _state(self) -> Iterator[tuple[str, _Element, Symbolic]]:
        for name in self.cell.states:
            width = self.schedule.shape.width(self.cell.vectors[name].width)
            yield from ((name, e, e.batch_row * width + e.cell) for e in self._holders(name))

    def _step(
        self, step: Symbolic, meanwhile: Callable[[], None]
    ) -> dict[_Element, Symbolic | None]:
        """Returns whether each element's row took the step."""
        code, args, cell = self.code, self.args, self.cell
        t = args["first"] + step * args["direction"]
        everyone = dict.fromkeys(e for elements in self._elements.values() for e in elements)
        live = {e: sequence.is_valid(code, args, t, e.batch_row, e.length) for e in everyone}
        before = [(name, e, e.get(name)) for name in cell.states for e in self._holders(name)]
        for name, vector in cell.vectors.items():
            for element in self._holders(name) if name not in cell.states else ():
                element.vectors[name] = code.zero(vector.dtype)

        summaries, products = [], iter(self.products)
        for phase in self.schedule.shape.phases:
            if isinstance(phase, Product):
                product = next(products)
                if product.number:
                    self._publish(product, code.literal(True, BOOL), 0)
                product.multiply(self.rows, (lambda: None) if product.number else meanwhile)
            elif isinstance(phase, Summary):
                summaries.append(phase)
            else:
                self._stage(phase, summaries)

        for name, element, old in before:
            if (taken := live[element]) is not None:
                element.set(name, code.where(taken, element.get(name), old))
        self._publish(self.products[0], step + 1 < args["count"], 1)
        self._turn.set(self._turn.get() + 1)
        return live

    @contextlib.contextmanager
    def _busy(self, width: Width, whole_warps: bool = False) -> Iterator[list[_Element]]:
        """Branch once on whether a thread has any element, and give all of its elements."""
        with self.code.when(self._warp_busy if whole_warps else self._elements[width][0].present):
            yield self._elements[width]

    def _stage(self, stage: Stage, summaries: list[Summary]) -> None:
        with self._busy(stage.width) as elements:
            for element in elements:
                element.known = {}
                for summary in summaries:  # the compiler drops what this stage does not use
                    summary.run(element)
                stage.run(element)
        if stage.sums:
            self.sums[stage.sums[0][0]].add_up(self.rows)

    def _publish(self, product: ResidentProduct, wanted: Symbolic, ahead: int) -> None:
        with self._busy(product.source_width, self.schedule.clustered) as elements:
            for e in elements:
                value = self.code.where(e.real, e.get(product.phase.source), 0)
                product.publish(e.turn, value, wanted & e.posted, ahead)
                if value.dtype == FLOAT32:
                    magnitude = self.code.abs(value)
                    self.largest.set(self.code.math("fmax", self.largest.get(), magnitude))
