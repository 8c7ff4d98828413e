"""The graph builders that readers add layers to. Each extends the one before it.

`precision` keeps float64 where the source needs it. `shapes` follows the integer arithmetic that a
model does on its own lengths, and `fractions` follows it through floats. Beside them,
`specializations` records the slices whose meaning at another length is ambiguous.
"""
