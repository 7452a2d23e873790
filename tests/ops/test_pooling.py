"""Pooling and patches against the reference, which is itself checked against PyTorch."""

from contextlib import contextmanager

import numpy as np
import pytest
from cases import lookup
from cpu.fences import fenced_back_end, fenced_copy
from cpu.trials import fold_everything
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import convgrad as cg
from convgrad import nn, reference
from convgrad.autograd import Tensor
from convgrad.cpu.pooling import grid, tiling
from convgrad.cpu.runtime.driver import drive
from convgrad.cpu.runtime.hosts import Guest
from convgrad.cpu.runtime.program import Program
from convgrad.geometry import Kind, Op
from convgrad.geometry.pooling import describe_pooling
from convgrad.jit.threads import borrowing
from convgrad.ops import dense

BOTH = pytest.mark.parametrize("library", [cg, reference], ids=["kernels", "reference"])


def gather(x, indices, layout=None):
    return dense.run(lookup(Kind.GATHER, x.shape, indices.shape, layout), x, indices)


def scatter(values, indices, shape, layout=None):
    return dense.run(lookup(Kind.SCATTER, shape, indices.shape, layout), values, indices)


def same(actual, expected, tolerance=0.0):
    assert actual.dtype == expected.dtype
    assert actual.shape == expected.shape
    assert actual.flags.c_contiguous
    if tolerance:
        assert_allclose(actual.astype(complex), expected.astype(complex), tolerance, tolerance)
    elif actual.dtype.kind in "biu":
        assert_array_equal(actual, expected)
    else:
        assert_array_equal(actual.astype(complex), expected.astype(complex))


def integers(rng, shape, dtype):
    """Few values, so that ties are common and sums are exact."""
    values = rng.integers(-4, 5, shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.integers(-4, 5, shape)
    return values.astype(dtype)


def check_extreme(rng, x, window, name="max_pool", grad_type="f4", **options):
    y, indices = getattr(reference, name)(x, window, return_indices=True, **options)
    found = getattr(cg, name)(x, window, return_indices=True, **options)
    same(found[0], y)
    same(found[1], indices)
    grad = integers(rng, y.shape, grad_type)
    dx = getattr(reference, name + "_grad")(grad, x, window, **options)
    for given in (None, indices):
        same(getattr(cg, name + "_grad")(grad, x, window, indices=given, **options), dx)


def check_average(rng, x, window, tolerance=1e-6, **options):
    y = reference.avg_pool(x, window, **options)
    same(cg.avg_pool(x, window, **options), y, tolerance)
    grad = integers(rng, y.shape, x.dtype)
    dx = reference.avg_pool_grad(grad, x.shape, window, **options)
    same(cg.avg_pool_grad(grad, x.shape, window, **options), dx, tolerance)


def check_patches(rng, x, window, **options):
    columns = reference.im2col(x, window, **options)
    same(cg.im2col(x, window, **options), columns)
    columns = integers(rng, columns.shape[::-1], x.dtype).T
    expected = reference.col2im(columns, x.shape, window, **options)
    same(cg.col2im(columns, x.shape, window, **options), expected)


CASES = [
    ((2, 9, 18, 18), 2, {"stride": 2}),
    ((3, 5, 4, 4), 2, {"stride": 2}),
    ((2, 3, 9, 23), 3, {"stride": 2, "padding": 1}),
    ((2, 7, 9, 11), 3, {"stride": 2, "padding": 1, "layout": "NHWC"}),
    ((3, 13, 5), 3, {"stride": 1, "padding": "same", "layout": "NWC"}),
    ((1, 1, 33001), 3, {"stride": 1, "padding": [(5, -2)], "dilation": 2}),
    ((2, 6, 8, 21), 2, {"stride": 2, "layout": "NHWC"}),
    ((2, 9, 11, 19), 3, {"stride": 2, "padding": 1, "layout": "NHWC"}),
    ((1, 3, 6, 57), 3, {"stride": 3}),
    ((1, 1, 9, 90), (3, 41), {"stride": 1, "padding": "same"}),
    ((9, 1, 7, 7), 7, {"stride": 1}),
    ((5, 2, 4, 2, 3, 6), 2, {"stride": (1, 2, 1, 3), "padding": 1, "layout": "HNWCTD"}),
]


@pytest.mark.parametrize(("shape", "window", "options"), CASES)
def test_every_operation_matches_the_reference(shape, window, options):
    rng = np.random.default_rng(0)
    x = integers(rng, shape, "f4")
    check_average(rng, x, window, **options)
    check_patches(rng, x, window, **options)
    x[rng.random(shape) < 0.05] = np.nan
    check_extreme(rng, x, window, **options)


@pytest.mark.parametrize("seed", range(4))
def test_random_geometry_layout_and_strides(seed):
    rng = np.random.default_rng(seed)
    rank = int(rng.integers(1, 4))
    layout = "".join(rng.permutation(list("NC" + "TDHW"[-rank:])))
    shape = rng.integers(6, 11, rank + 2)
    x = integers(rng, shape * 2 if rank < 3 else shape, "f8")
    if rank < 3:
        x = x[tuple(slice(None, None, rng.choice([-2, 2])) for _ in shape)]
    window = rng.integers(1, 3, rank)
    options = {
        "stride": rng.integers(1, 4, rank),
        "dilation": rng.integers(1, 4, rank),
        "padding": rng.integers(-1, 5, (rank, 2)),
        "layout": layout,
        "ceil_mode": bool(seed % 2),
    }
    check_extreme(rng, x, window, "min_pool", "f8", **options)
    check_average(rng, x, window, 1e-14, count_padding=bool(seed % 3), **options)


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "u8", ">i8", "f2", ">f4", "bfloat16"])
def test_extremes_keep_every_type_exactly(dtype):
    if dtype == "bfloat16":
        dtype = pytest.importorskip("ml_dtypes").bfloat16
    rng = np.random.default_rng(1)
    x = integers(rng, (1, 2, 21), dtype)
    if x.dtype.kind in "iu":
        x[0, 0] += np.iinfo(x.dtype).max - 4  # neighbours that float64 cannot tell apart
    for name in ("max_pool", "min_pool"):
        options = {"padding": 2, "return_indices": True}
        found, expected = (getattr(library, name)(x, 2, **options) for library in (cg, reference))
        same(found[0], expected[0])
        same(found[1], expected[1])


@pytest.mark.parametrize(("dtype", "tolerance"), [("i1", 1e-14), ("f2", 1e-3), ("c8", 1e-6)])
def test_sums_in_other_types(dtype, tolerance):
    rng = np.random.default_rng(2)
    x = integers(rng, (2, 2, 20), dtype)
    check_average(rng, x, 3, tolerance, stride=1)
    check_patches(rng, x, 3)
    check_extreme(rng, x.real, 3, grad_type=dtype, stride=1)


def test_positions_past_32_bits(tmp_path):
    x = np.memmap(tmp_path / "sparse", "u1", "w+", shape=(1, 1, 2**31 + 2))
    x[0, 0, -1] = 7
    y, indices = cg.max_pool(x, 2, stride=2**30, return_indices=True)
    assert (y.tolist(), indices.tolist()) == ([[[0, 0, 7]]], [[[0, 2**30, 2**31 + 1]]])


def test_long_sums_do_not_stall():
    ones = np.ones((3, 1, 200_000), "f2")
    dx = cg.col2im(np.broadcast_to(np.float16(1), (1, 2100, 2100)), (1, 1, 4199), 2100)
    assert dx[0, 0, 2099] == 2100  # a float16 running sum stops at 2048
    dx = scatter(ones[..., :4096], np.zeros((3, 1, 4096), int), ones.shape)
    assert_array_equal(dx[:, 0, :2], [[4096, 0]] * 3)
    tenths = np.full((1, 1, 1_000_000), 0.1, "f4")
    assert cg.avg_pool(tenths, 1_000_000) == tenths[0, 0, 0]


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("ceil_mode", [False, True])
def test_the_reference_matches_pytorch(rank, ceil_mode):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(rank)
    for size, window, stride, padding in [(8, 3, 2, 1), (5, 2, 2, 1), (7, 4, 3, 0), (6, 3, 1, 1)]:
        x = integers(rng, (2, 2) + (size,) * rank, "f8")
        options = {"stride": stride, "padding": padding, "ceil_mode": ceil_mode}
        tensor = torch.tensor(x, requires_grad=True)
        pool = getattr(torch.nn.functional, f"max_pool{rank}d")
        y, indices = pool(tensor, window, return_indices=True, **options)
        grad = rng.standard_normal(y.shape)
        (dx,) = torch.autograd.grad(y, tensor, torch.tensor(grad))
        found = reference.max_pool(x, window, return_indices=True, **options)
        same(found[0], y.detach().numpy())
        same(found[1], indices.numpy())
        same(reference.max_pool_grad(grad, x, window, **options), dx.numpy(), 1e-14)
        for counted in (False, True):
            pool = getattr(torch.nn.functional, f"avg_pool{rank}d")
            y = pool(tensor, window, count_include_pad=counted, **options)
            (dx,) = torch.autograd.grad(y, tensor, torch.tensor(grad))
            ours = {"count_padding": counted, **options}
            same(reference.avg_pool(x, window, **ours), y.detach().numpy(), 1e-14)
            same(reference.avg_pool_grad(grad, x.shape, window, **ours), dx.numpy(), 1e-14)


def test_reference_patches_match_pytorch():
    torch = pytest.importorskip("torch")
    x = integers(np.random.default_rng(3), (2, 3, 7, 9), "f8")
    options = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}
    columns = torch.nn.functional.unfold(torch.tensor(x), (2, 3), **options)
    same(reference.im2col(x, (2, 3), **options), columns.numpy())
    folded = torch.nn.functional.fold(columns, (7, 9), (2, 3), **options)
    same(reference.col2im(columns.numpy(), x.shape, (2, 3), **options), folded.numpy())


@BOTH
def test_ceil_mode_does_not_count_the_overhang(library):
    options = {"ceil_mode": True, "count_padding": True}
    assert library.avg_pool([[[1.0, 2, 3, 4, 5]]], 2, **options).tolist() == [[[1.5, 3.5, 5]]]
    dx = library.avg_pool_grad(np.ones((1, 1, 3)), (1, 1, 5), 2, **options)
    assert dx.tolist() == [[[0.5, 0.5, 0.5, 0.5, 1]]]


@BOTH
def test_a_dilated_window_can_miss_the_input(library):
    x, options = np.ones((1, 1, 2)), {"padding": 1, "dilation": 3}
    y, indices = library.max_pool(x, 2, return_indices=True, **options)
    assert (y.tolist(), indices.tolist()) == ([[[-np.inf]]], [[[-1]]])
    assert library.min_pool(x, 2, **options) == np.inf
    assert library.avg_pool(x, 2, **options) == 0
    for given in (None, indices):
        assert not library.max_pool_grad([[[1.0]]], x, 2, indices=given, **options).any()


@BOTH
@pytest.mark.parametrize(
    ("x", "best", "winner"),
    [
        ([[-np.inf, -np.inf], [-np.inf, -np.inf]], -np.inf, 0),
        ([[0, np.nan, 1]], np.nan, 1),
        ([[np.nan, 9], [np.nan, 0]], np.nan, 0),
        ([[1.0, 2], [2, 2]], 2, 1),
    ],
)
def test_the_first_winner_gets_the_gradient(library, x, best, winner):
    x = np.array(x)
    for layout, image in (("NCHW", x[None, None]), ("NHWC", x[None, ..., None])):
        y = library.max_pool(image, x.shape, layout=layout)
        assert_array_equal(y.ravel(), [best])
        dx = library.max_pool_grad(np.full_like(y, np.inf), image, x.shape, layout=layout)
        assert_array_equal(dx.ravel(), np.where(np.arange(x.size) == winner, np.inf, 0))


@pytest.mark.parametrize("shape", [(0, 2, 4), (2, 0, 4), (2, 2, 0)])
def test_empty_inputs(shape):
    rng, x = np.random.default_rng(4), np.zeros(shape, "f4")
    check_extreme(rng, x, 2, padding=1)
    check_average(rng, x, 2, padding=1)
    check_patches(rng, x, 2, padding=1)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_same_bits_for_any_thread_count(layout):
    rng = np.random.default_rng(5)
    x = rng.standard_normal((3, 40, 61, 67), "f4")
    options = {"stride": 2, "padding": 1, "layout": layout}
    grad = cg.avg_pool(x, 3, **options)
    expected = reference.avg_pool_grad(grad, x.shape, 3, **options)
    before, results = cg.get_num_threads(), []
    try:
        for threads in (1, 3):
            cg.set_num_threads(threads)
            check_extreme(rng, x, 3, **options)
            results.append(cg.avg_pool_grad(grad, x.shape, 3, **options))
    finally:
        cg.set_num_threads(before)
    same(results[0], results[1])
    same(results[0], expected, 1e-6)


@pytest.mark.parametrize("layout", ["NCHW", "HNWC"])
def test_gather_and_scatter_are_adjoint(layout):
    rng = np.random.default_rng(6)
    order = ["NCHW".index(letter) for letter in layout]
    x, values = integers(rng, (2, 3, 4, 5), "f8"), integers(rng, (2, 3, 6, 2), "f8")
    indices = rng.integers(-1, 20, values.shape, "i4")
    picked = np.take_along_axis(x.reshape(2, 3, 20), indices.reshape(2, 3, 12), 2)
    expected = np.where(indices < 0, 0, picked.reshape(values.shape))
    x, values, indices, expected = (
        a.transpose(order).copy() for a in (x, values, indices, expected)
    )
    same(gather(x, indices, layout), expected)
    assert (scatter(values, indices, x.shape, layout) * x).sum() == (expected * values).sum()


@pytest.mark.parametrize("index", [4, -2, 2**62, np.uint64(2**64 - 1)])
def test_indices_out_of_range_are_refused(index):
    x, indices = np.ones((1, 1, 4)), np.full((1, 1, 2), index)
    for call in (
        lambda: gather(x, indices),
        lambda: cg.max_pool_grad(np.ones((1, 1, 2)), x, 2, indices=indices),
        lambda: reference.max_pool_grad(np.ones((1, 1, 2)), x, 2, indices=indices),
    ):
        with pytest.raises(ValueError, match=f"4 cells.*one is {index}"):
            call()


@BOTH
def test_bad_arguments_are_named(library):
    x, y = np.ones((1, 1, 4)), np.ones((1, 1, 2))
    for error, message, call in [
        (ValueError, "window must be at least 1", lambda: library.max_pool(x, 0)),
        (ValueError, "stride must be at least 1", lambda: library.avg_pool(x, 2, stride=0)),
        (ValueError, "dilation must be at least 1", lambda: library.im2col(x, 2, dilation=0)),
        (ValueError, "spans 5.*spans 4", lambda: library.min_pool(x, 3, dilation=2)),
        (TypeError, "window takes integers", lambda: library.max_pool(x, 2.0)),
        (TypeError, "ceil_mode", lambda: library.max_pool(x, 2, ceil_mode="no")),
        (TypeError, "no order", lambda: library.max_pool(x * 1j, 2)),
        (ValueError, r"grad.*\(1, 1, 2\)", lambda: library.avg_pool_grad(x, x.shape, 2)),
        (ValueError, r"columns.*\(1, 2, 3\)", lambda: library.col2im(x, x.shape, 2)),
        (TypeError, "hold integers", lambda: library.max_pool_grad(y, x, 2, indices=y)),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_indices_may_point_outside_their_windows(layout):
    rng = np.random.default_rng(7)
    x, grad = np.empty((2, 8, 8, 8), "f4"), integers(rng, (2, 8, 8, 8), "f4")
    grad = cg.max_pool(grad, 2, layout=layout)
    options = {"indices": rng.integers(-1, 64, grad.shape), "layout": layout}
    same(cg.max_pool_grad(grad, x, 2, **options), reference.max_pool_grad(grad, x, 2, **options))


def test_windows_and_strides_far_larger_than_the_input():
    x = np.arange(6.0).reshape(1, 2, 3)
    options = {"stride": 2**40, "padding": "same"}
    assert cg.max_pool(x, 2**40, **options).ravel().tolist() == [2, 5]
    assert cg.avg_pool(x, 2**40, **options).ravel().tolist() == [1, 4]
    dx = cg.max_pool_grad(np.ones((1, 2, 1)), x, 2**40, **options)
    assert dx.ravel().tolist() == [0, 0, 1, 0, 0, 1]


@pytest.mark.parametrize("window", [(3, 3), (4, 4), (1, 2), (5,), (3, 3, 3)])
def test_small_fixed_windows_are_unrolled(monkeypatch, window):
    unrolled, link = set(), Program.link

    def noted(program, kernel, **options):
        if kernel is not drive:
            unrolled.add(options["lanes"].taps[2:])
        return link(program, kernel, **options)

    monkeypatch.setattr(Program, "link", noted)
    with Guest().hosting():
        cg.max_pool(np.ones((1, 2, *[24] * len(window)), "f4"), window)
    assert unrolled == {window}


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("name", ["AdaptiveAvgPool", "AdaptiveMaxPool"])
def test_uneven_windows_match_pytorch_inside_fences(name, at_end):
    torch, rng = pytest.importorskip("torch"), np.random.default_rng(at_end)
    for rank, dtype in [(1, "f4"), (2, "f4"), (2, "f8"), (3, "f4")] * 12:
        sizes, counts = (rng.integers(1, most, rank).tolist() for most in (120 // rank, 12))
        values = rng.integers(-3, 4, (2, 3, *sizes)).astype(dtype)  # with ties
        values.flat[rng.integers(values.size, size=2)] = np.nan, -np.inf
        theirs = torch.tensor(values, requires_grad=True)
        expected = getattr(torch.nn, f"{name}{rank}d")(counts)(theirs)
        grad = rng.standard_normal(expected.shape).astype(dtype)
        expected.backward(torch.tensor(grad))
        with fenced_back_end(at_end):
            x = Tensor(fenced_copy(values, at_end), requires_grad=True)
            (y := getattr(nn, f"{name}{rank}d")(counts)(x)).backward(grad)
            assert_allclose(y.numpy(), expected.detach(), 1e-5, 1e-6)
            assert_allclose(np.asarray(x.grad), theirs.grad, 1e-5, 1e-6)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_uneven_means_of_infinite_and_huge_cells(dtype):
    x = np.array([[1, np.inf, 1, 1, 1], [5e4] * 5], dtype)
    y = nn.AdaptiveAvgPool1d(3)(x).numpy()
    assert y.dtype == dtype
    assert_allclose(y, [[np.inf, np.inf, 1], x[1, :3]])


def test_adaptive_pooling_shares_a_few_kernels_among_all_sizes(monkeypatch):
    kernels, link = set(), Program.link

    def counted(program, kernel, **options):
        if kernel is not drive:
            kernels.add(kernel.address(**options))
        return link(program, kernel, **options)

    monkeypatch.setattr(Program, "link", counted)
    for layer in (nn.AdaptiveAvgPool2d(7), nn.AdaptiveAvgPool2d(1), nn.AdaptiveMaxPool2d(7)):
        kernels.clear()
        with Guest().hosting():  # it starts with no programs
            for size in range(8, 108):
                x = Tensor(np.ones((2, 8, size, size + size % 5), "f4"), requires_grad=True)
                (y := layer(x)).sum().backward()
                assert_allclose(np.asarray(x.grad).sum(dtype=float), y.size, 1e-5)
        assert 2 <= len(kernels) <= 10, layer


@pytest.mark.parametrize("layout", ["NCHW", "NHWC", "HNWC"])
@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_small_boxes_and_blocks_with_ragged_ends(monkeypatch, layout, dtype):
    monkeypatch.setattr(tiling, "_BOX_TAPS", 150)
    monkeypatch.setattr(grid, "_WIDE_BYTES", 9 * 4 * 5 * 37)
    rng = np.random.default_rng(8)
    options = {"stride": 2, "padding": 1, "layout": layout}
    with Guest().hosting():
        for width in (33, 37, 49):
            x = integers(rng, [{"N": 2, "C": 19, "H": 5, "W": width}[a] for a in layout], dtype)
            check_average(rng, x, 3, 1e-3 if dtype == "f2" else 1e-6, **options)


def test_a_gradient_may_have_any_stride_along_an_axis_of_length_one():
    grad, shape = np.ones((2, 3, 2, 1), "f4"), (2, 3, 5, 1)
    dx = np.lib.stride_tricks.as_strided(np.full(shape, np.nan, "f4"), shape, (60, 20, 4, 0))
    dense.fill(Op(Kind.AVERAGE_GRAD, describe_pooling(shape, (2, 1))), grad, dx)
    assert_array_equal(dx, reference.avg_pool_grad(grad, shape, (2, 1)))


def test_the_strides_of_x_change_no_bit_of_its_gradient():
    rng = np.random.default_rng(9)
    x, grad = rng.standard_normal((2, 2, 8, 19, 19), "f4")
    last = np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)
    same(*(cg.max_pool_grad(grad, each, 3, stride=1, padding=1) for each in (x, last)))


@contextmanager
def folded_in_small_boxes():
    with fenced_back_end(True), pytest.MonkeyPatch.context() as patch:
        fold_everything(patch)
        yield


@pytest.mark.parametrize("layout", ["NCW", "NWC", "NCHW", "NHWC", "HNWC", "NCDHW"])
def test_folded_windows_of_random_geometry(layout):
    rank = len(layout) - 2
    rng, longest = np.random.default_rng(rank), (300, 50, 14)[rank - 1]
    for _ in range(12):
        sizes = {"N": rng.integers(1, 3), "C": rng.choice([1, 3, 5, 18])}
        shape = [sizes.get(letter, rng.integers(longest // 2, longest)) for letter in layout]
        window = rng.integers(1, longest // 4 + 1, rank)
        options = {
            "stride": rng.choice([1, 1, 2, 3], rank),
            "dilation": rng.choice([1, 1, 2], rank),
            "padding": rng.integers(-2, 4, (rank, 2)) + np.array([longest // 3, 0]),
            "layout": layout,
            "ceil_mode": bool(rng.integers(2)),
        }
        x = integers(rng, shape, "f4")
        with folded_in_small_boxes():
            check_average(rng, x, window, count_padding=bool(rng.integers(2)), **options)
            x[rng.random(shape) < 0.002] = np.nan
            x[x < rng.choice([-9, 4, 9])] = -np.inf
            check_extreme(rng, x, window, **options)


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "u8", "f2", ">f8"])
def test_wide_extremes_keep_every_type_exactly(dtype):
    rng = np.random.default_rng(10)
    x, options = integers(rng, (1, 2, 150), dtype), {"stride": 1, "padding": 21}
    for name in ("max_pool", "min_pool"):
        same(*(getattr(library, name)(x, 19, **options) for library in (cg, reference)))
    check_extreme(rng, x, 19, "min_pool", "f2" if dtype == "f2" else "c8", **options)


@pytest.mark.parametrize(("dtype", "tolerance"), [("u1", 1e-14), ("f2", 1e-3), ("c8", 1e-6)])
def test_wide_averages_in_other_types(dtype, tolerance):
    rng = np.random.default_rng(11)
    check_average(rng, integers(rng, (2, 2, 200), dtype), 37, tolerance, stride=1, padding=40)


@pytest.mark.parametrize("outlier", [1e30, np.inf, np.nan])
def test_a_cell_reaches_only_the_wide_averages_that_hold_it(outlier):
    x, reached = np.zeros((1, 1, 300, 700), "f4"), np.zeros((1, 1, 300, 700), bool)
    x[..., 100, 200], reached[..., 50:151, 150:251] = outlier, True
    options = {"stride": 1, "padding": "same"}
    assert_array_equal(cg.avg_pool(x, 101, **options) != 0, reached)
    assert_array_equal(cg.avg_pool_grad(x, x.shape, 101, **options) != 0, reached)


@pytest.mark.parametrize(
    ("window", "options"), [(101, {}), (3, {"dilation": 900}), (31, {"layout": "NHWC"})]
)
@pytest.mark.parametrize("kind", [Kind.AVERAGE, Kind.EXTREME])
def test_scratch_does_not_grow_with_the_image(kind, window, options):
    shape = (1, 2000, 2000, 16) if "layout" in options else (1, 1, 4000, 4000)
    op = Op(kind, describe_pooling(shape, window, 1, "same", **options))
    arrays = [each and np.empty(each, "f4") for each in (shape, *op.shapes)]
    with borrowing(1):
        (ready,) = dense.plan(op, *arrays)._ready.values()
    assert ready.scratch_bytes <= 2 << 20


def test_very_wide_windows_match_scipy():
    """Tap by tap, these would take hours."""
    x = np.random.default_rng(12).random((1, 1, 1500, 1500), "f4")
    options, window = {"stride": 1, "padding": "same"}, (1, 1, 701, 701)
    y, indices = cg.max_pool(x, 701, return_indices=True, **options)
    same(y, ndimage.maximum_filter(x, window, mode="constant"))
    same(y, x.ravel()[indices])
    counts = np.bincount(indices.ravel(), minlength=x.size).reshape(x.shape)
    same(cg.max_pool_grad(np.ones_like(x), x, 701, **options), counts.astype("f4"))
    means = ndimage.uniform_filter(x.astype("f8"), window, mode="constant")
    assert_allclose(cg.avg_pool(x, 701, count_padding=True, **options), means, 1e-6)
    assert_allclose(cg.avg_pool_grad(x, x.shape, 701, count_padding=True, **options), means, 1e-6)
    assert (cg.max_pool(x, 2**40, **options) == x.max()).all()
