"""Direct convolution, which also runs dense layers. Backends fall back on it for unusual shapes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from ...arithmetic import dynamic
from ...graph import Array, DType, Node
from ...graph.layers import Conv, Weighted
from ...graph.tensor import FLOAT32, INT8, INT32
from ...lowering import weighted
from ...lowering.matrix import Form
from . import windows
from .accumulators import Accumulator
from .code import Buffer, Code, Span, Symbolic
from .kernel import Argument, Call, Kernel, Operation

Grouping: TypeAlias = Literal["whole", "depthwise", "grouped"]
_COLUMNS = 256  # of one item


@dataclass(frozen=True)
class ConvKernel(Kernel):
    """An item is a block of output channels at one position, vectorized over those channels."""

    form: Form
    result: DType
    rank: int
    layout: Grouping  # which channels an output reads

    def signature(self) -> dict[str, DType | None]:
        form = self.form
        found: dict[str, DType | None] = {
            "x": form.source,
            "y": self.result,
            "weights": INT8 if form.integer else FLOAT32,  # [taps, depth, outputs]
            "bias": form.result,
            **dict.fromkeys(("channels", "depth", "outputs", "group outputs", "zero")),
        }
        if form.offset_weights:
            found["weight zeros"] = INT32
        if form.dynamic:
            found["scales"] = FLOAT32
        if self.result == FLOAT32:
            found["bounds"] = FLOAT32
        return found | windows.signature(self.rank)

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        form, outputs = self.form, args["outputs"]
        blocks = (outputs + (_COLUMNS - 1)) // _COLUMNS
        position, left = item // blocks, item % blocks * _COLUMNS
        window = windows.Window.at(code, args, self.rank, position)
        wide = INT32 if form.dynamic else self.result
        if form.dynamic:
            scale = row_scale(code, form, _window_spans(code, args, window))
        for span in code.spans(code.minimum(outputs - left, _COLUMNS)):
            total, read = Accumulator(code, "sum", wide), self._reader(code, args, span, left)
            with window.taps() as (tap, place), code.loop(args["depth"]) as k:
                x = read(args["x"] + (place * args["channels"] + k))
                w = span.load(args["weights"] + ((tap * args["depth"] + k) * outputs + left))
                if form.dynamic:
                    x = code.cast(dynamic.quantize(code, x, scale), wide) - code.cast(
                        scale.zero_point, wide
                    )
                elif form.integer:
                    x = code.cast(x, wide) - code.cast(args["zero"], wide)
                w = code.cast(w, wide)
                if form.offset_weights:
                    w = w - code.cast(span.load(args["weight zeros"] + left), wide)
                total.add(x * w)
            y = total.lanes
            if form.dynamic:
                y = code.cast(y, FLOAT32) * (scale.scale * span.load(args["scales"] + left))
            y = y + code.cast(span.load(args["bias"] + left), self.result)
            y = self.finish(code, args, span, left, y)
            span.store(args["y"] + (position * outputs + left), y)

    def finish(
        self, code: Code, args: Mapping[str, Any], span: Span, channel: Symbolic, total: Symbolic
    ) -> Any:
        """The epilogue for the sums from this channel on. Here it clamps float results."""
        return output_clamp(code, args)(total)

    def _reader(
        self, code: Code, args: Mapping[str, Any], span: Span, left: Symbolic
    ) -> Callable[[Buffer], Symbolic]:
        """A function that loads, for each output channel, the input at an offset into its group."""
        if self.layout == "whole":
            return code.load
        if self.layout == "depthwise":
            return lambda x: span.load(x + left)
        starts = span.keep((span.index + left) // args["group outputs"] * args["depth"], 0)
        return lambda x: code.load(x, starts)


def _window_spans(
    code: Code, args: Mapping[str, Any], window: windows.Window
) -> Iterator[Symbolic]:
    with window.taps() as (_, place):
        for span in code.spans(args["channels"]):
            yield span.keep(span.load(args["x"] + place * args["channels"]), 0.0)


def row_scale(code: Code, form: Form, values: Iterator[Symbolic]) -> dynamic.RowScale:
    """The dynamic quantization of a row. `poison` is NaN if any value is not finite."""
    low, high, poison = (Accumulator(code, combine, FLOAT32) for combine in ("min", "max", "sum"))
    for x in values:
        low.add(x)
        high.add(x)
        poison.add(x * 0.0)
    ends = code.minimum(low.whole, 0.0), code.maximum(high.whole, 0.0)
    return dynamic.row_scale(code, *ends, poison.whole, form.dynamic == "symmetric")


def output_clamp(code: Code, args: Mapping[str, Any]) -> Callable[[Symbolic], Symbolic]:
    """The fused activation: a clamp to the two numbers in `bounds`. Integer sums have none."""
    if "bounds" not in args:
        return lambda y: y
    low, high = (code.load(args["bounds"], i) for i in (0, 1))
    return lambda y: code.clamp(y, low, high)


def bounds_of(layer: Weighted) -> Array:
    with np.errstate(over="ignore"):
        return np.array(layer.bounds, np.float32)


class ConvOperation(Operation):
    """A dense or convolution layer: its float results, or its integer sums."""

    def __init__(self, node: Node) -> None:
        layer, matrix = node.layer, weighted.weights(node)
        assert isinstance(layer, Weighted)
        outputs, depth = layer.weights.sizes[0], layer.weights.sizes[-1]
        groups = layer.groups if isinstance(layer, Conv) else 1
        layout: Grouping = (
            "whole"
            if groups == 1
            else "depthwise"
            if (depth, outputs) == (1, groups)
            else "grouped"
        )
        self.kernels = (ConvKernel(matrix.form, node.dtype, windows.rank_of(node), layout),)
        args: dict[str, Argument] = {
            "weights": np.ascontiguousarray(matrix.weights[0].T),
            "bias": matrix.bias,
            "weight zeros": matrix.weight_zero,
            "scales": matrix.scales,
            "bounds": bounds_of(layer),
            "channels": depth * groups,
            "depth": depth,
            "outputs": outputs,
            "group outputs": outputs // groups,
            "zero": matrix.source_zero,
        }
        self._args = {name: args[name] for name in self.kernels[0].signature() if name in args}
        self._work = matrix.weights.size // 8

    def calls(self, node: Node) -> list[Call]:
        (x,), (y,) = node.operands, node.outputs
        positions = math.prod(y.sizes[:-1])
        args = {**self._args, **windows.arguments(node), "x": x, "y": y}
        items = positions * -(-y.sizes[-1] // _COLUMNS)
        return [Call(self.kernels[0], args, items, positions * self._work)]
