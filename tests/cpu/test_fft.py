"""The FFT algorithm, inside fences, against the definition or SciPy in float64."""

import re

import numpy as np
import pytest
from cases import Case, assert_close, assert_same, random_case
from cpu import tester
from cpu.fences import fenced_back_end
from scipy import signal

import convgrad as cg
from convgrad import cpu, reference
from convgrad.cpu.conv.fft import slices
from convgrad.cpu.conv.report import report
from convgrad.geometry import Epilogue, Kind, Op

DTYPES = [np.dtype("float32"), np.dtype("float64")]
LONG = tester.layer((3, 4, 9000), (6, 2, 65), {"padding": 32, "groups": 2})

# Input, weight and options.
LAYERS = {
    "rows that share their zeros": ((2, 1, 21, 19), (1, 1, 15, 17), {"padding": "same"}),
    "uneven zeros": ((1, 1, 5, 9, 8), (2, 1, 7, 6, 11), {"padding": ((6, 2), (1, 9), (7, 7))}),
    "many boxes": ((1, 1, 150, 170), (1, 1, 5, 7), {"padding": (4, 0)}),
    "blocks of channels": ((2, 37, 150), (35, 37, 9), {}),
    "spectra made by each chunk": ((3, 66, 700), (66, 2, 21), {"groups": 33}),
    "spectra made for each box": ((2, 30, 1100), (21, 30, 2), {"dilation": 1000}),
    "phases": ((2, 2, 40, 50), (3, 2, 9, 11), {"stride": (3, 2), "input_dilation": (2, 5)}),
    "taps on inserted zeros": ((2, 2, 99), (3, 2, 8), {"stride": 6, "input_dilation": 2}),
    "folded phases": (
        (2, 2, 40, 50),
        (3, 2, 13, 13),
        {"stride": (6, 7), "padding": 12, "padding_mode": ("reflect", "replicate")},
    ),
    "wide dilation": ((1, 1, 50), (2, 1, 3), {"dilation": 200_000, "padding": 200_000}),
}


def outline(case, kind=Kind.CONV, dtype=DTYPES[0]):
    return report(Op(kind, case.conv, "fft"), dtype)


def check(case, dtype):
    arrays = case.arrays("float32")
    return tester.check(case, arrays, tester.definition(case, arrays), "fft", dtype)


def test_random_layers_match_the_definition():
    served = [len(check(random_case(seed), DTYPES[seed % 2])) == 6 for seed in range(40)]
    assert sum(served) > 30


@pytest.mark.parametrize("name", LAYERS)
def test_each_way_to_cut_the_work(name):
    assert len(check(tester.layer(*LAYERS[name]), DTYPES[1])) == 6


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_each_width_of_vector(lanes):
    with tester.planning_for(tester.machine_with(lanes)):
        for dtype in DTYPES:
            assert len(check(tester.layer(*LAYERS["rows that share their zeros"]), dtype)) == 6


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("size", "taps"),
    [((300_000,), (140_001,)), ((420, 90), (401, 333)), ((20, 30, 40), (41, 61, 61))],
)
def test_a_kernel_too_large_for_one_transform_goes_in_pieces(size, taps, dtype, monkeypatch):
    monkeypatch.setattr(slices, "_RUNS", ())  # a volume would be taken in slices
    case = tester.layer((1, 1, *size), (1, 1, *taps), {"padding": "same"})
    x, weight, _, grad = case.arrays("float32")
    padded = np.pad(x[0, 0].astype("f8"), [(n // 2, n // 2) for n in taps])
    y, dw = (signal.correlate(padded, a[0, 0].astype("f8"), "valid", "fft") for a in (weight, grad))
    x, weight, grad = (array.astype(dtype) for array in (x, weight, grad))
    options, tolerance = {**case.options, "algorithm": "fft"}, tester.TOLERANCES[dtype.name]
    with fenced_back_end(True) as guest:
        assert_close(cg.conv(x, weight, **options)[0, 0], y, tolerance)
        assert_close(cg.conv_grad_weight(grad, x, weight.shape, **options)[0, 0], dw, tolerance)
    assert not guest.doubts
    assert "pieces" in outline(case, dtype=dtype).program


@pytest.mark.parametrize("stored", ["int16", "bool", "float16", ">f8", "complex64"])
def test_any_type_and_strides(stored):
    case = tester.layer((2, 4, 20, 30), (6, 2, 5, 7), {"padding": (2, 0), "groups": 2})
    x, grad = (np.asfortranarray(a)[:, ::-1] for a in case.arrays(stored)[::3])
    _, weight, bias, _ = case.arrays("complex64" if stored == "complex64" else "float32")
    arrays = x, weight[..., ::-1], bias, grad
    expected = tester.definition(case, arrays)
    for name, result in tester.run_passes(case, arrays, "fft"):
        assert_close(result, expected[name], 1e-3 if result.dtype == "float16" else 1e-5)


def test_the_whole_epilogue():
    x, weight, bias, residual = LONG.arrays()
    scale, out = np.linspace(-1, 1, 6), np.full_like(residual, np.nan)
    op = Op(Kind.CONV, LONG.conv, "fft", epilogue=Epilogue(True, True, True, "relu6"))
    arrays = x, weight, bias, scale, residual, out
    cpu.plan(op, *arrays).run(*arrays)
    sums = reference.conv(x, weight, **LONG.options)
    assert_close(out, np.clip(sums * scale[:, None] + bias[:, None] + residual, 0, 6), 1e-13)


def test_each_example_gets_its_own_gradient():
    x, weight, _, grad = LONG.arrays()
    options = {**LONG.options, "algorithm": "fft"}
    each = cg.conv_grad_weight(grad, x, weight.shape, per_example=True, **options)
    for n, found in enumerate(each):
        one = slice(n, n + 1)
        assert_close(
            found,
            reference.conv_grad_weight(grad[one], x[one], weight.shape, **LONG.options),
            1e-13,
        )


def test_kept_spectra_serve_every_size():
    rng = np.random.default_rng(0)
    weight = rng.standard_normal((3, 2, 9, 11))
    blur = cg.prepare(weight, padding="same", algorithm="fft")
    for size in ((5, 7), (30, 31), (31, 30), (140, 90), (3, 400)):
        x = rng.standard_normal((1, 2, *size))
        assert_close(blur(x), reference.conv(x, weight, padding="same"), 1e-13)


@pytest.mark.parametrize(
    "case", [LONG, tester.layer(*LAYERS["folded phases"])], ids=["long", "folded"]
)
def test_same_bits_for_any_threads_in_any_order(case):
    arrays, results, threads = case.arrays("float32"), [], cg.get_num_threads()
    try:
        for count in (1, 3, 64):
            cg.set_num_threads(count)
            with tester.planning_for(parallel_for=tester.shuffled(count)):
                results.append([result for _, result in tester.run_passes(case, arrays, "fft")])
    finally:
        cg.set_num_threads(threads)
    for first, *others in zip(*results, strict=True):
        for other in others:
            assert_same(other, first)


def test_large_batches_stay_accurate():
    assert len(check(tester.layer((100_000, 1, 6), (1, 1, 3), {}), DTYPES[0])) == 6


@pytest.mark.parametrize("value", [np.nan, np.inf, -3e38])
@pytest.mark.parametrize("operand", [0, 1, 3])
def test_sums_that_are_not_finite_are_redone_directly(operand, value):
    arrays = LONG.arrays("float32")
    arrays[operand][-1, -1, -9:] = value
    pairs = zip(*(tester.run_passes(LONG, arrays, way) for way in ("fft", "direct")), strict=True)
    for (_, found), (_, expected) in pairs:
        assert_same(np.isfinite(found), np.isfinite(expected))


@pytest.mark.parametrize("kind", [Kind.CONV, Kind.GRAD_WEIGHT])
@pytest.mark.parametrize(
    ("input_shape", "weight_shape"),
    [
        ((2, 256, 20_000), (256, 256, 512)),
        ((1, 1, 4000, 4000), (1, 1, 301, 301)),
        ((1, 512, 7, 7), (512, 512, 3, 3)),
    ],
)
def test_scratch_is_bounded(input_shape, weight_shape, kind):
    program = outline(Case(0, input_shape, weight_shape, {}), kind).program

    def taken(owner):
        lines = "".join(re.findall(f"{owner} bytes: .*", program))
        return sum(int(n.replace(",", "")) for n in re.findall(r"\d[\d,]*", lines))

    for_rescue = 5 << 20 if kind is Kind.CONV else 0
    assert 0 < taken("each thread's") <= (2 << 20) + for_rescue + 4 * 64  # spectra are skewed
    assert taken("shared") <= max(13 << 20, 7 * 4 * np.prod(weight_shape))


def test_declines_where_every_tap_meets_an_inserted_zero():
    options = {"stride": 2, "input_dilation": 2, "dilation": 2, "padding": 1, "algorithm": "fft"}
    with pytest.raises(ValueError, match="every tap meets an inserted zero"):
        cg.conv(np.ones((1, 1, 40)), np.ones((1, 1, 5)), **options)


def test_long_kernels_choose_it_and_short_ones_do_not():
    def chosen(taps):
        case = Case(0, (1, 1, 100_000), (1, 1, taps), {})
        return report(Op(Kind.CONV, case.conv), DTYPES[0]).algorithm

    assert chosen(1024) == "fft" != chosen(3)


def test_norms_of_more_examples_than_are_held_at_once():
    case = tester.layer((70, 4, 5000), (4, 4, 4096), {})
    x, weight, _, grad = case.arrays("float32")
    norms = cg.conv_grad_weight_norms(grad, x, weight.shape, algorithm="fft")
    for n in (0, 69):
        pairs = ((a.astype("f8"), b.astype("f8")) for a in x[n] for b in grad[n])
        expected = np.linalg.norm([np.correlate(a, b) for a, b in pairs])
        assert norms[n] == pytest.approx(expected, rel=1e-5)
