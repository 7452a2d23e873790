"""No algorithm changes an answer: each element is right, whole numbers are exact, and bad data
stays where it lies. "direct" takes every test too, to show that none asks more than a plain sum
gives.
"""

from functools import lru_cache
from itertools import product

import numpy as np
import pytest
from cases import assert_same, random_array
from hostile import ALGORITHMS, EPSILON, Exact, Layer, Trial, operands
from hostile_data import KINDS

import convgrad as cg
from convgrad import reference
from convgrad.cli import main
from convgrad.reference import definition

SAME = {"padding": "same"}
LAYERS = {
    "3x3": Layer("float32", (2, 8, 17, 19), (9, 8, 3, 3), SAME),
    "3x3-wide": Layer("float32", (1, 33, 12, 12), (17, 33, 3, 3), SAME, last=True, bias=True),
    "3x3-wide-planes": Layer("float32", (1, 70, 9, 8), (37, 70, 3, 3), SAME),
    "3x3-float64": Layer("float64", (2, 4, 17, 14), (5, 4, 3, 3), last=True),
    "3x3-complex": Layer("complex64", (2, 3, 13, 14), (4, 3, 3, 3), SAME, bias=True),
    "3x3-prepared": Layer("float32", (2, 5, 14, 15), (8, 5, 3, 3), SAME, prepared=True),
    "blur": Layer("float32", (2, 1, 36, 41), (1, 1, 7, 7), SAME | {"padding_mode": "reflect"}),
    "depthwise": Layer("float32", (1, 9, 18, 17), (9, 1, 5, 5), SAME | {"groups": 9}, last=True),
    "strided": Layer("float32", (2, 3, 25, 22), (8, 3, 5, 4), {"stride": 2, "padding": 2}),
    "dilated": Layer(
        "float64",
        (1, 4, 21, 18),
        (6, 2, 3, 3),
        SAME | {"dilation": (2, 3), "groups": 2, "padding_mode": ("circular", "replicate")},
        bias=True,
    ),
    "upsampling": Layer("float32", (2, 3, 60), (4, 3, 8), {"input_dilation": 2, "padding": "full"}),
    "causal": Layer("float32", (2, 8, 150), (8, 8, 3), {"padding": "causal", "dilation": 4}),
    "fir": Layer("float32", (2, 2, 900), (2, 2, 40), {"padding": "causal"}),
    "fir-prepared": Layer("float64", (3, 1, 500), (2, 1, 33), {"padding": "full"}, prepared=True),
    "fir-complex": Layer(
        "complex128", (1, 2, 300), (2, 2, 17), SAME | {"padding_mode": "symmetric"}
    ),
    "volume": Layer("float32", (1, 3, 9, 10, 11), (4, 3, 3, 3, 3), SAME),
}
# Large enough for several boxes and threads. Their results are compared only with each other.
LARGE = {
    "3x3": Layer("float32", (5, 32, 30, 30), (32, 32, 3, 3), SAME),
    "deep": Layer("float32", (5, 96, 7, 7), (96, 96, 3, 3), SAME, last=True),
    "blur": Layer("float64", (3, 2, 90, 100), (2, 1, 11, 11), SAME | {"groups": 2}),
    "fir": Layer("float32", (4, 2, 9000), (3, 2, 65), {"padding": "causal"}),
}

every_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS)


def bits(array):
    """Any two NaN count as the same."""
    return np.where(np.isnan(array), np.nan, array).tobytes()


@lru_cache(maxsize=1)
def trials(name):
    return [Trial(LAYERS[name], kind) for kind in KINDS]


@every_algorithm
@pytest.mark.parametrize("name", LAYERS)
def test_each_element_is_right(name, algorithm):
    faults = [fault for trial in trials(name) for fault in trial.faults(algorithm)]
    assert not faults, "\n".join(faults)


@every_algorithm
@pytest.mark.parametrize(
    ("dtype", "sizes"), [("float32", ("1e+03", "3e+03")), ("float64", ("5e+04", "2e+05"))], ids=str
)
def test_outliers_that_cancel_and_only_just_matter(dtype, sizes, algorithm):
    """Few results go wrong here, so it takes many."""
    layer = Layer(dtype, (2, 4, 28, 28), (16, 4, 3, 3))
    for size, seed in product(sizes, range(12)):
        x, weight = operands(layer, f"cancelling_outlier {size}", seed=seed)
        exact = Exact(definition.forward, layer.conv, x, weight)
        assert not exact.fault(layer.forward(algorithm, x, weight)), (size, seed)


@every_algorithm
@pytest.mark.parametrize("cancels", [False, True])
@pytest.mark.parametrize("space", [(26, 26), (200,)], ids=str)
def test_equal_products_whose_errors_add_up(space, cancels, algorithm):
    layer = Layer("float32", (1, 64, *space), (16, 64, *[3] * len(space)))
    for seed, size in enumerate(np.logspace(3, 5.5, 24)):
        rng = np.random.default_rng(seed)
        x = np.full(layer.input_shape, rng.uniform(1, 2), "float32")
        weight = np.ones(layer.weight_shape, "float32")
        weight *= rng.uniform(0.5, 1, (16, *[1] * (weight.ndim - 1)))
        hot = rng.random(space) < 0.2 / 3 ** len(space)
        x[0, 0, hot] = size * rng.uniform(1, 2, hot.sum())
        x[0, -1, hot] = -x[0, 0, hot] if cancels else 1
        exact = Exact(definition.forward, layer.conv, x, weight)
        assert not exact.fault(layer.forward(algorithm, x, weight)), seed


@every_algorithm
def test_tiny_products_where_denormals_are_flushed(algorithm):
    torch, rng = pytest.importorskip("torch"), np.random.default_rng(0)
    layer = Layer("float32", (1, 64, 12, 12), (8, 64, 3, 3))
    x, weight = (rng.uniform(2e-19, 4e-19, s) for s in (layer.input_shape, layer.weight_shape))
    x, weight = x.astype("float32"), weight.astype("float32")
    torch.set_flush_denormal(True)
    try:
        y = layer.forward(algorithm, x, weight)
    finally:
        torch.set_flush_denormal(False)
    assert not Exact(definition.forward, layer.conv, x, weight).fault(y)


@every_algorithm
@pytest.mark.parametrize("fill", [1e4, 1e7, 1e20])
@pytest.mark.parametrize("name", LARGE)
def test_a_fill_value_under_a_masked_loss_stays_out_of_the_weight_gradient(name, fill, algorithm):
    layer = LARGE[name]
    (x, weight), (grad, _) = operands(layer, "gaussian"), operands(layer, "gaussian", True)
    middle = [n // 2 for n in x.shape[2:]]
    marked = np.zeros(x.shape, x.dtype)
    marked[(0, 0, *middle)] = 1
    grad[layer.forward("direct", marked, abs(weight)) > 0] = 0
    expected = layer.grad_weight("direct", grad, x)
    x[(0, 0, *middle)] = fill
    alone = layer.grad_weight(algorithm, grad, x)
    assert abs(alone - expected).max() <= EPSILON[8 * x.itemsize] / 10 * abs(expected).max()
    assert_same(layer.backward(algorithm, grad, x, weight)[1], alone)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("each", [False, True])
def test_bad_cells_reach_only_their_taps_of_a_long_kernel(each, dtype, bad):
    layer = Layer(dtype, (2, 2, 5000), (2, 2, 2000))
    x, grad = (operands(layer, "gaussian", backward)[0] for backward in (False, True))
    x[0, 0, 700], x[1, 1, 4500:] = bad, np.nan
    found, expected = (layer.grad_weight(a, grad, x, per_example=each) for a in ("fft", "direct"))
    assert 0.2 < np.isfinite(expected).mean() < 0.9
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-3, equal_nan=True)


@every_algorithm
def test_the_norm_of_a_gradient_of_zeros_is_zero(algorithm):
    x, grad = np.zeros((1, 8, 28, 28), "float32"), np.zeros((1, 8, 26, 26), "float32")
    x[:, :, :4], grad[:, :, 4:] = 1000, 1000
    assert cg.conv_grad_weight_norms(grad, x, (8, 8, 3, 3), algorithm=algorithm) == 0


@every_algorithm
@pytest.mark.parametrize(
    "layer",
    [
        Layer("float32", (3, 16, 20, 20, 1), (16, 16, 3, 3, 1)),
        Layer("float32", (3, 2, 500), (2, 2, 90), {"input_dilation": 3, "padding": 4}),
    ],
    ids=["unit axis", "input dilation"],
)
def test_a_nan_leaves_the_other_examples_gradients_their_bits(layer, algorithm):
    x, grad = (operands(layer, "gaussian", backward)[0] for backward in (False, True))
    before = layer.grad_weight(algorithm, grad, x, per_example=True)
    x[1, 0, 5] = np.nan
    assert_same(layer.grad_weight(algorithm, grad, x, per_example=True)[::2], before[::2])


@every_algorithm
@pytest.mark.parametrize("name", [name for name in LAYERS if not LAYERS[name].prepared])
def test_the_weight_gradient_of_whole_numbers_is_exact(name, algorithm):
    layer, rng = LAYERS[name], np.random.default_rng(0)
    shapes = layer.conv.output_shape, layer.input_shape
    terms = np.prod(shapes[0]) // shapes[0][1]
    # The largest leaves the sums of magnitudes a little under the last whole number of the type.
    for size in (0.5, 10, (2.0 ** np.finfo(layer.dtype).nmant / terms) ** 0.5):
        grad, x = (np.round(size * random_array(rng, shape, layer.dtype)) for shape in shapes)
        grad, x = grad.astype(layer.dtype), x.astype(layer.dtype)
        exact = Exact(definition.grad_weight, layer.conv, grad, x)
        weight = random_array(rng, layer.weight_shape, layer.dtype)
        assert not exact.fault(layer.grad_weight(algorithm, grad, x))
        assert not exact.fault(layer.backward(algorithm, grad, x, weight)[1])
        each = layer.grad_weight(algorithm, grad, x, per_example=True)
        assert not exact.fault(each.sum(axis=0))


@every_algorithm
@pytest.mark.parametrize(
    "types", ["bool bool", "uint8 int8", "int16 float32", "int64 int32", "float16 float16"]
)
def test_whole_numbers_of_any_type_are_exact(types, algorithm):
    rng, (data, taps) = np.random.default_rng(0), types.split()
    x, grad = (random_array(rng, (2, 8, 13, 14), data, integers=True) for _ in range(2))
    weight = random_array(rng, (8, 8, 3, 3), taps, integers=True)
    ours, expected = (
        [
            module.conv(x, weight, padding=1, algorithm=algorithm),
            *module.conv_backward(grad, x, weight, padding=1, algorithm=algorithm),
        ]
        for module in (cg, reference)
    )
    for one, other in zip(ours, expected, strict=True):
        assert_same(one, other)


@every_algorithm
@pytest.mark.parametrize("clean", ["gaussian", "bytes"])
@pytest.mark.parametrize("name", LARGE)
def test_other_examples_keep_their_bits(name, clean, algorithm):
    layer = LARGE[name]
    (x, weight), (grad, _) = operands(layer, clean), operands(layer, clean, backward=True)

    def others(x, grad):
        results = {
            "forward": layer.forward(algorithm, x, weight),
            "grad_input": layer.grad_input(algorithm, grad, weight),
            "backward": layer.backward(algorithm, grad, x, weight)[0],
            "per_example": layer.grad_weight(algorithm, grad, x, per_example=True),
        }
        if clean == "bytes":  # these sums are too large to be exact, and the whole call picks a way
            del results["per_example"]
        return {key: bits(np.delete(result, 1, axis=0)) for key, result in results.items()}

    before, changed = others(x, grad), []
    for kind in ("infinities", "outliers 1e+20", "filled_region 0e+00", "decay", "counts"):
        bad_x, bad_grad = x.copy(), grad.copy()
        for bad, backward in ((bad_x, False), (bad_grad, True)):
            one = Layer(layer.dtype, (1, *x.shape[1:]), layer.weight_shape, layer.options)
            bad[1] = operands(one, kind, backward)[0][0]
            if clean == "bytes":  # a fraction would take the whole call off the exact way
                bad[1] = np.round(bad[1])
        after = others(bad_x, bad_grad)
        changed += [f"{kind}, {key}" for key in before if after[key] != before[key]]
    assert not changed


@pytest.fixture
def set_threads():
    before = cg.get_num_threads()
    yield cg.set_num_threads
    cg.set_num_threads(before)


@every_algorithm
@pytest.mark.parametrize("name", LARGE)
def test_bits_do_not_depend_on_the_threads(name, algorithm, set_threads):
    layer, changed = LARGE[name], []
    kinds = ("rectified", "infinities", "outliers 1e+05", "filled_region 0e+00", "star_field")
    for kind in (*kinds, "channel_scales", "whole_outliers 1e+04"):
        (x, weight), (grad, _) = operands(layer, kind), operands(layer, kind, backward=True)
        results = set()
        for threads in (1, 2, 7):
            set_threads(threads)
            arrays = (
                layer.forward(algorithm, x, weight),
                *layer.backward(algorithm, grad, x, weight),
            )
            results.add(tuple(map(bits, arrays)))
        changed += [kind] * (len(results) > 1)
    assert not changed


# What users have met, at the sizes at which they met it.


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def quantised():
    rng = np.random.default_rng(0)
    x = rng.integers(256, size=(1, 32, 28, 28), dtype=np.uint8)
    weight = rng.integers(-128, 128, (32, 32, 3, 3), dtype=np.int8)
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(int), (3, 3), (2, 3))
    return x, weight, np.einsum("nihwab,oiab->nohw", windows, weight.astype(int))


@every_algorithm
def test_a_quantised_layer_survives_truncation(algorithm):
    x, weight, expected = quantised()
    assert_same(cg.conv(x, weight, algorithm=algorithm).astype(int), expected)


def test_integer_files_on_the_command_line(tmp_path, monkeypatch):
    x, weight, expected = quantised()
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", x)
    np.save("w.npy", weight)
    main(["run", "forward", "--input", "x.npy", "--weight", "w.npy", "-o", "y.npy"])
    assert_same(np.load("y.npy").astype(int), expected)


@every_algorithm
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_dilating_and_eroding_a_square(dtype, algorithm):
    x = np.zeros((1, 1, 512, 512), dtype)
    x[..., 200:260, 200:260] = 1
    y = cg.conv(x, np.ones((1, 1, 45, 45), dtype), padding="same", algorithm=algorithm)
    assert ((y > 0).sum(), (y == 2025).sum()) == (10_816, 256)


@every_algorithm
def test_a_sum_of_squares_has_a_root(algorithm):
    x, weight = normal((2, 64, 56, 56), (64, 64, 3, 3))
    x[..., 13:42, 9:38] = 0
    y = cg.conv(x**2, abs(weight), padding=1, algorithm=algorithm)
    assert y.min() == 0
    assert not y[..., 14:41, 10:37].any()


@every_algorithm
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_silence_has_no_power(dtype, algorithm):
    x = normal((1, 1, 100_000))[0].astype(dtype)
    x[..., 40_000:50_000] = 0
    power = cg.conv(x**2, np.full((1, 1, 1024), 1 / 1024, dtype), algorithm=algorithm)[0, 0]
    assert_same(np.flatnonzero(power <= 0), np.arange(40_000, 50_000 - 1023))
    assert power.min() == 0


@every_algorithm
@pytest.mark.parametrize(("dtype", "epsilon"), [("float32", 1e-3), ("float64", 1e-10)])
def test_a_fill_value_reaches_only_the_means_that_read_it(dtype, epsilon, algorithm):
    x = (1 + normal((720, 1440))[0] / 100).astype(dtype)
    table = np.pad(x.astype(np.longdouble).cumsum(axis=0).cumsum(axis=1), (1, 0))
    expected = (table[51:, 51:] - table[:-51, 51:] - table[51:, :-51] + table[:-51, :-51]) / 2601
    x[302, 703] = 1e20
    expected[252:303, 653:704] = 1e20 / 2601
    y = cg.conv(x[None, None], np.full((1, 1, 51, 51), 1 / 2601, dtype), algorithm=algorithm)
    assert (abs(y[0, 0] - expected) <= epsilon * expected).all()


@every_algorithm
def test_a_causal_layer_does_not_see_the_future(algorithm):
    x, weight, one = normal((1, 64, 1000), (64, 64, 3), 64)
    grad = np.zeros_like(x)
    grad[0, :, 500] = one
    options = {"padding": "causal", "algorithm": algorithm}
    alone = cg.conv_grad_input(grad, weight, x.shape, **options)
    for dx in (alone, cg.conv_backward(grad, x, weight, **options).input):
        assert np.flatnonzero(dx.any(axis=(0, 1))).tolist() == [498, 499, 500]


@every_algorithm
@pytest.mark.parametrize(
    "shapes", [((8, 64, 56, 56), (64, 64, 3, 3)), ((4, 1, 256, 256), (1, 1, 31, 31))], ids=str
)
def test_one_nan_leaves_the_other_examples_alone(shapes, algorithm):
    x, weight = normal(*shapes)
    clean = cg.conv(x, weight, padding="same", algorithm=algorithm)
    x[2, 0, 30, 30] = np.nan
    y = cg.conv(x, weight, padding="same", algorithm=algorithm)
    assert np.isnan(y).sum() == weight[:, 0].size
    assert_same(np.delete(y, 2, axis=0), np.delete(clean, 2, axis=0))


@every_algorithm
@pytest.mark.parametrize("kind", ["gaussian", "infinities", "outliers 1e+20", "impulses", "bytes"])
@pytest.mark.parametrize("name", LARGE)
def test_the_weight_gradient_does_not_depend_on_wrt(name, kind, algorithm):
    layer = LARGE[name]
    (x, weight), (grad, _) = operands(layer, kind), operands(layer, kind, backward=True)
    alone = layer.grad_weight(algorithm, grad, x)
    assert bits(layer.backward(algorithm, grad, x, weight)[1]) == bits(alone)
