import numpy as np
import pytest
from scipy.signal import convolve2d

from convgrad.autograd import check_grads
from convgrad.compat import arrayfire as af

rng = np.random.default_rng(1)
SIGNAL, KERNEL = rng.standard_normal((6, 5, 2, 3)), rng.standard_normal((3, 2, 2, 4))
GRAD = rng.standard_normal((4, 4, 4, 3))


def test_it_is_true_convolution():
    signal, kernel = SIGNAL[:, :, 0, 0], KERNEL[:, :, 0, 0]
    np.testing.assert_allclose(af.convolve2NN(signal, kernel), convolve2d(signal, kernel, "valid"))


def test_bias_gradient_is_the_real_one():
    def bias(grad):
        return af.convolve2GradientNN(grad, SIGNAL, KERNEL, GRAD, gradType=af.CONV_GRADIENT.BIAS)

    np.testing.assert_allclose(bias(GRAD), GRAD.sum((0, 1, 3)).reshape(1, 1, 4), strict=True)
    check_grads(lambda grad: bias(grad) ** 3, [GRAD], order=2)


def test_types_are_kept():
    assert af.convolve2NN(SIGNAL.astype("f2"), KERNEL.astype("f2")).dtype == np.float16
    image = np.arange(16, dtype=np.int32).reshape(4, 4)
    back = af.wrap(af.unwrap(image, 2, 2, 2, 2), 4, 4, 2, 2, 2, 2)
    np.testing.assert_array_equal(back, image, strict=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: af.convolve2NN(SIGNAL.astype(int), KERNEL.astype(int)), "signal is int64"),
        (lambda: af.convolve2NN(SIGNAL, KERNEL.astype("f4")), "kernel is float32"),
        (lambda: af.convolve2NN(SIGNAL, KERNEL[:, :, :1]), "channels"),
        (lambda: af.convolve2NN(SIGNAL[None], KERNEL), "at most 4 axes"),
        (lambda: af.convolve2NN(SIGNAL, KERNEL, stride=(0, 1)), "stride"),
        (lambda: af.convolve2NN(SIGNAL, KERNEL, dilation=(1, 0)), "dilation"),
        (lambda: af.convolve2NN(SIGNAL, KERNEL, padding=(-1, 0)), "padding"),
        (lambda: af.convolve2NN(np.ones((2, 2)), np.ones((3, 3)), (2, 2)), "larger"),
        (lambda: af.convolve2GradientNN(GRAD, SIGNAL, KERNEL, GRAD[1:]), "convolved_output"),
        (lambda: af.convolve2GradientNN(GRAD[1:], SIGNAL, KERNEL, GRAD[1:]), "incoming_gradient"),
        (lambda: af.convolve2GradientNN(GRAD, SIGNAL, KERNEL, GRAD, gradType=7), "CONV_GRADIENT"),
        (lambda: af.unwrap(SIGNAL, 2, 2, 1, 1, px=2), "smaller"),
        (lambda: af.unwrap(SIGNAL, 7, 2, 1, 1), "larger"),
        (lambda: af.wrap(np.ones((9, 4)), 4, 4, 2, 2, 1, 1), "9 windows of 4 cells"),
    ],
)
def test_bad_input_raises_runtime_error(call, message):
    with pytest.raises(RuntimeError, match=message):
        call()


def test_a_scalar_stride_is_a_type_error():
    with pytest.raises(TypeError, match="stride must be a list of 2"):
        af.convolve2NN(SIGNAL, KERNEL, stride=2)
