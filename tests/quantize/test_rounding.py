"""Rounding of single matrices, against what linear algebra says that it should give."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers.support import relative_error
from hypothesis import given, settings
from hypothesis import strategies as st

from qspec_llm.backends.cpu.backend import instruction_sets
from qspec_llm.backends.cpu.lone_linear import LoneLinear
from qspec_llm.core.matrix import Matrix
from qspec_llm.core.ops import Epilogue, Linear
from qspec_llm.core.rounding import round_to_nearest
from qspec_llm.quantize import gptq
from qspec_llm.quantize.device import ArrayDevice
from qspec_llm.quantize.gptq import round_quickly, round_with_compensation
from qspec_llm.quantize.grids import GroupSearch
from qspec_llm.quantize.methods import METHODS, arrange
from qspec_llm.quantize.moments import Moments


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def compensated(weights, x, drift, method="hadamard", group=64, residual=False, **layout):
    moments = Moments(ArrayDevice(), x.shape[1])
    for rows, changes in zip(np.split(x, 2), np.split(drift, 2), strict=True):
        moments.add_squares(rows)
        moments.add_products(rows, changes)
    arrangement = arrange(method, [weights], moments.squares / len(x), group, **layout)
    return round_with_compensation(weights, moments, arrangement, group, residual).dequantize()


def quick(weights, x, method="hadamard", group=64, **layout):
    moments = Moments(ArrayDevice(), x.shape[1])
    for rows in np.array_split(x, 2):
        moments.add(Moments.sampled(moments.device, rows))
    arrangement = arrange(method, [weights], moments.squares / len(x), group, **layout)
    return round_quickly(weights, moments, arrangement, group).matrix().dequantize()


def output_error(x, found, weights):
    return relative_error(x @ found.T, x @ weights.T)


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
    st.booleans(),
)
def test_gptq_hides_errors_in_directions_that_inputs_lack(
    seed, method, sizes, exponent, zero_points
):
    width, group = sizes
    weights = normal(seed, 24, width) * np.float32(2.0**exponent)
    x = normal(seed + 1, 4096, width // 8) @ normal(seed + 2, width // 8, width)
    x[:, 5], weights[:, 7], weights[3] = 0, 0, 0
    nearest = round_to_nearest(weights, 4, group).dequantize()
    layout = {"zero_points": zero_points, "uneven": zero_points}
    for found in (
        quick(weights, x, method, group, **layout),
        compensated(weights, x, np.zeros_like(x), method, group, **layout),
    ):
        assert output_error(x, found, weights) < 0.6 * output_error(x, nearest, weights)
        assert not found[3].any()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("group", [32, 64, 96])
def test_spans_of_inputs_each_hide_their_own_errors(monkeypatch, method, group):
    monkeypatch.setattr(gptq, "SPAN", 250)
    weights, x = normal(0, 24, 576), normal(1, 2048, 8) @ normal(2, 8, 576)
    nearest = round_to_nearest(weights, 4, group).dequantize()
    found = quick(weights, x, method, group, zero_points=True, uneven=True)
    assert output_error(x, found, weights) < 0.5 * output_error(x, nearest, weights)


def test_correlations_that_are_mere_chance_do_little_harm():
    # Trusted in full, so few rows would add half to the error on other inputs.
    weights = normal(0, 128, 512)
    nearest = round_to_nearest(weights, 4, 64).dequantize()
    found = quick(weights, normal(1, 512, 512))
    assert relative_error(found, weights) < 1.1 * relative_error(nearest, weights)


def test_zero_points_gain_as_much_as_groups_of_half_the_size():
    weights, x = normal(0, 128, 256), normal(1, 4096, 256)
    plain, halved = (relative_error(quick(weights, x, group=g), weights) for g in (64, 32))
    found = relative_error(quick(weights, x, zero_points=True), weights)
    assert found < 0.93 * plain
    assert found == pytest.approx(halved, rel=0.04)


@pytest.mark.parametrize("group", [32, 64])
def test_zero_points_hold_the_weights_of_the_loudest_inputs(group):
    weights, x, loud = normal(0, 64, 256), normal(1, 2048, 256), slice(5, 5 + 256 // group)
    x[:, loud] *= 30
    found = quick(weights, x, group=group, zero_points=True, uneven=True)
    assert relative_error(found[:, loud], weights[:, loud]) < 0.005


@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_gptq_undoes_what_earlier_layers_did_to_its_inputs(method, residual):
    weights, original = normal(0, 600, 320), normal(1, 32768, 320)
    seen = original + original @ normal(2, 320, 320) / 60
    drift = (original - seen) @ weights.T if residual else original - seen
    found = compensated(weights, seen, drift, method, residual=residual)
    seen, original = seen[:1024], original[:1024]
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


@pytest.mark.parametrize("isa", instruction_sets())
@pytest.mark.parametrize("shape", [(32, 1), (64, 200), (96, 67)])
@pytest.mark.parametrize(("bits", "zero_points"), [(4, False), (4, True), (8, False)])
def test_the_kernels_search_grids_as_pytorch_does(monkeypatch, isa, shape, bits, zero_points):
    monkeypatch.setenv("QSPEC_ISA", isa)
    weights, x = normal(0, *shape), normal(1, 2 * shape[0], shape[0])
    weights[:, 5::50] = 0
    factor = np.linalg.cholesky(x.T @ x)
    native, defined = (
        GroupSearch(device, device.put(factor), bits, zero_points, 6).round(device.put(weights))
        for device in (ArrayDevice(), ArrayDevice(torch, "cpu"))
    )
    # A tie that falls the other way changes all of an output's codes.
    same = (native.codes == defined.codes.numpy()).all(axis=0)
    assert same.mean() > 0.95
    np.testing.assert_allclose(native.scales[same], defined.scales[same], rtol=1e-3)
    np.testing.assert_allclose(
        native.zero_points[same], defined.zero_points[same], rtol=1e-3, atol=1e-4
    )


@pytest.mark.parametrize("epilogue", list(Epilogue))
def test_the_kernels_run_one_op_for_calibration_as_pytorch_does(epilogue):
    weights, bias, x = normal(0, 192, 320) / 18, normal(1, 192), normal(2, 70, 320)
    op = Linear(("a", "b"), (96, 96), 5, 6, "norm", epilogue, ("c", "d"), scale=0.5)
    linear = LoneLinear(op, Matrix((round_to_nearest(weights, 8, 64),)), bias)
    expected = torch.nn.functional.linear(*map(torch.tensor, (x, weights, bias))) / 2
    if epilogue == Epilogue.GATED:
        expected = torch.nn.functional.silu(expected[:, :96]) * expected[:, 96:]
    with ThreadPoolExecutor(3) as pool:
        found = np.concatenate(list(pool.map(linear, np.array_split(x, 9))))
    assert relative_error(found, expected.numpy()) < 0.01
