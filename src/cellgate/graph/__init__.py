"""Immutable tensors, layers and graphs."""

from .builder import GraphBuilder, replay, rewrite
from .dims import Dim, Shape, Size
from .graph import Graph, Node, Specialization, Variable
from .tensor import Array, DType, Quantization, Tensor

__all__ = [
    "Array", "DType", "Dim", "Graph", "GraphBuilder", "Node", "Quantization", "Shape", "Size",
    "Specialization", "Tensor", "Variable", "replay", "rewrite",
]  # fmt: skip
