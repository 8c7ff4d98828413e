"""The output lengths of `pad_packed_sequence` without `total_length`.

PyTorch then pads to the longest row, whereas a graph pads to the input's length. The difference may
change nothing, or only lengthen an output, which is then cut. Where it changes values, as in a mean
over time, the graph refuses a batch in which no row has full length.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ...graph import dims
from ...graph.layers import Measure
from ...ops.values import Value
from .invocation import leaves
from .operators.packed import PaddedSequence

_NEEDS_FULL_ROW = "pad_packed_sequence without total_length needs a row of full length"


class _LongerPadding(TorchFunctionMode):
    """Makes `pad_packed_sequence` pad by one more step, to show what depends on the padding."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ == "_pad_packed_sequence":
            args = (*args[:-1], args[-1] + 1)
        return func(*args, **(kwargs or {}))


def to_longest_row(
    outputs: Mapping[str, Value],
    sequences: Sequence[PaddedSequence],
    run: Callable[[TorchFunctionMode | None], Any],
) -> dict[str, Value]:
    """The outputs with PyTorch's lengths. `run` calls the module on its example, under a mode."""
    if not sequences:
        return dict(outputs)
    try:
        usual, longer = (list(leaves(run(mode)).values()) for mode in (None, _LongerPadding()))
    except (RuntimeError, IndexError):
        return dict(outputs)  # PyTorch, too, needs the two lengths to agree
    grown = [_grown_axes(*pair) for pair in zip(usual, longer, strict=True)]
    by_steps = {packed.padded.shape[0]: packed.lengths for packed in sequences}
    clear = all(by_steps[p.padded.shape[0]].tensor is p.lengths.tensor for p in sequences)
    cuts = [(name, axis) for name, axes in zip(outputs, grown, strict=True) for axis in axes or ()]
    if None in grown or not all(clear and outputs[n].shape[i] in by_steps for n, i in cuts):
        return _with_a_full_row(outputs, sequences)
    longest = {n: _longest(lengths) for n, lengths in by_steps.items()}
    trimmed = dict(outputs)
    for name, axis in cuts:
        n = outputs[name].shape[axis]
        trimmed[name] = trimmed[name].take_run(axis, 0, dims.minimum(n, longest[n]))
    return trimmed


def _grown_axes(usual: Any, longer: Any) -> list[int] | None:
    """The axes of a result that more padding lengthens, or None if it changes any value."""
    if not torch.is_tensor(usual):
        return [] if usual == longer else None
    if not torch.allclose(usual, longer[tuple(map(slice, usual.shape))], atol=1e-6, equal_nan=True):
        return None
    return [axis for axis, n in enumerate(usual.shape) if n != longer.shape[axis]]


def _longest(lengths: Value) -> dims.Dim:
    """A new symbol for the length of the longest row, which is measured on each call."""
    length = lengths.builder.symbol(f"longest row {len(lengths.builder.nodes)}")
    measure = Measure(length=length, trims=True)
    lengths.reduce("max", keep=True).through(measure, name="longest row")
    return length


def _with_a_full_row(
    outputs: Mapping[str, Value], sequences: Sequence[PaddedSequence]
) -> dict[str, Value]:
    """Guard each output by a gather whose index is valid only if some row has full length."""
    checked = dict(outputs)
    for packed in sequences:
        spare = -packed.lengths.reduce("max") + packed.padded.shape[0]
        for name, y in checked.items():
            checked[name] = y.unsqueeze(0).gather(0, spare, False, _NEEDS_FULL_ROW)
    return checked
