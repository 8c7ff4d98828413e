"""The sessions behind an accelerated layer, and the choice between them and PyTorch."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .. import backend, passes
from ..backend.cpu.runtime.thread_pool import automatic_threads
from ..errors import DeviceError, InputError
from ..formats.torch.copies import constant
from ..session.runner import Runner
from .autotune import Cost, measure
from .graphs import CallForm, module_graph
from .weight_snapshot import Snapshot

_CUDA_TYPES = (torch.float32, torch.float16, torch.bfloat16)

Run = Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]  # a session, on tensors


class LayerCall(NamedTuple):
    """One call to a layer. Both ways of making it give a flat list of tensors."""

    form: CallForm
    weights: Sequence[torch.Tensor]
    inputs: Sequence[torch.Tensor]  # the input, and any state
    sizes: Sequence[int]  # steps and batch, in any order
    ours: Callable[[Run], list[torch.Tensor]]
    theirs: Callable[[], list[torch.Tensor]]


class _Trial(NamedTuple):
    """What the first call on a GPU showed, for all shapes within the same powers of two."""

    dtypes: list[torch.dtype]  # of PyTorch's results, which under autocast are not the input's
    ours: Cost
    theirs: Cost


class Engine:
    """A layer's sessions, one for each form of call, for as long as its weights stay the same."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options, wanted = options, options["backend"] or "cuda"
        self._uses_cuda = "cuda" in ([wanted] if isinstance(wanted, str) else wanted)
        self._current: tuple[Snapshot, dict[Any, Runner]] | None = None
        self._captured: list[object] = []  # sessions that the user's CUDA graphs refer to
        self._trials: dict[Any, _Trial] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, (self._options,)

    def takes(self, tensors: Sequence[Any]) -> bool:
        """Whether a call on these inputs and weights is plain inference that a backend can do."""
        if torch.overrides.has_torch_function(tensors) or torch._C._get_tracing_state():
            return False
        if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
            return False
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            return False
        if torch.autograd.forward_ad._current_level >= 0:
            return False
        first = tensors[0]
        if not first.is_cuda:
            on_cpu = all(x.dtype is torch.float32 and x.is_cpu for x in tensors)
            return on_cpu and not torch.is_autocast_enabled("cpu")
        types = _CUDA_TYPES if torch.is_autocast_enabled("cuda") else (first.dtype,)
        ordinal = first.get_device()
        alike = all(x.dtype in types and x.get_device() == ordinal for x in tensors)
        return alike and first.dtype in _CUDA_TYPES and self._uses_cuda and _has_backend(ordinal)

    def run(self, call: LayerCall) -> list[torch.Tensor]:
        try:
            if (x := call.inputs[0]).is_cuda:
                if x.get_device() == torch.cuda.current_device():
                    return self._on_cuda(call)
                with torch.cuda.device(x.device):
                    return self._on_cuda(call)
            return call.ours(functools.partial(_through_numpy, self._session(call)))
        except InputError:
            return call.theirs()  # which says what is wrong as the user expects

    def _on_cuda(self, call: LayerCall) -> list[torch.Tensor]:
        """Trials, and comparing weights, wait for the GPU. A capture has to do without them."""
        x, capturing = call.inputs[0], torch.cuda.is_current_stream_capturing()
        autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
        classes = [(n - 1).bit_length() for n in call.sizes]
        key = (call.form, x.device, autocast, *(y.dtype for y in call.inputs), *classes)
        if (trial := self._trials.get(key)) is None:
            if capturing:
                return call.theirs()
            dtypes, theirs = [y.dtype for y in call.theirs()], measure(call.theirs)
            ours = functools.partial(self._in_cellgate, call, dtypes)
            ours()
            trial = self._trials[key] = _Trial(dtypes, measure(ours), theirs)
        if trial.ours.seconds(capturing) >= trial.theirs.seconds(capturing):
            return call.theirs()
        if capturing:
            if not self._current or not self._current[0].is_untouched(call.weights):
                return call.theirs()
            self._captured.append(self._current)
        return self._in_cellgate(call, trial.dtypes)

    def _in_cellgate(self, call: LayerCall, dtypes: Sequence[torch.dtype]) -> list[torch.Tensor]:
        float16 = self._options["float16"] or dtypes[0] != torch.float32
        place = call.inputs[0].get_device()
        session = self._session(call, backend="cuda", device=place, float16=float16)
        results = call.ours(functools.partial(_in_float32, session))
        return [y if y.dtype is t else y.to(t) for y, t in zip(results, dtypes, strict=True)]

    def _session(self, call: LayerCall, **options: Any) -> Runner:
        current = self._current
        if current is None or not current[0].matches(call.weights):
            current = self._current = (Snapshot(call.weights), {})
        (snapshot, sessions), key = current, (call.form, *options.values())
        if (session := sessions.get(key)) is None:
            graph = module_graph(call.form, list(map(constant, snapshot.values)))
            threads = self._options["threads"] or min(torch.get_num_threads(), automatic_threads())
            options = self._options | {"threads": threads} | options
            session = sessions[key] = Runner(passes.prepare(graph), **options)
        return session


def _through_numpy(session: Runner, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    arrays = tuple([x.numpy(force=True) if x.requires_grad else x.numpy() for x in inputs])
    return list(map(torch.from_numpy, session.run(arrays)))


def _in_float32(session: Runner, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    def dense(x: torch.Tensor) -> torch.Tensor:
        if x.dtype is torch.float32 or not x.is_floating_point():
            return x.contiguous()
        return x.to(torch.float32, memory_format=torch.contiguous_format)

    return session.run(tuple(map(dense, inputs)))


@functools.cache
def _has_backend(ordinal: int) -> bool:
    try:
        backend.find("cuda")(backend.Options(device=ordinal))
    except DeviceError as error:
        warnings.warn(f"layers on the GPU are left to PyTorch: {error}", stacklevel=2)
        return False
    return True
