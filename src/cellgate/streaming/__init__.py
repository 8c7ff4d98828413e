"""The one owner of state: what a stream of a model carries, or why it has no stream.

Streams, `quantize` and `compare` read `plan`. Saved files and exports read `fixed_calls`, which is
that plan at one set of shapes.
"""

from .explicit_state import ExplicitState, State, with_explicit_state
from .saved_calls import Calls, fixed_calls
from .stream_plan import (
    StreamPlan,
    batch_axis,
    checked_carry,
    chunked_axes,
    is_stateful,
    keeping_variable_tensors,
    plan,
)

__all__ = [
    "Calls",
    "ExplicitState",
    "State",
    "StreamPlan",
    "batch_axis",
    "checked_carry",
    "chunked_axes",
    "fixed_calls",
    "is_stateful",
    "keeping_variable_tensors",
    "plan",
    "with_explicit_state",
]
