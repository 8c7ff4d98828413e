"""Printing. Names come from model files, so they are shown as text and never obeyed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ..text import plain, table


def show(text: object = "") -> None:
    print(plain(text))


def show_table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(table(heads, rows))


def shape_text(shape: Iterable[object]) -> str:
    return f"[{', '.join(str(n) if isinstance(n, int) else 'any' for n in shape)}]"
