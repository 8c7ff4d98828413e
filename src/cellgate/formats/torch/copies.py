"""Copies of a user's module and of its tensors, so that reading changes neither."""

from __future__ import annotations

import copy
import pickle
from typing import TypeVar

import torch
from torch import nn

from ...errors import InputError, UnsupportedError
from ...graph import Tensor
from ...ops.builders.precision import PrecisionBuilder
from ...ops.pytrees import tree_map

INT8_WEIGHTS = (
    "_cellgate_levels"  # the attribute of a dequantized parameter that has its int8 values
)
M = TypeVar("M", bound=nn.Module)


def inference_copy(module: M, share_parameters: bool = False) -> M:
    """A deep copy in eval mode."""
    if not isinstance(module, nn.Module):
        raise InputError(f"a torch.nn.Module is needed, not {type(module).__name__}")
    memo: dict[int, object] = {id(p): p for p in module.parameters() if share_parameters}
    # Results that a module kept (its last state, a normalized weight) cannot be copied as they are.
    attributes: list[object] = []
    tree_map(attributes.append, [vars(part) for part in module.modules()])
    for kept in attributes:
        if isinstance(kept, torch.Tensor) and not kept.is_leaf:
            memo[id(kept)] = kept.detach().clone()
    try:
        return copy.deepcopy(module, memo).eval()
    except (TypeError, RuntimeError, pickle.PickleError) as error:
        raise UnsupportedError(f"{type(module).__name__} cannot be copied: {error}") from error


def constant(x: torch.Tensor, builder: PrecisionBuilder | None = None) -> Tensor:
    """A tensor's current values as a constant. Every float becomes float32.

    With a `builder`, dequantized weights become int8 again, and float64 values are remembered.
    """
    if x.is_complex() or x.is_quantized or x.is_meta or x.layout != torch.strided:
        raise UnsupportedError(f"a {x.dtype} tensor of layout {x.layout} on {x.device}")
    if builder and isinstance(levels := getattr(x, INT8_WEIGHTS, None), Tensor):
        return levels
    if builder and x.dtype == torch.float64:
        return builder.literal(x.detach().cpu().resolve_neg().numpy())
    dtype = torch.float32 if x.is_floating_point() else x.dtype
    array = x.detach().to("cpu", dtype, copy=True).resolve_neg().numpy()
    array.flags.writeable = False
    return Tensor.of(array)
