"""C identifiers from the names in a model. No other text of a model reaches an exported file."""

import itertools
import re
import unicodedata
from collections.abc import Iterable

_LONGEST = 48  # characters, before a number that tells equal names apart


def _letters(name: str) -> str:
    """ASCII letters and digits, with single underscores between them: C++ reserves double ones."""
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    return re.sub("[^0-9A-Za-z]+", "_", plain)[:_LONGEST].strip("_")


def prefix(name: str) -> str:
    """What a model's files are called, and what all its C names begin with."""
    letters = _letters(name)
    return letters if letters[:1].isalpha() else f"model_{letters}".rstrip("_")


def parameters(role: str, names: Iterable[str]) -> list[str]:
    """Identifiers that differ even in upper case. `role` keeps them from keywords and macros."""
    found: dict[str, str] = {}
    for name in names:
        stem = f"{role}_{_letters(name)}".rstrip("_")
        candidates = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
        chosen = next(c for c in candidates if c.upper() not in found)
        found[chosen.upper()] = chosen
    return list(found.values())
