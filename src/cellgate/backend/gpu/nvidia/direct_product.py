"""Float products in plain float32, for small layers and for convolutions in groups."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ....graph import Array, DType
from ....graph.tensor import FLOAT32
from ....lowering.matrix import Matrix
from ...kernels.code import Symbolic
from ..kernels.product import ceil_div
from .addressing import Addressing
from .fragments import components
from .operation import NvidiaKernel
from .ptx import NvidiaCode
from .tiled_product import Epilogue

THREADS = 128
_LOADS = 4  # terms that a thread has in flight


@dataclass(frozen=True)
class DirectProduct(NvidiaKernel):
    """`slices` neighbouring threads share four columns of a row, each with a part of the depth."""

    addressing: Addressing
    epilogue: Epilogue
    slices: int
    grouped: bool  # whether the columns read different channels

    def new_code(self, max_threads: int) -> NvidiaCode:
        return NvidiaCode(THREADS)

    def signature(self) -> dict[str, DType | None]:
        sizes = dict.fromkeys(("depth", "columns", "group columns"))
        rows = self.addressing.signature(FLOAT32)
        return rows | sizes | {"weights": FLOAT32} | self.epilogue.signature()

    def write(self, code: NvidiaCode, args: Mapping[str, Any], item: Symbolic) -> None:
        addressing, depth, quads = self.addressing, args["depth"], ceil_div(args["columns"], 4)
        index = item * (THREADS // self.slices) + code.thread // self.slices
        row, column = index // quads, index % quads * 4
        corner, sources = addressing.row(code, args, row), [args["x"]]
        if self.grouped:
            lasts = (code.minimum(column + i, args["columns"] - 1) for i in range(4))
            sources = [args["x"] + n // args["group columns"] * args["channels"] for n in lasts]

        def weights(k: Symbolic) -> list[Symbolic]:
            place = args["weights"] + (k * quads * 4 + column)
            return components(
                code, code.raw("float4", f"*(global float4 *){place.text}"), FLOAT32, 4
            )

        totals = [code.zero(FLOAT32) for _ in range(4)]
        with code.unrolled(1, depth, code.thread % self.slices, _LOADS * self.slices) as first:
            terms = []
            for k in (first + i * self.slices for i in range(_LOADS)):
                element = addressing.element(args, corner, addressing.term(code, args, k))
                xs = [code.read(x, *element) for x in sources] * (4 // len(sources))
                terms.append((xs, weights(code.minimum(k, depth - 1))))
            for xs, ws in terms:
                for total, x, w in zip(totals, xs, ws, strict=True):
                    total.set(code.math("fma", x, w, total.get()))
        sums = [total.get() for total in totals]
        for bit in range(self.slices.bit_length() - 1):
            sums = [x + code.swap_lanes(x, 1 << bit) for x in sums]
        with code.when((row < args["rows"]) & (code.thread % self.slices == 0)):
            results = [x + bias for x, bias in zip(sums, weights(depth), strict=True)]
            self.epilogue.begin(code, args, column)(row, results)


def packed(matrix: Matrix) -> Array:
    """[depth + 1, columns in whole quads], whose last row is the bias."""
    rows = np.concatenate([matrix.weights[0].T, matrix.bias])
    return np.ascontiguousarray(np.pad(rows, ((0, 0), (0, -rows.shape[1] % 4))))
