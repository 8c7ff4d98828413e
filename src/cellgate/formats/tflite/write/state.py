"""Writes state that outlives a call: variable tensors, and resource variables where those fail."""

from __future__ import annotations

import numpy as np

from ....graph import Array, Quantization, Tensor, Variable, compose
from ....graph.layers import Elementwise
from ....graph.tensor import BOOL, FLOAT32, INT8, INT32, UINT8
from .emitter import Emitter, PendingOperator, PendingSubgraph, ints


def variable_tensor(w: Emitter, like: Tensor, start: Tensor | None = None) -> Tensor:
    """A new variable tensor, which each call sets to `start` if that is given.

    Otherwise it keeps its value between calls, and a reset makes it zero.
    """
    variable = like.like(like.shape)
    w.state.add(variable)
    if start is not None:
        _set(w, variable, start)
    return variable


def _set(w: Emitter, variable: Tensor, value: Tensor) -> None:
    """Copy a value into a variable tensor.

    RESHAPE would not do, because LiteRT runs it in place, and only once for a constant.
    """
    w.op("BROADCAST_TO", [value, ints(variable.shape)], variable)


def read_variable_tensor(w: Emitter, variable: Tensor) -> Tensor:
    """A copy of the variable's current value.

    It goes through PACK, because LiteRT's default delegate would read the variable too early in any
    operator that it takes over.
    """
    packed = w.op("PACK", [variable], variable.like((1, *variable.shape)), count=1)
    return compose.squeeze(w, packed, 0)


def persistent(w: Emitter, like: Tensor, initial: Array | None = None) -> tuple[Tensor, Tensor]:
    """A variable tensor and its current value, which after a reset is `initial` or else zero.

    LiteRT resets uint8 to the byte 0 instead of its zero point, so uint8 is stored as int8.
    """
    stored = like
    if like.dtype == UINT8 and like.quantization:
        stored = Tensor(like.shape, INT8, Quantization(like.scale, like.zero_point - 128))
    elif like.dtype == BOOL:
        stored = Tensor(like.shape, FLOAT32)
    store = variable_tensor(w, stored)
    value = w.convert(read_variable_tensor(w, store), like.dtype, like.quantization)
    if is_zero(like, initial):
        return store, value
    flag = variable_tensor(w, Tensor((1,), FLOAT32))  # 0 after a reset, and then 1
    started = compose.apply(w, "greater", read_variable_tensor(w, flag), 0)
    _set(w, flag, Tensor.of([1.0]))
    first = Tensor.of(np.broadcast_to(np.asarray(initial), like.sizes), like.quantization)
    return store, w.one(
        Elementwise(function="where", output=like.quantization), started, value, first
    )


def is_zero(like: Tensor, stored: Array | None) -> bool:
    return stored is None or bool((stored == like.zero_point).all())


def read(w: Emitter, start: Emitter, variable: Variable) -> tuple[Tensor, Tensor]:
    """The storage for a graph's variable, and its current value.

    `start` runs before the first call. A reset clears variable tensors but not resource variables,
    so a resource is only the fallback.
    """
    x = variable.read
    if w.writers and x.size and (x.dtype == BOOL or w.has("PACK", x.dtype)):
        flat = x if 0 < x.rank < 4 else x.like((x.size,))  # PACK adds an axis, and takes four
        store, value = persistent(
            w, flat, np.broadcast_to(variable.initial, x.sizes).reshape(flat.sizes)
        )
        return store, compose.reshape(w, value, x.shape)
    if not start.operators:
        w.operators.insert(
            0, PendingOperator("CALL_ONCE", [], [], {"subgraph": PendingSubgraph(start)})
        )
    name = f"{variable.name}:{len(w.handles)}"
    first, handle = _handle(start, name), _handle(w, name)
    values = np.broadcast_to(variable.initial, x.sizes) if w.writers else variable.initial
    initial = Tensor.of(values, x.quantization)
    start.operators.append(PendingOperator("ASSIGN_VARIABLE", [first, initial], []))
    w.operators.append(PendingOperator("READ_VARIABLE", [handle], [x]))
    return handle, x


def write(w: Emitter, store: Tensor, value: Tensor) -> None:
    """Store a value for the next call."""
    if store in w.handles:
        w.operators.append(PendingOperator("ASSIGN_VARIABLE", [store, value], []))
    else:
        value = compose.reshape(w, value, store.shape)
        _set(w, store, w.convert(value, store.dtype, store.quantization))


def _handle(w: Emitter, name: str) -> Tensor:
    handle = Tensor((), INT32)
    w.handles.add(handle)
    w.operators.append(PendingOperator("VAR_HANDLE", [], [handle], {"name": name}))
    return handle
