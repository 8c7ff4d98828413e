"""Reads RESIZE_BILINEAR and RESIZE_NEAREST_NEIGHBOR, with the rounding of LiteRT's kernels."""

from __future__ import annotations

from ....errors import ModelError
from ....graph import Tensor, dims
from ....graph.tensor import FLOAT32, INT32, INT64
from ....ops import resampling
from ....ops.values import Value, apply
from .operator_call import OperatorCall, Translation


def _resize(call: OperatorCall) -> Tensor:
    x, bilinear = call.lifted(), call.name == "RESIZE_BILINEAR"
    if x.rank != 4:
        raise ModelError(f"the input has shape {list(x.shape)}, but needs four axes")
    corners, half = call.options["align_corners"], 0.5 * call.options["half_pixel"]
    if bilinear and x.dtype.kind == "i":
        return _resize_integers(call, x, corners, bool(half))
    y = x.cast(FLOAT32) if bilinear else x
    counts = dict(enumerate(call.dims(1, 2), 1))
    for axis in resampling.in_cheapest_order(x, counts):
        n, count = x.shape[axis], counts[axis]
        if count == n and not (corners and half):
            continue
        # The rounding of this float32 step decides which neighbour is nearest.
        ends = dims.less(1, count) if corners else 0
        step = x.lift(n - ends) / x.lift(count - ends)
        coordinates = x.arange(count).cast(FLOAT32).affine(1, half) * step
        if bilinear:
            y = resampling.interpolate(y, axis, coordinates.affine(1, -half))
        else:
            rounding: resampling.Rounding = "round_prefer_ceil" if corners else "floor"
            y = resampling.nearest(y, axis, coordinates, rounding)
    return call.builder.convert(y.tensor, x.dtype, x.tensor.quantization)


def _resize_integers(call: OperatorCall, x: Value, corners: bool, half: bool) -> Tensor:
    """LiteRT computes the step and the weights in units of 1/1024, and rounds the sum once."""
    one, wide = 1024, INT32 if x.dtype.itemsize == 1 else INT64
    y = x.lift(call.stored(x.tensor)).cast(wide)
    for axis, count in enumerate(call.dims(1, 2), 1):
        n, ends = x.shape[axis], dims.less(1, count) if corners else 0
        step = (one * (n - ends) + (count - ends) // 2) // (count - ends)
        coordinates = x.arange(count) * step + (step // 2 - one // 2) * half
        low = apply("divide", coordinates, one).clip(0)
        high = apply("divide", coordinates + (one - 1), one).clip(None, n - 1)
        share = (coordinates - low * one).cast(wide).unsqueeze(*range(1, 4 - axis))
        y = y.gather(axis, low.clip(None, n - 1)) * (one - share) + y.gather(axis, high) * share
    rounded = apply("divide", y + apply("sign", y) * (one * one // 2), one * one)
    return call.from_stored(rounded.tensor)


OPERATORS: dict[str, Translation] = {
    "RESIZE_BILINEAR": _resize,
    "RESIZE_NEAREST_NEIGHBOR": _resize,
}
