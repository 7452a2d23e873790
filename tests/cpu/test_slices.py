"""Large kernels on volumes, whose slices are each transformed once."""

import numpy as np
import pytest
from cpu.fences import fenced_back_end, fenced_copy
from cpu.tester import shuffled
from hostile import Exact, Layer, operands
from scipy import signal

import convgrad as cg
from convgrad import reference
from convgrad.cpu.conv.fft import scheme, script, slices
from convgrad.cpu.runtime.hosts import Guest
from convgrad.cpu.runtime.memory import Block
from convgrad.jit.threads import borrowing
from convgrad.reference import definition

LAYERS = {
    "same": Layer("float32", (1, 1, 19, 12, 14), (1, 1, 9, 3, 5), {"padding": "same"}, bias=True),
    "mirrored": Layer(
        "float64",
        (2, 2, 12, 9, 10),
        (2, 1, 8, 4, 3),
        {"groups": 2, "padding": 3, "padding_mode": "reflect", "dilation": (1, 1, 2)},
        last=True,
    ),
    "prepared": Layer(
        "float64", (1, 1, 30, 8, 21), (1, 1, 11, 2, 4), {"padding": 2}, prepared=True
    ),
}


@pytest.fixture
def sliced(monkeypatch):
    """Makes "fft" take slices where it can, in small boxes and rounds. Lists the programs."""
    written, write = [], script._Script.in_slices
    monkeypatch.setattr(script._Script, "in_slices", lambda *a: written.append(write(*a)))
    monkeypatch.setattr(slices.Sliced, "bill", {"step": 1}, raising=False)
    monkeypatch.setattr(slices, "LARGEST_BYTES", scheme.LARGEST_BYTES // 64)
    monkeypatch.setattr(slices, "_RUNS", (8,))
    monkeypatch.setattr(script, "ROUND_BYTES", 60_000)
    return written


@pytest.mark.parametrize("name", LAYERS)
def test_hostile_data_keeps_the_promises(name, sliced):
    layer = LAYERS[name]
    with Guest().hosting():
        for kind in (
            "gaussian",
            "decay",
            "filled_mask nan",
            "infinities",
            "outliers 1e+20",
            "counts",
        ):
            x, weight, *_ = operands(layer, kind, False)
            grad = operands(layer, kind, True)[0]
            bias = np.ones(len(weight), layer.dtype) if layer.bias else None
            y, dx = layer.forward("fft", x, weight, bias), layer.grad_input("fft", grad, weight)
            assert Exact(definition.forward, layer.conv, x, weight, bias).fault(y) is None, kind
            assert Exact(definition.grad_input, layer.conv, grad, weight).fault(dx) is None, kind
    assert sliced


@pytest.mark.parametrize("at_end", [False, True])
def test_in_rounds_between_fences_for_any_threads(at_end, sliced):
    rng = np.random.default_rng(0)
    x, weight = (fenced_copy(rng.random(s), at_end) for s in ((2, 1, 21, 30, 25), (1, 1, 9, 5, 3)))
    results = []
    with fenced_back_end(at_end, parallel_for=shuffled()):
        assert (
            "rounds of" in cg.explain(x.shape, weight.shape, "f8", algorithm="fft").forward.program
        )
        for threads in (1, 5):
            with borrowing(threads):
                results.append(cg.conv(x, weight, algorithm="fft").copy())
    np.testing.assert_array_equal(*results)
    np.testing.assert_allclose(results[0], signal.correlate(x, weight, "valid"), rtol=1e-12)


@pytest.mark.parametrize("size", [(3, 20, 25), (45, 4, 3), (45, 20, 25)])
def test_slices_of_padding_are_left_out(size, sliced):
    """Small slices share a box with those of later runs. The scratch starts full of NaN."""
    rng = np.random.default_rng(0)
    x, weight = rng.random((1, 1, *size)), rng.random((1, 1, 9, 2, 3))
    with Guest(lambda size: np.bitwise_not(block := Block(size).bytes, out=block)).hosting():
        for ends in ((8, 8), (30, 0), (0, 30), (-2, 11), (11, -2)):
            padding = [ends, (0, 0), (0, 0)]
            y = cg.conv(x, weight, padding=padding, algorithm="fft")
            np.testing.assert_allclose(y, reference.conv(x, weight, padding=padding), rtol=1e-12)
    assert sliced


def test_a_large_kernel_takes_slices_in_bounded_scratch():
    plan = cg.explain((4, 1, 500, 500, 500), (1, 1, 31, 31, 31), "f8", padding="same").forward
    assert "slices" in plan.program
    assert plan.scratch_bytes < (32 << 20) + cg.get_num_threads() * (7 << 20)
