"""Where LiteRT's own kernels, before 2.5, overwrite a tensor that another operator still needs.

A reshape shares its input's buffer, and an arithmetic operator works in place if it is the only
reader of its input and the buffer's first owner has only one reader too. LiteRT does not count the
readers of the tensors in between. So in `y = a + b`, `z = reshape(y) * c`, where `y` took over the
buffer of `a`, the product lands on top of `y`, whatever else reads it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

_VIEWS = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "BITCAST")
_IN_PLACE = ("ADD", "SUB", "MUL", "DIV", "SOFTMAX", "DYNAMIC_UPDATE_SLICE")


class OperatorUse(NamedTuple):
    """An operator's name and its tensors, which may be any hashable values."""

    name: str
    inputs: Sequence[Hashable]
    outputs: Sequence[Hashable]


def unsafe_views(steps: Sequence[OperatorUse]) -> Iterator[int]:
    """The positions of the views through which LiteRT may overwrite a live tensor."""
    readers = defaultdict(list)
    for step in steps:
        for x in step.inputs:
            readers[x].append(step)
    borrowed = {y for step in steps if step.name in _VIEWS + _IN_PLACE for y in step.outputs}

    def overwritten(x: Hashable) -> bool:
        for _ in steps:
            if len(readers[x]) != 1 or readers[x][0].name not in _VIEWS:
                break
            x = readers[x][0].outputs[0]
        return len(readers[x]) == 1 and readers[x][0].name in _IN_PLACE

    for position, (name, inputs, outputs) in enumerate(steps):
        shared = name in _VIEWS and inputs[0] in borrowed and len(readers[inputs[0]]) > 1
        if shared and overwritten(outputs[0]):
            yield position
