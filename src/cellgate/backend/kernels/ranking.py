"""The kernel that picks the largest or smallest elements, one after another."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...arithmetic.lanes import Value
from ...graph import DType, Node
from ...graph.layers import ArgMax, TopK
from ...graph.tensor import FLOAT32, INT32, INT64
from .code import Code, Span, Symbolic
from .kernel import Argument, Call, Kernel, Operation
from .totals import Total
from .walk import around


@dataclass(frozen=True)
class Ranking(Kernel):
    """An item is one (outer, inner) position of [outer, length, inner]."""

    dtype: DType
    adjacent: bool  # `inner` is 1
    smallest: bool
    last: bool  # of equal elements
    values: bool  # as top-k, where NaN is the largest; otherwise only an index, and NaN wins

    def signature(self) -> dict[str, DType | None]:
        sizes = dict.fromkeys(("length", "inner", "count"))
        values = {"values": self.dtype} if self.values else {}
        return {"x": self.dtype, "indices": INT64, **values, **sizes}

    def _key(self, code: Code, x: Value) -> Value:
        """An integer that is larger for an element that comes earlier."""
        if x.dtype.kind != "f":
            key = code.cast(x, INT32) if x.dtype.itemsize < 4 else x
            return ~key if self.smallest else key
        x = code.cast(x, FLOAT32)
        magnitude = code.bitcast(x, INT32) & (2**31 - 1)
        key = code.where(x > 0 if self.smallest else x < 0, -magnitude, magnitude)
        key = code.where(x != x, (2**31 - 1) * (-1 if self.smallest and self.values else 1), key)
        return key

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        length, inner = args["length"], args["inner"]
        outer, within = item // inner, item % inner
        x = args["x"] + (outer * length * inner + within)
        dtype = self.dtype if self.dtype.kind in "iu" and self.dtype.itemsize >= 4 else INT32
        # The element picked last. Those that come after it are left.
        bar, place = (
            code.variable(code.literal(np.iinfo(dtype).max, dtype)),
            code.variable(code.literal(-1, INT32)),
        )

        def remaining() -> Iterator[tuple[Span, Symbolic, Symbolic, Symbolic]]:
            for span in code.spans(length):
                key = self._key(code, span.load(x, 1 if self.adjacent else inner))
                index = code.cast(span.index, INT32)
                yield (
                    span,
                    key,
                    index,
                    (key < bar.get()) | ((key == bar.get()) & (index > place.get())),
                )

        with code.loop(args["count"]) as rank:
            keys = Total(code, "max", dtype)
            for span, key, _, left in remaining():
                keys.add(code.where(left, key, int(np.iinfo(dtype).min)), span)
            best, places = keys.whole, Total(code, "max" if self.last else "min", INT32)
            for span, key, index, left in remaining():
                places.add(
                    code.where(left & (key == best), index, -1 if self.last else 2**31 - 1), span
                )
            # The clamp matters only if another thread changes the input between the two passes.
            chosen = code.clamp(places.whole, 0, code.cast(length - 1, INT32))
            bar.set(best)
            place.set(chosen)
            target = (outer * args["count"] + rank) * inner + within
            code.store(args["indices"], target, code.cast(chosen, INT64))
            if self.values:
                code.store(args["values"], target, code.load(x, code.index(chosen) * inner))


class Ranks(Operation):
    def __init__(self, node: Node) -> None:
        layer, (x,) = node.layer, node.operands
        assert isinstance(layer, ArgMax | TopK)
        adjacent = all(n == 1 for n in x.shape[layer.axis + 1 :])
        if isinstance(layer, ArgMax):
            self.kernels = (Ranking(x.dtype, adjacent, layer.smallest, layer.last, False),)
        else:
            self.kernels = (Ranking(x.dtype, adjacent, not layer.largest, False, True),)

    def calls(self, node: Node) -> list[Call]:
        assert isinstance(node.layer, ArgMax | TopK)
        (x,), (*values, indices) = node.operands, node.outputs
        outer, length, inner = around(x.sizes, node.layer.axis)
        count = indices.sizes[node.layer.axis]
        args: dict[str, Argument] = {"length": length, "inner": inner, "count": count}
        args |= {"x": x, "indices": indices} | ({"values": values[0]} if values else {})
        return [Call(self.kernels[0], args, outer * inner, count * math.prod(x.sizes))]
