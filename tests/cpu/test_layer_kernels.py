"""The fused passes against NumPy in float64, at sizes around their vectors, blocks and chunks."""

import numpy as np
import pytest
from scipy.special import expit, ndtr

import convgrad as cg
from convgrad.cpu.pointwise import Statistics, passes, rows

SHAPES = [(3, 2, n) for n in (1, 5, 15, 16, 17, 37, 256, 277, 40_001)] + [
    (2000, 37),
    (17, 11_000, 3),
    (2, 33_000, 2),
    (41, 5, 13, 17),
]


def channels_last(x):
    return np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("dtype", "relu"), [("float32", "relu"), ("float64", "")])
@pytest.mark.parametrize("layout", [np.asarray, channels_last])
@pytest.mark.parametrize("each", [False, True])
def test_passes_are_exact_on_small_integers(shape, dtype, relu, layout, each):
    rng = np.random.default_rng(0)
    x, grad = rng.integers(-4, 5, (2, *shape)).astype(dtype)[:, ::-1]
    x, table = layout(x), rng.integers(-3, 4, (5, *shape[1 - each : 2])).astype(float)
    pivot, scale, shift, slope, level = table.reshape(*table.shape, *[1] * (x.ndim - 2))
    y = (x - pivot) * scale + shift
    gate, axes = (y > 0) | (not relu), (0, *range(2, x.ndim))[each:]
    g = grad.astype(float) * gate
    equal = np.testing.assert_array_equal
    equal(passes.apply(x, table[:3], None, relu), y * gate)
    equal(passes.apply(x, table[:3], grad), y + grad)
    scaled, sums = passes.gradient_sums(grad, x, table[:3], relu, stored="g * scale")
    equal(scaled, g * scale)
    equal(sums, [g.sum(axes), (g * (x - pivot)).sum(axes)])
    equal(passes.input_gradient(grad, x, table, relu), g * scale + (x - pivot) * slope + level)
    equal(passes.totals(x, each), x.sum(axes, float))
    equal(passes.apply(x, activation="relu"), np.maximum(x, 0), strict=True)
    through, (total,) = passes.activation_grad(grad, x, "relu", sums=True)
    equal(through, grad * (x > 0), strict=True)
    equal(total, through.sum((0, *range(2, x.ndim)), float))


@pytest.mark.parametrize("shape", [(64, 2, 8000), (200_000, 3)])
@pytest.mark.parametrize("layout", [np.asarray, channels_last])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("float64", 1e-13)])
def test_moments_survive_an_offset_and_a_misleading_sample(shape, layout, dtype, tolerance):
    x = np.random.default_rng(1).normal(1e4, 1, shape).astype(dtype)
    x[(slice(32), 0, *[0] * (x.ndim - 2))] = 1.03e4
    exact = np.moveaxis(x, 1, 0).reshape(shape[1], -1).astype(float, order="C") - 1e4
    pivot, offset, variance, _ = Statistics.of(layout(x), 0).lines
    np.testing.assert_allclose(pivot - 1e4 + offset, exact.mean(1), atol=tolerance, rtol=0)
    np.testing.assert_allclose(variance, exact.var(1), rtol=tolerance)


@pytest.mark.parametrize("shape", [(32, 8, 900), (9000, 24)])
def test_same_bits_for_any_thread_count(shape):
    x, before = np.random.default_rng(2).standard_normal(shape, "float32"), cg.get_num_threads()
    results = []
    try:
        for threads in (1, 3):
            cg.set_num_threads(threads)
            results.append(Statistics.of(x, 0).lines)
    finally:
        cg.set_num_threads(before)
    np.testing.assert_array_equal(*results)


def _cubic(x):
    return np.sqrt(8 / np.pi) * (x + 0.044715 * x**3)


# name: the function, and its derivative
SMOOTH = {
    "sigmoid": (expit, lambda x: expit(x) * expit(-x)),
    "silu": (lambda x: x * expit(x), lambda x: expit(x) * (1 + x * expit(-x))),
    "gelu": (
        lambda x: x * ndtr(x),
        lambda x: ndtr(x) + x * np.exp(-x * x / 2) / np.sqrt(2 * np.pi),
    ),
    "gelu_tanh": (
        lambda x: x * expit(_cubic(x)),
        lambda x: expit(u := _cubic(x)) * (1 + expit(-u) * (3 * u - np.sqrt(32 / np.pi) * x)),
    ),
    "tanh": (np.tanh, lambda x: 4 * expit(2 * x) * expit(-2 * x)),
    "elu 0.7": (
        lambda x: np.maximum(x, 0) + 0.7 * np.expm1(np.minimum(x, 0)),
        lambda x: np.where(x > 0, 1, 0.7 * np.exp(-abs(x))),
    ),
    "mish": (
        lambda x: x * np.tanh(np.logaddexp(0, x)),
        lambda x: (
            np.tanh(s := np.logaddexp(0, x)) + 4 * x * expit(x) * expit(2 * s) * expit(-2 * s)
        ),
    ),
}


@pytest.mark.parametrize(
    ("name", "dtype"), [(n, t) for n in SMOOTH for t in "fd" if (n, t) != ("gelu", "d")]
)
def test_smooth_activations_keep_their_digits_in_the_tails(name, dtype):
    x = np.concatenate([np.linspace(-8, 8, 4001), [-1e30, -200, -1e-20, 1e-20, 200, 1e30]])
    x, (value, slope), info = x.astype(dtype), SMOOTH[name], np.finfo(dtype)
    exact = x.astype(float)
    # The exponent's own rounding grows with its size.
    limit = info.eps * (8 + 2 * np.minimum(exact**2, 64))
    error = abs(passes.apply(x, activation=name) - value(exact))
    assert (error <= limit * abs(value(exact)) + info.tiny).all()
    error = abs(passes.activation_grad(np.ones_like(x), x, name)[0] - slope(exact))
    assert (error <= 8 * info.eps).all()


@pytest.mark.parametrize("name", [*SMOOTH, "relu6", "hardswish", "leaky_relu 0.1", "clamp -1 2"])
def test_nan_gets_through_every_activation(name):
    found = passes.apply(np.array([np.nan, 1] * 20, "float32"), activation=name)
    np.testing.assert_array_equal(np.isnan(found), [True, False] * 20)


def test_nan_stays_in_its_cell_or_channel():
    x = np.array([[np.nan, 1.0], [-np.inf, 3.0]])
    np.testing.assert_array_equal(passes.apply(x, activation="relu"), [[np.nan, 1], [0, 3]])
    np.testing.assert_array_equal(Statistics.of(x, 0).lines[2], [np.nan, 1])


@pytest.mark.parametrize("shape", [(1, 1), (7, 5), (9, 16), (700, 101), (3, rows.WIDEST)])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-6), ("float64", 1e-11)])
def test_rows_are_normalised_beside_a_large_offset(shape, dtype, tolerance):
    rng = np.random.default_rng(3)
    x, grad = rng.normal(1e4, 1, shape).astype(dtype), rng.normal(size=shape).astype(dtype)
    weight, bias = rng.normal(size=(2, shape[1])).astype(dtype)
    y, kept = rows.normalise(x, weight, bias, 0.01)
    exact, g = x.astype(float) - 1e4, grad.astype(float)
    spread = np.sqrt(exact.var(1, keepdims=True) + 0.01)
    z = (exact - exact.mean(1, keepdims=True)) / spread
    level, slope = ((g * weight * term).mean(1, keepdims=True) for term in (1, z))
    expected = (
        z * weight + bias,
        (g * weight - level - z * slope) / spread,
        (g * z).sum(0),
        g.sum(0),
    )
    for ours, theirs in zip((y, *rows.backward(grad, x, weight, kept)), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * max(abs(theirs).max(), 1))


def test_mismatches_never_reach_a_kernel():
    x = np.ones((2, 3))
    with pytest.raises(ValueError, match="shapes differ"):
        passes.activation_grad(x[:1], x, "relu")
    with pytest.raises(ValueError, match="each channel"):
        passes.apply(x, np.ones((3, 2)))
    with pytest.raises(TypeError, match="float32 or float64"):
        passes.apply(x.astype("int8"), activation="relu")
    with pytest.raises(ValueError, match="shape, type and layout"):
        passes.apply(x, activation="relu", out=np.ones((2, 6))[:, ::2])
    with pytest.raises(ValueError, match="not accurate enough for float64"):
        passes.apply(x, activation="gelu")
    with pytest.raises(ValueError, match=r"of shape \(3,\)"):
        rows.normalise(x, np.ones(2), None, 1)
    with pytest.raises(ValueError, match="do not fit"):
        Statistics.of(x, 0).table(np.ones(2), None)
    with pytest.raises(ValueError, match="do not make 2 groups"):
        Statistics.of(x, 0, groups=2)
