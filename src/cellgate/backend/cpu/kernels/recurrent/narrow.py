"""A float recurrent layer with few cells and many rows, whose vector lanes are rows of the batch.

With lanes along the cells, as in `kernel.py`, such a layer leaves lanes empty and spends
most of its time entering short loops. Here each cell is a vector of `SIDE` rows, and weights are
broadcast. Sums are added in the same order, so a row gets the same bits from either kernel.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .....arithmetic.cell import Product
from .....graph import Array, DType, Node, dims
from .....graph.layers import Recurrent
from .....graph.tensor import FLOAT32
from .....lowering.matrix import Matrix
from ....kernels.code import Buffer, Code, Symbolic
from ....kernels.kernel import Argument, Call, Kernel, Part, StridedOperation
from ...llvm import frame
from ...llvm.code import LlvmCode
from ...runtime import lockstep
from ...runtime.work_split import LockstepCall, Partition, threads_for
from ..matmul.packing import round_up
from ..transpose import HALF, SIDE, column_runs, load_columns, store_columns
from .kernel import RecurrentKernel
from .operation import RecurrentOperation
from .slices import WIDTHS, has_summary
from .stages import LayerMemory, RowMemory, Sums, VectorRow

_MOST_CELLS, _DEEPEST = 16, 64
_FEWEST_ROWS = 4  # with fewer, too many lanes are empty
_TALLEST = 12  # sums that stay in registers together
_POLL_STEPS = 1 << 14


def _sums_at_once(targets: int) -> int:
    """A divisor of the outputs of a product, whose targets are padded to a multiple of `HALF`."""
    return HALF * max(n for n in range(1, _TALLEST // HALF + 1) if targets % n == 0)


@dataclass(frozen=True)
class NarrowKernel(Kernel):
    """An item is a `share` of the rows. It takes the arguments of the kernel that it replaces."""

    wide: RecurrentKernel

    def signature(self) -> dict[str, DType | None]:
        return self.wide.signature()

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        assert isinstance(code, LlvmCode)
        if code.hosted:
            lockstep.await_steps(code, args["upstream"], args["upstream threads"], args["steps"])
        start = item * args["share"]
        stop = code.minimum(start + args["share"], args["batch"])
        with code.loop(stop, start, SIDE) as first:
            # Lanes past the last row compute that row again.
            rows = [code.minimum(first + i, stop - 1) for i in range(SIDE)]
            _Rows(self.wide, code, args, rows).emit()
        if code.hosted:
            lockstep.report_steps(code, args["thread"] + item, args["steps"])


class _Rows:
    """Writes the whole sequence for one vector of rows."""

    def __init__(
        self, wide: RecurrentKernel, code: LlvmCode, args: Mapping[str, Any], rows: list[Symbolic]
    ) -> None:
        self.wide, self.cell, self.code, self.args, self.rows = wide, wide.cell, code, args, rows
        self.vectors = {name: code.stack(FLOAT32, _MOST_CELLS * SIDE) for name in self.cell.vectors}
        constants = wide.load_constants(code, args)
        ranges = {width: (code.index(0), args[width] * SIDE) for width in WIDTHS}
        self.layer = LayerMemory(self.cell, ranges, constants, {})

    def emit(self) -> None:
        code, args = self.code, self.args
        for vector in self.vectors.values():
            with code.loop(_MOST_CELLS * SIDE, step=SIDE) as i:
                code.store_vector(vector + i, code.spread(code.literal(0, FLOAT32), SIDE))
        for name, rows in self.states("in"):
            self.load(rows, self.vectors[name], self.length(name))
        step = code.variable(code.index(0))
        with code.repeat(lambda: (step.get() < args["steps"]) & frame.running(code)):
            self.run_step(args["first"] + step.get() * args["direction"])
            step.set(step.get() + 1)
            if code.hosted:
                with code.when(step.get() % _POLL_STEPS == 0):
                    frame.service(code, frame.POLL)
        for name, rows in self.states("out"):
            self.store(self.vectors[name], rows, self.length(name))

    def states(self, end: str) -> Iterator[tuple[str, list[Buffer]]]:
        """Write code for each state that has this buffer. Gives its name and the rows in it."""
        for name in self.wide.states:
            buffer = self.args[f"{name} {end}"]
            with self.code.when(self.code.present(buffer)):
                yield name, [buffer + row * self.length(name) for row in self.rows]

    def length(self, vector: str) -> Any:
        return self.args[self.cell.vectors[vector].width]

    def run_step(self, time: Symbolic) -> None:
        code, args, cell = self.code, self.args, self.cell

        def rows_of(name: str) -> list[Buffer]:
            start = args[name] + time * args[f"{name}_step"]
            return [start + row * args[f"{name}_row"] for row in self.rows]

        self.load(rows_of("x"), x := code.stack(FLOAT32, _DEEPEST * SIDE), args["depth"])
        inputs = self.multiply(0, x, args["depth"], cell.gates, args["cells"])
        products, numbers = dict[str, Sums](), itertools.count(1)
        for phase in cell.phases:
            if isinstance(phase, Product):
                source = self.vectors[phase.source], self.length(phase.source)
                products |= self.multiply(next(numbers), *source, phase.targets, args[phase.width])
            else:
                memory = RowMemory(inputs, products, self.vectors, {})
                VectorRow(code, self.layer, [memory], HALF * SIDE).run([phase])
        with code.when(code.present(args["y"])):
            self.store(self.vectors[cell.result], rows_of("y"), self.length(cell.result))

    def multiply(
        self, number: int, x: Buffer, depth: Symbolic, targets: Sequence[str], width: Symbolic
    ) -> dict[str, Sums]:
        """See `_packed` for the weights."""
        code, tall, padded = self.code, _sums_at_once(len(targets)), round_up(width, HALF)
        sums = code.stack(FLOAT32, len(targets) * _MOST_CELLS * SIDE)
        with code.loop(len(targets) * padded, step=tall) as first:
            panel = code.view(self.args[f"weights {number}"], FLOAT32) + first * (depth + 1)
            totals = [code.variable(code.spread(code.load(panel, i), SIDE)) for i in range(tall)]
            with code.loop(depth) as k:
                column, weights = code.load_vector(x + k * SIDE, SIDE), panel + (k + 1) * tall
                for i, total in enumerate(totals):
                    total.set(code.fma(column, code.load(weights, i), total.get()))
            for i, total in enumerate(totals):
                code.store_vector(sums + (first + i) * SIDE, total.get())
        return {name: Sums([sums + i * SIDE * padded], 1) for i, name in enumerate(targets)}

    def load(self, rows: Sequence[Buffer], target: Buffer, length: Symbolic) -> None:
        for first in column_runs(self.code, length):
            for i, column in enumerate(load_columns(self.code, [row + first for row in rows])):
                self.code.store_vector(target + (first + i) * SIDE, column)

    def store(self, source: Buffer, rows: Sequence[Buffer], length: Symbolic) -> None:
        for first in column_runs(self.code, length):
            columns = [
                self.code.load_vector(source + (first + i) * SIDE, SIDE) for i in range(HALF)
            ]
            store_columns(self.code, [row + first for row in rows], columns)


def _packed(matrix: Matrix) -> Array:
    """Panels of `_sums_at_once` outputs, each with their biases and then their weights by depth."""
    whole = np.concatenate([matrix.bias[..., None], matrix.weights], -1, dtype=FLOAT32)
    whole = np.pad(whole, ((0, 0), (0, -whole.shape[1] % HALF), (0, 0)))
    panels = whole.reshape(-1, _sums_at_once(len(whole)), whole.shape[-1])
    return np.ascontiguousarray(panels.swapaxes(1, 2))


def suits(node: Node, wide: RecurrentOperation) -> bool:
    layer, kernel = node.layer, wide.kernel
    assert isinstance(layer, Recurrent)
    return (
        all(HALF <= n <= _MOST_CELLS for n in (layer.cells, layer.output_size))
        and HALF <= layer.input_size <= _DEEPEST
        and dims.less(layer.batch(node.operands[0]), _FEWEST_ROWS) != 1
        and not any(matrix.form.integer for matrix in wide.matrices)
        and not (kernel.valid or kernel.sliced or has_summary(kernel.cell))
    )


class NarrowRecurrent(StridedOperation):
    """Runs a call of few rows with the `wide` operation."""

    def __init__(self, wide: RecurrentOperation) -> None:
        self._wide, self._kernel = wide, NarrowKernel(wide.kernel)
        self.kernels = [*wide.kernels, self._kernel]
        weights = list(map(_packed, wide.matrices))
        self._work = 2 * sum(panels.size for panels in weights)  # of a step, activations included
        self._args: dict[str, Argument] = {f"weights {i}": w for i, w in enumerate(weights)}
        for name in (f"constant {name}" for name, _ in wide.kernel.arrays):
            by_cell = np.asarray(wide.fixed[name])
            self._args[name] = np.pad(by_cell, (0, HALF)).repeat(SIDE)

    def calls_into(self, node: Node, target: Part) -> list[Call]:
        (call,), layer, x = self._wide.calls_into(node, target), node.layer, node.operands[0]
        assert isinstance(layer, Recurrent) and isinstance(call, LockstepCall)
        steps, batch = dims.known(layer.steps(x)), dims.known(layer.batch(x))
        if batch < _FEWEST_ROWS:
            return [call]
        vectors = -(-batch // SIDE)
        work = vectors * steps * self._work

        def partition(threads: int, wavefront: int) -> Partition:
            each = -(-vectors // threads_for(work, threads))
            time = each * steps * self._work
            return Partition({"share": each * SIDE}, -(-vectors // each), time, time)

        args = {**call.args, **self._args, "share": batch, "scratch": None}
        return [
            dataclasses.replace(
                call, kernel=self._kernel, args=args, work=work, partition=partition
            )
        ]
