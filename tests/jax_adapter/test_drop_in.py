"""`convgrad.jax.conv_general_dilated` against JAX's own operation."""

import functools
import inspect
import itertools
import re

import numpy as np
import pytest
from oracles import enable_x64

jax = pytest.importorskip("jax")

from jax import export, lax  # noqa: E402
from jax.sharding import PartitionSpec  # noqa: E402
from jax.test_util import check_grads  # noqa: E402

from convgrad.jax import conv_general_dilated  # noqa: E402

CALLBACK = "@convgrad"


@pytest.fixture(autouse=True)
def float64():
    with enable_x64():
        yield


def pair(*arguments, **options):
    """Return our function of two arrays and JAX's."""
    return [
        lambda x, w, conv=conv: conv(x, w, *arguments, **options)
        for conv in (conv_general_dilated, lax.conv_general_dilated)
    ]


def normal(*shapes, dtype="float64"):
    rng = np.random.default_rng(0)
    unit = 1j if np.dtype(dtype).kind == "c" else 0
    return [(rng.normal(size=s) + unit * rng.normal(size=s)).astype(dtype) for s in shapes]


def assert_same(ours, theirs, tolerance=1e-12):
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = np.asarray(a, complex), np.asarray(b, complex)
        assert np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b)


def with_gradients(conv, x, w):
    y, pull = jax.vjp(conv, x, w)
    return y, pull(y)


@pytest.mark.parametrize("seed", range(6))
def test_random_calls_to_second_order(seed):
    rng = np.random.default_rng(seed)
    rank = 1 + seed // 2
    features, batches = [(1, 1), (2, 1), (1, 2)][seed % 3]

    def draw(low, high):
        return rng.integers(low, high + 1, rank).tolist()

    specs = [tuple(rng.permutation(rank + 2).tolist()) for _ in range(3)]
    data = np.take([2 * batches, 2 * features, *draw(7, 8)], np.argsort(specs[0]))
    weight = np.take([4, 2, *draw(1, 3)], np.argsort(specs[1]))
    padding = list(zip(draw(-1, 2), draw(-1, 2), strict=True))
    numbers = lax.ConvDimensionNumbers(*specs)
    ours, theirs = pair(draw(1, 2), padding, draw(1, 2), draw(1, 2), numbers, features, batches)
    x, w = normal(data, weight)
    assert CALLBACK in jax.jit(ours).lower(x, w).as_text()
    assert_same(*(jax.jit(functools.partial(with_gradients, f))(x, w) for f in (ours, theirs)))
    check_grads(ours, (x, w), order=2)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("axes", [(0, None, None), (None, 2, None), (None, None, 1), (3, 0, 1)])
def test_vmap_of_every_pass(axes, batch):
    shapes = [[batch, 7, 4], [3, 2, 6], [batch, 4, 6]]
    for shape, axis in zip(shapes, axes, strict=True):
        if axis is not None:
            shape.insert(axis, 3)

    def passes(conv, x, w, grad):
        y, pull = jax.vjp(conv, x, w)
        return y, pull(grad)

    convs = pair((2,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"), feature_group_count=2)
    mapped = [jax.jit(jax.vmap(functools.partial(passes, conv), axes)) for conv in convs]
    assert_same(*(function(*normal(*shapes)) for function in mapped))


def test_nested_transformations():
    def program(conv):
        def loss(w, x):
            step = jax.checkpoint(lambda u, _: (jax.numpy.tanh(conv(u, w)), None))
            return (lax.scan(step, x, length=3)[0] ** 2).sum()

        def penalty(w, xs):
            return (jax.vmap(jax.vmap(jax.grad(loss), (None, 0)), (None, 0))(w, xs) ** 2).sum()

        return jax.jit(jax.grad(penalty))

    w, xs = normal((1, 1, 3), (2, 3, 1, 1, 6))
    assert_same(*(program(conv)(w, xs) for conv in pair((1,), "SAME")))


@pytest.mark.parametrize(
    ("dtype", "preferred", "tolerance"),
    [
        ("float32", None, 1e-5),
        ("complex128", None, 1e-12),
        ("float16", None, 2e-3),
        ("bfloat16", None, 2e-2),
        ("bfloat16", "float32", 2e-2),
    ],
)
def test_types(dtype, preferred, tolerance):
    x, w = normal((2, 3, 6), (2, 3, 3), dtype=dtype)
    convs = pair((1,), "SAME", preferred_element_type=preferred)
    if preferred:  # Older releases of JAX cannot differentiate their own operation then.
        plain = convs[1]
        convs[1] = lambda x, w: plain(x.astype(preferred), w.astype(preferred))
    assert_same(*(jax.jit(functools.partial(with_gradients, f))(x, w) for f in convs), tolerance)


@pytest.mark.parametrize(
    ("data", "weight", "dtype"),
    [
        ((1, 2, 5), (1, 2, 2), "int32"),
        ((0, 2, 5), (1, 2, 2), "float32"),
        ((1, 2, 2), (1, 2, 4), "float32"),
        ((3, 2), (4, 2), "float32"),
    ],
)
def test_unserved_calls_go_to_jax(data, weight, dtype):
    x, w = normal(data, weight, dtype=dtype)
    assert_same(*(conv(x, w) for conv in pair((1,) * (x.ndim - 2), "VALID")), 0)


def test_weak_types_stay_weak():
    x = jax.numpy.full((1, 1, 3), 1.0)
    ours, theirs = (jax.typeof(conv(x, x)) for conv in pair((1,), "VALID"))
    assert ours == theirs and ours.weak_type


def test_a_step_copies_nothing():
    ours, _ = pair((2, 2), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
    step = jax.jit(functools.partial(with_gradients, ours))
    compiled = step.lower(*normal((2, 8, 8, 3), (3, 3, 3, 4))).compile()
    operations = re.findall(r" ([a-z][a-z-]*)\(", compiled.as_text().split("ENTRY")[1])
    assert operations.count("custom-call") == 3
    assert not {"copy", "transpose", "fusion"} & set(operations)


def test_other_platforms_and_exports_use_jax():
    x, w = normal((2, 2, 6), (4, 2, 3))
    ours, theirs = (jax.jit(functools.partial(with_gradients, f)) for f in pair((2,), "SAME"))
    for platform in ("cuda", "tpu"):
        text = ours.trace(x, w).lower(lowering_platforms=(platform,)).as_text()
        assert "stablehlo.convolution" in text and "custom_call" not in text
    assert_same(export.export(ours)(x, w).call(x, w), theirs(x, w))


def test_shard_map():
    mesh, spec = jax.make_mesh((1,), ("data",)), PartitionSpec("data")
    x, w = normal((2, 2, 6), (4, 2, 3))
    x = jax.device_put(x, jax.NamedSharding(mesh, spec))
    mapped = functools.partial(
        jax.shard_map, mesh=mesh, in_specs=(spec, PartitionSpec()), out_specs=spec
    )
    assert_same(*(jax.jit(mapped(conv))(x, w) for conv in pair((1,), "SAME")))


def test_without_jit():
    x, w = normal((2, 2, 6), (4, 2, 3))
    with jax.disable_jit():
        assert_same(*(conv(x, w) for conv in pair(np.array([1]), [[1, 2]])))


def test_flax_layer():
    linen = pytest.importorskip("flax.linen")
    (x,) = normal((2, 6, 6, 3), dtype="float32")
    theirs = linen.Conv(4, (3, 3), padding="CIRCULAR")
    ours = theirs.clone(conv_general_dilated=conv_general_dilated)
    parameters = theirs.init(jax.random.key(0), x)
    steps = [jax.jit(jax.grad(lambda p, m=m: (m.apply(p, x) ** 2).sum())) for m in (ours, theirs)]
    assert CALLBACK in steps[0].lower(parameters).as_text()
    assert_same(*(step(parameters) for step in steps), 1e-5)


def test_signature_and_errors_are_those_of_jax():
    both = conv_general_dilated, lax.conv_general_dilated
    parameters = (inspect.signature(function).parameters.values() for function in both)
    for ours, theirs in itertools.zip_longest(*parameters):
        if theirs is None and ours.name == "out_sharding":
            continue  # Older releases of JAX lack it.
        assert (ours.name, ours.kind, ours.default) == (theirs.name, theirs.kind, theirs.default)
    with pytest.raises(ValueError, match="lhs feature dimension size"):
        conv_general_dilated(*normal((1, 3, 5), (1, 2, 2)), (1,), "VALID")
