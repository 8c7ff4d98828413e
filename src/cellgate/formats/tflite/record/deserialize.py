"""Rebuilds a graph from its JSON record, checking each value against the type of its field."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import types
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ....errors import FileError, UnsupportedError
from ....graph import Dim, DType, Graph, GraphBuilder, Quantization, Size, Tensor, Variable, dims
from ....graph import layers as ly
from ....graph.scan import Scan
from ...fixed_inputs import fixed_inputs
from ..file import schema
from ..file.decoded import File, entry

_KINDS = {
    vars(layer)["kind"]: layer
    for layer in (*vars(ly).values(), Scan)
    if isinstance(layer, type) and "kind" in vars(layer)
}
_DTYPES = {dtype.name: dtype for dtype in schema.TYPE_CODES}
_CALLS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "min": dims.minimum,
    "max": dims.maximum,
    "equal": dims.equal,
    "less": dims.less,
    "div": lambda a, b: 0 if b == 0 else a // b,
}
_MOST_TERMS = 256
_hints = functools.cache(typing.get_type_hints)


@dataclass(frozen=True)
class _Edge:
    shape: tuple[Dim, ...]
    dtype: DType
    quantization: Quantization | None
    name: str = ""
    buffer: int = 0
    rounded: bool = False


@dataclass(frozen=True)
class _Variable:
    name: str
    read: _Edge
    initial: Tensor
    written: int | Tensor


@dataclass(frozen=True)
class _Node:
    name: str
    kind: str
    layer: dict  # type: ignore[type-arg]  # its class comes from `kind`
    inputs: tuple[int | Tensor | None, ...]


@dataclass(frozen=True)
class _Output:
    name: str
    tensor: int | Tensor


@dataclass(frozen=True)
class _Record:
    inputs: tuple[_Edge, ...]
    variables: tuple[_Variable, ...]
    nodes: tuple[_Node, ...]
    outputs: tuple[_Output, ...]


class _TypeMismatch(Exception):
    """A value is not of the type that is wanted."""


def deserialize(description: Any, file: File, fixed: Mapping[str, Any]) -> Graph:
    try:
        return _graph(description, _Decoder(file), fixed)
    except (_TypeMismatch, RecursionError) as error:
        raise FileError(f"the file's record of the model is damaged: {error}") from None


def _graph(description: Any, values: _Decoder, fixed: Mapping[str, Any]) -> Graph:
    record: _Record = values.of(_Record, description)
    builder = GraphBuilder()
    if any(isinstance(n, Size) and not n.symbol for x in record.inputs for n in x.shape):
        raise _TypeMismatch("an input's axis is a formula")
    given = [Tensor(x.shape, x.dtype, x.quantization, name=x.name) for x in record.inputs]
    constants = fixed_inputs(given, fixed)
    for x, constant in constants.items():
        values.known |= {repr(n): m for n, m in zip(x.shape, constant.shape, strict=True)}
        if constant.size == 1 and constant.dtype.kind != "f":
            values.known[x.name] = int(constant.array.item())
    edges = [
        constants.get(x) or builder.input(x.name, values.sized(x.shape), x.dtype, x.quantization)
        for x in given
    ]
    for i in (i for i, x in enumerate(record.inputs) if x.rounded and edges[i].data is None):
        place = builder.inputs.index(edges[i])
        builder.inputs[place] = edges[i] = dataclasses.replace(edges[i], rounded=True)
    reads = [Tensor(v.read.shape, v.read.dtype, v.read.quantization) for v in record.variables]
    edges += reads
    edge = values.add_nodes(builder, record, edges)
    single = (x for x in given if x.size == 1 and x.dtype.kind != "f")
    axes = (*(n for x in given for n in x.shape), *(dims.control(x.name) for x in single))
    measured = (node.layer.symbols() for node in builder.nodes if node.kind == ly.Measure.kind)
    if values.symbols.difference(*map(dims.symbols, axes), *measured):
        raise _TypeMismatch("a length comes from no input")
    for variable, read in zip(record.variables, reads, strict=True):
        written, initial = edge(variable.written), variable.initial
        if {written.dtype, initial.dtype} != {read.dtype} or written.rank != read.rank:
            raise _TypeMismatch(f"variable {variable.name!r} changes its type or rank")
        builder.variables.append(Variable(variable.name, read, written, initial.array))
    return builder.graph([edge(y.tensor) for y in record.outputs], [y.name for y in record.outputs])


class _Decoder:
    """Decodes JSON values by the type annotations of the dataclasses that they describe."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.symbols: set[dims.Symbol] = set()
        self.known: dict[str, Dim] = {}  # the symbols that `fixed` gives a value

    def sized(self, shape: tuple[Dim, ...]) -> tuple[Dim, ...]:
        return tuple(dims.substitute(n, self.known) for n in shape)

    def of(self, wanted: Any, value: Any) -> Any:
        origin, options = typing.get_origin(wanted), typing.get_args(wanted)
        if origin in (typing.Union, types.UnionType):
            for option in options:
                with contextlib.suppress(_TypeMismatch):
                    return self.of(option, value)
        elif origin is Literal:
            if value in options:
                return value
        elif origin is tuple and type(value) is list:
            each = [options[0]] * len(value) if options[-1] is ... else options
            if len(each) == len(value):
                return tuple(map(self.of, each, value))
        elif origin is np.dtype:
            if type(value) is str and value in _DTYPES:
                return _DTYPES[value]
        elif wanted in (int, bool) and type(value) in (int, bool):
            if abs(value) <= 2**63:
                return wanted(value)
        elif wanted is float and (type(value) is float or value in ("inf", "-inf", "nan")):
            return float(value)
        elif wanted is float and type(value) is int:
            return float(self.of(int, value))
        elif type(value) is wanted:
            return value
        elif dataclasses.is_dataclass(wanted) and type(value) is dict:
            return self._object(wanted, value)
        raise _TypeMismatch(f"{type(value).__name__} where {wanted} belongs")

    def _object(self, wanted: Any, value: dict[str, Any]) -> Any:
        if wanted is Size:
            return dims.substitute(self._sum(value.get("sum")), self.known)
        if wanted is Graph:
            return self._body(self.of(_Record, value))
        if wanted is Tensor:
            return self._constant(self.of(_Edge, value))
        fields, hints = {f.name: f for f in dataclasses.fields(wanted)}, _hints(wanted)
        if unknown := sorted(value.keys() - fields.keys()):
            raise UnsupportedError(f"this release has no option {unknown[0]!r}: upgrade cellgate")
        for name, field in fields.items():
            if name not in value and field.default is dataclasses.MISSING:
                raise _TypeMismatch(f"{name} is missing")
        return wanted(**{name: self.of(hints[name], item) for name, item in value.items()})

    def add_nodes(
        self, builder: GraphBuilder, record: _Record, edges: list[Tensor]
    ) -> Callable[[int | Tensor], Tensor]:
        """Add the record's nodes, and return a function that finds a tensor by its number."""

        def edge(x: int | Tensor) -> Tensor:
            return x if isinstance(x, Tensor) else entry(edges, x, "tensor")

        for node in record.nodes:
            if node.kind not in _KINDS:
                raise UnsupportedError(f"this release has no {node.kind!r} layer: upgrade cellgate")
            inputs = (None if x is None else edge(x) for x in node.inputs)
            layer = self.of(_KINDS[node.kind], node.layer)
            if isinstance(layer, ly.Elementwise) and "float32_multiplier" not in node.layer:
                layer = layer.replace(float32_multiplier=bool(layer.output))  # older records
            edges += builder.add(layer, *inputs, name=node.name)
        return edge

    def _body(self, record: _Record) -> Graph:
        """The body of a loop. The `Scan` that holds it checks its inputs."""
        builder = GraphBuilder()
        builder.inputs += [Tensor(x.shape, x.dtype, x.quantization) for x in record.inputs]
        if record.variables or any(any(x.problems()) for x in builder.inputs):
            raise _TypeMismatch("a loop's body has wrong inputs")
        edge, outputs = self.add_nodes(builder, record, list(builder.inputs)), record.outputs
        return builder.graph([edge(y.tensor) for y in outputs], [y.name for y in outputs])

    def _constant(self, x: _Edge) -> Tensor:
        shape = [n if isinstance(n, int) else -1 for n in x.shape]
        stored = self.file.constant(schema.Tensor(shape, schema.TYPE_CODES[x.dtype], x.buffer))
        if stored is None:
            raise _TypeMismatch("a constant has no data")
        if x.quantization and any(x.quantization.problems(x.dtype, shape[0] if shape else 1)):
            raise _TypeMismatch("a constant's scales do not fit it")
        return Tensor.exactly(stored.array, x.quantization)

    def _sum(self, terms: Any) -> Dim:
        if type(terms) is not list or not all(type(term) is list and term for term in terms):
            raise _TypeMismatch("a length is no sum of terms")
        if len(terms) > _MOST_TERMS:
            raise _TypeMismatch("a length's formula is too long")
        products = []
        for coefficient, *factors in terms:
            product = self.of(int, coefficient)
            for factor in factors:
                product = product * self._factor(factor)
                if len(repr(product)) > 16 * _MOST_TERMS:
                    raise _TypeMismatch("a length's formula is too long")
            products.append(product)
        return dims.total(products)

    def _factor(self, value: Any) -> Dim:
        if type(value) is dict:
            symbol = self.of(dims.Symbol, value)
            self.symbols.add(symbol)
            return Size((((symbol,), 1),))
        name, a, b = self.of(tuple[str, Dim, Dim], value)
        if name not in _CALLS:
            raise _TypeMismatch(f"there is no function {name!r} of lengths")
        return _CALLS[name](a, b)
