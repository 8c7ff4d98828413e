"""Runs the recurrent layers of a PyTorch module in cellgate, and the rest in PyTorch."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any, TypeVar

from ..errors import UnsupportedError, needing_package
from ..graph import Graph
from ..graph.layers import Match
from ..session.runner import Runner

with needing_package("torch"):
    import torch
    from torch import nn

    from ..formats.torch.copies import inference_copy

    # Modules that `torch.save` wrote refer to these two by name, in this package.
    from .engine import Engine as _Engine
    from .layers import ACCELERATED, accelerated
    from .layers import blank as _blank  # noqa: F401

__all__ = ["accelerate"]

M = TypeVar("M", bound=nn.Module)


def accelerate(
    module: M,
    *,
    backend: str | Sequence[str] | None = None,
    device: str | int | None = None,
    threads: int | None = None,
    raw: bool = False,
    match: Match = None,
    float16: bool = False,
) -> M:
    """A frozen copy in eval mode whose LSTM, GRU and RNN layers and cells run in cellgate.

    The layers keep their attributes, parameters and call signatures, and follow any change to
    their weights. The options are those of `Session`; by default there are no more threads than
    PyTorch may use. CUDA tensors of float32, float16 or bfloat16 go to the cuda backend, or to
    cuDNN for a shape at which that is faster. A call that needs what only PyTorch can do
    (gradients, dropout, tracing, another device or type) is left to PyTorch.
    """
    options: dict[str, Any] = {
        "backend": backend, "device": device, "threads": threads,
        "raw": raw, "match": match, "float16": float16,
    }  # fmt: skip
    Runner(Graph((), (), (), ()), **options)  # a wrong option is an error now
    if isinstance(module, torch.jit.ScriptModule):
        raise UnsupportedError(
            "the layers of a TorchScript module cannot be replaced: pass the module that it was "
            "made from, or use cellgate.from_torch"
        )
    copy = inference_copy(module).requires_grad_(False)
    layers = [layer for layer in copy.modules() if isinstance(layer, tuple(ACCELERATED))]
    if not layers:
        message = f"{type(module).__name__} has no float torch.nn recurrent layer to accelerate"
        warnings.warn(message, stacklevel=2)
    for layer in layers:
        if isinstance(layer, nn.RNNBase):
            layer.flatten_parameters()  # as cuDNN wants them; copying has taken them apart
        original: type = type(layer)
        layer.__class__ = accelerated(original)
        vars(layer)["_engine"] = _Engine(options)
    return copy
