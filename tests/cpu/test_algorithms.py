"""One tester that holds every algorithm to every promise, in all passes.

Results and scratch start as NaN and every array touches a protected page, so a cell that is never
written shows in the values and a stray access ends the process with a traceback.
"""

import ctypes
import functools
import mmap
import sys
import tracemalloc
from math import prod
from types import SimpleNamespace

import numpy as np
import pytest
from cases import Case, assert_close, assert_same, random_case

import convgrad as cg
from convgrad import cpu, reference
from convgrad.cpu import ALGORITHM_NAMES, costs, memory, passes, planner, program
from convgrad.jit import Kernel, host, target
from convgrad.ops import convolution

TOLERANCES = {"float32": 1e-5, "float64": 1e-13}
LOCAL = {"direct", *(algorithm.name for algorithm in planner.ALGORITHMS if algorithm.local)}

every_algorithm = pytest.mark.parametrize("algorithm", ALGORITHM_NAMES)
both_types = pytest.mark.parametrize("dtype", TOLERANCES)
both_layouts = pytest.mark.parametrize("last", [False, True], ids=["first", "last"])

# Input, weight and options, channels first. Each needs several boxes, blocks or partial sums.
LAYERS = {
    "boxes": ((3, 18, 45, 53), (22, 9, 3, 3), {"padding": 1, "groups": 2}),
    "blocks": ((1, 270, 6, 7), (290, 135, 3, 3), {"padding": 1, "groups": 2}),
    "strided": ((2, 6, 83, 91), (20, 3, 4, 4), {"padding": 1, "stride": 2, "groups": 2}),
    "depthwise": ((2, 37, 41, 43), (37, 1, 5, 5), {"padding": 2, "groups": 37}),
    "unpadded": ((2, 32, 34, 50), (32, 1, 3, 3), {"groups": 32}),
    "pointwise": ((2, 64, 31, 33), (96, 32, 1, 1), {"groups": 2}),
    "long": ((2, 4, 5003), (2, 2, 301), {"padding": "causal", "groups": 2}),
    "volume": ((1, 8, 13, 21, 23), (12, 4, 3, 3, 3), {"padding": 2, "dilation": 2, "groups": 2}),
    "mirrored": (
        (2, 4, 90, 70),
        (6, 2, 3, 5),
        {"padding": 3, "padding_mode": "reflect", "groups": 2},
    ),
}


def layer(input_shape, weight_shape, options, last=False):
    space = "TDHW"[2 - len(input_shape) :]
    if last:
        input_shape = (input_shape[0], *input_shape[2:], input_shape[1])
        weight_shape = (*weight_shape[2:], weight_shape[1], weight_shape[0])
    layout = f"N{space}C" if last else f"NC{space}"
    return Case(0, input_shape, weight_shape, {**options, "layout": layout})


def fenced(shape, dtype, at_end=True):
    """An array of NaN whose last byte, or first, is next to a page that cannot be touched."""
    size, page = prod(shape) * np.dtype(dtype).itemsize, mmap.PAGESIZE
    room = memory.round_up(size, page)
    pages = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    pages.fill(0xFF)
    if sys.platform != "win32":
        for fence in (0, page + room):
            address = ctypes.c_void_p(pages.ctypes.data + fence)
            assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    start = page + (room - size if at_end else 0)
    return pages[start : start + size].view(dtype).reshape(shape)


def fenced_copy(array, at_end):
    copy = fenced(array.shape, array.dtype, at_end)
    copy[...] = array
    return copy


VIEWS = {
    "reversed": lambda array: np.flip(fenced_copy(array, True)),
    "fortran": lambda array: fenced_copy(array.T, True).T,
    "sliced": lambda array: fenced_copy(array.repeat(3, -1), True)[..., 2::3],
    "broadcast": lambda array: np.broadcast_to(fenced_copy(array[..., :1], True), array.shape),
    "swapped": lambda array: fenced_copy(array.astype(array.dtype.newbyteorder()), True),
}


def forget_plans():
    convolution._plans.clear()
    convolution._backward_plans.clear()
    planner._choose.cache_clear()


@pytest.fixture(autouse=True)
def fresh_state():
    threads = cg.get_num_threads()
    forget_plans()
    yield
    forget_plans()
    cg.set_num_threads(threads)


@pytest.fixture
def fences(monkeypatch):
    def take_scratch(size):
        block = fenced((size,), np.uint8)
        return SimpleNamespace(address=block.ctypes.data, size=size, keep=block)

    monkeypatch.setattr(cpu, "empty", fenced)
    monkeypatch.setattr(program, "take_scratch", take_scratch)
    monkeypatch.setattr(program, "give_scratch", lambda block: None)


@pytest.fixture
def fused(monkeypatch):
    """Make `conv_backward` use one pass for both gradients wherever that can serve."""

    def both_gradients(frame):
        choice = planner.choose((frame.work(frame.backward(), True, True),), frame.algorithm)
        return None if frame.folded_axes or isinstance(choice, str) else choice

    monkeypatch.setattr(passes.Frame, "both_gradients", both_gradients)


def run_passes(case, arrays, algorithm):
    """Return (name, result) for every pass that the algorithm can serve."""
    x, weight, bias, grad = arrays
    options = {**case.options, "algorithm": algorithm}
    calls = {
        ("y",): lambda: [cg.conv(x, weight, bias, **options)],
        ("dx",): lambda: [cg.conv_grad_input(grad, weight, x.shape, **options)],
        ("dw",): lambda: [cg.conv_grad_weight(grad, x, weight.shape, **options)],
        ("dx", "dw", "db"): lambda: cg.conv_backward(grad, x, weight, **options),
    }
    results = []
    for names, call in calls.items():
        try:
            results += zip(names, call(), strict=True)
        except ValueError as error:
            if "cannot serve" not in str(error) or algorithm == "direct":
                raise
    return results


def definition(case, arrays):
    x, weight, bias, grad = (array.astype(np.promote_types(array.dtype, "f8")) for array in arrays)
    with np.errstate(all="ignore"):
        y = reference.conv(x, weight, bias, **case.options)
        dx, dw, db = reference.conv_backward(grad, x, weight, **case.options)
    return {"y": y, "dx": dx, "dw": dw, "db": db}


@functools.lru_cache(maxsize=2)
def solved(name, last):
    """A layer with float32 values, so that one exact answer serves both precisions."""
    case = layer(*LAYERS[name], last)
    arrays = case.arrays("float32")
    return case, arrays, definition(case, arrays)


def check(case, arrays, expected, algorithm, dtype):
    """Compare every pass with the definition, and return the results."""
    for at_end in (False, True):
        operands = [fenced_copy(array.astype(dtype), at_end) for array in arrays]
        results = run_passes(case, operands, algorithm)
        for name, result in results:
            assert result.dtype == dtype
            assert_close(result, expected[name], TOLERANCES[np.finfo(dtype).dtype.name])
        for operand, array in zip(operands, arrays, strict=True):
            assert_same(operand, array.astype(dtype))
    return results


def check_random_cases(seeds, algorithm, dtype):
    served = 0
    for seed in seeds:
        case = random_case(seed, wide=seed % 2 == 1)
        print(case)  # shown if the case fails
        arrays = case.arrays(dtype)
        served += bool(check(case, arrays, definition(case, arrays), algorithm, dtype))
    assert served >= 3


@pytest.mark.usefixtures("fences", "fused")
class TestInsideFences:
    @every_algorithm
    @both_types
    def test_random_cases(self, algorithm, dtype):
        first = 100 * ALGORITHM_NAMES.index(algorithm) + 50 * (dtype == "float64")
        check_random_cases(range(first, first + 20), algorithm, dtype)

    @every_algorithm
    def test_complex_cases(self, algorithm):
        check_random_cases(range(1000, 1012), algorithm, "complex64")

    @every_algorithm
    @both_layouts
    @pytest.mark.parametrize("name", LAYERS)
    def test_accuracy_and_same_bits(self, name, last, algorithm):
        case, arrays, expected = solved(name, last)
        # Precisions alternate, so that each meets every layer and both layouts in half the time.
        dtype = list(TOLERANCES)[(list(LAYERS).index(name) + last) % 2]
        cg.set_num_threads(1)
        alone = check(case, arrays, expected, algorithm, dtype)
        assert alone or (algorithm, name) == ("winograd", "pointwise")
        operands = [array.astype(dtype) for array in arrays]
        for threads in (2, 3, 7):
            cg.set_num_threads(threads)
            shared = run_passes(case, operands, algorithm)
            assert [r.tobytes() for _, r in shared] == [r.tobytes() for _, r in alone]

    @every_algorithm
    @both_layouts
    @pytest.mark.parametrize("view", VIEWS)
    def test_any_strides(self, view, last, algorithm):
        case = layer((2, 32, 9, 21), (32, 16, 3, 3), {"groups": 2}, last)
        arrays = [VIEWS[view](array) for array in case.arrays("float32")]
        expected = definition(case, arrays)
        results = run_passes(case, arrays, algorithm)
        assert len(results) == 6
        for name, result in results:
            assert_close(result, expected[name], TOLERANCES["float32"])

    @every_algorithm
    @both_layouts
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
    @both_layouts
    def test_strides_longer_than_the_kernel(self, last, algorithm):
        for taps, stride, dilation in [(4, 5, 1), (4, 8, 1), (6, 7, 1), (5, 8, 9), (2, 16, 1)]:
            options = {"stride": (2, stride), "dilation": (1, dilation), "padding": (0, -1)}
            case = layer((2, 8, 7, 61), (6, 4, 3, taps), {**options, "groups": 2}, last)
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

    @pytest.mark.parametrize("algorithm", ["dense", "depthwise", "rows", "winograd"])
    @pytest.mark.parametrize("vector_bytes", [16, 64])
    def test_other_vector_widths(self, vector_bytes, algorithm, monkeypatch):
        other = host()._replace(vector_bytes=vector_bytes, registers=32)
        monkeypatch.setattr(target, "_host", other)
        check_random_cases(range(2000, 2012), algorithm, "float32")
        for name, last in [("boxes", False), ("unpadded", True), ("strided", True)]:
            assert check(*solved(name, last), algorithm, "float32")

    @every_algorithm
    def test_plans_for_many_cores(self, algorithm, monkeypatch):
        monkeypatch.setattr(costs, "CORES", 64)
        monkeypatch.setattr(costs, "CHUNKS", 256)
        for name, last in [("boxes", True), ("blocks", False)]:
            assert check(*solved(name, last), algorithm, "float32")

    @every_algorithm
    def test_work_cut_into_rounds_and_slices(self, algorithm, monkeypatch):
        monkeypatch.setattr(program, "_SLICE_SECONDS", 1e-5)
        assert check(*solved("boxes", True), algorithm, "float32")

    @every_algorithm
    @both_types
    @both_layouts
    @pytest.mark.parametrize("value", [np.nan, np.inf])
    def test_non_finite_values_reach_only_their_own_sums(self, value, last, dtype, algorithm):
        # Without padding or strides, no product with a made-up zero blurs the expected pattern,
        # except in the input gradient of a non-finite weight.
        case = layer((2, 6, 13, 19), (10, 3, 3, 3), {"groups": 2}, last)
        for operand in range(4):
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
def test_new_sizes_need_no_new_kernels(algorithm, last, monkeypatch):
    used, address = set(), Kernel.address

    def spy(kernel, **options):
        used.add((kernel, *options.items()))
        return address(kernel, **options)

    monkeypatch.setattr(Kernel, "address", spy)
    counts = []
    for batch, length in np.random.default_rng(0).integers(1, (5, 900), (24, 2)).tolist():
        case = layer((batch, 16, length), (24, 8, 3), {"padding": 1, "groups": 2}, last)
        assert run_passes(case, case.arrays("float32"), algorithm)
        counts.append(len(used))
    # A late size may still tip the planner to another variant, but there are few of those.
    assert counts[-1] <= 30
    assert counts[-1] - counts[11] <= 3


@every_algorithm
@both_layouts
@pytest.mark.parametrize("name", ["boxes", "strided", "depthwise", "long", "mirrored"])
def test_planned_scratch_is_bounded_at_any_size(name, last, algorithm):
    (batch, channels, *space), weight_shape, options = LAYERS[name]
    cg.set_num_threads(2)
    for shape in [(1000 * batch, channels, *space), (batch, channels, *(100 * n for n in space))]:
        case = layer(shape, weight_shape, options, last)
        plan = cg.explain(case.input_shape, case.weight_shape, algorithm=algorithm, **case.options)
        for choice in (plan.forward, plan.grad_input, plan.grad_weight):
            assert choice.scratch_bytes < 64 << 20


@every_algorithm
def test_calls_allocate_no_more_than_explain_says(algorithm, monkeypatch):
    options = {"padding": 1, "groups": 2, "algorithm": algorithm}
    x, weight = np.ones((8, 8, 250, 250), "float32"), np.ones((8, 4, 3, 3), "float32")
    y, dw = np.empty_like(x), np.empty_like(weight)
    plan = cg.explain(x.shape, weight.shape, **options)
    monkeypatch.setattr(program, "take_scratch", memory.Block)
    monkeypatch.setattr(program, "give_scratch", lambda block: None)
    for choice, call in [
        (plan.forward, lambda: cg.conv(x, weight, out=y, **options)),
        (plan.grad_input, lambda: cg.conv_grad_input(x, weight, x.shape, out=y, **options)),
        (plan.grad_weight, lambda: cg.conv_grad_weight(y, x, dw.shape, out=dw, **options)),
    ]:
        call()
        tracemalloc.start()
        try:
            call()
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert peak <= choice.scratch_bytes + (256 << 10)  # the allowance is for Python's objects
