"""float16 conversions in plain operations, for processors that have no instruction for them."""

import numpy as np

from .lanes import Lanes
from .primitives import Value

_REBIAS = (127 - 15) << 23
_INFINITY = 0x7C00


def widened(lanes: Lanes, x: Value) -> Value:
    """From float16 to float32."""
    bits = lanes.cast(lanes.bitcast(x, np.int16), np.int32)
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + _REBIAS
    normal = lanes.where(magnitude >= _INFINITY, normal + _REBIAS, normal)
    small = lanes.bitcast(lanes.cast(magnitude, np.float32) * 2.0**-24, np.int32)
    sign = bits & -(2**31)
    return lanes.bitcast(lanes.where(magnitude < 1 << 10, small, normal) | sign, np.float32)


def narrowed(lanes: Lanes, x: Value) -> Value:
    """From float32 to the nearest float16, with ties to even."""
    bits = lanes.bitcast(x, np.int32)
    magnitude = bits & (2**31 - 1)
    normal = lanes.minimum((magnitude - _REBIAS + 0xFFF + ((magnitude >> 13) & 1)) >> 13, _INFINITY)
    # Next to 0.5, one step of float32 is the smallest float16.
    small = lanes.bitcast(lanes.abs(x) + 0.5, np.int32) - (126 << 23)
    half = lanes.where(x != x, 0x7E00, lanes.where(lanes.abs(x) < 2.0**-14, small, normal))
    return lanes.bitcast(lanes.cast(half | ((bits >> 16) & 0x8000), np.int16), np.float16)
