"""A gate's pre-activation, as matrices times vectors plus a bias, however the graph writes it."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from types import EllipsisType

import numpy as np

from ...graph import Array, Quantization, Tensor, dims
from ...graph.layers import UNBOUNDED, Dense, LayerNorm
from ...graph.tensor import FLOAT32, INT8
from ..editing import joined_parts
from ..rules.simplifier import Simplifier
from .expressions import Expression, NoMatch, width
from .row_sources import RowSource

_MOST_DEPTH = 10  # of the additions and scalings that are followed
_NORM_EPSILON = 1e-8  # the only one that an LSTM layer has


@dataclass(frozen=True, eq=False)
class Term:
    """One matrix product in a sum: factor * (weights[rows, start:stop] @ source)."""

    source: Tensor
    leaf: Tensor  # a tensor from which both the graph's product and `source` are computed
    layer: Dense
    rows: Array
    start: int
    stop: int
    factor: Array


@dataclass(frozen=True, eq=False)
class Affine:
    """A sum of the form norm * normalize(terms + peephole * c) + products + bias.

    The norm is optional. Arithmetic that would leave this form raises `NoMatch`.
    """

    bias: Array
    terms: tuple[Term, ...] = ()
    peephole: Array | None = None
    norm: Array | None = None
    products: tuple[Expression, ...] = ()  # of two values that both vary

    @property
    def constant(self) -> bool:
        return not self.terms and self.peephole is None and not self.products

    def __add__(self, other: Affine) -> Affine:
        first, second = (other, self) if self.constant else (self, other)
        if second.norm is not None or (first.norm is not None and not second.constant):
            raise NoMatch
        peepholes = [p for p in (first.peephole, second.peephole) if p is not None]
        return Affine(
            first.bias + second.bias,
            first.terms + second.terms,
            np.sum(peepholes, 0) if peepholes else None,
            first.norm,
            first.products + second.products,
        )

    def scaled(self, factor: Array | float, shift: float = 0.0) -> Affine:
        scale, bias = np.asarray(factor, FLOAT32), self.bias * np.float32(factor) + shift
        if self.norm is not None:
            return dataclasses.replace(self, bias=bias, norm=self.norm * scale)
        if self.products and (scale != 1).any():
            raise NoMatch
        terms = tuple(dataclasses.replace(t, factor=t.factor * scale) for t in self.terms)
        peephole = None if self.peephole is None else self.peephole * scale
        return Affine(bias, terms, peephole, None, self.products)


def affine(e: Expression, cell: Expression | None = None, depth: int = _MOST_DEPTH) -> Affine:
    """Read an expression as a pre-activation. `cell` is the state that a peephole may read."""
    zeros = np.zeros(len(e.columns), FLOAT32)
    if cell and e.equals(cell):
        return Affine(zeros, peephole=zeros + 1)
    if e.constant is not None:
        return Affine(e.constant)
    if not depth:
        raise NoMatch

    def inner(x: Expression) -> Affine:
        return affine(x, cell, depth - 1)

    match e.function:
        case "add":
            return inner(e.arguments[0]) + inner(e.arguments[1])
        case "subtract":
            return inner(e.arguments[0]) + inner(e.arguments[1]).scaled(-1)
        case "negative":
            return inner(e.arguments[0]).scaled(-1)
        case "divide" if (divisor := e.arguments[1].constant) is not None and divisor.all():
            return inner(e.arguments[0]).scaled(1 / divisor)
        case "multiply":
            for x, factor in e.in_both_orders("multiply"):
                if factor.constant is not None and not (cell and factor.equals(cell)):
                    return inner(x).scaled(factor.constant)
            return Affine(zeros, products=(e,))
        case "layer_norm" if e.node and isinstance(norm := e.node.layer, LayerNorm):
            before = inner(Expression(e.b, e.rows, e.node.operands[0], e.origin.columns))
            plain = before.norm is None and not before.products and not before.bias.any()
            whole = np.array_equal(e.origin.columns, np.arange(norm.weights.sizes[0]))
            if plain and whole and np.isclose(norm.epsilon, _NORM_EPSILON, atol=0):
                return dataclasses.replace(before, bias=norm.bias.array, norm=norm.weights.array)
            raise NoMatch
    return _product(e)


def _product(e: Expression) -> Affine:
    """Read an expression as a dense layer's output, with a term for each part of its input."""
    b, origin = e.b, e.origin
    if not (found := RowSource.of(b, origin.tensor)):
        raise NoMatch
    node, moves = found
    layer = node.layer
    assert isinstance(layer, Dense)
    if layer.bounds != UNBOUNDED and origin.clamped:
        raise NoMatch
    x, outputs = found.moved_input(b)
    if dims.product(x.shape[:-1]) != e.rows:
        raise NoMatch
    rows, terms, start = outputs[origin.columns], [], 0
    for part in joined_parts(b, x):
        source, stop = b.unreshaped(part), start + width(part, e.rows)
        leaf = node.operands[0] if moves else source
        terms.append(Term(source, leaf, layer, rows, start, stop, np.ones(len(rows), FLOAT32)))
        start = stop
    bias = layer.bias.real()[rows] if layer.bias else np.zeros(len(rows), FLOAT32)
    return Affine(bias, tuple(terms))


class GateWeights:
    """Cuts gates' weights out of those of dense layers. Steps that share them get one copy."""

    def __init__(self, b: Simplifier) -> None:
        self._identities = b.identities
        self._made: dict[Hashable, Tensor] = {}

    def of(self, form: Affine, sources: Sequence[Tensor]) -> Tensor:
        """Return the matrix that multiplies the concatenation of these sources."""
        terms = [term for source in sources for term in form.terms if term.source is source]
        if [term.source for term in terms] != list(sources):
            raise NoMatch
        same = self._identities.tensor
        key = tuple(
            (same(t.layer.weights), t.start, t.stop, t.rows.tobytes(), t.factor.tobytes())
            for t in terms
        )
        if key not in self._made:
            self._made[key] = _side_by_side([_block(term) for term in terms])
        return self._made[key]


def _block(term: Term) -> Tensor:
    """Return a term's matrix times its factor. Int8 weights stay int8 where they can."""
    block = weight_rows(term.layer.weights, term.rows, slice(term.start, term.stop))
    if (term.factor == 1).all():
        return block
    if block.dtype == INT8 and block.quantization and not block.zero_point and term.factor.all():
        signed = block.array * np.sign(term.factor).astype(np.int16)[:, None]
        if signed.max() <= np.iinfo(INT8).max:
            scales = block.quantization.scales * abs(term.factor)
            return Tensor.of(signed.astype(INT8), Quantization(tuple(scales)))
    return Tensor.of(block.real() * term.factor[:, None])


def weight_rows(weights: Tensor, rows: Array, columns: slice | EllipsisType = ...) -> Tensor:
    """Return some rows of a parameter, with their own scales."""
    scale = weights.quantization
    if scale and isinstance(scale.scale, tuple):
        scale = Quantization(tuple(scale.scales[rows]), scale.zero_point)
    return Tensor.of(weights.array[rows, columns], scale)


def _side_by_side(blocks: Sequence[Tensor]) -> Tensor:
    if len(blocks) == 1:
        return blocks[0]
    if len({(block.dtype, block.quantization) for block in blocks}) == 1:
        return Tensor.of(np.hstack([block.array for block in blocks]), blocks[0].quantization)
    return Tensor.of(np.hstack([block.real() for block in blocks]))
