"""Layers whose targets fill at most one vector, for which the tile takes two sources at a time."""

import numpy as np
import pytest
from cpu.tester import check, definition, layer, machine_with, planning_for

import convgrad as cg
from convgrad.cpu.conv.direct.grid import Grid
from convgrad.jit import host

LAYERS = {
    "groups": ((2, 12, 19, 23), (12, 4, 3, 3), {"padding": 1, "groups": 3}),
    "two sources": ((1, 2, 40), (3, 2, 5), {"stride": 2}),
    "runs of odd length": ((1, 386, 9), (4, 386, 3), {}),
    "halves of odd width": ((1, 202, 40, 40), (4, 202, 1, 1), {}),
    "mostly padding": ((2, 66, 5, 4), (4, 66, 3, 3), {"padding": 4, "dilation": 4}),
}


@pytest.fixture
def shapes(monkeypatch):
    """Those of the tiles that programs have been written with."""
    found, shape = [], Grid.shape

    def noting(*arguments):
        found.append(shape(*arguments))
        return found[-1]

    monkeypatch.setattr(Grid, "shape", noting)
    return found


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", LAYERS)
def test_every_pass_with_any_threads(name, dtype, shapes):
    case = layer(*LAYERS[name], last=True)
    arrays = case.arrays("float32")
    assert check(case, arrays, definition(case, arrays), "dense", dtype, threads=[3, 7])
    if host().vector_bytes >= 4 * np.dtype(dtype).itemsize:
        assert any(shape.twins for shape in shapes)


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_a_nan_stays_with_its_own_twin(lanes, shapes):
    x, weight = np.ones((1, 20, 6), "float32"), np.ones((1, 6, 4), "float32")
    x[0, 7, 2] = weight[0, 3, 1] = np.nan
    options = {"layout": "NWC", "algorithm": "dense"}
    with planning_for(machine_with(lanes)):
        y = cg.conv(x, weight, **options)
        dw = cg.conv_grad_weight(np.ones_like(y), x, weight.shape, **options)
    np.testing.assert_array_equal(y, x @ weight[0])
    np.testing.assert_array_equal(dw[0], x[0].T @ np.ones_like(y[0]))
    assert {shape.y_packed for shape in shapes if shape.twins} == {True, False}
