"""The base of the drop-in classes, which refuses what they lack of another runtime's interface."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..errors import UnsupportedError


class MissingAttributeError(UnsupportedError, AttributeError):
    """It is also an `AttributeError`, so that a program can ask with `hasattr`."""


class DropIn:
    """A class with part of another runtime's interface. The rest is refused by name."""

    if not TYPE_CHECKING:  # or a type checker would accept every name

        def __getattr__(self, name):
            raise MissingAttributeError(f"cellgate's {type(self).__name__} has no {name!r}")

    def _refuse(self, options: Mapping[str, Any]) -> None:
        """Options that are left empty or switched off ask for nothing."""
        if given := [name for name, value in options.items() if value]:
            raise UnsupportedError(f"cellgate's {type(self).__name__} has no option {given[0]!r}")
