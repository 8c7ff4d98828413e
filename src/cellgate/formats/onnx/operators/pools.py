"""Pooling."""

from __future__ import annotations

import functools
import math

from ....errors import ModelError
from ....graph import Tensor
from ....graph.tensor import FLOAT32
from ....ops import movement
from ....ops.elementwise import power
from ....ops.reductions import vector_norm
from ....ops.values import Value, apply, where
from ....ops.windows import Pooling, WindowGeometry, pool
from ..builder import OnnxBuilder
from ..registry import operator
from .convolutions import WindowOptions


def _pool(x: Value, function: Pooling, window: WindowGeometry, *flags: bool) -> Value:
    return pool(x.move_axis(1, -1), function, window, *flags).move_axis(-1, 1)


@operator("MaxPool", WindowOptions)
def max_pool(
    b: OnnxBuilder,
    x: Value,
    *,
    ceil_mode: bool = False,
    storage_order: bool = False,
    options: WindowOptions,
) -> tuple[Value, ...]:
    window = options.window(x.shape[2:], options.kernel_shape)
    window = window.with_ceil_mode() if ceil_mode else window
    y = _pool(x, "max", window)
    return (y, _max_indices(y, x, window, storage_order)) if b.output_count > 1 else (y,)


def _max_indices(peaks: Value, x: Value, window: WindowGeometry, column_major: bool) -> Value:
    """For each window, the flat index in x of the first element that equals its maximum."""
    order = (0, 1, *(range(2, x.rank)[:: -1 if column_major else 1]))
    numbered = x.arange(x.tensor.size).reshape([x.shape[axis] for axis in order])
    widths = [(0, 0), (0, 0), *window.padding]
    indices = numbered.transpose(order).composed(movement.pad, widths)
    values = x.cast(FLOAT32).composed(movement.pad, widths, Tensor.of(math.nan))
    found = x.lift(0)
    taps = list(zip(window.taps(values, 2), window.taps(indices, 2), strict=True))
    for value, index in reversed(taps):
        found = where(apply("equal", value, peaks), index, found)
    return found


@operator("AveragePool", WindowOptions)
def average_pool(
    x: Value, *, ceil_mode: bool = False, count_include_pad: bool = False, options: WindowOptions
) -> Value:
    window = options.window(x.shape[2:], options.kernel_shape)
    return _pool(x, "mean", window, ceil_mode, count_include_pad)


@operator("LpPool", WindowOptions)
def lp_pool(x: Value, *, ceil_mode: bool = False, p: int = 2, options: WindowOptions) -> Value:
    window = options.window(x.shape[2:], options.kernel_shape)
    window = window.with_ceil_mode() if ceil_mode else window
    mean = _pool(power(apply("abs", x), _order(p)), "mean", window, False, True)
    return power(mean.affine(math.prod(window.extents)), 1 / p)


@operator("GlobalLpPool")
def global_lp_pool(x: Value, *, p: int = 2) -> Value:
    return vector_norm(x, _order(p), range(2, x.rank), True)


def _order(p: int) -> int:
    if p < 1:
        raise ModelError(f"p is {p}, but needs to be 1 or more")
    return p


def _global(function: Pooling, x: Value) -> Value:
    """Channels go last as for any pool, so that these transposes cancel those of its neighbours."""
    y = x.move_axis(1, -1).reduce(function, range(1, x.rank - 1), keep=True, promote=False)
    return y.move_axis(-1, 1)


operator("GlobalMaxPool")(functools.partial(_global, "max"))
operator("GlobalAveragePool")(functools.partial(_global, "mean"))
