"""Chooses the kernel and the block tile for a GEMM on tensor cores."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from ...kernels.kernel import Argument, Call
from ..kernels.limits import Limits
from ..kernels.product import Rows
from . import warpgroup_product
from .addressing import Addressing
from .fragments import PackedFragments
from .staged_product import StagedProduct
from .tiled_product import BlockShape, Epilogue, TiledProduct
from .warpgroup_product import WarpgroupProduct

# Block tiles, largest first, each with the least waves of blocks at which it is chosen.
WARPGROUPS = tuple(
    (BlockShape(columns, warpgroup_product.ROWS, (warpgroup_product.WARPS, 1, 1)), busy)
    for columns, busy in ((256, 3), (128, 0.4))
)
STAGED = (
    (BlockShape(128, 128, (2, 2, 1)), 0.7),
    (BlockShape(64, 64, (2, 2, 1)), 0.9),
    (BlockShape(32, 128, (1, 4, 1)), 1.5),
    (BlockShape(64, 32, (2, 1, 4)), 0.55),
    (BlockShape(32, 16, (1, 1, 8)), 0),
)


@dataclass(frozen=True)
class InputRows:
    """The left-hand matrix of a product: plain rows, or the windows of a convolution."""

    addressing: Addressing
    args: Mapping[str, Argument]
    count: int
    run: int  # elements that are always contiguous, and aligned to this many

    @staticmethod
    def of(rows: Rows, depth: int) -> InputRows:
        return InputRows(Addressing(), rows.args, rows.count, depth)


def choose(
    make: Callable[..., TiledProduct], rows: int, columns: int, limits: Limits, wide: bool
) -> TiledProduct:
    """The largest block that fits, is more than half full and keeps enough of the chip busy.

    `make` takes a kernel's class and its block. `wide` says whether `wgmma` can be used.
    """

    def candidates() -> Iterator[tuple[TiledProduct, float]]:
        for kind, blocks in ((WarpgroupProduct, WARPGROUPS * wide), (StagedProduct, STAGED)):
            yield from ((make(kind, block), busy) for block, busy in blocks)

    fitting = [(k, busy) for k, busy in candidates() if k.shared_words <= k.most_words]
    for kernel, busy in fitting:
        block = kernel.block
        filled = 2 * rows > block.rows and (2 * columns > block.columns or block.columns == 32)
        if filled and block.count(rows, columns) > busy * limits.multiprocessors:
            return kernel
    return fitting[-1][0]


def multiply(
    matrix: PackedFragments,
    source: InputRows,
    columns: int,
    limits: Limits,
    epilogue: Epilogue,
    args: Mapping[str, Argument],
) -> Call:
    """`args` are the epilogue's."""
    operands = matrix.operands
    alignment = next(n for n in (16, 4, 1) if source.run * operands.source.itemsize % n == 0)

    def make(kind: type[TiledProduct], block: BlockShape) -> TiledProduct:
        words = limits.tuned_shared_bytes // 4
        crowded = (
            kind is WarpgroupProduct and block.count(source.count, columns) > limits.multiprocessors
        )
        return kind(operands, block, alignment, source.addressing, epilogue, words, crowded)

    kernel = choose(make, source.count, columns, limits, limits.warpgroups and not operands.integer)
    blocks = kernel.block.count(source.count, columns)
    sizes = {"rows": source.count, "depth": matrix.depth, "columns": columns, "blocks": blocks}
    sizes["padded"] = len(matrix.bias)
    return Call(kernel, {**source.args, **matrix.args(), **sizes, **args}, blocks)
