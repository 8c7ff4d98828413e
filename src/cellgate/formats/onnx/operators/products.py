"""Matrix products."""

from __future__ import annotations

from dataclasses import dataclass

from ....errors import ModelError
from ....graph.layers import Dense
from ....graph.tensor import FLOAT32
from ....ops import products
from ....ops.einsum import einsum
from ....ops.values import Value
from ..registry import operator

operator("MatMul")(products.matmul)


@dataclass(frozen=True, kw_only=True)
class GemmOptions:
    alpha: float = 1.0
    beta: float = 1.0
    transA: bool = False
    transB: bool = False


@operator("Gemm", GemmOptions)
def gemm(left: Value, right: Value, addend: Value | None = None, *, options: GemmOptions) -> Value:
    if right.rank != 2:
        raise ModelError(f"B has shape {list(right.shape)}, but needs two axes")
    left = left.swap_axes(-1, -2) if options.transA and left.rank > 1 else left
    addend = addend.affine(options.beta) if addend and options.beta else None
    if right.tensor.data is None or right.dtype != FLOAT32 or not right.tensor.size:
        product = products.matmul(left, right.swap_axes(0, 1) if options.transB else right)
        return product.affine(options.alpha, addend or 0).cast(left.dtype)
    weights = (right if options.transB else right.lift(right.array.T)).affine(options.alpha)
    if addend and addend.tensor.data is not None and addend.shape == weights.shape[:1]:
        return left.through(Dense(weights=weights.tensor, bias=addend.tensor))
    return left.through(Dense(weights=weights.tensor)).affine(1, addend or 0)


@operator("Einsum")
def einstein_sum(first: Value, *rest: Value, equation: str) -> Value:
    return einsum(equation, first, *rest)
