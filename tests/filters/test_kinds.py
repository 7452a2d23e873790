"""The filters on Tensors and on PyTorch's, JAX's, Dask's and xarray's arrays."""

from itertools import permutations

import numpy as np
import pytest
import scipy.ndimage
from filter_cases import NAMES, Case, compare, draw
from numpy.testing import assert_allclose, assert_array_equal

import convgrad as cg
from convgrad import ndimage, signal

RNG = np.random.default_rng(0)
TYPES = ("uint8", "int32", "float32", "float32", "complex64")


def converter(kind):
    if kind == "tensor":
        return cg.Tensor
    if kind == "torch":
        return lambda a: pytest.importorskip("torch").tensor(np.ascontiguousarray(a))
    if kind == "jax":
        return pytest.importorskip("jax.numpy").asarray
    return lambda a: pytest.importorskip("dask.array").from_array(a, chunks=7)


def check_kind(kind, case, both):
    convert, expected = converter(kind), case.scipy()
    arrays = [convert(a) if both or not n else a for n, a in enumerate(case.arrays)]
    found = case.ours(*arrays)
    assert type(found) is type(arrays[0])
    if kind == "jax":
        expected = np.asarray(convert(expected))
    compare(np.asarray(found), expected, case)


@pytest.mark.parametrize("kind", ["tensor", "torch", "jax", "dask"])
@pytest.mark.parametrize(("module", "name"), NAMES)
def test_values(kind, module, name):
    for seed in range(2):
        check_kind(kind, draw(module, name, seed, TYPES), both=seed)


@pytest.mark.parametrize("kind", ["tensor", "torch", "jax", "dask"])
def test_a_few_lags(kind):
    arrays = RNG.random((20, 18), "float32"), RNG.random((18, 17), "float32")
    for both in (False, True):
        check_kind(kind, Case("signal", "correlate", arrays, {"mode": "valid"}), both)


IMAGE, KERNEL = RNG.standard_normal((6, 7)), RNG.standard_normal((2, 3))
DISK = np.array([[0, 1, 0], [1, 1, 1], [0, 1, 0]])
CALLS = {
    "convolve": (lambda x, k: ndimage.convolve(x, k, mode="mirror"), IMAGE, KERNEL),
    "zero taps": (lambda x, k: ndimage.correlate(x, k), IMAGE, DISK * 1.0),
    "cval": (lambda x, k: ndimage.correlate1d(x, k, 0, None, "constant", 2), IMAGE, KERNEL[0]),
    "sigma": (lambda x, s: ndimage.gaussian_filter(x, s, (0, 1), radius=2), IMAGE, np.array(1.3)),
    "sigmas": (lambda x, s: ndimage.gaussian_filter(x, s), IMAGE, np.array([0.7, 1.05])),
    "uniform": (lambda x, k: ndimage.uniform_filter(x, 4) * k[0, 0], IMAGE, KERNEL),
    "footprint": (lambda x, k: ndimage.maximum_filter(x, None, DISK) * k[0, 0], IMAGE, KERNEL),
    "correlate": (lambda x, k: signal.correlate(k, x, "same"), IMAGE, KERNEL),
    "bank": (lambda x, k: signal.fftconvolve(x[:1], k, axes=1), IMAGE, KERNEL),
    "upfirdn": (lambda x, h: signal.upfirdn(h, x, 3, 2, mode="antireflect"), IMAGE, IMAGE[0] * 2),
    "median": (lambda x, h: signal.resample_poly(x, 2, 3, 0, h, "median"), IMAGE, KERNEL[0]),
}


@pytest.mark.parametrize("name", CALLS)
def test_tensor_derivatives(name):
    function, *arrays = CALLS[name]
    cg.check_grads(function, arrays, order=2)


@pytest.mark.parametrize("name", CALLS)
def test_torch_derivatives(name):
    torch = pytest.importorskip("torch")
    function, *arrays = CALLS[name]
    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    assert torch.autograd.gradcheck(function, tensors, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, tensors, fast_mode=True)


@pytest.mark.parametrize("name", CALLS)
def test_jax_gradients(name):
    jax = pytest.importorskip("jax")
    function, *arrays = CALLS[name]
    tensors = [cg.Tensor(array, requires_grad=True) for array in arrays]
    expected = cg.grad((function(*tensors) ** 3).sum(), tensors)
    gradient = jax.grad(lambda *given: (function(*given) ** 3).sum(), (0, 1))
    found = (gradient if name == "sigmas" else jax.jit(gradient))(*map(jax.numpy.asarray, arrays))
    for ours, theirs in zip(found, expected, strict=True):
        assert_allclose(ours, theirs.numpy(), atol=1e-4 * np.abs(theirs.numpy()).max())


def test_a_fitted_sigma_may_pass_zero():
    sigma = cg.Tensor(-0.1, requires_grad=True)
    y = ndimage.gaussian_filter(IMAGE, sigma)
    assert_array_equal(y.numpy(), IMAGE)
    assert cg.grad(y.sum(), sigma)[0].item() == 0


def test_a_traced_sigma_needs_a_radius():
    jax = pytest.importorskip("jax")
    with pytest.raises(ValueError, match="radius="):
        jax.jit(ndimage.gaussian_filter)(IMAGE, 1.0)


def test_integers_under_jit_and_vmap():
    jax = pytest.importorskip("jax")
    images = np.arange(4, dtype=np.uint8).repeat(36).reshape(4, 6, 6) * 50
    found = jax.jit(jax.vmap(lambda x: ndimage.gaussian_filter(x, 1)))(images)
    assert_array_equal(found, scipy.ndimage.gaussian_filter(images, 1, axes=(1, 2)), strict=True)


COUNTS = RNG.integers(0, 256, (6, 7), np.uint8)


@pytest.mark.parametrize("kinds", list(permutations(["tensor", "torch", "jax", "dask"], 2)))
def test_integers_of_two_kinds(kinds):
    x, kernel = converter(kinds[0])(COUNTS), converter(kinds[1])(DISK.astype(np.uint8))
    found = ndimage.convolve(x, kernel)
    assert type(found) is type(ndimage.convolve(x, kernel, "float32"))
    assert_array_equal(np.asarray(found), scipy.ndimage.convolve(COUNTS, DISK), strict=True)


def test_integers_in_pytorch():
    torch = pytest.importorskip("torch")
    deep = COUNTS.astype(np.uint16) * 257
    found = ndimage.maximum_filter(torch.tensor(deep), footprint=DISK)
    assert_array_equal(found.numpy(), scipy.ndimage.maximum_filter(deep, None, DISK), strict=True)
    with pytest.raises(TypeError, match="convert them to floats"):
        torch.vmap(lambda x: ndimage.gaussian_filter(x, 1))(torch.tensor(COUNTS))


@pytest.mark.parametrize("kind", ["tensor", "torch"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_the_type_of_sigma_does_not_limit_the_result(kind, dtype):
    found = ndimage.gaussian_filter(IMAGE, converter(kind)(np.full(2, 1.5, dtype)))
    assert_allclose(np.asarray(found), scipy.ndimage.gaussian_filter(IMAGE, 1.5), atol=1e-14)


def test_a_file_packing_is_not_handed_on(field):
    field[0].encoding = {"dtype": "int16", "scale_factor": 1e-4}
    assert not ndimage.convolve1d(field[0], [9, 9]).encoding


@pytest.fixture
def field():
    """A lazy DataArray, its values, and a list that grows when a chunk is read."""
    xarray, da = pytest.importorskip("xarray"), pytest.importorskip("dask.array")
    values, reads = RNG.random((2, 10, 12)), []
    lazy = da.from_array(values, chunks=5).map_blocks(
        lambda block: reads.append(1) or block, meta=values[:0]
    )
    coords = {"time": [7, 8], "y": np.arange(10.0), "x": np.arange(12.0), "height": 2}
    return xarray.DataArray(lazy, coords, ("time", "y", "x"), "heat", {"units": "K"}), values, reads


def test_labels_are_kept_and_nothing_is_computed(field):
    labelled, values, reads = field
    blurred = ndimage.gaussian_filter(labelled, 1, axes=("y", "x"))
    halved = signal.resample_poly(labelled, 1, 2, "x")
    y = cg.conv(labelled, np.ones((10, 1, 3)), groups=10, padding="same")
    pooled, indices = cg.max_pool(labelled, 2, return_indices=True)
    dx, dw, _ = cg.conv_backward(y, labelled, np.ones((10, 1, 3)), groups=10, padding="same")
    assert not reads
    for result in (blurred, y, dx):
        assert result.coords.identical(labelled.coords)
    for result in (blurred, y, halved, pooled, indices):
        assert (result.dims, result.name, result.attrs) == (labelled.dims, "heat", {"units": "K"})
    assert set(halved.coords) == set(pooled.coords) == {"time", "y", "height"}
    assert type(dw) is type(labelled.data)
    assert_allclose(blurred, scipy.ndimage.gaussian_filter(values, 1, axes=(1, 2)))
    assert_allclose(y, scipy.ndimage.correlate1d(values, np.ones(3), mode="constant"))
