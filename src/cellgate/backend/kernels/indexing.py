"""Gather and scatter kernels. Each index is checked against its axis."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...graph import DType, Node
from ...graph.layers import Gather, GatherElements, ScatterElements
from ...graph.recording import larger
from ...graph.tensor import INT64
from .code import Code, Failure, Symbolic
from .copies import COPY, copy, storage_type
from .kernel import Argument, Call, Kernel, Operation
from .loop_nest import ITEM_ELEMENTS, split_at


@dataclass(frozen=True)
class _IndexingKernel(Kernel):
    """The data is [outer, length, inner], and `count` indices stand in for its middle axis."""

    element: str
    index: DType

    def signature(self) -> dict[str, DType | None]:
        sizes = dict.fromkeys(("length", "inner", "count", "lowest"))
        element = np.dtype(self.element)
        return {"x": element, "y": element, "indices": self.index, **sizes}


def normalize_index(
    code: Code, args: Mapping[str, Any], given: Symbolic
) -> tuple[Symbolic, Symbolic]:
    """Wrap a negative index, and say whether it is in bounds. If it is not, the run fails."""
    index = code.cast(given, INT64)
    lowest, length = (code.cast(args[name], INT64) for name in ("lowest", "length"))
    inside = (index >= lowest) & (index < length)
    code.fail(~inside, Failure.INDEX)
    return code.index(code.where(index < 0, index + length, index)), inside


@contextmanager
def _checked(code: Code, args: Mapping[str, Any], place: Symbolic) -> Iterator[Symbolic]:
    """Load the index at `place`, and run the body only if it is in bounds."""
    index, inside = normalize_index(code, args, code.load(args["indices"], place))
    with code.when(inside):
        yield index


@dataclass(frozen=True)
class GatherKernel(_IndexingKernel):
    """An item copies slices of `inner` elements for a `block` of indices, at one outer position.

    `sharing` consecutive outer positions use the same indices. If each slice is a `single` element,
    the loop is vectorized over the indices.
    """

    single: bool

    def signature(self) -> dict[str, DType | None]:
        return super().signature() | {"sharing": None, "block": None}

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        count, inner, block = args["count"], args["inner"], args["block"]
        blocks = (count + block - 1) // block
        outer, first = item // blocks, item % blocks * block
        listed = outer // args["sharing"] * count
        stop = code.minimum(first + block, count)
        if self.single:
            for span in code.spans(stop - first):
                given = span.keep(span.load(args["indices"] + (listed + first)), 0)
                index, inside = normalize_index(code, args, given)
                with code.when(args["length"] > 0):
                    value = code.load(
                        args["x"] + outer * args["length"], code.where(inside, index, 0)
                    )
                    span.store(args["y"] + (outer * count + first), value)
            return
        with code.loop(stop, first) as i, _checked(code, args, listed + i) as index:
            source = args["x"] + (outer * args["length"] + index) * inner
            for span in code.spans(inner):
                span.store(args["y"] + (outer * count + i) * inner, span.load(source))


@dataclass(frozen=True)
class AlongAxisKernel(_IndexingKernel):
    """GatherElements or ScatterElements. An item is one (outer, inner) position, in order."""

    scatter: bool

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        inner = args["inner"]
        outer, within = item // inner, item % inner
        with code.loop(args["count"]) as i:
            listed = (outer * args["count"] + i) * inner + within
            with _checked(code, args, listed) as index:
                chosen = (outer * args["length"] + index) * inner + within
                source, target = (listed, chosen) if self.scatter else (chosen, listed)
                code.store(args["y"], target, code.load(args["x"], source))


def _arguments(node: Node, axis: int, count: int, from_end: bool = True) -> dict[str, Argument]:
    x, indices = node.operands[:2]
    _, length, inner = split_at(x.sizes, axis)
    sizes = {"length": length, "inner": inner, "count": count, "lowest": -length * from_end}
    return {"x": x, "y": node.outputs[0], "indices": indices, **sizes}


class GatherOperation(Operation):
    def __init__(self, node: Node) -> None:
        assert isinstance(node.layer, Gather)
        x, indices = node.operands
        single = all(n == 1 for n in x.shape[node.layer.axis + 1 :])
        self.kernels = (GatherKernel(storage_type(node.dtype), indices.dtype, single),)

    def calls(self, node: Node) -> list[Call]:
        layer, (x, indices) = node.layer, node.operands
        assert isinstance(layer, Gather)
        count = math.prod(indices.sizes[layer.batch_axes :])
        args = _arguments(node, layer.axis, count, layer.from_end)
        args["sharing"] = math.prod(x.sizes[layer.batch_axes : layer.axis])
        outer, _, inner = split_at(x.sizes, layer.axis)
        args["block"] = block = larger(1, ITEM_ELEMENTS // larger(inner, 16))
        work = outer * count * (8 + inner // 8)
        return [Call(self.kernels[0], args, outer * -(-count // block), work)]


class AlongAxisOperation(Operation):
    def __init__(self, node: Node) -> None:
        self._scatter = isinstance(node.layer, ScatterElements)
        along = AlongAxisKernel(storage_type(node.dtype), node.operands[1].dtype, self._scatter)
        self.kernels = (along, *COPY)

    def calls(self, node: Node) -> list[Call]:
        assert isinstance(node.layer, GatherElements | ScatterElements)
        outer, count, inner = split_at(node.operands[1].sizes, node.layer.axis)
        args = _arguments(node, node.layer.axis, count)
        if self._scatter:
            args["x"] = node.operands[2]
        along = Call(self.kernels[0], args, outer * inner, 8 * outer * count * inner)
        return [copy(node.operands[0], node.outputs[0]), along] if self._scatter else [along]
