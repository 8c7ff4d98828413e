"""What every layer has, and the checks that they share."""

from __future__ import annotations

import dataclasses
import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self, TypeAlias, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from .. import dims
from ..dims import Dim, Shape, Size
from ..tensor import DType, Tensor

Match: TypeAlias = Literal["litert", "micro"] | None
Bounds: TypeAlias = tuple[float, float]
UNBOUNDED: Bounds = (-math.inf, math.inf)
RELU: Bounds = (0.0, math.inf)


T = TypeVar("T")


def remembered(method: Callable[..., T]) -> Callable[..., T]:
    """Memoize a method of a frozen layer, which every new input shape calls again."""
    answers: WeakKeyDictionary[Any, dict[Any, T]] = WeakKeyDictionary()

    @functools.wraps(method)
    def ask(layer: Any, *question: Any) -> T:
        known = answers.setdefault(layer, {})
        if question not in known:
            known[question] = method(layer, *question)
        return known[question]

    return ask


class Parameters:
    """A frozen dataclass whose tensors may be given as NumPy arrays, and tuples as lists."""

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            if isinstance(value, np.ndarray):
                object.__setattr__(self, name, Tensor.of(value))
            elif isinstance(value, list):
                object.__setattr__(self, name, tuple(value))

    def parameters(self) -> Iterator[tuple[str, Tensor]]:
        """Every parameter tensor, with a name such as `forget_gate.bias`."""
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                yield name, value
            elif isinstance(value, Parameters):
                yield from ((f"{name}.{inner}", tensor) for inner, tensor in value.parameters())

    def map_parameters(self, function: Callable[[Tensor], Tensor]) -> Self:
        changes = {
            name: function(value) if isinstance(value, Tensor) else value.map_parameters(function)
            for name, value in vars(self).items()
            if isinstance(value, Tensor | Parameters)
        }
        return self.replace(**changes)

    def description(self) -> Self:
        """The same structure without data."""
        return self.map_parameters(lambda tensor: tensor.like(tensor.shape))

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


@dataclass(frozen=True, eq=False, kw_only=True)
class Layer(Parameters):  # not an ABC, whose `isinstance` is several times slower
    """An operation and its parameters, apart from any graph.

    The same rules run twice: on free axes when a model is built, and on real lengths for each new
    input shape. They read descriptions only, never data.
    """

    kind: ClassVar[str]
    arity: ClassVar[tuple[int, float]] = (1, 1)  # the fewest and the most inputs

    match: Match = None  # the runtime whose integer arithmetic to reproduce, faults included

    def problems(self, *inputs: Any) -> Iterator[str]:
        """Every reason why this layer cannot take these tensors."""
        return iter(())

    @abstractmethod
    def outputs(self, *inputs: Any) -> tuple[Tensor, ...]:
        """New tensors that describe the results."""

    def map_dims(self, function: Callable[[Size], Dim]) -> Self:
        """This layer with each free length in its options replaced; itself if there is none."""

        def mapped(value: Any) -> Any:
            if isinstance(value, Size):
                return function(value)
            return tuple(map(mapped, value)) if type(value) is tuple else value

        options = vars(self)
        changes = {
            name: new for name in self._sized() if (new := mapped(options[name])) != options[name]
        }
        return self.replace(**changes) if changes else self

    def symbols(self) -> set[dims.Symbol]:
        """The symbols that its options depend on."""
        found: set[dims.Symbol] = set()

        def note(size: Size) -> Size:
            found.update(dims.symbols(size))
            return size

        self.map_dims(note)
        return found

    @remembered
    def _sized(self) -> list[str]:
        """The options that hold a free length."""

        def holds(value: Any) -> bool:
            return any(map(holds, value)) if type(value) is tuple else isinstance(value, Size)

        return [name for name, value in vars(self).items() if holds(value)]


def expect(
    name: str,
    tensor: Tensor,
    shape: Shape | None = None,
    dtypes: Sequence[DType] = (),
    *,
    scaled: bool = False,
    per_channel: bool = False,
) -> Iterator[str]:
    """Check one tensor. `scaled` asks for a quantization if it is an integer."""
    if shape is not None and dims.shapes_differ(tensor.shape, shape):
        yield f"{name} has shape {list(tensor.shape)}, but needs {list(shape)}"
    if dtypes and tensor.dtype not in dtypes:
        yield f"{name} is {tensor.dtype}, but needs to be {' or '.join(map(str, dtypes))}"
    elif tensor.quantization:
        channels = tensor.shape[0] if per_channel and tensor.shape else 1
        yield from (f"{name} {p}" for p in tensor.quantization.problems(tensor.dtype, channels))
    elif scaled and tensor.dtype.kind in "iu":
        yield f"{name} is {tensor.dtype}, but has no scale"


def expect_axes(tensor: Tensor, *axes: int) -> Iterator[str]:
    if len(set(axes)) != len(axes) or not all(0 <= axis < tensor.rank for axis in axes):
        yield f"axes {list(axes)} do not fit an input of shape {list(tensor.shape)}"


def expect_alike(*tensors: Tensor) -> Iterator[str]:
    """Tensors whose elements are mixed without arithmetic."""
    if len({tensor.dtype for tensor in tensors}) > 1:
        yield f"inputs differ in type: {', '.join(str(tensor.dtype) for tensor in tensors)}"
    elif len({tensor.quantization for tensor in tensors}) > 1:
        yield "inputs differ in scale or zero point"


def expect_broadcast(*shapes: Shape) -> Iterator[str]:
    for lengths in _aligned(shapes):
        known = [n for n in lengths if isinstance(n, int) and n != 1]
        if any(n != known[0] for n in known[1:]):
            yield f"shapes {' and '.join(str(list(s)) for s in shapes)} do not broadcast"
            return


def broadcast(*shapes: Shape) -> Shape:
    """NumPy's rule. Free lengths that meet are taken to be equal until they are known."""
    return tuple(
        min((n for n in lengths if n != 1), key=lambda n: isinstance(n, Size), default=1)
        for lengths in _aligned(shapes)
    )


def _aligned(shapes: Sequence[Shape]) -> Iterator[Shape]:
    rank = max(map(len, shapes))
    return zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
