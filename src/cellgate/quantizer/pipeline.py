"""The steps of quantization, in order.

1. `transform.decompositions` replaces the layers that have no integer kernel.
2. One of `schemes` calibrates and tunes the graph. It can then quantize any set of its layers.
3. `search` chooses the set, by trials on the samples, and cross-validates it.
4. `lengths` checks the result on longer streams and at other lengths, and repairs or bounds it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..errors import InputError
from ..graph import Graph, Tensor
from ..graph.layers import Recurrent
from .calibrate.samples import Samples
from .config import Config
from .lengths import streams
from .lengths.bounds import with_bounds, with_usual_lengths
from .lengths.checker import LengthChecker
from .lengths.growth import growing_layers
from .lengths.repair import repaired
from .lengths.tolerance import Tolerance
from .report.summary import Report
from .schemes import dynamic, static
from .search.cross_validation import cross_validate
from .search.evaluation import Evaluator, Trial
from .search.fidelity import AIM, FLOOR
from .search.objective import Candidate
from .search.selection import SearchSpace, select
from .transform.decompositions import decomposed


def quantize(graph: Graph, samples: Samples | None, config: Config) -> tuple[Graph, Report]:
    if samples is None:
        result, report = _without_samples(graph, config)
        return replace(result, calls=graph.calls), report
    if samples.plan and not config.full_integer:
        config = replace(config, keep_float=config.keep_float | samples.plan.running_sums)
    if config.scheme == "dynamic":
        result, report = _dynamic(graph, samples, config)
    else:
        result, report = _static(decomposed(graph, config), samples, config)
    if result.calls.no_stream and not graph.calls.no_stream:
        return result, report
    result = replace(result, calls=graph.calls)
    # Carried state stays in the inputs and outputs, for the caller to feed.
    if not samples.carry:
        result = replace(result, calls=replace(result.calls, stateful=samples.streaming or None))
    return result, report


def _without_samples(graph: Graph, config: Config) -> tuple[Graph, Report]:
    if config.scheme != "dynamic":
        raise InputError(f"scheme {config.scheme!r} needs samples; only 'dynamic' needs none")
    space = dynamic.uncalibrated_space(graph, config)
    trial, layers = space.make(frozenset(space.layers)), tuple(space.layers)
    notes = _notes(graph, space, trial, layers, config)
    return trial.graph, Report(config.scheme, 0, {}, {}, AIM, space.float_layers, notes, layers)


def _dynamic(graph: Graph, samples: Samples, config: Config) -> tuple[Graph, Report]:
    space, objective = dynamic.search_space(graph, samples, config)
    chosen, target = select(space, objective, config)
    report = _report(space, chosen, target, {}, config)
    return with_usual_lengths(chosen.trial().graph, samples, ()), report


def _static(
    graph: Graph, samples: Samples, config: Config, growing: Sequence[Tensor] | None = None
) -> tuple[Graph, Report]:
    """`growing` is the state that grows without bound, once the samples are a replayed stream."""
    by_length, unsteady = growing_layers(graph), dict[str, str]()
    if config.may_fall_back:
        unsteady = dict.fromkeys(by_length, "its range depends on the length")
    if growing:
        along_stream = _along_stream(graph, growing)
        unsteady |= dict.fromkeys(along_stream, "its values keep growing along the stream")
    space, objective = static.search_space(graph, samples, config, unsteady)
    first, target = select(space, objective, config)
    evaluator = objective.evaluator
    held_out = cross_validate(space, first.integer, evaluator, config.track)
    tolerance = Tolerance.of(first.outputs, held_out, None if config.metric else config.target)

    if samples.streaming and growing is None and first.integer:
        growing = _state_to_replay_for(first, evaluator, tolerance, config)
        if growing is not None:
            result, report = _static(graph, streams.replayed(samples), config, growing)
            return result, replace(report, samples=samples.count)

    checker, chosen = LengthChecker(evaluator, tolerance), first
    unsteady_axes = {axis for name in first.integer for axis in by_length.get(name, ())}
    if not unsteady_axes:
        chosen = repaired(first, target, space, checker, config)
    if chosen.make is not first.make:  # its scales have seen parts of every sample
        held_out = {}
    elif chosen.integer != first.integer:
        held_out = cross_validate(space, chosen.integer, evaluator, config.track)
    bounds = checker.bounds(chosen, unsteady_axes)

    result = with_bounds(with_usual_lengths(chosen.trial().graph, samples, bounds), bounds)
    stream = None if samples.streaming else streams.as_a_stream(evaluator)
    if stream and tolerance.margin(chosen, stream) < 0:
        result = streams.without_stream(result)
    reasons = dict.fromkeys(first.integer - chosen.integer, "to hold at other lengths")
    report = _report(space, chosen, target, reasons, config)
    accepted = {axis.label: interval for axis, interval in bounds.items()}
    return result, replace(report, held_out=held_out, lengths=accepted)


def _along_stream(graph: Graph, growing: Sequence[Tensor]) -> set[str]:
    """The layers whose ranges grow only because this state does."""
    return growing_layers(graph, growing).keys() - growing_layers(graph).keys()


def _state_to_replay_for(
    chosen: Candidate, evaluator: Evaluator, tolerance: Tolerance, config: Config
) -> list[Tensor] | None:
    """None if the scales hold along a longer stream. Otherwise, any state that keeps growing."""
    growing = streams.growing_state(evaluator) if config.target != -math.inf else []
    if chosen.integer & _along_stream(evaluator.graph, growing):
        return growing
    longer = evaluator.on(streams.replayed(evaluator.samples))
    return None if tolerance.margin(chosen, longer) >= 0 else growing


def _report(
    space: SearchSpace, chosen: Candidate, target: float, reasons: Mapping[str, str], config: Config
) -> Report:
    """`reasons` are for the layers that fell back to float for something other than the target."""
    evaluator = chosen.objective.evaluator
    goal = f"to reach a score of {target:.4g}" if config.metric else f"to reach {target:g} dB"
    fallen = {name: reasons.get(name, goal) for name in space.layers if name not in chosen.integer}
    layers = tuple(name for name in space.layers if name in chosen.integer)
    return Report(
        scheme=config.scheme,
        samples=evaluator.samples.count,
        outputs=chosen.outputs,
        held_out={},
        target=target if config.metric or config.target is not None else max(target, FLOOR),
        float_layers={**space.float_layers, **fallen},
        notes=_notes(evaluator.graph, space, chosen.trial(), layers, config),
        integer_layers=layers,
        score=chosen.score if config.metric else None,
    )


def _notes(
    graph: Graph, space: SearchSpace, trial: Trial, integer: Sequence[str], config: Config
) -> dict[str, str]:
    notes = {name: space.notes[name] for name in integer if name in space.notes}
    arithmetic = "int16" if config.full_integer else "float"
    notes |= dict.fromkeys(trial.added, f"added in {arithmetic}, to even out channels")
    # Without these, the report would seem to say that quantizing such a layer cost nothing.
    return notes | {
        node.name: f"{node.dtype} already, and left as it was"
        for node in graph.nodes
        if isinstance(node.layer, Recurrent) and node.outputs[0].quantization
    }
