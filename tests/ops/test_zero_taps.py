"""Weights with few taps that are not zero, which are applied without the others."""

import numpy as np
import pytest
from cases import assert_same
from cpu.fences import fenced_back_end, fenced_copy
from cpu.tester import TINY_CACHES, machine_with
from hostile import Exact, Layer, operands

import convgrad as cg
from convgrad.cpu.conv.direct import stencil
from convgrad.cpu.runtime.hosts import Guest
from convgrad.jit.threads import borrowing
from convgrad.reference import definition

LAYERS = {
    "image": Layer("float32", (2, 1, 70, 91), (1, 1, 9, 7), {"padding": "same"}, bias=True),
    "colours": Layer(
        "float64",
        (1, 3, 60, 67),
        (3, 1, 8, 9),
        {"groups": 3, "padding": 4, "padding_mode": "reflect"},
        last=True,
    ),
    "volume": Layer("float32", (1, 1, 20, 25, 37), (1, 1, 5, 4, 5), {"padding": 2}, prepared=True),
    "echo": Layer("float64", (2, 1, 9000), (1, 1, 151)),
}


@pytest.fixture
def stencils(monkeypatch):
    """Lists the programs that were written for such a weight."""
    written, start = [], stencil.Stencil.__init__
    monkeypatch.setattr(stencil.Stencil, "__init__", lambda *a: written.append(start(*a)))
    return written


def few_taps(shape, dtype, seed=0):
    """The corners are zero, and each group lacks one of the taps that the others have."""
    rng, weight = np.random.default_rng(seed), np.zeros(shape, dtype)
    flat = weight.reshape(len(weight), -1)
    taps = rng.choice(np.arange(1, flat.shape[1] - 1), 6, replace=False)
    flat[:, taps] = rng.integers(1, 9, (len(flat), 6)) * rng.choice([-1, 1], 6)
    flat[range(len(flat)), taps[: len(flat)]] = 0
    return weight


@pytest.mark.parametrize("name", LAYERS)
def test_hostile_data_keeps_the_promises(name, stencils):
    layer = LAYERS[name]
    weight = few_taps(layer.weight_shape, layer.dtype)
    bias = np.arange(len(weight), dtype=layer.dtype) if layer.bias else None
    for kind in ("gaussian", "infinities", "filled_mask nan", "outliers 1e+20", "counts"):
        x, grad = (operands(layer, kind, backward)[0] for backward in (False, True))
        with Guest().hosting():
            y, dx = layer.forward("auto", x, weight, bias), layer.grad_input("auto", grad, weight)
        assert Exact(definition.forward, layer.conv, x, weight, bias).fault(y) is None, kind
        assert Exact(definition.grad_input, layer.conv, grad, weight).fault(dx) is None, kind
    assert stencils


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("lanes", [4, 16])
def test_a_cell_that_only_zeros_read_is_not_hidden(bad, lanes, stencils):
    weight, rng = few_taps((1, 1, 9, 9), "float32"), np.random.default_rng(0)
    with fenced_back_end(True, machine_with(lanes, TINY_CACHES)):
        for shape in ((150, 163), (400, 12), (9, 3000)):
            x = fenced_copy(rng.standard_normal((1, 1, *shape), "float32"), True)
            expected = cg.conv(x, weight)
            x[0, 0, 0, 0] = x[0, 0, -1, -1] = bad
            expected[0, 0, 0, 0] = expected[0, 0, -1, -1] = np.nan
            for threads in (1, 7):
                with borrowing(threads):
                    np.testing.assert_array_equal(cg.conv(x, weight), expected)
    assert stencils


def test_a_weight_that_changes_between_calls_is_looked_at_again():
    x, weight = np.ones((1, 1, 200, 200), "float32"), np.zeros((1, 1, 9, 9), "float32")
    for taps, total in [([], 0), ([3, 40], 2), ([7], 3), (range(0, 81, 2), 43), ([1], 44)]:
        weight.reshape(-1)[list(taps)] = 1
        assert_same(cg.conv(x, weight), np.full((1, 1, 192, 192), total, "float32"))
    weight[...] = 0
    weight[0, 0, 2, 3] = np.nan
    assert np.isnan(cg.conv(x, weight)).all()
    assert "not zero" in cg.explain(x.shape, weight.shape).forward.program
