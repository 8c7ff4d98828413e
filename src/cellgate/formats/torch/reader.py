"""From a module and an example of its arguments to a graph."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from ...errors import Error, InputError, UnsupportedError
from ...graph import Array, Graph
from ...graph.layers import Require
from ..eager import trials
from ..eager.nests import flatten
from ..eager.values import Value
from .lengths import Axes, Length, Restart
from .modules import constant, inference_copy
from .tracer import Tracer

_WAY_OUT = "cellgate.torch.accelerate runs the recurrent layers of any module"


def read(module: nn.Module, example: Any) -> Graph:
    """`example` is a tuple of `forward`'s arguments, a dict of them by name, or the only one.

    Its tensors become the inputs, and all else is taken as constant.
    """
    module = inference_copy(getattr(module, "_orig_mod", module), True)  # under torch.compile
    if isinstance(module, torch.jit.ScriptModule):
        from . import scripted  # it needs onnx, which is slow to import

        return scripted.read(module, example)
    if parts := [m for m in module.modules() if isinstance(m, torch.jit.ScriptModule)]:
        raise UnsupportedError(
            f"{parts[0].original_name} is TorchScript: pass the module that it was made from"
        )
    call = _arguments(module, example)
    _try_out(module, call)
    axes = Axes()
    tracer, outputs = _trace(module, call, axes)
    if tracer.problems:
        lines = (
            f"  {name}: {why}" if why else f"  {name}" for name, why in tracer.problems.items()
        )
        heading = f"{type(module).__name__} uses what cellgate does not have:"
        raise UnsupportedError("\n".join((heading, *lines, _WAY_OUT)))
    if not outputs:
        raise InputError(f"{type(module).__name__} returns no tensor")
    _check_constants(tracer, module, call)
    if tracer.padded_to_longest and _padding_matters(module, call):
        for packed in tracer.padded_to_longest:
            spare = -packed.lengths.reduce("max") + packed.padded.shape[0]
            label = "pad_packed_sequence without total_length needs a row of full length"
            outputs = {n: y.unsqueeze(0).gather(0, spare, False, label) for n, y in outputs.items()}
    for condition in dict.fromkeys(tracer.builder.assumed):
        if condition != 1:
            message = f"forward() took a branch for the example that needs {condition} to be 1"
            require = Require(condition=condition, message=message)
            outputs = {name: y.through(require) for name, y in outputs.items()}
    graph = tracer.builder.graph([y.tensor for y in outputs.values()], list(outputs))

    def framework(arrays: Mapping[str, Array]) -> list[Array]:
        result = _run(module, call, lambda name, x: torch.tensor(arrays[name]).to(x))
        return [constant(y).array for y in _leaves(result).values()]

    arrays = {
        name: constant(torch.as_tensor(x)).array for name, x in _leaves(call.arguments).items()
    }
    return trials.freed(graph, arrays, framework)


def _arguments(module: nn.Module, example: Any) -> inspect.BoundArguments:
    several = isinstance(example, tuple | list) and not isinstance(example, PackedSequence)
    signature = inspect.signature(module.forward)
    try:
        if isinstance(example, Mapping):
            return signature.bind(**example)
        return signature.bind(*example) if several else signature.bind(example)
    except TypeError as error:
        raise InputError(f"the example does not fit forward{signature}: {error}") from None


def _named(name: str, tree: Any, function: Callable[[str, Any], Any]) -> Any:
    """The same structure, with `function` applied to each tensor and its name."""
    if isinstance(tree, PackedSequence):
        raise UnsupportedError(f"{name} is packed: pack and pad inside forward(); {_WAY_OUT}")
    if isinstance(tree, torch.Tensor | np.ndarray | Length):
        return function(name, tree)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return dataclasses.replace(tree, **_named(name, vars(tree), function))
    prefix = f"{name}_" if name else ""
    if isinstance(tree, Mapping):
        return {key: _named(f"{prefix}{key}", part, function) for key, part in tree.items()}
    if isinstance(tree, tuple) and hasattr(tree, "_asdict"):
        return type(tree)(**_named(name, tree._asdict(), function))
    if isinstance(tree, tuple | list):
        return type(tree)([_named(f"{prefix}{i}", part, function) for i, part in enumerate(tree)])
    return tree


def _leaves(tree: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    _named("", tree, found.__setitem__)
    return found


def _run(
    module: nn.Module,
    call: inspect.BoundArguments,
    prepare: Callable[[str, torch.Tensor], torch.Tensor] = lambda name, x: x,
    mode: contextlib.AbstractContextManager[Any] | None = None,
) -> Any:
    """Runs a copy of the module on a copy of the arguments, since it may change either."""
    module = inference_copy(module, share_parameters=True)
    for layer in module.modules():
        if mode and isinstance(layer, nn.GRU | nn.RNN):  # would fix a packed sequence's batch
            vars(layer)["check_forward_args"] = lambda *_: None

    def copied(name: str, x: Any) -> torch.Tensor:
        return prepare(name, torch.as_tensor(x.copy() if type(x) is np.ndarray else x).clone())

    with torch.no_grad():
        fresh = inspect.BoundArguments(call.signature, _named("", call.arguments, copied))
        with mode or contextlib.nullcontext():
            return module(*fresh.args, **fresh.kwargs)


def _try_out(module: nn.Module, call: inspect.BoundArguments) -> None:
    with torch.random.fork_rng([]):
        before = torch.get_rng_state()
        try:
            _run(module, call)
        except Error:
            raise
        except Exception as error:
            raise InputError(f"{type(module).__name__} fails on the example: {error}") from error
        if not torch.equal(before, torch.get_rng_state()):
            raise UnsupportedError(
                f"{type(module).__name__} draws random numbers even in eval mode (F.dropout does, "
                f"unless it is given training=self.training); {_WAY_OUT}"
            )


def _trace(
    module: nn.Module,
    call: inspect.BoundArguments,
    axes: Axes,
    change: Callable[[torch.Tensor], torch.Tensor] = lambda x: x,
) -> tuple[Tracer, dict[str, Value]]:
    """Runs until a run has learnt nothing new about the axes."""
    while True:
        axes.changed = False
        tracer = Tracer(axes)
        try:
            with contextlib.suppress(Restart):
                result = _run(module, call, lambda n, x: tracer.input(n, change(x)), tracer)  # noqa: B023
                outputs = {} if tracer.problems else dict(_outputs(tracer, result))
        except Exception as error:
            if not axes.changed and not tracer.problems:
                raise UnsupportedError(
                    f"{type(module).__name__} cannot be traced: {error}; {_WAY_OUT}"
                ) from error
            outputs = {}
        if not axes.changed:
            return tracer, outputs


def _outputs(tracer: Tracer, result: Any) -> Iterator[tuple[str, Value]]:
    """Outputs that have no name in the module are `output_0`, `output_1` and so on."""
    for i, (name, y) in enumerate(_leaves(result).items()):
        yield name if name and not name[0].isdigit() else f"output_{i}", tracer.output(y)


def _check_constants(tracer: Tracer, module: nn.Module, call: inspect.BoundArguments) -> None:
    """Compiled extensions compute out of sight, and their results would pass for constants."""

    def changed(x: torch.Tensor) -> torch.Tensor:
        return x * 0.75 + 0.125 if x.is_floating_point() else x.flip(-1) if x.dim() > 1 else x

    def computed(tracer: Tracer) -> list[bytes]:
        tensors = tracer.constants.values()
        return [y.array.tobytes() for x, y in tensors if not isinstance(x, nn.Parameter)]

    if computed(tracer):
        try:
            again, _ = _trace(module, call, tracer.axes, changed)
        except UnsupportedError:
            return  # the module takes no such input
        if computed(again) != computed(tracer):
            raise UnsupportedError(
                f"{type(module).__name__} computes from its input outside of PyTorch's Python "
                f"functions (in TorchScript or an extension); {_WAY_OUT}"
            )


class _LongerPadding(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._pad_packed_sequence:
            args = (*args[:-1], args[-1] + 1)
        return func(*args, **(kwargs or {}))


def _padding_matters(module: nn.Module, call: inspect.BoundArguments) -> bool:
    """A graph pads to the input's length, where PyTorch stops at the longest row.

    That is harmless if more padding leaves every result as it is, or just lengthens it.
    """
    try:
        longer = _run(module, call, mode=_LongerPadding())
    except (RuntimeError, IndexError):
        return False  # PyTorch, too, needs the two lengths to agree
    pairs = zip(flatten(_run(module, call)), flatten(longer), strict=True)
    return not all(
        torch.allclose(a, b[tuple(map(slice, a.shape))], atol=1e-6, equal_nan=True)
        for a, b in pairs
        if torch.is_tensor(a)
    )
