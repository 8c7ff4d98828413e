"""The kernels of dense layers and convolutions: one stages rows, and one multiplies them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .....graph import DType
from .....graph.tensor import FLOAT32, INT32, UINT8
from ....kernels.code import Code, Symbolic
from ....kernels.conv import output_clamp
from ....kernels.kernel import Kernel
from ...llvm.code import LlvmCode
from .gemm import Gemm, Windows
from .indirection import ROWS, row_starts

STAGED_ROWS = 4  # of one work item


@dataclass(frozen=True)
class StagingKernel(Kernel):
    """A work item stages a few rows for an integer product."""

    gemm: Gemm

    def signature(self) -> dict[str, DType | None]:
        return {"x": self.gemm.form.source, "rows": UINT8, "depth": None, "count": None}

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        assert isinstance(code, LlvmCode)
        depth, first = args["depth"], item * STAGED_ROWS
        self.gemm.stage_rows(
            code,
            (first, code.minimum(first + STAGED_ROWS, args["count"])),
            depth,
            lambda i: (args["x"] + i * depth, args["rows"] + i * self.gemm.row_bytes(depth)),
        )


@dataclass(frozen=True)
class GemmKernel(Kernel):
    """A work item is a block of rows by a block of panels, or by a last panel that is not full.

    Each block of panels has its rows `block step` elements further on, which makes a batched
    product. Items are numbered along the rows of the result, unless `by columns`.
    """

    gemm: Gemm
    result: DType
    gathers: bool = False  # `places` says where each group of the depth lies in a row

    def signature(self) -> dict[str, DType | None]:
        names = ("depth", "outputs", "y row", "backward", "by columns")
        sizes = dict.fromkeys((*names, "blocks", "block rows", "block panels", "block step"))
        last = {"bounds": FLOAT32} if self.result == FLOAT32 else {"bias": INT32}
        rows = {"rows": self.gemm.operand, "places": INT32, **ROWS}
        return {**rows, "weights": UINT8, "y": self.result, **last, **sizes}

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        assert isinstance(code, LlvmCode)
        columns, block_rows = self.gemm.panel_columns, args["block rows"]
        blocks, panels, backward = args["blocks"], args["block panels"], args["backward"] != 0
        by_columns = args["by columns"] != 0
        run = code.where(by_columns, (args["count"] + (block_rows - 1)) // block_rows, blocks)
        outer, inner = item // run, item % run
        top, turn = (
            code.where(by_columns, inner, outer) * block_rows,
            code.where(by_columns, outer, inner),
        )
        block = code.where(backward, blocks - 1 - turn, turn)
        count, full = code.minimum(args["count"] - top, block_rows), args["outputs"] // columns
        first = block * panels
        partial = first >= full
        first = code.minimum(first, full)
        last = code.where(partial, full + 1, code.minimum(first + panels, full))
        # Tiles write whole vectors, so a last panel that is not full goes through a buffer.
        y, buffer = (
            args["y"] + top * args["y row"],
            code.stack(self.result, code.isa.block_rows * columns),
        )
        detour = code.address(buffer + (0 - full * columns))
        target = code.pointer(code.where(partial, detour, code.address(y)), self.result)
        stride = code.where(partial, columns, args["y row"])
        clamp = output_clamp(code, args)

        def finish(row: Symbolic, column: Symbolic, sums: Symbolic) -> None:
            if self.result != FLOAT32:
                sums = sums + code.load_vector(args["bias"] + column, sums.width)
            code.store_vector(target + (row * stride + column), clamp(code.cast(sums, self.result)))

        rows, windows = args["rows"] + block * args["block step"], None
        if self.gemm.tiles:  # AMX needs whole rows that are evenly spaced
            rows, row_stride = rows + top * args["step"], args["step"]
        else:
            row_stride = code.index(self.gemm.operand.itemsize)
            places = args["places"] if self.gathers else None
            windows = Windows(row_starts(code, args, top, count), places)
        self.gemm.multiply(
            code,
            rows,
            row_stride,
            count,
            args["weights"],
            args["depth"],
            (first, last),
            finish,
            backward,
            windows,
            lambda row, column: target + (row * stride + column),
        )
        with code.when(partial), code.loop(count) as row:
            for span in code.spans(args["outputs"] - full * columns):
                span.store(
                    y + (row * args["y row"] + full * columns), span.load(buffer + row * columns)
                )
