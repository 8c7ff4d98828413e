"""From layers to arithmetic: which equations apply, and with which constants.

A layer becomes a `Formula`, a `Matrix` or a `Recurrence`. Every backend starts from those, so they
all have the same multipliers and zero points.
"""
