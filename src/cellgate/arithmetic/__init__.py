"""The equations of every cell and function, written once over `Lanes`.

Nothing here knows a layer, a schedule or a device. `primitives` defines the operations, and
docs/arithmetic.md the short names of the rounding rules: H, D, M and QM.
"""
