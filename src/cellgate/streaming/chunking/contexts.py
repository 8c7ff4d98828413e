"""The left context of a window: earlier steps that it still needs, kept from chunk to chunk."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from ...errors import UnsupportedError
from ...graph import (
    Array,
    Dim,
    Graph,
    GraphBuilder,
    Node,
    Shape,
    Size,
    Tensor,
    Variable,
    compose,
    dims,
)
from ...graph.layers import Concat, Elementwise, Layer
from ...graph.tensor import FLOAT32, INT8
from ...passes.rules.shapes import with_axis

# A window's steps; how many of them are padding; the one step that `accumulate` holds; the value
# of the first call; and the flag that marks later calls.
Role: TypeAlias = Literal["context", "padding", "held", "first", "started"]


@dataclass(frozen=True, eq=False)
class Context(Variable):
    """A variable that a stream adds. It starts as one fill value, and its length may change."""

    first_shape: Shape  # before the first chunk
    layer: str  # the name of the layer that it serves
    role: Role
    axis: int | None = None  # along which a window's steps lie


@dataclass(frozen=True)
class Chunk:
    """A tensor of the long call, as a stream has it: `x` holds the steps that one call adds.

    Padding and cropping along time stay pending until a window or another layer needs them. As in
    `torch.nn.functional.pad`, a negative amount of padding crops.
    """

    x: Tensor
    axis: int
    rows: Dim = 1  # that a reshape has merged into the same axis, each with all its steps
    pad_before: int = 0
    pad_after: int = 0  # if positive, the long call's last steps depend on where it ends
    fill: Tensor | None = None  # the one element of the padding; None is zero
    looks_ahead: str = ""  # the layer that added `pad_after`
    replicates: str = ""  # the layer whose padding repeats the first step, in place of `fill`

    @property
    def count(self) -> Dim:
        return self.x.shape[self.axis]

    @property
    def fill_value(self) -> np.generic:
        value: np.generic = self.x.dtype.type(
            self.fill.array.flat[0] if self.fill else self.x.zero_point
        )
        return value


class Windows(NamedTuple):
    """The windows that one chunk completes."""

    x: Tensor  # the steps under them
    number: Dim
    padding: Dim = 0  # steps that come before x, for the layer to add
    repeated: Dim = 0  # how many of the first windows the chunk before had completed too


def maybe_empty(symbol: dims.Symbol) -> Size:
    """Return a symbol as a length that, unlike that of an input's axis, may be 0."""
    return Size((((dataclasses.replace(symbol, low=0),), 1),))


def lowest(x: Tensor) -> Tensor:
    """Return the padding that a maximum ignores."""
    return Tensor.of(np.array(-np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min, x.dtype))


def select(b: GraphBuilder, condition: Tensor, x: Tensor, otherwise: Tensor) -> Tensor:
    """Add a `where` that keeps the quantization of x."""
    return b.one(Elementwise(function="where", output=x.quantization), condition, x, otherwise)


class ContextBuilder(GraphBuilder):
    """Builds the graph of one chunk, in which the long call's nodes keep their names."""

    def __init__(self, long_call: Graph) -> None:
        super().__init__()
        self.reserve(node.name for node in long_call.nodes)

    @property
    def may_complete_no_step(self) -> bool:
        """Whether an unpadded or strided window so far may leave nothing of a short chunk."""
        return any(isinstance(v, Context) and v.read.shape != v.first_shape for v in self.variables)

    def follows_a_context(self, count: Dim) -> bool:
        """Whether a number of steps depends on how many a window has kept, and so may be 0."""
        kept = (n for v in self.variables for n in v.read.shape)
        return not dims.symbols(count).isdisjoint(s for n in kept for s in dims.symbols(n))

    def add_as(self, node: Node, layer: Layer, *inputs: Tensor | None) -> tuple[Tensor, ...]:
        """Add a layer under the name of one of the long call's nodes."""
        outputs = self._outputs(node.name, layer, inputs)
        self.nodes.append(Node(node.name, layer, inputs, outputs))
        return outputs

    def accumulate(
        self, name: str, chunk: Chunk, first: float, layer: Layer | None = None
    ) -> tuple[Tensor, Tensor]:
        """Run `layer` on one held step followed by the chunk. The held step starts as `first`.

        Returns the result and its last step, which is the one that is held for the next call.
        """
        held = chunk.x.like(with_axis(chunk.x.shape, chunk.axis, 1))
        y = self.one(Concat(axis=chunk.axis), held, chunk.x, name=f"{name}.held")
        y = self.one(layer, y, name=f"{name}.so_far") if layer else y
        last = compose.take_run(self, y, chunk.axis, y.shape[chunk.axis] - 1, 1)
        self._keep(name, "held", held, last, np.array(first, held.dtype), held.shape)
        return y, last

    def from_first_call(self, name: str, x: Tensor) -> Tensor:
        """Return the value that x has in a stream's first call."""
        kept = x.like(x.shape)
        y = self._first_or_later(name, x, kept)
        self._keep(name, "first", kept, y, np.array(x.zero_point, x.dtype), x.shape)
        return y

    def slide(
        self,
        name: str,
        chunk: Chunk,
        span: int = 1,
        stride: int = 1,
        *,
        filled: bool = True,
        tile: int = 1,
    ) -> Windows:
        """Join a chunk to its context, for windows of `span` steps, and apply its pending padding.

        Cropping is done by stretching the window: back over steps that are skipped, and forward
        over those that are held back. It reaches at least one stride, so it never jumps past the
        end of a chunk.

        Args:
            filled: whether the padding at the start is in the result, or is left to the layer.
            tile: each call starts from a window whose number in the long call is a multiple of it.
        """
        axis, skipped, held = chunk.axis, max(-chunk.pad_before, 0), max(-chunk.pad_after, 0)
        gap = max(stride - skipped - span - held, 0)
        first, skipped = max(chunk.pad_before, 0) + gap, skipped + gap
        reach = skipped + span + held
        if (first, reach) == (0, 1):
            return Windows(chunk.x, chunk.count)
        tile = tile if first < reach else 1
        label, causal = f"{name}.context", (stride, tile, first) == (1, 1, reach - 1)
        kept = first if causal else maybe_empty(dims.Symbol(f"{label}[{axis}]"))
        earlier = context = chunk.x.like(with_axis(chunk.x.shape, axis, kept))
        if chunk.replicates and chunk.pad_before > 0:
            if first >= reach:
                raise UnsupportedError(
                    f"layer {chunk.replicates!r} repeats the first step, which streams only as the "
                    "padding of a longer window. Give the whole sequence to session.run"
                )
            edge = compose.take_run(self, chunk.x, axis, 0, 1)
            earlier = self._first_or_later(label, edge, context)
        joined = self.one(Concat(axis=axis), earlier, chunk.x, name=label)
        number = dims.maximum((kept + chunk.count - reach) // stride + 1, 0)
        used = number // tile * tile * stride
        rest = compose.take_run(self, joined, axis, used, kept + chunk.count - used)
        first_shape = with_axis(context.shape, axis, first)
        self._keep(name, "context", context, rest, np.array(chunk.fill_value), first_shape, axis)

        width = number * stride + (span - stride) * (1 if causal else dims.minimum(number, 1))
        padding = 0 if filled else dims.maximum(self._padding_left(name, first, used) - skipped, 0)
        x = compose.take_run(
            self, joined, axis, skipped + padding, dims.maximum(width - padding, 0)
        )
        return Windows(x, number, padding, dims.maximum(kept - reach + 1, 0) if tile > 1 else 0)

    def _first_or_later(self, name: str, first: Tensor, later: Tensor) -> Tensor:
        """Return one value in a stream's first call, and another in all later calls."""
        started = Tensor((1,), FLOAT32)
        self._keep(name, "started", started, Tensor.of([1.0]), np.zeros((), FLOAT32), (1,))
        return select(self, compose.apply(self, "greater", started, 0), later, first)

    def _padding_left(self, name: str, first: int, used: Dim) -> Dim:
        """Count down the padding in a context. Shapes depend on it, so it is kept as a length."""
        left = maybe_empty(dims.Symbol(f"{name}.padding[0]"))
        marks = Tensor((left,), INT8)
        rest = compose.take_run(self, marks, 0, 0, dims.maximum(left - used, 0))
        self._keep(name, "padding", marks, rest, np.zeros((), INT8), (first,))
        return left

    def _keep(
        self,
        name: str,
        role: Role,
        read: Tensor,
        written: Tensor,
        fill: Array,
        shape: Shape,
        axis: int | None = None,
    ) -> None:
        label = f"{name}.{role}"
        self.variables.append(Context(label, read, written, fill, shape, name, role, axis))
