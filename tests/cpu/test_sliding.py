"""Tiles that slide along an axis: every height, window and stride, exactly, inside fences."""

import numpy as np
import pytest
from cpu.fences import fenced_back_end, fenced_copy
from cpu.tester import definition, layer, machine_with, run_passes

import convgrad as cg
from convgrad.cpu.conv.direct import choice

LENGTHS = (1, 3, 4, 6, 7, 9, 12, 15, 29)  # below, at and above each height


@pytest.mark.parametrize(
    ("taps", "stride", "lanes"),
    [(2, 1, 4), (3, 1, 8), (3, 2, 16), (5, 2, 8), (7, 1, 8), (13, 1, 8)],
)
@pytest.mark.parametrize("algorithm", ["depthwise", "rows"])
def test_whole_numbers_come_out_exact_at_every_length(algorithm, taps, stride, lanes, monkeypatch):
    monkeypatch.setattr(choice, "_FEW_TAPS", 0)  # so that the strided ones slide too
    along, rng = -1 if algorithm == "depthwise" else -2, np.random.default_rng(taps)
    kernel, options = [2, 2], {"groups": 16, "stride": stride}
    kernel[along] = taps
    with fenced_back_end(taps % 2 == 1, machine_with(lanes)) as guest:
        for results in LENGTHS:
            space = [35, 35] if along == -2 else [5, 5]
            space[along] = (results - 1) * stride + taps
            case = layer((2, 16, *space), (16, 1, *kernel), options, last=along == -1)
            arrays = [rng.integers(-4, 5, a.shape).astype("f4") for a in case.arrays("float32")]
            expected = definition(case, arrays)
            operands = [fenced_copy(array, guest.at_end) for array in arrays]
            for name, result in run_passes(case, operands, algorithm):
                np.testing.assert_array_equal(result, expected[name], f"{name} of {results}")
    plan = cg.explain(case.input_shape, case.weight_shape, algorithm=algorithm, **case.options)
    assert "slide" in plan.forward.program


def test_the_short_lines_of_a_small_strided_image_do_not_slide():
    options = {"groups": 67, "stride": 2, "padding": 1}
    case = layer((9, 67, 5, 6), (67, 1, 3, 3), options, last=True)
    arrays = case.arrays("float32", integers=True)
    expected = definition(case, arrays)
    with fenced_back_end(True, machine_with(8)):
        plan = cg.explain(
            case.input_shape, case.weight_shape, algorithm="depthwise", **case.options
        )
        assert "slide" not in plan.forward.program + plan.grad_input.program
        for name, result in run_passes(case, arrays, "depthwise"):
            np.testing.assert_array_equal(result, expected[name], name)
