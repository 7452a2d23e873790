import numpy as np
import oracles
import pytest
from cases import assert_close, assert_same, random_case

from convgrad import reference


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("seed", range(100))
def test_agrees_with_torch(seed, dtype):
    case = random_case(seed, ranks=(1, 2, 3))
    arrays = case.arrays(dtype)
    ours = oracles.from_convgrad(reference, case, *arrays)
    for actual, expected in zip(ours, oracles.from_torch(case, *arrays), strict=True):
        assert_close(actual, expected, 1e-13)


@pytest.mark.parametrize("seed", range(30))
def test_agrees_with_jax(seed):
    case = random_case(seed)
    arrays = case.arrays()
    ours = oracles.from_convgrad(reference, case, *arrays)
    for actual, expected in zip(ours, oracles.from_jax(case, *arrays), strict=True):
        assert_close(actual, expected, 1e-13)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("seed", range(30))
def test_transpose_agrees_with_torch(seed, dtype):
    case = random_case(seed, ranks=(1, 2, 3), plain=True)
    _, weight, _, x = case.arrays(dtype)
    bias = np.arange(case.conv.in_channels).astype(dtype)
    extra = oracles.leftover(case)
    actual = reference.conv_transpose(x, weight, bias, output_padding=extra, **case.options)
    assert_close(actual, oracles.transposed_by_torch(case, x, weight, bias, extra), 1e-13)


@pytest.mark.parametrize("seed", range(100))
def test_gradients_are_adjoints(seed):
    case = random_case(seed)
    x, weight, _, grad = case.arrays("complex128", integers=True)
    y = reference.conv(x, weight, **case.options)
    dx, dw, _ = reference.conv_backward(grad, x, weight, **case.options)
    assert np.vdot(y, grad) == np.vdot(x, dx) == np.vdot(weight, dw)


@pytest.mark.parametrize(
    ("mode", "padding", "expected"),
    [
        ("zeros", (2, 1), [0, 0, 1, 2, 3, 0]),
        ("circular", (7, 1), [3, 1, 2, 3, 1, 2, 3, 1, 2, 3, 1]),
        ("reflect", (7, 1), [2, 3, 2, 1, 2, 3, 2, 1, 2, 3, 2]),
        ("symmetric", (7, 1), [1, 1, 2, 3, 3, 2, 1, 1, 2, 3, 3]),
        ("replicate", (2, 1), [1, 1, 1, 2, 3, 3]),
        # Cropping comes after padding, so a cropped cell can come back.
        ("circular", (-2, 2), [3, 1, 2]),
        ("reflect", (-4, 3), [1, 2]),
    ],
)
def test_a_unit_kernel_shows_the_padding(mode, padding, expected):
    y = reference.conv([[[1, 2, 3]]], [[[1]]], padding=[padding], padding_mode=mode)
    assert_same(y, np.array([[expected]], float))


def test_empty_channels_leave_the_bias():
    y = reference.conv(np.ones((1, 0, 3)), np.ones((2, 0, 2)), [5, 7])
    assert_same(y, np.array([[[5.0, 5.0], [7.0, 7.0]]]))


def test_out_is_filled_and_returned():
    out = np.full((1, 1, 2), np.nan)
    assert reference.conv([[[1, 2, 4]]], [[[1, 1]]], out=out) is out
    assert out.tolist() == [[[3, 6]]]


@pytest.mark.parametrize("size", [1e160, 1e-170, 1e160j])
def test_norms_whose_squares_are_out_of_range(size):
    norms = reference.conv_grad_weight_norms([[[size]]], [[[3.0, 4.0]]], (1, 1, 2))
    np.testing.assert_allclose(norms, [5 * abs(size)], rtol=1e-14)
