"""`If`. Our graphs are flat, so the layers of both branches go into the same graph."""

from __future__ import annotations

import functools
import itertools
from operator import is_

import numpy as np

from ....errors import ModelError, UnsupportedError
from ....graph import Dim, Size, Tensor, compose, dims
from ....graph.compose import apply
from ....graph.layers import Choose, Require
from ....graph.tensor import BOOL
from ....ops.control_flow import selections
from ....ops.control_flow.branches import static_condition, taken_if
from ....ops.control_flow.trip import TensorList
from ..builder import OnnxBuilder
from ..protos import GraphProto
from ..registry import Operand, only_tensors, operator


@operator("If")
def branch(
    b: OnnxBuilder, condition: Tensor, *, then_branch: GraphProto, else_branch: GraphProto
) -> tuple[Operand, ...]:
    if condition.size != 1 or condition.dtype != BOOL:
        raise ModelError(f"the condition is {condition.dtype} {list(condition.shape)}, not a bool")
    if len(then_branch.output) != len(else_branch.output):
        raise ModelError("the branches differ in their number of outputs")
    test = static_condition(b, condition)
    if test is None:
        with taken_if(b, condition, True):
            yes = b.run(then_branch, {})
        with taken_if(b, condition, False):
            no = b.run(else_branch, {})
        return tuple(_select_by_data(b, condition, *pair) for pair in zip(yes, no, strict=True))
    if isinstance(test, Size):
        return _select_by_lengths(b, test, then_branch, else_branch)
    return tuple(b.run(then_branch if test else else_branch, {}))


def _tensors(b: OnnxBuilder, graph: GraphProto) -> list[Tensor]:
    return only_tensors(b.run(graph, {}), "an output of a branch that is not known when loading")


def _select_by_data(b: OnnxBuilder, condition: Tensor, yes: Operand, no: Operand) -> Operand:
    """Select one of the two branches' results, both of which are computed."""
    test = compose.reshape(b, condition, ())
    if isinstance(yes, TensorList) and isinstance(no, TensorList):
        shared = sum(1 for _ in itertools.takewhile(bool, map(is_, yes.runs, no.runs)))
        sides = ((test, yes), (apply(b, "not", test), no))
        own = (selections.only_if(b, t, x, 0) for t, side in sides for x in side.runs[shared:])
        return TensorList((*yes.runs[:shared], *own))
    if yes is no:
        return yes
    first, second = only_tensors([yes, no], "one of two branches' outputs")
    if first.rank != second.rank:
        b.constant(condition, "the branches differ in rank, so the condition")
    chosen = selections.either(b, test, first, second)
    return chosen or _choose(b, _measured(b, condition), first, second)


def _measured(b: OnnxBuilder, condition: Tensor) -> Size:
    test = b.dim(condition, "the branches differ in shape, so the condition")
    assert isinstance(test, Size)
    return test


def _select_by_lengths(
    b: OnnxBuilder, test: Size, then_branch: GraphProto, else_branch: GraphProto
) -> tuple[Tensor, ...]:
    """Defer the choice until the input shapes are known.

    If only one branch can be translated, or the ranks differ, the graph requires that branch.
    """
    try:
        yes = _tensors(b, then_branch)
    except (ModelError, UnsupportedError) as error:
        return _required(b, _tensors(b, else_branch), 1 - test, f"cannot be run: {error}")
    try:
        no = _tensors(b, else_branch)
    except (ModelError, UnsupportedError) as error:
        return _required(b, yes, test, f"cannot be run: {error}")
    if [y.rank for y in yes] != [y.rank for y in no]:
        taken = (no, 1 - test) if b.context.other_ranks else (yes, test)
        outputs = _required(b, *taken, "gives another number of axes")
        b.context.rank_guesses += taken[0]
        return outputs
    return tuple(_choose(b, test, *pair) for pair in zip(yes, no, strict=True))


def _choose(b: OnnxBuilder, test: Size, yes: Tensor, no: Tensor) -> Tensor:
    y = b.one(Choose(condition=test), yes, no)
    first, second = b.dims_of(yes), b.dims_of(no)
    if first is not None and second is not None and first.shape == second.shape:
        b.assume(y, np.frompyfunc(functools.partial(dims.select, test), 2, 1)(first, second))
    return y


def _required(b: OnnxBuilder, outputs: list[Tensor], test: Dim, why: str) -> tuple[Tensor, ...]:
    """The outputs, behind a guard that refuses the inputs for which `test` is 0."""
    message = f"these inputs choose a branch of the model that {why}"
    checked = tuple(b.one(Require(condition=test, message=message), y) for y in outputs)
    for y, old in zip(checked, outputs, strict=True):
        if (known := b.dims_of(old)) is not None:
            b.assume(y, known)
    return checked
