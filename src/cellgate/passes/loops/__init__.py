"""Passes over `Scan` layers.

`optimization` is the way in. It drops `dead_values` and recognises cells. Then `vectorization`
removes a loop whose only state is that of its cells, and `fission` shrinks any other.
"""

from .fission import split
from .optimization import optimize_loops
from .unrolling import unrolled

__all__ = ["optimize_loops", "split", "unrolled"]
