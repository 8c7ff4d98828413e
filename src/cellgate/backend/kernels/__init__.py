"""Kernels that are written once, for every backend that generates code.

A backend turns each node into an `Operation` (`kernel.py`), which lists calls of `Kernel`s. A
kernel writes its body through `Code` (`code.py`), which each backend renders in its own language.
`operations.py` maps layers to the portable operations here, and `memory.py` places their tensors.
"""
