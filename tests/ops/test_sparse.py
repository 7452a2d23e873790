"""Sparse operands against the reference on their dense form, by both routes."""

import tracemalloc

import numpy as np
import pytest
from cases import random_case
from scipy.sparse import coo_array, csr_array

import convgrad as cg
from convgrad import reference
from convgrad.cpu.runtime.hosts import Guest
from convgrad.cpu.runtime.program import Program
from convgrad.cpu.sparse import passes, scheme, tiles
from convgrad.geometry import MODES, describe
from convgrad.ops import sparse

ROUTES = ["entries", "bands", "dense", "examples", "rows", "small"]


@pytest.fixture(params=ROUTES)
def route(request, monkeypatch):
    """Force a route, with pieces so small that little arrays have many of them."""
    name = request.param
    monkeypatch.setattr(passes, "by_entries", lambda *_: name in ("entries", "bands"))
    if name != "small":
        monkeypatch.setattr(sparse, "_FEW_PRODUCTS", -1)
    if name == "bands":
        monkeypatch.setattr(scheme, "_BAND_BYTES", 1)
        monkeypatch.setattr(scheme, "_SHORTEST_SUM", 1)
    monkeypatch.setattr(tiles, "TILE_BYTES", {"examples": 4000, "rows": 100}.get(name, 1 << 24))
    scheme.scheme_for.cache_clear()
    yield name
    scheme.scheme_for.cache_clear()


def integers(rng, shape, dtype):
    values = rng.integers(-3, 4, shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.integers(-3, 4, shape)
    return values.astype(dtype)


def scattered(rng, shape, density=0.3, dtype=np.float64):
    """Unsorted entries, some in the same place."""
    count = int(np.prod(shape) * density)
    coords = tuple(rng.integers(0, max(size, 1), count) for size in shape)
    return coo_array((integers(rng, count, dtype), coords), shape=shape)


def same(actual, expected):
    assert type(actual) is np.ndarray
    assert actual.flags.c_contiguous
    np.testing.assert_array_equal(actual, expected, strict=True)


def check_passes(x, weight, grad, **options):
    dense_x, dense_grad = x.toarray(), grad.toarray()
    options["algorithm"] = "direct"
    plain = {name: value for name, value in options.items() if name != "algorithm"}
    y = reference.conv(dense_x, weight, **plain)
    same(cg.conv(x, weight, **options), y)
    dx = reference.conv_grad_input(dense_grad, weight, x.shape, **plain)
    same(cg.conv_grad_input(grad, weight, x.shape, **options), dx)
    dw = reference.conv_grad_weight(dense_grad, dense_x, weight.shape, **plain)
    for pair in ((grad, dense_x), (dense_grad, x), (grad, x)):
        same(cg.conv_grad_weight(*pair, weight.shape, **options), dw)


CASES = [
    ((3, 9, 7, 6), (19, 9, 3, 2), {"padding": 1}),
    ((2, 9, 8, 4), (3, 3, 2, 6), {"layout": "NHWC", "groups": 2, "stride": 2, "padding": "same"}),
    (
        (2, 2, 11),
        (128, 2, 3),
        {"stride": 2, "dilation": 3, "input_dilation": 2, "padding": [(-2, 9)]},
    ),
    ((5, 6, 2, 3), (4, 2, 2, 3), {"layout": "WHCN", "padding": [(2, -1), (0, 3)]}),
    ((1, 3, 4, 3, 3, 2), (3, 1, 2, 2, 1, 2), {"groups": 3, "padding": "causal"}),
    *(
        ((2, 2, size), (3, 2, 3), {"padding": [pads], "padding_mode": mode, "stride": 2})
        for mode in MODES[1:]
        for size, pads in ((1, (2, 3)), (4, (11, 9)), (23, (-2, 3)), (23, (4, -3)))
    ),
]


@pytest.mark.parametrize(("input_shape", "weight_shape", "options"), CASES)
def test_every_pass_is_exact(route, input_shape, weight_shape, options):
    rng = np.random.default_rng(0)
    output_shape = describe(input_shape, weight_shape, **options).output_shape
    x, grad = scattered(rng, input_shape, 0.8), scattered(rng, output_shape)
    check_passes(x, integers(rng, weight_shape, np.float64), grad, **options)


@pytest.mark.parametrize("seed", range(4))
def test_random_options(route, seed):
    case, rng = random_case(seed, wide=seed % 2 == 1), np.random.default_rng(seed)
    x, grad = (scattered(rng, s, 0.3, "f4") for s in (case.input_shape, case.conv.output_shape))
    check_passes(x, integers(rng, case.weight_shape, "f4"), grad, **case.options)


@pytest.mark.parametrize(
    ("data", "weight"),
    [("f4", "f4"), ("c8", "c8"), ("f8", "c16"), ("c16", "i2"), ("i1", "f2"), ("?", "f4")],
)
def test_types(route, data, weight):
    rng = np.random.default_rng(1)
    x, grad = scattered(rng, (3, 9, 12), dtype=data), scattered(rng, (3, 10, 10), dtype=data)
    check_passes(x, integers(rng, (10, 9, 3), weight), grad)


def test_the_other_functions(route):
    rng = np.random.default_rng(2)
    x, grad = scattered(rng, (5, 9, 12)), scattered(rng, (5, 10, 10))
    x.sum_duplicates()  # in order, unlike grad
    dense_x, dense_grad = x.toarray(), grad.toarray()
    weight, bias = integers(rng, (10, 9, 3), float), integers(rng, 10, float)
    direct = {"algorithm": "direct"}
    out = np.full(grad.shape, np.nan)
    assert cg.conv(x, weight, bias, out=out, **direct) is out
    same(out, reference.conv(dense_x, weight, bias))
    same(
        cg.conv_transpose(grad, weight, bias[:9], stride=2, output_padding=1, **direct),
        reference.conv_transpose(dense_grad, weight, bias[:9], stride=2, output_padding=1),
    )
    each = np.stack(
        [reference.conv_grad_weight(dense_grad[[n]], dense_x[[n]], weight.shape) for n in range(5)]
    )
    expected = reference.conv_backward(dense_grad, dense_x, weight)
    same(cg.conv_grad_bias(grad), expected.bias)
    for pair in ((grad, dense_x), (dense_grad[::-1].copy()[::-1].astype(">f4"), x), (grad, x)):
        same(cg.conv_grad_weight(*pair, weight.shape, per_example=True, **direct), each)
        norms = cg.conv_grad_weight_norms(*pair, weight.shape, **direct)
        np.testing.assert_allclose(norms, np.linalg.norm(each.reshape(5, -1), axis=1), rtol=1e-14)
    for pair in ((grad, dense_x), (dense_grad, x), (grad, x)):
        for actual, wanted in zip(cg.conv_backward(*pair, weight, **direct), expected, strict=True):
            same(actual, wanted)
        assert cg.conv_backward(*pair, weight, wrt="bias")[:2] == (None, None)


@pytest.mark.parametrize("index", ["i1", "u2", "i4", ">i4", "i8", "u8"])
def test_index_types(route, index):
    rng = np.random.default_rng(3)
    x, weight = scattered(rng, (3, 9, 12)), integers(rng, (10, 9, 3), float)
    expected = reference.conv(x.toarray(), weight)
    x.coords = tuple(np.repeat(c.astype(index), 2)[::2] for c in x.coords)
    same(cg.conv(x, weight, algorithm="direct"), expected)


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("bad", [-1, 12, 2**40, -(2**63)])
def test_changed_coordinates_are_refused(route, axis, bad):
    x = scattered(np.random.default_rng(4), (12, 12, 12))
    x.sum_duplicates()
    x.coords = tuple(c.astype(np.int64) for c in x.coords)
    x.coords[axis][(-1, 100, 200)[axis]] = bad
    ones, out = np.ones((12, 12, 12)), np.full((12, 12, 1), 7.0)
    for call in (
        lambda: cg.conv(x, ones, out=out),
        lambda: cg.conv(ones, x),
        lambda: cg.conv_grad_weight(out, x, ones.shape),
        lambda: cg.conv_grad_bias(x),
    ):
        with pytest.raises(ValueError, match=f"index {bad} along an axis of length 12"):
            call()
    assert (out == 7).all()


def test_bad_calls():
    x, weight = coo_array(np.ones((1, 1, 4))), np.ones((1, 1, 1))
    with pytest.raises(ValueError, match="3 to 6 axes"):
        cg.conv(csr_array(np.eye(3)), weight)
    with pytest.raises(ValueError, match="overlap"):
        cg.conv(x, weight, out=x.data.reshape(x.shape))
    with pytest.raises(TypeError, match="out cannot be"):
        cg.conv(x, weight, out=x)
    with pytest.raises(ValueError, match="algorithm must be"):
        cg.conv(x, weight, algorithm="best")
    with pytest.raises(ValueError, match="output's shape"):
        cg.conv_grad_weight(x, x, (1, 1, 2))
    with pytest.raises(TypeError, match="strides"):
        cg.conv(x, weight, strides=2)
    with pytest.raises(TypeError, match="weight"):
        cg.conv(x)
    x.data = x.data[:2]
    with pytest.raises(ValueError, match="coordinate arrays"):
        cg.conv(x, weight)


def test_narrow_entries_in_one_place_do_not_overflow(route):
    x = coo_array((np.int8([100, 100]), ([0, 0],) * 3), shape=(1, 1, 1))
    assert cg.conv(x, np.ones((1, 1, 1))) == 200


def test_sparse_weight_and_bias():
    rng = np.random.default_rng(5)
    x, weight, bias = scattered(rng, (3, 9, 12)), scattered(rng, (10, 9, 3)), scattered(rng, (10,))
    expected = reference.conv(x.toarray(), weight.toarray(), bias.toarray())
    for data in (x, x.toarray()):
        same(cg.conv(data, weight, bias, algorithm="direct"), expected)


@pytest.mark.parametrize("shape", [(0, 9, 12), (3, 0, 12), (3, 9, 12)])
def test_no_entries(route, shape):
    weight = np.ones((10, shape[1], 3))
    check_passes(coo_array(shape), weight, coo_array((shape[0], 10, 10)))


def test_threads_change_no_bit_and_long_sums_stay_accurate(monkeypatch):
    monkeypatch.setattr(passes, "by_entries", lambda *_: True)
    rng = np.random.default_rng(6)
    x = scattered(rng, (8, 1, 200_000), 1.0, np.float32)
    x.data = rng.standard_normal(x.nnz, np.float32)
    weight = rng.standard_normal((2, 1, 3), np.float32)
    before, results = cg.get_num_threads(), []
    try:
        for threads in (1, 3):
            cg.set_num_threads(threads)
            y = cg.conv(x, weight)
            results.append((y, cg.conv_grad_weight(y, x, weight.shape)))
    finally:
        cg.set_num_threads(before)
    for first, second in zip(*results, strict=True):
        same(first, second)
    exact = reference.conv_grad_weight(y.astype(float), x.toarray(), weight.shape)
    assert np.linalg.norm(results[0][1] - exact) < 1e-5 * np.linalg.norm(exact)


def test_arrays_too_large_to_write_out():
    shape = (2, 1, 100_000, 100_000)
    x = coo_array(([2.0, 3.0], ([1, 1], [0, 0], [70_000, 70_001], [99_999, 99_998])), shape=shape)
    tracemalloc.start()
    dw = cg.conv_grad_weight(x, x, (1, 1, 3, 3), padding=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    same(dw[0, 0], np.array([[0.0, 0, 6], [0, 13, 0], [6, 0, 0]]))
    assert peak < 64 << 20


@pytest.mark.parametrize("route", ["bands"], indirect=True)
def test_a_chunk_of_very_many_bands(route, monkeypatch):
    monkeypatch.setattr(scheme, "_MOST_CHUNKS", 1)
    rng = np.random.default_rng(7)
    x, grad = scattered(rng, (2, 2, 700)), scattered(rng, (2, 3, 698))
    check_passes(x, integers(rng, (3, 2, 3), float), grad)


def test_new_sizes_and_counts_write_few_programs(monkeypatch):
    written, finish = [], Program.finish
    monkeypatch.setattr(Program, "finish", lambda program: written.append(1) or finish(program))
    rng = np.random.default_rng(8)
    weight = integers(rng, (64, 32, 3, 3), "f4")
    with Guest().hosting():
        for side in range(100, 120):
            x = scattered(rng, (1, 32, side, side), 1e-3, "f4")
            cg.conv(x, weight)
    assert 3 <= len(written) <= 6  # the sort, the products, and the dense route's estimate
