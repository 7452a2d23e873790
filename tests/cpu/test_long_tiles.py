"""Winograd tiles whose points lie on the unit circle."""

import numpy as np
import pytest
from cpu.tester import check, definition, layer, machine_with, planning_for
from hostile import EPSILON, Layer, Trial
from hostile_data import KINDS

import convgrad as cg
from convgrad import reference
from convgrad.cpu.conv.winograd import choice
from convgrad.cpu.conv.winograd.matrices import transforms

# The tile's cells along each axis, and a layer.
LAYERS = {
    "dilated": ((14,), (2, 9, 70), (17, 9, 5), {"padding": 4, "dilation": 3}),
    "strided": ((18,), (2, 6, 131), (10, 3, 21), {"padding": 7, "stride": 2, "groups": 2}),
    "in pieces": ((50,), (1, 3, 200), (8, 3, 70), {"padding": "causal"}),
    "one long axis": ((26,), (1, 20, 3, 19), (9, 20, 1, 7), {"padding": (0, 3)}),
    "image": ((8, 14), (2, 5, 13, 23), (9, 5, 5, 6), {"padding": 2}),
}


@pytest.mark.parametrize("cells", choice._LONG_CELLS)
def test_the_matrices_correlate(cells):
    rng = np.random.default_rng(cells)
    for taps in (2, 5, cells // 2, cells - 1):
        found = transforms(cells - taps + 1, taps)
        x, w = rng.normal(size=cells), rng.normal(size=taps)
        result = found.outputs.dense @ ((found.weights.dense @ w) * (found.inputs.dense @ x))
        np.testing.assert_allclose(result, np.correlate(x, w), atol=1e-13)
        assert found.growth < 1.25


@pytest.mark.parametrize("name", LAYERS)
def test_every_pass(name, monkeypatch):
    cells, *shapes = LAYERS[name]
    monkeypatch.setattr(choice, "_sizes", lambda axes: [cells])
    number = list(LAYERS).index(name)
    case, dtype = layer(*shapes, last=number % 2), ("float32", "float64")[number == 3]
    arrays = case.arrays("float32")
    with planning_for(machine_with(16 if number == 0 else None)):
        assert (
            len(check(case, arrays, definition(case, arrays), "winograd", dtype, threads=[3])) == 6
        )


def test_hostile_data(monkeypatch):
    monkeypatch.setattr(choice, "_sizes", lambda axes: [(34,)])
    own = Layer("float32", (1, 9, 110), (8, 9, 11), {"padding": "same"}, last=True)
    with planning_for():
        faults = [fault for kind in KINDS for fault in Trial(own, kind).faults("winograd")]
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_loud_run_that_cancels_between_channels(dtype):
    rng, shape = np.random.default_rng(0), (32, 32, 31)
    x = rng.choice([-0.9, 0.9], (1, 32, 400)).astype(dtype)
    weight = (rng.choice([-0.7, 0.7], shape) * rng.uniform(1, 1.01, shape)).astype(dtype)
    weight[:, 0], weight[:, -1] = abs(weight[:, 0]), -abs(weight[:, 0])
    quiet, run = x.astype(float), np.arange(400) % 97 < 40
    quiet[0, 0, run] = quiet[0, -1, run] = 0
    expected, info = reference.conv(quiet, weight.astype(float)), np.finfo(dtype)
    for size in np.geomspace(1, 100, 12) * EPSILON[info.bits] / info.eps:
        x[0, 0, run] = x[0, -1, run] = size
        allowed = EPSILON[info.bits] * cg.conv(abs(x), abs(weight), algorithm="direct")
        assert (abs(cg.conv(x, weight, algorithm="winograd") - expected) <= allowed).all(), size


def test_small_tiles_serve_where_long_ones_do_not_fit():
    options = {"input_dilation": 64, "padding": "full", "algorithm": "winograd"}
    with planning_for(machine_with(8)):  # Wider panels leave no room for any tile.
        assert cg.explain((1, 256, 20), (64, 256, 128), **options).forward.algorithm == "winograd"


def test_a_vocoder_gets_them():
    with planning_for(machine_with(8)):
        plan = cg.explain((4, 2048, 64), (11, 64, 64), layout="NWC", padding=5)
    assert plan.forward.algorithm == "winograd"
    assert ", 11)" in str(plan)
