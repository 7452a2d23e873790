"""The fused passes against NumPy in float64, at sizes around their vectors, blocks and chunks."""

import numpy as np
import pytest

import convgrad as cg
from convgrad.cpu import pointwise

SHAPES = [(3, 2, n) for n in (1, 5, 15, 16, 17, 37, 256, 277, 40_001)] + [
    (2000, 37),
    (17, 11_000, 3),
    (41, 5, 13, 17),
]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("rectify", [False, True])
def test_passes_are_exact_on_small_integers(shape, dtype, rectify):
    rng = np.random.default_rng(0)
    x, grad = rng.integers(-4, 5, (2, *shape)).astype(dtype)[:, ::-1]
    table = list(rng.integers(-3, 4, (5, shape[1])).astype(float))
    pivot, scale, shift, slope, level = (t.reshape(-1, *[1] * (x.ndim - 2)) for t in table)
    y = (x - pivot) * scale + shift
    gate, axes = (y > 0) | (not rectify), (0, *range(2, x.ndim))
    g = grad.astype(float) * gate
    equal = np.testing.assert_array_equal
    equal(pointwise.normalise(x, table[:3], rectify), y * gate)
    equal(
        pointwise.gradient_sums(grad, x, table[:3], rectify),
        [g.sum(axes), (g * (x - pivot)).sum(axes)],
    )
    equal(
        pointwise.input_gradient(grad, x, table, rectify), g * scale + (x - pivot) * slope + level
    )
    equal(pointwise.relu(x), np.maximum(x, 0), strict=True)
    equal(pointwise.relu_grad(grad, x), grad * (x > 0), strict=True)


@pytest.mark.parametrize("shape", [(64, 2, 8000), (200_000, 3)])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("float64", 1e-13)])
def test_moments_survive_an_offset_and_a_misleading_sample(shape, dtype, tolerance):
    x = np.random.default_rng(1).normal(1e4, 1, shape).astype(dtype)
    x[(slice(32), 0, *(n // 2 for n in shape[2:]))] = 1.03e4
    exact = np.moveaxis(x, 1, 0).reshape(shape[1], -1).astype(float, order="C") - 1e4
    pivot, offset, variance = pointwise.moments(x)
    np.testing.assert_allclose(pivot - 1e4 + offset, exact.mean(1), atol=tolerance, rtol=0)
    np.testing.assert_allclose(variance, exact.var(1), rtol=tolerance)


@pytest.mark.parametrize("shape", [(32, 8, 900), (9000, 24)])
def test_same_bits_for_any_thread_count(shape):
    x, before = np.random.default_rng(2).standard_normal(shape, "float32"), cg.get_num_threads()
    results = []
    try:
        for threads in (1, 3):
            cg.set_num_threads(threads)
            results.append(pointwise.moments(x))
    finally:
        cg.set_num_threads(before)
    np.testing.assert_array_equal(*results)


def test_nan_stays_in_its_cell_or_channel():
    x = np.array([[np.nan, 1.0], [-np.inf, 3.0]])
    np.testing.assert_array_equal(pointwise.relu(x), [[np.nan, 1], [0, 3]])
    np.testing.assert_array_equal(pointwise.moments(x)[2], [np.nan, 1])


def test_mismatches_never_reach_a_kernel():
    x = np.ones((2, 3))
    with pytest.raises(ValueError, match="shapes differ"):
        pointwise.relu_grad(x[:1], x)
    with pytest.raises(ValueError, match="each channel"):
        pointwise.normalise(x, [np.ones(2)] * 3, False)
    with pytest.raises(TypeError, match="float32 or float64"):
        pointwise.relu(x.astype("int8"))
