"""The pieces that the LSTM and the GRU share: activations of sums, and blends of old and new."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ...arithmetic.functions import Activation
from ...graph.layers import RELU, Bounds
from .affine import Affine, affine
from .expressions import Expression, NoMatch

_SMOOTH = ("sigmoid", "tanh", "softplus")
_CLAMPS: dict[Bounds, str] = {RELU: "relu", (0, 6): "relu6", (-1, 1): "relu_n1_to_1"}


class Scaled(NamedTuple):
    """scale * core + shift."""

    core: Expression
    scale: float = 1.0
    shift: float = 0.0

    @staticmethod
    def of(e: Expression) -> Scaled:
        """With as much as possible taken out of the core."""
        found = Scaled(e)
        while inner := _without_number(found.core):
            found = Scaled(
                inner.core, found.scale * inner.scale, found.scale * inner.shift + found.shift
            )
        return found

    def complement(self) -> Scaled:
        return Scaled(self.core, -self.scale, 1 - self.shift)

    def same(self, other: Scaled) -> bool:
        return self.core.same(other.core) and _near(self[1:], other[1:])


def _without_number(e: Expression) -> Scaled | None:
    if e.function == "negative":
        return Scaled(e.arguments[0], -1)
    if e.function not in ("add", "subtract", "multiply", "divide"):
        return None
    a, b = e.arguments
    if n := b.number:
        forms = {"add": (1, n), "subtract": (1, -n), "multiply": (n, 0), "divide": (1 / n, 0)}
        return Scaled(a, *forms[e.function])
    if (n := a.number) and e.function != "divide":
        return Scaled(b, *{"add": (1, n), "subtract": (-1, n), "multiply": (n, 0)}[e.function])
    return None


def _near(values: tuple[float, ...], wanted: tuple[float, ...]) -> bool:
    return all(math.isclose(a, b, abs_tol=1e-6) for a, b in zip(values, wanted, strict=True))


@dataclass(frozen=True)
class Activated:
    activation: Activation
    form: Affine
    clip: float = 0.0  # of the sum


def activations(e: Expression) -> Iterator[tuple[Activation, Expression]]:
    """The ways to read a value as an activation of another."""
    if e.function in _SMOOTH:
        yield Activation(e.function), e.arguments[0]
    elif e.function == "clamp" and e.bounds in _CLAMPS:
        yield Activation(_CLAMPS[e.bounds]), e.arguments[0]
    elif e.function == "divide":
        x, size = e.arguments
        plus = Scaled.of(size)
        if plus[1:] == (1, 1) and any(x.same(a) for a in plus.core.arguments_of("abs")):
            yield Activation("softsign"), x
    yield Activation("identity"), e


def unclipped(e: Expression) -> tuple[Expression, float]:
    """The value before a clip to plus or minus some limit, and that limit; 0 is none."""
    low, high = e.bounds
    return (e.arguments[0], high) if 0 < high == -low < math.inf else (e, 0.0)


def activated(value: Scaled, cell: Expression | None = None) -> Activated:
    """A gate's value as an activation of an affine form."""
    core, scale, shift = value
    if core.function == "clamp" and _near(
        tuple(sorted(scale * n + shift for n in core.bounds)), (0, 1)
    ):
        form = affine(core.arguments[0], cell).scaled(scale, shift)
        return Activated(Activation("hard_sigmoid", 1.0), form)
    activation, total = next(activations(core))
    total, clip = unclipped(total)
    if _near((scale, shift), (1, 0)):
        return Activated(activation, affine(total, cell), clip)
    if activation.name == "sigmoid" and _near((scale, shift), (-1, 1)):
        return Activated(activation, affine(total, cell).scaled(-1), clip)
    raise NoMatch


class Blend(NamedTuple):
    """keep * old + admit * new."""

    keep: Scaled
    old: Expression
    admit: Scaled
    new: Expression

    @property
    def coupled(self) -> bool:
        return self.admit.same(self.keep.complement())


def blends(e: Expression) -> Iterator[Blend]:
    """Every way to read a value as a blend."""
    for first, second in e.either_way("add"):
        for keep, old in first.either_way("multiply"):
            for admit, new in second.either_way("multiply"):
                yield Blend(Scaled.of(keep), old, Scaled.of(admit), new)
        yield from _interpolations(first, second, 1)
    if difference := e.arguments_of("subtract"):
        yield from _interpolations(difference[0], difference[1], -1)


def _interpolations(start: Expression, move: Expression, sign: int) -> Iterator[Blend]:
    """start + gate * (end - start), or start - gate * (start - end)."""
    for gate, distance in move.either_way("multiply"):
        ends = distance.arguments_of("subtract")[::sign]
        if ends and ends[1].same(start):
            towards = Scaled.of(gate)
            yield Blend(towards, ends[0], towards.complement(), start)
            yield Blend(towards.complement(), start, towards, ends[0])
