"""Weights arranged so that AVX2 can add up byte products in int16, exactly.

`vpmaddubsw` multiplies uint8 by int8 and adds neighbouring products, with saturation. Let a *group*
be the weights of one panel for four elements of the depth. Widening each group's products to int32
without ever saturating takes four instructions a vector. Adding those of two groups in int16 first
takes two and a half, and of four groups two and a quarter. That is exact for any row if, among the
weights that meet in each int16, the positive ones sum to at most 128 and the negative ones to at
least -128, since 255 * 128 < 2**15.

Trained weights are mostly small beside their largest, so nearly every group has such a partner
somewhere in its panel, and many a *pair* has another pair with which it makes a *quad*. The kernel
reads the groups in the order of a list. Where two neighbours break the bound by themselves, one
moves to an extra group, which is otherwise zero.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .....graph import Array

_BOUND = 128
_ROUNDS = 16  # of looking for partners; a group that finds none gets one of zeros


class Pairs(NamedTuple):
    """For each panel: the pairs that make quads, two by two, then the others, and then zeros."""

    quads: Array  # [panels]: how many
    counts: Array  # [panels]: how many pairs, with those of the quads
    groups: Array  # [panels, pairs, 2]: which group of the depth each one multiplies
    weights: Array  # [panels, pairs, 2, bytes of a group], int8


def pair_up(weights: Array) -> Pairs:
    """Arrange int8 weights of shape [panels, groups, bytes of a group] in pairs and quads."""
    panels, depth, size = weights.shape
    entries = np.array(weights).reshape(-1, size)
    loads = _loads(entries)
    (broken,) = np.nonzero(loads.max(1) > _BOUND)
    too_large = (loads[broken] > _BOUND).reshape(len(broken), 2, size // 2).any(1)
    extra = np.zeros((len(broken), size), np.int8)
    extra[:, 1::2] = entries[broken, 1::2] * too_large
    entries[broken] -= extra
    loads[broken] = _loads(entries[broken])
    panel, group = np.divmod(np.concatenate([np.arange(len(entries)), broken]), depth)
    loads = np.concatenate([loads, _loads(extra), np.zeros((1, size), np.uint8)])
    pairs = np.stack(_match(loads[:-1], panel), 1)

    panel = panel[pairs[:, 0]]
    first, second = _match(loads[pairs[:, 0]] + loads[pairs[:, 1]], panel)
    joined = second >= 0
    order = np.concatenate([np.stack([first, second], 1)[joined].ravel(), first[~joined]])
    order = order[np.argsort(panel[order], kind="stable")]
    quads, counts = (np.bincount(x, minlength=panels) for x in (panel[second[joined]], panel))
    members = np.full((panels, counts.max(), 2), -1)
    members[panel[order], _ranks(panel[order])] = pairs[order]
    entries = np.concatenate([entries, extra, np.zeros((1, size), np.int8)])
    return Pairs(quads, counts, np.append(group, 0)[members], entries[members])


def _loads(entries: Array) -> Array:
    """What each group adds to each int16: the sums of its positive, then its negative weights."""
    words = entries.view("<i2")
    low, high = words << 8 >> 8, words >> 8
    positive = np.maximum(low, 0) + np.maximum(high, 0)
    negative = np.minimum(positive - low - high, 255)
    return np.concatenate([positive, negative], 1, dtype=np.uint8, casting="unsafe")


def _match(loads: Array, panel: Array) -> tuple[Array, Array]:
    """Match groups, or pairs, within each panel. Returns both members, with -1 for no partner.

    In each round, the heavier half of a panel's unmatched groups try one of the lighter half each.
    """
    free = np.argsort(panel * 256 + loads.max(1), kind="stable")
    firsts, seconds = [], []
    for turn in range(_ROUNDS):
        rank, count = _ranks(panel[free]), np.bincount(panel[free])[panel[free]]
        lighter = count - count // 2
        (heavy,) = np.nonzero(rank >= lighter)
        light = heavy - rank[heavy] + (count[heavy] - 1 - rank[heavy] + turn) % lighter[heavy]
        fit = (loads[free[heavy]] <= _BOUND - loads[free[light]]).all(1)
        firsts.append(free[heavy[fit]])
        seconds.append(free[light[fit]])
        free = np.delete(free, np.concatenate([heavy[fit], light[fit]]))
        if not len(free):
            break
    return np.concatenate([*firsts, free]), np.concatenate([*seconds, np.full(len(free), -1)])


def _ranks(keys: Array) -> Array:
    """For each of some sorted numbers, how many equal ones come before it."""
    counts = np.bincount(keys)
    return np.arange(len(keys)) - (np.cumsum(counts) - counts)[keys]
