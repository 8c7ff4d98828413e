"""Any recurrent cell in little memory.

A `Product` phase only stages a copy of its source vector. The multiplying happens in the stage that
reads the results, one tile of cells at a time, so a layer's scratch memory is its state and the
staged rows. Its sums never fill more than a small array on the stack.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from ...arithmetic.cell import Cell, Product, Stage, Summary, Width
from ...arithmetic.primitives import Value
from ...graph import DType, Node, dims
from ...graph.layers import Recurrent
from ...graph.tensor import BOOL, INT64
from ...lowering.cells import lower
from ...lowering.recurrence import Recurrence
from ..kernels.code import Buffer, Code, Failure, Span, Symbolic
from ..kernels.kernel import Argument, Call, Kernel, Operation, Scratch
from .c_code import CCode
from .code import PANEL, EmbeddedCode, ScalarSpan
from .product import RowProduct, StagedRow, tiled_columns
from .stages import Results, SpanRow

_SIZES = (
    *("steps", "first", "direction"),
    *(f"{name} {axis}" for name in ("x", "y", "valid") for axis in ("step", "row")),
)


class WeightBlock(NamedTuple):
    """The targets of one matrix that one stage reads. They are packed together, tile by tile."""

    phase: int  # the stage's position in `Cell.phases`
    matrix: int  # 0 for the input's, and then one for each `Product` phase
    targets: tuple[str, ...]

    def argument(self, array: str) -> str:
        return f"{array} {self.phase} {self.matrix}"


@dataclass(frozen=True)
class RecurrentKernel(Kernel):
    """An item is a row of the batch."""

    cell: Cell
    states: tuple[str, ...]
    widths: tuple[tuple[Width, int], ...]
    lanes: int  # cells that a stage computes at once
    products: tuple[RowProduct, ...]  # one for each matrix
    blocks: tuple[WeightBlock, ...]
    numbers: tuple[tuple[str, DType, Any], ...]  # the constants that are compiled in
    arrays: tuple[tuple[str, DType], ...]  # the other constants
    valid: DType | None  # the type of the lengths or the mask
    idle: Literal["zero", "state"]  # y at a step that is not valid

    def signature(self) -> dict[str, DType | None]:
        vectors = {name: vector.dtype for name, vector in self.cell.vectors.items()}
        found: dict[str, DType | None] = {
            "x": self.products[0].form.source,
            "y": vectors[self.cell.result],
            "valid": self.valid or BOOL,
            **{f"{name} {end}": vectors[name] for name in self.states for end in ("in", "out")},
            **{f"vector {name}": dtype for name, dtype in vectors.items()},
            **{f"row {i}": product.operand for i, product in enumerate(self.products)},
            **{f"constant {name}": dtype for name, dtype in self.arrays},
        }
        for block in self.blocks:
            arrays = self.products[block.matrix].signature()
            found |= {block.argument(name): dtype for name, dtype in arrays.items()}
        return found | dict.fromkeys(_SIZES)

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        assert isinstance(code, EmbeddedCode)
        _Sequence(self, code, args, item).emit()


class _Sequence:
    """Writes the code for one row of the batch."""

    def __init__(
        self, kernel: RecurrentKernel, code: EmbeddedCode, args: Mapping[str, Any], row: Symbolic
    ) -> None:
        self.kernel, self.cell, self.code, self.args, self.row = (
            kernel,
            kernel.cell,
            code,
            args,
            row,
        )
        self.widths, self.tile = dict(kernel.widths), max(kernel.lanes, PANEL)
        self.numbers = {name: code.literal(value, dtype) for name, dtype, value in kernel.numbers}
        self.vectors = {name: args[f"vector {name}"] for name in self.cell.vectors}

    def emit(self) -> None:
        code, args, kernel = self.code, self.args, self.kernel
        for name in kernel.states:
            given = args[f"{name} in"]
            with code.when(code.present(given)):
                self.copy(name, given + self.row * self.length(name), self.vectors[name])
            with code.when(~code.present(given)):
                self.fill(name, self.vectors[name])
        if kernel.valid not in (None, BOOL):
            length = code.cast(code.load(args["valid"], self.row), INT64)
            code.fail((length < 0) | (length > code.cast(args["steps"], INT64)), Failure.LENGTH)
        with code.loop(args["steps"]) as step:
            time = args["first"] + step * args["direction"]
            live, result = self.live(time), self.cell.result
            with code.when(live):
                self.run_step(args["x"] + self.position("x", time))
            with code.when(code.present(args["y"])):
                y = args["y"] + self.position("y", time)
                with code.when(live):
                    self.copy(result, self.vectors[result], y)
                with code.when(~live):
                    if kernel.idle == "state":
                        self.copy("h", self.vectors["h"], y)
                    else:
                        self.fill(result, y, "y")
        for name in kernel.states:
            wanted = args[f"{name} out"]
            with code.when(code.present(wanted)):
                self.copy(name, self.vectors[name], wanted + self.row * self.length(name))

    def length(self, vector: str) -> int:
        return self.widths[self.cell.vectors[vector].width]

    def position(self, name: str, time: Symbolic) -> Any:
        return time * self.args[f"{name} step"] + self.row * self.args[f"{name} row"]

    def copy(self, vector: str, source: Buffer, target: Buffer) -> None:
        for span in self.code.moving_spans(self.length(vector), target.dtype):
            span.store(target, span.load(source))

    def fill(self, vector: str, target: Buffer, output: str = "") -> None:
        """Fill a buffer with the zero point of an output, by default of the vector itself."""
        for span in self.code.moving_spans(self.length(vector), target.dtype):
            span.store(target, self.numbers[f"({output or vector} zero)"])

    def live(self, time: Symbolic) -> Any:
        code, valid = self.code, self.args["valid"]
        if self.kernel.valid is None:
            return code.literal(True, BOOL)
        if self.kernel.valid == BOOL:
            return code.load(valid, self.position("valid", time))
        return time < code.index(code.load(valid, self.row))

    def run_step(self, x: Buffer) -> None:
        code, args, kernel, products = self.code, self.args, self.kernel, self.kernel.products
        constants = {name: args[f"constant {name}"] for name, _ in kernel.arrays}
        row = SpanRow(code, self.cell, self.numbers, constants, self.vectors)
        copy = None if products[0].in_place else args["row 0"]
        staged = [products[0].stage_vector(code, x, copy)]
        for position, phase in enumerate(self.cell.phases):
            if isinstance(phase, Product):
                i = len(staged)
                source = self.vectors[phase.source]
                staged.append(products[i].stage_vector(code, source, args[f"row {i}"]))
            elif isinstance(phase, Summary):
                phase.run(row)
            else:
                blocks = [block for block in kernel.blocks if block.phase == position]
                row.run(phase, kernel.lanes, self.spans(self.widths[phase.width], blocks, staged))

    def spans(
        self, width: int, blocks: list[WeightBlock], staged: list[StagedRow]
    ) -> Iterator[tuple[Value, Span, Results]]:
        """Loop over the tiles of a stage, multiply for each, and loop over its spans."""
        code, args, tile, products = self.code, self.args, self.tile, self.kernel.products
        sums = {b: code.stack(products[b.matrix].sum_type, tile * len(b.targets)) for b in blocks}

        def result(first: Symbolic, span: Span, source: str, target: str) -> Symbolic:
            of_input = source == "input"
            block = next(b for b in blocks if (b.matrix == 0) == of_input and target in b.targets)
            offset = block.targets.index(target) * tile
            column = first * len(block.targets) + offset
            return products[block.matrix].result(
                code,
                staged[block.matrix],
                span.load(sums[block] + offset),
                lambda array: span.load(args[block.argument(array)] + column),
            )

        with code.loop(-(-width // tile)) as number:
            first = number * tile
            for block in blocks:
                product, count = products[block.matrix], len(block.targets)
                weights = args[block.argument("weights")] + first * (count * product.padded_depth)
                panels = count * tile // PANEL
                product.multiply(code, staged[block.matrix], weights, panels, sums[block])
            cells = code.minimum(width - first, tile) if width % tile else tile
            for span in code.padded_spans(cells, self.kernel.lanes):
                yield first, span, functools.partial(result, first, span)


def _targets(cell: Cell) -> list[tuple[str, ...]]:
    """The targets of each matrix."""
    return [cell.gates, *(phase.targets for phase in cell.phases if isinstance(phase, Product))]


def _blocks(recurrence: Recurrence) -> Iterator[WeightBlock]:
    """Find out which products each stage reads, by writing it into code that is thrown away."""
    code, cell, constants = CCode(), recurrence.cell, recurrence.constants
    matrices, targets = (recurrence.input, *recurrence.matrices), _targets(cell)
    row = SpanRow(
        code,
        cell,
        {name: code.literal(x, x.dtype) for name, x in constants.items() if x.ndim == 0},
        {name: Buffer(code, "constant", x.dtype) for name, x in constants.items() if x.ndim},
        {name: Buffer(code, "vector", vector.dtype) for name, vector in cell.vectors.items()},
    )
    read: set[tuple[int, str]] = set()

    def note(source: str, target: str) -> Symbolic:
        numbers = range(len(targets))[source != "input" :]
        matrix = next(i for i in numbers if target in targets[i])
        read.add((matrix, target))
        return code.load(Buffer(code, "sums", matrices[matrix].form.result))

    for position, phase in enumerate(cell.phases):
        if isinstance(phase, Summary):
            phase.run(row)
        elif isinstance(phase, Stage):
            read.clear()
            row.run(phase, 1, iter([(0, ScalarSpan(code, code.index(0)), note)]))
            for matrix, names in enumerate(targets):
                if used := tuple(name for name in names if (matrix, name) in read):
                    yield WeightBlock(position, matrix, used)


class RecurrentOperation(Operation):
    def __init__(self, node: Node, core: type[EmbeddedCode]) -> None:
        layer = node.layer
        assert isinstance(layer, Recurrent)
        recurrence = lower(layer, node.operands[0])
        cell, matrices = recurrence.cell, (recurrence.input, *recurrence.matrices)
        constants = dict(recurrence.constants)
        for name, tensor in zip(("y", *layer.state_names), node.outputs, strict=True):
            constants[f"({name} zero)"] = np.array(tensor.zero_point, tensor.dtype)
        lanes, valid = core.stage_lanes(recurrence.input.form), layer.operands(node.inputs)[-1]
        self._kernel = kernel = RecurrentKernel(
            cell,
            layer.state_names,
            tuple(recurrence.widths.items()),
            lanes,
            tuple(RowProduct.of(matrix, core) for matrix in matrices),
            tuple(_blocks(recurrence)),
            tuple((name, x.dtype, x.item()) for name, x in constants.items() if x.ndim == 0),
            tuple((name, x.dtype) for name, x in constants.items() if x.ndim),
            valid.dtype if valid else None,
            "state" if layer.hold_output else "zero",
        )
        self.kernels = (kernel,)

        self._args: dict[str, Argument] = {
            f"constant {name}": np.pad(constants[name], (0, -len(constants[name]) % lanes))
            for name, _ in kernel.arrays
        }
        for block in kernel.blocks:
            matrix, names = matrices[block.matrix], _targets(cell)[block.matrix]
            chosen = [names.index(name) for name in block.targets]
            columns = tiled_columns(chosen, matrix.weights.shape[1], max(lanes, PANEL))
            packed = kernel.products[block.matrix].pack(matrix, columns)
            self._args |= {block.argument(name): array for name, array in packed.items()}
        for name, vector in cell.vectors.items():
            width = recurrence.widths[vector.width]
            self._args[f"vector {name}"] = Scratch((width + -width % lanes) * vector.dtype.itemsize)
        for i, product in enumerate(kernel.products):
            self._args[f"row {i}"] = (
                Scratch(product.row_bytes) if i or not product.in_place else None
            )

    def calls(self, node: Node) -> list[Call]:
        layer, x, (y, *ends) = node.layer, node.operands[0], node.outputs
        assert isinstance(layer, Recurrent)
        steps, batch = dims.known(layer.steps(x)), dims.known(layer.batch(x))
        *starts, valid = layer.operands(node.inputs)
        args = self._args | {"x": x, "y": y, "valid": valid, "steps": steps}
        args["first"], args["direction"] = (steps - 1, -1) if layer.reverse else (0, 1)
        for name, width in (("x", layer.input_size), ("y", layer.output_size), ("valid", 1)):
            strides = (batch * width, width) if layer.time_major else (width, steps * width)
            args[f"{name} step"], args[f"{name} row"] = strides
        for name, start, end in zip(layer.state_names, starts, ends, strict=True):
            args[f"{name} in"], args[f"{name} out"] = start, end
        return [Call(self._kernel, args, batch)]
