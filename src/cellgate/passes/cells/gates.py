"""Patterns that the LSTM and the GRU share: gates, and gated blends of old and new state."""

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
    """An expression of the form scale * core + shift, with scalar constants."""

    core: Expression
    scale: float = 1.0
    shift: float = 0.0

    @staticmethod
    def of(e: Expression) -> Scaled:
        """Take as many scalar operations as possible out of the core."""
        found = Scaled(e)
        while inner := _peel_scalar(found.core):
            found = Scaled(
                inner.core, found.scale * inner.scale, found.scale * inner.shift + found.shift
            )
        return found

    def complement(self) -> Scaled:
        """Return 1 minus this."""
        return Scaled(self.core, -self.scale, 1 - self.shift)

    def equals(self, other: Scaled) -> bool:
        return self.core.equals(other.core) and _near(self[1:], other[1:])


def _peel_scalar(e: Expression) -> Scaled | None:
    """Split off an expression's last operation, if that is arithmetic with a scalar constant."""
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
class GateFormula:
    """A gate as activation(clip(form))."""

    activation: Activation
    form: Affine
    clip: float = 0.0  # bounds the pre-activation; 0 is no clip


def activations(e: Expression) -> Iterator[tuple[Activation, Expression]]:
    """Yield each way to read a value as an activation of another, with the identity last."""
    if e.function in _SMOOTH:
        yield Activation(e.function), e.arguments[0]
    elif e.function == "clamp" and e.bounds in _CLAMPS:
        yield Activation(_CLAMPS[e.bounds]), e.arguments[0]
    elif e.function == "divide":
        x, size = e.arguments
        plus = Scaled.of(size)
        if plus[1:] == (1, 1) and any(x.equals(a) for a in plus.core.arguments_of("abs")):
            yield Activation("softsign"), x
    yield Activation("identity"), e


def unclipped(e: Expression) -> tuple[Expression, float]:
    """Return the value before a symmetric clip, and the clip's limit, which is 0 for none."""
    low, high = e.bounds
    return (e.arguments[0], high) if 0 < high == -low < math.inf else (e, 0.0)


def gate_formula(value: Scaled, cell: Expression | None = None) -> GateFormula:
    """Read a value as a gate. `cell` is the state that a peephole may read."""
    core, scale, shift = value
    if core.function == "clamp" and _near(
        tuple(sorted(scale * n + shift for n in core.bounds)), (0, 1)
    ):
        form = affine(core.arguments[0], cell).scaled(scale, shift)
        return GateFormula(Activation("hard_sigmoid", 1.0), form)
    activation, total = next(activations(core))
    total, clip = unclipped(total)
    if _near((scale, shift), (1, 0)):
        return GateFormula(activation, affine(total, cell), clip)
    if activation.name == "sigmoid" and _near((scale, shift), (-1, 1)):
        return GateFormula(activation, affine(total, cell).scaled(-1), clip)
    raise NoMatch


class Blend(NamedTuple):
    """A state update of the form keep * old + admit * new."""

    keep: Scaled
    old: Expression
    admit: Scaled
    new: Expression

    @property
    def coupled(self) -> bool:
        """Whether the two gates add up to 1, as in a GRU or an LSTM with CIFG."""
        return self.admit.equals(self.keep.complement())


def blends(e: Expression) -> Iterator[Blend]:
    """Yield each way to read a value as a blend."""
    for first, second in e.in_both_orders("add"):
        for keep, old in first.in_both_orders("multiply"):
            for admit, new in second.in_both_orders("multiply"):
                yield Blend(Scaled.of(keep), old, Scaled.of(admit), new)
        yield from _interpolations(first, second, 1)
    if difference := e.arguments_of("subtract"):
        yield from _interpolations(difference[0], difference[1], -1)


def _interpolations(start: Expression, move: Expression, sign: int) -> Iterator[Blend]:
    """Match start + gate * (end - start), or if `sign` is -1, start - gate * (start - end)."""
    for gate, distance in move.in_both_orders("multiply"):
        ends = distance.arguments_of("subtract")[::sign]
        if ends and ends[1].equals(start):
            towards = Scaled.of(gate)
            yield Blend(towards, ends[0], towards.complement(), start)
            yield Blend(towards.complement(), start, towards, ends[0])
