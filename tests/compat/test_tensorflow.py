import numpy as np
import pytest

from convgrad.autograd import Tensor, grad
from convgrad.compat import tensorflow as tf

rng = np.random.default_rng(3)
X, W = rng.standard_normal((2, 7, 8, 4)), rng.standard_normal((3, 2, 4, 6))
ONES = [1, 1, 1, 1]


def test_groups_are_contiguous_blocks_in_every_pass():
    weight = W[:, :, :2]
    y = tf.conv2d(X, weight, 1, "SAME")
    np.testing.assert_allclose(y[..., 3:], tf.conv2d(X[..., 2:], weight[..., 3:], 1, "SAME"))
    dx = tf.conv2d_backprop_input(X.shape, weight, y, ONES, "SAME")
    dw = tf.conv2d_backprop_filter(X, weight.shape, y, ONES, "SAME")
    np.testing.assert_allclose([np.vdot(dx, X), np.vdot(dw, weight)], np.vdot(y, y))


def test_depthwise_honours_stride_with_dilation():
    strides, dilations = [1, 2, 3, 1], [1, 3, 2, 1]
    y = tf.depthwise_conv2d(X, W, strides, "SAME", dilations=[3, 2])
    alone = tf.conv2d(X[..., 1:2], W[:, :, 1:2], strides, "SAME", dilations=dilations)
    np.testing.assert_allclose(y[..., 6:12], alone)
    dx = tf.depthwise_conv2d_backprop_input(X.shape, W, y, strides, "SAME", dilations=dilations)
    dw = tf.depthwise_conv2d_backprop_filter(X, W.shape, y, strides, "SAME", dilations=dilations)
    np.testing.assert_allclose([np.vdot(dx, X), np.vdot(dw, W)], np.vdot(y, y))


def test_extra_batch_axes_and_default_strides():
    stacked = tf.conv2d(np.stack([X, -X]), W, None, "VALID")
    np.testing.assert_allclose(stacked[1], -tf.conv2d(X, W, 1, "VALID"))


def test_a_computed_size_of_zero_is_an_empty_result():
    assert tf.conv2d(X[:0], W, 1, "VALID").shape == (0, 5, 7, 6)
    assert tf.conv2d(X[:, :2], W, 1, "VALID").shape == (2, 0, 7, 6)
    assert tf.conv2d(X[:, :0], W, 2, "SAME").shape == (2, 0, 4, 6)
    assert tf.max_pool2d(X[:, :1], 2, 2, "VALID").shape == (2, 0, 4, 4)
    assert tf.avg_pool2d(X[:, :, :1], 2, 2, "VALID").shape == (2, 3, 0, 4)


@pytest.mark.parametrize(("height", "padding"), [(2, "VALID"), (0, "SAME")])
@pytest.mark.parametrize("name", ["conv2d", "depthwise_conv2d"])
def test_an_empty_result_has_zero_gradients(name, height, padding):
    x, w = X[:, :height] * np.inf, W * np.nan
    y = getattr(tf, name)(x, w, ONES, padding)
    for_input, for_filter = (getattr(tf, f"{name}_backprop_{end}") for end in ("input", "filter"))
    dx, dw = for_input(x.shape, w, y, ONES, padding), for_filter(x, w.shape, y, ONES, padding)
    np.testing.assert_array_equal(dx, np.zeros(x.shape), strict=True)
    np.testing.assert_array_equal(dw, np.zeros(w.shape), strict=True)
    dy = Tensor(y, requires_grad=True)
    assert grad(for_filter(x, w.shape, dy, ONES, padding).sum(), [dy])[0].shape == y.shape
    with pytest.raises(ValueError, match="empty along axes"):
        for_input(x.shape, w, np.ones((2, 1, *y.shape[2:])), ONES, padding)


def test_backprop_input_takes_two_sizes_and_the_plural_name():
    y = tf.conv2d(X, W, 2, "SAME")
    short = tf.conv2d_backprop_input(
        [7, 8], filters=W, out_backprop=y, strides=[1, 2, 2, 1], padding="SAME"
    )
    np.testing.assert_array_equal(short, tf.conv2d_transpose(y, W, X.shape, 2))


def test_the_gradient_of_backprop_input():
    dy = tf.conv2d(X, W, 1, "VALID")
    operands = [Tensor(array, requires_grad=True) for array in (W, dy)]
    dx = tf.conv2d_backprop_input(X.shape, *operands, ONES, "VALID")
    for_w, for_dy = grad((dx * X).sum(), operands)
    expected = tf.conv2d_backprop_filter(X, W.shape, dy, ONES, "VALID")
    np.testing.assert_allclose(for_w.numpy(), expected)
    np.testing.assert_allclose(for_dy.numpy(), dy)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_max_pool_skips_nan_and_stays_finite(dtype):
    row = np.array([np.nan, 1, np.nan, np.nan, -np.inf, -np.inf, 5, 5], dtype).reshape(1, 1, 8, 1)
    lowest = np.finfo(dtype).min
    expected = np.array([1, lowest, lowest, 5], dtype)
    np.testing.assert_array_equal(
        tf.max_pool2d(row, [1, 2], 2, "VALID").ravel(), expected, strict=True
    )
    x = Tensor(row, requires_grad=True)
    tf.max_pool2d(x, [1, 2], 2, "VALID").backward(np.ones((1, 1, 4, 1), dtype))
    np.testing.assert_array_equal(x.grad.numpy().ravel(), [0, 1, 0, 0, 0, 0, 1, 0])


def test_integers_keep_their_type():
    x = np.arange(9, dtype=np.int32).reshape(1, 3, 3, 1)
    y = tf.conv2d(x, np.ones((2, 2, 1, 1), np.int32), 1, "VALID")
    np.testing.assert_array_equal(y.ravel(), np.array([8, 12, 20, 24], np.int32), strict=True)
    assert tf.max_pool2d(x, 2, 1, "VALID").dtype == np.int32


def test_integers_stay_exact_with_a_large_kernel():
    x, w = rng.integers(-99, 99, (1, 64, 64, 4)), rng.integers(-99, 99, (25, 25, 4, 8))
    windows = np.lib.stride_tricks.sliding_window_view(x, (25, 25), (1, 2))
    expected = np.einsum("nhwcij,ijck->nhwk", windows, w)
    np.testing.assert_array_equal(tf.conv2d(x, w, 1, "VALID"), expected, strict=True)


PADDED = [[0, 0], [2, 0], [0, 0], [0, 0]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tf.conv2d(X, W, 1, "same"), "'SAME', 'VALID'"),
        (lambda: tf.conv2d(X, W, 1, PADDED[1:]), "four"),
        (lambda: tf.conv2d(X, W, 1, [[1, 0], *PADDED[1:]]), "batch and channel"),
        (lambda: tf.conv2d(X, W, 1, [[0, 0], [-1, 0], [0, 0], [0, 0]]), "at least 0"),
        (lambda: tf.conv2d(X, W, [1, 1, 2, 2], "SAME"), "batch and channel"),
        (lambda: tf.conv2d(X, W, [1, 1, 1], "SAME"), "1 or 2 or 4"),
        (lambda: tf.conv2d(X, W, 1, "SAME", "NWHC"), "data_format"),
        (lambda: tf.conv2d(X, W.astype("f4"), 1, "SAME"), "one type"),
        (lambda: tf.conv2d(X, W[:, :, :3], 1, "SAME"), "multiple"),
        (lambda: tf.conv2d(X[0], W, 1, "SAME"), "at least 4 axes"),
        (lambda: tf.conv2d(X[:, :1], W, 1, "VALID"), "larger"),
        (lambda: tf.conv2d_transpose(X, W[..., :4], [2, 9, 9, 4], 1), "shape"),
        (lambda: tf.conv2d_backprop_filter(X, W.shape, X, 1, "SAME"), "list of 4"),
        (lambda: tf.depthwise_conv2d(X, W[:, :, :2], ONES, "SAME"), "channels"),
        (lambda: tf.depthwise_conv2d(X, W, ONES, "SAME", dilations=ONES), "dilations"),
        (lambda: tf.avg_pool2d(X, 3, 1, PADDED), "'SAME' or 'VALID'"),
        (lambda: tf.max_pool2d(X, 2, 1, PADDED), "smaller than ksize"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
