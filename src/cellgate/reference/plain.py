"""Evaluates the layers that have no state."""

from collections.abc import Sequence

from ..graph import Array, Node


def run(node: Node, arrays: Sequence[Array]) -> list[Array]:
    raise NotImplementedError(node.kind)
