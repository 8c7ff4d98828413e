"""`cellgate bench`."""

from __future__ import annotations

import statistics
import time
import timeit
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from ..api.model import Model
from ..api.session import Session
from ..api.trace import evaluated
from ..errors import InputError, UnsupportedError
from ..graph import Array, Graph, binding
from ..graph.stages import stages
from ..session import arrays
from ..session.runner import layer_times
from . import arguments
from .terminal import shape_text, show, show_table


def bench(
    model: arguments.ModelPath,
    inputs: Annotated[
        list[Path] | None, typer.Argument(metavar="[INPUT...]", help="Random values if left out.")
    ] = None,
    shape: arguments.Shapes = None,
    layers: Annotated[
        bool, typer.Option("--layers", help="Also time each layer by itself.")
    ] = False,
    seconds: Annotated[float, typer.Option(min=0, help="How long to time for.")] = 1.0,
    backend: arguments.Backends = None,
    device: arguments.Device = None,
    threads: arguments.Threads = None,
    float16: arguments.Float16 = False,
    match: arguments.MatchName = None,
    fixed: arguments.Fixed = None,
    free: arguments.Free = None,
    signature: arguments.Signature = None,
) -> None:
    """Time `session.run` on a model."""
    started = time.perf_counter()
    loaded = arguments.open_model(model, fixed, free, signature)
    given = (
        arguments.read_inputs(inputs, loaded.inputs)
        if inputs
        else _random(loaded, arguments.parse_shapes(shape, loaded))
    )
    values = tuple(
        map(arrays.clean, arrays.in_order(given, loaded.graph.inputs), loaded.graph.inputs)
    )
    start = partial(
        arguments.open_session,
        backend=backend,
        device=device,
        threads=threads,
        float16=float16,
        match=match,
    )
    session = start(loaded)
    session.run(values)
    spent, used = time.perf_counter() - started, dict.fromkeys(session.placement.values())
    show(f"first result after {spent:.3f} s, on {', '.join(used)}")
    for x, value in zip(loaded.inputs, values, strict=True):
        show(f"input {x.name}: {value.dtype} {shape_text(value.shape)}")
    times = _times(partial(session.run, values), seconds)
    show(f"median {statistics.median(times):.1f} µs, best {min(times):.1f} µs a call")
    if layers and loaded.graph.measures:
        raise UnsupportedError("the layers cannot be timed one by one, as data decides a length")
    if layers and (on_device := _device_times(session, values)):
        kinds = {node.name: node.kind for node in loaded.graph.nodes}
        total = sum(on_device.values())
        show()
        show("Time on the device within one call. Fused layers are listed under one name:")
        show_table(
            ("layer", "kind", "µs", "share"),
            ((k, kinds.get(k, ""), f"{t:.1f}", f"{t / total:.0%}") for k, t in on_device.items()),
        )
    elif layers:
        rows = list(_layer_times(loaded.graph, values, partial(start, raw=True), seconds))
        total = sum(row[-1] for row in rows)
        show()
        show("Each layer alone, so with the cost of a call and without fusion:")
        show_table(
            ("layer", "kind", "backend", "µs", "share"),
            ((*row, f"{t:.1f}", f"{t / total:.0%}") for *row, t in rows),
        )


def _random(model: Model, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Array]:
    """A free axis that `shapes` does not settle is as long as `save` would make it."""
    from ..streaming.saved_shapes import sized

    graph, rng = model.graph, np.random.default_rng(0)
    if steering := [graph.inputs[i].name for i in binding.controls(graph)]:
        raise InputError(
            f"{steering} choose what the model does: give them with --fixed, or give INPUT"
        )
    known, found = sized(graph, shapes), {}
    try:
        binding.bind(stages(graph)[0].graph, known)
    except InputError as error:
        raise InputError(f"{error}; choose shapes with --shape, or give INPUT") from None
    for x in graph.inputs:
        sizes = [n if isinstance(n, int) else known[repr(n)] for n in x.shape]
        if x.quantization:
            found[x.name] = rng.integers(
                np.iinfo(x.dtype).min, np.iinfo(x.dtype).max, sizes
            ).astype(x.dtype)
        else:  # 1 is a valid token, length and mask
            found[x.name] = np.asarray(
                rng.normal(size=sizes) if x.dtype.kind == "f" else np.ones(sizes), x.dtype
            )
    return found


def _times(run: Callable[[], object], seconds: float) -> list[float]:
    """Microseconds a call, over about twenty bursts."""
    once = min(timeit.repeat(run, number=1, repeat=2))
    count = max(1, int(seconds / 20 / once))
    bursts = max(1, min(20, int(seconds / once)))
    return [1e6 * t / count for t in timeit.repeat(run, number=count, repeat=bursts)]


def _device_times(session: Session, values: tuple[Array, ...]) -> dict[str, float]:
    """Median microseconds by layer, or nothing if the backend has no device with a clock."""
    runs = [layer_times(session, values) or {} for _ in range(5)]
    return {name: 1e6 * statistics.median(run[name] for run in runs) for name in runs[0]}


def _layer_times(
    graph: Graph, given: tuple[Array, ...], start: Callable[[Model], Session], seconds: float
) -> Iterator[tuple[str, str, str, float]]:
    graph, values = evaluated(graph, given)
    for node in graph.nodes:
        inputs = tuple(dict.fromkeys(x for x in node.operands if x.data is None))
        session = start(Model(Graph(inputs, (node,), node.outputs[:1], (node.name,))))
        run = partial(session.run, tuple(np.array(values[x], order="C") for x in inputs))
        yield (
            node.name,
            node.kind,
            session.placement[node.name],
            min(_times(run, seconds / len(graph.nodes))),
        )
