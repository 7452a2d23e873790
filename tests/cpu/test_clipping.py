"""Direct sums that leave the zero padding out, and read a padded source where it lies."""

import numpy as np
import pytest
from cases import assert_close
from cpu import test_epilogues
from cpu.fences import fenced_back_end
from cpu.tester import TINY_CACHES, check, definition, layer, machine_with, planning_for
from cpu.trials import run_trial

import convgrad as cg
from convgrad.cpu.conv import planner
from convgrad.geometry import Epilogue, Kind, Op

BETWEEN_CELLS = {"stride": (2, 1), "dilation": (2, 1), "input_dilation": (2, 1)}
LAYERS = {
    "wide dilation": ((2, 24, 13, 11), (32, 24, 3, 3), {"padding": 9, "dilation": 9}),
    "deep": ((1, 150, 5, 6), (20, 150, 3, 3), {"padding": 1, "stride": 2}),
    "only padding": ((2, 5, 3), (16, 5, 2), {"padding": 7, "dilation": 4}),
    "only inserted zeros": ((1, 64, 8, 8), (32, 64, 3, 3), {"padding": 1} | BETWEEN_CELLS),
    "depthwise": ((3, 75, 9, 8), (75, 1, 5, 5), {"padding": 2, "groups": 75}),
    "strided depthwise": (
        (5, 130, 7, 6),
        (130, 1, 3, 3),
        {"padding": 1, "groups": 130, "stride": 2},
    ),
    "long depthwise": ((1, 5, 700), (5, 1, 640), {"padding": 300, "groups": 5, "stride": 9}),
    "volume": ((2, 3, 4, 5, 3), (3, 1, 3, 2, 3), {"padding": 2, "groups": 3, "input_dilation": 2}),
}


@pytest.fixture
def always(monkeypatch):
    """Makes the direct algorithms leave the padding out wherever they can."""

    def favouring(algorithm):
        def offers(work):
            if isinstance(found := algorithm.offers(work), str):
                return found
            return [o._replace(bill={"step": 1}) if "no padding" in o.name else o for o in found]

        return algorithm._replace(offers=offers)

    monkeypatch.setattr(planner, "ALGORITHMS", list(map(favouring, planner.ALGORITHMS)))


def algorithm_for(case):
    return "depthwise" if "groups" in case.options else "dense"


@pytest.mark.usefixtures("always")
@pytest.mark.parametrize("algorithm", ["dense", "depthwise"])
def test_random_layers_inside_fences(algorithm):
    for seed in range(40):
        run_trial(algorithm, seed, announce=len)


@pytest.mark.usefixtures("always")
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_every_pass(name, last):
    case = layer(*LAYERS[name], last)
    algorithm, arrays = algorithm_for(case), case.arrays("float32")
    assert check(case, arrays, definition(case, arrays), algorithm, "float32", threads=[7])
    with planning_for():
        plan = cg.explain(case.input_shape, case.weight_shape, algorithm=algorithm, **case.options)
    assert "clipped" in plan.forward.program


@pytest.mark.usefixtures("always")
@pytest.mark.parametrize("lanes", [4, 16])
@pytest.mark.parametrize("name", ["deep", "only padding", "depthwise", "long depthwise"])
def test_a_whole_epilogue(name, lanes):
    case = layer(*LAYERS[name], last=True)
    op = Op(Kind.CONV, case.conv, algorithm_for(case), epilogue=Epilogue(True, True, True, "relu6"))
    operands = test_epilogues.operands_for(case, op, "float32")
    with fenced_back_end(True, machine=machine_with(lanes, TINY_CACHES)):
        result = test_epilogues.run(op, operands)
    assert_close(result, test_epilogues.definition(case, op, operands), 1e-5)


@pytest.mark.usefixtures("always")
def test_an_infinite_tap_meets_the_same_cells_whatever_the_strides():
    weight, wide = np.ones((3, 3, 1, 40), "float32"), np.ones((1, 4, 4, 80), "float32")
    weight[0, 0] = np.inf
    options = {"padding": 1, "groups": 40, "layout": "NHWC", "algorithm": "depthwise"}
    with planning_for():
        results = [cg.conv(x, weight, **options) for x in (wide[..., ::2], wide[..., :40])]
    assert results[0].tobytes() == results[1].tobytes()
    assert np.isfinite(results[0][0, 0]).all()


@pytest.mark.parametrize(
    ("x", "weight", "options"),
    [
        ((2, 256, 33, 33), (256, 256, 3, 3), {"padding": 24, "dilation": 24}),
        ((64, 768, 2, 2), (768, 1, 5, 5), {"padding": 2, "groups": 768}),
    ],
)
def test_windows_that_are_mostly_padding_choose_it(x, weight, options):
    case = layer(x, weight, options, last=True)
    plan = cg.explain(case.input_shape, case.weight_shape, **case.options)
    for each in (plan.forward, plan.grad_input, plan.grad_weight):
        assert "clipped" in each.program
