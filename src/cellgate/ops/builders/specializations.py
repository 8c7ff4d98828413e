"""Records the slices whose meaning at another length is ambiguous.

Once its ends are resolved for 7 steps, `y[:, 6]` is the same layer as `y[:, -1]`, and `x[:, :10]`
is no layer at all. Only the way in which a slice was written tells what it does at another length,
so the readers report that here.
"""

from __future__ import annotations

from ...graph import Dim, Tensor, compose
from .shapes import ShapeBuilder

_ALL = (None, None, 1)
# All steps reversed, the first step and the last are unambiguous, unless there is only one step.
_CLEAR = ((None, None, -1), (-1, None, -1), (None, 1, 1), (-1, None, 1))


def note_index(b: ShapeBuilder, x: Tensor, axis: int, index: Dim) -> None:
    """Report `x[index]` on one axis. Dropping an axis of length 1 is not ambiguous."""
    if x.shape[compose.axis_of(axis, x.rank)] != 1:
        note_range(b, x, axis, index, (index + 1) or None, 1, written=str(index))


def note_range(
    b: ShapeBuilder,
    x: Tensor,
    axis: int,
    start: Dim | None,
    stop: Dim | None,
    step: int,
    written: str = "",
) -> None:
    """Report `x[start:stop:step]` on one axis."""
    axis = compose.axis_of(axis, x.rank)
    n = x.shape[axis]
    if not (isinstance(n, int) and isinstance(start, int | None) and isinstance(stop, int | None)):
        return
    ends = (None if (start, step > 0) == (0, True) else start, stop, step)
    if not step or ends == _ALL or (n > 1 and ends in _CLEAR):
        return
    taken = range(n)[start:stop:step]
    if len(taken) == n or (len(taken) == 1 and taken[0] in (0, n - 1)):
        parts = (start, stop, *[step] * (step != 1))
        written = written or ":".join("" if part is None else str(part) for part in parts)
        b.specialize(
            x,
            axis,
            f"it slices the steps as [{written}], whose meaning at other lengths is unclear",
        )
