"""Bounded caches that are plain dicts, so that a lookup on a hot path runs no Python."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, TypeVar

T = TypeVar("T")


def remember(cache: dict[Any, T], key: Hashable, value: T, most: int = 64) -> None:
    """Add to a cache that starts afresh when it is full."""
    if len(cache) >= most:
        cache.clear()
    cache[key] = value
