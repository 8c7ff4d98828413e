"""Finds the values whose range depends on the length of a free axis, so that no scale holds them.

Each tensor gets a degree d, meaning that its values are proportional to length ** d. A sum over
time has degree 1 and a softmax over time has degree -1. Degrees add up in a product, so a weighted
mean has degree 0 again, and the layers after it are not affected.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from ...graph import Dim, Graph, Node, Tensor, dims
from ...graph import layers as kinds
from ...graph.layers import UNBOUNDED
from ...graph.scan import Scan
from ..cells import recipe_of
from ..roles import function_of

_BOUNDED = ("sigmoid", "tanh", "sin", "cos", "erf", "sign", "atan", "atan2", "layer_norm")
_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "squared_difference": 2.0}
_NONLINEAR = ("exp", "expm1", "log", "log1p", "pow", "product", "log_softmax")


class _Growth(NamedTuple):
    degree: float = 0.0
    axes: frozenset[str] = frozenset()  # the free axes whose length it grows with


def combined_axes(node: Node) -> frozenset[str]:
    """The free axes over which a layer combines values, or whose lengths it gives as numbers."""
    layer = node.layer
    if isinstance(layer, kinds.Lengths):
        return axis_names(layer.values)
    if isinstance(layer, kinds.Range):
        return axis_names([layer.count])
    if isinstance(layer, kinds.Reduce):
        return axis_names(node.operands[0].shape[axis] for axis in layer.axes)
    if isinstance(layer, kinds.CumulativeSum):
        return axis_names([node.operands[0].shape[layer.axis]])
    if isinstance(layer, kinds.Softmax | kinds.MatMul):
        return axis_names(node.operands[0].shape[-1:])
    return frozenset()


def stepped_axes(node: Node) -> frozenset[str]:
    """The free axes along which a layer carries state or slides a window."""
    layer = node.layer
    if isinstance(layer, kinds.Conv | kinds.Pool):
        return axis_names(node.operands[0].shape[1:-1])
    if isinstance(layer, Scan):
        return axis_names([layer.steps])
    return axis_names([layer.steps(node.operands[0])] if isinstance(layer, kinds.Recurrent) else [])


def growing_layers(graph: Graph, growing: Iterable[Tensor] = ()) -> dict[str, frozenset[str]]:
    """The layers that read or make values of a degree other than 0, with the axes to blame.

    `growing` are sources that are known to grow, such as a running sum that a stream carries.
    """
    found = dict.fromkeys(growing, _Growth(1.0))
    layers = {}
    for node in graph.nodes:
        recipe = recipe_of(node)  # a squashed state may be clipped, however it was made
        read = node.operands[:1] if recipe and recipe.has_bounded_output else node.operands
        operands = [found.get(x, _Growth()) for x in read]
        axes = combined_axes(node).union(*(each.axes for each in operands))
        degree = _degree(node, [each.degree for each in operands])
        if degree:
            found |= dict.fromkeys(node.outputs, _Growth(degree, axes))
        if degree or any(each.degree for each in operands):
            layers[node.name] = axes
    return layers


def _degree(node: Node, degrees: list[float]) -> float:
    """The degree of a layer's result, given those of its operands."""
    layer, name, combines = node.layer, function_of(node), bool(combined_axes(node))
    low, high = getattr(layer, "bounds", UNBOUNDED)
    if recipe := recipe_of(node):
        return 0.0 if recipe.has_bounded_output else max(degrees)
    if node.dtype.kind == "b" or name in _BOUNDED or name == "arg_max":
        return 0.0
    if name == "softmax":
        return -1.0 * combines
    if name in _NONLINEAR:
        return float(combines or any(degrees))
    if name in ("multiply", "matmul", "sum", "cumulative_sum", "lengths", "range"):
        degree = sum(degrees) + combines
    elif name in ("divide", "floor_divide"):
        degree = degrees[0] - degrees[1]
    elif isinstance(layer, kinds.Gather | kinds.GatherElements):
        degree = degrees[0]
    else:
        # A mask, a constant that is added or filled in, and indices change no degree.
        pairs = zip(node.operands, degrees, strict=True)
        own = [d for x, d in pairs if x.data is None and x.dtype.kind != "b"]
        degree = max(own, default=0.0) * _POWERS.get(name, 1.0)
    return min(degree, 0.0) if high - low < float("inf") else degree


def axis_names(lengths: Iterable[Dim]) -> frozenset[str]:
    """The free axes that these lengths depend on."""
    return frozenset(symbol.name for n in lengths for symbol in dims.symbols(n))
