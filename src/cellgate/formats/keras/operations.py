"""Keras's activations, `keras.ops`, and the TensorFlow functions that tf-keras makes layers of.

Parameters have the names that `keras.ops` gives them.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...errors import UnsupportedError
from ...graph import Dim, dims
from ...graph.layers.reductions import Reduction
from ...graph.tensor import BOOL, FLOAT32, INT64
from ...ops import (
    activations,
    elementwise,
    indexing,
    norms,
    products,
    reductions,
    subscripts,
    windows,
)
from ...ops.einsum import einsum, tensordot
from ...ops.pytrees import tree_leaves
from ...ops.values import Axes, Value, apply, concat, stack, where
from . import signals
from .package import cast, dtype_of


def relu(
    x: Value, negative_slope: float = 0.0, max_value: float | None = None, threshold: float = 0.0
) -> Value:
    low, high = float(threshold), None if max_value is None else float(max_value)
    y = where(apply("greater", x, low), x, 0.0) if low else x
    y = y if low and high is None else y.clip(0, high)
    return y + (x - low).clip(None, 0) * float(negative_slope) if negative_slope else y


ACTIVATIONS: dict[str, Callable[..., Value]] = {
    **activations.ACTIVATIONS,
    **{name: elementwise.ELEMENTWISE[name] for name in ("tanh", "sigmoid")},
    **dict.fromkeys(("hard_silu", "hard_swish"), functools.partial(apply, "hard_swish")),
    "linear": lambda x: x,
    "relu": relu,
    "exponential": elementwise.ELEMENTWISE["exp"],
    "swish": activations.ACTIVATIONS["silu"],
    "gelu": activations.gelu,
    "glu": activations.glu,
    "leaky_relu": lambda x, negative_slope=0.2: activations.leaky_relu(x, negative_slope),
    "softplus": functools.partial(apply, "softplus"),
    "softsign": activations.softsign,
    "squareplus": lambda x, b=4: (x + apply("sqrt", x * x + b)) / 2,
    "hard_sigmoid": activations.hard_sigmoid,
    "hard_tanh": lambda x: x.clip(-1, 1),
    "hard_shrink": lambda x, threshold=0.5: activations.shrink(x, threshold),
    "soft_shrink": lambda x, threshold=0.5: activations.shrink(x, threshold, threshold),
    "tanh_shrink": lambda x: x - apply("tanh", x),
    "softmax": lambda x, axis=-1: activations.softmax(x, axis),
    "log_softmax": lambda x, axis=-1: activations.softmax(x, axis, log=True),
}


def _dims(given: Any) -> list[Dim]:
    """The lengths of a shape, whose parts may be tensors that were computed from other shapes."""
    found: list[Dim] = []
    for part in tree_leaves(given):
        values = part.builder.dims_of(part.tensor) if isinstance(part, Value) else part
        if values is None:
            raise UnsupportedError("a shape is unknown, or depends on the data")
        found += np.ravel(np.array(values, object)).tolist()
    return found


def _subscript(x: Value, key: Any) -> Value:
    def entry(part: Any) -> Any:
        if isinstance(part, dict):  # how tf-keras stores a slice
            part = slice(part["start"], part["stop"], part["step"])
        if isinstance(part, slice):
            return slice(*map(entry, (part.start, part.stop, part.step)))
        is_length = isinstance(part, Value) and not part.rank
        return _dims(part)[0] if is_length else part

    return subscripts.subscript(
        x, tuple(map(entry, key if isinstance(key, tuple | list) else [key]))
    )


def _reduction(function: Reduction, default_dtype: Any = None) -> Callable[..., Value]:
    def reduce(x: Value, axis: Axes = None, keepdims: bool = False, dtype: Any = None) -> Value:
        return _in_type(x, dtype or default_dtype).reduce(function, axis, keepdims)

    return reduce


def _in_type(x: Value, dtype: Any) -> Value:
    """Apply an optional `dtype`. In a reduction it applies to the elements, not to the result."""
    return x if dtype is None else cast(x, dtype)


def _along(x: Value, axis: int | None) -> tuple[Value, int]:
    """With an axis of None, an operation runs along the flattened tensor."""
    return (x.reshape([-1]), 0) if axis is None else (x, axis)


def _split(x: Value, indices_or_sections: Any, axis: int = 0) -> list[Value]:
    cuts = indices_or_sections
    if isinstance(cuts, int):
        cuts = [x.shape[axis] // cuts * i for i in range(1, cuts)]
    return [x.take_range(axis, *ends) for ends in itertools.pairwise([None, *cuts, None])]


def _split_by_size(x: Value, num_or_size_splits: Any, axis: int = 0) -> list[Value]:
    if isinstance(num_or_size_splits, int):
        return _split(x, num_or_size_splits, axis)
    rest = x.shape[axis] - dims.total(num_or_size_splits) - 1
    sizes = [rest if n == -1 else n for n in num_or_size_splits]
    return _split(x, list(itertools.accumulate(sizes[:-1])), axis)


def _unstack(x: Value, num: int | None = None, axis: int = 0) -> list[Value]:
    return [x.take(axis, i) for i in range(num or dims.known(x.shape[axis]))]


def _squeeze(x: Value, axis: Axes = None) -> Value:
    if axis is None:
        return x.lift(x.builder.squeeze_unit_axes(x.tensor, range(x.rank)))
    return x.squeeze(*x.axes(axis))


def _pad(x: Value, pad_width: Any, mode: str = "constant", constant_values: Any = None) -> Value:
    pairs = np.broadcast_to(
        pad_width.array if isinstance(pad_width, Value) else pad_width, (x.rank, 2)
    )
    widths = {axis: (int(a), int(b)) for axis, (a, b) in enumerate(pairs)}
    return windows.pad(x, widths, mode.lower(), constant_values or 0)


def _take(x: Value, indices: Any, axis: int | None = None) -> Value:
    x, axis = _along(x, axis)
    return x.gather(axis, x.lift(indices))


def _repeat(x: Value, repeats: int, axis: int | None = None) -> Value:
    x, axis = _along(x, axis)
    return x.repeat(axis, *_dims(repeats))


def _cumsum(x: Value, axis: int | None = None, dtype: Any = None) -> Value:
    return reductions.cumulative_sum(*_along(_in_type(x, dtype).as_accumulator(), axis))


def _one_hot(x: Value, num_classes: int, axis: int = -1) -> Value:
    on, off = x.lift(1.0), x.lift(0.0)
    return indexing.one_hot(x.cast(INT64), num_classes, axis, on, off)


def _matmul(x1: Value, x2: Value, transpose_a: bool = False, transpose_b: bool = False) -> Value:
    return products.matmul(
        x1.swap_axes(-1, -2) if transpose_a else x1, x2.swap_axes(-1, -2) if transpose_b else x2
    )


def normalize(x: Value, axis: Axes = -1, order: float = 2, epsilon: float | None = None) -> Value:
    return norms.normalize(x, axis, order, 1e-7 if epsilon is None else epsilon)


def _like(fill: float) -> Callable[..., Value]:
    return lambda x, dtype=None: x.lift(fill).cast(dtype_of(dtype or x.dtype)).broadcast_to(x.shape)


def _variance(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    return reductions.variance(x.cast(FLOAT32), axis, keepdims)


def _where_by_row(condition: Value, x: Value, y: Value) -> Value:
    """In TensorFlow 1's `where`, a condition that is a vector chooses whole rows."""
    return where(condition.unsqueeze(*range(condition.rank, x.rank)), x, y)


def _transpose(x: Value, axes: Sequence[int] | None = None) -> Value:
    return x.transpose(axes or range(x.rank)[::-1])


OPERATORS: dict[str, Callable[..., Any]] = {
    **elementwise.ELEMENTWISE,
    **ACTIVATIONS,
    **dict.fromkeys(("stop_gradient", "copy", "identity", "convert_to_tensor"), lambda x: x),
    **dict.fromkeys(("max", "amax"), _reduction("max")),
    **dict.fromkeys(("min", "amin"), _reduction("min")),
    "sum": _reduction("sum"),
    "mean": _reduction("mean"),
    "prod": _reduction("product"),
    "any": _reduction("max", BOOL),
    "all": _reduction("min", BOOL),
    "var": _variance,
    "std": lambda x, axis=None, keepdims=False: apply("sqrt", _variance(x, axis, keepdims)),
    "logsumexp": lambda x, axis=None, keepdims=False: reductions.log_sum_exp(x, axis, keepdims),
    "argmax": lambda x, axis=None, keepdims=False: reductions.arg_max(x, axis, keepdims, False),
    "argmin": lambda x, axis=None, keepdims=False: reductions.arg_max(x, axis, keepdims, True),
    "cumsum": _cumsum,
    "normalize": normalize,
    "power": elementwise.power,
    "mod": functools.partial(apply, "modulo"),
    "clip": lambda x, x_min, x_max: x.clip(x_min, x_max),
    "where": lambda condition, x1, x2: where(condition, x1, x2),
    "cast": cast,
    "matmul": _matmul,
    "dot": lambda x1, x2: tensordot(x1, x2, (-1, -min(2, x2.rank))),
    "tensordot": tensordot,
    "einsum": lambda *operands, subscripts: einsum(subscripts, *operands),
    "get_item": _subscript,
    "reshape": lambda x, newshape: x.reshape(_dims(newshape)),
    "ravel": lambda x: x.reshape([-1]),
    "transpose": _transpose,
    "swapaxes": lambda x, axis1, axis2: x.swap_axes(axis1, axis2),
    "moveaxis": lambda x, source, destination: x.move_axis(*tree_leaves((source, destination))),
    "expand_dims": lambda x, axis: x.unsqueeze(*tree_leaves(axis)),
    "squeeze": _squeeze,
    "broadcast_to": lambda x, shape: x.broadcast_to(_dims(shape)),
    "concatenate": lambda xs, axis=0: concat(xs, axis),
    "stack": lambda x, axis=0: stack(x, axis),
    "split": _split,
    "unstack": _unstack,
    "flip": lambda x, axis=None: x.flip(axis),
    "roll": lambda x, shift, axis: x.roll(axis, shift),
    "tile": lambda x, repeats: x.tile(_dims(repeats)),
    "repeat": _repeat,
    "pad": _pad,
    "take": _take,
    "take_along_axis": lambda x, indices, axis: indexing.take_along(x, indices, axis),
    "one_hot": _one_hot,
    "zeros_like": _like(0.0),
    "ones_like": _like(1.0),
    **signals.OPERATORS,
}

# TensorFlow's functions that differ from those above, by their names or the last part of those.
TENSORFLOW: dict[str, Callable[..., Any]] = {
    **{
        f"reduce_{name}": OPERATORS[name]
        for name in ("sum", "mean", "max", "min", "prod", "any", "all", "std", "logsumexp")
    },
    **{
        theirs: OPERATORS[ours]
        for theirs, ours in {
            "reduce_variance": "var",
            "truediv": "divide",
            "floormod": "mod",
            "pow": "power",
            "eq": "equal",
            "ne": "not_equal",
            "getitem": "get_item",
            "concat": "concatenate",
            "reverse": "flip",
            "is_nan": "isnan",
            "is_inf": "isinf",
            "is_finite": "isfinite",
        }.items()
    },
    **signals.TENSORFLOW,
    **dict.fromkeys(("floordiv", "floor_div"), functools.partial(apply, "floor_divide")),
    "shape": lambda x, out_type=None: x.lift(x.builder.lengths(x.shape)),
    "bias_add": lambda x, bias, data_format="NHWC": norms.per_channel(
        x, 1 if data_format.startswith("NC") else -1, None, bias
    ),
    "where": lambda condition, x, y: where(condition, x, y),
    "compat.v1.where": _where_by_row,
    "convert_to_tensor": lambda x, dtype=None, dtype_hint=None: _in_type(x, dtype),
    "reshape": lambda x, shape: x.reshape(_dims(shape)),
    "transpose": lambda x, perm=None: _transpose(x, perm),
    "split": _split_by_size,
    "tile": lambda x, multiples: x.tile(_dims(multiples)),
    "pad": lambda x, paddings, mode="constant", constant_values=0: _pad(
        x, paddings, mode, constant_values
    ),
    "gather": lambda x, indices, *, axis=0: _take(x, indices, axis),
    "argmax": lambda x, axis=0: reductions.arg_max(x, axis, False, False),
    "argmin": lambda x, axis=0: reductions.arg_max(x, axis, False, True),
    "cumsum": lambda x, axis=0: _cumsum(x, axis),
    "one_hot": lambda x, depth: _one_hot(x, depth),
    "einsum": lambda equation, *operands: einsum(equation, *operands),
    "clip_by_value": lambda x, clip_value_min, clip_value_max: x.clip(
        clip_value_min, clip_value_max
    ),
    "leaky_relu": lambda x, alpha=0.2: activations.leaky_relu(x, alpha),
    "l2_normalize": lambda x, axis=None, epsilon=1e-12: normalize(x, axis, 2, epsilon**0.5),
    "squared_difference": functools.partial(apply, "squared_difference"),
}
