"""Printing. Names come from model files, so they are shown as text and never obeyed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


def plain(text: object) -> str:
    """With control characters spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def show(text: object = "") -> None:
    print(plain(text))


def show_table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns that are never wrapped or cut, so that they can be piped."""
    cells = [list(map(plain, row)) for row in (heads, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def shape_text(shape: Iterable[object]) -> str:
    return f"[{', '.join(str(n) if isinstance(n, int) else 'any' for n in shape)}]"
