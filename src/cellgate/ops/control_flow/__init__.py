"""Branches and loops in a flat graph.

A reader starts from `branches` for an `if`, from `sequence_loop` for a loop along known sequences,
and from `while_loop` for any other. The remaining modules serve those three.
"""
