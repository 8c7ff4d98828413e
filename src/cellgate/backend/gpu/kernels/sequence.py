"""What every schedule of a recurrent layer shares: its arguments, its constants and its chunks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ....arithmetic.cell import Cell, Row
from ....arithmetic.primitives import Value
from ....graph import Array, DType, Node
from ....graph.layers import Recurrent
from ....graph.tensor import BOOL, INT32, INT64
from ....lowering.recurrence import Recurrence
from ...kernels.code import Buffer, Failure, Symbolic
from ...kernels.kernel import Argument, Part, Scratch
from .code import GpuCode, element_type
from .limits import Limits
from .product import Rows, ceil_div

CHUNK_BYTES = 256 << 20  # of input products at a time, so that scratch does not grow with length

_NUMBERS = "batch steps first count direction y_step y_row term_first term_step term_row hold"


def sequence_signature(cell: Cell, valid: DType | None) -> dict[str, DType | None]:
    """A launch runs `count` steps from time `first`. Step i of row b has its input products in row
    `term_first + i * term_step + b * term_row`, and its result in row `t * y_step + b * y_row`."""
    signature: dict[str, DType | None] = dict.fromkeys([*_NUMBERS.split(), "h_zero", "y_zero"])
    for name in cell.states:
        signature |= dict.fromkeys((f"{name} in", f"{name} out"), cell.vectors[name].dtype)
    signature |= {"y": cell.vectors[cell.result].dtype, "constants": INT32}
    return signature if valid is None else signature | {"valid": valid}


def first_state(
    code: GpuCode, args: Mapping[str, Any], name: str, index: Value, only: Symbolic | None = None
) -> Symbolic:
    """An element of the state that a launch starts from."""
    source = args[f"{name} in"]
    given = code.given(source)
    rest = code.cast(args["h_zero"] if name == "h" else 0, source.dtype)
    return code.where(
        given, code.read(source, index, given if only is None else given & only), rest
    )


def read_length(code: GpuCode, args: Mapping[str, Any], row: Symbolic) -> Symbolic | None:
    """A row's length, checked, if the layer has lengths."""
    if "valid" not in args or args["valid"].dtype == BOOL:
        return None
    length = code.cast(code.read(args["valid"], row), INT64)
    code.fail((length < 0) | (length > code.cast(args["steps"], INT64)), Failure.LENGTH)
    return code.index(length)


def is_valid(
    code: GpuCode, args: Mapping[str, Any], t: Symbolic, row: Symbolic, length: Symbolic | None
) -> Symbolic | None:
    """Whether a row takes the step at time t. None if all do."""
    if "valid" not in args:
        return None
    return code.read(args["valid"], position(args, t, row)) if length is None else t < length


def position(args: Mapping[str, Any], t: Symbolic, row: Symbolic) -> Symbolic:
    """The number of the row of y, or of the element of a mask."""
    number: Symbolic = t * args["y_step"] + row * args["y_row"]
    return number


def output(row: Row, cell: Cell, args: Mapping[str, Any], live: Symbolic | None) -> Value:
    """An element of y, after the step has run or been masked."""
    value, code = row.get(cell.result), row.lanes
    if live is None:
        return value
    zero = code.cast(args["y_zero"], value.dtype)
    return code.where(live, value, code.where(args["hold"] != 0, row.get("h"), zero))


@dataclass(frozen=True)
class Constants:
    """Where a layer's constants are in one buffer of 8-byte slots: its numbers and tables, then
    each vector with a slot for each cell."""

    fixed: tuple[tuple[str, DType, int], ...]  # with their first slots
    vectors: tuple[tuple[str, DType], ...]
    start: int  # the first vector's slot

    @staticmethod
    def pack(recurrence: Recurrence) -> tuple[Constants, Array]:
        fixed, vectors, start = [], [], 0
        head, tail = [np.zeros(0, INT64)], []
        for name, value in sorted(recurrence.constants.items()):
            per_cell = value.ndim > 0 and name not in recurrence.cell.tables
            slots = np.zeros(value.size, INT64)
            slots.view(value.dtype)[: value.size] = value
            if per_cell:
                vectors.append((name, value.dtype))
                tail.append(slots)
            else:
                fixed.append((name, value.dtype, start))
                head.append(slots)
                start += value.size
        return Constants(tuple(fixed), tuple(vectors), start), np.concatenate(head + tail)

    def locate(self, buffer: Buffer, name: str, cells: Value) -> tuple[Buffer, bool]:
        """A constant's elements, and whether there is one for each cell."""
        places = {key: (dtype, slot) for key, dtype, slot in self.fixed}
        per_cell = name not in places
        if per_cell:
            number = [key for key, _ in self.vectors].index(name)
            places[name] = (self.vectors[number][1], self.start + number * cells)
        dtype, slot = places[name]
        return Buffer(
            buffer.code, f"((global {element_type(dtype)} *){(buffer + 2 * slot).text})", dtype
        ), per_cell


class ConstantRow(Row):
    """A row that finds constants in the layer's buffer, at the cell `self.cell`."""

    lanes: GpuCode
    cell: Value

    def __init__(self, code: GpuCode, constants: Constants, buffer: Buffer, cells: Value) -> None:
        self.lanes, self._constants, self._buffer, self._cells = code, constants, buffer, cells

    def constant(self, name: str) -> Value:
        elements, per_cell = self._constants.locate(self._buffer, name, self._cells)
        return self.lanes.read(elements, self.cell if per_cell else 0)

    def table(self, name: str) -> Value:
        return self._constants.locate(self._buffer, name, self._cells)[0]


@dataclass(frozen=True)
class Chunk:
    rows: Rows  # of x
    terms: Scratch  # their input products
    args: dict[str, Argument]  # of `sequence_signature`, but for the constants


def valid_type(node: Node) -> DType | None:
    assert isinstance(node.layer, Recurrent)
    valid = node.layer.operands(node.inputs)[-1]
    return None if valid is None else valid.dtype


def extents(node: Node) -> tuple[int, int]:
    """Steps and batch of a bound node."""
    layer, x = node.layer, node.operands[0]
    assert isinstance(layer, Recurrent)
    steps, batch = layer.steps(x), layer.batch(x)
    assert isinstance(steps, int)
    assert isinstance(batch, int)
    return steps, batch


def chunks(
    node: Node, term_bytes: int, carried: Mapping[str, Scratch], limits: Limits
) -> Iterator[Chunk]:
    """The sequence in chunks of steps, in running order. The state goes from one to the next
    through `carried`."""
    layer, x, (y, *finals) = node.layer, node.operands[0], node.outputs
    assert isinstance(layer, Recurrent)
    *initial, valid = layer.operands(node.inputs)
    steps, batch = extents(node)
    by_time = layer.time_major or x.rank == 2
    room = min(CHUNK_BYTES, limits.largest_buffer // 2)
    most = ceil_div(max(steps, 1), ceil_div(max(steps, 1), max(1, room // (term_bytes * batch))))
    terms, direction = Scratch(most * batch * term_bytes), -1 if layer.reverse else 1
    for done in range(0, max(steps, 1), most):
        count = min(most, steps - done)
        earliest = steps - done - count if layer.reverse else done
        y_step, y_row = (batch, 1) if by_time else (1, steps)
        term_step, term_row = (batch, 1) if by_time else (1, count)
        skipped = (count - 1) * layer.reverse
        args: dict[str, Argument] = {
            "batch": batch, "steps": steps, "count": count,
            "first": earliest + skipped, "direction": direction,
            "y": y, "y_step": y_step, "y_row": y_row,
            "terms": terms, "term_first": skipped * term_step,
            "term_step": direction * term_step, "term_row": term_row,
            "valid": valid, "hold": int(layer.hold_output),
            "h_zero": finals[0].zero_point, "y_zero": y.zero_point,
        }  # fmt: skip
        for name, start, final in zip(layer.state_names, initial, finals, strict=True):
            args[f"{name} in"] = carried[name] if done else start
            args[f"{name} out"] = carried[name] if done + count < steps else final
        source = Part(x, earliest * y_step * layer.input_size)
        rows = Rows(source, count * batch, *((1, 1) if by_time else (count, steps)))
        yield Chunk(rows, terms, args)
