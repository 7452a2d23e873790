"""Past a limit, every pass refuses before it plans. Within them, huge steps give right results."""

import itertools
import math

import numpy as np
import pytest
from faults.fuzzing import attempt, fuzz

import convgrad as cg
from convgrad import cpu
from convgrad.geometry import describe

HUGE = 2**40


def ones(shape):
    return np.broadcast_to(np.float32(1), shape)


def copied(mode, **options):
    return {"padding": HUGE, "padding_mode": mode, **options}


PAST = {
    "rank": ((1,) * 7, (1,) * 7, {}, "3 to 6 axes"),
    "length": ((1, 1, 2**48 + 1), (1, 1, 1), {}, r"2\*\*48"),
    "elements": ((2**30, 1, 2**29), (1, 1, 1), {}, r"2\*\*58"),
    "stride": ((1, 1, 5), (1, 1, 3), {"stride": 10**5000}, r"stride.*2\*\*48"),
    "padding": ((1, 1, 5), (1, 1, 3), {"padding": 2**47}, r"padding.*2\*\*48"),
    "dilation": ((1, 1, 5), (1, 1, 3), {"dilation": 2**47}, r"dilation.*2\*\*48"),
    "long kernel": ((1, 1, 5), (1, 1, 2**22 + 1), {"padding": "same"}, r"kernel.*2\*\*22"),
    "large kernel": ((1, 1, 5, 5), (1, 1, 4097, 4096), {"padding": "same"}, r"kernel.*2\*\*24"),
    "phases": ((1, 1, 2000, 2000), (1, 1, 999, 999), {"stride": 1000}, r"stride.*2\*\*16"),
    "input phases": ((1, 1, 9), (1, 1, 2**17), {"input_dilation": 2**17}, r"input_dil.*2\*\*16"),
    "circular": ((1, 1, 5), (1, 1, 3), copied("circular", stride=HUGE), r"padding.*2\*\*20"),
    "replicate": ((1, 1, 5), (1, 1, 3), copied("replicate", dilation=HUGE), r"padding.*2\*\*20"),
}


@pytest.mark.parametrize("name", PAST)
def test_every_pass_refuses_before_it_plans(name, monkeypatch):
    input_shape, weight_shape, options, message = PAST[name]
    monkeypatch.delattr(cpu, "plan")
    monkeypatch.delattr(cpu, "explain")
    x, weight, grad = ones(input_shape), ones(weight_shape), ones((1,) * len(input_shape))
    for function, *arguments in [
        (cg.conv, x, weight),
        (cg.conv_grad_input, grad, weight, input_shape),
        (cg.conv_grad_weight, grad, x, weight_shape),
        (cg.conv_grad_weight_norms, grad, x, weight_shape),
        (cg.conv_backward, grad, x, weight),
        (cg.explain, input_shape, weight_shape),
    ]:
        with pytest.raises(ValueError, match=message):
            function(*arguments, **options)


def test_transposes_and_poolings_have_the_limits_too():
    with pytest.raises(ValueError, match=r"stride.*2\*\*16"):
        cg.conv_transpose(ones((1, 1, 2, 2)), ones((1, 1, 999, 999)), stride=1000)
    with pytest.raises(ValueError, match="3 to 6 axes"):
        cg.max_pool(ones((1,) * 7), 1)
    with pytest.raises(ValueError, match=r"window.*2\*\*48"):
        cg.avg_pool(ones((1, 1, 5)), 2**25, dilation=2**25, padding="same")
    with pytest.raises(ValueError, match=r"output.*2\*\*58"):
        cg.im2col(ones((1, 1, 5, 5)), 1, padding=HUGE)


@pytest.mark.parametrize(
    ("input_shape", "weight_shape", "options"),
    [
        ((1, 1, 2**48), (1, 1, 2**22), {}),
        ((1, 1, 4096, 4096), (1, 1, 4096, 4096), {"stride": 4096}),
        ((1, 1, 512, 512), (1, 1, 256, 256), {"stride": 256}),
        ((1, 1, 1), (1, 1, 1), {"padding": [(0, 2**20 - 1)], "padding_mode": "reflect"}),
    ],
)
def test_the_limits_themselves_are_allowed(input_shape, weight_shape, options):
    assert describe(input_shape, weight_shape, **options).weight_shape == weight_shape


def links(window):
    """1 where an output, through a tap, reads an input cell."""
    table = np.zeros((window.output_size, window.kernel, window.size))
    for output, tap in itertools.product(*map(range, table.shape[:2])):
        at = output * window.stride + tap * window.dilation - window.before
        cell, rest = divmod(at, window.input_dilation)
        if not rest and 0 <= cell < window.size:
            table[output, tap, cell] = 1
    return table


def huge_axis(rng):
    unit = rng.choice([1, 2**16, 2**31, 2**32, 10**12, 2**45])

    def step():
        return rng.choice([1, 2, unit, unit, unit, unit + 1, 2 * unit])

    pair = [rng.choice([0, 1, -1, unit, unit, 2 * unit, -unit]) for _ in range(2)]
    return rng.choice([step(), unit]), step(), rng.choice([1, step()]), pair


def test_huge_steps_over_small_arrays():
    def check(rng):
        names = "stride", "dilation", "input_dilation", "padding"
        options = dict(zip(names, zip(huge_axis(rng), huge_axis(rng), strict=True), strict=True))
        shapes = (2, 2, 4, 3), (3, 2, rng.randint(1, 3), rng.randint(1, 3))
        conv = attempt(describe, *shapes, **options)
        if conv is None or math.prod(conv.output_shape) > 5000:
            return False
        values = np.random.default_rng(rng.getrandbits(32))
        x, weight, grad = (values.integers(-3, 4, s) * 1.0 for s in (*shapes, conv.output_shape))
        taps = np.einsum("pih,qjw->pqijhw", *map(links, conv.windows))
        found = cg.conv(x, weight, **options), *cg.conv_backward(grad, x, weight, **options)[:2]
        expected = [
            np.einsum("pqijhw,nchw,ocij->nopq", taps, x, weight, optimize=True),
            np.einsum("pqijhw,nopq,ocij->nchw", taps, grad, weight, optimize=True),
            np.einsum("pqijhw,nopq,nchw->ocij", taps, grad, x, optimize=True),
        ]
        for result, exact in zip(found, expected, strict=True):
            assert np.linalg.norm(result - exact) <= 1e-13 * np.linalg.norm(exact), options
        return True

    fuzz(check, 150)
