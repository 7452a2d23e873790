"""Strides select how boxes and weights are moved. They must change no value, and no bit."""

import numpy as np
import pytest
from cases import Case, assert_close, assert_same
from cpu.fences import fenced_back_end, fenced_copy
from cpu.tester import definition, layer, planning_for, run_passes

import convgrad as cg
from convgrad import reference

# Input, weight and options, channels first.
LAYERS = {
    "pointwise": ((2, 16, 6, 19), (32, 16, 1, 1), {}),
    "unpadded": ((2, 16, 12, 21), (16, 8, 3, 3), {"groups": 2}),
    "depthwise": ((2, 16, 12, 21), (16, 1, 3, 3), {"groups": 16}),
    "time": ((2, 5, 6, 3, 4), (9, 5, 3, 1, 1), {"padding": (2, 0, 0), "padding_mode": "reflect"}),
}


def cropped(array, axis):
    return np.concatenate([array, array], axis)[(slice(None),) * axis + (slice(array.shape[axis]),)]


# Each takes an array and the first of two neighbouring axes.
VIEWS = {
    "both reversed": lambda a, i: np.flip(a, (i, i + 1)),
    "both broadcast": lambda a, i: np.broadcast_to(a.take([0], i).take([0], i + 1), a.shape),
    "every other": lambda a, i: np.stack([a, a], -1)[..., 0],
    "one reversed": lambda a, i: np.flip(a, i + 1),
    "one broadcast": lambda a, i: np.broadcast_to(a.take([0], i), a.shape),
    "cropped": lambda a, i: cropped(a, i + 1),
    "transposed": lambda a, i: a.swapaxes(i, i + 1).copy().swapaxes(i, i + 1),
}


def assert_passes(case, arrays, algorithm="direct", tolerance=0):
    """Compare every pass that the algorithm serves with the definition."""
    expected = definition(case, arrays)
    with fenced_back_end(True) as guest:
        results = run_passes(case, arrays, algorithm)
    assert results and not guest.doubts
    for name, result in results:
        assert_close(result, expected[name], tolerance)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("algorithm", ["auto", "dense", "depthwise", "rows", "winograd", "fft"])
def test_a_view_gives_the_bits_of_its_copy(algorithm, last):
    for name in LAYERS:
        case = layer(*LAYERS[name], last)
        arrays = case.arrays("float32")
        expected = run_passes(case, arrays, algorithm)
        for view in ("every other", "transposed"):
            odd = [VIEWS[view](array, 1) if array.ndim > 1 else array for array in arrays]
            for (_, result), (_, same) in zip(
                run_passes(case, odd, algorithm), expected, strict=True
            ):
                assert_same(result, same)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("view", VIEWS)
def test_one_operand_with_other_strides(view, last):
    case = layer(*LAYERS["pointwise"], last)
    x, weight, bias, grad = case.arrays("float32", integers=True)
    odd_x, odd_grad = (VIEWS[view](array, 2 - last) for array in (x, grad))
    with planning_for():
        for source, paired in ((odd_x, grad), (x, odd_grad)):
            assert_passes(case, (source, weight, bias, paired))
            operands = paired, source, weight.shape
            each = reference.conv_grad_weight(*operands, per_example=True, **case.options)
            assert_same(cg.conv_grad_weight(*operands, per_example=True, **case.options), each)
            norms = np.linalg.norm(each.reshape(len(each), -1), axis=1)
            assert_close(cg.conv_grad_weight_norms(*operands, **case.options), norms, 1e-5)


@pytest.mark.parametrize("dtype", ["float16", "complex64"])
def test_other_types(dtype):
    case = layer(*LAYERS["time"])
    x, weight, bias, grad = case.arrays(dtype, integers=True)
    assert_passes(case, (x, weight, bias, grad))
    assert_passes(case, (cropped(x, 4), weight, bias, grad))


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize("algorithm", ["winograd", "fft"])
def test_a_nan_stays_in_its_windows(algorithm, dtype):
    case = layer((2, 5, 9, 3, 4), (9, 5, 3, 1, 1), {})
    x, weight, _, _ = case.arrays(dtype)
    x[1, 2, 4, 1, 3] = np.nan
    for source in (x, cropped(x, 4)):
        y, expected = cg.conv(source, weight, algorithm=algorithm), reference.conv(x, weight)
        assert_same(np.isnan(y), np.isnan(expected))
        assert_close(np.nan_to_num(y), np.nan_to_num(expected), 1e-5)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("algorithm", ["dense", "depthwise", "rows", "winograd", "fft"])
def test_weights_in_any_order(algorithm, layout):
    data = {"N": 1, "C": 18, "H": 7, "W": 9}
    sizes = {"O": 18, "I": 1 if algorithm == "depthwise" else 9, "H": 3, "W": 3}
    for order in ("OIHW", "HWIO", "OHWI", "IWOH"):
        options = {"layout": layout, "weight_layout": order, "groups": 18 // sizes["I"]}
        case = Case(0, tuple(map(data.get, layout)), tuple(map(sizes.get, order)), options)
        x, weight, bias, grad = case.arrays("float32")
        for view in (weight, VIEWS["both reversed"](weight, 2), VIEWS["one broadcast"](weight, 1)):
            assert_passes(case, (x, view, bias, grad), algorithm, 1e-5)


@pytest.mark.parametrize("algorithm", ["dense", "depthwise", "winograd"])
@pytest.mark.parametrize(("inputs", "outputs"), [(2, 2), (3, 1), (4, 5)])
def test_narrow_groups_with_channels_last(inputs, outputs, algorithm):
    options = {"groups": 11, "padding": 2, "padding_mode": ("zeros", "reflect")}
    case = layer((2, 11 * inputs, 5, 6), (11 * outputs, inputs, 3, 3), options, last=True)
    x, weight, bias, grad = case.arrays("float32")
    assert_passes(case, (x, weight, bias, grad), algorithm, 1e-5)
    assert_passes(case, (x[..., ::-1], weight, bias, cropped(grad, 3)), algorithm, 1e-5)


@pytest.mark.parametrize(("channels", "dtype"), [(2, "float16"), (3, "float32"), (3, "uint8")])
@pytest.mark.parametrize("at_end", [False, True])
def test_a_few_interleaved_channels(channels, dtype, at_end):
    rng = np.random.default_rng(0)
    weight = rng.integers(-2, 3, (2, 3, 1, channels)).astype(np.result_type(dtype, "f2"))
    options = {"groups": channels, "padding": 1, "layout": "NHWC"}
    with fenced_back_end(at_end):
        for width in (7, 8, 16, 37):
            x = fenced_copy(rng.integers(0, 9, (1, 3, width, channels)).astype(dtype), at_end)
            y = cg.conv(x, weight, algorithm="rows", **options)
            np.testing.assert_array_equal(y, reference.conv(x, weight, **options))


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("algorithm", ["dense", "rows", "winograd"])
def test_a_weight_gives_the_same_bits_in_any_order_of_its_memory(algorithm, last):
    # It is packed in that order, and these are enough channels for several runs of each tap.
    case = layer((1, 70, 6, 7), (19, 70, 3, 3), {"padding": 1}, last)
    x, weight, *rest = case.arrays("float32")
    expected = run_passes(case, [x, weight, *rest], algorithm)
    assert expected
    for order in (0, 2, 3, 1), (0, 3, 1, 2), (2, 3, 1, 0), (1, 2, 3, 0):
        view = weight.transpose(order).copy().transpose(np.argsort(order))
        found = run_passes(case, [x, view, *rest], algorithm)
        for (_, result), (_, same) in zip(found, expected, strict=True):
            assert_same(result, same)
