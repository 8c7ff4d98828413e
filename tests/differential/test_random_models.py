"""Random models give PyTorch's result or an error, in every way of running them."""

import pytest

pytest.importorskip("torch")

from .ways import Tally, try_seed

# These draw rare combinations: one step before a stride, a branch on the length with no layer along
# time, a dropped step before a padded and strided window, a slice of five axes, `[1:]` of two
# steps, a warm-up that leaves a recurrent layer one step, and strides that do.
RARE = [624, 1776, 1965, 2480, 2729, 4897, 20397]


@pytest.mark.parametrize("seed", [*range(24), *RARE])
def test_no_silent_difference(seed, tmp_path):
    tally = Tally()
    try_seed(seed, tmp_path, tally)
    assert not tally.wrong
    assert not [way for way, _ in tally.refused if way.endswith("same size")]
    assert tally.right
