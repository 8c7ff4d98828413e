"""Trial runs of a graph beside its framework."""

import numpy as np

from cellgate.formats import trials
from cellgate.graph import GraphBuilder, compose


def test_nan_where_the_framework_has_a_number_is_a_disagreement():
    builder = GraphBuilder()
    graph = builder.graph([compose.apply(builder, "sqrt", builder.input("x", [2]))], ["y"])
    arrays = {"x": np.float32([-1, 4])}
    assert trials.disagreements(graph, arrays, [np.float32([np.nan, 2])]) == []
    assert trials.disagreements(graph, arrays, [np.float32([1, 2])]) == ["y"]
