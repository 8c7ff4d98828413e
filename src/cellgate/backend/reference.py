"""The backend that runs the equations as they stand, with NumPy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import reference
from ..graph import Array, Graph, Node
from .base import Backend, Plan


class ReferenceBackend(Backend):
    name = "reference"
    description = f"NumPy {np.__version__}"

    def prepare(self, node: Node) -> None:
        return None

    def plan(self, graph: Graph, prepared: Mapping[str, Any]) -> Plan:
        return _Plan(graph)


@dataclass(frozen=True)
class _Plan(Plan):
    graph: Graph

    def run(self, arrays: Sequence[Array], kept: int) -> list[Array]:
        values = reference.run(self.graph, dict(zip(self.graph.inputs, arrays, strict=True)))
        return [np.array(values[y], order="C") for y in self.graph.outputs]
