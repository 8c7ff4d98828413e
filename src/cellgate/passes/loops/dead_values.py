"""Removes the results and carried values of loops, such as counters, that nothing needs."""

from __future__ import annotations

from collections.abc import Sequence

from ...graph import Graph, GraphBuilder, Node, Tensor, rewrite
from ...graph.scan import Scan
from ..editing import ancestors, dependencies
from .bodies import body_of


def without_dead_values(graph: Graph) -> Graph:
    def rule(
        builder: GraphBuilder, node: Node, inputs: tuple[Tensor | None, ...]
    ) -> Sequence[Tensor] | None:
        if not isinstance(node.layer, Scan):
            return None
        used = [bool(graph.consumers[y]) or y in graph.results for y in node.outputs]
        return _trimmed(builder, node, node.layer, list(filter(None, inputs)), used)

    return rewrite(graph, rule)


def _trimmed(
    builder: GraphBuilder, node: Node, scan: Scan, inputs: Sequence[Tensor], used: Sequence[bool]
) -> list[Tensor]:
    """Add the loop with only the `used` outputs, and the carried values that those depend on."""
    body, count = scan.body, -1
    live = {i for i, wanted in enumerate(used) if wanted or i < scan.conditional}
    while count < len(live):
        count, outputs = len(live), [body.outputs[i] for i in sorted(live)]
        read = dependencies(outputs, body.producers)
        live |= {i for i in range(scan.carried) if body.inputs[i] in read}
    kept = [i for i in range(len(inputs)) if i in live or i >= scan.carried]
    if not kept:  # a layer needs an input
        return _trimmed(builder, node, scan, inputs, [True, *used[1:]])
    trimmed = scan.replace(
        body=body_of([body.inputs[i] for i in kept], ancestors(outputs, body.producers), outputs),
        carried=sum(i < scan.carried for i in live),
    )
    ends = builder.add(trimmed, *(inputs[i] for i in kept), name=node.name)
    new = dict(zip(sorted(live), ends, strict=True))
    return [new.get(i, y) for i, y in enumerate(node.outputs)]
