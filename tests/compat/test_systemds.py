import itertools

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy import sparse

from convgrad.compat import systemds

# The parameters of Apache SystemDS's Conv2DBackwardTest: image size, images, channels, filters,
# filter size, stride and padding, then whether X and dout are sparse.
FLAGS = list(itertools.product([False, True], repeat=2))
SIZES = [
    (3, 3, 3, 1, 2, 1, 0),
    (3, 3, 3, 4, 2, 1, 0),
    (10, 3, 4, 3, 2, 2, 1),
    (10, 3, 4, 3, 5, 1, 1),
]
PARAMETER_SETS = [
    *((*sizes, *flags) for sizes in SIZES for flags in FLAGS),
    *((10, 3, 2, 3, 5, 3, 2, *flags) for flags in [*FLAGS[:3], (True, False)]),
    *((40, 10, 4, 30, 25, 1, 0, *flags) for flags in FLAGS[1:3]),
]


def ramp(rows, columns, thinned):
    matrix = np.arange(1.0, rows * columns + 1).reshape(rows, columns)
    return matrix * (matrix > 1.5 * matrix.mean()) if thinned else matrix - matrix.mean()


@pytest.mark.parametrize("parameters", PARAMETER_SETS, ids=str)
def test_upstream_filter_gradient_parameters(parameters):
    size, images, channels, filters, taps, stride, pad, sparse_x, sparse_dout = parameters
    out = (size + 2 * pad - taps) // stride + 1
    x = ramp(images, channels * size**2, sparse_x)
    dout = ramp(images, filters * out**2, sparse_dout)
    padded = np.pad(x.reshape(images, channels, size, size), [(0, 0)] * 2 + [(pad, pad)] * 2)
    windows = sliding_window_view(padded, (taps, taps), (2, 3))[:, :, ::stride, ::stride]
    expected = np.tensordot(dout.reshape(images, filters, out, out), windows, [(0, 2, 3)] * 2)
    result = systemds.conv2d_backward_filter(
        sparse.csr_matrix(x) if sparse_x else x,
        sparse.csr_matrix(dout) if sparse_dout else dout,
        stride=[stride, stride],
        padding=[pad, pad],
        input_shape=[images, channels, size, size],
        filter_shape=[filters, channels, taps, taps],
    )
    # Upstream's tolerance. The sums are of quarters, so the oracle is exact.
    np.testing.assert_allclose(result, expected.reshape(filters, -1), rtol=0, atol=1e-10)


def row(width, stride=1, pad=0):
    """Return the lists for a 1 x 2 window over one row."""
    lists = {"stride": [1, stride], "padding": [0, pad], "pool_size": [1, 2]}
    return lists | {"input_shape": [1, 1, 1, width]}


def test_max_pool_propagates_nan_and_fills_empty_windows():
    result = systemds.max_pool([[np.nan, 1, -np.inf, -np.inf]], **row(4, stride=2, pad=2))
    lowest = -1.7976931348623157e308
    np.testing.assert_array_equal(result, [[lowest, np.nan, -np.inf, lowest]])


def test_max_pool_backward_never_credits_nan():
    x = [[np.nan, 1, np.nan, np.nan, np.nan, -np.inf]]
    result = systemds.max_pool_backward(x, [[10, 20, 30]], **row(6, stride=2))
    np.testing.assert_array_equal(result, [[0, 10, 0, 0, 0, 30]])


@pytest.mark.parametrize("kind", [np.array, sparse.csr_matrix, sparse.csc_array, sparse.dok_array])
def test_max_pool_backward_avoids_upstream_faults(kind):
    dout = kind(np.array([[10, 20]]))
    shared = systemds.max_pool_backward(kind(np.array([[1, 9, 2]])), dout, **row(3))
    np.testing.assert_array_equal(shared, [[0, 30, 0]])
    all_zero = systemds.max_pool_backward(kind(np.zeros((1, 3))), dout, **row(3))
    np.testing.assert_array_equal(all_zero, [[10, 20, 0]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: systemds.max_pool(np.ones((4, 1)), **row(4)), r"X must have shape \(1, 4\)"),
        (lambda: systemds.max_pool(np.ones(4), **row(4)), "2 axes"),
        (lambda: systemds.max_pool([[1]], **row(1)), "larger"),
        (lambda: systemds.max_pool([[1j, 2]], **row(2)), "real"),
        (lambda: systemds.max_pool([[1, 2]], **row(2, pad=-1)), "padding"),
        (lambda: systemds.avg_pool_backward([[1, 2]], [[1, 2]], **row(2)), "dout must have"),
        (lambda: systemds.avg_pool_backward([[1]], [[1]], **row(2)), "X must have"),
        (lambda: systemds.bias_add(np.ones((2, 4)), [[1, 2]]), "column"),
        (lambda: systemds.bias_multiply(np.ones((2, 4)), np.ones((3, 1))), "divide"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
