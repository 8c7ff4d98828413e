"""The entry point: from a .tflite file to a graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from .... import limits
from ....errors import ModelError, UnsupportedError
from ....graph import Graph, dims
from ....ops.builders.shapes import ShapeBuilder
from ....passes import prepare
from ....passes.axes.request import NOTHING, Request
from ... import squeezes
from ...fixed_inputs import fixed_inputs
from ...header import Header
from ...squeezes import Shapes
from ..file import schema
from ..file.decoded import File, dtype_of, entry, quantization_of
from ..record import metadata
from . import (
    composites,
    control_flow,
    elementwise,
    movement,
    products,
    recurrent,
    reductions,
    resize,
    tensor_lists,
    variables,
)
from .operands import tensor
from .operator_call import OperatorCall, Translation
from .scope import FileContext, Frame, SubgraphScope, TooDeepError

TRANSLATIONS: dict[str, Translation] = {
    **recurrent.OPERATORS,
    **products.OPERATORS,
    **elementwise.OPERATORS,
    **reductions.OPERATORS,
    **movement.OPERATORS,
    **resize.OPERATORS,
    **composites.OPERATORS,
    **control_flow.OPERATORS,
    **variables.OPERATORS,
    **tensor_lists.OPERATORS,
}

OPERATORS = tuple(sorted(TRANSLATIONS))


def read(
    data: bytes, fixed: Mapping[str, Any], free: Request = NOTHING, signature: str | None = None
) -> tuple[Graph, Header]:
    """The prepared graph of one signature. `fixed` turns inputs into constants."""
    file = File(data)
    saved, chosen = metadata.saved_graph(file, fixed), file.signature(signature)
    header = Header({key: text for key, text in file.strings().items() if key != metadata.KEY})
    if saved and not fixed and not free:
        return saved, header  # it was prepared before it was saved
    graph = prepare(saved or translate(file, fixed, chosen), free)
    if saved:
        graph = dataclasses.replace(graph, calls=saved.calls)
    return graph.called(traced=False if "steps" in free else None), header


def is_foreign(data: bytes) -> bool:
    """Whether the data is a .tflite file that cellgate did not save."""
    return data[4:8] == schema.IDENTIFIER and not metadata.find(File(data))


def translate(
    file: File,
    fixed: Mapping[str, Any],
    signature: schema.Signature | None = None,
    shapes: Shapes | None = None,
) -> Graph:
    """The unprepared graph of a signature's operators.

    `shapes` replaces the inputs' declared shapes.
    """
    signature = signature or file.signature()
    if missing := sorted(file.operator_names(signature.subgraph) - TRANSLATIONS.keys()):
        raise UnsupportedError(f"these operators are not supported: {', '.join(missing)}")
    main, builder = (
        _without_state_initializers(file, file.subgraph(signature.subgraph)),
        ShapeBuilder(),
    )
    if not main.outputs:
        raise ModelError("the model has no outputs")
    for index, name in zip(main.inputs, _names(main, main.inputs, signature.inputs), strict=True):
        declared = main.tensors[index]
        builder.input(
            name,
            (shapes or {}).get(name, _shape(declared)),
            dtype_of(declared),
            quantization_of(declared),
        )
    constants = fixed_inputs(builder.inputs, fixed)
    inputs = [constants.get(x, x) for x in builder.inputs]
    builder.inputs = [x for x in builder.inputs if x not in constants]
    scope = SubgraphScope(FileContext(file, _translate_operator), builder)
    try:
        outputs = [tensor(value) for value in scope.run(main, inputs)]
    except TooDeepError:
        raise ModelError(
            f"loops and branches nest more than {limits.NESTING} deep, the limit"
        ) from None
    builder.variables += variables.changed_variables(scope)
    for variable in builder.variables:
        read, written = variable.read, variable.written
        if dims.shapes_differ(read.shape, written.shape) or read.dtype != written.dtype:
            raise UnsupportedError(f"variable {variable.name!r} changes its shape or type")
    graph = builder.graph(outputs, _names(main, main.outputs, signature.outputs))
    graph = recurrent.classify_variable_tensors(graph)
    source = squeezes.by_reading(lambda shapes: translate(file, fixed, signature, shapes))
    return squeezes.guarded(graph, builder.squeezed, source)


def _translate_operator(frame: Frame, operator: schema.Operator) -> None:
    call = OperatorCall(frame, operator)
    call.translate(TRANSLATIONS[call.name])


def _without_state_initializers(file: File, main: schema.Subgraph) -> schema.Subgraph:
    """Drop each DEQUANTIZE by which a float16 file fills a variable tensor with zeros.

    LiteRT dequantizes a constant only once, so the state carries over from call to call as if the
    operator were not there.
    """

    def clears(operator: schema.Operator) -> bool:
        if file.name(operator) != "DEQUANTIZE" or len(operator.inputs) * len(operator.outputs) != 1:
            return False
        x, y = (entry(main.tensors, i, "tensor") for i in (*operator.inputs, *operator.outputs))
        zeros = y.is_variable and file.constant(x)
        return bool(zeros and (zeros.array == zeros.zero_point).all())

    return dataclasses.replace(main, operators=[o for o in main.operators if not clears(o)])


def _shape(declared: schema.Tensor) -> list[int | None]:
    free = len(declared.shape_signature) == len(declared.shape)
    return [None if n == -1 else n for n in (declared.shape_signature if free else declared.shape)]


def _names(
    subgraph: schema.Subgraph, indices: Sequence[int], signature: Sequence[schema.Named]
) -> list[str]:
    """The signature's names for these tensors, or else their own. A repeated name gets a number."""
    unused, names = list(signature), {}
    for position, index in enumerate(indices):
        named = next((named for named in unused if named.index == index), None)
        if named:
            unused.remove(named)
        own = entry(subgraph.tensors, index, "tensor").name
        name = (named.name if named else own) or f"tensor_{index}"
        while name in names:
            name += f"_{position}"
        names[name] = index
    return list(names)
