import tracemalloc

import numpy as np
import pytest
import torch
from cases import assert_close, assert_same, random_array, random_case

import convgrad as cg
from convgrad import reference


@pytest.mark.parametrize("seed", range(48))
def test_agrees_with_the_reference(seed):
    case = random_case(seed, wide=seed % 2 == 0)
    dtype, tolerance = [
        ("float64", 1e-13),
        ("float32", 1e-5),
        ("complex128", 1e-13),
        ("float16", 1e-3),
    ][seed // 2 % 4]
    x, weight, _, grad = case.arrays(dtype)
    for function, extra in (
        ("conv_grad_weight", {"per_example": True}),
        ("conv_grad_weight_norms", {}),
    ):
        ours, expected = (
            getattr(module, function)(grad, x, weight.shape, **extra, **case.options)
            for module in (cg, reference)
        )
        assert ours.dtype == expected.dtype
        assert_close(ours, expected, tolerance)


@pytest.mark.parametrize("algorithm", ["auto", "dense", "depthwise", "rows", "winograd", "fft"])
def test_every_algorithm_agrees_with_torch(algorithm):
    rng = np.random.default_rng(0)
    x, grad = rng.standard_normal((11, 12, 70, 61)), rng.standard_normal((11, 20, 70, 61))
    options = {"padding": 1, "groups": 2}
    each = cg.conv_grad_weight(
        grad, x, (20, 6, 3, 3), per_example=True, algorithm=algorithm, **options
    )
    for ours, one, one_grad in zip(each, torch.from_numpy(x), torch.from_numpy(grad), strict=True):
        expected = torch.nn.grad.conv2d_weight(one[None], ours.shape, one_grad[None], **options)
        assert_close(ours, expected.numpy(), 1e-13)


def test_a_nan_stays_in_its_example():
    x, grad = np.ones((9, 32, 20, 20), np.float32), np.ones((9, 32, 18, 18), np.float32)
    x[4, 0, 0, 0] = np.nan
    each = cg.conv_grad_weight(grad, x, (32, 32, 3, 3), per_example=True, algorithm="winograd")
    expected = np.zeros(each.shape, bool)
    expected[4, :, 0, 0, 0] = True
    assert_same(np.isnan(each), expected)


def test_an_empty_batch():
    x, grad = np.ones((0, 3, 6, 5)), np.ones((0, 4, 4, 3))
    assert cg.conv_grad_weight(grad, x, (4, 3, 3, 3), per_example=True).shape == (0, 4, 3, 3, 3)
    assert cg.conv_grad_weight_norms(grad, x, (4, 3, 3, 3)).shape == (0,)


def test_norms_hold_only_a_few_gradients():
    x = grad = np.ones((301, 128, 3, 3), np.float32)  # all gradients together are 170 MiB
    tracemalloc.start()
    try:
        norms = cg.conv_grad_weight_norms(grad, x, (128, 128, 3, 3), padding=1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (24 + 4 * cg.get_num_threads()) << 20
    assert_close(norms, np.full(301, 128 * 17.0), 1e-6)


def test_per_example_must_be_a_boolean():
    with pytest.raises(TypeError, match="per_example"):
        cg.conv_grad_weight(np.ones((1, 1, 2)), np.ones((1, 1, 2)), (1, 1, 1), per_example="no")


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("size", [1e160, 1e-170, 1e300, 1e-300])
def test_norms_whose_squares_are_out_of_range(size, dtype):
    rng = np.random.default_rng(0)
    x, grad = random_array(rng, (3, 5, 9), dtype), random_array(rng, (3, 7, 7), dtype)
    sizes = np.array([size, 1, 0])  # each example is scaled on its own
    norms = cg.conv_grad_weight_norms(grad * sizes[:, None, None], x, (7, 5, 3))
    expected = reference.conv_grad_weight_norms(grad, x, (7, 5, 3)) * sizes
    np.testing.assert_allclose(norms, expected, rtol=1e-13)


@pytest.mark.parametrize("size", [1e25, 1e-30])
def test_float32_norms_whose_squares_are_out_of_range(size):
    x, grad = np.ones((1, 3, 4), "float32"), np.full((1, 3, 1), size, "float32")
    np.testing.assert_allclose(cg.conv_grad_weight_norms(grad, x, (3, 3, 4)), 6 * size, rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float16", "complex64"])
@pytest.mark.parametrize("algorithm", ["dense", "winograd"])
def test_examples_that_come_in_rounds_stay_apart(algorithm, dtype):
    rng, shape = np.random.default_rng(0), (96, 96, 3, 3)  # a round holds about a dozen of these
    x, grad = random_array(rng, (29, 96, 4, 4), dtype), random_array(rng, (29, 96, 2, 2), dtype)
    each = cg.conv_grad_weight(grad, x, shape, per_example=True, algorithm=algorithm)
    expected = reference.conv_grad_weight(grad, x, shape, per_example=True)
    assert_close(each, expected, 1e-3 if dtype == "float16" else 1e-5)
