"""Results that the trials of one search share, since most layers are the same in each."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")


class Memo:
    """Layers and tensors in a key count by identity, so they have to come from a memo too."""

    def __init__(self) -> None:
        self._results: dict[Hashable, Any] = {}

    def get(self, key: Hashable, compute: Callable[..., T], *arguments: Any) -> T:
        """`compute(*arguments)`, which is called only once for each key."""
        if (compute, key) not in self._results:
            self._results[compute, key] = compute(*arguments)
        result: T = self._results[compute, key]
        return result
