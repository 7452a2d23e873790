"""Holding every algorithm to every promise, in all passes.

`check` runs inside fences, so a stray access ends the process with a traceback.
"""

import tracemalloc
from itertools import product

import numpy as np
import pytest
from cases import assert_close, assert_same, random_case
from cpu.fences import VIEWS, fenced_back_end, fenced_copy
from cpu.tester import (
    LAYERS,
    TINY_CACHES,
    TOLERANCES,
    check,
    definition,
    layer,
    machine_with,
    planning_for,
    run_passes,
    solved,
)

import convgrad as cg
from convgrad import reference
from convgrad.cpu.conv import planner
from convgrad.jit import Kernel
from convgrad.jit.threads import borrowing

LOCAL = {"direct", *(algorithm.name for algorithm in planner.ALGORITHMS if algorithm.local)}

every_algorithm = pytest.mark.parametrize("algorithm", [each.name for each in planner.ALGORITHMS])
both_types = pytest.mark.parametrize("dtype", TOLERANCES)
both_layouts = pytest.mark.parametrize("last", [False, True], ids=["first", "last"])

STORAGE = {
    **{name: view for name, view in VIEWS.items() if name != "contiguous"},
    "broadcast": lambda array, end: np.broadcast_to(fenced_copy(array[..., :1], end), array.shape),
}


@pytest.fixture
def fences():
    with fenced_back_end(at_end=True):
        yield


class TestInsideFences:
    @every_algorithm
    def test_complex_cases(self, algorithm):
        served = 0
        for seed in range(1000, 1008):
            case = random_case(seed, wide=seed % 2 == 1)
            print(case)  # shown if the case fails
            arrays = case.arrays("complex64")
            served += bool(check(case, arrays, definition(case, arrays), algorithm, "complex64"))
        assert served >= 3

    @every_algorithm
    @both_layouts
    @pytest.mark.parametrize("name", LAYERS)
    def test_accuracy_and_same_bits(self, name, last, algorithm):
        case, arrays, expected = solved(name, last)
        # Precisions alternate, so that each meets every layer and both layouts in half the time.
        dtype = list(TOLERANCES)[(list(LAYERS).index(name) + last) % 2]
        with borrowing(1):
            alone = check(case, arrays, expected, algorithm, dtype, threads=[(3, 7)[last]])
        assert alone or (algorithm, name) == ("winograd", "pointwise")

    @every_algorithm
    @both_layouts
    @pytest.mark.parametrize("view", STORAGE)
    @pytest.mark.usefixtures("fences")
    def test_any_strides(self, view, last, algorithm):
        case = layer((2, 32, 9, 21), (32, 16, 3, 3), {"groups": 2}, last)
        arrays = [STORAGE[view](array, True) for array in case.arrays("float32")]
        expected = definition(case, arrays)
        results = run_passes(case, arrays, algorithm)
        assert len(results) == 6
        for name, result in results:
            assert_close(result, expected[name], TOLERANCES["float32"])

    @every_algorithm
    @both_layouts
    @pytest.mark.usefixtures("fences")
    def test_per_example_gradients(self, last, algorithm):
        case, (x, weight, _, grad), expected = solved("boxes", last)
        options = {**case.options, "algorithm": algorithm}
        result = cg.conv_grad_weight(grad, x, weight.shape, per_example=True, **options)
        first = reference.conv_grad_weight(
            grad[:1], x[:1].astype("f8"), weight.shape, **case.options
        )
        assert_close(result[0], first, TOLERANCES["float32"])
        assert_close(result.sum(0), expected["dw"], TOLERANCES["float32"])

    @every_algorithm
    def test_strides_longer_than_the_kernel(self, algorithm):
        for taps, stride, dilation in [(4, 5, 1), (4, 8, 1), (6, 7, 1), (5, 8, 9), (2, 16, 1)]:
            options = {"stride": (2, stride), "dilation": (1, dilation), "padding": (0, -1)}
            case = layer((2, 8, 7, 61), (6, 4, 3, taps), {**options, "groups": 2}, stride % 2)
            arrays = case.arrays("float32")
            served = check(case, arrays, definition(case, arrays), algorithm, "float32")
            assert served or (algorithm == "winograd" and dilation > 1)

    @pytest.mark.parametrize("algorithm", ["auto", "dense", "depthwise", "rows"])
    def test_windows_that_mostly_miss_the_input(self, algorithm):
        # Only the middle tap, or only the middle window, meets the input, however far the rest is.
        arrays = layer((2, 4, 10), (6, 2, 3), {"groups": 2}).arrays("float32")[:3]
        for name in ("dilation", "stride"):
            near, far = (
                layer((2, 4, 10), (6, 2, 3), {"groups": 2, name: step, "padding": step})
                for step in (50, 2**40)
            )
            operands = [*arrays, near.arrays("float32")[3]]
            assert check(far, operands, definition(near, operands), algorithm, "float32")

    @every_algorithm
    def test_work_cut_for_tiny_caches(self, algorithm):
        with planning_for(machine_with(caches=TINY_CACHES)):
            assert check(*solved("boxes", True), algorithm, "float32")

    @every_algorithm
    @both_types
    @both_layouts
    @pytest.mark.usefixtures("fences")
    def test_non_finite_values_reach_only_their_own_sums(self, last, dtype, algorithm):
        # Without padding or strides, no product with a made-up zero blurs the expected pattern,
        # except in the input gradient of a non-finite weight.
        case = layer((2, 6, 13, 19), (10, 3, 3, 3), {"groups": 2}, last)
        for operand, value in product(range(4), (np.nan, np.inf)):
            for place in (0, -1, case.arrays()[operand].size // 3):
                arrays = case.arrays(dtype)
                arrays[operand].flat[place] = value
                expected = definition(case, arrays)
                results = run_passes(case, arrays, algorithm)
                assert len(results) == 6
                for name, result in results:
                    check_non_finite(case, (operand, name), result, expected[name], dtype)


def check_non_finite(case, origin, result, expected, dtype):
    spoiled = ~np.isfinite(expected)
    assert_same(result[spoiled], expected[spoiled].astype(dtype))
    excused = spoiled
    if origin == (1, "dx"):
        others = tuple(a for a, letter in enumerate(case.options["layout"]) if letter != "C")
        excused = np.broadcast_to(spoiled.any(others, keepdims=True), spoiled.shape)
    assert np.isfinite(result[~excused]).all(), origin
    assert_close(result[~excused], expected[~excused], TOLERANCES[dtype])


@every_algorithm
@pytest.mark.parametrize("options", [{"stride": 2}, {"padding": [(0, -5)]}], ids=["tail", "crop"])
def test_a_nan_that_is_never_read_spoils_nothing(options, algorithm):
    case = layer((2, 64, 100), (2, 32, 3), {**options, "groups": 2})
    arrays = case.arrays("float32")
    expected = definition(case, arrays)
    arrays[0][..., -1] = np.nan
    assert check(case, arrays, expected, algorithm, "float32")


@pytest.mark.parametrize("algorithm", sorted(LOCAL))
@both_layouts
def test_local_algorithms_are_exact_on_small_integers(algorithm, last):
    case = layer(*LAYERS["strided"], last)
    arrays = case.arrays("float32", integers=True)
    expected = definition(case, arrays)
    for name, result in run_passes(case, arrays, algorithm):
        assert_same(result, expected[name].astype("float32"))


@every_algorithm
def test_a_long_weight_gradient_does_not_drift(algorithm):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((500, 2, 4002), "float32")
    grad = rng.standard_normal((500, 2, 4000), "float32")
    taps = [np.einsum("ncw,ncw->c", grad, x[..., k : k + 4000], dtype="f8") for k in range(3)]
    result = cg.conv_grad_weight(grad, x, (2, 1, 3), groups=2, algorithm=algorithm)
    assert_close(result, np.stack(taps, -1)[:, None], TOLERANCES["float32"])


@every_algorithm
def test_a_sum_over_many_channels_does_not_drift(algorithm):
    case = layer((1, 6000, 12), (4, 3000, 3), {"groups": 2})
    arrays = case.arrays("float32")
    assert check(case, arrays, definition(case, arrays), algorithm, "float32")


@every_algorithm
@both_layouts
@pytest.mark.usefixtures("fences")  # a fresh runtime, whose programs ask for their kernels
def test_new_sizes_need_no_new_kernels(algorithm, last, monkeypatch):
    used, address = set(), Kernel.address

    def spy(kernel, *target, **options):
        used.add((kernel, *options.items()))
        return address(kernel, *target, **options)

    monkeypatch.setattr(Kernel, "address", spy)
    counts = []
    for batch, length in np.random.default_rng(0).integers(1, (5, 900), (24, 2)).tolist():
        case = layer((batch, 16, length), (24, 8, 3), {"padding": 1, "groups": 2}, last)
        assert run_passes(case, case.arrays("float32"), algorithm)
        counts.append(len(used))
    # A late size may still tip the planner to another variant, but there are few of those.
    assert counts[-1] <= {"winograd": 48, "fft": 36}.get(algorithm, 30)  # with their guards'
    assert counts[-1] - counts[11] <= 3


@every_algorithm
@pytest.mark.parametrize("name", ["boxes", "strided", "depthwise", "long", "mirrored"])
def test_planned_scratch_is_bounded_at_any_size(name, algorithm):
    (batch, channels, *space), weight_shape, options = LAYERS[name]
    shapes = [(1000 * batch, channels, *space), (batch, channels, *(100 * n for n in space))]
    for number, shape in enumerate(shapes, len(name)):  # layouts take turns
        case = layer(shape, weight_shape, options, last=number % 2)
        with borrowing(2):
            plan = cg.explain(
                case.input_shape, case.weight_shape, algorithm=algorithm, **case.options
            )
        for choice in (plan.forward, plan.grad_input, plan.grad_weight):
            assert choice.scratch_bytes < 64 << 20


@every_algorithm
def test_calls_allocate_no_more_than_explain_says(algorithm):
    options = {"padding": 1, "groups": 2, "algorithm": algorithm}
    x, weight = np.ones((8, 8, 250, 250), "float32"), np.ones((8, 4, 3, 3), "float32")
    y, dw = np.empty_like(x), np.empty_like(weight)
    plan = cg.explain(x.shape, weight.shape, **options)
    for choice, call in [
        (plan.forward, lambda: cg.conv(x, weight, out=y, **options)),
        (plan.grad_input, lambda: cg.conv_grad_input(x, weight, x.shape, out=y, **options)),
        (plan.grad_weight, lambda: cg.conv_grad_weight(y, x, dw.shape, out=dw, **options)),
    ]:
        with planning_for():  # a guest keeps no scratch from one call for the next
            call()
            tracemalloc.start()
            try:
                call()
                _, peak = tracemalloc.get_traced_memory()
            finally:
                tracemalloc.stop()
        assert peak <= choice.scratch_bytes + (256 << 10)  # the allowance is for Python's objects


@pytest.mark.parametrize(("rank", "dilation"), [(2, 2**31), (2, 2**32), (3, 2**22)])
def test_dilations_whose_product_overflows_are_served(rank, dilation):
    x = np.ones((1, 2, *[3] * rank), np.float32)
    y = cg.conv(x, np.concatenate([x, x]), dilation=dilation, padding=dilation)
    assert np.array_equal(y, 2 * x)  # only the middle tap meets the input
