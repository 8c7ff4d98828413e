"""Where the rows of a product start, when they are positions in a tensor of any strides."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from .....graph import DType
from ....kernels import loop_nest
from ....kernels.code import Buffer, Symbolic
from ....kernels.kernel import Argument
from ...llvm.code import LlvmCode

# The arguments that say where rows start: in `lines` of `line` rows, `step` elements apart. The
# buffer may start after some `skipped` rows of the first line, which `count` leaves out.
ROWS: dict[str, DType | None] = {
    "line": None,
    "step": None,
    "count": None,
    "skipped": None,
    **loop_nest.signature("lines"),
}


def row_arguments(rows: Sequence[loop_nest.Axis]) -> dict[str, Argument]:
    """The arguments of `ROWS`, for a row at each position of these axes."""
    *lines, line = rows
    count = math.prod(axis.length for axis in rows)
    return {
        "line": line.length,
        "step": line.strides[0],
        "count": count,
        "skipped": 0,
        **loop_nest.arguments("lines", lines),
    }


def row_starts(code: LlvmCode, args: Mapping[str, Any], top: Symbolic, count: Symbolic) -> Buffer:
    """An indirection buffer: the offsets of `count` rows from `top` on, at most a block."""
    starts, done = code.stack(code.index_type, code.isa.block_rows), code.variable(code.index(0))
    top += args["skipped"]
    with code.repeat(lambda: done.get() < count):
        first, length = done.get(), args["line"]
        (origin,) = loop_nest.offsets(code, args, "lines", (top + first) // length, 1)
        before = (top + first) % length - first
        done.set(code.minimum(count, length - before))
        for span in code.spans(done.get() - first):
            number = before + first - args["skipped"] + span.index
            span.store(starts + first, origin + number * args["step"])
    return starts
