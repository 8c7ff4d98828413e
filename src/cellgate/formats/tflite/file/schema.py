"""The tables of a .tflite file, as far as cellgate uses them. Fields are in the format's order."""

# ruff: noqa: RUF009

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ....graph.layers import RELU, UNBOUNDED, Bounds
from ....graph.layers.lstm import GATES
from .flatbuffer import Field, field

IDENTIFIER = b"TFL3"
VERSION = 3
DEFAULT_SIGNATURE = "serving_default"

TYPES = {
    code: np.dtype(name)
    for code, name in {
        0: "float32", 1: "float16", 2: "int32", 3: "uint8", 4: "int64", 6: "bool", 7: "int16",
        9: "int8", 10: "float64", 12: "uint64", 15: "uint32", 16: "uint16",
    }.items()
}  # fmt: skip
TYPE_CODES = {dtype: code for code, dtype in TYPES.items()}
RESOURCE, INT4 = 13, 17
OTHER_TYPES = {
    5: "string", 8: "complex64", 11: "complex128", 13: "a resource",
    14: "a variant", 17: "int4", 18: "bfloat16",
}  # fmt: skip

SAME, VALID = 0, 1

# Fused activations by code: those that clamp, and those inside a recurrent cell.
BOUNDS: dict[int, Bounds] = {0: UNBOUNDED, 1: RELU, 2: (-1.0, 1.0), 3: (0.0, 6.0)}
CELL_ACTIVATIONS = {1: "relu", 2: "relu_n1_to_1", 3: "relu6", 4: "tanh"}
TANH = 4

CLAMPS: dict[str, Bounds] = {
    "RELU": (0.0, math.inf),
    "RELU6": (0.0, 6.0),
    "RELU_N1_TO_1": (-1.0, 1.0),
    "RELU_0_TO_1": (0.0, 1.0),
}

FUNCTIONS = {
    "ABS": "abs", "CEIL": "ceil", "COS": "cos", "EXP": "exp", "FLOOR": "floor",
    "HARD_SWISH": "hard_swish", "LOG": "log", "LOGICAL_NOT": "not", "LOGISTIC": "sigmoid",
    "NEG": "negative", "ROUND": "round", "RSQRT": "rsqrt", "SIGN": "sign", "SIN": "sin",
    "SQRT": "sqrt", "TANH": "tanh",
    "ADD": "add", "ATAN2": "atan2", "BITWISE_XOR": "xor", "DIV": "divide", "EQUAL": "equal",
    "FLOOR_DIV": "floor_divide", "FLOOR_MOD": "modulo", "GREATER": "greater",
    "GREATER_EQUAL": "greater_equal", "LESS": "less", "LESS_EQUAL": "less_equal",
    "LOGICAL_AND": "and", "LOGICAL_OR": "or", "MAXIMUM": "maximum", "MINIMUM": "minimum",
    "MUL": "multiply", "NOT_EQUAL": "not_equal", "POW": "pow", "PRELU": "prelu",
    "SQUARED_DIFFERENCE": "squared_difference", "SUB": "subtract",
    "SELECT_V2": "where",
}  # fmt: skip

REDUCTIONS = {
    "SUM": "sum", "MEAN": "mean", "REDUCE_PROD": "product", "REDUCE_MAX": "max",
    "REDUCE_MIN": "min", "REDUCE_ANY": "max", "REDUCE_ALL": "min",
}  # fmt: skip

POOLS = {"MAX_POOL_2D": "max", "AVERAGE_POOL_2D": "mean"}

# The operands of one direction of a fused LSTM, from operand 1 on, as (gate, role).
LSTM_PARAMETERS = (
    *((gate, "input") for gate in GATES),
    *((gate, "recurrent") for gate in GATES),
    *((gate, "peephole") for gate in GATES if gate != "cell"),
    *((gate, "bias") for gate in GATES),
    ("projection", "weights"),
    ("projection", "bias"),
)
LSTM_STATE = (18, 19)
LSTM_NORMS = tuple((gate, "norm") for gate in GATES)  # from operand 20 on
BASIC_KERNEL = 1

_WINDOW = "padding:b stride_w:i stride_h:i"
_CLIPS = "activation:b cell_clip:f projection_clip:f"

# Operators, the union tag of their options, and its fields as name:kind[:default].
_OPTIONS = (
    ("CONV_2D", 1, f"{_WINDOW} activation:b dilation_w:i:1 dilation_h:i:1"),
    ("DEPTHWISE_CONV_2D", 2, f"{_WINDOW} multiplier:i activation:b dilation_w:i:1 dilation_h:i:1"),
    ("AVERAGE_POOL_2D L2_POOL_2D MAX_POOL_2D", 5, f"{_WINDOW} window_w:i window_h:i activation:b"),
    ("RNN", 7, "activation:b asymmetric:?"),
    ("FULLY_CONNECTED", 8, "activation:b shuffled:b keep_dims:? asymmetric:?"),
    ("SOFTMAX", 9, "beta:f"),
    ("CONCATENATION", 10, "axis:i activation:b"),
    ("ADD", 11, "activation:b power_of_two:?:1"),
    ("L2_NORMALIZATION", 12, "activation:b"),
    ("LSTM", 14, f"{_CLIPS} kernel:b asymmetric:?"),
    ("RESIZE_BILINEAR", 15, "height:i width:i align_corners:? half_pixel:?"),
    ("RESHAPE", 17, "shape:vector"),
    ("SPACE_TO_DEPTH", 19, "block:i"),
    ("MUL", 21, "activation:b"),
    ("GATHER", 23, "axis:i batch_dims:i"),
    (" ".join(REDUCTIONS), 27, "keep_dims:?"),
    ("SUB", 28, "activation:b power_of_two:?:1"),
    ("DIV", 29, "activation:b"),
    ("SQUEEZE", 30, "axes:vector"),
    ("UNIDIRECTIONAL_SEQUENCE_RNN", 31, "time_major:? activation:b asymmetric:?"),
    ("STRIDED_SLICE", 32, "begin:i end:i ellipsis:i new_axis:i shrink:i offset:?"),
    ("SPLIT", 35, "count:i"),
    ("ARG_MAX", 40, "type:b"),
    ("TRANSPOSE_CONV", 49, f"{_WINDOW} activation:b"),
    ("SHAPE", 55, "type:b"),
    ("ARG_MIN", 57, "type:b"),
    ("PACK", 59, "count:i axis:i"),
    ("ONE_HOT", 61, "axis:i"),
    ("UNPACK", 64, "count:i axis:i"),
    ("BIDIRECTIONAL_SEQUENCE_LSTM", 69, f"{_CLIPS} merge:? time_major:?:1 asymmetric:?"),
    ("UNIDIRECTIONAL_SEQUENCE_LSTM", 71, f"{_CLIPS} time_major:? asymmetric:? diagonal:?"),
    ("RESIZE_NEAREST_NEIGHBOR", 74, "align_corners:? half_pixel:?"),
    ("LEAKY_RELU", 75, "alpha:f"),
    ("MIRROR_PAD", 77, "symmetric:b"),
    ("SPLIT_V", 79, "count:i"),
    ("REVERSE_SEQUENCE", 87, "time_axis:i batch_axis:i"),
    ("IF", 92, "then:i otherwise:i"),
    ("WHILE", 93, "condition:i body:i"),
    ("DEPTH_TO_SPACE", 94, "block:i"),
    ("BATCH_MATMUL", 101, "transpose_a:? transpose_b:? asymmetric:?"),
    ("CUMSUM", 102, "exclusive:? reverse:?"),
    ("CALL_ONCE", 103, "subgraph:i"),
    (
        "CONV_3D",
        106,
        "padding:b stride_d:i stride_w:i stride_h:i activation:b "
        "dilation_d:i:1 dilation_w:i:1 dilation_h:i:1",
    ),
    ("VAR_HANDLE", 111, "container:text name:text"),
    ("GELU", 116, "approximate:?"),
)


def _option(name: str, kind: str, default: str = "0") -> Field:
    objects = {"vector": Field(name, ["i"], ()), "text": Field(name, str, "")}
    return objects.get(kind, Field(name, kind, int(default)))


OPTION_TAGS = {name: tag for names, tag, _ in _OPTIONS for name in names.split()}
OPTION_FIELDS = {
    tag: tuple(_option(*text.split(":")) for text in fields.split()) for _, tag, fields in _OPTIONS
}


@dataclass(eq=False, repr=False)
class Quantization:
    min: Sequence[float] = field(["f"])
    max: Sequence[float] = field(["f"])
    scale: Sequence[float] = field(["f"])
    zero_point: Sequence[int] = field(["q"])
    details_type: int = field("B")
    details: int = field("I")
    axis: int = field("i")


@dataclass(eq=False, repr=False)
class Tensor:
    shape: Sequence[int] = field(["i"])
    type: int = field("b")
    buffer: int = field("I")
    name: str = field(str, "")
    quantization: Quantization | None = field(Quantization, None)
    is_variable: bool = field("?")
    sparsity: int = field("I")
    shape_signature: Sequence[int] = field(["i"])
    has_rank: bool = field("?")
    variants: int = field("I")
    external_buffer: int = field("I")


@dataclass(eq=False, repr=False)
class Operator:
    code: int = field("I")
    inputs: Sequence[int] = field(["i"])
    outputs: Sequence[int] = field(["i"])
    options_tag: int = field("B")
    options: dict[str, Any] | None = field(OPTION_FIELDS, None)
    custom_options: bytes = field(bytes, b"")
    custom_options_format: int = field("b")
    mutating_inputs: int = field("I")
    intermediates: Sequence[int] = field(["i"])


@dataclass(eq=False, repr=False)
class Subgraph:
    tensors: Sequence[Tensor] = field([Tensor])
    inputs: Sequence[int] = field(["i"])
    outputs: Sequence[int] = field(["i"])
    operators: Sequence[Operator] = field([Operator])
    name: str = field(str, "")


@dataclass(eq=False, repr=False)
class SubgraphOutline:
    tensors: int = field("I")
    inputs: int = field("I")
    outputs: int = field("I")
    operators: Sequence[int] = field(["I"])


@dataclass(eq=False, repr=False)
class Outline:
    """Just enough of a model to count its operators."""

    version: int = field("I")
    codes: int = field("I")
    subgraphs: Sequence[SubgraphOutline] = field([SubgraphOutline])


@dataclass(eq=False, repr=False)
class OperatorCode:
    short_builtin: int = field("b")  # the only code in old files; 127 for all later operators
    custom: str = field(str, "")
    version: int = field("i", 1)
    builtin: int = field("i")


@dataclass(eq=False, repr=False)
class Buffer:
    data: bytes = field(bytes, b"")
    offset: int = field("Q")  # from the file's start, of data that follows the tables; 1 is none
    size: int = field("Q")


@dataclass(eq=False, repr=False)
class Named:
    """A buffer of metadata, or a tensor of a signature."""

    name: str = field(str, "")
    index: int = field("I")


@dataclass(eq=False, repr=False)
class Signature:
    inputs: Sequence[Named] = field([Named])
    outputs: Sequence[Named] = field([Named])
    key: str = field(str, "")
    tag: int = field("I")
    subgraph: int = field("I")


@dataclass(eq=False, repr=False)
class Model:
    version: int = field("I")
    codes: Sequence[OperatorCode] = field([OperatorCode])
    subgraphs: Sequence[Subgraph] = field([Subgraph])
    description: str = field(str, "")
    buffers: Sequence[Buffer] = field([Buffer])
    metadata_buffers: int = field("I")
    metadata: Sequence[Named] = field([Named])
    signatures: Sequence[Signature] = field([Signature])
