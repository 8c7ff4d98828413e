"""`Resize`, and its predecessor `Upsample`."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np

from ....errors import ModelError, UnsupportedError
from ....graph import Dim, Tensor, dims
from ....graph.tensor import FLOAT32
from ....ops import resampling
from ....ops.builders.fractions import rounded_length
from ....ops.values import Value, apply, where
from ..builder import OnnxBuilder
from ..registry import Floats, Ints, choice, operator

_ALIGNMENTS: dict[str, resampling.Alignment] = {
    "half_pixel": "half_pixel",
    "half_pixel_symmetric": "half_pixel",
    "pytorch_half_pixel": "half_pixel",
    "align_corners": "align_corners",
    "asymmetric": "asymmetric",
    "tf_half_pixel_for_nn": "asymmetric",
    "tf_crop_and_resize": "align_corners",
}
_ROUNDINGS: dict[str, resampling.Rounding] = {name: name for name in get_args(resampling.Rounding)}


@dataclass(frozen=True, kw_only=True)
class ResizeOptions:
    """The attributes that say how each axis is resized."""

    antialias: bool = False
    coordinate_transformation_mode: str = "half_pixel"
    cubic_coeff_a: float = -0.75
    exclude_outside: bool = False
    extrapolation_value: float = 0.0
    mode: str = "nearest"
    nearest_mode: str = "round_prefer_floor"


@dataclass(frozen=True)
class _Target:
    """What one axis is resized to."""

    index: int
    count: Dim  # the new length
    scale: float | None  # None is the new length over the old
    region: tuple[float, float] = (0.0, 1.0)


@operator("Resize", ResizeOptions)
def resize(
    b: OnnxBuilder,
    x: Value,
    region: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    axes: Ints = (),
    keep_aspect_ratio_policy: str = "stretch",
    options: ResizeOptions,
) -> Value:
    if b.opset < 11:
        return upsample(b, x, region, mode=options.mode)
    resized_axes = [x.axis(axis) for axis in axes or range(x.rank)]
    if sizes and sizes.size != 0:
        targets = _sized(x, resized_axes, b.dims(sizes, "sizes"), keep_aspect_ratio_policy)
    else:
        targets = _scaled(
            x, resized_axes, b.constant(scales, "scales").ravel().tolist() if scales else []
        )
    if region and options.coordinate_transformation_mode == "tf_crop_and_resize":
        if region.shape != (2 * len(resized_axes),):
            raise ModelError(
                f"roi has shape {list(region.shape)}, but needs [{2 * len(resized_axes)}]"
            )
        ends = b.constant(region, "roi").reshape(2, -1).T.tolist()
        pairs = zip(targets, ends, strict=True)
        targets = [replace(t, region=(start, end)) for t, (start, end) in pairs]
    return _resized(x, targets, options)


@operator("Upsample")
def upsample(
    b: OnnxBuilder,
    x: Value,
    given: Tensor | None = None,
    *,
    mode: str = "nearest",
    scales: Floats = (),
) -> Value:
    factors = b.constant(given, "scales").ravel().tolist() if given else scales
    options = ResizeOptions(
        mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
    )
    targets = _scaled(x, range(x.rank), factors)
    shrinking = [axis for axis in targets if factors[axis.index] < 1 and mode == "nearest"]
    x = _resized(x, shrinking, replace(options, nearest_mode="ceil"))
    return _resized(x, [axis for axis in targets if axis not in shrinking], options)


def _scaled(x: Value, axes: Ints, scales: Floats) -> list[_Target]:
    if len(scales) != len(axes) or not all(0 < scale < math.inf for scale in scales):
        raise ModelError(f"scales {list(scales)} do not fit {len(axes)} axes")
    return [
        _Target(axis, rounded_length(x.shape[axis], "multiply", scale, "floor"), scale)
        for axis, scale in zip(axes, scales, strict=True)
    ]


def _sized(x: Value, axes: Ints, sizes: list[Dim], policy: str) -> list[_Target]:
    if len(sizes) != len(axes):
        raise ModelError(f"sizes {sizes} do not fit {len(axes)} axes")
    picks = {"stretch": None, "not_larger": min, "not_smaller": max}
    if (pick := choice("keep_aspect_ratio_policy", policy, picks)) is None:
        return [_Target(axis, count, None) for axis, count in zip(axes, sizes, strict=True)]
    scale = pick(_ratio(count, x.shape[axis]) for axis, count in zip(axes, sizes, strict=True))
    return [_Target(axis, int(scale * x.tensor.sizes[axis] + 0.5), scale) for axis in axes]


def _ratio(new: Dim, old: Dim) -> float:
    if not isinstance(new, int) or not isinstance(old, int) or min(new, old) < 1:
        raise UnsupportedError(f"these options need fixed lengths, not {old} and {new}")
    return new / old


def _resized(x: Value, targets: list[_Target], options: ResizeOptions) -> Value:
    filters = {
        "nearest": None,
        "linear": resampling.LINEAR,
        "cubic": resampling.cubic(options.cubic_coeff_a),
    }
    kernel, dtype = choice("mode", options.mode, filters), x.dtype
    # Whatever the scales are, ONNX Runtime copies an input whose shape they leave as it is.
    copied = dims.product(dims.equal(t.count, x.shape[t.index]) for t in targets)
    crops = any(target.region != (0, 1) for target in targets)
    integer = (
        kernel is resampling.LINEAR and dtype.kind in "iu" and not (options.antialias or crops)
    )
    deferred: dict[int, Value] = {}  # the coordinates by axis, for `_linear_integers`
    by_axis = {target.index: target for target in targets}
    for axis in resampling.in_cheapest_order(x, {t.index: t.count for t in targets}):
        target, n = by_axis[axis], x.shape[axis]
        if (target.count, target.region) == (n, (0, 1)) and target.scale in (None, 1):
            if target.scale is None and axis > 1:
                x.builder.specialize(
                    x.tensor, axis, f"it resizes the steps to {n}, perhaps at any length"
                )
            continue
        coordinates = _coordinates(x, target, options.coordinate_transformation_mode)
        if copied != 0 and target.region == (0, 1):
            identity = x.arange(target.count, FLOAT32)
            coordinates = where(x.length(copied, bool), identity, coordinates)
        if integer:
            deferred[axis] = coordinates
        elif kernel is None:
            rounding = choice("nearest_mode", options.nearest_mode, _ROUNDINGS)
            x = resampling.nearest(x, axis, _snap_ties(coordinates), rounding)
        else:
            blur = max(1 / (target.scale or _ratio(target.count, n)), 1) if options.antialias else 1
            x = resampling.interpolate(
                x.cast(FLOAT32),
                axis,
                coordinates,
                kernel,
                blur=blur,
                exclude_outside=options.exclude_outside,
            )
        if target.region != (0, 1):
            inside = apply("equal", coordinates, resampling.clamped(coordinates, n))
            x = where(inside.unsqueeze(*range(1, x.rank - axis)), x, options.extrapolation_value)
    return _linear_integers(x, deferred) if deferred else x.cast(dtype)


def _linear_integers(x: Value, resized: dict[int, Value]) -> Value:
    """ONNX Runtime interpolates all the axes of an image at once, in fixed point for NHWC bytes."""
    is_nhwc = x.rank == 4 and 1 in resized
    image = (1, 2) if is_nhwc else range(2 * (x.rank > 3), x.rank)
    coordinates = {axis: x.arange(x.shape[axis], FLOAT32) for axis in image} | resized
    fixed_point = is_nhwc and x.dtype.itemsize == 1 and len(coordinates) == 2
    return resampling.interpolate_integers(x, coordinates, 10 * fixed_point)


def _snap_ties(coordinates: Value) -> Value:
    """ONNX Runtime takes a coordinate within a millionth of halfway to be halfway."""
    halfway = apply("floor", coordinates) + 0.5
    return where(apply("less", apply("abs", coordinates - halfway), 1e-6), halfway, coordinates)


def _coordinates(x: Value, target: _Target, mode: str) -> Value:
    """Where each element of the resized axis lies in the input's."""
    alignment = choice("coordinate_transformation_mode", mode, _ALIGNMENTS)
    plain = resampling.source_coordinates(x, target.index, target.count, alignment, target.scale)
    old, new = x.length(x.shape[target.index], FLOAT32), x.length(target.count, FLOAT32)
    scale = x.lift(np.float32(target.scale)) if target.scale else new / old
    single = apply("equal", new, 1)
    if mode == "pytorch_half_pixel":
        return where(single, 0, plain)
    if mode == "tf_half_pixel_for_nn":
        return plain + 0.5 / scale
    if mode == "half_pixel_symmetric":
        offset = old * 0.5 * (1 - new / (old * scale))
        return offset + (x.arange(target.count, FLOAT32) + 0.5) / scale - 0.5
    if mode == "tf_crop_and_resize":
        (start, end), last = target.region, old - 1
        return where(single, last * ((start + end) / 2), plain.affine(end - start, last * start))
    return plain
