"""Sensitivity analysis: finds few layers that have to fall back to float or to int16."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Sequence, Set
from typing import TypeAlias

from ..progress import Track

# The model's accuracy in dB if these layers are quantized and the others fall back.
Measure: TypeAlias = Callable[[frozenset[str]], float]

# Trials differ by luck if, with up to this many more layers fallen back, one is this many dB worse.
_LOOKAHEAD, _LUCK = 3, 1.0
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

    A second pass tries each of those layers in integers again, the least sensitive first. It keeps
    every trial that passes, so it is left out if trials differ by luck, as a classifier's do on few
    samples. It would then only fit the choice to those samples.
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

    def without_first(count: int) -> float:
        return measure(every - set(ranking[:count]))

    count = bisect.bisect_left(range(len(ranking)), True, key=lambda n: without_first(n) >= target)
    fallen, further = set(ranking[:count]), range(count + 1, len(ranking) + 1)[:_LOOKAHEAD]
    if count < 2 or any(without_first(n) < without_first(count) - _LUCK for n in further):
        return fallen

    residue = _noise(estimate(frozenset()))  # which no fallback removes
    for name in track(ranking[: count - 1][::-1], "Taking layers back"):
        slack = _noise(target) - _noise(measure(every - fallen))
        fits = _noise(alone[name]) - residue < _OVERSTATED * slack
        if fits and measure(every - (fallen - {name})) >= target:
            fallen.remove(name)
    return fallen


def _noise(snr: float) -> float:
    return float(10 ** (-snr / 10))
