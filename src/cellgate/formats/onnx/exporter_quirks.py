"""Recognises attributes that an exporter computed from the lengths of its example input."""

from __future__ import annotations

import re

from ...graph import Tensor, compose
from ...graph.layers import Reshape
from ...ops.builders.shapes import ShapeBuilder
from .protos import AttributeProto, NodeProto, text

Attributes = dict[str, AttributeProto]
_POOLS = ("MaxPool", "AveragePool")
_ADAPTIVE = re.compile("adaptive_?(avg|max)_?pool", re.IGNORECASE)


def intended_attributes(
    b: ShapeBuilder, producer: str, node: NodeProto, x: Tensor, attributes: Attributes
) -> Attributes:
    """The attributes of a node that reads x, with tf2onnx's "same" padding made explicit again.

    Where the file cannot show what the source does at other lengths, the axes of x are specialized.
    """
    if node.op_type not in ("Conv", *_POOLS) or x.rank < 3:
        return attributes
    extents, strides, dilations = (
        _ints(attributes, name) or [1] * (x.rank - 2)
        for name in ("kernel_shape", "strides", "dilations")
    )
    if not len(extents) == len(strides) == len(dilations) == x.rank - 2 or min(strides) < 1:
        return attributes  # the operator's translation reports this
    name, strided = text(node.name), [axis for axis, n in enumerate(strides, 2) if n > 1]
    if producer == "pytorch" and node.op_type in _POOLS and _is_adaptive(b, node, x, attributes):
        for axis in strided:
            b.specialize(
                x, axis, f"layer {name!r} is an adaptive pool, with a window for that length"
            )
    if producer == "tf2onnx" and (pads := _ints(attributes, "pads")):
        same = list(map(compose.same_padding, x.shape[2:], extents, strides, dilations))
        if pads != [pair[side] for side in (0, 1) for pair in same]:
            return attributes
        if node.op_type in _POOLS or sum(n != 1 for n in x.shape[2:]) < 2:
            same_upper = AttributeProto(type=AttributeProto.STRING, s=b"SAME_UPPER")
            return {**attributes, "auto_pad": same_upper}
        for axis in strided:  # tf2onnx also folds explicit padding into a 2-D convolution
            b.specialize(
                x, axis, f"layer {name!r} may have 'same' padding, worked out for that length"
            )
    return attributes


def _ints(attributes: Attributes, name: str) -> list[int]:
    return list(attributes[name].ints) if name in attributes else []


def _is_adaptive(b: ShapeBuilder, node: NodeProto, x: Tensor, attributes: Attributes) -> bool:
    """Whether PyTorch exported this pool from an adaptive one.

    The TorchScript exporter gives every other pool a `ceil_mode`. The dynamo exporter records the
    source of each node, and lifts a 1-D pool to 2-D only if it is adaptive.
    """
    producer = b.producers.get(x)
    raised = (
        producer
        and isinstance(producer.layer, Reshape)
        and producer.layer.origins == (0, 1, None, 2)
    )
    noted = any(_ADAPTIVE.search(text(entry.value)) for entry in node.metadata_props)
    return "ceil_mode" not in attributes or noted or bool(raised)
