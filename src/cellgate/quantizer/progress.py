"""Shows how far the work has come, on a terminal."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from typing import Protocol, TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

T = TypeVar("T")


class Track(Protocol):
    def __call__(self, items: Iterable[T], title: str) -> Iterable[T]:
        """Give the same items, and perhaps show progress as they are taken."""


def silently(items: Iterable[T], title: str) -> Iterable[T]:
    return items


def with_bar(items: Iterable[T], title: str) -> Iterator[T]:
    """The bar goes to standard error if that is a terminal, and is wiped at the end."""
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as progress:
        yield from progress.track(items, operator.length_hint(items) or None, description=title)
