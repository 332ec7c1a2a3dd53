"""Rounding of single matrices, against what linear algebra says that it should give."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import relative_error

from qspec_llm.quantize.device import Device
from qspec_llm.quantize.gptq import round_with_compensation
from qspec_llm.quantize.methods import METHODS, arrange
from qspec_llm.quantize.moments import Moments
from qspec_llm.quantize.rounding import round_to_nearest


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def compensated(weights, x, drift, method="hadamard", group=64, residual=False):
    moments = Moments(Device(), x.shape[1])
    for rows, changes in zip(np.split(x, 2), np.split(drift, 2), strict=True):
        moments.add_squares(rows)
        moments.add_products(rows, changes)
    arrangement = arrange(method, [weights], moments.squares / len(x), group)
    return round_with_compensation(weights, moments, arrangement, group, residual).dequantize()


@given(
    st.integers(0, 999), st.sampled_from([4, 8]), st.sampled_from([32, 96]), st.integers(-40, 40)
)
def test_nearest_rounding_works_at_any_size(seed, bits, group, exponent):
    weights = normal(seed, 5, 192) * np.float32(2.0**exponent)
    weights[2] = 0
    rounded = round_to_nearest(weights, bits, group).dequantize()
    assert not rounded[2].any()
    assert relative_error(rounded.astype(float), weights.astype(float)) < {4: 0.11, 8: 0.008}[bits]


@settings(max_examples=20)
@given(
    st.integers(0, 999),
    st.sampled_from(METHODS),
    st.sampled_from([(96, 32), (320, 64), (576, 96)]),
    st.integers(-20, 20),
)
def test_gptq_hides_errors_in_directions_that_inputs_lack(seed, method, sizes, exponent):
    width, group = sizes
    weights = normal(seed, 24, width) * np.float32(2.0**exponent)
    x = normal(seed + 1, 1024, width // 8) @ normal(seed + 2, width // 8, width)
    x[:, 5], weights[:, 7], weights[3] = 0, 0, 0
    nearest = round_to_nearest(weights, 4, group).dequantize()
    found = compensated(weights, x, np.zeros_like(x), method, group)
    exact = x @ weights.T
    assert relative_error(x @ found.T, exact) < 0.6 * relative_error(x @ nearest.T, exact)


@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_gptq_undoes_what_earlier_layers_did_to_its_inputs(method, residual):
    weights, original = normal(0, 1100, 320), normal(1, 4096, 320)
    seen = original + original @ normal(2, 320, 320) / 60
    drift = (original - seen) @ weights.T if residual else original - seen
    found = compensated(weights, seen, drift, method, residual=residual)
    assert relative_error(seen @ weights.T, original @ weights.T) > 0.28
    assert relative_error(seen @ found.T, original @ weights.T) < 0.13


def test_gptq_does_not_fit_drift_that_is_mere_chance():
    weights, x = normal(0, 256, 256), normal(1, 1024, 256)
    # Least squares would move the weights by more than half of their size.
    assert relative_error(compensated(weights, x, normal(2, 1024, 256)), weights) < 0.13


@pytest.mark.parametrize("method", METHODS)
def test_the_balance_ignores_the_scale_of_one_matrix(method):
    gate, up, power = normal(0, 8, 128), normal(1, 8, 128), normal(2, 128) ** 2
    plain, scaled = (arrange(method, [gate, up * k], power, 64).balance for k in (1, 32))
    np.testing.assert_allclose(scaled / scaled[0], plain / plain[0], rtol=1e-6)
