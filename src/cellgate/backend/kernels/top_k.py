"""Top-k and argmax, by repeated selection in a two-level tournament."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...arithmetic.primitives import Value
from ...graph import DType, Node
from ...graph.layers import ArgMax, TopK
from ...graph.tensor import FLOAT32, INT32, INT64
from .code import Code, Symbolic
from .kernel import Argument, Call, Kernel, Operation
from .loop_nest import split_at


@dataclass(frozen=True)
class TopKKernel(Kernel):
    """An item is one (outer, inner) position of [outer, length, inner].

    The axis is cut into blocks, and each lane holds the best remaining element of one block. After
    a selection, only its block is searched again.
    """

    dtype: DType
    adjacent: bool  # `inner` is 1
    smallest: bool
    last: bool  # ties go to the last index
    values: bool  # top-k, where NaN sorts largest; otherwise argmax or argmin, which select NaN

    def signature(self) -> dict[str, DType | None]:
        sizes = dict.fromkeys(("length", "inner", "count"))
        values = {"values": self.dtype} if self.values else {}
        return {"x": self.dtype, "indices": INT64, **values, **sizes}

    def _key(self, code: Code, x: Value) -> Value:
        """An integer sort key, which is larger for an element that is selected earlier."""
        if x.dtype.kind != "f":
            key = code.cast(x, INT32) if x.dtype.itemsize < 4 else x
            return ~key if self.smallest else key
        x, bits = (x, INT64) if x.dtype.itemsize == 8 else (code.cast(x, FLOAT32), INT32)
        top = int(np.iinfo(bits).max)
        magnitude = code.bitcast(x, bits) & top
        key = code.where(x > 0 if self.smallest else x < 0, -magnitude, magnitude)
        key = code.where(x != x, top * (-1 if self.smallest and self.values else 1), key)
        return key

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        length, inner, count = args["length"], args["inner"], args["count"]
        outer, within = item // inner, item % inner
        x = args["x"] + (outer * length * inner + within)
        dtype = self.dtype if self.dtype.kind in "iu" and self.dtype.itemsize >= 4 else INT32
        dtype = INT64 if self.dtype == np.float64 else dtype
        vectors = (length + (code.width**2 - 1)) // code.width**2
        size = code.where(count == 1, length, vectors * code.width)
        blocks, lane = (length + size - 1) // size, code.variable(_nowhere(code))
        for span in code.spans(code.width):
            lane.set(code.cast(span.index, INT32))
        # The key and index of the last selection. Only elements that sort after it remain.
        last_key = code.variable(code.literal(np.iinfo(dtype).max, dtype))
        picked, leaders = code.variable(code.literal(-1, INT32)), _Best(code, dtype, self.last)
        with code.loop(blocks + count - 1) as turn:
            block = code.where(turn < blocks, turn, code.index(picked.get()) // size)
            first, best = block * size, _Best(code, dtype, self.last)
            stride = 1 if self.adjacent else inner
            for span in code.spans(code.minimum(size, length - first)):
                key = self._key(code, span.load(x + first * stride, stride))
                place = span.keep(code.cast(span.index, INT32) + code.cast(first, INT32), -1)
                left = place >= 0
                if self.values:
                    left &= (key < last_key.get()) | (
                        (key == last_key.get()) & (place > picked.get())
                    )
                beats = key >= best.keys.get() if self.last else key > best.keys.get()
                if dtype == self.dtype:  # so that an element may have the least key
                    beats |= best.places.get() < 0
                best.put(left & beats, key, place)
            leaders.put(lane.get() == code.cast(block, INT32), *best.whole)
            with code.when(turn + 1 >= blocks):
                key, place = leaders.whole
                # The clamp matters only if another thread changes the input between two picks.
                chosen = code.clamp(place, 0, code.cast(length - 1, INT32))
                last_key.set(key)
                picked.set(chosen)
                target = (outer * count + turn + 1 - blocks) * inner + within
                code.store(args["indices"], target, code.cast(chosen, INT64))
                if self.values:
                    code.store(args["values"], target, code.load(x, code.index(chosen) * inner))


def _nowhere(code: Code) -> Symbolic:
    return code.spread(code.literal(-1, INT32), code.width)


class _Best:
    """The best key so far in each lane and its index, starting at the least key and -1."""

    def __init__(self, code: Code, dtype: DType, last: bool) -> None:
        self._code, self._last = code, last
        least = code.spread(code.literal(np.iinfo(dtype).min, dtype), code.width)
        self.keys, self.places = code.variable(least), code.variable(_nowhere(code))

    def put(self, lanes: Symbolic, key: Symbolic, place: Symbolic) -> None:
        for variable, value in ((self.keys, key), (self.places, place)):
            variable.set(self._code.where(lanes, value, variable.get()))

    @property
    def whole(self) -> tuple[Symbolic, Symbolic]:
        code, keys = self._code, self.keys.get()
        key = code.across("max", keys)
        places = code.where(keys == key, self.places.get(), -1)
        if self._last:
            return key, code.across("max", places)
        return key, code.cast(code.across("min", code.cast(places, np.uint32)), INT32)


class TopKOperation(Operation):
    def __init__(self, node: Node) -> None:
        layer, (x,) = node.layer, node.operands
        assert isinstance(layer, ArgMax | TopK)
        adjacent = all(n == 1 for n in x.shape[layer.axis + 1 :])
        if isinstance(layer, ArgMax):
            self.kernels = (TopKKernel(x.dtype, adjacent, layer.smallest, layer.last, False),)
        else:
            self.kernels = (TopKKernel(x.dtype, adjacent, not layer.largest, False, True),)

    def calls(self, node: Node) -> list[Call]:
        assert isinstance(node.layer, ArgMax | TopK)
        (x,), (*values, indices) = node.operands, node.outputs
        outer, length, inner = split_at(x.sizes, node.layer.axis)
        count = indices.sizes[node.layer.axis]
        args: dict[str, Argument] = {"length": length, "inner": inner, "count": count}
        args |= {"x": x, "indices": indices} | ({"values": values[0]} if values else {})
        return [Call(self.kernels[0], args, outer * inner, (count // 8 + 1) * math.prod(x.sizes))]
