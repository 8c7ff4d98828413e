"""A stream's state as one `bytes` object, with its arrays one after another.

`run_streams` keeps it in this form, which takes little memory and is quick to gather into a batch.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..graph import Array, Tensor
from ..graph.tensor import UINT8
from . import arrays
from .planner import Shapes


@dataclass(frozen=True, eq=False)
class Layout:
    """The shapes of the arrays. Streams with the same programs and shapes share one such object."""

    state: Sequence[Tensor]
    shapes: Shapes

    def unpack(self, packed: Sequence[bytes]) -> list[Array]:
        """Each array of the state, with a first axis of streams. They may be read-only."""
        count, start, found = len(packed), 0, []
        whole = np.frombuffer(b"".join(packed), UINT8).reshape(count, len(packed[0]))
        for shape, x in zip(self.shapes, self.state, strict=True):
            stop = start + math.prod(shape) * x.dtype.itemsize
            rows = np.ascontiguousarray(whole[:, start:stop]).view(x.dtype).reshape(count, *shape)
            found.append(arrays.clean(rows, x))
            start = stop
        return found


def pack(state: Sequence[Array]) -> bytes:
    return b"".join([x.tobytes() for x in state])


def pack_rows(state: Sequence[Array], count: int) -> list[bytes]:
    """The state of each of `count` streams, from arrays with a first axis of streams."""
    rows = [x.reshape(count, -1).view(UINT8) for x in state if x.size]
    if not rows:
        return [b""] * count
    whole = rows[0] if len(rows) == 1 else np.concatenate(rows, 1)
    packed: list[bytes] = whole.view(f"V{whole.shape[1]}").ravel().tolist()
    return packed
