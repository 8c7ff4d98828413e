"""The result of following an axis: where it lies in each tensor and how it passes each layer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from ...graph import Dim, Graph, Node, Tensor
from .axis_maps import Axis, AxisMap


@dataclass(frozen=True)
class AxisPlacement:
    """Its mappings list only the nodes and tensors that have the axis, and no constant.

    A tensor may have the axis twice, as the scores of attention do. Its nodes then have two maps.
    """

    graph: Graph
    axis: Axis
    maps: Mapping[Node, tuple[AxisMap, ...]]
    positions: Mapping[Tensor, frozenset[int]]
    # How many outer rows a reshape has merged with the steps, as in [batch * steps, features].
    merged_rows: Mapping[Tensor, Dim] = field(default_factory=dict)
    contradicts_origins: bool = False  # whether it ignores the `origins` of some reshape

    def of(self, x: Tensor) -> frozenset[int]:
        """Return the positions of the axis in a tensor, which may be none."""
        return self.positions.get(x, frozenset())

    def rows(self, x: Tensor) -> Dim:
        return self.merged_rows.get(x, 1)

    def entries(self) -> Iterator[tuple[Node, int]]:
        """Yield each node whose first operand has the axis at a fixed length, and its position."""
        for node, maps in self.maps.items():
            for position, *_ in maps:
                if position is not None and isinstance(node.operands[0].shape[position], int):
                    yield node, position
