"""The errors that say why a model has no stream."""

from __future__ import annotations

from collections.abc import Sequence

from ...errors import UnsupportedError
from ...graph import Tensor

LOOKS_AHEAD = "looks at steps that are yet to come"
RUNS_BACKWARD = "runs backward in time"
NEEDS_ALL = "needs the whole sequence"
COUNTS_STEPS = "computes with the number of steps or their positions"


def cannot_stream(name: str, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"layer {name!r} {reason}, so the model cannot stream: chunks would differ from one "
        "long call. Give the whole sequence to session.run"
    )


class UnclearTimeError(UnsupportedError):
    """More than one axis could be time."""

    def __init__(self, x: Tensor, axes: Sequence[int]) -> None:
        super().__init__(
            f"it is unclear whether time is axis {' or '.join(map(str, axes))} of input "
            f"{x.name!r}: say which with axis="
        )
        self.input, self.axes = x, axes

    def __reduce__(self) -> tuple[object, ...]:
        return UnsupportedError, self.args
