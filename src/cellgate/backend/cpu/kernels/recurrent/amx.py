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

from .....arithmetic.cell import Cell, Product, Stage, Summary
from .....arithmetic.primitives import Value
from .....graph.tensor import UINT8
from ....kernels.code import Code, Symbolic
from ...isa.amx import TILE_BYTES, TILE_ROWS
from ...llvm.code import LlvmCode
from ..matmul.amx_gemm import AmxGemm, Block, Operands
from ..matmul.gemm import Gemm
from ..matmul.packing import Packed
from .kernel import RecurrentKernel, TimeLoop
from .stages import LayerMemory, RowMemory, VectorRow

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
    """The numbers of the products that a fused step does, which leaves out a shallow input's."""
    return [i for i in (0, 1) if products[i].tiles]


@dataclass(frozen=True)
class FusedKernel(RecurrentKernel):
    """Its scratch memory has a spare record after those of a block."""

    at_once: int = 4  # rows that the equations take side by side, to hide their latency
    unroll: int = 1  # tiles of depth that are multiplied meanwhile

    @classmethod
    def of(cls, kernel: RecurrentKernel, packed: Sequence[Packed]) -> FusedKernel:
        tiles = sum(-(-packed[i].depth // TILE_BYTES) for i in _fused_products(kernel.products))
        # The int16 activations that use no table have long chains of dependent instructions, and
        # those set the pace while the products are shallow.
        long_chains = not (kernel.products[1].form.dynamic or kernel.cell.tables)
        at_once = 8 if long_chains and tiles < 8 else 4
        unroll = min(max(tiles * at_once // TILE_ROWS, 1), _MOST_UNROLLED)
        return cls(**vars(kernel), at_once=at_once, unroll=unroll)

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
        """Write the products of a step, with its first stage as their epilogue."""
        code, args, lanes = self.code, self.args, self.code.width
        fused, source = _fused_products(self.products), self.phases[1].source
        inputs = self.staged_input(skipped), self.products[0].row_bytes(args["depth"])
        states = code.view(self.operand(1), UINT8), args["record_bytes"]
        operands = [
            Operands(self.products[0], *inputs, args["weights 0"], args["depth"]),
            Operands(self.products[1], *states, args["weights 1"], self.length(source)),
        ]
        layer = LayerMemory(self.cell, {}, self.constants, dict(self.kernel.kinds))

        start, stop = ((end + (lanes - 1)) // lanes for end in self.cut("cells"))
        # This step's y and the next chunk's x are seldom in the core's own cache.
        ranges = [("y", step, self.own(self.cell.result))]
        ranges.append(("x", step + args["chunk"], (0, args["depth"])))
        prefetchers = [_RowPrefetcher(self, *each, stop - start) for each in ranges]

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

            for each in prefetchers:
                each.fetch()
            equations = _FusedRow(code, layer, list(map(memory, numbers)), results, 0 in fused)
            equations.run_vector(self.cell.phases[1], block.number * lanes)

        gemm = AmxGemm(code, [operands[i] for i in fused], rows, len(self.cell.gates))
        gemm.run((start, stop), step & 1 != 0, epilogue, self.kernel.at_once, self.kernel.unroll)
        if source in self.staged(0):
            self.stage_operand(1, (0, rows))


class _RowPrefetcher:
    """Fetches a range of each row of x or y at a step, a part with each call of the epilogue.

    It goes along the rows, as the hardware's prefetcher expects, though the epilogue goes across.
    """

    def __init__(
        self, loop: _FusedLoop, name: str, step: Symbolic, span: tuple[Any, Any], blocks: Symbolic
    ) -> None:
        code, (start, stop), tensor = loop.code, span, loop.args[name]
        self._code, self._tensor, self._length = code, tensor, stop - start
        self._stride = loop.args[f"{name}_row"]
        self._row = code.variable(loop.position(name, step, code.index(0)) + start)
        self._done = code.variable(code.index(0))  # elements of that row
        self._lines = loop.kernel.at_once * tensor.dtype.itemsize // 4
        self._gap = loop.kernel.at_once * self._length // code.maximum(self._lines * blocks, 1)

    def fetch(self) -> None:
        code, row, done = self._code, self._row.get(), self._done.get()
        for i in range(self._lines):
            code.prefetch(self._tensor + (row + done + i * self._gap))
        done += self._lines * self._gap
        self._row.set(code.where(done < self._length, row, row + self._stride))
        self._done.set(code.where(done < self._length, done, done - self._length))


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
