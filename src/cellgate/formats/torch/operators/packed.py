"""Packed sequences, which the graph holds as padded tensors with their lengths."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ....errors import UnsupportedError
from ....graph import Dim
from ....ops import activations, elementwise
from ....ops.pytrees import tree_leaves, tree_map
from ....ops.values import Value, apply, where
from ....ops.windows import pad

ON_PACKED = "it is applied to the data of a packed sequence"


_BY_ROW = {
    *elementwise.ELEMENTWISE,
    *activations.ACTIVATIONS,
    *("sub", "mul", "div", "neg", "clamp", "leaky_relu", "gelu", "hardtanh", "dropout"),
    *("linear", "embedding", "layer_norm", "contiguous", "clone", "detach"),
}


_ALONG_ROWS = {"cat", "softmax", "log_softmax"}


@dataclass(frozen=True)
class PaddedSequence:
    """The graph's counterpart of the `data` or the `batch_sizes` of a `PackedSequence`."""

    padded: Value  # [steps, batch, ...]
    lengths: Value  # [batch]
    is_data: bool = True

    def filled(self, fill: Any) -> Value:
        """The padded data, with `fill` after the end of each row."""
        y = self.padded
        live = apply("less", y.arange(y.shape[0]).unsqueeze(1), self.lengths)
        return where(live.unsqueeze(*range(2, y.rank)), y, y.lift(fill).cast(y.dtype))


def _pack(x: Value, lengths: Value, batch_first: bool) -> tuple[PaddedSequence, PaddedSequence]:
    packed = PaddedSequence(x.swap_axes(0, 1) if batch_first else x, lengths)
    return packed, dataclasses.replace(packed, is_data=False)


def _unpack(
    x: PaddedSequence, _: PaddedSequence, batch_first: bool, fill: float, steps: Dim
) -> list[Value]:
    y = x.padded.take_range(0, None, steps)
    y = pad(y, {0: (0, steps - y.shape[0])})
    y = PaddedSequence(y, x.lengths).filled(fill)
    return [y.swap_axes(0, 1) if batch_first else y, x.lengths]


def by_row(name: str, function: Callable[..., Value], *given: Any, **named: Any) -> PaddedSequence:
    """Apply a row-wise function of packed data to all the padded rows instead."""
    operands = tree_leaves((given, named))
    first, *rest = (x for x in operands if isinstance(x, PaddedSequence))
    (steps, batch, *width), lengths = first.padded.shape, first.lengths
    axis = named.get("dim", given[1] if given[1:] else 0) if name in _ALONG_ROWS else 1
    if (
        not (name in _BY_ROW or (name in _ALONG_ROWS and axis % (1 + len(width))))
        or not all(x.is_data and x.lengths.tensor is lengths.tensor for x in (first, *rest))
        or any(
            isinstance(x, Value) and x.tensor.data is None and x.rank > len(width) for x in operands
        )
    ):
        raise UnsupportedError(ON_PACKED)

    def rows(x: Any) -> Any:
        if not isinstance(x, PaddedSequence):
            return x
        return (x.filled(0) if name == "embedding" else x.padded).merge(0, 1)

    args, options = tree_map(rows, (given, named))
    y = function(*args, **options)
    if y.rank > 1 + len(width) + (name == "embedding") or y.shape[0] != steps * batch:
        raise UnsupportedError(ON_PACKED)
    return PaddedSequence(y.reshape((steps, batch, *y.shape[1:])), lengths)


PACKING: dict[str, Callable[..., Any]] = {
    "_pack_padded_sequence": _pack,
    "_pad_packed_sequence": _unpack,
}
