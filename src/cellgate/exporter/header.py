"""The C header of an exported model."""

from __future__ import annotations

import math
from collections.abc import Iterator
from string import Template

from ..backend.kernels.code import Failure
from ..graph import Tensor
from . import names
from .stateful import Stateful

_HEADER = Template("""\
/* $name: a model exported by cellgate for $target. Link with $name.o. */
#ifndef ${NAME}_CELLGATE_H
#define ${NAME}_CELLGATE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Bytes for one running copy of the model: what it remembers, and its working memory. */
#define ${NAME}_STATE_SIZE $size

/* Arrays are row-major. A quantized element q means SCALE * (q - ZERO_POINT). */
$arrays

/* What ${name}_run returns. After an error the state is as it was, and the outputs are junk. */
#define ${NAME}_OK 0
$failures

typedef struct ${name}_state ${name}_state;

/* Makes an initial state in memory of any alignment. NULL if size is under ${NAME}_STATE_SIZE. */
${name}_state *${name}_init(void *memory, size_t size);

/* Goes back to the initial state. */
void ${name}_reset(${name}_state *state);

/* $memory
 * The arrays must not overlap. Different states can run at the same time. */
int ${name}_run(
    $parameters);

#ifdef __cplusplus
}
#endif

#endif
""")
_REMEMBERS = "Goes on from where the last run ended: reset before each new sequence."
_FORGETS = "Every run starts afresh: this model carries nothing from one to the next."


def header(name: str, target: str, model: Stateful, state_size: int) -> str:
    """`name` is a C identifier."""
    inputs, outputs = arguments(model)
    parameters = [
        f"{name}_state *state",
        *(f"const {_c_type(x)} *{label}" for label, x in inputs.items()),
        *(f"{_c_type(y)} *{label}" for label, y in outputs.items()),
    ]
    arrays = (_describe(f"{name}_{label}".upper(), x) for label, x in (inputs | outputs).items())
    failures = (
        f"#define {name.upper()}_BAD_{failure.name} {code} /* {failure.value} */"
        for code, failure in enumerate(Failure, 1)
    )
    return _HEADER.substitute(
        name=name,
        NAME=name.upper(),
        target=target,
        size=state_size,
        arrays="\n\n".join(map("\n".join, arrays)),
        failures="\n".join(failures),
        memory=_REMEMBERS if model.initial else _FORGETS,
        parameters=",\n    ".join(parameters),
    )


def arguments(model: Stateful) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The inputs and the outputs of the run function, by their C names."""
    input_names = names.parameters("in", (x.name for x in model.inputs))
    output_names = names.parameters("out", model.graph.output_names[: len(model.outputs)])
    inputs = dict(zip(input_names, model.inputs, strict=True))
    return inputs, dict(zip(output_names, model.outputs, strict=True))


def _describe(macro: str, x: Tensor) -> Iterator[str]:
    yield f"#define {macro}_COUNT {math.prod(x.sizes)} /* {x.dtype} {list(x.sizes)} */"
    if x.quantization:
        yield f"#define {macro}_SCALE {x.scale:.8e}f"
        yield f"#define {macro}_ZERO_POINT ({x.zero_point})"


def _c_type(x: Tensor) -> str:
    """A bool is a byte that is 0 or 1, and a float16 is its bits."""
    return {"float32": "float", "float16": "uint16_t", "bool": "uint8_t"}.get(
        x.dtype.name, f"{x.dtype}_t"
    )
