"""Recognises LSTM, GRU and simple RNN cells by what they compute, not by how they are written.

`expressions` views a graph as formulas on one row. `affine` reads a gate's pre-activation from
them, `gates` its activation, and `matching` a whole step. `recognition` replaces each step whose
`equivalence` a numerical test confirms, `masks` adds its mask, and `chaining` joins the steps.
"""

from .chaining import roll_up
from .recognition import recognise

__all__ = ["recognise", "roll_up"]
