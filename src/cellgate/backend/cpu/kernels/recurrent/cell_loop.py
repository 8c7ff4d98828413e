"""A loop whose body is one recurrent layer, as a single call of the recurrent kernel.

Such a loop remains where the state is wanted after every trip, as when `run_many` returns a
carried output for each chunk. A recurrent layer gives only its final state, but its kernel can
store the others too, and then it multiplies the inputs of many trips at once.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from .....graph import Node, Tensor, dims
from .....graph.layers import Recurrent, Reshape
from .....graph.scan import Scan
from ....kernels.kernel import Argument, Call, Operation, Part
from ..matmul.gemm_selection import Target
from .operation import RecurrentOperation


class _Match(NamedTuple):
    cell: Node
    layer: Recurrent
    carried: list[int]  # which carried value each state of the layer is
    results: list[int]  # which output of the layer each stacked result is


def _matched(scan: Scan) -> _Match | None:
    body = scan.body
    nodes = [node for node in body.nodes if not isinstance(node.layer, Reshape)]
    if len(nodes) != 1 or scan.conditional or scan.sequences != 1:
        return None
    (cell,), layer = nodes, nodes[0].layer
    if not isinstance(layer, Recurrent) or layer.reverse:
        return None

    def unreshaped(x: Tensor) -> Tensor:
        node = body.producers.get(x)
        return unreshaped(node.operands[0]) if node and node is not cell else x

    x, (*states, valid) = cell.operands[0], layer.operands(cell.inputs)
    if valid or not (layer.time_major or 1 in (layer.batch(x), layer.steps(x))):
        return None  # the rows of consecutive trips would not make up one time-major sequence
    starts, (*ends,) = body.inputs[: scan.carried], map(unreshaped, body.outputs)
    read, results = [state and unreshaped(state) for state in states], ends[scan.carried :]
    if unreshaped(x) is not body.inputs[scan.carried] or {*read} != {*starts}:
        return None
    carried = [starts.index(state) for state in read]
    if [ends[i] for i in carried] != list(cell.outputs[1:]):
        return None
    if len({*results} & {*cell.outputs}) < len(results):
        return None
    return _Match(cell, layer, carried, [cell.outputs.index(y) for y in results])


def suits(node: Node) -> bool:
    return isinstance(node.layer, Scan) and _matched(node.layer) is not None


class CellLoop(Operation):
    def __init__(self, node: Node, target: Target) -> None:
        self._recurrent = RecurrentOperation(_as_sequence(node)[1], target, history=True)
        self.kernels = self._recurrent.kernels

    def calls(self, node: Node) -> list[Call]:
        (cell, layer, carried, results), sequence = _as_sequence(node)
        stacks = dict(zip(results, node.outputs[len(carried) :], strict=True))
        args: dict[str, Argument] = {"x": node.operands[len(carried)], "y": stacks.get(0)}
        args["period"] = dims.known(layer.steps(cell.operands[0]))
        for n, (name, i) in enumerate(zip(layer.state_names, carried, strict=True), 1):
            args[f"{name} in"], args[f"{name} out"] = node.operands[i], node.outputs[i]
            args[f"{name} history"] = stacks.get(n)
        calls = self._recurrent.calls_into(sequence, Part(sequence.outputs[0], 0))
        return [dataclasses.replace(call, args={**call.args, **args}) for call in calls]


def _as_sequence(node: Node) -> tuple[_Match, Node]:
    """The loop's layer, and a node that runs it on the steps of all the trips."""
    scan = node.layer
    assert isinstance(scan, Scan)
    match = _matched(scan)
    assert match
    layer, x = match.layer, match.cell.operands[0]
    steps = x.like((scan.steps * layer.steps(x), layer.batch(x), layer.input_size))
    layer, inputs = layer.replace(time_major=True), (steps, *match.cell.inputs[1:])
    return match, Node(node.name, layer, inputs, layer.outputs(*inputs))
