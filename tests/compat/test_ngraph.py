import numpy as np
import pytest

from convgrad.compat import ngraph

rng = np.random.default_rng(2)
DATA, FILTERS = rng.standard_normal((2, 3, 6, 7)), rng.standard_normal((4, 3, 2, 3))


def test_the_published_filter_gradient_is_exact():
    data = np.arange(100, dtype=np.float32).reshape(1, 1, 10, 10)
    delta = ngraph.convolution(data, np.ones((1, 1, 3, 3), np.float32), data_dilation=[2, 2])
    attributes = [1, 1], [1, 1], [0, 0], [0, 0], [2, 2]
    result = ngraph.convolution_backprop_filters(data, (1, 1, 3, 3), delta, *attributes)
    expected = [[923832, 413952, 939870], [425832, 190752, 432960], [1084212, 485232, 1100250]]
    np.testing.assert_array_equal(result[0, 0], expected)


def test_both_spellings_of_the_attributes():
    named = ngraph.convolution(
        DATA,
        FILTERS,
        filter_strides=[2, 1],
        filter_dilation_strides=[1, 2],
        data_dilation_strides=[3, 2],
    )
    positional = ngraph.convolution(DATA, FILTERS, [2, 1], [1, 2], [0, 0], [0, 0], [3, 2])
    np.testing.assert_array_equal(named, positional)
    with pytest.raises(TypeError, match="pass only one"):
        ngraph.convolution(DATA, FILTERS, [1, 1], filter_strides=[1, 1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ngraph.convolution(DATA[:0], FILTERS), "at least one example"),
        (lambda: ngraph.convolution(DATA[:, :2], FILTERS), "channels"),
        (lambda: ngraph.convolution(DATA, FILTERS, [1]), "window_strides"),
        (lambda: ngraph.convolution(DATA, FILTERS, data_dilation=[0, 1]), "data_dilation"),
        (lambda: ngraph.convolution(DATA, FILTERS, padding_below=[-5, 0]), "larger"),
        (lambda: ngraph.convolution_backprop_data(DATA.shape, FILTERS, DATA), "shape"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
