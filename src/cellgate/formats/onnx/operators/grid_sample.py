"""GridSample, with which text recognisers straighten their images."""

from __future__ import annotations

from ....errors import ModelError
from ....graph import Dim
from ....graph.layers import Gather
from ....graph.tensor import FLOAT32, INT64
from ....ops import resampling
from ....ops.values import Value, apply, where
from ..registry import choice, operator

_FILTERS = {
    "nearest": None,
    **dict.fromkeys(("linear", "bilinear"), resampling.LINEAR),
    **dict.fromkeys(("cubic", "bicubic"), resampling.cubic(-0.75)),
}
_PADDING_MODES = {name: name for name in ("zeros", "border", "reflection")}


@operator("GridSample")
def grid_sample(
    x: Value,
    grid: Value,
    *,
    align_corners: bool = False,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Value:
    """The grid is [batch, *outputs, coordinates], from -1 to 1, with the last axis of x first."""
    space = x.rank - 2
    if space < 1 or grid.rank != x.rank or grid.shape[-1] != space:
        raise ModelError(f"grid {list(grid.shape)} does not fit an input of shape {list(x.shape)}")
    kernel = choice("mode", mode, _FILTERS)
    padding = choice("padding_mode", padding_mode, _PADDING_MODES)
    points = grid.merge(1, -2)
    index, weight = x.lift(0), x.lift(1.0)  # they grow to [batch, points, *taps along each axis]
    for axis, n in enumerate(x.shape[2:]):
        span = x.length(n - align_corners, FLOAT32)
        unit = points.take(2, space - 1 - axis).affine(0.5, 0.5)
        coordinates = unit.affine(span, 0 if align_corners else -0.5)
        taps, weights = _taps(coordinates, n, kernel, padding, span, align_corners)
        others = [2 + other for other in range(space) if other != axis]
        index = index * x.length(n) + taps.cast(INT64).unsqueeze(*others)
        weight = weight * weights.unsqueeze(*others)
    samples = x.merge(2).cast(FLOAT32).through(Gather(axis=2, batch_axes=1), index)
    y = (samples * weight.unsqueeze(1)).reduce("sum", range(3, samples.rank))
    return y.reshape((*x.shape[:2], *grid.shape[1:-1])).cast(x.dtype)


def _taps(
    coordinates: Value,
    n: Dim,
    kernel: resampling.Filter | None,
    padding: str,
    span: Value,
    align_corners: bool,
) -> tuple[Value, Value]:
    """The indices that each coordinate samples, and their weights, on a new last axis."""
    if kernel is None:
        taps = apply("round", coordinates).unsqueeze(-1)
        weights = apply("sign", taps).affine(0, 1)  # 1, or NaN for a coordinate that is NaN
    else:
        taps, weights = resampling.filter_taps(coordinates, kernel)
    if padding == "reflection":
        margin = 0 if align_corners else 0.5
        period = apply("maximum", span * 2, 1)
        phase = apply("modulo", taps.affine(1, margin), period)
        taps = apply("minimum", phase, period - phase).affine(1, -margin)
    inside = resampling.clamped(where(apply("equal", taps, taps), taps, 0), n)
    return inside, weights * apply("equal", taps, inside) if padding == "zeros" else weights
