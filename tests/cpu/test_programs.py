"""What holds for every convolution's program: for all sizes, offers, threads and hosts."""

import os
import re
from itertools import cycle

import numpy as np
import pytest
from cases import assert_close, assert_same
from cpu.fences import fenced_back_end, fenced_copy
from cpu.tester import (
    LAYERS,
    TINY_CACHES,
    TOLERANCES,
    bits,
    check,
    definition,
    layer,
    machine_with,
    planning_for,
    run_passes,
    served,
    shuffled,
)
from cpu.trials import ALGORITHMS

import convgrad as cg
from convgrad import reference
from convgrad.cpu.runtime.program import Program
from convgrad.geometry import MODES
from convgrad.jit.threads import borrowing

every_algorithm = pytest.mark.parametrize("algorithm", ["auto", *ALGORITHMS])


def count_programs(written):
    return 1 + sum(map(count_programs, written.others.values()))


def programs_of(case, algorithm):
    """What `explain` prints for each pass, or nothing if the algorithm declines."""
    shapes, options = (case.input_shape, case.weight_shape), case.options
    plan = served(lambda: cg.explain(*shapes, algorithm=algorithm, **options), algorithm)
    passes = ("forward", "grad_input", "grad_weight", "backward") if plan else ()
    return [getattr(plan, name).program for name in passes]


# A weight, options, and whether the channels come last.
SIZELESS = {
    "plain": ((20, 9, 3, 3), {"groups": 2}, False),
    "strided": ((16, 16, 4, 3), {"groups": 2, "stride": (2, 1)}, True),
    "depthwise": ((16, 1, 3, 3), {"groups": 16}, True),
    "wrapped": ((4, 3, 5), {"groups": 2, "padding_mode": "circular"}, False),
}


@pytest.mark.parametrize(
    ("name", "algorithm"),
    [
        *zip(cycle(["plain", "strided", "depthwise", "wrapped"]), [*ALGORITHMS, "auto"]),
        ("plain", "winograd"),
        ("wrapped", "dense"),
        ("depthwise", "depthwise"),
    ],
)
def test_one_program_serves_many_sizes_whatever_came_before(name, algorithm, monkeypatch):
    written, finish = [], Program.finish
    monkeypatch.setattr(Program, "finish", lambda program: written.append(1) or finish(program))
    weight_shape, options, last = SIZELESS[name]
    rng, rank = np.random.default_rng(0), len(weight_shape) - 2
    at_end, channels, earlier = name < "q", weight_shape[1] * options["groups"], []
    with fenced_back_end(at_end, machine_with(caches=TINY_CACHES)) as guest, borrowing(3):
        for _ in range(24):
            space = rng.integers(7, 30 if rank == 2 else 900, rank).tolist()
            padding = rng.integers(-1, 4, (rank, 2)).tolist()
            shape = int(rng.integers(1, 4)), channels, *space
            case = layer(shape, weight_shape, {**options, "padding": padding}, last)
            arrays = case.arrays("float32")
            expected = definition(case, arrays)
            for place in (0, 3):  # the data's strides are sizes too
                flip = rng.integers(arrays[place].ndim, size=rng.integers(2)).tolist()
                arrays[place] = np.flip(fenced_copy(np.flip(arrays[place], flip), at_end), flip)
            results = run_passes(case, arrays, algorithm)
            assert len(results) == 6
            for role, result in results:
                assert_close(result, expected[role], TOLERANCES["float32"])
            earlier.append((case, bits(results)))
            guest.ready.clear()
        assert not guest.doubts
        # Else this would show nothing: of the four calls a size, a good part wrote no program.
        assert len(written) <= 2 * len(earlier)
    for case, seen in earlier[-2:]:
        with planning_for(guest.machine), borrowing(1):
            assert bits(run_passes(case, case.arrays("float32"), algorithm)) == seen


# Input, weight and options, and what at least one of its programs must say at some prices.
OFFERS = {
    "dense": [
        ((2, 8, 41, 43), (8, 4, 8, 8), {"stride": 2, "groups": 2}, "phases as channels"),
        ((2, 48, 21, 23), (24, 24, 3, 3), {"groups": 2}, "apply the weight and correlate"),
        ((3, 2, 61, 47), (90, 1, 5, 3), {"groups": 2, "stride": 2, "padding": 3}, "taps as"),
        ((5, 70, 8, 9), (24, 70, 7, 7), {}, "taps as"),
    ],
    "depthwise": [
        ((2, 70, 21, 23), (70, 1, 3, 3), {"groups": 70}, "apply the weight and correlate"),
        ((2, 40, 13, 23), (60, 2, 4, 2), {"groups": 20, "stride": 2}, "groups in the lanes"),
    ],
    "rows": [
        ((2, 2, 21, 75), (5, 2, 4, 4), {"stride": 2}, "phases as channels"),
        ((2, 12, 21, 75), (12, 2, 3, 3), {"groups": 6}, "apply the weight and correlate"),
    ],
    "winograd": [
        ((2, 20, 21, 23), (24, 20, 3, 3), {"padding": 1}, "apply the weight and correlate"),
        ((2, 130, 9, 11), (100, 130, 3, 3), {"padding": 1}, "tiles shared"),
        ((1, 6, 7, 8, 9), (9, 6, 2, 3, 3), {"stride": (1, 1, 2)}, "weights shared"),
        ((1, 24, 17, 18), (24, 24, 3, 3), {"padding": 3, "dilation": 3}, "F(3x3, 3x3)"),
        ((1, 16, 6, 12, 12), (16, 16, 3, 3, 3), {"padding": 1}, "F(2x4x4, 3x3x3)"),
    ],
}


@pytest.mark.parametrize(
    ("algorithm", "number"), [(name, n) for name in OFFERS for n in range(len(OFFERS[name]))]
)
def test_offers_that_win_only_at_other_prices(algorithm, number):
    *shapes, options, wanted = OFFERS[algorithm][number]
    case = layer(*shapes, options, last=number % 2 == 1)
    arrays, seen = case.arrays("float32"), set()
    expected = definition(case, arrays)
    for skew in range(6):
        with planning_for(machine_with(caches=TINY_CACHES, skew=skew)), borrowing(1):
            # Of each pass: the offers' names, and those of the stages.
            names = {
                (position, line if line.startswith(algorithm) else line.partition(":")[0].strip())
                for position, text in enumerate(programs_of(case, algorithm))
                for line in text.splitlines()
            }
            if names - seen:
                assert check(case, arrays, expected, algorithm, "float32", threads=[64])
            seen |= names
    assert any(wanted in name for _, name in seen), seen


def test_shared_tiles_in_several_rounds():
    case = layer((5, 96, 46, 50), (80, 96, 3, 3), {"padding": 1}, last=True)
    for skew in range(100):
        with planning_for(machine_with(caches=TINY_CACHES, skew=skew)), borrowing(1):
            if all("rounds of" in text for text in programs_of(case, "winograd")[:2]):
                arrays = case.arrays("float32")
                assert check(case, arrays, definition(case, arrays), "winograd", "float32", [7])
                return
    pytest.fail("no prices gave rounds")


@pytest.mark.parametrize(
    ("name", "last"), [("boxes", True), ("depthwise", False), ("mirrored", False)]
)
def test_the_same_bits_for_every_count_of_threads_and_cores(name, last, monkeypatch):
    case = layer(*LAYERS[name], last)
    arrays = case.arrays("float32")
    with borrowing(1):
        alone = bits(run_passes(case, arrays, "auto"))
    for threads in (2, 3, 7):  # the process's own pool and scratch
        with borrowing(threads):
            assert bits(run_passes(case, arrays, "auto")) == alone
    for first, cores in enumerate((1, 96), 2):
        monkeypatch.setattr(os, "cpu_count", lambda cores=cores: cores)
        with planning_for(parallel_for=shuffled(first)):
            for threads in range(first, 65, 2):
                with borrowing(threads):
                    assert bits(run_passes(case, arrays, "auto")) == alone, threads


@pytest.mark.parametrize(
    ("mode", "algorithm"),
    [("circular", "dense"), ("reflect", "depthwise"), ("symmetric", "rows"), ("replicate", "auto")],
)
def test_wide_copied_padding_folds_back_in_one_order(mode, algorithm):
    case = layer((1, 16, 5, 6), (16, 8, 3, 3), {"padding": 70, "padding_mode": mode, "groups": 2})
    x, weight, _, grad = case.arrays("float32")
    options, found = {**case.options, "algorithm": algorithm}, set()
    with fenced_back_end(True, parallel_for=shuffled()):
        for threads in (1, 2, 7, 64):
            with borrowing(threads):
                dx = cg.conv_grad_input(grad, weight, x.shape, **options)
            found.add(dx.tobytes())
    exact = reference.conv_grad_input(grad.astype("f8"), weight, x.shape, **case.options)
    assert_close(dx, exact, TOLERANCES["float32"])
    assert len(found) == 1


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("mode", [mode for mode in MODES if mode != "zeros"])
def test_the_gradient_of_padding_far_larger_than_the_input(mode, dtype):
    # Thousands of ones reach each cell. Added one by one, 16 bits would stop at 2048 or at 256.
    if dtype == "bfloat16":
        dtype = pytest.importorskip("ml_dtypes").bfloat16
    for space, padding in [((2,), 9000), ((1, 3), 50), ((2, 2), (0, 3000))]:
        options = {"padding": padding, "padding_mode": mode}
        case = layer((2, 2, *space), (1, 2, *[1] * (len(space) - 1), 2), options)
        grad, weight = np.ones(case.conv.output_shape, dtype), np.ones(case.weight_shape, dtype)
        exact = reference.conv_grad_input(
            grad.astype("f8"), weight.astype("f8"), case.input_shape, **case.options
        )
        with fenced_back_end(True):
            dx = cg.conv_grad_input(grad, weight, case.input_shape, **case.options)
        assert dx.dtype == dtype
        assert_same(dx.astype("f8"), exact.astype(dtype).astype("f8"))


@every_algorithm
@pytest.mark.parametrize(("name", "skew"), [("boxes", None), ("strided", 0), ("depthwise", 1)])
def test_the_weight_gradient_has_the_same_bits_whatever_else_is_wanted(name, skew, algorithm):
    case = layer(*LAYERS[name], last=name == "boxes")
    x, weight, _, grad = case.arrays("float32")
    options = {**case.options, "algorithm": algorithm}
    with planning_for(machine_with(skew=skew), shuffled()):
        alone = cg.conv_grad_weight(grad, x, weight.shape, **options)
        for threads, wrt in [(2, ("weight",)), (1, ("input", "weight")), (7, ("input", "weight"))]:
            with borrowing(threads):
                assert_same(cg.conv_backward(grad, x, weight, wrt=wrt, **options)[1], alone)


ORDINARY = [
    ((32, 3, 224, 224), (64, 3, 7, 7), {"stride": 2, "padding": 3}),
    ((32, 64, 56, 56), (64, 64, 3, 3), {"padding": 1}),
    ((32, 512, 7, 7), (512, 512, 3, 3), {"padding": 1}),
    ((32, 1024, 14, 14), (2048, 1024, 1, 1), {"stride": 2}),
    ((32, 960, 14, 14), (960, 1, 7, 7), {"padding": 3, "groups": 960}),
    ((8, 3, 224, 224), (768, 3, 16, 16), {"stride": 16}),
    ((2, 256, 65, 65), (256, 256, 3, 3), {"padding": 12, "dilation": 12}),
    ((2, 32, 64, 64, 64), (64, 32, 3, 3, 3), {"padding": 1}),
    ((8, 512, 3000), (512, 512, 3), {"padding": 1}),
    ((1, 3, 2160, 3840), (3, 1, 5, 5), {"padding": 2, "groups": 3, "padding_mode": "reflect"}),
]


@pytest.mark.parametrize("number", range(len(ORDINARY)))
def test_a_thread_needs_at_most_two_mebibytes_of_scratch(number):
    for last, threads, lanes in [(number % 2, 1, 8), (1 - number % 2, 64, 16)]:
        with planning_for(machine_with(lanes)), borrowing(threads):
            texts = programs_of(layer(*ORDINARY[number], last), "auto")
        for line in re.findall("each thread's bytes: .*", "\n".join(texts)):
            assert sum(int(n.replace(",", "")) for n in re.findall(r"\d[\d,]*", line)) <= 2 << 20
        assert any("each thread's bytes" in text for text in texts)


@pytest.mark.parametrize("algorithm", ["dense", "depthwise", "rows"])
@pytest.mark.parametrize(("targets", "side"), [(1, 40), (64, 64), (64, 201)])
def test_the_running_sums_of_a_large_kernel(targets, side, algorithm):
    case = layer((1, 64, 300, 300), (64 * targets, 1, side, side), {"groups": 64})
    with planning_for(machine_with(16)), borrowing(1):
        text = programs_of(case, algorithm)[2]
    size = int(re.search(r"running sums ([\d,]+)", text)[1].replace(",", ""))
    assert size <= max(1 << 20, 4 * 64 * side**2)


# A weight, options, and the range of the input's lengths.
CHANGING = {
    "frames": ((4, 1, 50), {"stride": 20}, (60, 400)),
    "mirrored frames": ((4, 1, 50), {"stride": 20, "padding_mode": "reflect"}, (60, 400)),
    "patches": ((8, 3, 6, 6), {"stride": 6}, (20, 50)),
    "gaps": ((16, 16, 2), {"stride": 9, "dilation": 2}, (20, 200)),
    "resampling": ((1, 1, 61), {"stride": 14, "input_dilation": 15}, (60, 400)),
}


@pytest.mark.parametrize("algorithm", ["direct", "fft"])
@pytest.mark.parametrize("name", CHANGING)
def test_same_padding_on_changing_sizes_needs_few_programs(name, algorithm, monkeypatch):
    written, finish = [], Program.finish
    monkeypatch.setattr(Program, "finish", lambda program: written.append(1) or finish(program))
    weight_shape, options, lengths = CHANGING[name]
    rng = np.random.default_rng(0)
    with fenced_back_end(algorithm == "fft") as guest, borrowing(1):
        for _ in range(16):
            shape = 2, weight_shape[1], *rng.integers(*lengths, len(weight_shape) - 2).tolist()
            case = layer(shape, weight_shape, {**options, "padding": "same"}, name == "gaps")
            arrays = case.arrays("float32")
            expected = definition(case, arrays)
            for role, result in run_passes(case, arrays, algorithm):
                assert_close(result, expected[role], TOLERANCES["float32"])
            guest.ready.clear()
        assert not guest.doubts
    assert len(written) <= 14  # for 64 calls, of four kinds


def test_the_slabs_of_copied_padding_do_not_multiply_the_programs(monkeypatch):
    written, finish = [], Program.finish
    monkeypatch.setattr(Program, "finish", lambda program: written.append(1) or finish(program))
    weight, options = np.ones((16, 1, 15, 15), "f4"), {"padding": 7, "padding_mode": "reflect"}
    with planning_for():
        for space in np.random.default_rng(0).integers(40, 120, (30, 2)).tolist():
            grad = np.full((1, 16, *space), 0.5, "f4")
            dx = cg.conv_grad_input(grad, weight / 225, grad.shape, groups=16, **options)
            assert np.isclose(dx.sum(dtype="f8"), grad.sum(dtype="f8"))
    assert len(written) <= 10


def test_an_infinity_reaches_only_its_own_taps_through_a_dilated_input():
    x, weight_shape = np.ones((1, 1, 9), "f4"), (1, 1, 11)
    x[0, 0, 0] = np.inf
    for before in range(5):
        options = {"input_dilation": 5, "padding": [(before, 0)]}
        grad = np.ones((1, 1, 31 + before), "f4")
        dw = cg.conv_grad_weight(grad, x, weight_shape, algorithm="direct", **options).ravel()
        assert np.isposinf(dw[: before + 1]).all() and np.isfinite(dw[before + 1 :]).all()


@pytest.mark.parametrize("algorithm", ["dense", "winograd"])
def test_a_team_of_partial_sums_has_the_same_bits_in_one_copy_or_many(algorithm):
    case = layer((8, 16, 64, 64), (16, 16, 3, 3), {"padding": 1}, last=True)
    x, weight, _, grad = case.arrays("float32")
    results, sizes = [], []
    for threads in (1, 64):
        with planning_for(parallel_for=shuffled()), borrowing(threads):
            results.append(
                cg.conv_grad_weight(grad, x, weight.shape, algorithm=algorithm, **case.options)
            )
            sizes.append(re.search(r"partial sums ([\d,]+)", programs_of(case, algorithm)[2])[1])
    assert int(sizes[0].replace(",", "")) < int(sizes[1].replace(",", ""))
    assert_same(*results)
