"""The translations of ONNX operators, by family. Importing a module registers its operators."""

from . import (  # noqa: F401
    activations,
    branches,
    contrib_ops,
    convolutions,
    creation,
    dynamic_quantization,
    grid_sample,
    indexing,
    loops,
    movement,
    norms,
    pointwise,
    pools,
    products,
    quantized,
    recurrent,
    reductions,
    resize,
    sequences,
    signals,
)
