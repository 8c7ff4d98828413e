"""Lets a dense layer undo the part of an integer recurrent layer's error that is systematic.

The errors in h are not white: they follow from h itself, through saturated gates and slow cells.
So they are predicted from the integer h by ridge regression, and the prediction is folded into
the weights that read it.
"""

from __future__ import annotations

import dataclasses

import numpy as np

from ...graph import Graph, Node, Tensor
from ...graph.layers import Dense, Recurrent
from ..calibrate.observer import flattened
from ..convert.products import bias_of
from ..roles import channels, origins
from ..search.evaluation import Evaluator, Trial
from ..statistics import MomentCollector, Moments

_RIDGE = 0.3  # of the mean variance
_WIDEST = 1024  # inputs of a dense layer


def refitted(trial: Trial, evaluator: Evaluator) -> tuple[Node, ...]:
    """New dense nodes for the float graph, given a trial that has recurrent layers in integers."""
    graph = evaluator.graph
    collectors = {
        node: MomentCollector(1, 2 * width)
        for node in graph.nodes
        if isinstance(node.layer, Dense)
        and (width := node.layer.weights.sizes[1]) <= _WIDEST
        and all(_is_recurrent_output(graph, x) for x in origins(graph, node.operands[0]))
    }
    if not collectors:
        return ()
    inputs = [node.operands[0] for node in collectors]
    exact = evaluator.observe(graph, inputs)
    rounded = evaluator.observe(trial.graph, [trial.new[x] for x in inputs])
    for wanted, found in zip(exact, rounded, strict=True):
        for x, collector in zip(inputs, collectors.values(), strict=True):
            if x in wanted:
                h, true = (
                    flattened(v).reshape(-1, channels(x)) for v in (found[trial.new[x]], wanted[x])
                )
                collector.add(np.hstack([h, true - h]))
    return tuple(_corrected(node, c.result()) for node, c in collectors.items() if c)


def _is_recurrent_output(graph: Graph, x: Tensor) -> bool:
    maker = graph.producers.get(x)
    return bool(maker and isinstance(maker.layer, Recurrent) and x.dtype.kind == "f")


def _corrected(node: Node, moments: Moments) -> Node:
    """`moments` are those of the integer h and its error, side by side."""
    layer = node.layer
    assert isinstance(layer, Dense)
    weights, (mean, mean_error) = layer.weights.real(), np.split(moments.mean[0], 2)
    own, crossed = np.split(moments.covariance[0, : len(mean)], 2, 1)
    ridge = (_RIDGE + len(mean) / moments.count) * (own.diagonal().mean() or 1.0)
    change = weights @ np.linalg.solve(own + ridge * np.eye(len(mean)), crossed).T
    bias = bias_of(layer) + weights @ mean_error - change @ mean
    return dataclasses.replace(node, layer=layer.replace(weights=weights + change, bias=bias))
