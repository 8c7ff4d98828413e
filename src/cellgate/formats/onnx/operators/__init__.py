"""The translations of ONNX operators, by family. Importing one enters it in the table."""

from . import (
    branches,
    creation,
    indexing,
    movement,
    norms,
    pointwise,
    products,
    quantized,
    recurrent,
    reductions,
    windows,
)

__all__ = [
    "branches",
    "creation",
    "indexing",
    "movement",
    "norms",
    "pointwise",
    "products",
    "quantized",
    "recurrent",
    "reductions",
    "windows",
]
