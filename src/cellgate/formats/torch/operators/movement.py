"""PyTorch's functions that make, reshape, cut, join and index tensors."""

from __future__ import annotations

import functools
import itertools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ....errors import UnsupportedError
from ....graph import Dim, Size, dims
from ....graph import layers as ly
from ....ops import indexing, movement, subscripts, windows
from ....ops.values import Value, apply, concat, stack, where
from ..symbolic_shapes import shape_env

_PAD_MODES = {"replicate": "edge", "circular": "wrap"}


def _varargs(*given: Any, **named: Any) -> Sequence[Any]:
    """The sequence that `f(2, 3)`, `f((2, 3))` and `f(size=(2, 3))` all mean."""
    values = (*given, *named.values())
    return values[0] if len(values) == 1 and isinstance(values[0], Sequence) else values


def _reshape(x: Value, *given: Any, **named: Any) -> Value:
    shape = _varargs(*given, **named)
    if not all(isinstance(n, int | Size) for n in shape):
        raise UnsupportedError("a shape that is not made of lengths")
    if -1 in shape:
        rest = shape_env(x).quotient(x.tensor.size, -dims.product(shape))
        shape = [rest if n == -1 else n for n in shape]
    return x.reshape(shape)


def _unflatten(x: Value, dim: int, sizes: Sequence[Dim]) -> Value:
    axis = x.axis(dim)
    rest = shape_env(x).quotient(x.shape[axis], -dims.product(sizes)) if -1 in sizes else 0
    sizes = [rest if n == -1 else n for n in sizes]
    return _reshape(x, *x.shape[:axis], *sizes, *x.shape[axis + 1 :])


def _squeeze(x: Value, *given: Any, **named: Any) -> Value:
    """An axis that has length 1 in the example is dropped, and is specialized to that length."""
    chosen = x.axes(_varargs(*given, **named) if given or named else None) if x.rank else ()
    for axis in chosen:
        shape_env(x).equate(x.shape[axis], 1)
    return x.lift(x.builder.squeeze_unit_axes(x.tensor, chosen))


def _expand(x: Value, *given: Any, **named: Any) -> Value:
    shape = _varargs(*given, **named)
    old = (1,) * (len(shape) - x.rank) + x.shape
    return x.broadcast_to([a if b == -1 else b for a, b in zip(old, shape, strict=True)])


def _repeat_interleave(x: Value, repeats: Any, dim: int | None = None) -> Value:
    if isinstance(repeats, Value):
        raise UnsupportedError("a tensor of repeats makes the shape depend on the data")
    return x.reshape([-1]).repeat(0, repeats) if dim is None else x.repeat(dim, repeats)


def _split(x: Value, split_size: Any = None, dim: int = 0, split_sizes: Any = None) -> list[Value]:
    sizes, env = split_sizes or split_size, shape_env(x)
    if not isinstance(sizes, Sequence):
        whole, rest = divmod(env.specialize(x.shape[dim]), env.specialize(sizes))
        sizes = [sizes] * whole + [rest] * (rest > 0)
    env.equate(dims.total(sizes), x.shape[dim])
    return list(map(x.lift, movement.split(x.builder, x.tensor, dim, sizes)))


def _unbind(x: Value, dim: int = 0) -> list[Value]:
    return [x.take(dim, i) for i in range(shape_env(x).specialize(x.shape[dim]))]


def _unfold(x: Value, dimension: int, size: Dim, step: int) -> Value:
    axis = x.axis(dimension)
    return windows.frames(x, axis, size, step).move_axis(axis + 1, -1)


def _pixel_shuffle(function: Callable[..., Any], x: Value, factor: int) -> Value:
    images = x.reshape((-1, *x.shape[-3:])).move_axis(1, -1)
    y = images.composed(function, factor, True).move_axis(-1, 1)
    return y.reshape((*x.shape[:-3], *y.shape[1:]))


def _broadcast_tensors(tensors: Sequence[Value]) -> list[Value]:
    shape = functools.reduce(operator.add, tensors).shape
    return [x.broadcast_to(shape) for x in tensors]


def _tensor_split(x: Value, sections: Any, dim: int = 0) -> list[Value]:
    if isinstance(sections, Sequence):
        return [x.take_range(dim, *ends) for ends in itertools.pairwise([0, *sections, None])]
    return _split(x, [(x.shape[dim] + sections - 1 - i) // sections for i in range(sections)], dim)


def _channel_shuffle(x: Value, groups: int) -> Value:
    return _unflatten(x, 1, (groups, -1)).swap_axes(1, 2).merge(1, 2)


def _roll(x: Value, shifts: Any, dims: Any = None) -> Value:
    if dims is None:
        return _roll(x.reshape([-1]), shifts, 0).reshape(x.shape)
    for shift, axis in zip(_varargs(shifts), _varargs(dims), strict=True):
        x = x.roll(axis, shift)
    return x


def _diff(x: Value, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Value:
    x = concat([part for part in (prepend, x, append) if part is not None], dim)
    for _ in range(n):
        x = x.take_range(dim, 1) - x.take_range(dim, None, -1)
    return x


def _pad(x: Value, pad: Sequence[Dim], mode: str = "constant", value: Any = None) -> Value:
    widths = {x.rank - 1 - i // 2: (pad[i], pad[i + 1]) for i in range(0, len(pad), 2)}
    return windows.pad(x, widths, _PAD_MODES.get(mode, mode), value or 0)


def _cropped_to(x: Value, index: Value, but: int | None) -> Value:
    """x cut to the shape of `index`, which may be smaller, on every axis except `but`."""
    env = shape_env(x)
    for axis, n in enumerate(index.shape):
        if axis != but and env.hint(n) != env.hint(x.shape[axis]):
            x = x.take_run(axis, 0, n)
    return x


def on_axis(x: Any, dim: int, entry: Any) -> tuple[Any, ...]:
    """The index that applies an entry to one axis of a tensor or a value."""
    return (*[slice(None)] * (dim % (x.rank if isinstance(x, Value) else x.dim())), entry)


def sliced_axis(
    x: Any, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> tuple[Any, ...]:
    """The index that ATen's arguments for a slice stand for."""
    to_the_end = type(end) is int and end == sys.maxsize
    return on_axis(x, dim, slice(start, None if to_the_end else end, step))


def _gather(x: Value, dim: int, index: Value) -> Value:
    return _cropped_to(x, index, x.axis(dim)).through(ly.GatherElements(axis=x.axis(dim)), index)


def _scatter(x: Value, dim: int, index: Value, src: Any = None, value: Any = None) -> Value:
    new = x.lift(value if src is None else src).cast(x.dtype)
    new = _cropped_to(new, index, None) if new.rank else new.broadcast_to(index.shape)
    return x.through(ly.ScatterElements(axis=x.axis(dim)), index, new)


def _one_hot(x: Value, num_classes: Dim = -1) -> Value:
    if num_classes == -1:
        raise UnsupportedError("without num_classes its shape depends on the data")
    return x.lift(np.eye(shape_env(x).specialize(num_classes), dtype=bool)).gather(
        0, x, from_end=False
    )


def _filled(x: Value, shape: Sequence[Dim], fill: Any) -> Value:
    if any(isinstance(n, Value) for n in shape):
        raise UnsupportedError("its shape depends on the data")
    return x.lift(fill).broadcast_to(shape)


def _arange(x: Value, *bounds: Any, **named: Any) -> Value:
    names = ("end",) if len(bounds) == 1 and "end" not in named else ("start", "end", "step")
    given = {"start": 0, "step": 1, **dict(zip(names, bounds, strict=False)), **named}
    if any(isinstance(n, Value) for n in given.values()):
        raise UnsupportedError("its length depends on the data")
    if any(isinstance(n, float) and not n.is_integer() for n in given.values()):
        raise TypeError("fractions need a fixed length")
    start, end, step = (given[k] for k in ("start", "end", "step"))
    start, end, step = (int(n) if isinstance(n, float) else n for n in (start, end, step))
    return x.arange(indexing.range_length(start, end, step)) * step + start


def _tensor(x: Value, data: Any) -> Value:
    if isinstance(data, Sequence):
        return stack([_tensor(x, element) for element in data], 0)
    return x.lift(data)


def _identity(x: Value, *_: Any, **__: Any) -> Value:
    return x  # the tracer casts each result to the type that PyTorch gave it


# Like the `new_` methods, these take a tensor first, from which they find the graph.
FACTORIES: dict[str, Callable[..., Value]] = {
    "zeros": lambda x, *given, **named: _filled(x, _varargs(*given, **named), 0.0),
    "empty": lambda x, *given, **named: _filled(x, _varargs(*given, **named), 0.0),
    "ones": lambda x, *given, **named: _filled(x, _varargs(*given, **named), 1.0),
    "full": lambda x, size, fill_value: _filled(x, size, fill_value),
    "arange": _arange,
    "eye": lambda x, n, m=None: apply("equal", x.arange(n).unsqueeze(1), x.arange(m or n)),
    "tensor": _tensor,
    "as_tensor": _tensor,
}

CASTS = ("to", "type", "type_as", "float", "double", "half", "bfloat16")
_UNCHANGED = (
    "long int short char byte bool cpu cuda contiguous clone detach data requires_grad positive"
)

MOVEMENT: dict[str, Callable[..., Any]] = {
    **dict.fromkeys((*CASTS, *_UNCHANGED.split()), _identity),
    **{f"new_{name}": FACTORIES[name] for name in ("zeros", "empty", "ones", "full", "tensor")},
    **dict.fromkeys(("zeros_like", "empty_like", "zero"), lambda x: _filled(x, x.shape, 0.0)),
    **dict.fromkeys(("full_like", "fill"), lambda x, fill_value: _filled(x, x.shape, fill_value)),
    **dict.fromkeys(("view", "reshape"), _reshape),
    **dict.fromkeys(("view_as", "reshape_as"), lambda x, other: x.reshape(other.shape)),
    **dict.fromkeys(("expand", "broadcast_to"), _expand),
    **dict.fromkeys(
        ("repeat", "tile"), lambda x, *given, **named: x.tile(_varargs(*given, **named))
    ),
    **dict.fromkeys(("t", "T"), lambda x: x.transpose(range(x.rank)[::-1])),
    **dict.fromkeys(
        ("transpose", "swapaxes", "swapdims"), lambda x, dim0, dim1: x.swap_axes(dim0, dim1)
    ),
    **dict.fromkeys(
        ("movedim", "moveaxis"), lambda x, source, destination: x.move_axis(source, destination)
    ),
    **dict.fromkeys(("cat", "concat", "concatenate"), lambda tensors, dim=0: concat(tensors, dim)),
    **dict.fromkeys(("split", "split_with_sizes"), _split),
    "ones_like": lambda x: _filled(x, x.shape, 1.0),
    "copy": lambda x, other: other.broadcast_to(x.shape),
    "flatten": lambda x, start_dim=0, end_dim=-1: x.merge(start_dim, end_dim),
    "ravel": lambda x: x.reshape([-1]),
    "unflatten": _unflatten,
    "squeeze": _squeeze,
    "unsqueeze": lambda x, dim: x.unsqueeze(dim),
    "permute": lambda x, *given, **named: x.transpose(_varargs(*given, **named)),
    "mT": lambda x: x.swap_axes(-1, -2),
    "expand_as": lambda x, other: x.broadcast_to(other.shape),
    "repeat_interleave": _repeat_interleave,
    "stack": lambda tensors, dim=0: stack(tensors, dim),
    "hstack": lambda tensors: concat(tensors, min(1, tensors[0].rank - 1)),
    "vstack": lambda tensors: concat([x.unsqueeze(*range(2 - x.rank)) for x in tensors], 0),
    "chunk": lambda x, chunks, dim=0: _split(x, -(-x.shape[dim] // chunks), dim),
    "unbind": _unbind,
    "select": lambda x, dim, index: x.take(dim, index),
    "narrow": lambda x, dim, start, length: x.take_range(dim, start).take_run(dim, 0, length),
    "unfold": _unfold,
    "pixel_shuffle": functools.partial(_pixel_shuffle, movement.depth_to_space),
    "pixel_unshuffle": functools.partial(_pixel_shuffle, movement.space_to_depth),
    "broadcast_tensors": _broadcast_tensors,
    "flip": lambda x, *given, **named: x.flip(_varargs(*given, **named)),
    "fliplr": lambda x: x.flip(1),
    "flipud": lambda x: x.flip(0),
    "tensor_split": _tensor_split,
    "channel_shuffle": _channel_shuffle,
    "roll": _roll,
    "diff": _diff,
    "pad": _pad,
    "tril": lambda x, diagonal=0: where(indexing.lower_triangle(x, diagonal), x, False),
    "triu": lambda x, diagonal=0: where(indexing.lower_triangle(x, diagonal - 1), False, x),
    "__getitem__": subscripts.subscript,
    "__setitem__": subscripts.assigned,
    "select_scatter": lambda x, src, dim, index: subscripts.assigned(
        x, on_axis(x, dim, index), src
    ),
    "slice_scatter": lambda x, src, *run, **named: subscripts.assigned(
        x, sliced_axis(x, *run, **named), src
    ),
    "index_select": lambda x, dim, index: x.gather(dim, index.reshape([-1]), from_end=False),
    "embedding": lambda weight, indices, *_: weight.gather(0, indices, False, "embedding"),
    "gather": _gather,
    "take_along_dim": lambda x, indices, dim: indexing.take_along(x, indices, dim),
    "scatter": _scatter,
    "one_hot": _one_hot,
}
