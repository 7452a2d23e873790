"""`convgrad.signal` and `convgrad.ndimage` on NumPy arrays, with SciPy as the oracle."""

import inspect
import platform
import tracemalloc

import numpy as np
import pytest
import scipy.ndimage
import scipy.signal
import scipy.sparse
from filter_cases import NAMES, compare, draw
from numpy.testing import assert_allclose, assert_array_equal

import convgrad as cg
from convgrad import ndimage, signal

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(("module", "name"), NAMES)
def test_random_calls(module, name):
    for seed in range(12):
        case = draw(module, name, seed)
        before = [array.copy() for array in case.arrays]
        compare(case.ours(), case.scipy(), case)
        assert all(map(np.array_equal, before, case.arrays))


@pytest.mark.parametrize(("module", "name"), NAMES)
def test_the_signature_is_scipys(module, name):
    def parameters(package):
        found = inspect.signature(getattr(getattr(package, module), name)).parameters
        return [(each.name, each.kind, each.default) for each in found.values()]

    assert parameters(cg) == parameters(scipy)


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="SciPy may fuse products")
def test_flat_regions_truncate_as_in_scipy():
    steps = np.arange(256, dtype=np.uint8).repeat(24)[:, None].repeat(40, 1)
    shortfalls = 0
    for sigma in (0.5, 0.7, 1.3, 1.5, 2.5):
        expected = scipy.ndimage.gaussian_filter(steps, sigma)
        assert_array_equal(ndimage.gaussian_filter(steps, sigma), expected)
        shortfalls += (expected[12::24] != steps[12::24]).sum()
    assert shortfalls, "no sum fell just short of a whole number"
    ninths = np.full((3, 3), 1 / 9)
    assert_array_equal(ndimage.convolve(steps, ninths), scipy.ndimage.convolve(steps, ninths))
    assert_array_equal(ndimage.uniform_filter(steps, 7), scipy.ndimage.uniform_filter(steps, 7))


@pytest.mark.parametrize("shape", [(700, 900), (40, 50, 60), (200, 300, 3), (300_000,)])
def test_ordered_sums_over_many_boxes(shape):
    x = RNG.integers(0, 60000, shape, np.uint16)
    sigma = [1.5 if n > 3 else 0 for n in shape]
    expected = scipy.ndimage.gaussian_filter(x, sigma, mode="wrap")
    assert_array_equal(ndimage.gaussian_filter(x, sigma, mode="wrap"), expected)


@pytest.mark.parametrize("radius", [1, 7])
def test_nan_under_a_zero_tap_is_not_read(radius):
    x = RNG.random((40, 50))
    x[20, 25], x[0, 3] = np.nan, np.inf
    disk = np.hypot(*np.ogrid[-radius : radius + 1, -radius : radius + 1]) <= radius
    assert_allclose(ndimage.correlate(x, disk), scipy.ndimage.correlate(x, disk), 1e-13)


def test_nan_stays_where_it_is_read():
    x = np.ones(3000)
    x[1000] = np.nan
    assert np.isnan(ndimage.uniform_filter(x, 5)).sum() == 5
    assert np.isnan(ndimage.maximum_filter(x, 5)).sum() == 5
    assert np.isnan(signal.fftconvolve(x, RNG.random(301))).sum() == 301


def test_taps_beyond_the_range_of_float32():
    x = np.full(9, 1e30, np.float32)
    assert_allclose(ndimage.correlate1d(x, [1e-50, 2e-50, 4e-50]), 7e-20, 1e-6)
    assert_allclose(ndimage.correlate1d(np.arange(9.0), [1e-50, 2e-50, 4e-50])[4], 31e-50)


@pytest.mark.parametrize("bits", [20, 40, 62])
def test_large_integers_are_exact(bits):
    a, b = (RNG.integers(-(2**bits), 2**bits, n) for n in (50, 9))
    assert_array_equal(signal.convolve(a, b), np.convolve(a, b))
    assert_array_equal(signal.convolve(a, b % 7), np.convolve(a, b % 7))


def test_booleans_give_booleans():
    a, b = RNG.random(30) < 0.1, np.array([True, False, True])
    assert_array_equal(signal.convolve(a, b), np.convolve(a, b), strict=True)


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize("sizes", [(301, 2000), (140_000, 135_001)])
def test_long_kernels(sizes, mode):
    a, b = (RNG.standard_normal(n) for n in sizes)
    assert_allclose(signal.correlate(a, b, mode), scipy.signal.correlate(a, b, mode), atol=1e-9)


@pytest.mark.parametrize("types", ["ff", "fd", "Dd", "fF", "id", "ii"])
@pytest.mark.parametrize("shapes", [[(900,), (890,)], [(20, 1, 30), (23, 1, 31)], [(400,)] * 2])
def test_a_few_lags_of_long_operands(shapes, types):
    a, b = (
        (RNG.integers(-9, 9, shape) * (1 + 2j if t in "FD" else 1)).astype(t)
        for shape, t in zip(shapes, types, strict=True)
    )
    for name in ("correlate", "convolve"):
        expected = getattr(scipy.signal, name)(a, b, "valid", "direct")
        assert_array_equal(getattr(signal, name)(a, b, "valid"), expected, strict=True)


def test_a_mask_that_hides_nothing_and_a_window_of_arrays():
    assert_array_equal(ndimage.convolve(np.ma.array(X), X), ndimage.convolve(X, X))
    found = signal.resample_poly(X, 3, 2, window=("kaiser", np.array(5.0)))
    assert_allclose(found, scipy.signal.resample_poly(X, 3, 2), atol=1e-12)


@pytest.mark.parametrize("padtype", ["constant", "wrap", "line", "mean"])
@pytest.mark.parametrize("shape", [(2,), (333,), (1001, 2)])
def test_clips_that_share_a_length(shape, padtype):
    x = RNG.standard_normal(shape)
    for options in ({}, {"window": [0.2, 0.5, 0.3]}):
        found, expected = (
            each.resample_poly(x, 33, 7, padtype=padtype, **options)
            for each in (signal, scipy.signal)
        )
        assert_allclose(found, expected, atol=1e-12, strict=True)
    taps = RNG.random(70)
    assert_allclose(signal.upfirdn(taps, x, 33, 7, 0), scipy.signal.upfirdn(taps, x, 33, 7, 0))


def test_complex64_is_rounded_after_each_axis():
    x = (RNG.standard_normal((9, 11)) * (100 + 30j)).astype("complex64")
    found = ndimage.gaussian_filter(x, 1, (2, 0))
    assert_array_equal(found, scipy.ndimage.gaussian_filter(x, 1, (2, 0)), strict=True)


def test_a_footprint_on_a_large_array():
    x, footprint = RNG.random((150, 140)), RNG.random((5, 6)) < 0.7
    expected = scipy.ndimage.minimum_filter(x, footprint=footprint)
    assert_array_equal(ndimage.minimum_filter(x, footprint=footprint), expected)


def test_no_axes_and_empty_arrays():
    assert signal.convolve(3, 4) == 12
    assert signal.correlate(2j, 3j) == 6
    assert signal.fftconvolve([], [1.0]).shape == (0,)
    assert signal.resample_poly(np.ones((0, 2)), 3, 2).shape == (0, 2)
    assert ndimage.gaussian_filter(np.ones((0, 3), np.uint8), 1).shape == (0, 3)
    assert ndimage.gaussian_filter(2.0, 1) == ndimage.correlate(1.0, 2.0) == 2


@pytest.mark.parametrize(
    "call",
    [
        lambda module, x, out: module.gaussian_filter(x, 1, output=out),
        lambda module, x, out: module.convolve(x, [[1.0, 2], [3, 4]], out),
        lambda module, x, out: module.maximum_filter(x, 3, output=out),
        lambda module, x, out: module.uniform_filter(x, 1, out),
    ],
)
def test_output_arrays(call):
    x = RNG.random((9, 8))
    expected = call(scipy.ndimage, x, None)
    for out in (np.empty((9, 8)), np.empty((8, 9)).T, np.empty((9, 8), ">f8"), x):
        assert call(ndimage, x, out) is out
        assert_allclose(out, expected)
    assert not np.shares_memory(call(ndimage, x, None), x)


def test_any_rank_for_filters_along_axes():
    x = RNG.random((2, 3, 2, 3, 2, 3), np.float32)
    for name, size in (("gaussian_filter", 0.3), ("uniform_filter", 2), ("minimum_filter", 2)):
        expected = getattr(scipy.ndimage, name)(x, size)
        assert_allclose(getattr(ndimage, name)(x, size), expected, 1e-5)


X, FITTED = np.ones((4, 4)), cg.Tensor(1.0, requires_grad=True)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: ndimage.convolve(X, [1, 2]), RuntimeError, "axes="),
        (lambda: ndimage.convolve(X, X, mode="edge"), RuntimeError, "'edge' is none of"),
        (lambda: ndimage.convolve(X, X, origin=2), ValueError, "from -2 to 1"),
        (lambda: ndimage.convolve(X, X, np.ones(3)), RuntimeError, "output shape"),
        (lambda: ndimage.convolve(X, X * 1j, X.copy()), RuntimeError, "complex"),
        (lambda: ndimage.convolve(X.astype(np.longdouble), X), TypeError, "input has dtype"),
        (lambda: ndimage.convolve(np.ma.masked_greater(X, -9), X), TypeError, "masked"),
        (lambda: ndimage.convolve(*np.ones((2,) * 6)), ValueError, "at most 4 axes"),
        (lambda: ndimage.gaussian_filter(X, [1, 2, 3]), RuntimeError, "sigma has 3 entries"),
        (lambda: ndimage.gaussian_filter(X, np.nan), ValueError, "sigma must be finite"),
        (lambda: ndimage.gaussian_filter(X, 1e12), ValueError, "radius .* too large"),
        (lambda: ndimage.gaussian_filter(X, 1, axes=(0, -2)), ValueError, "unique"),
        (lambda: ndimage.gaussian_filter(X, {0: 2, 1: 3}), TypeError, "mapping"),
        (lambda: ndimage.convolve1d(X, X), RuntimeError, "weights must be 1-D"),
        (lambda: ndimage.convolve(X, [[FITTED, 1]]), TypeError, "weights is a list of tensors"),
        (lambda: signal.convolve2d(X, X, fillvalue=FITTED), TypeError, "fillvalue is a constant"),
        (lambda: ndimage.maximum_filter(X, footprint=[1, 0]), RuntimeError, "footprint.ndim"),
        (lambda: ndimage.maximum_filter(X, footprint=[1, 1]), RuntimeError, "footprint.shape"),
        (lambda: ndimage.convolve1d(X, X, mode="constant", cval=1j), ValueError, "complex"),
        (lambda: ndimage.maximum_filter(X), RuntimeError, "size= or footprint="),
        (lambda: ndimage.maximum_filter(X * 1j, 2), TypeError, "no order"),
        (lambda: signal.convolve(X, [1]), ValueError, "same dimensionality"),
        (lambda: signal.convolve([], [1]), ValueError, "empty"),
        (lambda: signal.convolve(X[:1], X[:, :2], "valid"), ValueError, "at least as large"),
        (lambda: signal.convolve(["a"], [1]), TypeError, "in1 has dtype"),
        (lambda: signal.convolve2d(X, X, boundary="mirror"), ValueError, "not 'mirror'"),
        (lambda: signal.fftconvolve(X, X[:3], axes=1), ValueError, "do not broadcast"),
        (lambda: signal.resample_poly(X, 1.5, 1), ValueError, "up must be an integer"),
        (lambda: signal.resample_poly(X, 10**9, 7), ValueError, "nearby ratio"),
        (lambda: signal.upfirdn([1, 1], [1.0], mode="line"), ValueError, "two samples"),
        (lambda: cg.conv(scipy.sparse.eye_array(4), cg.Tensor(X)), TypeError, "x.toarray"),
        (lambda: cg.conv(X, X), ValueError, "convgrad.ndimage"),
        (lambda: cg.conv(np.ones((5, 6, 7)), np.ones((3, 3, 3))), ValueError, "convgrad.ndimage"),
    ],
)
def test_errors_name_the_cause(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint16", "int32", "float32"])
@pytest.mark.parametrize("size", [3, 39, 49])
def test_a_flat_mean_is_exact(dtype, size):
    levels = np.linspace(-32768, 65535, 500).astype(np.int64).astype(dtype)
    x = levels[:, None].repeat(60, 1)
    assert_array_equal(ndimage.uniform_filter(x, (1, size)), x)
    if dtype != "float32":
        assert_array_equal(ndimage.uniform_filter(x, size), scipy.ndimage.uniform_filter(x, size))


def test_a_changed_kernel_is_not_mistaken_for_the_old_one():
    kernel = np.ones(3)
    assert ndimage.correlate(np.ones(5), kernel)[0] == 3
    kernel[0] = 2
    assert ndimage.correlate(np.ones(5), kernel)[0] == 4


@pytest.mark.parametrize("name", ["uniform_filter", "maximum_filter"])
@pytest.mark.parametrize("mode", ["wrap", "constant"])
def test_a_box_wider_than_the_array_takes_little_memory(name, mode):
    x, options = RNG.random((9, 10, 11, 12)), {"size": 41, "mode": mode, "cval": 0.5}
    found = getattr(ndimage, name)(x, **options)
    assert_allclose(found, getattr(scipy.ndimage, name)(x, **options))
    tracemalloc.start()
    getattr(ndimage, name)(x, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30 * x.nbytes
