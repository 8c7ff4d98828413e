"""Moves transposes and reshapes towards the outputs, where they meet their inverses and cancel.

The order that results is: the layer, then a reshape, then a transposition.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from ...graph import Shape, Tensor, compose
from ...graph.layers import (
    Concat,
    Conv,
    Convert,
    Dense,
    Elementwise,
    Gather,
    Layer,
    LayerNorm,
    Pad,
    Pool,
    Reduce,
    Reshape,
    Slice,
    Softmax,
    Transpose,
)
from ...graph.layers.base import broadcast
from .shapes import counterpart, inverse, keeps_layout, long_axes, unit_origins
from .simplifier import Rules, Simplifier

T = TypeVar("T")
ByRow = Dense | LayerNorm | Softmax  # these work along the last axis


def _before(layer: Layer, order: Sequence[int]) -> Layer | None:
    """Return the equivalent of this layer for the input before it was transposed."""

    def turned(options: Sequence[T]) -> tuple[T, ...]:
        return tuple(options[axis] for axis in inverse(order))

    match layer:
        case Slice():
            return Slice(
                starts=turned(layer.starts), counts=turned(layer.counts), steps=turned(layer.steps)
            )
        case Pad():
            return layer.replace(widths=turned(layer.widths))
        case Concat():
            return layer.replace(axis=order[layer.axis])
        case Reduce():
            return layer.replace(axes=tuple(sorted(order[axis] for axis in layer.axes)))
    return None if isinstance(layer, ByRow) and order[-1] != len(order) - 1 else layer


def transposed_input(b: Simplifier, layer: Layer, x: Tensor, *rest: Tensor) -> Tensor | None:
    """Move a transpose from the input of a layer to its output."""
    transpose = b.made_by(x, Transpose)
    if not transpose or not (early := _before(layer, transpose.order)):
        return None
    return compose.transpose(b, b.again(early, b.source(x), *rest), transpose.order)


def _transposed_table(b: Simplifier, layer: Gather, x: Tensor, indices: Tensor) -> Tensor | None:
    """Move a transpose from the data of a gather to its output."""
    if not (transpose := b.made_by(x, Transpose)) or indices.rank != 1 or layer.batch_axes:
        return None
    if (axis := transpose.order[layer.axis]) == x.rank - 1:
        return None  # which would copy single elements in place of runs
    return compose.transpose(
        b, b.again(layer.replace(axis=axis), b.source(x), indices), transpose.order
    )


def _transposed_inputs(b: Simplifier, layer: Layer, *inputs: Tensor) -> Tensor | None:
    """Move a transposition behind a layer, unless another input would have to be copied for it."""
    rank = max(x.rank for x in inputs)
    transpose = next(
        filter(None, (b.made_by(x, Transpose) for x in inputs if x.rank == rank)), None
    )
    if not transpose or not (early := _before(layer, transpose.order)):
        return None
    back = inverse(transpose.order)

    def free(x: Tensor) -> bool:
        if x.rank == rank and (own := b.made_by(x, Transpose)):
            return keeps_layout(b.source(x).shape, [own.order[axis] for axis in back])
        shape = (1,) * (rank - x.rank) + x.shape
        return x.data is not None or (keeps_layout(shape, back) and not b.made_by(x, Transpose))

    if not all(map(free, inputs)):
        return None
    ranked = (compose.unsqueeze(b, x, *range(rank - x.rank)) if x.rank else x for x in inputs)
    sources = [compose.transpose(b, x, back) if x.rank else x for x in ranked]
    return compose.transpose(b, b.again(early, *sources), transpose.order)


def _reshaped_transpose(b: Simplifier, layer: Reshape, x: Tensor) -> Tensor | None:
    """Swap a transpose with a following reshape that only adds or drops unit axes."""
    if not (transpose := b.made_by(x, Transpose)) or (origins := unit_origins(layer, x)) is None:
        return None
    wanted = [None if axis is None else transpose.order[axis] for axis in origins]
    ascending = iter(sorted(axis for axis in wanted if axis is not None))
    kept = [None if axis is None else next(ascending) for axis in wanted]
    order = [i if axis is None else kept.index(axis) for i, axis in enumerate(wanted)]
    return compose.transpose(b, compose.keep_axes(b, b.source(x), kept), order)


def _reshaped_rows(b: Simplifier, layer: ByRow, x: Tensor) -> Tensor | None:
    """Move a reshape that keeps the last axis behind a layer that works along that axis."""
    if not (view := b.made_by(x, Reshape)) or b.source(x).shape[-1:] != x.shape[-1:]:
        return None
    y = b.again(layer, b.source(x))
    return b.one(view.replace(shape=(*view.shape[:-1], y.shape[-1])), y)


def _reshaped_elements(b: Simplifier, layer: Layer, *inputs: Tensor) -> Tensor | None:
    """Move the reshapes of its inputs behind an elementwise layer."""
    shape = broadcast(*(x.shape for x in inputs))
    main = next((x for x in inputs if x.shape == shape and x.data is None), None)
    if not main or any(x.data is None and not b.made_by(x, Reshape) for x in inputs):
        return None
    frame = b.source(main).shape
    alike = (
        x for x in inputs if x.shape == shape and x.data is None and b.source(x).shape == frame
    )
    hints = {view.origins for x in alike if (view := b.made_by(x, Reshape))} - {()}
    if len(hints) > 1 and frame.count(1) > 1:  # as in a[:, :, None] + b[:, None], once freed
        return None
    shapes = [_reframed(x.shape, shape, frame) for x in inputs]
    if None in shapes:
        return None
    sources = [
        compose.reshape(b, b.unreshaped(x), own or ())
        for x, own in zip(inputs, shapes, strict=True)
    ]
    return b.one(b.producers[main].layer, b.again(layer, *sources))


def _reframed(own: Shape, shape: Shape, frame: Shape) -> Shape | None:
    """Given an operand that broadcasts to `shape`, return its shape for broadcasting to `frame`."""
    if own == shape:
        return frame
    own = (1,) * (len(shape) - len(own)) + own
    axes = [counterpart(axis, shape, frame) for axis in long_axes(own)]
    if None in axes or any(own[axis] != shape[axis] for axis in long_axes(own)):
        return None
    return tuple(n if axis in axes else 1 for axis, n in enumerate(frame)) if axes else ()


def _reshaped_reduce(b: Simplifier, layer: Reduce, x: Tensor) -> Tensor | None:
    """Move a reshape behind a reduction, if it neither splits nor merges the reduced axes."""
    if not (view := b.made_by(x, Reshape)) or any(x.shape[axis] == 1 for axis in layer.axes):
        return None
    axes = [counterpart(axis, x.shape, b.source(x).shape) for axis in layer.axes]
    if None in axes:
        return None
    y = b.again(layer.replace(axes=axes), b.source(x))
    return b.one(view.replace(shape=layer.outputs(x)[0].shape), y)


def _reshaped_slice(b: Simplifier, layer: Slice, x: Tensor) -> Tensor | None:
    """Move a reshape that only adds or drops unit axes behind a slice."""
    if not (view := b.made_by(x, Reshape)) or not (origins := unit_origins(view, b.source(x))):
        return None
    if any(n == 1 and count != 1 for n, count in zip(x.shape, layer.counts, strict=True)):
        return None
    source = b.source(x)

    def moved(options: Sequence[T], default: T) -> tuple[T, ...]:
        by_axis = dict(zip(origins, options, strict=True))
        return tuple(by_axis.get(axis, default) for axis in range(source.rank))

    early = Slice(
        starts=moved(layer.starts, 0), counts=moved(layer.counts, 1), steps=moved(layer.steps, 1)
    )
    return compose.keep_axes(b, b.again(early, source), origins)


def _reshaped_window(b: Simplifier, layer: Conv | Pool, x: Tensor) -> Tensor | None:
    """Restore a 1-D convolution or pool that a converter wrote as 2-D with a unit axis."""
    if not b.made_by(x, Reshape) or x.rank <= max(b.source(x).rank, 3):
        return None
    for i, window in enumerate(zip(x.shape[1:-1], layer.extents, layer.padding, strict=True)):
        if window == (1, 1, (0, 0)):
            names = ["strides", "dilations", "padding", *["window"] * isinstance(layer, Pool)]
            options = {n: getattr(layer, n)[:i] + getattr(layer, n)[i + 1 :] for n in names}
            if isinstance(layer, Conv):
                weights = layer.weights
                options["weights"] = Tensor.of(weights.array.squeeze(i + 1), weights.quantization)
            y = b.again(layer.replace(**options), compose.squeeze(b, x, i + 1))
            return compose.unsqueeze(b, y, i + 1)
    return None


RULES: Rules = (
    (ByRow | Convert | Pad | Reduce | Slice, transposed_input),
    (Gather, _transposed_table),
    (Concat | Elementwise, _transposed_inputs),
    (Reshape, _reshaped_transpose),
    (ByRow, _reshaped_rows),
    (Convert | Elementwise, _reshaped_elements),
    (Reduce, _reshaped_reduce),
    (Slice, _reshaped_slice),
    (Conv | Pool, _reshaped_window),
)
