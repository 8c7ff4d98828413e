"""Finds the operators in a file that LiteRT computes wrongly, for `cellgate inspect`."""

from __future__ import annotations

from collections.abc import Iterator

from ..file import schema
from ..file.decoded import File, quantization_of
from ..file.in_place import OperatorUse, unsafe_views


def litert_operator_faults(data: bytes, signature: str | None = None) -> Iterator[tuple[str, str]]:
    """Yield a label for each such operator, and a description of what goes wrong."""
    file = File(data)
    main = file.subgraph(file.signature(signature).subgraph)
    steps = [OperatorUse(file.name(o), o.inputs, o.outputs) for o in main.operators]
    for position, operator in enumerate(main.operators):
        name = steps[position].name
        bidirectional = name == "BIDIRECTIONAL_SEQUENCE_LSTM"
        batch_major = bidirectional and not file.options(operator)["time_major"]
        if batch_major and _has_rows(main.tensors[operator.inputs[0]]):
            yield f"operator {position} ({name})", "every row of a batch but the first is wrong"
        if name == "NEG" and not _negates_exactly(
            main.tensors[operator.inputs[0]], main.tensors[operator.outputs[0]]
        ):
            yield f"operator {position} ({name})", "it negates the integers without rescaling them"
    for position in unsafe_views(steps):
        yield (
            f"operator {position} ({steps[position].name})",
            "before version 2.5, it may overwrite this operator's input while another needs it",
        )


def _negates_exactly(x: schema.Tensor, y: schema.Tensor) -> bool:
    """Whether negating the integers of x, without rescaling, gives those that y should hold."""
    a, b = quantization_of(x), quantization_of(y)
    return not (a and b) or (a.scale, a.zero_point) == (b.scale, -b.zero_point)


def _has_rows(x: schema.Tensor) -> bool:
    """Whether the first axis is free, or longer than 1."""
    return any(shape and shape[0] != 1 for shape in (x.shape, x.shape_signature))
