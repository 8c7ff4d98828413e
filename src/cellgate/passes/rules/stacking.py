"""Turns a layer that is applied at each step into one that is applied to all steps at once."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from ...graph import Dim, Node, Tensor, compose
from ...graph.layers import (
    ArgMax,
    Broadcast,
    Concat,
    Conv,
    Convert,
    CumulativeSum,
    Dense,
    Elementwise,
    Gather,
    GatherElements,
    LayerNorm,
    MatMul,
    Pad,
    Pool,
    Recurrent,
    Reduce,
    Reshape,
    ScatterElements,
    Slice,
    Softmax,
    Transpose,
)
from ..axes.axis_maps import recurrent_map
from ..editing import like
from .simplifier import Rules, Simplifier

_MOST_AXES = 6  # that LiteRT transposes or concatenates


def for_all_steps(
    b: Simplifier, node: Node, inputs: Sequence[Tensor], stacked: Sequence[bool]
) -> Tensor | None:
    """The node's result with a first axis of steps, which the `stacked` inputs have already."""
    layer, shape = node.layer, node.outputs[0].shape
    steps: Dim = inputs[stacked.index(True)].shape[0]
    pairs = list(zip(inputs, stacked, strict=True))
    match layer:
        case Convert() | Dense() | LayerNorm() | Softmax():
            pass
        case Elementwise() | Broadcast() | MatMul():
            inputs = [
                compose.unsqueeze(b, x, *range(1, len(shape) + 2 - x.rank)) if each else x
                for x, each in pairs
            ]
            if isinstance(layer, Broadcast):
                layer = layer.replace(shape=(steps, *shape))
        case ArgMax() | CumulativeSum():
            layer = layer.replace(axis=layer.axis + 1)
        case Pad() if not stacked[1]:
            layer = layer.replace(widths=((0, 0), *layer.widths))
        case Concat() | GatherElements() | ScatterElements():
            layer = layer.replace(axis=layer.axis + 1)
            inputs = [
                x if each else compose.broadcast_to(b, x, (steps, *x.shape)) for x, each in pairs
            ]
        case Reshape():
            layer = Reshape(shape=(steps, *shape))
        case Slice():
            layer = Slice(
                starts=(0, *layer.starts), counts=(steps, *shape), steps=(1, *layer.steps)
            )
        case Transpose():
            layer = layer.replace(order=(0, *(axis + 1 for axis in layer.order)))
        case Reduce():
            layer = layer.replace(axes=tuple(axis + 1 for axis in layer.axes))
        case Conv() | Pool():
            images = compose.reshape(b, inputs[0], (steps * shape[0], *inputs[0].shape[2:]))
            return compose.reshape(b, b.one(layer, images, name=node.name), (steps, *shape))
        case Gather() if not stacked[0] and not layer.batch_axes:
            return compose.move_axis(b, b.one(layer, *inputs, name=node.name), layer.axis, 0)
        case Gather() if not stacked[1] and not layer.batch_axes:
            layer = layer.replace(axis=layer.axis + 1)
        case _:
            return None
    return b.one(layer, *inputs, name=node.name)


def recurrent_for_all_steps(
    b: Simplifier, node: Node, inputs: Sequence[Tensor], stacked: Sequence[bool]
) -> list[Tensor]:
    """As `for_all_steps`, for a recurrent layer: the new axis is merged into its batch."""
    layer, steps = node.layer, inputs[stacked.index(True)].shape[0]
    assert isinstance(layer, Recurrent)
    axes = [axis or 0 for axis in recurrent_map(node, layer, time=False)]

    def merged(x: Tensor, each: bool, axis: int) -> Tensor:
        x = compose.move_axis(
            b, x if each else compose.broadcast_to(b, x, (steps, *x.shape)), 0, axis
        )
        return compose.reshape(
            b, x, (*x.shape[:axis], steps * x.shape[axis + 1], *x.shape[axis + 2 :])
        )

    def parted(y: Tensor, like: Tensor, axis: int) -> Tensor:
        y = compose.reshape(b, y, (*like.shape[:axis], steps, *like.shape[axis:]))
        return compose.move_axis(b, y, axis, 0)

    rows = map(merged, inputs, stacked, axes)
    outputs = b.add(layer, *(x and next(rows) for x in node.inputs), name=node.name)
    return list(map(parted, outputs, node.outputs, axes[len(inputs) :]))


def _stacked_results(b: Simplifier, layer: Concat, *parts: Tensor) -> Tensor | None:
    """Rewrite a stack of one layer's results as one call of that layer on the stacked inputs."""
    results = [b.unreshaped(part) for part in parts]
    nodes = [b.producers[y] for y in results if y in b.producers and b.sole(y)]
    if len(nodes) < len(parts) or any(part.shape[layer.axis] != 1 for part in parts):
        return None
    first = nodes[0]
    if isinstance(first.layer, Slice) or len({_form(b, node) for node in nodes}) > 1:
        return None
    if first.outputs[0].rank >= _MOST_AXES:
        return None
    columns = list(zip(*(node.operands for node in nodes), strict=True))
    stacked = [len(set(column)) > 1 for column in columns]
    if not 0 < sum(stacked) < len(parts) or len(first.outputs) > 1:
        return None
    inputs = [
        compose.stack(b, [like(b, x, column[0]) for x in column], 0) if each else column[0]
        for column, each in zip(columns, stacked, strict=True)
    ]
    if not (y := for_all_steps(b, first, inputs, stacked)):
        return None
    rest = [n for axis, n in enumerate(parts[0].shape) if axis != layer.axis]
    return compose.move_axis(b, compose.reshape(b, y, [len(parts), *rest]), 0, layer.axis)


def _form(b: Simplifier, node: Node) -> Hashable:
    """A key that is equal for nodes that compute the same. Row-wise layers ignore leading axes."""
    by_row = isinstance(node.layer, Convert | Dense | Elementwise | LayerNorm | Softmax)
    size = node.outputs[0].shape[:-1]

    def shape(x: Tensor) -> Hashable:
        return (x.size, x.shape[-1:]) if by_row and x.shape[:-1] in (size, ()) else (x.shape,)

    operands = ((shape(x), x.dtype, x.quantization) for x in node.operands)
    return b.identities.key(node.layer), *operands


RULES: Rules = ((Concat, _stacked_results),)
