"""The code for AMX and AVX-512, on the real instructions or on an emulation of them."""

import re

import numpy as np
import pytest

import cellgate
from cellgate import Quantization, Tensor
from cellgate import layers as ly
from cellgate.backend.cpu.isa import amx, host
from cellgate.backend.cpu.kernels.recurrent.amx import FusedKernel
from cellgate.backend.cpu.llvm import compiler, frame
from harness.lstm_models import assert_same, random_state, recurrent_model, reference, to_model
from harness.random_layers import random_input, random_layer
from tests.support.guards import run_guarded
from tests.support.layer_models import one_layer

from .amx_emulator import emulated

NATIVE = {isa.name: isa for isa in host.instruction_sets()}
pytestmark = pytest.mark.skipif("avx2" not in NATIVE, reason="this is not an x86 processor")


@pytest.fixture
def fused(monkeypatch):
    """Runs sessions on AMX, and collects their fused kernels."""
    isa, found, make = NATIVE.get("amx") or emulated(), [], FusedKernel.of
    monkeypatch.setattr(host, "chosen", lambda: isa)
    monkeypatch.setattr(FusedKernel, "of", lambda *args: found.append(make(*args)) or found[-1])
    return found


def test_fused_steps_with_a_projection_a_shallow_input_and_lengths(monkeypatch, fused):
    layer = random_layer("hybrid", 20, 70, 45, projection=True, cifg=True)
    model = to_model(layer, state=True, valid="lengths", reverse=True)
    for batch in (9, 16, 17, 35, 70):
        lengths = np.arange(batch, dtype=np.int32) * 5 % 6
        inputs = (random_input(layer, 5, batch), *random_state(layer, batch), lengths)
        found = run_guarded(monkeypatch, model, inputs, "end", threads=1)
        assert_same(found, reference(model, inputs), 2e-3)
    assert fused


def test_a_row_has_the_same_bits_fused_and_alone(monkeypatch, fused):
    rng = np.random.default_rng(0)

    def gate():
        levels = (rng.integers(-127, 128, (150, n), np.int8) for n in (330, 150))
        given, recurrent = (Tensor.of(each, Quantization(0.001, 3)) for each in levels)
        return ly.Gate(input=given, recurrent=recurrent, bias=rng.normal(size=150))

    gates = {f"{name}_gate": gate() for name in ("update", "reset", "candidate")}
    model = recurrent_model(ly.Gru(**gates, candidate_bias=rng.normal(size=150)))
    x = rng.normal(size=(21, 4, 330)).astype(np.float32)
    found = run_guarded(monkeypatch, model, (x,), "end", threads=1)
    assert_same(found, reference(model, x), 5e-3)
    session = cellgate.Session(model, raw=True, threads=1)
    np.testing.assert_array_equal(found[0], np.vstack([session.run(row[None])[0] for row in x]))
    assert {kernel.unroll for kernel in fused} == {2}


def test_the_real_tile_instructions_stay_between_the_vector_ones(monkeypatch, fused):
    monkeypatch.setattr(host, "chosen", lambda: amx.AMX)
    monkeypatch.setattr(compiler, "kernel_address", lambda *_: 0)
    cellgate.Session(to_model(random_layer("hybrid", 256, 256)), threads=1)
    code, machine = amx.AmxCode(amx.AMX), compiler.host_machine(amx.AMX)
    frame.define_kernel(code, fused[0], "kernel")
    assembly = machine.emit_assembly(compiler.optimized(code.writer.text(), machine))
    between = re.findall(r"tdpbusd(.*?)(?=tdpbusd|\.LBB)", assembly, re.DOTALL)
    assert sum(text.count("zmm") > 40 for text in between) >= 7


@pytest.mark.parametrize(
    ("function", "exact"), [("tanh", np.tanh), ("sigmoid", lambda x: 1 / (1 + np.exp(-x)))]
)
@pytest.mark.usefixtures("fused")
def test_activations_from_tables_are_within_a_few_steps(function, exact):
    sizes = np.hstack([np.geomspace(1e-30, 86, 20_000), np.linspace(0, 12, 20_000), np.inf, np.nan])
    x = np.hstack([sizes, -sizes]).astype(np.float32)
    (y,) = cellgate.Session(one_layer(ly.Elementwise(function=function), Tensor.of(x))).run(x)
    np.testing.assert_allclose(y, exact(x.astype(np.float64)), rtol=5e-7, atol=2e-38)
    assert np.nanmax(np.abs(y)) == 1
