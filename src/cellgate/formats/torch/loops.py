"""Rerolls a module's Python loops over the steps, for `free="steps"`.

Tracing unrolls such a loop. So the module is traced at three lengths, the loops in each trace are
rolled up again, and the numbers that differ between the results become formulas of the length.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

from torch import nn

from ... import passes
from ...errors import ModelError, UnsupportedError
from ...graph import Array, Graph, dims
from ...graph.layers import Recurrent
from ...graph.scan import Scan
from ...passes.axes.request import Request, refusal
from ...passes.rerolling import generalized, rerolled
from .copies import constant

# Traces the module on inputs by name. It returns the unpruned graph, or None if the module fails.
Trace: TypeAlias = Callable[[Mapping[str, Array]], Graph | None]
_Axes: TypeAlias = Mapping[str, int]  # an axis of each of some inputs

# Each set mixes odd and even lengths, to tell the formulas of strided layers apart. The second set
# is for models whose windows do not fit the first.
_LENGTHS = ((8, 13, 21), (48, 61, 85))


def prepared(
    module: nn.Module,
    graph: Graph,
    free: Request,
    example: Mapping[str, Array],
    trace: Trace,
    *,
    file: bool,
) -> Graph:
    """The prepared graph, in which loops over the steps take any length if `free` asks for that."""
    try:
        general = _with_any_length(module, graph, example, trace) if "steps" in free else None
    except UnsupportedError as error:
        # The passes join the steps of an LSTM or a GRU by themselves, however they are written.
        with contextlib.suppress(UnsupportedError):
            result = passes.prepare(graph, free, file=file)
            if any(isinstance(node.layer, Recurrent) for node in result.nodes):
                return result
        raise refusal("steps", str(error)) from None
    return passes.prepare(general or graph, free - {"steps"} if general else free, file=file)


def _with_any_length(
    module: nn.Module, graph: Graph, example: Mapping[str, Array], trace: Trace
) -> Graph | None:
    """The graph for any number of steps, or None if no loop runs along a fixed axis of `graph`.

    If one does but cannot be rerolled, this raises `UnsupportedError` with the reason as a clause.
    """
    tensors = (x for x in (*module.parameters(), *module.buffers()) if x.is_floating_point())
    vectors = [constant(x) for x in tensors if x.squeeze().dim() < 2]  # perhaps learned states
    for lengths, axes in itertools.product(_LENGTHS, list(_candidates(graph))):
        graphs: list[Graph] = []
        for n in lengths:
            arrays = {
                name: example[name].take(range(n), a, mode="wrap") for name, a in axes.items()
            }
            if not (traced := trace({**example, **arrays})):
                break
            graphs.append(rerolled(traced, vectors))
            if len(graphs) == 2 and _loop_signature(graphs[0]) == _loop_signature(graphs[1]):
                break
        else:
            name, axis = next(iter(axes.items()))
            length = dims.free(f"{name}[{axis}]", usual=example[name].shape[axis])
            try:
                return generalized(graphs, length, lengths)
            except (ModelError, UnsupportedError) as error:
                if lengths == _LENGTHS[-1]:
                    raise UnsupportedError(error) from None
    return None


def _loop_signature(graph: Graph) -> list[dims.Dim]:
    """A summary that differs between two traces if and only if a loop runs along their lengths."""
    return [len(graph.nodes), *(n.layer.steps for n in graph.nodes if isinstance(n.layer, Scan))]


def _candidates(graph: Graph) -> Iterator[_Axes]:
    """The sets of fixed axes that may be the steps.

    Axes of equal length come first, one from each input that has any. Each single axis follows.
    """
    fixed: defaultdict[int, defaultdict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for x in graph.inputs:
        for axis, n in enumerate(x.shape):
            if isinstance(n, int) and n:
                fixed[n][x.name].append(axis)
    for inputs in fixed.values():
        for choice in itertools.islice(itertools.product(*inputs.values()), 8):
            yield dict(zip(inputs, choice, strict=True))
    for inputs in (inputs for inputs in fixed.values() if len(inputs) > 1):
        yield from ({name: axis} for name, axes in inputs.items() for axis in axes)
