"""Dask arrays in random chunks give what the plain NumPy definition gives."""

import os
import subprocess
import sys

import dask
import dask.array as da
import numpy as np
import pytest
from cases import assert_close, assert_same, random_array, random_case

import convgrad as cg
from convgrad import reference
from convgrad.dask import blocks


@pytest.fixture(autouse=True)
def one_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


def chunked(rng, array):
    """Cut a few axes at random places, which leaves ragged, tiny and empty chunks."""
    cuts = [[] for _ in array.shape]
    for axis in rng.integers(array.ndim, size=4):
        cuts[axis].append(rng.integers(array.shape[axis] + 1))
    chunks = [np.diff([0, *sorted(c), n]).tolist() for c, n in zip(cuts, array.shape, strict=True)]
    return da.from_array(array, tuple(map(tuple, chunks)))


def check(rng, name, *args, tolerance=1e-12, **options):
    lazy = [chunked(rng, a) if isinstance(a, np.ndarray) else a for a in args]
    results = getattr(cg, name)(*lazy, **options)
    expected = getattr(reference, name)(*args, **dask.compute(options)[0])
    if not isinstance(results, tuple):
        results, expected = (results,), (expected,)
    for result, value, wanted in zip(results, dask.compute(*results), expected, strict=True):
        assert isinstance(result, da.Array)
        assert (result.shape, result.dtype, value.dtype) == (wanted.shape, *[wanted.dtype] * 2)
        finite = np.isfinite(wanted)
        assert_same(value[~finite], wanted[~finite])
        assert_close(value[finite], wanted[finite], tolerance)


def check_convolution(case, dtype="float64", tolerance=1e-12):
    rng = np.random.default_rng(case.seed)
    x, weight, bias, grad = case.arrays(dtype)
    options = {**case.options, "tolerance": tolerance}
    check(rng, "conv", x, weight, bias, **options)
    check(rng, "conv_backward", grad, x, weight, **options)
    if case.seed % 3 == 0:
        check(rng, "conv_grad_input", grad, weight, x.shape, **options)
        check(rng, "conv_grad_weight", grad, x, weight.shape, per_example=True, **options)
    elif case.seed % 3 == 1:
        check(rng, "conv_grad_weight_norms", grad, x, weight.shape, **options)
    else:
        bias = random_array(rng, (case.conv.in_channels,), dtype)
        size = [window.size for window in case.conv.windows]
        check(rng, "conv_transpose", grad, weight, bias, output_size=size, **options)


@pytest.mark.parametrize("seed", range(18))
def test_convolution(seed):
    check_convolution(random_case(seed, ranks=(1, 1, 2, 2, 3)))


@pytest.mark.parametrize(("dtype", "tolerance"), [("complex128", 1e-12), ("float16", 1e-3)])
@pytest.mark.parametrize("seed", range(3))
def test_other_types(seed, dtype, tolerance):
    check_convolution(random_case(seed, ranks=(1,)), dtype, tolerance)


@pytest.mark.parametrize("mode", ["zeros", "circular", "reflect", "symmetric", "replicate"])
def test_single_cells_under_padding_wider_than_the_input(mode):
    rng = np.random.default_rng(0)
    x, weight, grad = (random_array(rng, (1, 1, n), integers=True) for n in (4, 5, 19))
    options = {"padding": [(9, 10)], "padding_mode": mode, "algorithm": "direct"}
    lazy = da.from_array(grad, 1), da.from_array(x, 1), weight
    results = dask.compute(*cg.conv_backward(*lazy, **options))
    for result, wanted in zip(
        results, reference.conv_backward(grad, x, weight, **options), strict=True
    ):
        assert_same(result, wanted)


@pytest.mark.parametrize("seed", range(12))
def test_pooling_and_patches(seed):
    rng = np.random.default_rng(seed)
    rank = 1 + seed % 2
    x = random_array(rng, (2, 3, *rng.integers(7, 12, rank)), integers=True)  # many ties
    layout = "NC" + "HW"[-rank:]
    if seed % 3 == 0:
        x, layout = np.moveaxis(x, 1, -1), f"N{layout[2:]}C"
    window, stride, dilation = (rng.integers(1, top, rank).tolist() for top in (4, 4, 3))
    padding = [tuple(pair) for pair in rng.integers(-1, 5, (rank, 2)).tolist()]
    patches = {"stride": stride, "dilation": dilation, "padding": padding, "layout": layout}
    pool = {**patches, "ceil_mode": bool(rng.integers(2))}
    average = {**pool, "count_padding": bool(rng.integers(2))}
    extreme = "max_pool" if rng.integers(2) else "min_pool"

    y, indices = getattr(reference, extreme)(x, window, return_indices=True, **pool)
    grad = random_array(rng, y.shape)
    check(rng, extreme, x, window, **pool)
    check(rng, extreme, x, window, return_indices=True, **pool)
    check(rng, f"{extreme}_grad", grad, x, window, **pool)
    check(rng, f"{extreme}_grad", grad, x, window, indices=chunked(rng, indices), **pool)
    check(rng, "avg_pool", x, window, **average)
    check(rng, "avg_pool_grad", grad, x.shape, window, **average)
    check(rng, "im2col", x, window, **patches)
    check(rng, "col2im", reference.im2col(x, window, **patches), x.shape, window, **patches)


def test_empty_batch():
    rng = np.random.default_rng(0)
    x, weight, grad = np.ones((0, 2, 6)), np.ones((3, 2, 3)), np.ones((0, 3, 4))
    check(rng, "conv", x, weight)
    check(rng, "conv_backward", grad, x, weight)


def test_same_padding_keeps_the_chunks_and_calls_do_not_share_keys():
    x = da.from_array(np.arange(12.0)[None, None], (1, 1, (5, 3, 4)))
    weight = np.ones((1, 1, 3))
    modes = "zeros", "circular"
    lazy = [cg.conv(x, weight, padding="same", padding_mode=mode) for mode in modes]
    assert lazy[0].chunks == x.chunks
    assert [y[0, 0, 0] for y in dask.compute(*lazy)] == [1, 12]


def test_a_chunk_of_the_result_reads_only_its_neighbours():
    seen = []

    def load(block, block_id=None):
        seen.append(block_id[2])
        return block

    x = da.ones((1, 1, 80), chunks=10).map_blocks(load, meta=np.empty((0, 0, 0)))
    y = cg.conv(x, np.ones((1, 1, 3)), padding="same")
    assert not seen
    y.blocks[0, 0, 4].compute()
    assert sorted(seen) == [3, 4, 5]


@pytest.mark.parametrize("mode", ["zeros", "circular"])
def test_chunks_of_one_array_are_read_in_place_with_the_same_bits(monkeypatch, mode):
    rng = np.random.default_rng(0)
    x, weight = (random_array(rng, s, "float32") for s in [(1, 8, 36, 24), (8, 8, 3, 3)])
    views, copied, run = da.from_array(x, (1, 8, 12, 12)), [], blocks.run

    def spy(function, tile, *others):
        copied.append(tile.flags.owndata)
        return run(function, tile, *others)

    monkeypatch.setattr(blocks, "run", spy)
    results = [
        cg.conv(lazy, weight, padding=1, padding_mode=(mode, "zeros")).compute()
        for lazy in (views, views.map_blocks(np.copy))
    ]
    assert_same(*results)
    # Only a halo that wraps around lies apart from its chunk.
    assert (sum(copied[:6]), sum(copied[6:])) == (4 if mode == "circular" else 0, 6)


def test_reordered_chunks_of_one_array_are_not_mistaken_for_neighbours():
    x, weight = da.from_array(np.arange(24.0)[None, None], 6), np.ones((1, 1, 3))
    x = x.blocks[:, :, [0, 2, 1, 3]]
    assert_same(cg.conv(x, weight).compute(), reference.conv(x.compute(), weight))


def test_the_graph_grows_linearly():
    def edges(chunks):
        x = da.ones((1, 1, 8 * chunks), chunks=8)
        graph = cg.conv_grad_weight(x, x, (1, 1, 3), padding=1).dask
        return sum(1 + len(needs) for needs in graph.get_all_dependencies().values())

    assert edges(512) < 8.2 * edges(64)


@pytest.mark.parametrize(
    ("size", "unit"), [(1e160, 1), (1e160, 1j), (1e-170, 1), (0, 1), (np.inf, 1), (np.nan, 1)]
)
def test_norms_whose_squares_are_out_of_range(size, unit):
    x = da.from_array(np.array([[[3.0], [4.0]]] * 3) * unit, 1)
    grad = np.array([size, 1, size]).reshape(3, 1, 1)
    norms = cg.conv_grad_weight_norms(grad, x, (1, 2, 1)).compute()
    np.testing.assert_allclose(norms, [5 * size, 5, 5 * size], rtol=1e-15)


def test_partial_results_sum_in_float32():
    """Each is 2,049, which float16 would round to 2,048. Three of those would not make 6,148."""
    grad = da.ones((3, 1, 2049), dtype="float16", chunks=(1, 1, -1))
    channels = da.ones((1, 3, 2049), dtype="float16", chunks=(1, 1, -1))
    sums = (
        cg.conv_grad_bias(grad),
        cg.conv_grad_weight(grad, grad, (1, 1, 1)),
        cg.conv(channels, channels),
    )
    assert [total.item() for total in dask.compute(*sums)] == [6148] * 3


def test_calls_chain_through_other_operations():
    x, weight = np.arange(24.0).reshape(2, 1, 12), np.ones((1, 1, 3))
    lazy = (2 * da.from_array(x, 5)).rechunk(3)[..., 1:]
    y = cg.max_pool(cg.conv(cg.conv(lazy, weight).persist(), weight) + 1, 2)
    twice = reference.conv(reference.conv(2 * x[..., 1:], weight), weight)
    assert_same(y[1:].compute(), reference.max_pool(twice + 1, 2)[1:])


def test_with_query_planning():
    """Dask reads the option once. The tests left out use parts of Dask that it takes away."""
    chosen = "patches[0] or patches[1] or float16 or empty or share_keys or chain or squares"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        __file__,
        "-k",
        chosen,
    ]
    subprocess.run(command, env={**os.environ, "DASK_ARRAY__QUERY_PLANNING": "True"}, check=True)


def test_tasks_use_one_thread():
    before = cg.get_num_threads()
    cg.set_num_threads(3)
    try:
        assert (blocks.run(cg.get_num_threads), cg.get_num_threads()) == (1, 3)
    finally:
        cg.set_num_threads(before)


def test_refusals():
    x, weight = da.ones((4, 1, 8), chunks=2), np.ones((1, 1, 3))
    with pytest.raises(ValueError, match=r"x has unknown chunk sizes.*compute_chunk_sizes"):
        cg.conv(x[x[:, 0, 0] > 0], weight)
    with pytest.raises(ValueError, match="algorithm must be one of"):
        cg.conv(x, weight, algorithm="guesswork")
    with pytest.raises(TypeError, match="out cannot be used"):
        cg.conv(x, weight, out=np.empty((4, 1, 6)))
    with pytest.raises(TypeError, match="plain NumPy arrays, not MaskedArray"):
        cg.max_pool(da.ma.masked_less(x, 0), 2)
    with pytest.raises(ValueError, match="grad must have the output's shape"):
        cg.conv_grad_weight(x, x, weight.shape)
    with pytest.raises(ValueError, match="outside its window"):
        cg.max_pool_grad(x[..., :4], x, 2, indices=np.zeros((4, 1, 4), int)).compute()
