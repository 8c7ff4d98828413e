"""Looking inside a recurrent layer, as someone checking hardware would."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import reference
from ..arithmetic.primitives import Multiplier
from ..graph import Array, Graph, Node, Tensor
from ..graph.layers import Match, Recurrent
from ..graph.variants import from_the_start
from ..lowering.cells import lower
from ..reference import recurrent
from ..session import arrays, boundary
from ..session.placement import matching
from .model import Model
from .session import Session


@dataclass(frozen=True)
class Trace:
    """One layer's insides. Arrays are [steps, batch, width] in the input's time, as stored."""

    gates: dict[str, Array]  # after their activations; Q0.15 in an integer layer
    values: dict[str, Array]  # "h", "c", each recurrent product and whatever else a step holds
    multipliers: dict[str, tuple[int, int]]  # (m, e), meaning m * 2**(e - 31)
    constants: dict[str, Array]  # zero points, clips and per-cell weights


def trace(model: Model, inputs: Any, *, match: Match = None) -> dict[str, Trace]:
    """Run the reference backend, and give every recurrent layer's trace by its name."""
    Session(model, backend="reference", match=match)  # checks the model
    graph, values = evaluated(matching(model.graph, match), inputs)
    return {
        node.name: _trace(node, node.layer, [None if x is None else values[x] for x in node.inputs])
        for node in graph.nodes
        if isinstance(node.layer, Recurrent)
    }


def evaluated(graph: Graph, inputs: Any) -> tuple[Graph, dict[Tensor, Array]]:
    """The graph bound to a user's inputs, and the reference backend's value of every tensor."""
    given = list(map(arrays.clean, arrays.in_order(inputs, graph.inputs), graph.inputs))
    graph = boundary.with_float_inputs(from_the_start(graph), [x.dtype for x in given])
    return reference.first_call(graph, given)


def _trace(node: Node, layer: Recurrent, operands: list[Array | None]) -> Trace:
    seen: defaultdict[str, list[Array]] = defaultdict(list)

    def watch(values: dict[str, Array]) -> None:
        for name, value in values.items():
            seen[name].append(value)

    with np.errstate(all="ignore"):
        recurrent.run(node, operands, watch)
    values = {name: np.stack(steps[:: -1 if layer.reverse else 1]) for name, steps in seen.items()}
    gates = {n.removesuffix(".gate"): values.pop(n) for n in list(values) if n.endswith(".gate")}
    constants, multipliers = dict(lower(layer, node.operands[0]).constants), {}
    for name in [n.removesuffix(".mantissa") for n in constants if n.endswith(".mantissa")]:
        mantissa, left, right = (
            int(constants.pop(f"{name}.{part}")) for part in Multiplier._fields
        )
        multipliers[name] = mantissa, left - right
    return Trace(gates, values, multipliers, constants)
