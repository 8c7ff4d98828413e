"""Float products with very few outputs, as in a model's last layer. Lanes run along the depth."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .....graph import DType, Node
from .....graph.layers import Conv, Weighted
from .....graph.recording import table
from .....graph.tensor import FLOAT32, INT32
from .....lowering.matrix import Matrix
from ....kernels import windows
from ....kernels.code import Code, Symbolic
from ....kernels.conv import bounds_of, output_clamp
from ....kernels.kernel import Argument, Call, Kernel, Operation
from ...llvm.code import LlvmCode
from ...llvm.instruction_set import InstructionSet
from ..matmul.indirection import ROWS, row_starts
from ..matmul.packing import aligned_bytes, round_up
from .conv import Im2col, float_rows

_TALLEST = 8  # rows of a tile; more would not keep their addresses in registers
_SUMMING = 3  # what adding up one result's lanes costs, in multiplies


@dataclass(frozen=True)
class DotKernel(Kernel):
    """A work item is a block of rows. A row is `runs` runs of `run` elements, at `places`."""

    outputs: int

    def signature(self) -> dict[str, DType | None]:
        buffers = dict.fromkeys(("x", "y", "weights", "bias", "bounds"), FLOAT32)
        return {**buffers, "places": INT32, "runs": None, "run": None, **ROWS}

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        assert isinstance(code, LlvmCode)
        lanes, outputs, top = code.width, self.outputs, item * code.isa.block_rows
        tall, count = min(lanes // outputs, _TALLEST), args["count"] - top
        count = code.minimum(count, code.isa.block_rows)
        starts, clamp = row_starts(code, args, top, count), output_clamp(code, args)
        zero, bias = (
            code.spread(code.literal(0, FLOAT32), lanes),
            code.load_vector(args["bias"], lanes),
        )
        with code.loop(count, step=tall) as first:
            # A tile that reaches past the last row repeats that row.
            places = (code.load(starts, code.minimum(first + i, count - 1)) for i in range(tall))
            rows, at = [args["x"] + place for place in places], code.variable(code.index(0))
            sums = [code.variable(zero) for _ in range(tall * outputs)]
            with code.loop(args["runs"]) as run:
                place = code.index(code.load(args["places"], run))
                for span in code.spans(args["run"]):
                    values = [span.load(row + place) for row in rows]
                    for j in range(outputs):
                        weights = code.load_vector(args["weights"] + (at.get() + j * lanes), lanes)
                        for value, total in zip(values, sums[j::outputs], strict=True):
                            total.set(code.fma(value, weights, total.get()))
                    at.set(at.get() + outputs * lanes)
            totals = _lane_sums(
                code, [total.get() for total in sums] + [zero] * (lanes - len(sums))
            )
            live = code.minimum(count - first, tall) * outputs
            for span in code.spans(live):
                span.store(args["y"] + (top + first) * outputs, clamp(totals + bias))


def _lane_sums(code: LlvmCode, vectors: list[Symbolic]) -> Symbolic:
    """Reduce vector i into lane i. The order of the additions is the same for every i.

    As in a transpose, the first two rounds stay within 128 bits, where shuffles are cheapest.
    """
    lanes = len(vectors)
    within = [(0, lanes, 1, lanes + 1), (0, 1, lanes, lanes + 1)]
    rounds = [([quad + i for quad in range(0, lanes, 4) for i in order], 2) for order in within]
    across = [i for i in range(2 * lanes) if not i & 4], 4
    while len(vectors) > 1:
        low, distance = rounds.pop(0) if rounds else across
        vectors = [
            code.shuffle(a, b, low) + code.shuffle(a, b, (i + distance for i in low))
            for a, b in zip(vectors[::2], vectors[1::2], strict=True)
        ]
    return vectors[0]


def _run(layer: Weighted) -> int:
    """How many elements of a row are adjacent."""
    joined = isinstance(layer, Conv) and layer.dilations[-1] == 1
    return math.prod(layer.weights.sizes[-1 - joined :])


def suits(layer: Weighted, matrix: Matrix, isa: InstructionSet) -> bool:
    _, outputs, depth = matrix.weights.shape
    multiplies = depth // max(_run(layer), 1) * -(-_run(layer) // isa.lanes)
    return (
        not matrix.form.integer
        and not (isinstance(layer, Conv) and layer.groups > 1)
        and isa.masks_from <= FLOAT32.itemsize
        and 0 < outputs <= isa.lanes // 2
        and outputs * (multiplies + _SUMMING) < depth
    )


class NarrowDense(Operation):
    def __init__(self, node: Node, matrix: Matrix, isa: InstructionSet) -> None:
        assert isinstance(node.layer, Weighted)
        outputs, run = matrix.weights.shape[1], _run(node.layer)
        runs = matrix.weights.reshape(outputs, -1, run)
        whole = np.pad(runs, ((0, 0), (0, 0), (0, round_up(run, isa.lanes) - run)))
        weights = aligned_bytes(whole.nbytes).view(FLOAT32)
        weights[:] = whole.reshape(outputs, -1, isa.lanes).swapaxes(0, 1).ravel()
        self._args: dict[str, Argument] = {
            "weights": weights,
            "bias": np.resize(matrix.bias, isa.lanes),
            "bounds": bounds_of(node.layer),
            "runs": runs.shape[1],
            "run": run,
        }
        self._block, self._work = isa.block_rows, weights.size // isa.lanes
        self._kernel, self._padding = DotKernel(outputs), Im2col(FLOAT32, windows.rank_of(node))
        self.kernels = [self._kernel, *[self._padding] * isinstance(node.layer, Conv)]

    def calls(self, node: Node) -> list[Call]:
        layer, (x,), (y,) = node.layer, node.operands, node.outputs
        assert isinstance(layer, Weighted)
        (calls, rows, taps), count = float_rows(node, self._padding), math.prod(y.sizes[:-1])
        args = {**self._args, **rows, "y": y, "places": table(taps[:: _run(layer) // x.sizes[-1]])}
        return [*calls, Call(self._kernel, args, -(-count // self._block), count * self._work)]
