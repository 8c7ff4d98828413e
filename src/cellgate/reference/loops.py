"""Runs a loop's body step by step."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ..errors import InputError
from ..graph import Array, Graph, Node, Tensor
from ..graph.scan import Scan


def run(
    node: Node,
    arrays: Sequence[Array],
    run_body: Callable[[Graph, Mapping[Tensor, Array]], Mapping[Tensor, Array]],
) -> list[Array]:
    """The final states, and then the stacked outputs. Steps that never ran are zeros."""
    scan = node.layer
    assert isinstance(scan, Scan)
    assert isinstance(scan.steps, int)
    body, (state, sequences, wholes) = scan.body, scan.groups(arrays)
    stacks = [np.zeros(y.sizes, y.dtype) for y in node.outputs[scan.carried :]]
    for step in range(scan.steps):
        if scan.conditional and not state[0].item():
            break
        given = (*state, *(x[step, ...] for x in sequences), *wholes)
        values = run_body(body, dict(zip(body.inputs, given, strict=True)))
        state = [values[y] for y in body.outputs[: scan.carried]]
        for stack, y in zip(stacks, body.outputs[scan.carried :], strict=True):
            stack[step] = values[y]
    if scan.conditional and state[0].item():
        raise InputError(f"layer {node.name!r}: the loop has reached the limit on its trips")
    return [*state, *stacks]
