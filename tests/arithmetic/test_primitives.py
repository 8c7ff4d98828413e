"""The fixed-point primitives against their published values, and compiled ones against those."""

import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cellgate.arithmetic import fixed_point
from cellgate.arithmetic.primitives import (
    Multiplier,
    NarrowMultiplier,
    ShortMultiplier,
    multiplier_kind,
)
from cellgate.backend.cpu.isa import host
from cellgate.reference.lanes import LANES
from tests.support.lanes import WIDTH, compiled

ALL_INT16 = np.arange(-32768, 32768).astype(np.int16)
CHECKSUMS = {
    None: 0x89B3F38E,
    0: 0xA348DAF8,
    1: 0xC979DD1D,
    2: 0x742F59B7,
    3: 0x70B28DFE,
    4: 0x215077B2,
    5: 0x3A695108,
    6: 0x32E074AE,
}
int32s = st.integers(-(2**31), 2**31 - 1)
each_isa = pytest.mark.parametrize("isa", host.instruction_sets(), ids=lambda isa: isa.name)


def activations(lanes, a):
    return [lanes.sigmoid16(a) if bits is None else lanes.tanh16(a, bits) for bits in CHECKSUMS]


def test_activations_have_gemmlowps_checksums():
    assert [zlib.crc32(y.tobytes()) for y in activations(LANES, ALL_INT16)] == [*CHECKSUMS.values()]


@each_isa
def test_compiled_activations_too(isa):
    results = compiled(isa, activations, ALL_INT16)
    assert [zlib.crc32(y.tobytes()) for y in results] == [*CHECKSUMS.values()]


@pytest.mark.parametrize(
    ("real", "expected"),
    [(1, (2**30, 1, 0)), (0.1, (1717986918, 0, 3)), (3, (1610612736, 2, 0)), (2**-33, (0, 0, 0))],
)
def test_quantize_multiplier(real, expected):
    assert fixed_point.quantize_multiplier(real) == expected


def test_inverse_sqrt():
    by = fixed_point.inverse_sqrt(LANES, np.array([1, 2, 4, 100, 10**6, 2**30], np.int32))
    assert by.mantissa.tolist() == [
        2**31 - 1,
        1518498372,
        1073741828,
        214748363,
        274877901,
        268435457,
    ]
    assert by.right.tolist() == [0, 0, 0, 0, 7, 12]


@given(int32s, st.integers(2**30, 2**31 - 1), st.integers(0, 31))
def test_rescale_equals_unbounded_integers(x, mantissa, right):
    high, half = (x * mantissa + 2**30) >> 31, (1 << right) >> 1
    value, by = np.array([x], np.int32), Multiplier(mantissa, 0, right)
    assert LANES.rescale(value, by) == (-1 if high < 0 else 1) * ((abs(high) + half) >> right)
    assert LANES.rescale_half_up(value, by) == (high + half) >> right


@each_isa
@pytest.mark.parametrize(
    ("kind", "bits"), [(Multiplier, 31), (NarrowMultiplier, 30), (ShortMultiplier, 24)]
)
def test_compiled_rescale_is_exact_at_ties(isa, kind, bits):
    rng, count, short = np.random.default_rng(0), 1 << 18, kind is ShortMultiplier
    # Few significant bits make ties in both roundings common.
    zeros = rng.integers(7 if short else 0, 31, count)
    mantissa = rng.integers(2**30, 2**31, count) >> zeros << zeros
    exponent = rng.integers(-22 if short else -31, 6, count)
    x = rng.integers(-(2**31), 2**31, count) >> rng.integers(31 - bits, 31, count)
    x[: count // 2] &= -1 << rng.integers(0, 20, count // 2)
    if kind is not Multiplier:
        x = x.clip(-(2**bits) + 32, 2**bits - 32) >> exponent.clip(0)
        assert all(
            issubclass(multiplier_kind(Multiplier(m, max(e, 0), max(-e, 0)), abs(v)), kind)
            for v, m, e in zip(x[:999], mantissa, exponent, strict=False)
        )
    operands = [v.astype(np.int32) for v in (x, mantissa, exponent.clip(0), (-exponent).clip(0))]

    def both(lanes, x, *parts):
        return [lanes.rescale(x, kind(*parts)), lanes.rescale_half_up(x, kind(*parts))]

    np.testing.assert_array_equal(compiled(isa, both, *operands), both(LANES, *operands))


@each_isa
def test_compiled_layer_norm_on_both_sides_of_int32(isa):
    rng, count = np.random.default_rng(0), 1 << 17

    def draw(bits, least):
        """Each vector has its own size, so that whole vectors fall on either side."""
        shifts = rng.integers(0, bits - least, count // WIDTH, endpoint=True).repeat(WIDTH)
        return rng.integers(-(2**bits), 2**bits, count) >> shifts

    a, weight, bias = draw(15, 3), draw(15, 13), draw(31, 27)
    gain, shift = rng.integers(2**27, 2**31, count), rng.integers(0, 12, count // WIDTH)
    operands = [a.astype(np.int16), weight.astype(np.int16)]
    operands += [v.astype(np.int32) for v in (bias, draw(25, 3), gain, shift.repeat(WIDTH))]

    def normalize(lanes, a, weight, bias, mean, gain, shift):
        row = fixed_point.RowStatistics(mean, Multiplier(gain, 0, shift))
        scale = ShortMultiplier(*(lanes.cast(n, np.int32) for n in (5 << 28, 0, 6)))
        return [fixed_point.normalize(lanes, a, row, weight, bias, scale)]

    np.testing.assert_array_equal(compiled(isa, normalize, *operands), normalize(LANES, *operands))


@each_isa
def test_compiled_scaled_product(isa):
    rng = np.random.default_rng(1)
    gate = (rng.integers(0, 32768, 65536 * 4) & -1 << rng.integers(0, 15, 65536 * 4)).astype(
        np.int16
    )
    gate[:65536], x = 32767, np.tile(ALL_INT16, 4)

    def products(lanes, gate, x):
        return [lanes.scaled_product(gate, x, bits) for bits in (0, 14, 15, 16, 17, 21, 30, 31)]

    for found, wanted in zip(
        compiled(isa, products, gate, x), products(LANES, gate, x), strict=True
    ):
        np.testing.assert_array_equal(found, wanted)


@each_isa
@pytest.mark.parametrize("function", ["exp", "log", "tanh", "sigmoid", "sin"])
def test_compiled_float_functions(isa, function):
    special = [0, -0.0, np.nan, np.inf, -np.inf, 1e-40, 1e38, 88.7]
    x = np.r_[special, np.linspace(-20, 20, 4088), np.geomspace(1e-30, 80, 4096)].astype(np.float32)
    (found,) = compiled(isa, lambda lanes, x: [lanes.math(function, x)], x)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(found, LANES.math(function, x), rtol=6e-7, atol=2e-38)
