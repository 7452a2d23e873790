"""Weights that are a product of one line for each axis, which are applied an axis at a time."""

from functools import reduce

import numpy as np
import pytest
from hostile import Exact, Layer, operands
from hostile_data import KINDS

import convgrad as cg
from convgrad.cpu.conv.direct import separable
from convgrad.cpu.runtime.hosts import Guest
from convgrad.reference import definition

LAYERS = {
    "image": Layer("float32", (2, 1, 70, 91), (1, 1, 9, 7), {"padding": "same"}, bias=True),
    "mirrored": Layer(
        "float64",
        (1, 3, 60, 67),
        (3, 1, 8, 9),
        {"groups": 3, "padding": 4, "padding_mode": "reflect"},
    ),
    "depthwise": Layer("float32", (2, 19, 30, 33), (19, 1, 7, 7), {"groups": 19}, last=True),
    "volume": Layer("float32", (1, 1, 20, 25, 37), (1, 1, 5, 4, 5), {"padding": 2}, prepared=True),
    "slices": Layer("float64", (1, 1, 40, 6, 50), (1, 1, 9, 1, 9)),
}


@pytest.fixture
def sweeps(monkeypatch):
    """Lists the programs that were written for a separable weight, on a runtime of its own."""
    written, start = [], separable.Separable.__init__
    monkeypatch.setattr(separable.Separable, "__init__", lambda *a: written.append(start(*a)))
    with Guest().hosting():
        yield written


def product(layer, draw):
    groups, _, *kernel = layer.weight_shape
    kernels = [reduce(np.multiply.outer, map(draw, kernel)) for _ in range(groups)]
    return np.array(kernels, layer.dtype)[:, None]


def faults(layer, x, grad, weight):
    bias = np.arange(len(weight), dtype=layer.dtype) if layer.bias else None
    y, dx = layer.forward("auto", x, weight, bias), layer.grad_input("auto", grad, weight)
    forward = Exact(definition.forward, layer.conv, x, weight, bias).fault(y)
    return forward or Exact(definition.grad_input, layer.conv, grad, weight).fault(dx)


@pytest.mark.parametrize("name", LAYERS)
def test_hostile_data_keeps_the_promises(name, sweeps):
    layer, rng = LAYERS[name], np.random.default_rng(0)
    lines = {
        "infinities": lambda n: rng.normal(size=n) * (np.arange(n) != 1),
        "near_overflow": lambda n: rng.random(n) / n,
        "denormal_source": lambda n: rng.normal(size=n) * 1e4,
        "bytes": lambda n: rng.integers(1, 5, n) * rng.choice([-3, 2, 3], n),
        "counts": np.ones,
    }
    for kind in (*lines, "gaussian", "decay", "filled_mask nan", "outliers 1e+20", "one_sign"):
        assert kind in KINDS
        x, grad = (operands(layer, kind, backward)[0] for backward in (False, True))
        weight = product(layer, lines.get(kind, lambda n: rng.normal(size=n)))
        assert faults(layer, x, grad, weight) is None, kind
    assert sweeps


@pytest.mark.parametrize("change", [1e-4, -1, np.nan, "zero", "whole"])
def test_one_tap_that_differs_is_not_overlooked(change, sweeps):
    layer = LAYERS["depthwise"]
    x, grad = (operands(layer, "gaussian", backward)[0] for backward in (False, True))
    weight = product(layer, lambda n: np.hanning(n + 2)[1:-1])
    if change == "whole":
        weight = product(layer, lambda n: np.full(n, 2000))
        weight[-1, 0, -1, -1] += 1
    elif change == "zero":
        weight[-1] = 0
    else:
        weight[-1, 0, -1, -1] *= 1 + change
    assert faults(layer, x, grad, weight) is None
    assert not sweeps


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_gaussian_from_its_radius_is_found_and_as_accurate_as_promised(dtype, sweeps):
    steps = np.arange(-12, 13, dtype=dtype)
    weight = np.exp(-(steps[:, None] ** 2 + steps**2) / 32)[None, None]
    weight /= weight.sum()
    x = np.random.default_rng(0).standard_normal((1, 1, 150, 170), dtype)
    y, expected = cg.conv(x, weight), cg.conv(x, weight.astype(float), algorithm="direct")
    assert sweeps
    assert np.linalg.norm(y - expected) < {"float32": 1e-5, "float64": 1e-13}[
        dtype
    ] * np.linalg.norm(y)
    assert "separable" in cg.explain(x.shape, weight.shape, dtype).forward.program


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("rank", [2, 3])
def test_the_lowest_number_as_a_fill_value_overflows_only_where_the_sum_does(rank, dtype, sweeps):
    x = np.ones((1, 1, *[128 if rank == 2 else 40] * rank), dtype)
    x[(..., *[slice(15, 28)] * rank)] = np.finfo(dtype).min
    bell = np.pad(np.exp(-(np.arange(-2, 3) ** 2)), 2)
    weight = reduce(np.multiply.outer, [bell] * rank).astype(dtype)[None, None]
    y, expected = cg.conv(x, weight), cg.conv(x, weight, algorithm="direct")
    assert sweeps
    np.testing.assert_allclose(y, expected, rtol=1e-5)


def test_a_weight_that_changes_between_calls_is_looked_at_again():
    x, weight = np.ones((1, 1, 64, 64), "float32"), np.ones((1, 1, 9, 9), "float32")
    assert (cg.conv(x, weight) == 81).all()
    weight[0, 0, 4, 4] = 2
    assert (cg.conv(x, weight) == 82).all()
