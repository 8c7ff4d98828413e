"""Each means to accuracy, on a case that needs it, and the fallback to float."""

import numpy as np
import pytest

import cellgate
from cellgate import Tensor
from cellgate import layers as kinds
from cellgate.graph.tensor import INT8
from cellgate.layers import RELU, Elementwise
from cellgate.quantizer.calibrate import ranges
from cellgate.quantizer.cells import fused_lstm
from cellgate.quantizer.progress import silently
from cellgate.quantizer.rounding import Columns, round_weights
from cellgate.quantizer.schemes import static_trials, tuning
from cellgate.quantizer.search.fallback import fallback_layers
from cellgate.quantizer.statistics import MomentCollector, SpreadCollector
from cellgate.quantizer.storage import Storage

from .nets import chain, decibels, dense, draw, lstm, snr, types

SAMPLES, UNSEEN = draw(60), draw(30, seed=1)
UNITS = np.geomspace(0.01, 100, 6, dtype=np.float32)


def collected(collector, rows):
    for block in np.array_split(rows.astype(np.float32), 7):
        collector.add(block)
    return collector.result()


def with_inputs(layer, change):
    gates = {f"{name}_gate": change(gate) for name, gate in layer.gates.items()}
    return layer.replace(**gates)


def test_moments_survive_a_large_offset():
    rows = np.random.default_rng(0).normal(size=(30000, 5)) + 1e4
    moments = collected(MomentCollector(1, 5), rows)
    np.testing.assert_allclose(moments.mean[0], rows.mean(0), atol=0.01)
    np.testing.assert_allclose(moments.covariance[0], np.cov(rows.T), atol=0.01)


def test_compensated_rounding_beats_nearest_on_new_rows():
    rng = np.random.default_rng(0)
    mixing, weights = rng.normal(size=(10, 100)), rng.normal(size=(20, 100))
    seen, new = rng.normal(size=(2, 2000, 10)) @ mixing + rng.normal(2, 0.3, (2, 2000, 100))

    def quality(moments):
        rounded = round_weights([Columns(weights[None, None])], moments)
        found = new @ (rounded.values[0][0, 0] * rounded.steps[0]).T + rounded.shift[0, 0]
        return decibels([new @ weights.T], [found])

    assert quality(collected(MomentCollector(1, 100), seen)) > quality(None) + 8


def test_ranges_allow_for_unseen_tails_but_not_past_a_hard_limit():
    rng = np.random.default_rng(0)
    few, new = rng.normal(size=(40, 1)), rng.normal(size=20000)

    def quality(low, high):
        return decibels([new], [Storage.spanning(low, high, INT8).constant(new).real()])

    spread = collected(SpreadCollector(1), few)
    assert quality(*ranges.likely_range(spread)) > quality(*spread.extremes) + 10
    assert ranges.likely_range(collected(SpreadCollector(1), few.clip(0, 0.5))) == (0, 0.5)


def test_the_input_of_a_sigmoid_is_clipped_where_it_is_flat():
    loud = dense(6, 4).map_parameters(lambda w: Tensor.of(w.array * 40))
    small = cellgate.quantize(chain(loud, Elementwise(function="sigmoid")), SAMPLES, min_snr=0)
    assert 255 * small.layers[0].outputs[0].scale < 20


@pytest.mark.parametrize("side", [-1, 1])
def test_a_detector_calibrated_on_one_class_still_detects_the_other(side):
    loud = dense(6, 1).map_parameters(lambda w: Tensor.of(w.array * 8))
    model, rows = chain(loud, Elementwise(function="sigmoid")), np.concatenate(SAMPLES, 1)
    (chances,) = cellgate.Session(model).run(rows)
    small = cellgate.quantize(model, [rows[:, side * (chances[0, :, 0] - 0.5) > 0.3]])
    assert types(small, "elementwise") == ["int8"]
    assert snr(model, small, UNSEEN) > 25


def test_raw_features_with_units_and_offsets_are_equalised_at_the_input():
    def undoing(gate):
        weights = gate.input.array / UNITS
        return gate.replace(input=weights, bias=gate.bias.array - weights @ (5 * UNITS))

    model = chain(with_inputs(lstm(), undoing))
    samples, unseen = ([(x + 5) * UNITS for x in xs] for xs in (SAMPLES, UNSEEN))
    small = cellgate.quantize(model, samples)
    assert not small.report.float_layers
    assert snr(model, small, unseen) > 33
    assert "added in float" in small.report.notes["x equalised"]


@pytest.mark.parametrize("groups", [1, 3, 6])
def test_channels_between_layers_are_equalised_without_new_layers(groups):
    first = dense(6, 6, bounds=RELU).map_parameters(lambda w: Tensor.of((w.array.T * UNITS).T))
    weights = np.random.default_rng(0).normal(size=(groups, 6 // groups, 3, 6 // groups))
    weights = (weights / UNITS.reshape(groups, 1, 1, -1)).reshape(6, 3, -1)
    conv = kinds.Conv(
        weights=weights, groups=groups, strides=(1,), dilations=(1,), padding=((1, 1),)
    )
    model = chain(first, conv)
    small = cellgate.quantize(model, SAMPLES, full_integer=True)
    assert len(small.layers) == 2
    assert snr(model, small, UNSEEN) > 33


def test_weights_are_centred_under_layer_norm():
    shared = np.random.default_rng(0).normal(0, 10, 6)
    layer = with_inputs(lstm(layer_norm=True), lambda g: g.replace(input=g.input.array + shared))
    model = chain(layer)
    assert snr(model, cellgate.quantize(model, SAMPLES, full_integer=True), UNSEEN) > 30


def test_a_gate_whose_input_term_saturates_is_desaturated(monkeypatch):
    """Cell 0 holds h at 1, and cancels a bias of 12 in the other cells' candidates."""
    layer = lstm()
    steady = (np.arange(12) == 0)[:, None]

    def rigged(gate):
        offset = 12.0 * (gate is layer.cell_gate)
        return gate.replace(
            input=gate.input.array * ~steady,
            recurrent=(gate.recurrent.array - offset * steady.T) * ~steady,
            bias=np.where(steady[:, 0], 7, gate.bias.array + offset),
        )

    model = chain(with_inputs(layer, rigged))
    samples, unseen = (draw(4, (1, 500, 6), seed) for seed in (0, 1))
    relieved = snr(model, cellgate.quantize(model, samples, full_integer=True), unseen)
    monkeypatch.setattr(fused_lstm, "desaturated", lambda layer, rows: layer)
    assert relieved > snr(model, cellgate.quantize(model, samples, full_integer=True), unseen) + 10


def test_a_channel_with_both_a_wide_range_and_large_weights_is_split(monkeypatch):
    loud = np.where(np.arange(32) == 3, 60, 1).astype(np.float32)
    model = chain(lstm(32), shape=(1, 10, 32))
    samples, unseen = ([x**5 * loud for x in draw(100, (1, 10, 32), seed)] for seed in (0, 1))
    small = cellgate.quantize(model, samples, min_snr=0)
    monkeypatch.setattr(static_trials, "splittable", lambda *_: False)
    plain = cellgate.quantize(model, samples, min_snr=0)
    assert snr(model, small, unseen) > snr(model, plain, unseen) + 1


def test_no_float_layers_are_added_to_a_model_that_does_well_without():
    units = np.geomspace(1, 5, 6, dtype=np.float32)
    layer = dense(6, 3).replace(weights=dense(6, 3).weights.array / units)
    model = chain(layer, Elementwise(function="sigmoid"))
    assert cellgate.quantize(model, [x * units for x in SAMPLES]).inputs[0].dtype == np.int8


def test_ranges_allow_for_values_that_come_in_runs():
    rng, clipped = np.random.default_rng(0), []
    for _ in range(40):
        slow = np.repeat(rng.normal(size=(12, 1)), 500, 0)
        low, high = ranges.likely_range(collected(SpreadCollector(1), slow))
        clipped.append(np.mean(np.clip(new := rng.normal(size=1000), low, high) != new))
    assert np.mean(clipped) < 0.04  # the extremes of twelve would leave 2 / 13


def test_rare_large_inputs_are_clipped_where_the_gates_saturate_anyway(monkeypatch):
    model = chain(lstm())
    samples, unseen = ([np.random.default_rng(seed).standard_t(2, (400, 10, 6))] for seed in (0, 1))
    clipped = snr(model, cellgate.quantize(model, samples, full_integer=True, min_snr=0), unseen)
    monkeypatch.setattr(tuning, "_MANY_SEQUENCES", np.inf)
    whole = snr(model, cellgate.quantize(model, samples, full_integer=True, min_snr=0), unseen)
    assert clipped > whole + 1


def test_a_trial_that_divides_zero_by_zero_only_loses():
    net = cellgate.Builder()
    y = net.one(dense(6, 6), net.input("x", (1, 10, 6)))
    model = net.model(net.one(lstm(), net.one(Elementwise(function="divide"), y, y)))
    assert "dense" in cellgate.quantize(model, SAMPLES).report.float_layers


def fragile():
    """The logarithm of a value that comes close to zero."""
    return chain(Elementwise(function="log"), lstm(), dense(12, 3))


def test_only_the_layer_at_fault_is_left_in_float_and_it_is_named(caplog):
    samples, unseen = ([np.exp(4 * x - 3) for x in xs] for xs in (SAMPLES, UNSEEN))
    small = cellgate.quantize(fragile(), samples)
    assert list(small.report.float_layers) == ["elementwise"]
    assert small.report.reached
    assert snr(fragile(), small, unseen) > 28
    assert "in float (to reach" in caplog.text


def test_full_integer_reports_a_missed_target(caplog):
    small = cellgate.quantize(fragile(), [np.exp(8 * x - 7) for x in SAMPLES], full_integer=True)
    assert (types(small, "elementwise"), small.report.reached) == (["int16"], False)
    assert "below the target of 20" in caplog.text


def test_a_target_out_of_reach_leaves_everything_in_float():
    small = cellgate.quantize(chain(lstm(), dense(12, 3)), SAMPLES, min_snr=90)
    assert list(small.report.float_layers) == ["lstm", "dense"]
    assert small.report.snr == {"y": np.inf}


@pytest.mark.parametrize(
    ("target", "fallen"), [(5, ""), (15, "b"), (21.5, "bd"), (22.5, "bdc"), (30, "bdr")]
)
def test_the_fewest_layers_fall_back_and_recurrent_ones_last(target, fallen):
    noise = {"a": 1e-6, "b": 0.1, "c": 8e-4, "d": 0.004, "r": 0.0055}

    def measure(integer):
        return -10 * np.log10(sum(noise[name] for name in integer) + 1e-30)

    assert fallback_layers(list(noise), {"r"}, target, measure, measure, silently) == set(fallen)


@pytest.mark.parametrize(("luck", "left"), [(0, 6), (6, 7)])
def test_layers_are_taken_back_only_if_trials_do_not_differ_by_luck(luck, left):
    """On a few samples, a classifier's SNR is off by several dB from one trial to the next."""
    noise = dict.fromkeys("abcdefghij", 1e-3) | {"a": 1e-4}  # the estimate overrates the first

    def measure(integer):
        unlucky = integer == {"j"}
        return -10 * np.log10(sum(map(noise.get, integer)) + 1e-30) - luck * unlucky

    def estimate(integer):
        return -10 * np.log10(1e-3 * len(integer) + 1e-30)

    assert len(fallback_layers(list(noise), set(), 24.5, measure, estimate, silently)) == left
