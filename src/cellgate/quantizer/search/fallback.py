"""Finds few layers to leave in float or int16, so that the rest can be quantized well enough."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Sequence, Set
from typing import TypeAlias

from ..progress import Track

_LUCK = 0.3  # dB

# The worst output's grade in dB with these layers not spared: on all samples, or roughly on a few.
Measure: TypeAlias = Callable[[frozenset[str]], float]


def layers_to_spare(
    names: Sequence[str],
    recurrent: Set[str],
    target: float,
    measure: Measure,
    estimate: Measure,
    track: Track,
) -> set[str]:
    """The noises of layers roughly add up, so the loudest go first, until the target is reached.

    Then each is tried in integers again, quietest first. Recurrent layers, which take most of the
    time, are not spared if sparing others is enough.

    That second pass stops if one more integer layer clearly *improves* the result. The trials then
    differ by luck, as a classifier's do on few samples, and going on would fit the choice to it.
    """
    measure, every = functools.cache(measure), frozenset(names)
    if measure(every) >= target:
        return set()
    kept = every & recurrent if measure(every & recurrent) >= target else frozenset()
    alone = {
        name: estimate(frozenset([name]))
        for name in track([name for name in names if name not in kept], "Trying each layer")
    }
    ranking = sorted(alone, key=alone.__getitem__)
    count = bisect.bisect_left(
        range(len(ranking)), True, key=lambda n: measure(every - set(ranking[:n])) >= target
    )
    spared = set(ranking[:count])
    residue = _noise(estimate(frozenset()))  # of what cannot be spared
    for name in track(ranking[: count - 1][::-1], "Taking layers back"):
        before = measure(every - spared)
        # A layer's own noise overstates its cost when its neighbours already round its tensors.
        if _noise(alone[name]) - residue >= 4 * (_noise(target) - _noise(before)):
            continue
        after = measure(every - (spared - {name}))
        if after > before + _LUCK:
            break
        if after >= target:
            spared.remove(name)
    return spared


def _noise(snr: float) -> float:
    return float(10 ** (-snr / 10))
