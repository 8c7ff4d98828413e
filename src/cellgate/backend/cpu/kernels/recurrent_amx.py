"""The recurrent kernel on AMX, where the cell's equations are the epilogue of its products.

With many rows, AMX multiplies faster than its sums can go to the second-level cache and come back.
So a *fused* step multiplies its input and its state together, one vector of cells at a time, and
the equations read those sums from the first-level cache while the tiles work on the next vector.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from ....arithmetic.cell import Cell, Product, Stage, Summary
from ....arithmetic.primitives import Value
from ....graph.tensor import UINT8
from ...kernels.code import Code, Symbolic
from ..isa.amx import TILE_BYTES, TILE_ROWS
from ..llvm.code import LlvmCode
from .amx_gemm import AmxGemm, Block, Operands
from .gemm import Gemm
from .packing import Packed
from .recurrent_kernel import RecurrentKernel, TimeLoop
from .stages import LayerMemory, RowMemory, VectorRow

_STAGE_ROWS = 4  # that the equations take at once, to hide their latency
_MOST_UNROLLED = 8  # tiles of depth
# A fused step reads the input weights too, which other steps share with the rest of their chunk.
# So it needs enough rows, and more of them if the weights come from the shared cache.
_FEWEST_ROWS, _FEWEST_ROWS_UNCACHED = 9, 48


def can_fuse(cell: Cell, products: Sequence[Gemm]) -> bool:
    """Whether a step is one product on AMX and one stage, with at most a projection after them."""
    match cell.phases:
        case Product(targets=cell.gates), Stage(width="cells", sums=()), *rest:
            projects = all(not isinstance(p, Summary) and p.width == "outputs" for p in rest)
            return products[1].tiles and len(cell.gates) <= 4 and projects
    return False


def _fused_products(products: Sequence[Gemm]) -> list[int]:
    """Their numbers. An input that is too shallow for tiles is multiplied beforehand, as usual."""
    return [i for i in (0, 1) if products[i].tiles]


@dataclass(frozen=True)
class FusedKernel(RecurrentKernel):
    """Its scratch memory has a spare record after those of a block."""

    unroll: int = 1  # see `AmxGemm`

    @classmethod
    def of(cls, kernel: RecurrentKernel, packed: Sequence[Packed]) -> FusedKernel:
        tiles = sum(-(-packed[i].depth // TILE_BYTES) for i in _fused_products(kernel.products))
        unroll = min(max(tiles * _STAGE_ROWS // TILE_ROWS, 1), _MOST_UNROLLED)
        return cls(**vars(kernel), unroll=unroll)

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        assert isinstance(code, LlvmCode)
        _FusedLoop(self, code, args, item).emit()


class _FusedLoop(TimeLoop):
    kernel: FusedKernel

    def fuses(self, rows: Symbolic) -> Any:
        """Whether steps of so many rows are fused."""
        code, args = self.code, self.args
        depths = args["depth"], self.length(self.phases[1].source)
        size = sum(args[f"panels {i}"] * self.products[i].panel_bytes(depths[i]) for i in (0, 1))
        cached = size <= self.slices * (code.isa.cache_bytes * 5 // 4)
        return rows >= code.where(cached, code.index(_FEWEST_ROWS), _FEWEST_ROWS_UNCACHED)

    def multiply(self, product: int, live_rows: Symbolic, /, **arguments: Any) -> None:
        fusible = product in _fused_products(self.products)
        with self.code.when(~self.fuses(live_rows)) if fusible else nullcontext():
            super().multiply(product, live_rows, **arguments)

    def run_stages(
        self, stages: Sequence[Stage | Summary], step: Symbolic, rows: Symbolic, skipped: Symbolic
    ) -> None:
        fusible = stages is self.parts[0][1]
        with self.code.when(~self.fuses(rows)) if fusible else nullcontext():
            super().run_stages(stages, step, rows, skipped)
        if fusible:
            with self.code.when(self.fuses(rows)):
                self.run_fused(step, rows, skipped)

    def run_fused(self, step: Symbolic, rows: Symbolic, skipped: Symbolic) -> None:
        code, args, lanes = self.code, self.args, self.code.width
        fused, source = _fused_products(self.products), self.phases[1].source
        stride = self.products[0].row_bytes(args["depth"])
        inputs = self.common + (args["staged_inputs"] + skipped * stride)
        states = code.view(self.operand(1), UINT8), args["record_bytes"]
        operands = [
            Operands(self.products[0], inputs, stride, args["weights 0"], args["depth"]),
            Operands(self.products[1], *states, args["weights 1"], self.length(source)),
        ]
        layer = LayerMemory(self.cell, {}, self.constants, dict(self.kernel.kinds))

        def memory(row: Symbolic) -> RowMemory:
            # A row that must keep its state works on the spare record instead.
            own = self.row_memory(code.where(self.live(step, row), row, args["block"]), skipped)
            # Later blocks still multiply the old state, so the new one is staged after them.
            staged = {name: each for name, each in own.staged.items() if name != source}
            return replace(own, inputs=self.row_memory(row, skipped).inputs, staged=staged)

        def epilogue(block: Block, numbers: Sequence[Symbolic]) -> None:
            def results(product: int, gate: str) -> Symbolic:
                place = fused.index(product), self.cell.gates.index(gate)
                return code.join([block.result(*place, row) for row in numbers])

            equations = _FusedRow(code, layer, list(map(memory, numbers)), results, 0 in fused)
            equations.run_vector(self.cell.phases[1], block.number * lanes)

        start, stop = ((end + (lanes - 1)) // lanes for end in self.cut("cells"))
        gemm = AmxGemm(code, [operands[i] for i in fused], rows, len(self.cell.gates))
        gemm.run((start, stop), step & 1 != 0, epilogue, _STAGE_ROWS, self.kernel.unroll)
        if source in self.staged(0):
            self.stage_operand(1, (0, rows))


class _FusedRow(VectorRow):
    """One vector of cells in several rows. `results` gives the sums of a product for a gate.

    A row may come more than once, since the equations read all of its old state before they write.
    """

    def __init__(
        self,
        code: LlvmCode,
        layer: LayerMemory,
        rows: Sequence[RowMemory],
        results: Callable[[int, str], Symbolic],
        has_inputs: bool,
    ) -> None:
        super().__init__(code, layer, rows, code.width)
        self._results, self._has_inputs = results, has_inputs

    def run_vector(self, stage: Any, start: Symbolic) -> None:
        self._run_piece(stage, start, start + self.span)

    def input(self, gate: str) -> Value:
        if not self._has_inputs:
            return super().input(gate)
        return self.layer.cell.input_term(self, gate, self._results(0, gate))

    def product(self, target: str) -> Value:
        return self._results(1, target)
