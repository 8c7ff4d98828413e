"""Matrix products of any rank, and transposed convolution."""

from __future__ import annotations

from ...errors import ModelError
from ...graph import GraphBuilder, Tensor, compose
from ...graph.layers import Conv, Dense, MatMul
from ...graph.tensor import FLOAT32
from .rearranging import crop, pad, positive


def matmul(b: GraphBuilder, left: Tensor, right: Tensor) -> Tensor:
    """`numpy.matmul`. A constant float matrix on the right makes it a dense layer."""
    if not left.rank or not right.rank:
        raise ModelError(f"shapes {list(left.shape)} and {list(right.shape)} cannot be multiplied")
    if right.rank == 1:
        return compose.squeeze(b, matmul(b, left, compose.unsqueeze(b, right, 1)), -1)
    if right.rank == 2 and right.data is not None and right.dtype == FLOAT32 and right.size:
        return b.one(Dense(weights=Tensor.of(right.data.T)), left)
    if left.rank == 1:
        return compose.squeeze(b, b.one(MatMul(), compose.unsqueeze(b, left, 0), right), -2)
    return b.one(MatMul(), left, right)


def conv_transpose(b: GraphBuilder, x: Tensor, layer: Conv) -> Tensor:
    """Each input position adds the weights, times its value, to a window of the output.

    x is [batch, *space, channels]. The layer's strides lie between those windows, and its padding
    is cut from the output, or added to it where negative.
    """
    if not x.rank - 2 == len(layer.extents) == len(layer.strides) == len(layer.dilations):
        raise ModelError(f"window {list(layer.extents)} does not fit shape {list(x.shape)}")
    for axis, stride in enumerate(layer.strides, 1):
        x = _spread(b, x, axis, stride)
    margins = [
        ((extent - 1) * dilation - before, (extent - 1) * dilation - after - (stride - 1))
        for extent, dilation, stride, (before, after) in zip(
            layer.extents, layer.dilations, layer.strides, layer.padding, strict=True
        )
    ]
    mirrored = layer.weights.array[:, *[slice(None, None, -1)] * len(layer.extents)]
    plain = layer.replace(
        weights=Tensor.of(mirrored, layer.weights.quantization),
        strides=(1,) * len(layer.strides),
        padding=tuple(positive(margins)),
    )
    return b.one(plain, crop(b, x, [(0, 0), *margins, (0, 0)]))


def _spread(b: GraphBuilder, x: Tensor, axis: int, stride: int) -> Tensor:
    """Follows each element of an axis with `stride - 1` zeros."""
    gaps = [(stride - 1) * (other == axis + 1) for other in range(x.rank + 1)]
    y = pad(b, compose.unsqueeze(b, x, axis + 1), [(0, gap) for gap in gaps])
    return compose.reshape(b, y, (*x.shape[:axis], x.shape[axis] * stride, *x.shape[axis + 1 :]))
