"""The public names for quantizing a model, and for seeing what that cost."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, get_args

from ..errors import InputError
from ..quantizer import pipeline
from ..quantizer.calibrate.samples import Samples
from ..quantizer.config import Config, Metric, Scheme
from ..quantizer.layer_names import named_layers
from ..quantizer.progress import silently, with_bar
from ..quantizer.report import measurement
from ..quantizer.report.comparison import Comparison
from ..quantizer.report.summary import Report
from ..streaming import keeping_variable_tensors
from .model import Model, graph_of

LOG = logging.getLogger("cellgate.quantize")


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedModel(Model):
    """A model, and in `report` its measured SNR and the layers that were left in float."""

    report: Report


def quantize(
    model: Model,
    samples: Any = None,
    *,
    scheme: Scheme = "int8",
    full_integer: bool = False,
    min_snr: float | None = None,
    keep_float: Iterable[str] = (),
    metric: Metric | None = None,
    carry: Mapping[str, str] | None = None,
    stateful: bool | None = None,
    axis: int | None = None,
    backend: str = "cpu",
    progress: bool = True,
) -> QuantizedModel:
    """The model in integers, with scales taken from `samples`.

    `samples` is an iterable of what `Session.run` takes, or one array with all of them along its
    first axis; labels beside them are ignored. With `carry` (as for `Session.stream`) or
    `stateful=True` they are the chunks of one stream, as they are for a model that keeps state.
    `axis` is then as for `Session.stream`.

    `scheme` is "int8", "uint8" (the uint8 LSTM where its fixed ranges fit), "int16" (16x8, for
    TFLite Micro) or "dynamic" (int8 weights only; needs no samples).

    The result is measured on the samples, and as few layers as will bring every output to
    `min_snr` dB are left in float. By default that lies between 20 and 40, as the recurrent layers
    allow; the report gives it. With `full_integer` no layer is left in float, and a few
    may be int16 instead. Such layers and a missed target are logged as a warning.

    `keep_float` names layers that stay in float in any case. `metric(float_outputs, outputs)`
    scores the outputs of one sample, and higher is better. Its mean then steers the search in
    place of the SNR, and `min_snr` is the score to reach.

    The result is also measured at other lengths than the samples have, and it refuses any length
    at which it cannot keep its accuracy.
    """
    graph = graph_of(model).called(axis=axis)
    if scheme not in get_args(Scheme):
        raise InputError(f"scheme is {scheme!r}, but needs to be one of {list(get_args(Scheme))}")
    if full_integer and scheme == "dynamic":
        raise InputError("scheme 'dynamic' keeps values in float, so it cannot be full integer")
    if min_snr is not None and (not isinstance(min_snr, Real) or math.isnan(min_snr)):
        raise InputError(f"min_snr is {min_snr!r}, but needs to be a number")
    if metric is not None and not callable(metric):
        raise InputError(
            f"metric is {metric!r}, but needs to be a function of two lists of outputs"
        )
    if samples is None and (min_snr is not None or metric is not None):
        option = "min_snr" if metric is None else "metric"
        raise InputError(f"{option} needs samples, on which to measure the result")
    if carry:  # the result keeps all the state with which it was calibrated, also when it is saved
        graph = keeping_variable_tensors(graph)
    kept = named_layers(graph, () if keep_float is None else keep_float)
    given = None if samples is None else Samples(graph, samples, carry, stateful)
    track = with_bar if progress else silently
    config = Config(scheme, full_integer, min_snr, kept, metric, backend, track)
    graph, report = pipeline.quantize(graph, given, config)
    if report.needs_attention:
        LOG.warning("%s", report)
    return QuantizedModel(graph, report, metadata=model.metadata)


def compare(
    model: Model,
    other: Model,
    samples: Any,
    *,
    carry: Mapping[str, str] | None = None,
    stateful: bool | None = None,
    axis: int | None = None,
    backend: str = "cpu",
    progress: bool = True,
) -> Comparison:
    """How far `other` is from `model` in each output and layer, and their sizes and speeds.

    `samples`, `carry`, `stateful` and `axis` are as for `quantize`. Print the result, or use its
    `json()` and `html()`.
    """
    before, after = graph_of(model).called(axis=axis), graph_of(other)
    given = Samples(before, samples, carry, stateful, repeats=True)
    return measurement.compare(before, after, given, backend, with_bar if progress else silently)
