"""Reads what an ONNX file declares about itself."""

from __future__ import annotations

from ..header import Declaration, Header
from .protos import ModelProto, TensorProto, ValueInfoProto, text
from .tensors import declared_axis

_TYPE_NAMES = {code: name.lower() for name, code in TensorProto.DataType.items()}


def header_of(model: ModelProto) -> Header:
    graph = model.graph
    initialized = {proto.name for proto in graph.initializer}
    return Header(
        {text(entry.key): text(entry.value) for entry in model.metadata_props},
        {
            "producer_name": text(model.producer_name),
            "graph_name": text(graph.name),
            "domain": text(model.domain),
            "description": text(model.doc_string),
            "graph_description": text(graph.doc_string),
            "version": model.model_version if model.HasField("model_version") else 2**63 - 1,
        },
        tuple(_declaration(x) for x in graph.input if x.name not in initialized),
        tuple(map(_declaration, graph.output)),
        # Up to version 3 of the format, every initializer had to be listed as an input.
        tuple(
            _declaration(x) for x in graph.input if x.name in initialized and model.ir_version > 3
        ),
    )


def _declaration(value: ValueInfoProto) -> Declaration:
    kind = value.type.tensor_type
    shape = tuple(map(declared_axis, kind.shape.dim)) if kind.HasField("shape") else None
    return Declaration(text(value.name), _TYPE_NAMES.get(kind.elem_type, "undefined"), shape)
