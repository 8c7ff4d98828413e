"""TorchScript loops, which are read through PyTorch's ONNX exporter, run at any length."""

import numpy as np
import pytest

import cellgate

from .judge import check, nn, torch

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


class Stepper(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, x):
        h, ys = x.new_zeros(x.size(0), 4), []
        for t in range(x.size(1)):
            h = self.cell(x[:, t], h)
            ys.append(h)
        return torch.stack(ys, 1)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.cell = nn.Embedding(4, 3), nn.GRUCell(3, 4)

    def forward(self, x):
        h, t = x.sum(1), 0
        tokens = torch.zeros(x.size(0), 9, dtype=torch.long)
        while t < 9 and bool(h.abs().max() > 0.8):
            h = self.cell(self.embed(h.argmax(1)), h)
            tokens[:, t] = h.argmax(1)
            t += 1
        return tokens[:, :t]


class Writes(nn.Module):
    def forward(self, x):
        h, out = torch.zeros_like(x[:, 0]), torch.zeros_like(x)
        for t in range(x.size(1)):
            h = torch.sin(h + x[:, t])
            out[:, t] = h
        return out


class WritesElsewhere(nn.Module):
    """From the end, on the last axis, and to only some of the rows."""

    def forward(self, x):
        h, a, b = torch.zeros_like(x[:, 0]), torch.zeros_like(x), torch.ones_like(x)
        c = torch.zeros_like(x).transpose(1, 2).contiguous()
        for t in range(x.size(1)):
            h = torch.sin(h + x[:, t])
            a[:, -1 - t] = h
            b[1:, t] = h[1:]
            c[:, :, t] = h
        return a, b, c


class Backward(nn.Module):
    def forward(self, x):
        h = torch.zeros_like(x[:, 0])
        ys = [h + 5]
        for t in range(x.size(1) - 1, -1, -1):
            h = torch.sin(h + x[:, t])
            ys.insert(0, h)
            ys.insert(0, -h)
        return torch.stack(ys, 1)


class Collapses(nn.Module):
    """Greedy CTC decoding, which appends to a tensor that starts empty."""

    def forward(self, x):
        best, last = x[0].argmax(1), torch.tensor(0)
        out = torch.zeros(0, dtype=torch.long)
        for t in range(best.size(0)):
            if bool(best[t] != last) and bool(best[t] != 0):
                out = torch.cat([out, best[t : t + 1]])
            last = best[t]
        return out


class Unbinds(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(8, 8)

    def forward(self, x):
        h, ys = torch.zeros_like(x[:, 0]), []
        for item in x.unbind(1):
            a, b = self.mix(torch.cat([item, h], 1)).view(-1, 2, 4).unbind(-2)
            h = torch.sin(a * b)
            ys.append(h)
        return torch.stack(ys, 1)


class WritesBackward(nn.Module):
    def forward(self, x):
        h, a, b = torch.zeros_like(x[:, 0]), torch.zeros_like(x), torch.zeros_like(x)
        for t in range(x.size(1) - 1, -1, -1):
            h = torch.sin(h + x[:, t])
            a[:, t] = h
            b[:, t : t + 1] = -h.unsqueeze(1)
        return a, b


class Reverses(Stepper):
    """The exporter leaves `reverse` out without a warning."""

    def forward(self, x):
        h, ys = x.new_zeros(x.size(0), 4), []
        for t in range(x.size(1) - 1, -1, -1):
            h = self.cell(x[:, t], h)
            ys.append(h)
        ys.reverse()
        return torch.stack(ys, 1)


class StartsFromNone(Stepper):
    def forward(self, x):
        h: torch.Tensor | None = None
        ys = []
        for t in range(x.size(1)):
            h = self.cell(x[:, t], h)
            ys.append(h)
        return torch.stack(ys, 1)


class WritesThroughAView(nn.Module):
    """The exporter loses this write too."""

    def forward(self, x):
        y = x * 2
        first, _ = y.chunk(2, 1)
        first.mul_(3)
        return y


class Backtracks(nn.Module):
    def forward(self, x):
        path = [x[0, 0].argmax()]
        while len(path) < x.size(1) and bool(path[-1] != 0):
            path.append(x[0, len(path)].argmax())
        path.reverse()
        return torch.stack(path)


def checked(module, free=None):
    torch.manual_seed(0)
    inputs = [(torch.randn(*shape, 4),) for shape in ((2, 5), (2, 1), (3, 11))]
    return check(torch.jit.script(module), *inputs, backend="reference", free=free)


@pytest.mark.parametrize(
    ("cell", "kind"),
    [
        (lambda: nn.GRUCell(4, 4), "gru"),
        (lambda: nn.RNNCell(4, 4), "rnn"),
        (lambda: nn.RNNCell(4, 4, bias=False, nonlinearity="relu"), "rnn"),
    ],
)
def test_cells_that_the_exporter_lacks(cell, kind):
    assert kind in [layer.kind for layer in checked(Stepper(cell())).layers]


@pytest.mark.parametrize("make", [Decoder, WritesElsewhere, Backward, Collapses, Unbinds])
def test_other_lengths(make):
    torch.manual_seed(0)
    checked(make())


def test_writes_from_the_end_are_stacked():
    assert [layer.kind for layer in checked(WritesBackward()).layers].count("scan") == 1


@pytest.mark.parametrize("make", [Reverses, StartsFromNone])
def test_what_the_exporter_gets_wrong_or_refuses_is_interpreted(make):
    assert "gru" in [layer.kind for layer in checked(make(nn.GRUCell(4, 4)), "steps").layers]


def test_an_example_of_zeros_does_not_hide_a_lost_write():
    module = torch.jit.script(WritesThroughAView())
    check(module, (torch.zeros(2, 4),), (torch.randn(2, 4),), backend="reference")


class IndexOfAWrite(nn.Module):
    def forward(self, x):
        y = x * 2
        y.chunk(4, 1)[0].add_(100)
        return y.argmax(1)


def test_a_lost_write_shows_in_integer_outputs_too():
    check(torch.jit.script(IndexOfAWrite()), (torch.arange(12.0).view(3, 4),), backend="reference")


def test_a_reversal_in_a_loop_that_data_ends_is_refused():
    with pytest.raises(cellgate.UnsupportedError, match="reverse"):
        cellgate.from_torch(torch.jit.script(Backtracks()), (torch.randn(1, 5, 4),))


def test_a_loop_that_writes_each_step_into_a_tensor_streams():
    stream, x = cellgate.Session(checked(Writes())).stream(), torch.randn(2, 7, 4)
    parts = [stream.run(chunk)[0] for chunk in x.split(3, 1)]
    np.testing.assert_allclose(np.concatenate(parts, 1), Writes()(x), atol=1e-5)


class Unexportable(nn.Module):
    def forward(self, x):
        return torch.lgamma(x)


def test_a_failed_export_prints_nothing(capfd):
    with pytest.raises(cellgate.UnsupportedError, match="lgamma"):
        cellgate.from_torch(torch.jit.script(Unexportable()), (torch.rand(2, 3),))
    assert capfd.readouterr().out == ""
