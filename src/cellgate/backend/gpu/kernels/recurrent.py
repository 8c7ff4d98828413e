"""Any recurrent cell on any device. No thread block ever waits for another.

A thread block takes one row of the batch. With small weights it runs the whole sequence in one
launch. With large ones each product is a launch over the whole device, and the stages between are
another.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ....arithmetic.cell import Cell, Phase, Product, Stage, Summary
from ....arithmetic.primitives import Value
from ....graph import DType, Node
from ....graph.tensor import INT16
from ....lowering.recurrence import Recurrence
from ...kernels.code import Buffer, Symbolic, Variable
from ...kernels.kernel import Argument, Call, Operation, Scratch
from . import sequence
from .code import GpuCode
from .limits import Limits
from .product import PackedMatrix, ProductFormat, Rows, quantize_row
from .sequence import ConstantRow, Constants
from .source import GpuKernel

# A thread block reads about this many bytes of weights in the time that a step's launches take.
STEPWISE_BYTES = 1 << 19


def _parts(cell: Cell) -> list[list[Phase]]:
    """The phases after each product, up to the next."""
    runs = itertools.groupby(cell.phases, lambda phase: isinstance(phase, Product))
    return [list(run) for is_product, run in runs if not is_product]


@dataclass(frozen=True)
class RecurrentKernel(GpuKernel):
    """Runs the steps of one row of the batch.

    With a `part`, it runs only those phases of one step, and neither loads nor stores the state.
    """

    cell: Cell
    term_type: DType
    products: tuple[ProductFormat, ...]
    constants: Constants
    valid: DType | None
    threads: int
    part: int | None = None

    def new_code(self, max_threads: int) -> GpuCode:
        return GpuCode(min(self.threads, max_threads))

    def signature(self) -> dict[str, DType | None]:
        signature = sequence.sequence_signature(self.cell, self.valid)
        signature |= {"cells": None, "outputs": None, "terms": self.term_type, "levels": INT16}
        signature |= {f"vector {name}": vector.dtype for name, vector in self.cell.vectors.items()}
        for number, terms in enumerate(self.products):
            signature |= terms.signature(f"{number} ") | {f"{number} results": terms.form.result}
        return signature

    def write(self, code: GpuCode, args: Mapping[str, Any], item: Symbolic) -> None:
        row, whole = _GroupRow(self, code, args, item), self.part is None
        length = sequence.read_length(code, args, item)
        for name in self.cell.states if whole else ():
            with row.each(name) as index:
                row.set(name, sequence.first_state(code, args, name, index))
        with code.loop(args["count"]) as step:
            t = args["first"] + step * args["direction"]
            row.terms = args["term_first"] + step * args["term_step"] + item * args["term_row"]
            live = sequence.is_valid(code, args, t, item, length)
            for phase in self.cell.phases if self.part is None else _parts(self.cell)[self.part]:
                row.run(phase, live)
            if self.part in (None, len(self.products) - 1):
                self._write_output(row, args, sequence.position(args, t, item), live)
        for name in self.cell.states if whole else ():
            with code.when(code.given(args[f"{name} out"])), row.each(name) as index:
                code.write(args[f"{name} out"], index, row.get(name))

    def _write_output(
        self, row: _GroupRow, args: Mapping[str, Any], number: Symbolic, live: Symbolic | None
    ) -> None:
        code = row.lanes
        with code.when(code.given(args["y"])), row.each("h"):
            value = sequence.output(row, self.cell, args, live)
            code.write(args["y"], number * row.width("h") + row.cell, value)


class _GroupRow(ConstantRow):
    """Vectors are in global memory. An element always belongs to the same thread, so only products,
    which read them all, need barriers. In a masked step, the stages have no elements."""

    terms: Symbolic  # the number of this step's row of input products

    def __init__(
        self, kernel: RecurrentKernel, code: GpuCode, args: Mapping[str, Any], item: Symbolic
    ) -> None:
        super().__init__(code, kernel.constants, args["constants"], args["cells"])
        self._kernel, self._args, self._item = kernel, args, item
        self._products = [phase for phase in kernel.cell.phases if isinstance(phase, Product)]
        self._numbers: dict[str, Symbolic] = {}
        self._sums: dict[str, Variable] = {}

    def width(self, name: str) -> Symbolic:
        width: Symbolic = self._args[self._kernel.cell.vectors[name].width]
        return width

    @contextlib.contextmanager
    def each(self, name: str) -> Iterator[Symbolic]:
        """Loop over this thread's elements of a vector; gives their indices in the whole batch."""
        with self.lanes.loop(self.width(name), self.lanes.thread, self.lanes.width) as self.cell:
            yield self._item * self.width(name) + self.cell

    def run(self, phase: Phase, live: Symbolic | None) -> None:
        code = self.lanes
        if isinstance(phase, Summary):
            phase.run(self)
            return
        width = self._args[phase.width]
        count = width if live is None else code.where(live, width, 0)
        if isinstance(phase, Stage):
            self._sums = {name: code.zero(dtype) for name, dtype in phase.sums}
            with code.loop(count, code.thread, code.width) as self.cell:
                phase.run(self)
            for name, total in self._sums.items():
                self._numbers[name] = code.across("sum", total.get())
        else:
            code.barrier(["GLOBAL"])
            self._multiply(phase, count * len(phase.targets))
            code.barrier(["GLOBAL"])

    def _multiply(self, phase: Product, columns: Symbolic) -> None:
        code, number = self.lanes, self._products.index(phase)
        terms, source, depth = (
            self._kernel.products[number],
            self._vector(phase.source),
            self.width(phase.source),
        )
        args = {name: self._args[f"{number} {name}"] for name in terms.signature()}
        scale = None
        if terms.form.dynamic:
            levels = self._args["levels"] + self._item * (
                self._args["cells"] + self._args["outputs"]
            )
            source, scale = levels, quantize_row(code, terms.form, source, depth, levels)
            code.barrier(["GLOBAL"])
        with code.loop(columns, code.thread * 4, code.width * 4) as first:
            (sums,) = terms.sums(code, args, [source], first, (depth, 0, 1))
            for i, component in enumerate("xyzw"):
                total = code.define(f"{sums}.{component}", terms.sum_type)
                result = terms.finish(code, args, total, first + i, scale)
                code.write(self._results(phase), first + i, result, first + i < columns)

    def _results(self, phase: Product) -> Buffer:
        start = self._item * self._args[phase.width] * len(phase.targets)
        results: Buffer = self._args[f"{self._products.index(phase)} results"] + start
        return results

    def _vector(self, name: str) -> Buffer:
        vector: Buffer = self._args[f"vector {name}"] + self._item * self.width(name)
        return vector

    def input(self, gate: str) -> Value:
        cell = self._kernel.cell
        index = (self.terms * len(cell.gates) + cell.gates.index(gate)) * self._args["cells"]
        return cell.input_term(self, gate, self.lanes.read(self._args["terms"], index + self.cell))

    def product(self, target: str) -> Value:
        phase = next(phase for phase in self._products if target in phase.targets)
        index = self._args[phase.width] * phase.targets.index(target) + self.cell
        return self.lanes.read(self._results(phase), index)

    def get(self, name: str) -> Value:
        if name in self._kernel.cell.vectors:
            return self.lanes.read(self._vector(name), self.cell)
        return self._numbers[name]

    def set(self, name: str, value: Value) -> None:
        if name in self._kernel.cell.vectors:
            self.lanes.write(self._vector(name), self.cell, value)
        else:
            self._numbers[name] = value

    def add(self, name: str, value: Value) -> None:
        self._sums[name].set(self._sums[name].get() + value)


class PortableRecurrent(Operation):
    def __init__(
        self, recurrence: Recurrence, valid: DType | None, limits: Limits, float16: bool
    ) -> None:
        self._cell, self._widths = recurrence.cell, recurrence.widths
        self._input = PackedMatrix(recurrence.input, float16)
        self._products = {p: PackedMatrix(m, float16) for p, m in recurrence.products.items()}
        constants, self._constants = Constants.pack(recurrence)
        large = sum(matrix.size for matrix in self._products.values()) > STEPWISE_BYTES
        starts = isinstance(self._cell.phases[0], Product)
        self._stepwise = large and starts and len(_parts(self._cell)) == len(self._products)
        threads, self._limits = 256 if self._widths["cells"] > 64 else 64, limits
        terms = tuple(matrix.terms for matrix in self._products.values())
        structure = (self._cell, recurrence.input.form.result, terms, constants)
        self._whole, *self._parts = (
            RecurrentKernel(*structure, valid, threads, part)
            for part in (None, *range(len(terms) * self._stepwise))
        )
        matrices = [self._input, *(self._products.values() if self._stepwise else ())]
        self.kernels = [self._whole, *self._parts, *(k for m in matrices for k in m.kernels)]

    def calls(self, node: Node) -> list[Call]:
        _, batch = sequence.extents(node)
        vectors = {
            name: Scratch(batch * self._widths[vector.width] * vector.dtype.itemsize)
            for name, vector in self._cell.vectors.items()
        }
        shared: dict[str, Argument] = {f"vector {name}": v for name, v in vectors.items()}
        shared.update(self._widths.items())
        shared |= {
            "constants": self._constants,
            "levels": Scratch(2 * batch * sum(self._widths.values())),
        }
        for number, matrix in enumerate(self._products.values()):
            shared |= {f"{number} {name}": value for name, value in matrix.args.items()}
            shared[f"{number} results"] = Scratch(4 * batch * matrix.columns)
        calls = []
        for chunk in sequence.chunks(node, 4 * self._input.columns, vectors, self._limits):
            calls += self._input.calls(chunk.rows, chunk.terms)
            args = shared | chunk.args
            calls += (
                self._step_by_step(args, batch)
                if self._stepwise
                else [Call(self._whole, args, batch)]
            )
        return calls

    def _step_by_step(self, args: Mapping[str, Any], batch: int) -> Sequence[Call]:
        """Launches of no steps load and store the state."""
        names = self._cell.states
        calls = [
            Call(self._whole, {**args, "count": 0, **{f"{n} out": None for n in names}}, batch)
        ]
        products = [
            matrix.calls(Rows(args[f"vector {phase.source}"], batch), args[f"{number} results"])
            for number, (phase, matrix) in enumerate(self._products.items())
        ]
        for step in range(args["count"]):
            now = {
                "count": 1,
                "first": args["first"] + step * args["direction"],
                "term_first": args["term_first"] + step * args["term_step"],
            }
            for product, part in zip(products, self._parts, strict=True):
                calls += [*product, Call(part, {**args, **now}, batch)]
        current = {f"{name} in": args[f"vector {name}"] for name in names}
        return [*calls, Call(self._whole, {**args, "count": 0, **current}, batch)]
