"""`Loop` and `Scan`. Both become our `Scan`, unless the shapes change from trip to trip."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .... import limits
from ....errors import ModelError, UnsupportedError
from ....graph import DType, Tensor, compose
from ....graph.compose import apply, axis_of
from ....graph.tensor import BOOL, INT64
from ....ops.control_flow.sequence_loop import SequenceLoop
from ....ops.control_flow.trip import Trip, scalar
from ....ops.control_flow.while_loop import WhileLoop
from ..builder import OnnxBuilder, names_read
from ..protos import GraphProto, text
from ..registry import Ints, Operand, only_tensors, operator

_CONTROL_VALUES = 3  # values of a `_Loop` that come before the model's
_TRUE = Tensor.of(True)


def _translate(
    trip: Trip[OnnxBuilder], body: GraphProto, inputs: Sequence[Operand]
) -> list[Operand]:
    """Translate the body into the trip's own graph, and return its outputs."""
    around = trip.outer.namespace.values
    names = sorted(name for name in map(text, names_read(body)) if name in around)
    trip.builder.namespace.values.update({name: trip.invariant(around[name]) for name in names})
    return _run(trip.builder, body, inputs)


def _run(b: OnnxBuilder, body: GraphProto, inputs: Sequence[Operand]) -> list[Operand]:
    return b.run(body, {text(x.name): value for x, value in zip(body.input, inputs, strict=True)})


def _tensors(values: Sequence[Operand]) -> list[Tensor]:
    return only_tensors(values, "an output of the body")


@operator("Scan")
def scan(
    b: OnnxBuilder,
    first: Tensor | None,
    *rest: Tensor,
    body: GraphProto,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> tuple[Tensor, ...]:
    if first is None or b.opset < 9:
        raise UnsupportedError("its form with a batch axis, from opset 8, is not supported")
    inputs = (first, *rest)
    carried = len(inputs) - num_scan_inputs
    if not 0 <= carried < len(inputs) == len(body.input) or len(body.output) < carried:
        raise ModelError("its inputs do not fit its body")
    sequences = [
        compose.move_axis(b, _flipped_if(b, x, axis, backwards), axis, 0)
        for x, axis, backwards in _with_axes_and_directions(
            inputs[carried:], scan_input_axes, scan_input_directions
        )
    ]
    trip = Trip(b, b.inner())
    loop = SequenceLoop(trip, inputs[:carried], sequences)
    outputs = loop.finish(_tensors(_translate(trip, body, [*loop.state, *loop.items])))
    stacks = _with_axes_and_directions(outputs[carried:], scan_output_axes, scan_output_directions)
    return *outputs[:carried], *(
        compose.move_axis(b, _flipped_if(b, y, 0, backwards), 0, axis)
        for y, axis, backwards in stacks
    )


def _with_axes_and_directions(
    tensors: Sequence[Tensor], axes: Ints, directions: Ints
) -> list[tuple[Tensor, int, int]]:
    if not {len(axes), len(directions)} <= {0, len(tensors)}:
        raise ModelError(f"its axes and directions do not fit {len(tensors)} sequences")
    usual = [0] * len(tensors)
    return list(zip(tensors, axes or usual, directions or usual, strict=True))


def _flipped_if(b: OnnxBuilder, x: Tensor, axis: int, backwards: int) -> Tensor:
    return compose.flip(b, x, axis_of(axis, x.rank)) if backwards else x


@operator("Loop")
def loop(
    b: OnnxBuilder,
    trips: Tensor | None = None,
    going: Tensor | None = None,
    *values: Operand,
    body: GraphProto,
) -> tuple[Operand, ...]:
    """The body takes (trip, condition, *values) and gives (condition, *values, *items)."""
    if len(body.input) != len(values) + 2 or len(body.output) <= len(values):
        raise ModelError("its inputs do not fit its body")
    if trips and not b.depth:
        b.dim(trips, "the number of trips")  # measures it, if it depends on data
    return tuple(_Loop(b, body, trips, going, values).outputs()[_CONTROL_VALUES:])


class _Loop(WhileLoop[OnnxBuilder]):
    """Its first values are the iteration number, the trip count and the condition.

    The standard ignores the body's condition if the node has no initial one. ONNX Runtime obeys it
    even then, and so do we, because ONNX Script writes a `for` loop with a `break` in that form.
    """

    def __init__(
        self,
        b: OnnxBuilder,
        body: GraphProto,
        trips: Tensor | None,
        going: Tensor | None,
        values: Sequence[Operand],
    ) -> None:
        self.body, self.counted = body, trips is not None
        own = [
            Tensor.of(0),
            _as_scalar(b, trips or Tensor.of(0), INT64),
            _as_scalar(b, going or _TRUE, BOOL),
        ]
        constant = {
            1,
            *(_CONTROL_VALUES + k for k in _invariant_positions(body)),
        }
        super().__init__(b, [*own, *values], constant)

    def new_builder(self) -> OnnxBuilder:
        return self.outer.inner()

    def test(self, builder: OnnxBuilder, values: Sequence[Any]) -> Tensor:
        trip, trips, going = values[:_CONTROL_VALUES]
        return (
            apply(builder, "and", apply(builder, "less", trip, trips), going)
            if self.counted
            else going
        )

    def step(self, trip: Trip[OnnxBuilder], values: Sequence[Any]) -> list[Operand]:
        results = _translate(trip, self.body, [values[0], _TRUE, *values[_CONTROL_VALUES:]])
        return self._advanced(trip.builder, values, results)

    def _advanced(
        self, b: OnnxBuilder, values: Sequence[Any], results: Sequence[Operand]
    ) -> list[Operand]:
        condition, *rest = results
        going = _as_scalar(b, _tensors([condition])[0], BOOL)
        _tensors(rest[len(values) - _CONTROL_VALUES :])
        return [apply(b, "add", values[0], 1), values[1], going, *rest]

    def unrolled(self) -> list[Operand]:
        b, values, rows = self.outer, self.values, list[list[Tensor]]()
        most = scalar(b, values[1]) if self.counted else None
        while b.integer(self.test(b, values), "its number of trips"):
            if len(rows) == limits.UNROLLED_TRIPS:
                raise ModelError(f"the loop makes more than {len(rows):,} trips, the limit")
            before = b.context.nodes
            results = _run(b, self.body, [values[0], _TRUE, *values[_CONTROL_VALUES:]])
            results = self._advanced(b, values, results)
            if isinstance(most, int) and most <= limits.UNROLLED_TRIPS and scalar(b, results[2]):
                b.context.expect((b.context.nodes - before) * (most - len(rows) - 1))
            rows.append(_tensors(results[len(values) :]))
            values = results[: len(values)]
        return [*values, *(compose.stack(b, items, 0) for items in zip(*rows, strict=True))]


def _as_scalar(b: OnnxBuilder, x: Tensor, dtype: DType) -> Tensor:
    if x.size != 1 or x.dtype.kind == "f":
        raise ModelError(f"a number of trips or a condition cannot be {x.dtype} {list(x.shape)}")
    return compose.reshape(b, b.convert(x, dtype), ())


def _invariant_positions(body: GraphProto) -> set[int]:
    """The positions of the loop-carried values that the body passes on unchanged."""
    origins: dict[str, str] = {}
    for node in body.node:
        if node.op_type == "Identity" and len(node.input) == len(node.output) == 1:
            origins[node.output[0]] = origins.get(node.input[0], node.input[0])
    pairs = enumerate(zip(body.input[2:], body.output[1:], strict=False))
    return {k for k, (x, y) in pairs if origins.get(y.name, y.name) == x.name}
