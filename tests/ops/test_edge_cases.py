"""Inputs that have broken other libraries. Arrays are ones unless a test says otherwise."""

import subprocess
import sys
import textwrap
import tracemalloc

import numpy as np
import pytest
from cases import assert_close, assert_same, random_array

import convgrad as cg
from convgrad import reference
from convgrad.cpu.conv.report import report
from convgrad.geometry import Kind, Op, describe


def step(input_shape, weight_shape, **options):
    """Return y, dx and dw for arrays of ones."""
    x, weight = np.ones(input_shape, np.float32), np.ones(weight_shape, np.float32)
    y = cg.conv(x, weight, **options)
    dx, dw, _ = cg.conv_backward(np.ones_like(y), x, weight, **options)
    return y, dx, dw


def assert_filled(array, shape, value):
    assert_close(array, np.full(shape, value), 1e-5)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_ngraph_published_weight_gradient():
    x, weight = np.arange(100, dtype=np.float32).reshape(1, 1, 10, 10), np.ones((1, 1, 3, 3), "f")
    y = cg.conv(x, weight, input_dilation=2)
    dw = cg.conv_grad_weight(y, x, weight.shape, input_dilation=2)
    assert dw[0, 0].tolist() == [
        [923832, 413952, 939870],
        [425832, 190752, 432960],
        [1084212, 485232, 1100250],
    ]


def test_strided_gradient(rng):
    x, weight = np.ones((2, 3, 10, 10)), np.ones((5, 3, 3, 3))
    wide = random_array(rng, (2, 5, 10, 20), integers=True)
    broadcast = np.broadcast_to(wide[:1, :, :1, :1], (2, 5, 10, 10))
    for grad in (wide[..., ::2], wide[::-1, ::-1, ::-1, 9::-1], broadcast):
        from_copy = cg.conv_backward(grad.copy(), x, weight, padding=1)
        from_view = cg.conv_backward(grad, x, weight, padding=1)
        for actual, expected in zip(from_view, from_copy, strict=True):
            assert_close(actual, expected, 1e-13)


def test_transposed_weight(rng):
    x, weight = random_array(rng, (1, 2, 4, 4)), random_array(rng, (2, 2, 2, 2)).swapaxes(0, 1)
    for function in (cg.conv, cg.conv_transpose):
        assert_close(function(x, weight), function(x, weight.copy()), 1e-13)


def test_stride_leaves_a_tail():
    y, dx, dw = step((1, 1, 11), (1, 1, 4), stride=4)
    assert y.tolist() == [[[4, 4]]]
    assert dx.tolist() == [[[1] * 8 + [0] * 3]]
    assert dw.tolist() == [[[2] * 4]]


def test_tail_with_groups():
    y, _, dw = step((3, 4, 5), (6, 2, 2), groups=2, stride=2)
    assert_filled(y, (3, 6, 2), 4)
    assert_filled(dw, (6, 2, 2), 6)


def test_padding_above_the_kernel():
    y, dx, dw = step((5, 2, 11, 14), (3, 2, 3, 3), padding=4)
    assert y.shape == (5, 3, 17, 20)
    assert_filled(dx, (5, 2, 11, 14), 27)
    assert_filled(dw, (3, 2, 3, 3), 770)


def test_output_padding_not_below_the_stride():
    x, weight = np.ones((1, 4, 1, 1)), np.ones((4, 1, 3, 3))
    y = cg.conv_transpose(x, weight, dilation=2, output_padding=1)
    expected = np.zeros((1, 1, 6, 6))
    expected[..., ::2, ::2] = 4
    assert_same(y, expected)
    # Its gradients belong to the convolution with the output padding taken off the end.
    options = {"dilation": 2, "padding": [(0, -1)] * 2}
    assert_filled(cg.conv(np.ones_like(y), weight, **options), x.shape, 9)
    assert_filled(cg.conv_grad_weight(x, np.ones_like(y), weight.shape, **options), weight.shape, 1)


def test_dilation_in_the_input_gradient():
    expected = np.zeros((1, 1, 5, 5), np.float32)
    expected[..., ::2, ::2] = 1
    assert_same(step((1, 1, 5, 5), (1, 1, 3, 3), dilation=2)[1], expected)


def test_axes_are_not_mixed_up():
    y, _, _ = step((1, 3, 28, 31), (8, 3, 3, 5), dilation=(2, 3), padding="same")
    assert y.shape == (1, 8, 28, 31)


def test_circular_padding_wraps_twice():
    y, dx, _ = step((1, 1, 10, 10), (1, 1, 3, 3), padding=15, dilation=15, padding_mode="circular")
    assert_filled(y, (1, 1, 10, 10), 9)
    assert_filled(dx, (1, 1, 10, 10), 9)


def test_kernel_past_the_input():
    with pytest.raises(ValueError, match=r"spans 5 .*spans 4 "):
        step((1, 1, 4, 4), (1, 1, 3, 3), dilation=2, stride=2)


def test_empty_batch():
    y, dx, dw = step((0, 3, 6, 5), (4, 3, 3, 3))
    assert (y.shape, dx.shape) == ((0, 4, 4, 3), (0, 3, 6, 5))
    assert_same(dw, np.zeros((4, 3, 3, 3), np.float32))
    assert_same(cg.conv_grad_bias(y), np.zeros(4, np.float32))


def test_no_input_channels():
    y = cg.conv(np.ones((2, 0, 5)), np.ones((3, 0, 2)), [1, 2, 3])
    assert y.tolist() == [[[1] * 4, [2] * 4, [3] * 4]] * 2


def test_no_output_channels():
    y, dx, dw = step((2, 3, 5), (0, 3, 2))
    assert (y.shape, dw.shape) == ((2, 0, 4), (0, 3, 2))
    assert_same(dx, np.zeros((2, 3, 5), np.float32))


def test_only_padding():
    y, dx, dw = step((1, 1, 0), (1, 1, 2), padding=2)
    assert (y.tolist(), dx.shape, dw.tolist()) == ([[[0, 0, 0]]], (1, 1, 0), [[[0, 0]]])


@pytest.mark.parametrize("name", ["stride", "dilation", "input_dilation", "groups"])
def test_zero_option(name):
    with pytest.raises(ValueError, match=name):
        step((1, 1, 4), (1, 1, 2), **{name: 0})


def test_nan_is_not_smeared():
    x = np.ones((1, 1, 1000))
    x[0, 0, 500] = np.nan
    y = cg.conv(x, np.ones((1, 1, 200)), padding="full")
    assert np.flatnonzero(np.isnan(y)).tolist() == list(range(500, 700))


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files")
def test_offsets_past_2_to_the_31(tmp_path, rng):
    side = 3 * 2**14 + 3
    x = np.memmap(tmp_path / "sparse", np.float32, "w+", shape=(1, 1, side, side))
    assert x.size > 2**31
    x[..., -3:, -3:] = corner = random_array(rng, (1, 1, 3, 3), "float32", integers=True)
    weight = random_array(rng, (1, 1, 3, 3), "float32", integers=True)
    # The stride keeps the work small, and the last window still ends at the last cell.
    y = cg.conv(x, weight, stride=2**14)
    expected = np.zeros((1, 1, 4, 4), np.float32)
    expected[..., -1, -1] = np.vdot(corner, weight)
    assert_same(y, expected)
    assert_same(cg.conv_grad_weight(np.ones_like(y), x, weight.shape, stride=2**14), corner)


def test_threads_do_not_race_on_the_weight_gradient(rng):
    x, grad = random_array(rng, (8, 3, 130, 130)), random_array(rng, (8, 1, 128, 128))
    before = cg.get_num_threads()
    results = set()
    try:
        for threads in (1, 2, 3, 4) * 5:
            cg.set_num_threads(threads)
            results.add(cg.conv_grad_weight(grad, x, (1, 3, 3, 3)).tobytes())
    finally:
        cg.set_num_threads(before)
    assert len(results) == 1


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_fork_after_threads():
    # A fresh process, because the frameworks that other tests load are not safe to fork.
    script = """
        import os, signal
        import numpy as np
        import convgrad as cg

        cg.set_num_threads(4)
        rng = np.random.default_rng(0)
        x, weight = rng.standard_normal((4, 32, 48, 48)), rng.standard_normal((32, 32, 3, 3))
        y = cg.conv(x, weight)
        if os.fork() == 0:
            signal.alarm(30)
            os._exit(0 if np.array_equal(cg.conv(x, weight), y) else 1)
        assert os.wait()[1] == 0
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True, timeout=90)


def test_denormal_weights():
    tiny = np.float32(1e-42)
    y = cg.conv(np.ones((1, 64, 1000, 15), np.float32), np.full((128, 64, 1, 1), tiny))
    assert y.shape == (1, 128, 1000, 15)
    # The product would be zero if the call had left denormals flushed.
    assert (tiny * np.float32(64)).view(np.uint32) != 0
    assert (y == tiny * np.float32(64)).all()


def test_complex_gradients():
    x, weight = [[[1 + 2j]]], [[[3 + 4j]]]
    assert cg.conv(x, weight).item() == -5 + 10j
    assert cg.conv_transpose(x, weight).item() == -5 + 10j
    dx, dw, _ = cg.conv_backward([[[1]]], x, weight)
    assert (dx.item(), dw.item()) == (3 - 4j, 1 - 2j)


def test_huge_float64_blur():
    x, weight = np.ones((1, 3, 512, 512)), np.ones((3, 1, 65, 65))
    plan = cg.explain(x.shape, weight.shape, "float64", groups=3, padding="same")
    budget = (16 + 4 * cg.get_num_threads()) * 2**20
    for choice in (plan.forward, plan.grad_input, plan.grad_weight):
        assert choice.scratch_bytes < budget
    tracemalloc.start()
    try:
        y = cg.conv(x, weight, groups=3, padding="same")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < y.nbytes + 2 * budget
    overlap = np.convolve(np.ones(512), np.ones(65), "same")
    assert_close(y, np.broadcast_to(np.outer(overlap, overlap), x.shape), 1e-13)


def test_inverse_stft_skips_inserted_zeros():
    x, weight = np.ones((1, 1026, 224), np.float32), np.ones((1026, 1, 1024), np.float32)
    y = cg.conv_transpose(x, weight, stride=256)
    expected = 1026 * reference.conv_transpose(x[:, :1], weight[:1], stride=256)
    assert_close(y, expected, 1e-5)
    # With the zeros it would take 256 times the multiply-adds, of which a cycle does at most 32.
    op = Op(Kind.GRAD_INPUT, describe(y.shape, weight.shape, stride=256), "direct")
    assert 0 < report(op, x.dtype).cycles < x.size * 1024


def test_taps_that_meet_only_inserted_zeros():
    x, weight = np.ones((1, 1, 2)), np.ones((1, 1, 2))
    options = {"stride": 3, "dilation": 2, "input_dilation": 3, "padding": 1}
    assert not cg.conv(x, weight, **options).any()
    with pytest.raises(ValueError, match="every tap meets an inserted zero"):
        cg.conv(x, weight, algorithm="fft", **options)
