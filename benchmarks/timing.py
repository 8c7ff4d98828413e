"""Timing on a noisy machine: contenders take turns, and each keeps its best burst."""

import math
import time


def race(contenders, rounds=5, burst=0.004, pause=0.0):
    """Seconds a call for each function of a dict. `pause` lets others' threads stop spinning."""
    best = {}
    for name, run in contenders.items():
        run()
        best[name] = _mean(run, 1)
    for _ in range(rounds):
        for name, run in contenders.items():
            if best[name] < 50 * burst:  # a slow one has had its turn
                time.sleep(pause)
                count = max(1, round(burst / 3 / best[name]))
                best[name] = min(best[name], *(_mean(run, count) for _ in range(3)))
    return best


def _mean(run, count):
    start = time.perf_counter()
    for _ in range(count):
        run()
    return (time.perf_counter() - start) / count


def geometric_mean(ratios):
    ratios = list(ratios)
    return math.exp(sum(map(math.log, ratios)) / len(ratios))
