"""The public functions on JAX arrays, against the reference and finite differences."""

import contextlib
import signal
import time

import numpy as np
import pytest
from oracles import enable_x64

import convgrad as cg
from convgrad import reference
from convgrad.ops.convolution import conv_grad_weight_norms

jax = pytest.importorskip("jax")

from jax import export  # noqa: E402
from jax.sharding import PartitionSpec  # noqa: E402
from jax.test_util import check_grads  # noqa: E402

X, WEIGHT = (2, 5, 4, 4), (4, 3, 2, 2)
OPTIONS = {
    "layout": "NWCH",
    "weight_layout": "OHIW",
    "stride": (2, 1),
    "padding": [(7, -1), "causal"],
    "padding_mode": ("circular", "reflect"),
    "groups": 2,
}
POOL = {"layout": "NWHC", "stride": 2, "padding": [(3, 1), (0, -1)]}


@pytest.fixture(autouse=True)
def float64():
    """Users may forbid implicit broadcasting, so nothing here relies on it."""
    with enable_x64(), jax.numpy_rank_promotion("raise"):
        yield


def normal(*shapes, unit=0):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape) + unit * rng.normal(size=shape) for shape in shapes]


def convolutions(module, x, weight, grad, bias):
    return (
        module.conv(x, weight, bias, **OPTIONS),
        module.conv_backward(grad, x, weight, **OPTIONS),
        module.conv_grad_weight(grad, x, WEIGHT, per_example=True, **OPTIONS),
        module.conv_transpose(
            x,
            weight,
            bias,
            stride=2,
            output_padding=1,
            layout="NWCH",
            weight_layout="OHIW",
            groups=2,
        ),
    )


def convolution_operands(unit=0):
    return normal(X, WEIGHT, reference.conv(*normal(X, WEIGHT), **OPTIONS).shape, 4, unit=unit)


def poolings(module, x):
    results = [module.im2col(x, 2, **POOL)]
    results.append(module.col2im(results[0], X, 2, **POOL))
    options = {**POOL, "ceil_mode": True}
    for count_padding in (False, True):
        means = module.avg_pool(x, 3, count_padding=count_padding, **options)
        results += means, module.avg_pool_grad(means, X, 3, count_padding=count_padding, **options)
    best, indices = module.max_pool(x, 3, return_indices=True, **options)
    results += best, indices, module.min_pool(x, 3, **options)
    results.append(module.max_pool_grad(means, x, 3, indices=indices, **options))
    return [*results, module.min_pool_grad(means, x, 3, **options)]


def assert_same(ours, expected):
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(expected), strict=True):
        assert isinstance(a, jax.Array)
        np.testing.assert_allclose(a, b, rtol=1e-11, atol=1e-11, strict=True)


def assert_same_on_both_routes(function, expected, *arrays):
    """An exported program takes the route of other platforms."""
    function = jax.jit(function)
    assert "@convgrad" in function.lower(*arrays).as_text()
    assert_same(function(*arrays), expected)
    assert_same(export.export(function)(*arrays).call(*arrays), expected)


@pytest.mark.parametrize("unit", [0, 1j])
def test_convolutions(unit):
    def function(x, weight, grad, bias):
        norms = conv_grad_weight_norms(grad, x, WEIGHT, **OPTIONS)
        return jax.tree.leaves((convolutions(cg, x, weight, grad, bias), norms))

    arrays = convolution_operands(unit)
    expected = convolutions(reference, *arrays)
    norms = np.linalg.norm(expected[2].reshape(2, -1), axis=1)
    assert_same_on_both_routes(function, (expected, norms), *arrays)


def test_derivatives_of_gradient_functions():
    def function(x, weight, grad):
        norms = conv_grad_weight_norms(grad, x, WEIGHT, **OPTIONS)
        return norms, cg.conv_grad_input(grad, weight, X, **OPTIONS)

    check_grads(jax.jit(function), convolution_operands()[:3], order=2, modes=["rev"], eps=1e-6)


def test_norm_of_no_gradient_has_a_finite_derivative():
    x = jax.numpy.ones((1, 1, 3))
    slope = jax.grad(lambda g: conv_grad_weight_norms(g, x, (1, 1, 1)).sum())(0 * x)
    assert not slope.any()


def test_pooling_with_ties_and_nan():
    x = normal(X)[0].round()
    x[0, 1, 1, 0], x[1, :, :, 1] = np.nan, -np.inf
    assert_same_on_both_routes(lambda x: poolings(cg, x), poolings(reference, x), x)


def test_pooling_derivatives():
    def function(x):
        return cg.max_pool(x, 2), cg.avg_pool(x, 3, **POOL), cg.im2col(x, 2, **POOL)

    check_grads(jax.jit(function), normal(X), order=1, eps=1e-6)


def test_pooling_under_transforms_stays_on_the_kernels(monkeypatch):
    def loss(x):
        results = cg.max_pool(x, 2), cg.avg_pool(x, 3, **POOL), cg.im2col(x, 2, **POOL)
        return sum(jax.numpy.sin(result).sum() for result in results)

    def curvature(x):
        return jax.vmap(lambda one: jax.jvp(jax.grad(loss), [one], [one]))(x)

    (x,) = normal((2, *X))
    assert "scatter" not in jax.jit(curvature).lower(x).as_text()
    actual = jax.jit(curvature)(x)
    monkeypatch.setattr("convgrad.jax.host.is_left_to_jax", lambda *arrays: True)
    assert_same(actual, jax.jit(lambda x: curvature(x))(x))


def test_complex_derivatives_are_those_of_jax(monkeypatch):
    def slopes():
        def loss(*arrays):
            norms = conv_grad_weight_norms(arrays[2], arrays[0], WEIGHT, **OPTIONS)
            results = jax.tree.leaves((convolutions(cg, *arrays), norms))
            return sum((result * result).real.sum() for result in results) / 1e4

        return jax.jit(jax.grad(loss, (0, 1, 2, 3)))(*convolution_operands(1j))

    actual = slopes()
    monkeypatch.setattr("convgrad.jax.host.is_left_to_jax", lambda *arrays: True)
    assert_same(actual, slopes())


def test_operands_of_other_kinds_and_empty_batches():
    x = jax.numpy.array([[[1, 2, 4]]])
    assert_same(cg.conv(x, [[[-1, 1]]]), np.array([[[1.0, 2.0]]]))
    assert_same(cg.conv_grad_weight(x[:0], x[:0], (1, 1, 1)), np.zeros((1, 1, 1)))


def test_transpose_under_shard_map():
    mesh, spec = jax.make_mesh((1,), ("data",)), PartitionSpec("data")
    x, weight = normal((2, 2, 6), (2, 4, 3))
    mapped = jax.shard_map(
        cg.conv_transpose, mesh=mesh, in_specs=(spec, PartitionSpec()), out_specs=spec
    )
    result = jax.jit(mapped)(jax.device_put(x, jax.NamedSharding(mesh, spec)), weight)
    assert_same(result, reference.conv_transpose(x, weight))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_beside_tensors_which_watch_every_out(dtype):
    cg.Tensor(np.ones(1))
    x = jax.numpy.ones((1, 1, 3), dtype)
    assert cg.conv(x, x).item() == 3


def test_bad_calls():
    x, weight = jax.numpy.ones((1, 2, 5)), jax.numpy.ones((1, 2, 2))
    with pytest.raises(ValueError, match="the input has 1 channels"):
        jax.jit(cg.conv)(x[:, :1], weight)
    with pytest.raises(TypeError, match="out= cannot be used with JAX"):
        cg.conv(x, weight, out=np.empty((1, 1, 4)))
    with pytest.raises(ValueError, match="grad must have the output's shape"):
        cg.conv_backward(x, x, weight, wrt="bias")
    with pytest.raises(ValueError, match="algorithm must be one of"):
        jax.eval_shape(lambda: cg.conv(x, weight, algorithm="guesswork"))
    with pytest.raises(TypeError, match="x has dtype key"):
        cg.conv(jax.random.split(jax.random.key(0), x.shape), weight)


def test_failure_inside_a_program_is_an_exception(monkeypatch):
    def fail(*arrays, **options):
        raise MemoryError("no room")

    x, weight = jax.numpy.ones((1, 2, 5)), jax.numpy.ones((1, 2, 2))
    with monkeypatch.context() as patch:
        patch.setattr("convgrad.ops.dense.fill", fail)
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="no room"):
            cg.conv_grad_input(x[:, :1], weight, (1, 2, 6)).block_until_ready()
    assert_same(cg.conv(x, weight), np.full((1, 1, 4), 4.0))


def test_index_type_follows_the_x64_setting():
    x = jax.numpy.ones((1, 1, 4), "float32")
    assert cg.max_pool(x, 2, return_indices=True)[1].dtype == "int64"
    with enable_x64(False):
        assert cg.max_pool(x, 2, return_indices=True)[1].dtype == "int32"


def test_an_interrupt_inside_a_kernel_is_not_an_ordinary_error(monkeypatch, request):
    def interrupted(*arrays, **options):
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job has none.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    x = jax.numpy.ones((1, 2, 7))
    monkeypatch.setattr("convgrad.ops.dense.fill", interrupted)
    with pytest.raises(KeyboardInterrupt):
        with contextlib.suppress(Exception):
            cg.conv(x, x).block_until_ready()
        time.sleep(5)  # Never waited out: the interrupt is already pending.


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_derivatives_sum_in_float32(dtype):
    count = 4096
    long, one = (jax.numpy.ones((1, 1, n), dtype) for n in (count, 1))

    def slope(function, at=one):
        y, pull = jax.vjp(function, at)
        return pull(jax.numpy.ones_like(y))[0].max()

    def padded(x):
        return cg.conv(x, one, padding=[(count - 1, 0)], padding_mode="replicate")

    exported = export.export(jax.jit(lambda x: slope(padded, x)))(one)
    sums = {
        "conv_grad_bias": cg.conv_grad_bias(long)[0],
        "bias": slope(lambda bias: cg.conv(long, one, bias), one[0, 0]),
        "padding": slope(padded),
        "padding, on JAX's operation": exported.call(one),
        "max_pool": slope(lambda x: cg.max_pool(x, 512, stride=1, padding=511)) * 8,
        "im2col": slope(lambda x: cg.im2col(x, 512, padding=511)) * 8,
        "avg_pool": slope(lambda x: cg.avg_pool(x, 512, stride=1, padding=511)) * 8,
    }
    assert {name: (float(s), s.dtype.name) for name, s in sums.items()} == dict.fromkeys(
        sums, (count, dtype)
    )


@pytest.mark.parametrize("unit", [1, 1j])
@pytest.mark.parametrize("size", [1e160, 1e-170, 1e300])
def test_norms_whose_squares_are_out_of_range(size, unit):
    def norm(grad):
        return conv_grad_weight_norms(grad, np.array([[[3.0, 4.0]]]), (1, 1, 2))[0]

    grad = jax.numpy.full((1, 1, 1), size * unit)
    np.testing.assert_allclose(jax.vmap(norm)(grad[None]), 5 * size, rtol=1e-14)
    np.testing.assert_allclose(jax.jvp(norm, [grad], [grad])[1], 5 * size, rtol=1e-14)
    np.testing.assert_allclose(jax.grad(norm)(grad), 5 * np.conj(unit), rtol=1e-14)
