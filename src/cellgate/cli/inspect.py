"""`cellgate inspect` and `cellgate backends`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

from ..api import session
from ..api.model import Model
from ..formats.tflite.read import reader
from ..formats.tflite.read.litert_faults import litert_operator_faults
from ..formats.tflite.write import writer
from ..graph import Node
from ..graph.layers import Convert, Lstm, Recurrent, Softmax, Weighted
from ..lowering.lstm_faults import litert_faults, starts_wrong
from . import arguments
from .terminal import shape_text, show, show_table

_RUNTIMES: dict[Literal["litert", "micro"], str] = {"litert": "LiteRT", "micro": "TFLite Micro"}


def inspect(
    model: arguments.ModelPath,
    fixed: arguments.Fixed = None,
    free: arguments.Free = None,
    signature: arguments.Signature = None,
) -> None:
    """Show a model's inputs, outputs and layers, and where other runtimes will go wrong."""
    loaded = arguments.open_model(model, fixed, free, signature)
    show_table(
        ("", "name", "type", "shape", "scale", "zero point"),
        (
            (
                role,
                t.name,
                t.dtype,
                shape_text(t.shape),
                *((f"{t.scale:.8g}", t.zero_point) if t.scale else ("", "")),
            )
            for role, tensors in (("input", loaded.inputs), ("output", loaded.outputs))
            for t in tensors
        ),
    )
    show()
    show_table(
        ("layer", "kind", "type", "output", "weight bytes", "details"),
        (
            (
                n.name,
                n.kind,
                n.dtype,
                shape_text(n.outputs[0].shape),
                _bytes(n) or "",
                ", ".join(_details(n)),
            )
            for n in loaded.layers
        ),
    )
    count, size = len(loaded.layers), sum(map(_bytes, loaded.layers))
    show(f"{count} layer{'s' * (count != 1)}, {size:,} bytes of weights")
    show()
    data = model.read_bytes()
    faults = list(_faults(loaded, data, signature)) if reader.is_foreign(data) else []
    for heading, fault in faults:
        show(f"{heading}: {fault}")
    for target, runtime in _RUNTIMES.items():
        objections = writer.objections(loaded.graph, target)
        new = [text for text in objections if not any(fault in text for _, fault in faults)]
        if not objections:
            show(f"{runtime} can run this model as `save` writes it")
            continue
        show(f"{runtime} cannot run this model correctly{':' if new else ', as said above'}")
        for objection in new:
            show(f"  {objection}")


def _faults(model: Model, data: bytes, signature: str | None) -> Iterator[tuple[str, str]]:
    """Where other runtimes go wrong on the operators that a model was read from."""
    for operator, fault in litert_operator_faults(data, signature):
        yield f"warning: LiteRT gives wrong results for {operator}", fault
    for node in model.layers:
        wrong = f"warning: LiteRT gives wrong results for layer {node.name!r}"
        if isinstance(node.layer, Convert) and node.layer.implied:
            yield wrong, "it moves integers from one scale to another without rescaling them"
        if not isinstance(node.layer, Lstm):
            continue
        yield from ((wrong, fault) for fault in litert_faults(node.layer))
        if starts_wrong(node):
            yield wrong, "it starts the state at the byte 0, which means -1; set it to 128 first"
        for fault in node.layer.micro_problems(node.operands[0]):
            yield f"note: layer {node.name!r} as this file has it", fault


def backends() -> None:
    """Show which backends this machine has, and why the others are missing."""
    found = session.backends().values()
    show_table(
        ("backend", "available", ""), ((b.name, "yes" if b else "no", b.detail) for b in found)
    )


def _bytes(node: Node) -> int:
    tensors = (*(tensor for _, tensor in node.layer.parameters()), *node.operands)
    return sum(tensor.data.nbytes for tensor in tensors if tensor.data is not None)


def _details(node: Node) -> Iterator[str]:
    layer = node.layer
    if function := getattr(layer, "function", None):
        yield function
    if isinstance(layer, Softmax) and layer.log:
        yield "log"
    weights = None
    if isinstance(layer, Weighted):
        weights = layer.weights
    if isinstance(layer, Recurrent):
        weights = next(iter(layer.gates.values())).input
        yield f"{layer.input_size} inputs, {layer.cells} cells"
        flags: dict[str, object] = {
            "backward": layer.reverse,
            "masked": layer.operands(node.inputs)[-1],
        }
        if isinstance(layer, Lstm):
            flags |= {
                "CIFG": not layer.input_gate,
                "peephole": layer.forget_gate.peephole,
                "layer norm": layer.forget_gate.norm,
                f"projection to {layer.output_size}": layer.projection,
                f"cell clip {layer.cell_clip:g}": layer.cell_clip > 0,
            }
        yield from (name for name, on in flags.items() if on)
    if weights and weights.dtype != node.dtype:
        yield f"{weights.dtype} weights"
