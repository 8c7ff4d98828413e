"""The integer LSTMs that LiteRT gets wrong. Only `match="litert"` reproduces its faults."""

from __future__ import annotations

from collections.abc import Iterator

from ..graph import Node
from ..graph.layers import Lstm

_LITERT_CELL_EXPONENTS = range(-15, -8)


def litert_faults(layer: Lstm) -> Iterator[str]:
    """Why LiteRT's results for an int8 layer are wrong."""
    scales = layer.scales
    if scales is None or layer.decomposed:
        return
    if short_peephole(layer):
        yield "it applies the peephole to only as many cells as there are outputs"
    if layer.forget_gate.peephole and layer.output_size > layer.cells:
        yield "its peephole runs past the end of the cell state"
    if layer.projection and scales.hidden.zero_point:
        yield "it reverses the sign of the hidden zero point before the projection"
    if layer.projection and layer.projection_clip and scales.state.zero_point:
        yield "its projection clip ignores the zero point"
    if layer.cell_exponent not in _LITERT_CELL_EXPONENTS:
        yield f"it has no tanh for a cell scale of 2**{layer.cell_exponent}"
    if scales.output != scales.state or not (layer.projection or scales.hidden == scales.state):
        yield "it takes the state, hidden and output scales to be equal, and they are not"


def starts_wrong(node: Node) -> bool:
    """Whether LiteRT starts a uint8 layer's h at the byte 0, not at its zero point."""
    layer = node.layer
    return (
        isinstance(layer, Lstm) and layer.litert_starts_at_0 and not layer.operands(node.inputs)[0]
    )


def needs_reference(layer: Lstm) -> bool:
    """Whether the layer is to reproduce a fault that only the reference backend has."""
    return (
        bool(layer.scales)
        and not layer.decomposed
        and layer.match == "litert"
        and (short_peephole(layer) or stale_tanh(layer))
    )


def stale_tanh(layer: Lstm) -> bool:
    """Whether to reproduce what LiteRT does at a cell scale for which it has no tanh.

    With coupled gates it reads memory that it never wrote, so there is nothing to match.
    """
    lacking = layer.cell_exponent not in _LITERT_CELL_EXPONENTS
    return layer.match == "litert" and lacking and layer.input_gate is not None


def short_peephole(layer: Lstm) -> bool:
    """Whether LiteRT's peephole, which covers as many cells as there are outputs, misses some."""
    return layer.forget_gate.peephole is not None and layer.output_size < layer.cells
