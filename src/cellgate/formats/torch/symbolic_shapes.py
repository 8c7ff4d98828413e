"""Symbolic shapes, for tracing a module with dynamic axes.

The terms are those of `torch.compile`. Every axis of every input starts as a symbol, whose *hint*
is its length in the example. When the module needs an axis at a certain length, it is
*specialized*. When it needs two axes to be equal, one symbol *replaces* the other. Either way the
trace restarts. A comparison of lengths becomes a *guard*, which is checked on each call.
"""

from __future__ import annotations

import itertools
import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from ...graph import Dim, Shape, Tensor, dims
from ...graph import layers as ly
from ...ops.builders.shapes import ShapeBuilder
from ...ops.values import Value


class Restart(BaseException):
    """Aborts the trace.

    It is a `BaseException`, so that no `except Exception` in `forward` stops it.
    """


class ShapeEnv:
    """What is known about the inputs' axes. It is kept when the trace restarts."""

    def __init__(self) -> None:
        self.example: dict[str, int] = {}
        self.replacements: dict[str, Dim] = {}  # a length, or an earlier axis
        self.guards: list[Dim] = []  # comparisons of lengths that held for the example
        self.changed = False  # since this run began

    def axis(self, name: str, length: int) -> Dim:
        """Declare an axis with its hint, and return what it is known to be."""
        self.example[name] = length
        dim: Dim = dims.free(name, usual=length)
        while (known := dims.substitute(dim, self.replacements)) != dim:
            dim = known
        return dim

    def hint(self, dim: Dim) -> int:
        """The value of a length for the example."""
        return dims.known(dims.substitute(dim, self.example))

    def specialize(self, dim: Dim) -> int:
        """Fix every axis that a length depends on, and return its value."""
        self._replace({name: self.example[name] for name in self._names(dim)})
        return self.hint(dim)

    def equate(self, a: Dim, b: Dim) -> None:
        """Make two lengths equal, if their hints are, with as few replacements as possible.

        Two formulas that cannot be shown to agree are left to the layers' own checks.
        """
        if a == b or self.hint(a) != self.hint(b):
            return
        names = self._names(a, b)
        for earlier, later in itertools.combinations(names, 2):
            tie = {later: self.axis(earlier, self.example[earlier])}
            if self.example[earlier] == self.example[later] and dims.substitute(a - b, tie) == 0:
                self._replace(tie)
                return
        if isinstance(a, int) or isinstance(b, int):
            self.specialize(a - b)

    def quotient(self, size: Dim, divisor: Dim) -> Dim:
        """The length that -1 stands for in a shape.

        The layers refuse the inputs that it does not fit. Axes that the numbers in the shape spell
        out are specialized, as the frequency axis is in `reshape(batch, -1, 5, 8)`. Beside a length
        that was divided, as when steps are joined in pairs, -1 is a constant if it stays the same
        at twice the lengths.
        """
        if size // divisor * divisor == size:
            return size // divisor
        names, used = self._names(size, divisor), self._names(divisor)
        others, ones = [name for name in names if name not in used], dict.fromkeys(names, 1)
        for count in range(len(others)):
            for spelled in itertools.combinations(reversed(others), count + 1):
                fixed: dict[str, Dim] = {name: self.example[name] for name in spelled}
                if dims.substitute(size - divisor, ones | fixed) == 0:
                    self._replace(fixed)
                    raise Restart
        env = dims.product(dims.free(name) for name in used)
        if divisor // env * env == divisor:
            return size // divisor
        usual = self.hint(size) // self.hint(divisor)
        fixed = {name: self.example[name] for name in others}
        doubled = {name: 2 * self.example[name] for name in used}
        if dims.substitute(size - usual * divisor, fixed | doubled) != 0:
            return size // divisor
        if fixed:
            self._replace(fixed)
            raise Restart
        return usual

    def _names(self, *lengths: Dim) -> list[str]:
        used = {symbol.name for dim in lengths for symbol in dims.symbols(dim)}
        return [name for name in self.example if name in used]

    def _replace(self, facts: dict[str, Dim]) -> None:
        self.changed |= bool(facts)
        self.replacements |= facts


class TracingBuilder(ShapeBuilder):
    """A builder that infers from each layer which lengths must be equal."""

    def __init__(self, env: ShapeEnv) -> None:
        super().__init__()
        self.env = env

    def add(self, layer: ly.Layer, *inputs: Any, name: str = "") -> tuple[Tensor, ...]:
        for a, b in self._equalities(layer, *inputs):
            self.env.equate(a, b)
        if self.env.changed:
            raise Restart
        return super().add(layer, *inputs, name=name)

    def _equalities(self, layer: ly.Layer, *inputs: Any) -> Iterable[tuple[Dim, Dim]]:
        shapes: list[Shape] = [x.shape for x in inputs if x is not None]
        match layer:
            case ly.Elementwise():
                return self._broadcasting(shapes)
            case ly.Broadcast():
                return self._broadcasting([shapes[0], layer.shape])
            case ly.MatMul():
                leading = self._broadcasting([shape[:-2] for shape in shapes])
                return [(shapes[0][-1], shapes[1][-2]), *leading]
            case ly.Dense() | ly.LayerNorm():
                return [(shapes[0][-1], layer.weights.shape[-1])]
            case ly.Conv():
                return [(shapes[0][-1], layer.weights.shape[-1] * layer.groups)]
            case ly.Recurrent():
                pairs: list[tuple[Dim, Dim]] = [(shapes[0][-1], layer.input_size)]
                pairs += [(layer.batch(inputs[0]), shape[0]) for shape in shapes[1:]]
                states = zip(shapes[1:], layer.states(inputs[0]), strict=False)
                return [*pairs, *((given[-1], wanted.shape[-1]) for given, wanted in states)]
            case ly.Concat() | ly.GatherElements() | ly.ScatterElements():
                across = (n for i, n in enumerate(zip(*shapes, strict=True)) if i != layer.axis)
                return [pair for lengths in across for pair in itertools.pairwise(lengths)]
            case ly.Reshape():
                return [(inputs[0].size, dims.product(layer.shape))]
        return ()

    def _broadcasting(self, shapes: Sequence[Shape]) -> Iterable[tuple[Dim, Dim]]:
        for lengths in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
            longest = max((n for n in lengths if n != 1), key=self.env.hint, default=1)
            for n in lengths:
                yield n, longest if self.env.hint(n) == self.env.hint(longest) and n != 1 else 1


def shape_env(x: Value) -> ShapeEnv:
    assert isinstance(x.builder, TracingBuilder)
    return x.builder.env


def _arithmetic(function: Callable[[Any, Any], Any], exact: bool = True) -> tuple[Any, Any]:
    """An operator method and its reflection. One that is not `exact` on dims specializes them."""

    def forward(self: Length, other: Any, order: int = 1) -> Any:
        if isinstance(other, torch.Tensor):
            return NotImplemented
        if exact and isinstance(other, int | Length):
            return length(self.builder, function(*(self.dim, dim_of(other))[::order]))
        return function(*(int(self), int(other) if isinstance(other, Length) else other)[::order])

    return forward, lambda self, other: forward(self, other, -1)


def _comparison(condition: Callable[[Dim, Dim], Dim], plain: Callable[[Any, Any], bool]) -> Any:
    def compare(self: Length, other: Any) -> Any:
        if isinstance(other, float):
            return plain(int(self), other)
        if not isinstance(other, int | Length):
            return NotImplemented
        env, a, b = self.builder.env, self.dim, dim_of(other)
        holds = bool(env.hint(condition(a, b)))
        if plain in (operator.eq, operator.ne):
            env.equate(a, b)
        env.guards.append(condition(a, b) if holds else 1 - condition(a, b))
        return holds

    return compare


class Length(torch.SymInt):
    """What `x.size(i)` returns for a free axis. As a `SymInt`, it passes PyTorch's argument checks.

    Integer arithmetic stays symbolic, and a comparison adds a guard. Anything else, such as
    `range(n)`, specializes the axis.
    """

    def __init__(self, builder: TracingBuilder, dim: Dim) -> None:
        self.builder, self.dim = builder, dim

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv)
    __mod__, __rmod__ = _arithmetic(operator.mod)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv, exact=False)
    __pow__, __rpow__ = _arithmetic(operator.pow, exact=False)
    __eq__ = _comparison(dims.equal, operator.eq)
    __ne__ = _comparison(lambda a, b: 1 - dims.equal(a, b), operator.ne)
    __lt__ = _comparison(dims.less, operator.lt)
    __gt__ = _comparison(lambda a, b: dims.less(b, a), operator.gt)
    __le__ = _comparison(lambda a, b: 1 - dims.less(b, a), operator.le)
    __ge__ = _comparison(lambda a, b: 1 - dims.less(a, b), operator.ge)

    @property
    def node(self) -> Any:
        """`torch.FloatTensor` and its like read this. After the restart they get a plain number."""
        self.builder.env.specialize(self.dim)
        raise Restart

    def __neg__(self) -> Any:
        return self * -1

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        return self.builder.env.specialize(self.dim)

    __int__ = __index__

    def __hash__(self) -> int:
        """einops caches by shape, but has a symbolic path for lengths that cannot be hashed."""
        if sys._getframe(1).f_globals.get("__package__") == "einops":
            raise TypeError("a free length cannot be hashed")
        return int(self)

    def __float__(self) -> float:
        return float(int(self))

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        """NumPy's functions, such as `np.sqrt`, get the plain number."""
        numbers = (int(n) if isinstance(n, Length) else n for n in inputs)
        return getattr(ufunc, method)(*numbers, **options)

    def __format__(self, spec: str) -> str:
        """Formatting specializes the axis, since the text may be a key that chooses a result."""
        return format(int(self), spec)

    def __str__(self) -> str:
        return str(int(self))

    def __repr__(self) -> str:
        """Printing a shape specializes nothing."""
        return repr(self.builder.env.hint(self.dim))


def length(builder: TracingBuilder, dim: Dim) -> int | Length:
    return dim if isinstance(dim, int) else Length(builder, dim)


def dim_of(n: int | Length) -> Dim:
    return n.dim if isinstance(n, Length) else n
