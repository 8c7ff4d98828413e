"""How a tuned kernel hands its run over to the portable schedule.

On OpenCL, reading the status costs a tenth of a short run. So a kernel that asks for the fallback
always lets some time pass first, and the host need not look after a run that was over sooner.
"""

from __future__ import annotations

from ...kernels.code import Symbolic
from ..kernels.code import FAILURES
from .ptx import NvidiaCode

MAX_POLLS = 1 << 18  # polls, each a round trip to the cache: about a tenth of a second
STALLED, OVERFLOW = len(FAILURES) + 1, len(FAILURES) + 2  # values of the status's second word
REASONS = {
    STALLED: "their thread blocks were not all running at once",
    OVERFLOW: "the state has passed 65,504",
}
PRELUDE = "\n#define request_fallback(why) (status[1] = (why))\n"

_POLL_CYCLES, _CLOCK = 64, 4e9  # no poll is as short, and no clock as fast


def may_have_requested(seconds: float) -> bool:
    """Whether a kernel can have asked for the fallback in a run of this length."""
    return seconds >= MAX_POLLS * _POLL_CYCLES / _CLOCK


def request(code: NvidiaCode, why: int, max_polls: Symbolic) -> None:
    """Ask for the fallback, after pausing for the longest wait. On CUDA that is 0."""
    code.line(f"pause({max_polls.text} * {_POLL_CYCLES});")
    code.line(f"request_fallback({why});")
