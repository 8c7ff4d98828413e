"""With free="steps", a Python loop over the steps stays a loop and runs at any length."""

import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

import cellgate
from cellgate.lowering.custom_cells import as_recurrent
from harness.looping_modules import LayerNormLstm, MinGru, SLstm, Viterbi


class Looping(nn.Module):
    """`function(self, x)` on x [batch, steps, 6], with a few layers to choose from."""

    def __init__(self, function):
        super().__init__()
        self.function, self.cell = function, nn.LSTMCell(6, 6)
        self.a, self.b, self.c = (nn.Linear(6, 6) for _ in range(3))
        self.wide, self.conv = nn.Linear(12, 6), nn.Conv1d(6, 6, 3, stride=2)
        self.start = nn.Parameter(torch.randn(1, 6))

    def forward(self, x):
        return self.function(self, x)

    def step(self, x, h):
        return torch.sin(self.a(x) + self.b(h))

    def zeros(self, x):
        return x.new_zeros(x.size(0), 6)


def last_state(m, x):
    h = m.zeros(x)
    for t in range(x.size(1)):
        h = m.step(x[:, t], h)
    return m.c(h)


def constant_start(m, x):
    h, ys = torch.zeros(len(x), 6), []
    for item in x.unbind(1):
        h = m.step(item, h)
        ys.append(m.c(h))
    return torch.stack(ys, 1), h


def learned_start(m, x):
    h, ys = m.start, []
    for item in x.transpose(0, 1):
        h = m.step(item, h)
        ys.append(h.unsqueeze(1))
    return torch.cat(ys, 1)


def written_in_place(m, x):
    h, out = m.zeros(x), x.new_zeros(x.size(0), x.size(1), 6)
    for t in range(x.size(1)):
        h = torch.sin(m.wide(torch.cat([x[:, t], h], 1)))
        out[:, t] = h
    return out


def joined_as_it_goes(m, x):
    h, out = m.zeros(x), x[:, :0]
    for item in x.split(1, 1):
        h = m.step(item[:, 0], h)
        out = torch.cat([out, h[:, None]], 1)
    return out


def both_ways(m, x):
    items, h, forward, backward = x.unbind(1), m.zeros(x), [], []
    for item in items:
        forward.append(h := m.step(item, h))
    for item in reversed(items):
        backward.insert(0, h := torch.cos(m.c(h) + item))
    return torch.stack(
        [m.wide(torch.cat(pair, 1)) for pair in zip(forward, backward, strict=True)], 1
    )


def previous_input(m, x):
    h, before, ys = m.zeros(x), m.zeros(x), []
    for item in x.unbind(1):
        h, before = m.step(item - before, h), item
        ys.append(h)
    return torch.stack(ys, 1)


def masked_by_counter(m, x):
    h, lengths = m.zeros(x), (x[:, 0, :1].abs() * 6).long()
    for t in range(x.size(1)):
        h = torch.where(t < lengths, m.step(x[:, t], h), h)
    return h


def after_a_stride(m, x):
    return last_state(m, m.conv(nn.functional.pad(x.transpose(1, 2), (2, 0))).transpose(1, 2))


def mean_of_steps(m, x):
    total = h = m.zeros(x)
    for item in x.unbind(1):
        h = m.step(item, h)
        total = total + h
    return total / len(x[0])


def standard_cell(m, x):
    state, ys = None, []
    for item in x.unbind(1):
        state = m.cell(item, state)
        ys.append(state[0])
    return torch.stack(ys, 1)


def check(module):
    example = torch.randn(2, 4, 6)
    model = cellgate.from_torch(module.eval(), (example,), free="steps")
    session = cellgate.Session(model, backend="reference")
    for steps in (1, 4, 30):
        x = torch.randn(2, steps, 6)
        with torch.no_grad():
            wanted = module(x)
        wanted = wanted if isinstance(wanted, tuple) else (wanted,)
        for found, right in zip(session.run(x), wanted, strict=True):
            assert_allclose(found, right.numpy(), atol=2e-5, strict=True)
    return model


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    "function",
    [
        last_state,
        constant_start,
        written_in_place,
        joined_as_it_goes,
        both_ways,
        previous_input,
        masked_by_counter,
        after_a_stride,
        mean_of_steps,
    ],
)
def test_ways_to_write_a_loop(function):
    assert "scan" in {node.kind for node in check(Looping(function)).layers}


def test_a_result_written_before_the_state_changes_streams():
    def written_first(m, x):
        h, out = m.zeros(x), torch.zeros_like(x)
        for t in range(x.size(1)):
            out[:, t] = h * x[:, t]
            h = torch.sin(m.a(x[:, t]) + m.b(h)) + torch.cos(h)
        return out

    session, x = cellgate.Session(check(Looping(written_first))), torch.randn(2, 9, 6)
    stream = session.stream()
    stream.run(x[:, :4])
    assert_allclose(stream.run(x[:, 4:])[0], session.run(x)[0][:, 4:], atol=1e-6)


def test_a_standard_cell_in_a_loop_is_one_layer():
    assert [node.kind for node in check(Looping(standard_cell)).layers] == ["lstm"]


@pytest.mark.parametrize(
    ("kind", "is_cell"), [(LayerNormLstm, True), (SLstm, True), (MinGru, False)]
)
def test_cells_of_ones_own(kind, is_cell):
    (scan,) = (node.layer for node in check(kind(6, 5)).layers if node.kind == "scan")
    assert bool(as_recurrent(scan)) == is_cell


def test_a_norm_before_the_loop_joins_the_cell():
    def normed(m, x):
        h = m.zeros(x)
        for item in nn.functional.layer_norm(m.a(x), (6,)).unbind(1):
            h = torch.sin(item + m.b(h))
        return h

    (scan,) = (node.layer for node in check(Looping(normed)).layers if node.kind == "scan")
    assert as_recurrent(scan)


def test_a_learned_state_starts_the_loop_itself():
    kinds = [node.kind for node in check(Looping(learned_start)).layers]
    assert "dense" not in kinds


def test_viterbi_decoding():
    check(Viterbi(6))


def test_steps_that_differ_are_refused():
    def running_mean(m, x):
        h = m.zeros(x)
        for t in range(x.size(1)):
            h = m.step(x[:, t], h) * (1 / (t + 1))
        return h

    with pytest.raises(cellgate.UnsupportedError, match="free='steps' cannot be granted"):
        check(Looping(running_mean))
