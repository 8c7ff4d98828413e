"""Einstein sums, and `tensordot`."""

from __future__ import annotations

import re
import string
from collections import Counter
from typing import Any

from ..errors import ModelError
from ..graph import Dim, dims
from ..graph.layers.base import broadcast
from .products import matmul
from .pytrees import tree_leaves
from .values import Value, promoted


def einsum(equation: str, *operands: Value) -> Value:
    """Contract the operands from left to right, each pair as one batched matrix product."""
    first, *rest = promoted(*operands)
    terms, result = _terms(equation, [x.rank for x in operands])
    y, letters = _diagonal(first, terms[0])
    for place, x in enumerate(rest, 1):
        later = result + "".join(terms[place + 1 :])
        x, own = _diagonal(x, terms[place])
        y, letters = _contract(
            *_sum_unused(y, letters, own + later), *_sum_unused(x, own, letters + later), later
        )
    y, letters = _sum_unused(y, letters, result)
    return y.transpose([letters.index(letter) for letter in result])


def tensordot(x1: Value, x2: Value, axes: Any = 2) -> Value:
    ours, theirs = (
        (range(-axes, 0), range(axes)) if isinstance(axes, int) else map(tree_leaves, axes)
    )
    left, right = list("abcdefgh"[: x1.rank]), list("ijklmnop"[: x2.rank])
    for a, b in zip(ours, theirs, strict=True):
        right[b] = left[a]
    kept = "".join(letter for letter in left + right if (letter in left) != (letter in right))
    return einsum(f"{''.join(left)},{''.join(right)}->{kept}", x1, x2)


def _terms(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with digits for the axes of an ellipsis."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    wrong = ModelError(f"equation {equation!r} does not fit inputs with {ranks} axes")
    valid = all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", term) for term in (*terms, result))
    if not valid or len(terms) != len(ranks):
        raise wrong
    spare = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    if not arrow:
        once = [letter for letter, n in Counter(left).items() if n == 1 and letter.isalpha()]
        result = "..." + "".join(sorted(once))
    digits = string.digits[: max(0, *spare)]
    terms = [t.replace("...", digits[len(digits) - n :]) for t, n in zip(terms, spare, strict=True)]
    result = result.replace("...", digits)
    if list(map(len, terms)) != ranks or not Counter(result) <= Counter(set("".join(terms))):
        raise wrong
    return terms, result


def _diagonal(x: Value, letters: str) -> tuple[Value, str]:
    """Take the diagonal wherever a letter is repeated, which leaves one axis for each letter."""
    for letter, count in Counter(letters).items():
        if count > 1:
            order = sorted(range(x.rank), key=lambda axis: letters[axis] == letter)
            x, letters = x.transpose(order), letters.replace(letter, "") + letter
            n = x.shape[-1]
            if not isinstance(n, int) or set(x.shape[-count:]) != {n}:
                raise ModelError(f"the axes of {letter!r} need one fixed length")
            flat = x.reshape((*x.shape[:-count], n**count))
            x = flat.take_run(-1, 0, n, sum(n**power for power in range(count)))
    return x, letters


def _sum_unused(x: Value, letters: str, kept: str) -> tuple[Value, str]:
    """Sum over the axes whose letters are not `kept`."""
    axes = [axis for axis, letter in enumerate(letters) if letter not in kept]
    return x.reduce("sum", axes).cast(x.dtype) if axes else x, "".join(
        c for c in letters if c in kept
    )


def _contract(left: Value, ours: str, right: Value, theirs: str, kept: str) -> tuple[Value, str]:
    batch = [c for c in ours if c in theirs and c in kept]
    summed = [c for c in ours if c in theirs and c not in kept]
    rows, columns = [c for c in ours if c not in theirs], [c for c in theirs if c not in ours]
    own = dict(zip(ours, left.shape, strict=True)), dict(zip(theirs, right.shape, strict=True))
    length: dict[str, Dim] = own[0] | own[1]
    length |= {c: broadcast((own[0][c],), (own[1][c],))[0] for c in summed}

    def matrices(x: Value, letters: str, first: list[str], second: list[str]) -> Value:
        x = x.transpose([letters.index(c) for c in batch + first + second])
        lead = x.shape[: len(batch)]
        x = x.broadcast_to((*lead, *(length[c] for c in first + second)))
        sides = (dims.product(length[c] for c in side) for side in (first, second))
        return x.reshape((*lead, *sides))

    left, right = matrices(left, ours, rows, summed), matrices(right, theirs, summed, columns)
    y = matmul(left, right) if summed else left * right
    shape = (*y.shape[:-2], *(length[c] for c in rows + columns))
    return y.reshape(shape), "".join(batch + rows + columns)
