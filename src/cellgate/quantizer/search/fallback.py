"""Sensitivity analysis: finds few layers that have to fall back to float or to int16."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Sequence, Set
from typing import TypeAlias

from ..progress import Track

# The model's accuracy in dB if these layers are quantized and the others fall back.
Measure: TypeAlias = Callable[[frozenset[str]], float]

_LUCK = 0.3  # dB
# A layer's own noise overstates its cost when its neighbours already round its tensors.
_OVERSTATED = 4.0


def fallback_layers(
    names: Sequence[str],
    recurrent: Set[str],
    target: float,
    measure: Measure,
    estimate: Measure,
    track: Track,
) -> set[str]:
    """The layers that fall back, so that `measure` reaches the target. `estimate` is cheaper.

    The noises of layers roughly add up. So each layer is quantized alone, and the most sensitive
    fall back until the target is reached. Recurrent layers, which take most of a model's time, stay
    quantized if the others are enough.

    A second pass tries each of those layers in integers again, the least sensitive first. It stops
    if one more integer layer clearly *improves* the result. The trials then differ by luck, as a
    classifier's do on few samples, and going on would only fit the choice to that luck.
    """
    measure, every = functools.cache(measure), frozenset(names)
    if measure(every) >= target:
        return set()
    exempt = every & recurrent if measure(every & recurrent) >= target else frozenset()
    alone = {
        name: estimate(frozenset([name]))
        for name in track([name for name in names if name not in exempt], "Trying each layer")
    }
    ranking = sorted(alone, key=alone.__getitem__)
    count = bisect.bisect_left(
        range(len(ranking)), True, key=lambda n: measure(every - set(ranking[:n])) >= target
    )
    fallen = set(ranking[:count])

    residue = _noise(estimate(frozenset()))  # which no fallback removes
    for name in track(ranking[: count - 1][::-1], "Taking layers back"):
        before = measure(every - fallen)
        if _noise(alone[name]) - residue >= _OVERSTATED * (_noise(target) - _noise(before)):
            continue
        after = measure(every - (fallen - {name}))
        if after > before + _LUCK:
            break
        if after >= target:
            fallen.remove(name)
    return fallen


def _noise(snr: float) -> float:
    return float(10 ** (-snr / 10))
