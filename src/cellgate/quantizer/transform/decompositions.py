"""Replaces layers that have no integer kernel by equivalent layers that have."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence, Set

import numpy as np

from ...graph import Graph, GraphBuilder, Node, Tensor, compose, rewrite
from ...graph.builder import Rule
from ...graph.layers import UNBOUNDED, Dense, Elementwise, LayerNorm, Reduce
from ...graph.tensor import FLOAT32
from ...passes.loops import unrolled
from ..config import Config
from ..roles import casts_integers, float_operands, function_of, is_passthrough

_DIRECTIONS = 32
_EPSILON = 1.1e-8  # the largest constant under a root that counts as only keeping it off 0
_NEVER_NEGATIVE = ("abs", "exp", "sqrt", "rsqrt", "sigmoid", "softplus", "squared_difference")
_KEEP_SIGN = ("identity", "add", "multiply", "divide", "minimum", "maximum", "sum", "mean")


def decomposed(graph: Graph, config: Config) -> Graph:
    """The graph to calibrate. What costs time or accuracy is done only for full integer."""
    graph = unrolled(graph)  # so that each step of a short loop has its own ranges
    graph = _without_constant_divisors(graph)
    if config.full_integer:
        for step in (_without_layer_norms, _without_hypotenuses, _without_divisions):
            graph = step(graph, config.keep_float)
    return graph


def _without_layer_norms(graph: Graph, kept: Set[str]) -> Graph:
    """Decompose each layer norm into operators for which the runtimes have integer kernels."""

    def rule(
        builder: GraphBuilder, node: Node, inputs: Sequence[Tensor | None]
    ) -> Sequence[Tensor] | None:
        layer, x = node.layer, inputs[0] if inputs else None
        if not isinstance(layer, LayerNorm) or x is None or x.dtype != FLOAT32:
            return None

        def step(function: str, *operands: Tensor) -> Tensor:
            mean = Reduce(function="mean", axes=(operands[0].rank - 1,))
            made = mean if function == "mean" else Elementwise(function=function)
            return builder.one(made, *operands, name=f"{node.name} {function}")

        mean = step("mean", x)
        variance = step("mean", step("squared_difference", x, mean))
        gain = step("rsqrt", step("add", variance, Tensor.of(np.float32(layer.epsilon))))
        scaled = step("multiply", step("multiply", step("subtract", x, mean), gain), layer.weights)
        return builder.add(Elementwise(function="add"), scaled, layer.bias, name=node.name)

    return _rewritten(graph, rule, kept)


def _without_constant_divisors(graph: Graph) -> Graph:
    """Multiply by the reciprocal, since the runtimes divide integers badly."""

    def multiplying(node: Node) -> Node:
        if function_of(node) != "divide" or node.dtype != FLOAT32:
            return node
        x, divisor = node.operands
        if divisor.data is None or not (np.abs(divisor.data) > 1e-30).all():
            return node
        layer = node.layer.replace(function="multiply")
        return dataclasses.replace(node, layer=layer, inputs=(x, Tensor.of(1 / divisor.data)))

    return dataclasses.replace(graph, nodes=tuple(map(multiplying, graph.nodes)))


def _without_divisions(graph: Graph, kept: Set[str]) -> Graph:
    """Compute a / b as a * rsqrt(b) * rsqrt(b) if b >= 0, since no runtime divides exactly."""

    def rule(
        builder: GraphBuilder, node: Node, inputs: Sequence[Tensor | None]
    ) -> Sequence[Tensor] | None:
        if function_of(node) != "divide" or node.dtype != FLOAT32:
            return None
        if not _never_negative(graph, node.operands[1]):
            return None
        root = builder.one(Elementwise(function="rsqrt"), inputs[1], name=f"{node.name} root")
        half = builder.one(Elementwise(function="multiply"), inputs[0], root, name=f"{node.name} 1")
        return builder.add(node.layer.replace(function="multiply"), half, root, name=node.name)

    return _rewritten(graph, rule, kept)


def _without_hypotenuses(graph: Graph, kept: Set[str]) -> Graph:
    """sqrt(a² + b²), as in a spectrogram, is the longest of the projections of (a, b).

    Squares would take twice the bits. With 32 directions the error is 57 dB down.
    """
    angles = np.linspace(0, 2 * np.pi, _DIRECTIONS, endpoint=False)
    gain = 1 / np.sinc(1 / _DIRECTIONS)  # so that it is right on average
    directions = Dense(weights=gain * np.stack([np.cos(angles), np.sin(angles)], 1))

    def operands(x: Tensor, function: str) -> Sequence[Tensor]:
        node = graph.producers.get(x)
        plain = node and isinstance(node.layer, Elementwise) and node.layer.bounds == UNBOUNDED
        return node.operands if node and plain and function_of(node) == function else ()

    def terms_of(total: Tensor) -> list[Tensor]:
        return [t for part in operands(total, "add") for t in terms_of(part)] or [total]

    def sides(y: Tensor) -> tuple[list[Tensor], float]:
        """The terms whose squares are added, and any tiny constant that keeps the root off 0."""
        terms = [term for total in operands(y, "sqrt") for term in terms_of(total)]
        scalars = (t for t in terms if t.data is not None and t.size == 1)
        tiny = [t for t in scalars if 0 <= t.array.item() <= _EPSILON]
        factors = [operands(term, "multiply") for term in terms if term not in tiny]
        found = [x[0] for x in factors if x and x[0] is x[1] and x[0].shape == y.shape]
        return found if len(found) == len(factors) else [], sum(t.array.item() for t in tiny)

    new: dict[Tensor, Tensor] = {}

    def rule(
        builder: GraphBuilder, node: Node, inputs: Sequence[Tensor | None]
    ) -> Sequence[Tensor] | None:
        new.update((x, y) for x, y in zip(node.inputs, inputs, strict=True) if x and y)
        y = node.outputs[0]
        pair, epsilon = sides(y)
        if y.dtype != FLOAT32 or len(pair) != 2:
            return None
        floored = directions.replace(bounds=(epsilon**0.5, np.inf)) if epsilon else directions
        points = compose.stack(builder, [new.get(x, x) for x in pair], y.rank)
        lengths = builder.one(floored, points, name=f"{node.name} projections")
        longest = builder.one(Reduce(function="max", axes=(y.rank,)), lengths, name=node.name)
        return [compose.squeeze(builder, longest, y.rank)]

    return _rewritten(graph, rule, kept)


def _rewritten(graph: Graph, rule: Rule, kept: Set[str]) -> Graph:
    """The layers that are `kept` in float stay as they are."""
    return rewrite(
        graph, lambda b, node, inputs: None if node.name in kept else rule(b, node, inputs)
    )


def _never_negative(graph: Graph, x: Tensor) -> bool:
    """Whether a tensor is provably at least 0. Integers cast to float are taken to be counts."""
    upstream = [x]
    for tensor in upstream:
        if tensor.data is not None and (tensor.data >= 0).all():
            continue
        if not (node := graph.producers.get(tensor)):
            return False
        name, operands = function_of(node), float_operands(node)
        squares = name == "multiply" and len(set(operands)) == 1
        clamped = getattr(node.layer, "bounds", UNBOUNDED)[0] >= 0
        if name in _NEVER_NEGATIVE or squares or clamped or casts_integers(node):
            continue
        if name not in _KEEP_SIGN and not is_passthrough(node):
            return False
        upstream += [operand for operand in operands if operand not in upstream]
    return True
