"""The operators of a file that LiteRT computes wrongly, although their layers are ordinary."""

from __future__ import annotations

from collections.abc import Iterator

from ..file import schema
from ..file.decoded import File, quantization_of
from ..file.in_place import OperatorUse, exposed_views


def litert_operator_faults(data: bytes, signature: str | None = None) -> Iterator[tuple[str, str]]:
    """Each such operator, and what goes wrong in it."""
    file = File(data)
    main = file.subgraph(file.signature(signature).subgraph)
    steps = [OperatorUse(file.name(o), o.inputs, o.outputs) for o in main.operators]
    for position, operator in enumerate(main.operators):
        name = steps[position].name
        bidirectional = name == "BIDIRECTIONAL_SEQUENCE_LSTM"
        batch_major = bidirectional and not file.options(operator)["time_major"]
        if batch_major and _has_rows(main.tensors[operator.inputs[0]]):
            yield f"operator {position} ({name})", "every row of a batch but the first is wrong"
        if name == "NEG" and not _mirrored(
            main.tensors[operator.inputs[0]], main.tensors[operator.outputs[0]]
        ):
            yield f"operator {position} ({name})", "it negates the integers without rescaling them"
    for position in exposed_views(steps):
        yield (
            f"operator {position} ({steps[position].name})",
            "its own kernels may overwrite this operator's input while another still needs it",
        )


def _mirrored(x: schema.Tensor, y: schema.Tensor) -> bool:
    """Whether negating the numbers that x stores gives those that y should store."""
    a, b = quantization_of(x), quantization_of(y)
    return not (a and b) or (a.scale, a.zero_point) == (b.scale, -b.zero_point)


def _has_rows(x: schema.Tensor) -> bool:
    """Whether the first axis is free, or longer than 1."""
    return any(shape and shape[0] != 1 for shape in (x.shape, x.shape_signature))
