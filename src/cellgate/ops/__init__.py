"""The operations from which all four readers build a graph. Each is written once, out of layers.

Operations are functions of `values.Value`, a tensor with NumPy's operators and type promotion. The
exceptions are `movement` and `conv_transpose`, which take a builder and a tensor as the functions
of `graph.compose` do. `builders` holds the graph builders behind a value, and `control_flow` holds
branches and loops.

A negative axis counts from the end.
"""
