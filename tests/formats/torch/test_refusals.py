"""A refusal is a few lines, and its advice works."""

import pytest

import cellgate

from .judge import Net, nn, torch


def refusal(module, x):
    with pytest.raises(cellgate.Error) as caught:
        cellgate.from_torch(module, x)
    assert len(str(caught.value).splitlines()) <= 4
    assert len(str(caught.value)) < 600
    return str(caught.value)


def test_accelerate_is_suggested_only_where_it_has_a_layer_to_replace():
    x = torch.ones(2, 3)
    assert "accelerate" not in refusal(Net(lambda _, x: x * x.sum().item()), x)
    module = Net(lambda m, x: m.rnn(x)[0] * x.sum().item(), rnn=nn.GRU(3, 2))
    assert "accelerate" in refusal(module, x)
    torch.testing.assert_close(cellgate.torch.accelerate(module)(x), module(x))


class Unexportable(nn.Module):
    def forward(self, x):
        found: dict[str, torch.Tensor] = {}
        for i in range(x.size(0)):
            found[str(i)] = torch.linalg.eigvalsh(x @ x.t())
        return found["0"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 4)])
def test_torchscript_is_not_printed(shape):
    assert "Traceback" not in refusal(torch.jit.script(Unexportable()), torch.ones(shape))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: nn.functional.dropout(x, 0.5),
        lambda x: nn.functional.rrelu(x, training=True),
        lambda x: nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
    ],
)
def test_random_numbers_are_refused_even_if_the_generator_is_restored(function):
    def forward(_, x):
        with torch.random.fork_rng([]):
            return function(x)

    with pytest.raises(cellgate.UnsupportedError, match="random numbers"):
        cellgate.from_torch(Net(forward), (torch.randn(2, 3, 4),))
