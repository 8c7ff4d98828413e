"""Shape arithmetic that goes through floats, such as `ceil(length / 2)`."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from ...graph import Array, Dim, DType, Tensor, dims
from ...graph.compose import apply
from ...graph.layers import UNBOUNDED, Convert, Elementwise, Gather, Layer, Movement, Reshape
from ...graph.tensor import BOOL, FLOAT32, INT64
from .shapes import ShapeBuilder

_LARGEST = 2**24  # numerator or denominator; float32 is exact up to here
_MOST_ELEMENTS = 16
_LONGEST_CHECKED, _MOST_STEPS = 2**18, 36  # in `rounded_length`

_ON_NUMERATORS = ("add", "subtract", "minimum", "maximum", "negative", "abs")
_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")


class _Ratio(NamedTuple):
    """The exact value of a float tensor, as integers over a common denominator."""

    numerators: Tensor  # int64, or the bools of a comparison
    denominator: int


def simple_fraction(value: float) -> Fraction:
    """The simple fraction that a float32 stands for: 7/10 for 0.699999988."""
    simple = Fraction(value).limit_denominator(1000)
    return simple if np.float32(simple) == np.float32(value) else Fraction(value)


def rounded_length(
    n: Dim, function: str, constant: float, rounding: str, dtype: DType = FLOAT32
) -> Dim:
    """`floor` or `ceil` of a length times or over a positive constant, as `dtype` computes it.

    That is not always what the exact fraction gives: `ceil(50 * 0.3)` is 16 in float32. The two can
    differ only where the exact result is whole, and they do so in one run of lengths in each
    octave.
    """

    def in_floats(lengths: ArrayLike) -> Array:
        real = getattr(np, function)(np.asarray(lengths, dtype), dtype.type(constant))
        return np.asarray(getattr(np, rounding)(real).clip(0, 2.0**62), INT64)

    if isinstance(n, int):
        return int(in_floats(n))
    top, bottom = (
        simple_fraction(float(np.float32(constant))) ** (1 if function == "multiply" else -1)
    ).as_integer_ratio()
    exact = (n * top + (bottom - 1) * (rounding == "ceil")) // bottom
    multiples = np.arange(1, _LONGEST_CHECKED // max(top, bottom) + 1)
    if not len(multiples):
        return exact
    errors = in_floats(multiples * bottom) - multiples * top
    # Each change of the error is a step that starts at that multiple.
    steps = np.diff(errors, prepend=0)
    error = dims.total(
        int(steps[i]) * dims.less(int(i) * bottom, n) for i in np.flatnonzero(steps)[:_MOST_STEPS]
    )
    return exact + dims.equal(n % bottom, 0) * error


class FractionBuilder(ShapeBuilder):
    """Tracks the floats that are computed from lengths as exact ratios.

    When such a float is rounded to an integer again, shape arithmetic can go on from the ratio.
    """

    def __init__(self) -> None:
        super().__init__()
        self._ratios: dict[Tensor, _Ratio] = {}

    def add(self, layer: Layer, *inputs: Tensor | None, name: str = "") -> tuple[Tensor, ...]:
        outputs = super().add(layer, *inputs, name=name)
        y, operands = outputs[0], [x for x in inputs if x is not None]
        if y.data is not None or y.quantization or not _is_followed(y):
            return outputs
        if isinstance(layer, Convert):
            (x,) = operands
            if x in self._ratios and y.dtype.kind == "i":
                return (self.one(layer, self._rounded("trunc", x).numerators),)
            if y.dtype == FLOAT32 and x.dtype.kind == "i" and self.dims_of(x) is not None:
                self._ratios[y] = _Ratio(self.one(Convert(dtype=INT64), x), 1)
        elif any(x in self._ratios for x in operands):
            ratio = self._follow(layer, operands)
            if ratio and y.dtype == BOOL:
                return (ratio.numerators,)
            if ratio and ratio.denominator <= _LARGEST:
                self._ratios[y] = ratio
        return outputs

    def _dims_behind(self, x: Tensor) -> Array | None:
        ratio = self._ratios.get(x)
        return self.dims_of(ratio.numerators) if ratio else super()._dims_behind(x)

    def inherit(self, placeholder: Tensor, outer: Self, x: Tensor) -> None:
        super().inherit(placeholder, outer, x)
        if (ratio := outer._ratios.get(x)) and (tops := outer.dims_of(ratio[0])) is not None:
            self._ratios[placeholder] = _Ratio(self.lengths(tops), ratio.denominator)

    def _follow(self, layer: Layer, operands: list[Tensor]) -> _Ratio | None:
        if isinstance(layer, Gather):
            top, bottom = self._ratios[operands[0]]
            return _Ratio(self.one(layer, top, operands[1]), bottom)
        plain = isinstance(layer, Elementwise) and layer.bounds == UNBOUNDED
        function = layer.function if isinstance(layer, Elementwise) and plain else None
        ratios = [ratio for x in operands if (ratio := self._ratios.get(x) or _constant(x))]
        if len(ratios) != len(operands):
            return None
        if isinstance(layer, Movement | Reshape) or function in _ON_NUMERATORS + _COMPARISONS:
            common = math.lcm(*(ratio.denominator for ratio in ratios))
            if common > _LARGEST:
                return None
            tops = (
                top if bottom == common else apply(self, "multiply", top, common // bottom)
                for top, bottom in ratios
            )
            return _Ratio(self.one(layer, *tops), common)
        if function in ("floor", "ceil", "trunc"):
            return self._rounded(function, operands[0])
        if function not in ("multiply", "divide"):
            return None
        left, right = ratios
        other = right if function == "multiply" else _constant(operands[1], inverted=True)
        return other and _Ratio(
            apply(self, "multiply", left.numerators, other.numerators),
            left.denominator * other.denominator,
        )

    def _rounded(self, function: str, x: Tensor) -> _Ratio:
        if (scaled := self._scaled_lengths(function, x)) is not None:
            return _Ratio(self.lengths(scaled), 1)
        top, bottom = ratio = self._ratios[x]
        if bottom == 1:
            return ratio
        top = apply(self, "add", top, bottom - 1) if function == "ceil" else top
        division = "divide" if function == "trunc" else "floor_divide"
        return _Ratio(apply(self, division, top, bottom), 1)

    def _scaled_lengths(self, rounding: str, x: Tensor) -> Array | None:
        """The rounded elements of x, if it is lengths times or over positive constants."""
        node = self.producers.get(x)
        function = node.layer.function if node and isinstance(node.layer, Elementwise) else ""
        if not node or function not in ("multiply", "divide"):
            return None
        lengths, constant = node.operands
        if function == "multiply" and lengths.data is not None:
            lengths, constant = constant, lengths
        ratio = self._ratios.get(lengths)
        known = self.dims_of(ratio.numerators) if ratio and ratio.denominator == 1 else None
        if known is None or constant.data is None or not (constant.data > 0).all():
            return None
        if any(dims.bounds(n)[0] < 0 for n in known.flat) and rounding == "trunc":
            return None
        rounding = "ceil" if rounding == "ceil" else "floor"
        factors = (self.twin(constant) if self.is_float64(constant) else constant).array
        each = np.frompyfunc(
            lambda n, c: rounded_length(n, function, c, rounding, factors.dtype), 2, 1
        )
        return np.array(each(known, factors), object)


def _is_followed(x: Tensor) -> bool:
    return isinstance(size := x.size, int) and size <= _MOST_ELEMENTS


def _constant(x: Tensor, inverted: bool = False) -> _Ratio | None:
    if x.data is None or x.dtype != FLOAT32 or not _is_followed(x) or not np.isfinite(x.data).all():
        return None
    if inverted and not x.data.all():
        return None
    values = [
        simple_fraction(value) ** (-1 if inverted else 1) for value in x.data.ravel().tolist()
    ]
    common = math.lcm(*(value.denominator for value in values))
    tops = [int(value * common) for value in values]
    if max(common, *map(abs, tops), 0) > _LARGEST:
        return None
    return _Ratio(Tensor.of(np.array(tops, INT64).reshape(x.sizes)), common)
