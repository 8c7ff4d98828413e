"""Calls a user's module on an example, whose tensors may be nested in any containers."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import textwrap
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from ...errors import Error, InputError, UnsupportedError
from .copies import inference_copy
from .symbolic_shapes import Length

_LONGEST_REASON = 300  # characters


def error_summary(error: Exception) -> str:
    """One line of another package's error. TorchScript puts the cause last, after a traceback."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [repr(error)]
    line = lines[-1] if "Traceback of TorchScript" in str(error) else lines[0]
    return textwrap.shorten(line.partition("Please feel free")[0], _LONGEST_REASON)


def arguments(module: nn.Module, example: Any) -> inspect.BoundArguments:
    """Bind an example to the parameters of `forward`."""
    several = isinstance(example, tuple | list) and not isinstance(example, PackedSequence)
    signature = inspect.signature(module.forward)
    try:
        if isinstance(example, Mapping):
            return signature.bind(**example)
        return signature.bind(*example) if several else signature.bind(example)
    except TypeError as error:
        raise InputError(f"the example does not fit forward{signature}: {error}") from None


def _map_named(name: str, tree: Any, function: Callable[[str, Any], Any]) -> Any:
    """The same structure, with `function` applied to each tensor and its name."""
    if isinstance(tree, PackedSequence):
        raise UnsupportedError(f"{name} is packed: pack and pad inside forward()")
    if isinstance(tree, torch.Tensor | np.ndarray | Length):
        return function(name, tree)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return dataclasses.replace(tree, **_map_named(name, vars(tree), function))
    prefix = f"{name}_" if name else ""
    if isinstance(tree, Mapping):
        return {key: _map_named(f"{prefix}{key}", part, function) for key, part in tree.items()}
    if isinstance(tree, tuple) and hasattr(tree, "_asdict"):
        return type(tree)(**_map_named(name, tree._asdict(), function))
    if isinstance(tree, tuple | list):
        return type(tree)(
            [_map_named(f"{prefix}{i}", part, function) for i, part in enumerate(tree)]
        )
    return tree


def leaves(tree: Any) -> dict[str, Any]:
    """The tensors in a pytree, by name."""
    found: dict[str, Any] = {}
    _map_named("", tree, found.__setitem__)
    return found


def named_outputs(result: Any) -> dict[str, Any]:
    """The tensors of a result by name. Unnamed ones are `output_0`, `output_1` and so on."""
    found = enumerate(leaves(result).items())
    return {name if name and not name[0].isdigit() else f"output_{i}": y for i, (name, y) in found}


def run(
    module: nn.Module,
    call: inspect.BoundArguments,
    prepare: Callable[[str, torch.Tensor], torch.Tensor] = lambda name, x: x,
    mode: contextlib.AbstractContextManager[Any] | None = None,
    *,
    in_place: bool = False,
    scope: list[str] | None = None,
) -> Any:
    """Run the module on a copy of the arguments, each tensor of which goes through `prepare`.

    Unless `in_place`, the module is a copy too. While a submodule runs, its name is at the end of
    `scope`.
    """
    module = module if in_place else inference_copy(module, share_parameters=True)
    for layer in module.modules():
        if mode and isinstance(layer, nn.GRU | nn.RNN):  # their check would specialize the batch
            vars(layer)["check_forward_args"] = lambda *_: None
    if scope is not None:
        _track_scope(module, scope)

    def copied(name: str, x: Any) -> torch.Tensor:
        return prepare(name, torch.as_tensor(x.copy() if type(x) is np.ndarray else x).clone())

    with torch.no_grad():
        fresh = inspect.BoundArguments(call.signature, _map_named("", call.arguments, copied))
        with mode or contextlib.nullcontext():
            return module(*fresh.args, **fresh.kwargs)


def _track_scope(module: nn.Module, scope: list[str]) -> None:
    def leave(*_: Any) -> None:
        scope.pop()

    for path, part in module.named_modules():
        if path and not isinstance(part, torch.jit.ScriptModule):
            part.register_forward_pre_hook(lambda *_, path=path: scope.append(path), prepend=True)
            part.register_forward_hook(leave, always_call=True)


def check_example(module: nn.Module, call: inspect.BoundArguments) -> None:
    """Check that one call works and is deterministic. Parameters that it writes become buffers.

    Such parameters are state. `module` is a copy that shares its parameters with the user's, so the
    call itself runs on a deep copy.
    """
    twin = inference_copy(module)
    with torch.random.fork_rng([]):
        before = torch.get_rng_state()
        try:
            run(twin, call, in_place=True)
        except Error:
            raise
        except Exception as error:
            raise InputError(
                f"{type(module).__name__} fails on the example: {error_summary(error)}"
            ) from error
        if not torch.equal(before, torch.get_rng_state()):
            raise UnsupportedError(
                f"{type(module).__name__} draws random numbers even in eval mode (F.dropout does, "
                f"unless it is given training=self.training)"
            )
    if next(twin.parameters(), None) is not None:
        with contextlib.suppress(Exception):  # an example of zeros may leave a state as it was
            run(twin, call, lambda _, x: x + 0.5 if x.is_floating_point() else x, in_place=True)
    for part, used in zip(module.modules(), twin.modules(), strict=False):
        for name, weight in list(part.named_parameters(recurse=False)):
            after = getattr(used, name)
            if after.shape != weight.shape or not after.nan_to_num().equal(weight.nan_to_num()):
                del part._parameters[name]
                part.register_buffer(name, weight.detach().clone())
