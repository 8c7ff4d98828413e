"""PyTorch's recurrent layers and cells, with a `forward` that may go to an `Engine`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from .engine import Engine, LayerCall, Run
from .graphs import CallForm


def _listed(state: Any) -> list[Any]:
    return [] if state is None else list(state) if isinstance(state, tuple | list) else [state]


def _as_state(parts: Sequence[torch.Tensor]) -> Any:
    return parts[0] if len(parts) == 1 else tuple(parts)


class _Accelerated(nn.Module):
    _engine: Engine

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A class that was made for a user's subclass cannot be found by name."""
        original = vars(type(self)).get("_original", type(self))
        return blank, (original,), self.__getstate__()  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`torch.load` gives memory that a snapshot would have to compare at every call."""
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        for w in self.parameters():
            if not w.untyped_storage().resizable() and not w.untyped_storage().is_shared():
                w.data = w.data.clone()

    def _weights(self, names: Sequence[str]) -> list[Any]:
        own = self._parameters
        return [own[name] if name in own else getattr(self, name) for name in names]


class _Sequences(_Accelerated, nn.RNNBase):
    def forward(self, input: Any, hx: Any = None) -> Any:
        weights, forward = self._weights(self._flat_weights_names), super().forward
        packed = isinstance(input, PackedSequence)
        x, *state = inputs = [input.data if packed else input, *_listed(hx)]
        dropping = self.training and self.dropout
        if dropping or not self._engine.takes(inputs + weights) or not x.numel():
            return forward(input, hx)
        form = CallForm(
            self.mode.lower(),
            3 if packed else x.dim(),
            bool(state),
            self.num_layers,
            self.bidirectional,
            self.batch_first and not packed,
            packed,
        )

        def theirs() -> list[torch.Tensor]:
            y, end = forward(input, hx)
            return [y.data if packed else y, *_listed(end)]

        def ours(run: Run) -> list[torch.Tensor]:
            return _run_packed(run, input, state) if packed else run(inputs)

        sizes = (len(input.batch_sizes), int(input.batch_sizes[0])) if packed else x.shape[:-1]
        y, *end = self._engine.run(LayerCall(form, weights, inputs, sizes, ours, theirs))
        return input._replace(data=y) if packed else y, _as_state(end)


def _run_packed(run: Run, x: PackedSequence, state: list[torch.Tensor]) -> list[torch.Tensor]:
    """The session takes padded rows, longest first, with their lengths."""

    def ordered(parts: list[torch.Tensor], order: torch.Tensor | None) -> list[torch.Tensor]:
        return parts if order is None else [part.index_select(1, order) for part in parts]

    rows, data = x.batch_sizes.numpy(), x.data
    live = np.arange(rows[0]) < rows[:, None]
    numbers = torch.from_numpy(np.concatenate([live.sum(0), np.flatnonzero(live)]))
    lengths, places = numbers.to(data.device).tensor_split([rows[0]])
    padded = data.new_zeros((live.size, *data.shape[1:])).index_copy_(0, places, data)
    y, *end = run(
        [torch.unflatten(padded, 0, live.shape), *ordered(state, x.sorted_indices), lengths]
    )
    return [y.flatten(0, 1).index_select(0, places), *ordered(end, x.unsorted_indices)]


class _Steps(_Accelerated, nn.RNNCellBase):
    _kind: str

    def forward(self, input: Any, hx: Any = None) -> Any:
        names, forward = ("weight_ih", "weight_hh", "bias_ih", "bias_hh"), super().forward
        weights, inputs = self._weights(names if self.bias else names[:2]), [input, *_listed(hx)]
        if not self._engine.takes(inputs + weights):
            return forward(input, hx)
        form = CallForm(self._kind, input.dim(), len(inputs) > 1)
        ours, theirs = (lambda run: run(inputs)), (lambda: _listed(forward(input, hx)))
        call = LayerCall(form, weights, inputs, input.shape[:-1], ours, theirs)
        return _as_state(self._engine.run(call))


class LSTM(_Sequences, nn.LSTM):
    pass


class GRU(_Sequences, nn.GRU):
    pass


class RNN(_Sequences, nn.RNN):
    pass


class LSTMCell(_Steps, nn.LSTMCell):
    _kind = "lstm"


class GRUCell(_Steps, nn.GRUCell):
    _kind = "gru"


class RNNCell(_Steps, nn.RNNCell):
    @property
    def _kind(self) -> str:  # type: ignore[override]
        return f"rnn_{self.nonlinearity}"


ACCELERATED: dict[type, type] = {
    ours.__bases__[1]: ours for ours in (LSTM, GRU, RNN, LSTMCell, GRUCell, RNNCell)
}


@functools.cache
def accelerated(original: type) -> Any:
    """A user's subclass stays on top, so that its `super().forward` reaches cellgate."""
    if issubclass(original, _Accelerated):
        return original
    ours = next(ours for base, ours in ACCELERATED.items() if issubclass(original, base))
    if original in ACCELERATED:
        return ours
    return type(original.__name__, (original, ours), {"_original": original})


def blank(original: type) -> object:
    return object.__new__(accelerated(original))
