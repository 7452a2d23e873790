import tracemalloc

import numpy as np
import pytest
import torch
from cases import assert_close, assert_same, random_case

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
