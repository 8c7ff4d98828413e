"""Keeps float64 where the source needs it, although readers build every float as float32.

Near a Unix time, float32 has steps of 128 seconds, so `t[1:] - t[:-1]` has to be computed before
the times are rounded. Yet most float64 models have that type only because NumPy does, and should
run as fast as any other.

So each tensor that comes from a float64 value through moves, elementwise functions and reductions
gets a *twin*: the same computation in float64. Only a layer that can cancel or quantize a large
value takes its result from the twins. The twins that no such layer needs are pruned with the other
dead nodes.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from ...graph import Graph, Node, Tensor, dims
from ...graph import layers as ly
from ...graph.compose import apply
from ...graph.tensor import FLOAT16, FLOAT32, FLOAT64, WIDE_INTEGERS
from ...passes.folding import FoldingBuilder

_LARGEST_CONSTANT = 2**16  # elements; weights need no twin
_LONGEST_SUM = 1024  # elements; a sum of more can be off by 1e-4 in float32
_SMALL = 128  # float32 keeps an offset up to this one within 1e-5
_MOVES = ly.Movement | ly.Reshape | ly.Gather | ly.GatherElements | ly.ScatterElements
_TWINNED = _MOVES | ly.Elementwise | ly.Convert | ly.Reduce | ly.CumulativeSum | ly.ArgMax | ly.TopK
_DIFFERENCES = {
    *("add", "subtract", "squared_difference"),
    *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
}
# These functions jump, repeat or have a pole, so a relative error of 1e-7 can grow without bound.
_ILL_CONDITIONED = {
    *("remainder", "modulo", "floor_divide", "floor", "ceil", "trunc", "round"),
    *("sin", "cos", "tan", "log1p", "atanh"),
}
_ACTIVATIONS = ("sigmoid", "tanh", "softplus", "erf")  # their results are never large
_COPY = ly.Elementwise(function="identity")
_HALVES = ("float16", "bfloat16")


class PrecisionBuilder(FoldingBuilder):
    """A builder that adds the twins. A reader tells it the source's types by their NumPy names."""

    def __init__(self) -> None:
        super().__init__()
        self._twins: dict[Tensor, Tensor] = {}
        self._weak: set[Tensor] = set()  # Python numbers, which take the other operand's type
        self._sensitive: set[Tensor] = set()  # twins of ratios, which may lie very close to 1
        self._offsets: dict[Tensor, float] = {}  # see `_offset_after`
        self._halves: dict[Tensor, str] = {}  # results of a cast to a 16-bit float
        self._integers: set[Tensor] = set()  # inputs that can hold more digits than float32
        self._casts: list[Tensor] = []  # results of casts to float64
        self._active = False  # whether any data is float64

    def literal(self, values: ArrayLike, name: str = "") -> Tensor:
        """A constant. A float64 one is stored as float32, with its exact values as its twin."""
        array = np.asarray(values)
        with np.errstate(over="ignore"):
            x = Tensor.of(array, name=name)
        if array.dtype == FLOAT64 and array.size <= _LARGEST_CONSTANT:
            self._twins[x] = Tensor.exactly(array)
        if type(values) is float:
            self._weak.add(x)
        return x

    def typed_input(self, x: Tensor, source_type: str) -> Tensor:
        """Declare the source's type for an input, and return the tensor to use in its place."""
        if x.dtype in WIDE_INTEGERS:
            self._integers.add(x)
        if source_type != "float64":
            return x
        rounded = dataclasses.replace(x, rounded=True)
        self.inputs[self.inputs.index(x)] = rounded
        self._twins[rounded], self._active = Tensor(x.shape, FLOAT64, name=x.name), True
        return rounded

    def typed_result(self, y: Tensor, source_type: str) -> Tensor:
        """Declare the source's type for a result, and return the tensor to use in its place."""
        if source_type == "float64" or y not in self._twins:
            return y
        return Tensor.of(y.data) if y.data is not None else self._copy(y)

    def typed_cast(self, x: Tensor, source_type: str) -> Tensor:
        """Apply one of the source's casts to a tensor that is float32 here.

        A 16-bit model is computed in float32. But a value that is cast to 16 bits and straight back
        is rounded, since those casts can have no other purpose.
        """
        if x.dtype != FLOAT32 or self._halves.get(x) == source_type:
            return x
        if x in self._halves:
            x = self._in_16_bits(x, self._halves[x])
        if source_type in _HALVES:
            self._halves[y := self._copy(x)] = source_type
            return y
        if source_type != "float64" or x in self._twins:
            return self.typed_result(x, source_type)
        self._cast_to_float64(y := self._copy(x), x)
        return y

    def _cast_to_float64(self, y: Tensor, x: Tensor) -> None:
        """Record that y, which has the values of x, is float64 in the source."""
        self.set_twin(y, self._twin(x) or self._widened(x))
        self._casts.append(y)

    def is_float64(self, x: Tensor) -> bool:
        """Whether x is float64 in the source."""
        return x in self._twins and x not in self._weak

    def twin(self, x: Tensor) -> Tensor:
        """x in float64: its twin, or else x converted."""
        return self._twins.get(x) or self._widened(x)

    def set_twin(self, x: Tensor, twin: Tensor) -> None:
        self._twins[x], self._active = twin, True

    def adopt_twin(self, y: Tensor, equal: Tensor) -> None:
        """Give y the twin of a tensor that has the same values."""
        if equal in self._twins:
            self._twins[y] = self._twins[equal]

    def add(self, layer: ly.Layer, *inputs: Tensor | None, name: str = "") -> tuple[Tensor, ...]:
        outputs = super().add(layer, *inputs, name=name)
        # Constants need twins even before any data is float64, since a later cast may meet them.
        constant = self._twins and outputs[0].data is not None
        folded = constant and any(x and self.is_float64(x) for x in inputs)
        operands = self._twin_operands(layer, inputs) if self._active or folded else None
        if operands is None:
            return outputs
        to_float = isinstance(layer, ly.Convert) and layer.dtype == FLOAT32
        wide = ly.Convert(dtype=FLOAT64) if to_float else layer
        twins = super().add(wide, *operands, name=f"{name or layer.kind} in float64")
        function = getattr(layer, "function", None)
        after_ratio = not self._sensitive.isdisjoint(operands)
        if after_ratio or (function == "divide" and all(x.data is None for x in operands)):
            self._sensitive.update(twins)
        cancels = after_ratio and function in ("add", "subtract", "log")
        if offset := self._offset_after(function, operands):
            self._offsets[twins[0]], cancels = offset, cancels or offset > _SMALL
        if twins[0].data is not None or cancels or _loses_precision(layer, operands):
            outputs = tuple(map(self._narrowed, twins))
        pairs = zip(outputs, twins, strict=True)
        self._twins |= {y: twin for y, twin in pairs if twin.dtype == FLOAT64}
        return outputs

    def graph(self, outputs: Sequence[Tensor], names: Sequence[str]) -> Graph:
        """Finish the graph.

        An input whose twin is used becomes float64, and so do outputs with twins.
        """
        graph = super().graph(outputs, names)
        rounded = [x for x in graph.inputs if x.rounded]
        if any(graph.consumers[self._twins[x]] for x in rounded):
            graph = super().graph([self._twins.get(y, y) for y in outputs], names)
        sources = {x: source for x in rounded if (source := self._source(graph, x))}
        sources |= {x: dataclasses.replace(x, rounded=True) for x in self._rounded_integers(graph)}
        first = [
            Node(self._unique(f"input {x.name}"), ly.Convert(dtype=y.dtype), (source,), (y,))
            if source.dtype != y.dtype
            else Node(self._unique(f"input {x.name}"), _COPY, (source,), (y,))
            for x, source in sources.items()
            for y in ((x, self._twins[x]) if x.rounded else (x,))
        ]
        inputs = tuple(sources.get(x, x) for x in graph.inputs)
        nodes = (*first, *graph.nodes)
        return dataclasses.replace(graph, inputs=inputs, nodes=nodes).pruned() if sources else graph

    def _offset_after(self, function: str | None, operands: Sequence[Tensor]) -> float:
        """The largest constant that was added to a result, times its gain since then.

        So `(latitude - 37.7) * 1e4` is seen to cancel as much as `x - 377000` does.
        """
        constants = [np.abs(x.data) for x in operands if x.data is not None and x.data.size]
        before = max(self._offsets.get(x, 0.0) for x in operands)
        if len(constants) != 1 or not (values := constants[0][np.isfinite(constants[0])]).any():
            return 0.0
        if function in ("add", "subtract"):
            return max(before, float(values.max()))
        if function == "divide" and operands[0].data is None:
            return before / float(values[values > 0].min())
        return before * float(values.max()) if function == "multiply" else 0.0

    def _source(self, graph: Graph, x: Tensor) -> Tensor | None:
        """The graph's input in place of a float64 one, or None if the rounded one stays.

        It is the twin if that is used, and a plain float32 input if the source rounds it at once
        too.
        """
        twin, readers = self._twins[x], list(_readers_after_moves(graph, x))
        if graph.consumers[twin] or twin in graph.outputs:
            rounded = not all(isinstance(layer, _TWINNED) for layer in readers)
            return dataclasses.replace(twin, rounded=rounded)
        rounds = all(layer is _COPY for layer in readers)
        return dataclasses.replace(x, rounded=False) if rounds else None

    def _rounded_integers(self, graph: Graph) -> list[Tensor]:
        """The integer inputs that are float64 in the source's arithmetic, but float32 in ours."""
        behind = {
            self.producers[y].operands[0]
            for y in self._casts
            if y in self.producers  # the cast of a constant is folded
            and any(layer is not _COPY for layer in _readers_after_moves(graph, y))
        }
        for node in reversed(graph.nodes):
            if not behind.isdisjoint(node.outputs):
                behind.update(x for x in node.operands if is_integer(x))
        return [x for x in graph.inputs if x in behind and x in self._integers]

    def _twin_operands(
        self, layer: ly.Layer, inputs: Sequence[Tensor | None]
    ) -> list[Tensor] | None:
        """The layer's operands in float64, or None if the layer gets no twin."""
        if not isinstance(layer, _TWINNED) or getattr(layer, "output", None):
            return None
        if getattr(layer, "function", None) in _ACTIVATIONS:
            return None
        operands = [x for x in inputs if x is not None]
        floats = [x for x in operands if x.dtype == FLOAT32]
        if isinstance(layer, ly.Convert) and layer.dtype == FLOAT32:  # a number such as 1700000000
            (x,) = operands
            return operands if x.data is not None and is_integer(x) and x.size == 1 else None
        if floats and isinstance(layer, ly.CumulativeSum) and _is_long_sum(layer, operands):
            return [self.twin(floats[0])]
        computed = [x for x in floats if x.data is None]
        only_numbers = floats and self._weak.issuperset(floats)
        if not only_numbers and not any(map(self.is_float64, computed or floats)):
            return None
        twins = [self._twin(x) if x.dtype == FLOAT32 else x for x in operands]
        return [x for x in twins if x] if all(twins) else None

    def _twin(self, x: Tensor) -> Tensor | None:
        """The twin of x, if it has or can be given one.

        Constants and converted integers are exact.
        """
        if x in self._twins:
            return self._twins[x]
        if x.data is not None:
            return self._widened(x) if x.data.size <= _LARGEST_CONSTANT else None
        node = self.producers.get(x)
        if node and isinstance(node.layer, ly.Convert) and is_integer(node.operands[0]):
            return self._widened(node.operands[0])
        return None

    def _widened(self, x: Tensor) -> Tensor:
        return super().add(ly.Convert(dtype=FLOAT64), x)[0]

    def _narrowed(self, x: Tensor) -> Tensor:
        return super().add(ly.Convert(dtype=FLOAT32), x)[0] if x.dtype == FLOAT64 else x

    def _copy(self, x: Tensor) -> Tensor:
        """A new tensor with the values of x and no twin. The passes remove the copy."""
        return super().add(_COPY, x)[0]

    def _in_16_bits(self, x: Tensor, source_type: str) -> Tensor:
        if source_type == "float16":
            return self.one(ly.Convert(dtype=FLOAT32), self.one(ly.Convert(dtype=FLOAT16), x))
        # Veltkamp's split leaves the 8 leading bits.
        scaled = apply(self, "multiply", x, 2**16 + 1)
        leading = apply(self, "subtract", scaled, apply(self, "subtract", scaled, x))
        finite = apply(self, "less", apply(self, "abs", scaled), math.inf)
        return apply(self, "where", finite, leading, x)


def _readers_after_moves(graph: Graph, x: Tensor) -> Iterator[ly.Layer]:
    """The layers that compute with the elements of x, skipping those that only move them."""
    moved = {x}
    for node in graph.nodes:
        if moved.isdisjoint(node.operands):
            continue
        if isinstance(node.layer, _MOVES):
            moved.update(node.outputs)
        else:
            yield node.layer


def is_integer(x: Tensor) -> bool:
    return x.dtype.kind in "iub" and not x.quantization


def _is_long_sum(layer: ly.Layer, operands: Sequence[Tensor]) -> bool:
    if isinstance(layer, ly.Reduce) and layer.function in ("sum", "mean"):
        axes = layer.axes
    else:
        axes = (layer.axis,) if isinstance(layer, ly.CumulativeSum) else ()
    count = dims.product(operands[0].shape[axis] for axis in axes)
    return dims.less(_LONGEST_SUM, count) != 0


def _loses_precision(layer: ly.Layer, operands: Sequence[Tensor]) -> bool:
    """Whether rounding the operands to float32 could change the result by much more than that."""
    if not isinstance(layer, ly.Elementwise):
        return isinstance(layer, ly.Convert | ly.ArgMax | ly.TopK) or _is_long_sum(layer, operands)
    large = (
        x.data is None or np.abs(x.data[np.isfinite(x.data)]).max(initial=0) > _SMALL
        for x in operands
    )
    return layer.function in _ILL_CONDITIONED or (layer.function in _DIFFERENCES and all(large))
