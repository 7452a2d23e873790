"""Each channel's sums of results and squares, taken in a convolution's epilogue."""

import numpy as np
import pytest
from cpu.fences import fenced_back_end, fenced_copy
from cpu.tester import TINY_CACHES, layer, machine_with, planning_for, shuffled

from convgrad import reference
from convgrad.geometry import Epilogue, Kind, Op
from convgrad.jit.threads import borrowing
from convgrad.ops import dense

LAYERS = {
    "pointwise": ((3, 40, 29, 31), (75, 40, 1, 1), {}),
    "wide": ((1, 8, 70), (1100, 8, 1), {}),
    "stem": ((2, 3, 65, 60), (13, 3, 3, 3), {"stride": 2, "padding": 1}),
    "depthwise": ((2, 70, 33, 30), (70, 1, 3, 3), {"groups": 70, "padding": 1}),
    "strided depthwise": ((5, 300, 15, 9), (300, 1, 5, 5), {"groups": 300, "stride": 2}),
    "one cell": ((1, 8, 1, 1), (9, 8, 1, 1), {}),
}


def measured(case, x, weight, bias, dtype="float32", **ending):
    op = Op(Kind.CONV, case.conv, epilogue=Epilogue(True, moments=True, **ending))
    shapes = (op.shape_of("moments"), "float64"), (op.shapes[0], dtype)
    sums, y = (fenced_copy(np.full(shape, np.nan, own), True) for shape, own in shapes)
    dense.plan(op, x, weight, bias, sums, y).run(x, weight, bias, sums, y)
    return sums, y


@pytest.mark.parametrize("name", LAYERS)
def test_the_sums_are_right_and_do_not_follow_the_threads(name):
    case = layer(*LAYERS[name], last=True)
    x, weight, bias, _ = case.arrays("float32")
    bias = np.linspace(-1e4, 1e4, case.conv.out_channels, dtype="float32")
    with fenced_back_end(at_end=True), borrowing(1):
        sums, y = measured(case, x, weight, bias)
    np.testing.assert_allclose(y, reference.conv(x, weight, bias, **case.options), 1e-6, 1e-4)
    cells = y.reshape(-1, y.shape[-1]).astype(float)
    np.testing.assert_allclose(
        sums[0] / len(cells), cells.mean(0), 1e-12, 1e-7 * cells.std(0).max()
    )
    variance = sums[1] / len(cells) - (sums[0] / len(cells)) ** 2
    np.testing.assert_allclose(variance, cells.var(0), 1e-6)
    for threads in (2, 64):
        with planning_for(parallel_for=shuffled(threads)), borrowing(threads):
            assert measured(case, x, weight, bias)[0].tobytes() == sums.tobytes()


def test_a_level_channel_has_next_to_no_variance():
    case = layer((4, 8, 67, 67), (16, 8, 1, 1), {}, last=True)
    x, weight, _, _ = case.arrays("float32")
    bias = np.linspace(1e5, 2e5, 16, dtype="float32")
    mean, square = measured(case, x, 0 * weight, bias)[0] / (4 * 67 * 67)
    assert (abs(square - mean**2) < np.spacing(bias) ** 2).all()


@pytest.mark.parametrize(("scale", "first"), [(1, 1e4), (1e25, 1), (1e-30, 1)])
def test_a_stray_first_cell_and_squares_beyond_float32_cost_no_digits(scale, first):
    case = layer((1, 8, 3000), (40, 8, 1), {}, last=True)
    x, weight, _, _ = case.arrays("float32")
    x[0, 0] *= first
    sums, y = measured(case, x * np.float32(scale), weight, np.zeros(40, "float32"))
    mean, square = sums / 3000
    np.testing.assert_allclose(square - mean**2, y[0].astype(float).var(0), 1e-6)


def test_many_boxes_in_each_part(monkeypatch):
    monkeypatch.setattr("convgrad.cpu.conv.direct.moments._MOST_PARTS", 1)
    case = layer((700, 8, 2000), (8, 8, 1), {}, last=True)
    x, weight = np.broadcast_to(np.float32(1), case.input_shape), np.ones((1, 8, 8), "float32")
    with planning_for(machine_with(caches=TINY_CACHES)):
        sums, _ = measured(case, x, weight, np.zeros(8, "float32"))
    assert sums.tolist() == [[8 * 1.4e6] * 8, [64 * 1.4e6] * 8]


def test_what_the_kernel_cannot_do_is_refused():
    shapes = (2, 8, 9), (8, 8, 1)
    for case, options, cause in [
        (layer(*shapes, {}), {}, "side by side"),
        (layer((2, 8, 9), (8, 4, 1), {"groups": 2}, True), {}, "side by side"),
        (layer(*shapes, {"input_dilation": 2}, True), {}, "dilated"),
        (layer(*shapes, {}, True), {"dtype": "float64"}, "float32 results"),
        (layer(*shapes, {}, True), {"activation": "relu"}, "only a plain convolution"),
    ]:
        with pytest.raises(ValueError, match=cause):
            measured(case, *case.arrays("float32")[:2], np.zeros(8, "float32"), **options)
