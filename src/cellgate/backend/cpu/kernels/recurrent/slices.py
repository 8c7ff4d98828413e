"""Which cells of a recurrent layer a thread works on.

The threads that share a group of rows each take a *slice* of the cells, and meet at a barrier
after each product. Layer norm needs whole rows, so for such a cell the slices share only the
products: the first slice gets all the sums and runs all the stages.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from .....arithmetic.cell import Cell, Product, Summary, Width
from ....kernels.code import Symbolic
from ...llvm.code import LlvmCode
from ...runtime import lockstep
from ..matmul.gemm import Gemm

WIDTHS: tuple[Width, ...] = ("cells", "outputs")


def has_summary(cell: Cell) -> bool:
    return any(isinstance(phase, Summary) for phase in cell.phases)


class Slices:
    """For one work item of the recurrent kernel. Product 0 is that of the input."""

    def __init__(
        self,
        code: LlvmCode,
        args: Mapping[str, Any],
        item: Symbolic,
        cell: Cell,
        products: Sequence[Gemm],
        sliced: bool,
    ) -> None:
        self.code, self.args, self.cell, self.products = code, args, cell, products
        self.phases = dict(enumerate((p for p in cell.phases if isinstance(p, Product)), 1))
        self.normed = has_summary(cell)
        self.slices = args["slices"] if sliced else code.index(1)
        self.group, self.lockstep = item // self.slices, None
        self.first_item = self.group * self.slices
        if sliced:
            first = args["thread"] + self.first_item
            self.lockstep = lockstep.Lockstep(code, first, self.slices, item - self.first_item)
            units = self.slices * args["granule"]
            self.slice_widths = {
                width: (args[width] + units - 1) // units * args["granule"] for width in WIDTHS
            }
        self.common = args["scratch"] + self.first_item * args["item_bytes"]  # the first slice's

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Work that every slice does before any goes on. Only in here is there a current slice."""
        code = self.code
        with self.lockstep.turn() if self.lockstep else nullcontext(code.index(0)) as number:
            self.slice, self.scratch = number, self.common + number * self.args["item_bytes"]
            self.sums_home = self.common if self.normed else self.scratch
            yield

    def on_stage_owner(self) -> Any:
        """Skips the body for slices that run no stages."""
        return self.code.when(self.slice == 0) if self.normed and self.lockstep else nullcontext()

    def when_sliced(self) -> Any:
        return self.code.when(self.slices > 1)

    def cut(self, width: Width) -> tuple[Any, Any]:
        """The start and the end of the current slice."""
        code, length = self.code, self.args[width]
        if not self.lockstep:
            return code.index(0), length
        start = code.minimum(self.slice * self.slice_widths[width], length)
        return start, code.minimum(start + self.slice_widths[width], length)

    def stage_range(self, width: Width) -> tuple[Any, Any]:
        return (self.code.index(0), self.args[width]) if self.normed else self.cut(width)

    def own(self, vector: str) -> tuple[Any, Any]:
        """The elements of a vector that the current slice's stages set."""
        return self.stage_range(self.cell.vectors[vector].width)

    def panels(self, product: int) -> dict[str, Any]:
        """Those that hold the current slice's columns."""
        if not self.lockstep:
            return {"first": 0, "last": self.args[f"panels {product}"]}
        phase, across = self.phases.get(product), self.products[product].panel_columns
        targets = len(phase.targets if phase else self.cell.gates)
        count = self.slice_widths[phase.width if phase else "cells"] * targets // across
        last = self.code.minimum((self.slice + 1) * count, self.args[f"panels {product}"])
        return {"first": self.code.minimum(self.slice * count, last), "last": last}
