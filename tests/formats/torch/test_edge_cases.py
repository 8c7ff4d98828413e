"""Rounding, integer widths, aliasing and lengths of 1, as PyTorch has them."""

import importlib.util

import numpy as np
import pytest

import cellgate
from harness.shared import need

from .judge import Net, check, nn, torch

F = nn.functional


def same(function, *examples):
    return check(Net(lambda _, x: function(x)), *((x,) for x in examples), backend="reference")


@pytest.mark.parametrize("size", [22, 46, 47])
def test_nearest_neighbours_are_found_in_float32(size):
    ramps = (torch.arange(float(n)).reshape(1, 1, n) for n in (26, 2, 6, 14, 8, size, 88))
    same(lambda x: F.interpolate(x, size), *ramps)


def test_floats_are_floor_divided_exactly():
    x = torch.arange(-40, 40) / 10
    check(Net(lambda _, x: [x // 0.1, x // -0.3, 2 // x, x.div(0.7, rounding_mode="floor")]), (x,))


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32, torch.int64])
def test_integers_at_the_ends_of_their_range(dtype):
    ends = torch.iinfo(dtype)
    x = torch.tensor([ends.min, ends.max, 0, 1, 7, 64], dtype=dtype)
    same(lambda x: [x // 3, -x, 2**x, x.nan_to_num(), x.clamp(3, 1)], x)


def test_an_integer_product_truncates_its_factors():
    same(lambda x: torch.addmm(x, x, x, beta=1.5, alpha=2.7), torch.arange(9).reshape(3, 3))


def test_small_values_keep_their_precision():
    same(lambda x: torch.erfc(x).log(), torch.linspace(-3, 8, 12))
    same(lambda x: F.rms_norm(x.double() * 1e-4, (3,)).float(), torch.randn(2, 3))


def test_a_constant_that_changes_behind_its_version():
    def function(x):
        offset = torch.zeros(3)
        y = x + offset
        offset.data += 1
        return y * offset

    same(function, torch.randn(2, 3))


def test_a_view_keeps_the_index_that_it_was_taken_with():
    def function(x):
        x, best = x.clone(), x[0].argmax()
        column = x[:, best]
        best.zero_()
        x += 1
        return column

    same(function, torch.arange(6.0).reshape(2, 3))


def test_the_parts_of_a_split_can_be_changed_in_place():
    def function(x):
        sums = x * 2
        gate, candidate = sums.chunk(2, 1)
        first, _ = (product := gate.sigmoid_() * candidate.tanh_()).unbind(dim=-1)
        first.data.neg_()
        return sums, product

    same(function, torch.randn(3, 4), torch.randn(5, 4))


@pytest.mark.parametrize("number", [np.sqrt, lambda n: float(f"{n}"), lambda n: len(str(n))])
def test_a_length_that_numpy_or_text_reads_is_fixed(number):
    model = same(lambda x: x * number(x.size(1)), torch.randn(2, 7))
    assert model.inputs[0].shape == (None, 7)


def test_squeeze_at_length_one():
    harmless = Net(lambda m, x: m.head(x.squeeze()).softmax(-1), head=nn.Linear(5, 3))
    model, row = check(harmless, (torch.randn(2, 5, 1),)), torch.randn(1, 5, 1)
    (y,) = cellgate.Session(model, backend="reference").run(row)
    torch.testing.assert_close(torch.from_numpy(y)[0], harmless(row))
    model = same(lambda x: x.squeeze().softmax(0), torch.randn(2, 5, 1), torch.randn(3, 2, 1))
    with pytest.raises(cellgate.InputError, match="squeeze"):
        cellgate.Session(model, backend="reference").run(row)


def dual_path(m, x):
    batch, steps, bins, channels = x.shape
    y = m.across(x.reshape(batch * steps, bins, channels))[0].reshape(batch, -1, 5, 8) + x
    y = m.along(y.transpose(1, 2).reshape(-1, steps, channels))[0]
    return y.reshape(batch, 5, -1, 8)


def with_einops(m, x):
    need(importlib.util.find_spec("einops"), "einops")
    from einops import rearrange, reduce, repeat

    y = m.across(rearrange(x, "b t f c -> (b t) f c"))[0]
    y = m.along(rearrange(y, "(b t) f c -> (b f) t c", b=x.shape[0]))[0]
    y = rearrange(y, "(b f) t (h c) -> b t f h c", f=5, h=2)
    return repeat(reduce(y, "b t f h c -> b f c", "mean"), "b f c -> b t f c", t=x.shape[1])


@pytest.mark.parametrize("forward", [dual_path, with_einops])
@pytest.mark.parametrize("steps", [20, 5, 1])
def test_dual_path_blocks_keep_time_free(forward, steps):
    layers = {name: nn.GRU(8, 8, batch_first=True) for name in ("across", "along")}
    example, other = torch.randn(1, steps, 5, 8), torch.randn(2, 31, 5, 8)
    check(Net(forward, **layers), (example,), (other,), backend="reference")
