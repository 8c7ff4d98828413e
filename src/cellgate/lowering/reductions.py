"""The formulas of reductions and pooling."""

from __future__ import annotations

from ..arithmetic import conversions, reductions
from ..arithmetic.formula import Formula, chain, formula
from ..arithmetic.reductions import Combine, Reduction
from ..graph import Node, Tensor
from ..graph.layers import UNBOUNDED, Bounds, Pool, Reduce
from .conversions import IDENTITY, cast, centre, clamped, from_real, levels, multiplier, to_real


def lower(node: Node) -> Reduction:
    layer, x, y = node.layer, node.operands[0], node.outputs[0]
    assert isinstance(layer, Reduce | Pool)
    combine: Combine = "sum" if layer.function == "mean" else layer.function
    finish = formula(reductions.mean if layer.function == "mean" else reductions.total)
    if x.dtype.kind == "f":
        bounded = clamped(finish, y.dtype, layer.bounds) if isinstance(layer, Pool) else finish
        return Reduction(IDENTITY, combine, x.dtype.name, bounded)
    if isinstance(layer, Pool):
        finish = formula(reductions.rounded_mean if layer.function == "mean" else reductions.total)
        finish = chain(finish, _narrowed(y, layer.bounds), cast(y.dtype))
        return Reduction(cast("int32"), combine, "int32", finish)
    if x.quantization and (combine in ("sum", "product") or x.quantization != y.quantization):
        return _quantized(layer, combine, x, y)
    narrow = x.dtype.itemsize < 4
    wide = "int64" if layer.function == "mean" else "int32" if narrow else x.dtype.name
    if narrow and combine in ("min", "max"):  # an empty axis has to give the narrow type's end
        finish = chain(finish, _narrowed(y, UNBOUNDED))
    return Reduction(cast(wide), combine, wide, chain(finish, cast(y.dtype)))


def _narrowed(y: Tensor, bounds: Bounds) -> Formula:
    """Clamps int32 values to those of a narrower tensor."""
    _, low, high, _ = levels(Tensor((), "uint8") if y.dtype.kind == "b" else y, bounds)
    return formula(conversions.clamp, low=low, high=high)


def _quantized(layer: Reduce, combine: Combine, x: Tensor, y: Tensor) -> Reduction:
    if combine != "sum":
        return Reduction(
            to_real(x), combine, "float32", chain(formula(reductions.total), from_real(y))
        )
    by = multiplier(x.scale / y.scale)
    finish = formula(
        reductions.quantized_sum, mean=layer.function == "mean", by=by, levels=levels(y)
    )
    return Reduction(chain(centre(x), cast("int64")), combine, "int64", finish)
