"""Finds a module's state: the attributes and buffers that `forward` writes.

Trial calls on copies show what is written. The module is then functionalized: a wrapper takes those
values as arguments and returns the new ones, and is traced like any other module. Finally the extra
inputs and outputs become the graph's variables.
"""

from __future__ import annotations

import dataclasses
import inspect
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from ...errors import UnsupportedError
from ...graph import Graph, Variable, dims
from ...graph.layers import Convert
from ...graph.tensor import FLOAT64
from ...graph.variants import beside
from ...passes.variables import live_variables
from ...streaming.stream_plan import keeps_state
from .copies import constant, inference_copy
from .invocation import error_summary, leaves, named_outputs, run
from .symbolic_shapes import ShapeEnv

STATE = "cellgate_state"  # the wrapper's further argument, a dict
STARTED = "started"  # a flag in the state, for a module whose first call runs other code
_TRIAL_CALLS = 3
_NOT_STATE = {*vars(nn.Module()), "_flat_weights", "_flat_weight_refs"} - {"_buffers", "_modules"}
_ENGINE = "cellgate.torch.engine"  # what an accelerated layer compiles is not the module's state
_OPAQUE = type | types.ModuleType | types.FunctionType | types.MethodType | torch.Tensor


@dataclass(frozen=True)
class ModuleState:
    """The state of a module, by the path of each attribute."""

    module: nn.Module
    call: inspect.BoundArguments
    later: nn.Module  # a copy of the module after one call
    initial: dict[str, torch.Tensor]  # values with which `later` should act as a new module does
    sized: frozenset[str]  # those whose shapes the module has before any call

    def fix_sizes(self, env: ShapeEnv) -> None:
        """Specialize the shapes of the state tensors that exist before the first call."""
        for path in self.sized:
            lengths = enumerate(self.initial[path].shape)
            env.replacements |= {f"{STATE}_{path}[{axis}]": n for axis, n in lengths}

    def tie_sizes(self, graph: Graph, env: ShapeEnv) -> bool:
        """Require the state to keep its shape from call to call. Returns whether to trace again."""
        graph = self.as_variables(graph)
        pairs = [
            p for v in graph.variables for p in zip(v.read.shape, v.written.shape, strict=True)
        ]
        given = {s for x in graph.inputs for n in x.shape for s in dims.symbols(n)}
        for read, written in pairs:
            env.equate(read, written)
        for read, _ in pairs * (not env.changed):
            if not dims.symbols(read) <= given:
                env.specialize(read)
        for read, written in pairs * (not env.changed):
            env.specialize(read - written)
        return env.changed

    def as_variables(self, graph: Graph) -> Graph:
        """Turn a wrapper's state inputs and outputs into variables, and drop the dead ones."""
        reads = {x.name: x for x in graph.inputs}
        outputs = dict(zip(graph.output_names, graph.outputs, strict=True))
        variables, builder = [], beside(graph)
        for path, first in self.initial.items():
            read, written = reads.pop(f"{STATE}_{path}"), outputs.pop(f"{STATE}.{path}")
            if written.dtype != read.dtype:  # only one of them is needed in float64
                written = builder.one(Convert(dtype=read.dtype), written)
            values = (
                first.numpy(force=True).copy() if read.dtype == FLOAT64 else constant(first).array
            )
            values = values if values.any() else np.zeros((), values.dtype)
            variables.append(Variable(path, read, written, values))
        graph = dataclasses.replace(
            graph,
            inputs=tuple(reads.values()),
            nodes=(*graph.nodes, *builder.nodes),
            outputs=tuple(outputs.values()),
            output_names=tuple(outputs),
            variables=tuple(variables),
        )
        return dataclasses.replace(graph, variables=live_variables(graph).variables)


def read_with_state(
    module: nn.Module,
    call: inspect.BoundArguments,
    read: Callable[[nn.Module, inspect.BoundArguments, ModuleState | None], Graph],
) -> Graph:
    """Read a module together with its state, using `read`.

    A module whose state cannot be read still runs as on its first call, but has no stream.
    """
    try:
        module_state = _find_state(module, call)
        if module_state and (graph := read(*_functionalized(module_state))) and keeps_state(graph):
            return graph
    except UnsupportedError as error:
        reason = f"the module writes to its attributes, which cannot be read as state: {error}"
        return read(module, call, None).called(no_stream=reason)
    return read(module, call, None)


def _find_state(module: nn.Module, call: inspect.BoundArguments) -> ModuleState | None:
    """The module's state, or None if calls write nothing. Raises if it keeps changing its form."""
    copies, written = [module], set[str]()
    for noise in (0, 1):
        copies.append(inference_copy(copies[-1], share_parameters=True))
        before = {path: (x, _fingerprint(x)) for path, x in attributes(copies[-1]).items()}
        try:
            run(copies[-1], call, _noisy(noise), in_place=True)
        except Exception as error:
            raise UnsupportedError(
                f"it fails when it is called again: {error_summary(error)}"
            ) from error
        written |= {
            path
            for path, x in attributes(copies[-1]).items()
            if path not in before or not _unchanged(x, *before[path])
        }
        if not written and before.keys() == attributes(copies[-1]).keys():
            return None
    new, once, twice = map(attributes, copies)
    for path in once.keys() ^ twice.keys():
        raise UnsupportedError(f"what it keeps at {path!r} grows or shrinks with each call")
    initial = {}
    for path in (path for path in once if path in written):
        value, first = once[path], new.get(path, "")
        if not isinstance(value, torch.Tensor | np.ndarray) and value == twice[path]:
            continue  # such as a flag that the first call sets
        if not _is_numeric(value) or np.shape(value) != np.shape(twice[path]):
            raise UnsupportedError(f"what it keeps at {path!r} changes its shape or is no array")
        value = torch.as_tensor(value)
        fits = _is_numeric(first) and np.shape(first) == value.shape
        initial[path] = torch.as_tensor(first).to(value) if fits else torch.zeros_like(value)
    sized = frozenset(path for path, x in initial.items() if np.shape(new.get(path, "")) == x.shape)
    return ModuleState(module, call, copies[1], initial, sized)


class FunctionalModule(nn.Module):
    """A stateless wrapper, which takes the state and returns the outputs and the new state."""

    def __init__(self, later: nn.Module, signature: inspect.Signature, first: nn.Module | None):
        """`later` has been called once.

        `first` has not, and if given its results count on the first call.
        """
        super().__init__()
        self.later, self.first, self.signature = later, first, signature

    def forward(self, **arguments: Any) -> dict[str, Any]:
        state = arguments.pop(STATE)
        _visit(self.later, "", lambda path, x: state.get(path, x), set())
        if self.first is None:
            return self._call(self.later, arguments, state)
        copied = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, arguments)
        first, later = (
            self._call(self.first, copied, state),
            self._call(self.later, arguments, state),
        )
        chosen = {
            name: torch.where(state[STARTED] > 0, later[name], y) for name, y in first.items()
        }
        return chosen | {f"{STATE}.{STARTED}": torch.ones(())}

    def _call(self, module: nn.Module, arguments: Any, state: Mapping[str, Any]) -> dict[str, Any]:
        call = inspect.BoundArguments(self.signature, arguments)
        outputs, kept = named_outputs(module(*call.args, **call.kwargs)), attributes(module)
        paths = (path for path in state if self.first is None or path != STARTED)
        return outputs | {f"{STATE}.{path}": _as_tensor(kept[path]) for path in paths}


def _functionalized(
    module_state: ModuleState,
) -> tuple[FunctionalModule, inspect.BoundArguments, ModuleState]:
    """The simplest wrapper whose calls equal the module's, with its example and its state."""
    module, call = module_state.module, module_state.call
    names = [*call.arguments, STATE]
    signature = inspect.Signature(
        [inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY) for n in names]
    )
    flagged = dataclasses.replace(
        module_state,
        initial=module_state.initial | {STARTED: torch.zeros(())},
        sized=module_state.sized | {STARTED},
    )
    failure = Exception()
    for first, own in ((None, module_state), (module, flagged)):
        wrapper, state = FunctionalModule(own.later, call.signature, first), own.initial
        try:
            for noise, outputs in enumerate(_trial_calls(module, call), 1):
                example = signature.bind(**call.arguments, **{STATE: state})
                found = run(wrapper, example, _noisy(noise))
                state = {path: found.pop(f"{STATE}.{path}") for path in state}
                torch.testing.assert_close(list(found.values()), outputs, equal_nan=True)
        except Exception as error:  # the module's own code may fail in any way on such a state
            failure = error
        else:
            return wrapper, signature.bind(**call.arguments, **{STATE: own.initial}), own
    raise UnsupportedError(
        f"its state {list(module_state.initial)} cannot be followed: {error_summary(failure)}"
    )


def _trial_calls(module: nn.Module, call: inspect.BoundArguments) -> Iterator[list[Any]]:
    """The outputs of a copy of the module for a few inputs, one call after another."""
    module = inference_copy(module, share_parameters=True)
    for noise in range(1, _TRIAL_CALLS + 1):
        result = run(module, call, _noisy(noise), in_place=True)
        yield [torch.as_tensor(y).clone() for y in leaves(result).values()]


def _noisy(seed: int) -> Callable[[str, torch.Tensor], torch.Tensor]:
    """A function that adds noise to the example, since zeros would hide most state."""

    def change(name: str, x: torch.Tensor) -> torch.Tensor:
        if not seed or not x.is_floating_point() or name.startswith(STATE):
            return x
        return x + torch.rand(x.shape, generator=torch.Generator().manual_seed(seed)).to(x)

    return change


def attributes(module: nn.Module) -> dict[str, Any]:
    """Every value that a module holds, however deep, apart from its parameters."""
    found: dict[str, Any] = {}
    _visit(module, "", found.setdefault, set())
    return found


def _visit(value: Any, path: str, change: Callable[[str, Any], Any], seen: set[int]) -> Any:
    """Replace each leaf by what `change` returns. Containers other than tuples change in place."""

    def inner(key: Any, item: Any) -> Any:
        own = path if key in ("_buffers", "_modules") else f"{path}.{key}".removeprefix(".")
        return _visit(item, own, change, seen)

    if isinstance(value, tuple):
        items = [inner(i, item) for i, item in enumerate(value)]
        if all(a is b for a, b in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if type(value).__module__ == _ENGINE:
        return value
    container = isinstance(value, dict | list | deque)
    if not container and (isinstance(value, _OPAQUE) or not hasattr(value, "__dict__")):
        return change(path, value)
    if id(value) in seen:
        return value
    seen.add(id(value))
    items = value if container else vars(value)
    skipped = _NOT_STATE if isinstance(value, nn.Module) else ()
    for key, item in list(items.items() if isinstance(items, dict) else enumerate(items)):
        if key not in skipped and (new := inner(key, item)) is not item:
            items[key] = new
    return value


def _fingerprint(x: Any) -> Any:
    """A record of an array, from which `_unchanged` can detect a write in place."""
    if isinstance(x, torch.Tensor) and not isinstance(x, nn.Parameter):
        return x._version, x.detach().clone()
    return x.copy() if isinstance(x, np.ndarray) else None


def _unchanged(x: Any, old: Any, mark: Any) -> bool:
    if isinstance(x, torch.Tensor):
        if x is not old or mark is None:
            return x is old
        same = x.layout != torch.strided or x.equal(mark[1]) or bool(mark[1].isnan().any())
        return x._version == mark[0] and same
    if isinstance(x, np.ndarray):
        return x is old and x.tobytes() == mark.tobytes()
    return x is old or not isinstance(x, int | float | str | np.generic | None) or bool(x == old)


def _is_numeric(x: Any) -> bool:
    return isinstance(x, torch.Tensor | np.ndarray | np.number | int | float)


def _as_tensor(x: Any) -> torch.Tensor:
    return x if isinstance(x, torch.Tensor) else torch.as_tensor(x)
