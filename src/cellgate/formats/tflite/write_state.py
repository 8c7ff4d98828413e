"""Writes state that outlives a call: variable tensors, and resource variables where those fail."""

from __future__ import annotations

import numpy as np

from ...graph import Quantization, Tensor, Variable, compose
from ...graph.tensor import INT8, INT32, UINT8
from .emitter import Body, Emitter, Operator, ints


def variable_tensor(w: Emitter, like: Tensor, start: Tensor | None = None) -> Tensor:
    """It is set to `start` at each call. Else it carries on, and a reset makes it zero."""
    variable = like.like(like.shape)
    w.state.add(variable)
    if start is not None:
        _set(w, variable, start)
    return variable


def _set(w: Emitter, variable: Tensor, value: Tensor) -> None:
    """Not by RESHAPE, which LiteRT does in place, and only once for a constant."""
    w.op("BROADCAST_TO", [value, ints(variable.shape)], variable)


def current(w: Emitter, variable: Tensor) -> Tensor:
    """LiteRT's default delegate would read it too early through any operator that it takes over."""
    packed = w.op("PACK", [variable], variable.like((1, *variable.shape)), count=1)
    return compose.squeeze(w, packed, 0)


def kept(w: Emitter, like: Tensor) -> tuple[Tensor, Tensor]:
    """A variable tensor that starts at zero, and its value so far.

    LiteRT resets uint8 to the byte 0 and not to its zero point, so that is kept as int8.
    """
    stored = like
    if like.dtype == UINT8 and like.quantization:
        stored = Tensor(like.shape, INT8, Quantization(like.scale, like.zero_point - 128))
    store = variable_tensor(w, stored)
    return store, w.convert(current(w, store), like.dtype, like.quantization)


def read(w: Emitter, start: Emitter, variable: Variable) -> tuple[Tensor, Tensor]:
    """Where a graph's variable is kept, and its value. `start` runs once, before the first call.

    A reset clears variable tensors but not resources, so those are only for other initial values.
    """
    x = variable.read
    zeroed = (variable.initial == x.zero_point).all()
    if zeroed and w.translations and 0 < x.rank < 4 and x.size and w.has("PACK", x.dtype):
        return kept(w, x)
    if not start.operators:
        w.operators.insert(0, Operator("CALL_ONCE", [], [], {"subgraph": Body(start)}))
    name = f"{variable.name}:{len(w.handles)}"
    first, handle = _handle(start, name), _handle(w, name)
    values = np.broadcast_to(variable.initial, x.sizes) if w.translations else variable.initial
    initial = Tensor.of(values, x.quantization)
    start.operators.append(Operator("ASSIGN_VARIABLE", [first, initial], []))
    w.operators.append(Operator("READ_VARIABLE", [handle], [x]))
    return handle, x


def write(w: Emitter, store: Tensor, value: Tensor) -> None:
    if store in w.handles:
        w.operators.append(Operator("ASSIGN_VARIABLE", [store, value], []))
    else:
        _set(w, store, w.convert(value, store.dtype, store.quantization))


def _handle(w: Emitter, name: str) -> Tensor:
    handle = Tensor((), INT32)
    w.handles.add(handle)
    w.operators.append(Operator("VAR_HANDLE", [], [handle], {"name": name}))
    return handle
