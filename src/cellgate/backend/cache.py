"""Compiled code on disk. An entry that is damaged, or cannot be written, only costs a rebuild."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

import platformdirs

from ..files import write_atomically

VARIABLE = "CELLGATE_CACHE"


def folder() -> Path:
    return Path(os.environ.get(VARIABLE) or platformdirs.user_cache_dir("cellgate"))


def fetch(kind: str, key: str, build: Callable[[], bytes]) -> bytes:
    """What `build` gave for this key, a hex digest of everything that its result depends on."""

    def seal(data: bytes) -> bytes:
        return hashlib.sha256(key.encode() + data).digest()

    path = folder() / kind / key
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:32] == seal(entry[32:]):
            return entry[32:]
    data = build()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        write_atomically(path, seal(data) + data, durable=False)
    return data
