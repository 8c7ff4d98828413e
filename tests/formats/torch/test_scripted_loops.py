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


def checked(module):
    torch.manual_seed(0)
    inputs = [(torch.randn(*shape, 4),) for shape in ((2, 5), (2, 1), (3, 11))]
    return check(torch.jit.script(module), *inputs, backend="reference")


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


@pytest.mark.parametrize("make", [Decoder, WritesElsewhere, Backward, Collapses])
def test_other_lengths(make):
    torch.manual_seed(0)
    checked(make())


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
