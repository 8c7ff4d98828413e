"""Loop rerolling: finds the loops that a tracer has unrolled, and how they follow a length.

`rerolled` is exact at the traced length. `generalized` compares its results for three lengths, and
gives one graph for any length. That rests on the user's word, and on a trial.
"""

from .generalization import generalized
from .rolling import rerolled

__all__ = ["generalized", "rerolled"]
