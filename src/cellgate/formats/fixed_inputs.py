"""`load(fixed=...)`, which replaces some of a file's inputs by constants."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import InputError
from ..graph import Tensor, dims
from ..graph import layers as ly
from ..passes.folding import FoldingBuilder


def fixed_inputs(inputs: Sequence[Tensor], fixed: Mapping[str, Any]) -> dict[Tensor, Tensor]:
    """The constant that replaces each input that `fixed` names."""
    named, found = {x.name: x for x in inputs}, {}
    for name, value in fixed.items():
        if name not in named:
            raise InputError(f"cannot fix {name!r}: the model's inputs are {list(named)}")
        x = named[name]
        try:
            array = np.asarray(value)
        except (TypeError, ValueError) as error:
            raise InputError(f"cannot fix {name!r}: {error}") from None
        if array.dtype.kind not in "fiub":
            raise InputError(f"cannot fix {name!r}: {array.dtype} values are not numbers")
        if array.size == 1 and x.size == 1:
            array = array.reshape(x.sizes)
        if dims.shapes_differ(array.shape, x.shape):
            raise InputError(
                f"cannot fix {name!r}: shape {list(array.shape)} is not {list(x.shape)}"
            )
        if x.quantization and array.dtype.kind == "f":
            quantize = ly.Convert(dtype=x.dtype, output=x.quantization)
            found[x] = FoldingBuilder().one(quantize, Tensor.of(array), name=name)
            continue
        with np.errstate(all="ignore"):
            stored = array.astype(x.dtype)
        if x.dtype.kind != "f" and not np.array_equal(stored, array):
            raise InputError(f"cannot fix {name!r}: the values do not fit {x.dtype}")
        found[x] = Tensor.of(stored, x.quantization, name)
    return found
