"""The FFT algorithm against the defining sum."""

from __future__ import annotations

import threading
import tracemalloc
from collections.abc import Iterator
from typing import Any

import numpy as np
import pytest

from convgrad.cpu.conv.fft import overlap_save as fft
from convgrad.cpu.conv.fft import tasks as fft_tasks
from convgrad.cpu.conv.fft.tasks import run_tasks
from convgrad.cpu.parts.problem import Array, Axis, Problem

pytestmark = pytest.mark.filterwarnings("error")

MODES: dict[str, Any] = {
    "zeros": "constant",
    "circular": "wrap",
    "reflect": "reflect",
    "symmetric": "symmetric",
    "replicate": "edge",
}
LONG = Problem(3, 2, 2, 3, (Axis(9000, 9000, 65, before=32),))


def definition(p: Problem, x: Array, w: Array, g: Array) -> tuple[Array, Array]:
    """The results of `apply` and `correlate`, in float64."""
    x, w, g = (array.astype(np.float64) for array in (x, w, g))
    for i, a in enumerate(p.axes):
        x = np.moveaxis(x, i + 2, 0)
        spaced = np.zeros(((a.source - 1) * a.spacing + 1, *x.shape[1:]))
        spaced[:: a.spacing] = x
        span = (a.target - 1) * a.stride + a.reach + 1
        widths = (max(a.before, 0), max(span - a.before - len(spaced), 0))
        x = np.pad(spaced, [widths] + [(0, 0)] * (x.ndim - 1), MODES[a.mode])
        x = np.moveaxis(x[max(-a.before, 0) :][:span], 0, i + 2)
    rows = g.reshape(p.batch, p.groups, p.targets, -1)
    y, dw = np.zeros(rows.shape), np.zeros(w.shape)
    for tap in np.ndindex(*w.shape[3:]):
        cells = [
            slice(k * a.dilation, k * a.dilation + a.target * a.stride, a.stride)
            for k, a in zip(tap, p.axes, strict=True)
        ]
        window = x[(slice(None), slice(None), *cells)].reshape(p.batch, p.groups, p.sources, -1)
        y += np.einsum("gts,ngso->ngto", w[(..., *tap)], window)
        dw[(..., *tap)] = np.einsum("ngto,ngso->gts", rows, window)
    return y.reshape(g.shape), dw


def operands(p: Problem, dtype: Any) -> tuple[Array, Array, Array]:
    normal = np.random.default_rng(0).standard_normal
    x = normal((p.batch, p.groups * p.sources, *[a.source for a in p.axes]))
    w = normal((p.groups, p.targets, p.sources, *[a.taps for a in p.axes]))
    g = normal((p.batch, p.groups * p.targets, *[a.target for a in p.axes]))
    return x.astype(dtype), w.astype(dtype), g.astype(dtype)


def both(p: Problem, x: Array, w: Array, g: Array, threads: int = 2) -> tuple[Array, Array]:
    y, dw = np.full_like(g, np.nan, w.dtype), np.full_like(w, np.nan)
    assert fft.decline(p) is None
    assert fft.apply(p, w.dtype, x, w, None, y, False, threads)
    assert fft.correlate(p, w.dtype, x, g, dw, threads)
    return y, dw


def check(p: Problem, x: Array, w: Array, g: Array) -> None:
    tolerance = 1e-5 if w.dtype == np.float32 else 1e-13
    for got, expected in zip(both(p, x, w, g), definition(p, x, w, g), strict=True):
        # The floor serves outputs that read nothing but zeros.
        assert np.linalg.norm(got - expected) <= tolerance * (np.linalg.norm(expected) + 1)


def random_problem(seed: int) -> Problem:
    rng = np.random.default_rng(seed)
    rank = seed % 4 + 1
    size, taps = [(300, 20), (30, 7), (9, 4), (5, 3)][rank - 1]

    def up_to(most: int) -> int:
        return int(rng.integers(1, most + 1))

    def axis() -> Axis:
        mode = str(rng.choice([*MODES, "zeros", "zeros", "zeros"]))
        spacing = up_to(3) if mode == "zeros" else 1
        source, before = up_to(size if up_to(4) > 1 else 3), up_to(2 * taps) - 4
        return Axis(source, up_to(size), up_to(taps), up_to(3), up_to(2), spacing, before, mode)

    return Problem(up_to(3), up_to(3), up_to(3), up_to(3), tuple(axis() for _ in range(rank)))


@pytest.fixture(params=[None, 2048], ids=["usual", "tiny-tasks"])
def budgets(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    """Tiny budgets make small problems split along every axis."""
    if request.param:
        monkeypatch.setattr(fft_tasks, "TASK_BYTES", request.param)
        monkeypatch.setattr(fft_tasks, "SPECTRA_BYTES", request.param)
        monkeypatch.setattr(fft_tasks, "_RATIOS", (3,))
    fft_tasks.plan.cache_clear()
    yield
    fft_tasks.plan.cache_clear()


@pytest.mark.usefixtures("budgets")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_random_problems_match_the_definition(dtype: Any) -> None:
    for seed in range(80):
        p = random_problem(seed)
        check(p, *operands(p, dtype))


@pytest.mark.parametrize("stored", ["int16", "bool", "float16", ">f8"])
def test_any_type_and_strides(stored: str) -> None:
    p = Problem(2, 2, 2, 3, (Axis(20, 20, 5, before=2), Axis(30, 24, 7)))
    x, w, g = operands(p, np.float32)
    x, g = (np.asfortranarray((3 * a).astype(stored))[:, ::-1] for a in (x, g))
    check(p, x, w[..., ::-1], g)


@pytest.mark.usefixtures("budgets")
def test_bias_and_accumulation() -> None:
    p = Problem(2, 2, 2, 3, (Axis(200, 200, 17, before=8),))
    x, w, g = operands(p, np.float64)
    bias = np.arange(6.0)
    expected = g + definition(p, x, w, g)[0] + bias[:, None]
    assert fft.apply(p, w.dtype, x, w, bias, g, True, 2)
    np.testing.assert_allclose(g, expected, atol=1e-12)


def test_same_bits_for_every_thread_count() -> None:
    p = Problem(12, 2, 2, 3, LONG.axes)
    arrays = operands(p, np.float32)
    results = {b"".join(a.tobytes() for a in both(p, *arrays, n)) for n in (1, 2, 3, 7)}
    assert len(results) == 1


def test_large_batches_stay_accurate() -> None:
    p = Problem(100_000, 1, 1, 1, (Axis(6, 4, 3),))
    check(p, *operands(p, np.float32))


@pytest.mark.parametrize("value", [np.nan, np.inf, -3e38])
@pytest.mark.parametrize("operand", range(3))
def test_non_finite_results_are_reported(operand: int, value: float) -> None:
    x, w, g = arrays = operands(LONG, np.float32)
    arrays[operand][-1, -1, ..., -9:] = value
    if operand != 1:
        assert not fft.correlate(LONG, w.dtype, x, g, np.empty_like(w), 2)
    if operand != 2:
        y = g.copy()
        assert not fft.apply(LONG, w.dtype, x, w, None, y, True, 2)
        np.testing.assert_array_equal(y, g)
        assert not fft.apply(LONG, w.dtype, x, w, None, y, False, 2)


@pytest.mark.parametrize(
    "p",
    [
        Problem(4, 8, 1, 1, (Axis(100_000, 100_000, 2048),)),
        Problem(2, 1, 16, 16, (Axis(20_000, 20_000, 512),)),
        Problem(1, 2, 1, 1, (Axis(1000, 1000, 65),) * 2),
    ],
)
def test_scratch_is_within_the_estimate(p: Problem) -> None:
    x, w, g = operands(p, np.float32)
    both(LONG, *operands(LONG, np.float32))  # Importing SciPy is not scratch.
    for correlate in (False, True):
        tracemalloc.start()
        try:
            if correlate:
                fft.correlate(p, w.dtype, x, g, w, 1)
            else:
                fft.apply(p, w.dtype, x, w, None, g, False, 1)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        _, shared, private = fft.estimate(p, w.dtype, correlate)
        assert peak <= shared + private < 64 << 20


def test_declines_a_huge_block() -> None:
    assert fft.decline(Problem(1, 1, 1, 1, (Axis(10, 10, 3, dilation=10**9),)))


@pytest.mark.parametrize("failing", [0, 1, 5])
def test_an_interrupt_stops_and_joins_the_threads(failing: int) -> None:
    def work(index: int) -> int:
        if index == failing:
            raise KeyboardInterrupt
        return index

    before = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt):
        run_tasks(10**9, 3, work, lambda index, result: None)
    assert set(threading.enumerate()) <= before
