"""The part that a layer or a tensor plays in quantization, whatever the scheme and the samples."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from ..graph import Graph, Node, Tensor
from ..graph import layers as kinds
from ..graph.layers import Convert, Elementwise, Recurrent, Reduce, Softmax, Weighted
from ..graph.tensor import FLOAT32

_PASSTHROUGH = (
    kinds.Reshape, kinds.Movement, kinds.Choose, kinds.Require, kinds.Gather, kinds.GatherElements,
    kinds.ScatterElements, kinds.TopK, kinds.ArgMax, kinds.Pool,
)  # fmt: skip
COMPARISONS = ("less", "less_equal", "greater", "greater_equal")


def function_of(node: Node) -> str:
    """What a layer computes, such as "tanh", "mean" or "dense"."""
    if isinstance(node.layer, Softmax):
        return "log_softmax" if node.layer.log else "softmax"
    return node.layer.function if isinstance(node.layer, Elementwise | Reduce) else node.kind


def channels(x: Tensor) -> int:
    """The length of the last axis. If that is free, the tensor counts as one channel."""
    return x.shape[-1] if x.shape and isinstance(x.shape[-1], int) else 1


def groups_of(layer: Weighted) -> int:
    return layer.groups if isinstance(layer, kinds.Conv) else 1


def float_operands(node: Node) -> list[Tensor]:
    return [x for x in node.operands if x.dtype == FLOAT32]


def is_embedding(node: Node) -> bool:
    return isinstance(node.layer, kinds.Gather) and node.operands[0].data is not None


def is_passthrough(node: Node) -> bool:
    """Whether a layer only moves, selects or pools values, and so works in any type and scale."""
    if isinstance(node.layer, Reduce):
        return node.layer.function in ("min", "max")
    return isinstance(node.layer, _PASSTHROUGH) and not is_embedding(node)


def computes(node: Node) -> bool:
    """Whether a layer makes new real values, and so runs either in float or in integers."""
    real = any(y.dtype == FLOAT32 for y in node.outputs)
    return real and not (is_passthrough(node) or dequantizes(node) or casts_integers(node))


def casts_integers(node: Node) -> bool:
    """Whether a layer only makes floats of whole numbers, such as a mask, lengths or positions."""
    source = isinstance(node.layer, Convert | kinds.Range | kinds.Lengths)
    whole = all(x.dtype.kind != "f" and not x.quantization for x in node.operands)
    return node.dtype == FLOAT32 and source and whole


def compares(node: Node) -> bool:
    return function_of(node) in COMPARISONS and bool(float_operands(node))


def has_one_scale(node: Node) -> bool:
    """Whether a layer's real operands and its result all need the same type and scale."""
    selects = function_of(node) in ("minimum", "maximum", "where", *COMPARISONS)
    return selects or is_passthrough(node) or is_embedding(node)


def quantizes(node: Node) -> bool:
    """Whether a layer leads into a part of the model that was quantized already."""
    layer = node.layer
    return isinstance(layer, Convert) and layer.output is not None and bool(float_operands(node))


def dequantizes(node: Node) -> bool:
    """Whether a layer leads out of such a part."""
    converts = isinstance(node.layer, Convert) and node.dtype == FLOAT32
    return converts and node.operands[0].quantization is not None


def recurrent_layers(graph: Graph, among: Iterable[str]) -> frozenset[str]:
    names = frozenset(node.name for node in graph.nodes if isinstance(node.layer, Recurrent))
    return names.intersection(among)


def origins(graph: Graph, x: Tensor) -> list[Tensor]:
    """The tensors whose values reach x through passthrough layers alone, or else x itself."""
    found, upstream = [], [x]
    for tensor in upstream:
        maker = graph.producers.get(tensor)
        if maker and is_passthrough(maker):
            upstream += [t for t in dict.fromkeys(float_operands(maker)) if t not in upstream]
        else:
            found.append(tensor)
    return found


def state_pairs(graph: Graph, carry: Mapping[str, str]) -> list[tuple[Tensor, Tensor]]:
    """For each carried output and each variable: the tensor that is written, and the one read."""
    inputs = {x.name: x for x in graph.inputs}
    outputs = zip(graph.output_names, graph.outputs, strict=True)
    carried = [(y, inputs[carry[name]]) for name, y in outputs if name in carry]
    return [*carried, *((variable.written, variable.read) for variable in graph.variables)]
