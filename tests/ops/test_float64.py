"""A float64 model agrees with its source to 1e-4, or says why it cannot."""

import io
import warnings

import numpy as np
import pytest

import cellgate
from harness.shared import need
from tests.formats.torch.judge import Net, nn, torch

START = 1.7e9 + 0.3


def times(steps, batch=2):
    torch.manual_seed(steps)
    return START + (5 * torch.rand(batch, steps, 1, dtype=torch.float64)).cumsum(1)


def from_onnx(module, example):
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        axes = {"x": {0: "batch", 1: "steps"}}
        torch.onnx.export(module, example, file, input_names=["x"], dynamic_axes=axes, dynamo=False)
    return cellgate.load(file.getvalue())


def assert_close(found, wanted):
    wanted = wanted.detach().numpy()
    np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-5 * np.abs(wanted).max())


def gaps(m, t):
    return m.rnn((t[:, 1:] - t[:, :-1]).float())[0]


FRONTS = {
    "gaps": gaps,
    "since a date": lambda m, t: m.rnn(((t - START) / 60).float() + (t - 1700000000).float())[0],
    "time of day": lambda m, t: (t % 86400 / 13751).sin() + (t * 0.7).cos() + (t // 7 % 2),
    "centred": lambda m, t: (t - t.mean(1, keepdim=True)) / t.std(1, keepdim=True),
    "order": lambda m, t: t.argmax(1, True) + (t > START + 9) + (-t).topk(3, 1)[1].sum(1, True),
    "whole milliseconds": lambda m, t: ((n := (t * 1000).long()).double() - n[:, :1]).float(),
    "ratios": lambda m, t: (t[:, 1:] / t[:, :-1]).log() + (t[:, :1] / t[:, 1:] - 1) * 3,
    "clamped": lambda m, t: t.clamp(min=START + 9.3) - START,
    "learned phase": lambda m, t: m.phase(t).sin(),
    "rounded by the model": lambda m, t: t[:, 1:].float() * 2 - t[:, :-1].float() * 2 + 1,
}


@pytest.mark.parametrize("read", [cellgate.from_torch, from_onnx])
@pytest.mark.parametrize("name", FRONTS)
def test_arithmetic_on_unix_times(name, read):
    module = Net(FRONTS[name], rnn=nn.LSTM(1, 4, batch_first=True), phase=nn.Linear(1, 3).double())
    model, x = read(module.eval(), (times(6),)), times(40, 3)
    for backend in ("cpu", "reference"):
        assert_close(cellgate.Session(model, backend=backend).run(x)[0], module(x))


def test_a_model_that_merely_is_float64_runs_in_float32():
    module = Net(lambda m, x: m.rnn((x - 0.5) / 3)[0], rnn=nn.LSTM(1, 4, batch_first=True)).double()
    model, x = cellgate.from_torch(module, (times(6) - START,)), times(90) - START
    assert {model.inputs[0].dtype, *(layer.dtype for layer in model.layers)} == {np.dtype("f4")}
    assert_close(cellgate.Session(model).run(x)[0], module(x))


@pytest.mark.parametrize("beside", [lambda t: 0, lambda t: t.diff(dim=1, prepend=t[:, :1]).sum()])
def test_data_that_a_product_would_need_in_float64_is_refused(beside):
    module = Net(lambda m, t: m.gap(t.mT) + beside(t), gap=nn.Conv1d(1, 1, 2, bias=False)).double()
    module.gap.weight.data[:] = torch.tensor([-1.0, 1.0])
    session = cellgate.Session(cellgate.from_torch(module, (times(6),)))
    assert_close(session.run(times(6) - START)[0], module(times(6) - START))
    with pytest.raises(cellgate.InputError, match=r"float64 .* steps of 128"):
        session.run(times(6))


@pytest.mark.parametrize("read", [cellgate.from_torch, from_onnx])
def test_integers_that_a_product_would_need_in_float64_are_refused(read, tmp_path):
    gap = nn.Linear(2, 1, bias=False).double()
    gap.weight.data[:] = torch.tensor([-1.0, 1.0])
    module = Net(lambda m, t: m.gap(torch.cat([t[:, :-1], t[:, 1:]], 2).double()), gap=gap)
    x = times(40).long()
    read(module, (x,)).save(tmp_path / "m.tflite", target="cellgate")
    for model in (read(module, (x,)), cellgate.load(tmp_path / "m.tflite")):
        session, exact = cellgate.Session(model), x % 2**23
        for _ in range(2):
            assert_close(session.run(exact.numpy())[0], module(exact))
        assert_close(session.run(exact.int())[0], module(exact))
        with pytest.raises(cellgate.InputError, match=r"cast to float64 .* steps of 128"):
            session.run(x.numpy())


@pytest.mark.parametrize(
    "front", [lambda t: t.double() / 1e9, lambda t: t.double().diff(dim=1), lambda t: t.double()]
)
def test_integers_whose_rounding_is_harmless_are_taken(front):
    module, x = Net(lambda m, t: m.out(front(t)), out=nn.Linear(1, 3).double()), times(9).long()
    assert_close(cellgate.Session(cellgate.from_torch(module, (x,))).run(x)[0], module(x))


def written_to_float64(m, t):
    room = torch.zeros(t.shape, dtype=torch.float64)
    room[:] = t
    return room - START


@pytest.mark.parametrize(
    "front",
    [
        lambda m, t: t - m.start,
        lambda m, t: (t / m.start - 1) * 1e9,
        lambda m, t: (t > m.start + 9).double(),
        lambda m, t: torch.cat([m.start.expand(2, 1, 1), t], 1).diff(dim=1),
        lambda m, t: torch.as_tensor(t, dtype=torch.float64) - START,
        written_to_float64,
    ],
)
def test_integers_that_are_promoted_to_float64_without_a_cast(front):
    module, x = Net(front, start=torch.tensor(START, dtype=torch.float64)), times(9).long()
    assert_close(cellgate.Session(cellgate.from_torch(module, (x,))).run(x)[0], module(x))


def test_promoted_integers_that_a_product_would_need_in_float64_are_refused():
    gap, one = nn.Conv1d(1, 1, 2, bias=False).double(), torch.ones(1, dtype=torch.float64)
    gap.weight.data[:] = torch.tensor([-1.0, 1.0])
    module, x = Net(lambda m, t: m.gap((t * one).mT), gap=gap), times(40).long()
    with pytest.raises(cellgate.InputError, match="cast to float64"):
        cellgate.Session(cellgate.from_torch(module, (x,))).run(x.numpy())


def test_float64_layers_are_saved_for_cellgate_and_refused_for_others(tmp_path):
    module = Net(FRONTS["since a date"], rnn=nn.LSTM(1, 4, batch_first=True))
    model, x = cellgate.from_torch(module, (times(6),)), times(9)
    model.save(tmp_path / "m.tflite", target="cellgate")
    assert_close(cellgate.Session(cellgate.load(tmp_path / "m.tflite")).run(x)[0], module(x))
    with pytest.raises(cellgate.UnsupportedError, match="float64"):
        model.save(tmp_path / "m.tflite")


@pytest.mark.parametrize("read", [cellgate.from_torch, from_onnx])
def test_a_cast_to_16_bits_and_back_rounds(read):
    module = Net(lambda _, x: torch.cat([x.half().float(), x.bfloat16().float()]))
    x = torch.randn(2, 50)
    np.testing.assert_array_equal(cellgate.Session(read(module, (x,))).run(x)[0], module(x))


def test_a_stream_carries_the_last_time_in_float64():
    def forward(m, t, last):
        return m.rnn(torch.cat([last, t], 1).diff(dim=1).float())[0], t[:, -1:]

    module, x = Net(forward, rnn=nn.LSTM(1, 4, batch_first=True)), times(9)
    model = cellgate.from_torch(module, (x[:, 1:], x[:, :1]))
    stream = cellgate.Session(model).stream(carry={"output_1": "inputs_1"})
    stream.run(x[:, :4])
    assert_close(stream.run(x[:, 4:])[0], module(x[:, 4:], x[:, 3:4])[0])


def test_a_small_offset_before_a_large_gain():
    module = Net(lambda m, x: m.rnn((x - 37.77) * 1e4)[0], rnn=nn.GRU(1, 4, batch_first=True))
    x = 37.77 + (times(20) - START) * 1e-6
    model = cellgate.from_torch(module.double(), (x,))
    assert_close(cellgate.Session(model).run(x)[0], module(x))


@pytest.mark.parametrize("beside", [lambda t: 0, lambda t: t.diff(dim=1).mT])
def test_small_values_that_barely_vary_are_refused_after_saving_too(beside, tmp_path):
    module = Net(lambda m, t: m.gap(t.mT) + beside(t), gap=nn.Conv1d(1, 1, 2, bias=False)).double()
    module.gap.weight.data[:] = torch.tensor([-1.0, 1.0])
    cellgate.from_torch(module, (times(6),)).save(tmp_path / "m.tflite", target="cellgate")
    session, x = cellgate.Session(cellgate.load(tmp_path / "m.tflite")), (times(6) - START) / 20
    assert_close(session.run(x.numpy())[0], module(x))
    with pytest.raises(cellgate.InputError, match="too coarse"):
        session.run(1 + 1e-9 * x.numpy())


@pytest.mark.parametrize("total", [lambda _, x: x.cumsum(1), lambda _, x: x.mean(1)])
def test_long_sums(total):
    module, x = Net(total), torch.full((2, 100_000, 3), 0.1, dtype=torch.float64)
    assert_close(cellgate.Session(cellgate.from_torch(module, (x[:, :5],))).run(x)[0], module(x))


class Gaps(nn.Module):
    def forward(self, t):
        last, total = t[:, 0], torch.zeros(t.size(0), 1)
        for i in range(t.size(1)):
            total, last = torch.tanh(total + (t[:, i] - last).float() / 9), t[:, i]
        return total


def test_unix_times_inside_a_loop():
    with warnings.catch_warnings(action="ignore"):
        model = cellgate.from_torch(torch.jit.script(Gaps()), (times(6),))
    assert "scan" in [layer.kind for layer in model.layers]
    assert_close(cellgate.Session(model).run(times(30))[0], Gaps()(times(30)))


def test_a_buffer_keeps_a_time_in_float64(tmp_path):
    def forward(m, t):
        found, m.last = torch.cat([m.last, t], 1).diff(dim=1).float(), t[:, -1:]
        return found

    module, chunks = Net(forward), times(9).split(3, 1)
    module.register_buffer("last", torch.full((2, 1, 1), START, dtype=torch.float64))
    cellgate.from_torch(module, chunks[:1]).save(tmp_path / "m.tflite", target="cellgate")
    stream = cellgate.Session(cellgate.load(tmp_path / "m.tflite")).stream()
    for chunk in chunks:
        assert_close(stream.run(chunk)[0], module(chunk))


def test_float64_layers_run_on_the_cpu_beside_opencl():
    need(cellgate.backends()["opencl"], "an OpenCL device")
    module, x = Net(gaps, rnn=nn.LSTM(1, 4, batch_first=True)), times(9)
    session = cellgate.Session(cellgate.from_torch(module, (x,)), backend=["opencl", "cpu"])
    assert set(session.placement.values()) == {"opencl", "cpu"}
    assert_close(session.run(x)[0], module(x))
    stream = session.stream()
    assert_close(np.concatenate([stream.run(part)[0] for part in x.split(3, 1)], 1), module(x))
