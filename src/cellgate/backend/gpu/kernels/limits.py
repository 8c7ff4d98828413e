"""The device properties from which schedules are chosen. This needs no device."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

LARGEST_CLUSTER = 16  # thread blocks

_HOPPER, _HOPPER_BYTES = (9, 0), 227 << 10
_STATIC_BYTES = 48 << 10  # of shared memory that a kernel can declare on any other NVIDIA chip
_MARGIN = 1 << 10  # for the padding between arrays


@dataclass(frozen=True)
class Limits:
    multiprocessors: int  # or the cores of a CPU driver
    threads: int  # the most in a block
    tuned_shared_bytes: int = 0  # a block's shared memory in tuned kernels; 0 turns them off
    warpgroups: bool = False  # whether the chip has Hopper's `wgmma`
    cooperative: bool = False  # whether a launch can guarantee that all its blocks run at once
    clusters: tuple[int, ...] = ()  # how many clusters of 2, 3, ... blocks can run at once
    largest_buffer: int = 1 << 62  # bytes

    def halved(self) -> Limits:
        """What each of two layers gets, if they run at the same time."""
        clusters = tuple(count // 2 for count in self.clusters)
        return dataclasses.replace(
            self, multiprocessors=self.multiprocessors // 2, clusters=clusters
        )


def nvidia_limits(
    capability: tuple[int, int],
    multiprocessors: int,
    dynamic_bytes: int | None = None,
    clusters: tuple[int, ...] = (),
) -> Limits:
    """`dynamic_bytes` is the most shared memory that CUDA gives a block.

    OpenCL leaves it out: it has neither dynamic shared memory nor cooperative launches.
    """
    hopper = capability == _HOPPER
    local = (dynamic_bytes or (_HOPPER_BYTES if hopper else _STATIC_BYTES)) - _MARGIN
    tuned = local if capability >= (8, 0) else 0
    return Limits(multiprocessors, 1024, tuned, hopper, dynamic_bytes is not None, clusters)
