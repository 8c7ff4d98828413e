"""One recipe for each kind of recurrent cell: all that the quantizer needs to know about it.

Outside this folder, the quantizer never asks whether a layer is an LSTM, a GRU or a simple RNN.
"""

from ...graph import Node
from ...graph.layers import Gru, Lstm, Recurrent
from .decomposed import DecomposedLstmRecipe, GruRecipe, RnnRecipe
from .fused_lstm import DEFAULT_C, LARGEST_CELL, UINT8_C, UINT8_H, FusedLstmRecipe
from .recipe import Recipe


def recipe_of(node: Node) -> Recipe | None:
    """The recipe for a recurrent layer, and None for any other."""
    layer = node.layer
    if isinstance(layer, Lstm):
        fused = FusedLstmRecipe(layer)
        return fused if fused.has_its_activations else DecomposedLstmRecipe(layer)
    if isinstance(layer, Gru):
        return GruRecipe(layer)
    return RnnRecipe(layer) if isinstance(layer, Recurrent) else None


__all__ = ["DEFAULT_C", "LARGEST_CELL", "UINT8_C", "UINT8_H", "Recipe", "recipe_of"]
