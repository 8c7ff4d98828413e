"""The entry point: from a module and an example of its arguments to a graph."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ...errors import Error, InputError, ModelError, UnsupportedError
from ...graph import Array, Dim, Graph, Tensor, dims
from ...ops.values import Value
from ...passes.axes.request import NOTHING, Request
from .. import squeezes, trials
from ..guards import with_guards
from . import loops, packed_outputs
from .copies import constant, inference_copy
from .invocation import arguments, check_example, error_summary, leaves, named_outputs, run
from .quantized_modules import with_float_layers
from .script_interpreter import Interpreted, interpreted, writes_attributes
from .state import ModuleState, read_with_state
from .symbolic_shapes import Restart, ShapeEnv
from .tracer import Tracer


def read(module: nn.Module, example: Any, free: Request = NOTHING) -> Graph:
    """The prepared graph.

    `example` is a tuple of `forward`'s arguments, a dict of them by name, or the only one. Its
    tensors become the inputs, and everything else is constant.
    """
    try:
        return _read(module, example, free)
    except UnsupportedError as error:
        if not any(isinstance(part, nn.RNNBase | nn.RNNCellBase) for part in module.modules()):
            raise
        way_out = "cellgate.torch.accelerate runs its recurrent layers, and the rest in PyTorch"
        raise UnsupportedError(f"{error}\n{way_out}") from error.__cause__


def _read(module: nn.Module, example: Any, free: Request) -> Graph:
    file = hasattr(module, "range_constraints")  # from torch.export, with its shapes written in
    module = inference_copy(getattr(module, "_orig_mod", module), True)  # under torch.compile
    if isinstance(module, torch.jit.ScriptModule):
        return _read_script(module, example, free)
    if parts := [m for m in module.modules() if isinstance(m, torch.jit.ScriptModule)]:
        raise UnsupportedError(
            f"{parts[0].original_name} is TorchScript: pass the module that it was made from"
        )
    module = with_float_layers(module)
    return _read_by_tracing(module, arguments(module, example), free, file)


def _read_script(module: torch.jit.ScriptModule, example: Any, free: Request) -> Graph:
    """The ONNX exporter keeps loops and branches. Where it fails, the script is interpreted."""
    given = tuple(example) if isinstance(example, tuple | list) else (example,)
    if not all(map(torch.is_tensor, given)):
        raise InputError("the example for a TorchScript module needs to be a tuple of tensors")
    if writes_attributes(module, given):
        return _read_by_tracing(*interpreted(module, given), free)
    from . import script_export  # it needs onnx, which is slow to import

    try:
        return script_export.read(module, given, free).called(traced="steps" not in free)
    except (ModelError, UnsupportedError):
        with contextlib.suppress(Error):
            return _read_by_tracing(*interpreted(module, given), free)
        raise


def _read_by_tracing(
    module: nn.Module, call: inspect.BoundArguments, free: Request, file: bool = False
) -> Graph:
    check_example(module, call)
    graph = read_with_state(module, call, functools.partial(_traced, free=free, file=file))
    return graph.called(traced="steps" not in free and (not file or graph.calls.traced))


def _traced(
    module: nn.Module,
    call: inspect.BoundArguments,
    state: ModuleState | None,
    *,
    free: Request,
    file: bool,
) -> Graph:
    """Trace, prepare and check a module.

    With `state`, its last inputs and outputs become variables.
    """
    env = ShapeEnv()
    if state:
        state.fix_sizes(env)
    tracer, outputs = _trace(module, call, env)
    while state and outputs and state.tie_sizes(_graph(tracer, outputs), env):
        tracer, outputs = _trace(module, call, env)
    if tracer.problems:
        raise UnsupportedError(tracer.problems.report(type(module).__name__))
    if not outputs:
        raise InputError(f"{type(module).__name__} returns no tensor")
    _check_constants(tracer, module, call)
    outputs = packed_outputs.to_longest_row(
        outputs, tracer.padded_to_longest, lambda mode: run(module, call, mode=mode)
    )
    arrays = {
        name: constant(torch.as_tensor(x)).array for name, x in leaves(call.arguments).items()
    }

    def trace(given: Mapping[str, Array]) -> Graph | None:
        graph = _unpruned_trace(module, call, env, {**arrays, **given})
        return state.as_variables(graph) if graph and state else graph

    framework = _framework(module, call)
    graph = squeezes.guarded(_graph(tracer, outputs), tracer.builder.squeezed, framework)
    inputs = graph.inputs
    if state:
        graph = state.as_variables(graph).pruned()
        framework = _framework(state.module, state.call)
    prepared = loops.prepared(module, graph, free, arrays, trace, file=file)
    # In a fixed-shape export, comparisons only check the inputs, so freed axes ignore them.
    prepared = with_guards(prepared, _guards(env, inputs if file else (*inputs, *prepared.inputs)))
    trials.check_freed(graph, prepared, free, arrays, framework)
    # ATen operators are read as the Python functions of the same names, so check the result.
    if isinstance(state.module if state else module, torch.fx.GraphModule | Interpreted):
        trials.check_agreement(prepared, arrays, framework)
    return dataclasses.replace(prepared, scopes=tuple(tracer.builder.scopes))


def _graph(tracer: Tracer, outputs: Mapping[str, Value]) -> Graph:
    return tracer.builder.graph([y.tensor for y in outputs.values()], list(outputs))


def _framework(module: nn.Module, call: inspect.BoundArguments) -> trials.Framework:
    def framework(arrays: Mapping[str, Array]) -> list[Array]:
        result = run(module, call, lambda name, x: torch.tensor(arrays[name]).to(x))
        return [constant(y).array for y in leaves(result).values()]

    return framework


def _unpruned_trace(
    module: nn.Module, call: inspect.BoundArguments, known: ShapeEnv, arrays: Mapping[str, Array]
) -> Graph | None:
    """Trace at other lengths of the specialized axes. Returns None if the module fails."""
    env = ShapeEnv()
    lengths = {f"{name}[{i}]": n for name, x in arrays.items() for i, n in enumerate(x.shape)}
    env.replacements = {
        a: lengths[a] if isinstance(n, int) else n for a, n in known.replacements.items()
    }
    try:
        tracer, outputs = _trace(module, call, env, lambda n, x: torch.tensor(arrays[n]).to(x))
    except UnsupportedError:
        return None
    graph = _graph(tracer, outputs)
    return (
        dataclasses.replace(graph, nodes=tuple(tracer.builder.nodes), specializations=())
        if outputs
        else None
    )


def _guards(env: ShapeEnv, inputs: Sequence[Tensor]) -> Iterator[tuple[Dim, str]]:
    """The comparisons of lengths in `forward`, each of which has to keep the example's result."""
    lengths = {f"{x.name}[{axis}]": n for x in inputs for axis, n in enumerate(x.shape)}
    for guard in dict.fromkeys(dims.substitute(guard, lengths) for guard in env.guards):
        if guard != 1:
            yield guard, f"forward() took a branch for the example that needs {guard} to be 1"


def _trace(
    module: nn.Module,
    call: inspect.BoundArguments,
    env: ShapeEnv,
    change: Callable[[str, torch.Tensor], torch.Tensor] = lambda name, x: x,
) -> tuple[Tracer, dict[str, Value]]:
    """Trace the module, and restart until a trace adds nothing to the shape environment."""
    while True:
        env.changed = False
        tracer = Tracer(env)
        try:
            with contextlib.suppress(Restart):
                result = run(
                    module,
                    call,
                    lambda n, x: tracer.input(n, change(n, x)),  # noqa: B023
                    tracer,
                    scope=tracer.builder.scope,
                )
                outputs = {} if tracer.problems else _outputs(tracer, result)
        except Exception as error:
            if not env.changed and not tracer.problems:
                raise UnsupportedError(
                    f"{type(module).__name__} cannot be traced: {error_summary(error)}"
                ) from error
            outputs = {}
        if not env.changed:
            return tracer, outputs


def _outputs(tracer: Tracer, result: Any) -> dict[str, Value]:
    return {name: tracer.output(y) for name, y in named_outputs(result).items()}


def _check_constants(tracer: Tracer, module: nn.Module, call: inspect.BoundArguments) -> None:
    """Refuse a module whose traced constants change with its input.

    A compiled extension computes where the tracer cannot see, so its results look like constants.
    """

    def changed(name: str, x: torch.Tensor) -> torch.Tensor:
        return x * 0.75 + 0.125 if x.is_floating_point() else x.flip(-1) if x.dim() > 1 else x

    def computed(tracer: Tracer) -> list[bytes]:
        tensors = tracer.constants.values()
        return [y.array.tobytes() for x, y in tensors if not isinstance(x, nn.Parameter)]

    if computed(tracer):
        try:
            again, _ = _trace(module, call, tracer.env, changed)
        except UnsupportedError:
            return  # the module takes no such input
        if computed(again) != computed(tracer):
            raise UnsupportedError(
                f"{type(module).__name__} computes from its input outside of PyTorch's Python "
                f"functions (in TorchScript or an extension)"
            )
