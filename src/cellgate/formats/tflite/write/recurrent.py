"""Writes recurrent layers. Layout, direction, masks and state are built around a forward run."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ....graph import Node, Tensor, compose
from ....graph.layers import (
    CumulativeSum,
    Elementwise,
    Gather,
    Gru,
    Layer,
    Lstm,
    Pad,
    Recurrent,
    Reduce,
    Rnn,
)
from ....graph.tensor import BOOL, FLOAT32, INT32, UINT8
from . import state
from .emitter import Emitter, LayerWriter, number
from .fused_lstm import check_integer, emit_fused, fuses_in_float, with_padded_projection
from .state import read_variable_tensor
from .unfused import emit_unfused


def _recurrent(w: Emitter, layer: Recurrent, node: Node) -> Sequence[Tensor]:
    source, (*given, valid) = node.operands[0], layer.operands(node.inputs)

    def arranged(x: Tensor) -> Tensor:
        """With batch first, and steps in the order that they are run."""
        if source.rank == 2:
            return compose.unsqueeze(w, x, 1)
        x = compose.move_axis(w, x, 0, 1) if layer.time_major else x
        return compose.flip(w, x, 1) if layer.reverse else x

    x, mask = arranged(source), None
    if valid is not None and valid.dtype == BOOL:
        mask = arranged(valid)
    elif valid is not None:
        times = Tensor.of(np.arange(x.sizes[1], dtype=valid.dtype)[:: -1 if layer.reverse else 1])
        mask = compose.apply(w, "less", times, compose.unsqueeze(w, valid, 1))
    forward = layer.replace(time_major=False, reverse=False)
    wanted = [y not in w.unread for y in node.outputs]
    y, *ends = _forward(w, forward, x, given, mask, wanted)
    if not wanted[0]:
        return [node.outputs[0], *ends]
    if mask and not layer.hold_output:
        select = Elementwise(function="where", output=y.quantization)
        y = w.one(select, compose.unsqueeze(w, mask, 2), y, number(y.zero_point, y))
    if source.rank == 2:
        return [compose.squeeze(w, y, 1), *ends]
    y = compose.flip(w, y, 1) if layer.reverse else y
    return [compose.move_axis(w, y, 0, 1) if layer.time_major else y, *ends]


def _forward(
    w: Emitter,
    layer: Recurrent,
    x: Tensor,
    given: Sequence[Tensor | None],
    mask: Tensor | None,
    wanted: list[bool],
) -> list[Tensor]:
    """Run a batch-major layer forward.

    Returns y, which repeats at masked steps, and the final state. `wanted` says which of those
    results are read.
    """
    fuses = (
        isinstance(layer, Lstm)
        and not layer.decomposed
        and (x.dtype != FLOAT32 or fuses_in_float(w, layer, x))
    )
    carried = [layer.stateful and (not start or start.data is not None) for start in given]
    if fuses and w.target == "micro" and x.dtype.kind == "i":
        # On a CMSIS-NN build the operator starts from zero, and does not write its state out.
        assert isinstance(layer, Lstm)
        check_integer(w, layer, x)
        zero = all(not s or (s.data is not None and state.is_zero(s, s.data)) for s in given)
        fuses = zero and not (any(carried) or wanted[2])
    # The operator runs masked steps too. A single one can be undone afterwards.
    needs_undo = bool(fuses and mask and (wanted[2] or any(carried)))
    selects = needs_undo and x.shape[1] == 1
    if needs_undo and not selects:
        if x.dtype != FLOAT32:
            raise w.lacks("integer LSTM that gives the cell state at each row's own length")
        fuses = False
    starts, stores = list(given), {}
    for i, (like, start) in enumerate(zip(layer.states(x), given, strict=True)):
        if start and not carried[i]:
            continue
        initial = start.data if start else None
        if not carried[i]:
            starts[i] = compose.broadcast_to(w, number(like.zero_point, like), like.shape)
        elif fuses and not mask and x.dtype != UINT8 and state.is_zero(like, initial):
            starts[i] = None  # the operator's own variable carries it
        else:
            stores[i], starts[i] = state.persistent(w, like, initial)
    if selects and mask and isinstance(layer, Lstm):
        _, *ends = _fused(w, layer, x, starts, None, [True, True])
        ends = [
            w.one(Elementwise(function="where", output=new.quantization), mask, new, old)
            for new, old in zip(ends, starts, strict=True)
        ]
        y = compose.unsqueeze(w, w.convert(ends[0], x.dtype, layer.outputs(x)[0].quantization), 1)
    elif fuses and isinstance(layer, Lstm):
        y, *ends = _fused(w, layer, x, starts, mask, [wanted[1 + i] or i in stores for i in (0, 1)])
    else:
        sequences = [x, mask] if mask else [x]
        y, *ends = emit_unfused(
            w, layer, sequences, [start for start in starts if start], wanted[0]
        )
    for i, store in stores.items():
        state.write(w, store, ends[i])
    return [y, *ends]


def _fused(
    w: Emitter,
    layer: Lstm,
    x: Tensor,
    starts: list[Tensor | None],
    mask: Tensor | None,
    wanted: list[bool],
) -> list[Tensor]:
    """Run the fused operator.

    It has no mask, so each row's valid steps move to the front and back.
    """
    first = list(starts)
    width, wide = layer.output_size, with_padded_projection(w, layer)
    if first[0] and wide is not layer:
        idle = Pad(widths=((0, 0), (0, wide.output_size - width)))
        first[0] = w.one(idle, first[0], number(first[0].zero_point, first[0]))
    counts = mask and w.one(CumulativeSum(axis=1), w.convert(mask, FLOAT32))
    y, h, c = emit_fused(w, wide, _compacted(w, x, counts) if counts else x, first)
    y = compose.take_run(w, y, 2, 0, width)
    if counts and starts[0]:
        before = compose.unsqueeze(w, w.convert(starts[0], y.dtype, y.quantization), 1)
        y = _by_row(w, compose.concat(w, [before, y], 1), counts)
    if wanted[0]:
        h = (
            compose.take(w, y, 1, -1)
            if y.quantization == h.quantization
            else read_variable_tensor(w, h)
        )
    return [y, h, read_variable_tensor(w, c) if wanted[1] else c]


def _compacted(w: Emitter, x: Tensor, counts: Tensor) -> Tensor:
    """Move each row's valid steps to the front. `counts` is the cumulative sum of the mask."""
    places = Tensor.of(np.arange(x.sizes[1], dtype=FLOAT32)[:, None])
    earlier = compose.apply(w, "less_equal", compose.unsqueeze(w, counts, 1), places)
    sources = w.one(Reduce(function="sum", axes=(2,)), w.convert(earlier, FLOAT32))
    inside = compose.apply(w, "minimum", compose.squeeze(w, sources, 2), x.sizes[1] - 1)
    return _by_row(w, x, inside)


def _by_row(w: Emitter, x: Tensor, steps: Tensor) -> Tensor:
    return w.one(Gather(axis=1, batch_axes=1, from_end=False), x, w.convert(steps, INT32))


WRITERS: dict[type[Layer], LayerWriter] = dict.fromkeys((Lstm, Gru, Rnn), _recurrent)
