"""Random convolutions over every option, against three independent implementations."""

import ml_dtypes
import numpy as np
import oracles
import pytest
from cases import assert_close, assert_same, random_case

import convgrad as cg
from convgrad import reference

TOLERANCES = {
    "float16": 2e-3,
    "bfloat16": 2e-2,
    "float32": 1e-5,
    "complex64": 1e-5,
    "float64": 1e-13,
    "complex128": 1e-13,
}


def assert_matches_reference(case, *arrays):
    expected_arrays = oracles.from_convgrad(reference, case, *arrays)
    actual_arrays = oracles.from_convgrad(cg, case, *arrays)
    for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
        assert actual.dtype == expected.dtype
        assert actual.flags.c_contiguous
        assert_close(actual, expected, TOLERANCES[actual.dtype.name])


@pytest.mark.parametrize("seed", range(80))
def test_direct_is_exact_on_small_integers(seed):
    case = random_case(seed, wide=seed % 4 >= 2)
    x, weight, bias, grad = case.arrays(("float32", "float64")[seed % 2], integers=True)
    y, dx, dw, db = oracles.from_convgrad(reference, case, x, weight, bias, grad)
    options = {**case.options, "algorithm": "direct"}
    # Outputs start as NaN, so that a cell left unwritten shows.
    outs = [np.full(array.shape, np.nan, array.dtype) for array in (y, dx, dw)]
    assert_same(cg.conv(x, weight, bias, out=outs[0], **options), y)
    assert_same(cg.conv_grad_input(grad, weight, x.shape, out=outs[1], **options), dx)
    assert_same(cg.conv_grad_weight(grad, x, weight.shape, out=outs[2], **options), dw)
    assert_same(cg.conv_grad_bias(grad, layout=options["layout"]), db)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "dtype",
    [ml_dtypes.bfloat16, *(name for name in TOLERANCES if name != "bfloat16"), "i2", "u1", "?"],
)
def test_every_type(dtype, seed):
    case = random_case(seed)
    assert_matches_reference(case, *case.arrays(dtype))


@pytest.mark.parametrize(
    "dtypes",
    [
        ("uint8", "float32", "float64", "float32"),
        ("float64", "float32", "int64", "float32"),
        ("float32", "float64", "float16", "float32"),
        ("float16", "float32", "float32", "float16"),
        ("float32", "complex64", "complex128", "float32"),
        ("complex128", "float64", "float64", "complex64"),
        ("int64", "bool", "float32", "int8"),
    ],
)
def test_mixed_types(dtypes):
    case = random_case(1)
    assert_matches_reference(case, *(case.arrays(dtype)[i] for i, dtype in enumerate(dtypes)))


@pytest.mark.parametrize("seed", range(24))
def test_agrees_with_torch(seed):
    case = random_case(seed, ranks=(1, 2, 3))
    arrays = case.arrays("float64" if seed % 4 else "complex128")
    ours = oracles.from_convgrad(cg, case, *arrays)
    for actual, expected in zip(ours, oracles.from_torch(case, *arrays), strict=True):
        assert_close(actual, expected, 1e-13)


@pytest.mark.parametrize("seed", range(12))
def test_agrees_with_jax(seed):
    case = random_case(seed)
    arrays = case.arrays()
    ours = oracles.from_convgrad(cg, case, *arrays)
    for actual, expected in zip(ours, oracles.from_jax(case, *arrays), strict=True):
        assert_close(actual, expected, 1e-13)


@pytest.mark.parametrize("seed", range(24))
def test_inner_product_identity(seed):
    case = random_case(seed)
    x, weight, _, grad = case.arrays("float64" if seed % 4 else "complex128", integers=True)
    y = cg.conv(x, weight, algorithm="direct", **case.options)
    dx, dw, _ = cg.conv_backward(grad, x, weight, algorithm="direct", **case.options)
    assert np.vdot(y, grad) == np.vdot(x, dx) == np.vdot(weight, dw)


@pytest.mark.parametrize("seed", range(16))
def test_transpose_agrees_with_the_reference(seed):
    case = random_case(seed)
    _, weight, _, x = case.arrays()
    bias = np.arange(case.conv.in_channels)
    options = {**case.options, "output_size": [window.size for window in case.conv.windows]}
    expected = reference.conv_transpose(x, weight, bias, **options)
    assert_close(cg.conv_transpose(x, weight, bias, **options), expected, 1e-13)


@pytest.mark.parametrize("seed", range(12))
def test_transpose_agrees_with_torch(seed):
    case = random_case(seed, ranks=(1, 2, 3), plain=True)
    _, weight, _, x = case.arrays("float64" if seed % 4 else "complex128")
    bias = np.arange(case.conv.in_channels).astype(x.dtype)
    extra = oracles.leftover(case)
    actual = cg.conv_transpose(x, weight, bias, output_padding=extra, **case.options)
    assert_close(actual, oracles.transposed_by_torch(case, x, weight, bias, extra), 1e-13)


def sliced(array):
    return np.repeat(array, 2, axis=-1)[..., ::2]


def reversed_view(array):
    return np.flip(np.flip(array).copy())


def broadcast(array):
    return np.broadcast_to(array[..., :1], array.shape)


def unaligned(array):
    view = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    view[...] = array
    return view


def record_field(array):
    """Return a view whose strides are no multiple of the element size."""
    records = np.zeros(array.shape, [("flag", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


def byte_swapped(array):
    return array.astype(array.dtype.newbyteorder())


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "view",
    [
        sliced,
        reversed_view,
        broadcast,
        np.asfortranarray,
        unaligned,
        record_field,
        byte_swapped,
        read_only,
    ],
)
def test_any_strides(view, seed):
    case = random_case(seed, wide=True)
    arrays = [view(array) for array in case.arrays("float32")]
    originals = [array.copy() for array in arrays]
    assert_matches_reference(case, *arrays)
    for array, original in zip(arrays, originals, strict=True):
        assert_same(array, original)
