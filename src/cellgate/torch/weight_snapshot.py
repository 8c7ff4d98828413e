"""Notices any change to a module's weights, in well under a microsecond for each.

A tensor's version counter misses writes through `.data`. Copy-on-write memory misses none: PyTorch
clears that mark whenever it hands out a pointer that could be written through. So marked memory at
the same address is unchanged, and in every other case the values are compared.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import torch

_SNAPSHOTS: weakref.WeakValueDictionary[int, Snapshot] = weakref.WeakValueDictionary()


class Snapshot:
    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self._is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]
        self._address = torch._C._data_address  # type: ignore[attr-defined]
        self.values = [w.detach().clone() for w in weights]
        self._watch(weights)
        _SNAPSHOTS[id(self)] = self

    def is_untouched(self, weights: Sequence[torch.Tensor]) -> bool:
        """Whether they are known to be the same, without reading them."""
        unmoved = list(map(self._address, weights)) == self._addresses
        return unmoved and all(map(self._is_marked, weights))

    def matches(self, weights: Sequence[torch.Tensor]) -> bool:
        if self.is_untouched(weights):
            return True
        if any(a.device != b.device for a, b in zip(weights, self.values, strict=True)):
            return False
        if not all(map(torch.equal, weights, self.values)):
            return False
        self._watch(weights)
        return True

    def _watch(self, weights: Sequence[torch.Tensor]) -> None:
        memories = [w.untyped_storage() for w in weights]
        for w, memory in zip(weights, memories, strict=True):
            # NumPy or another process may write to memory that is shared or cannot be resized.
            # All CUDA memory calls itself shared.
            private = memory.resizable() and (w.is_cuda or not memory.is_shared())
            if isinstance(w, torch.nn.Parameter) and private and not self._is_marked(w):
                torch._lazy_clone(w)  # dropped at once, so that the next write copies nothing
                # With tied weights, the new mark would hide the write from other snapshots.
                for other in (reference() for reference in _SNAPSHOTS.valuerefs()):
                    if other and memory._cdata in other._memories:
                        other._addresses = []
        self._memories: set[int] = {memory._cdata for memory in memories}
        self._addresses: list[int] = list(map(self._address, weights))
