"""`convgrad.jax.enable()` under models that know nothing of it."""

import os
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest

jax = pytest.importorskip("jax")

from jax import export, lax  # noqa: E402

import convgrad.jax  # noqa: E402

X = np.random.default_rng(0).standard_normal((2, 9, 10, 4), "float32")
ONES = np.ones((1, 1, 5), "float32")


@pytest.fixture(autouse=True)
def switched_off():
    yield
    convgrad.jax.disable()


def kinds(function, *arguments):
    """Whether its program calls convgrad, and whether it has a convolution of JAX's."""
    text = function.lower(*arguments).as_text()
    return "@convgrad" in text, "stablehlo.convolution" in text


def compare(loss, parameters):
    step = jax.jit(jax.value_and_grad(loss))
    expected = step(parameters)
    with convgrad.jax.enabled():
        assert kinds(step, parameters) == (True, False)
        results = step(parameters), jax.value_and_grad(loss)(parameters)
    assert kinds(step, parameters) == (False, True)
    for result in results:
        for ours, theirs in zip(*map(jax.tree.leaves, (result, expected)), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-5 * abs(theirs).max())


def test_flax_linen():
    nn = pytest.importorskip("flax.linen")
    layers = nn.Conv(8, (3, 3)), nn.Conv(8, (3, 2), 2, feature_group_count=8)
    model = nn.Sequential([*layers, nn.ConvTranspose(3, (4, 4), (2, 2))])
    compare(lambda p: (model.apply(p, X) ** 2).sum(), model.init(jax.random.key(0), X))


def test_flax_nnx_layers_that_were_made_before():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # it can lag the newest JAX
    graph, state = nnx.split(nnx.Conv(4, 5, (3, 3), padding="CIRCULAR", rngs=nnx.Rngs(0)))
    compare(lambda state: (nnx.merge(graph, state)(X) ** 2).sum(), state)


def test_equinox():
    nn, key = pytest.importorskip("equinox").nn, jax.random.key(0)
    model = nn.Sequential([nn.Conv2d(9, 6, 3, key=key), nn.ConvTranspose2d(6, 2, 3, 2, key=key)])
    compare(lambda model: (jax.vmap(model)(X) ** 2).sum(), model)


@pytest.mark.skipif(not find_spec("keras"), reason="needs Keras")
def test_keras_trains_as_it_did():
    source = """
import sys
sys.modules["tensorflow"] = None  # Keras does without it, and then starts far sooner
import keras, numpy as np, convgrad.jax
from convgrad.cpu.runtime import xla
from keras import layers

def losses():
    keras.utils.set_random_seed(0)
    x = np.random.default_rng(0).standard_normal((8, 9, 9, 3), "float32")
    model = keras.Sequential(
        [layers.Conv2D(8, 3), layers.SeparableConv2D(4, 3), layers.Conv2DTranspose(3, 5)]
    )
    model.compile("sgd", "mse")
    return model.fit(x, x, epochs=3, verbose=0).history["loss"]

expected = losses()
assert not xla.answers
convgrad.jax.enable()
np.testing.assert_allclose(losses(), expected, rtol=1e-5)
assert len(xla.answers) >= 10
"""
    subprocess.run(
        [sys.executable, "-c", source], env=os.environ | {"KERAS_BACKEND": "jax"}, check=True
    )


def test_what_is_not_served_and_what_is_exported_stays_with_jax():
    function = jax.jit(lambda x: lax.conv(x, x[..., :2], (1,), "VALID"))
    convgrad.jax.enable()
    assert kinds(function, ONES) == (True, False)
    assert kinds(function, ONES.astype("int32")) == (False, True)
    exported = export.export(jax.jit(jax.grad(lambda x: function(x).sum())))(ONES)
    assert "@convgrad" not in exported.mlir_module()
    np.testing.assert_array_equal(exported.call(ONES), [[[5, 6, 2, 2, 1]]])
    with pytest.raises(ValueError, match="feature dimension"):
        lax.conv(ONES, np.ones((1, 2, 2), "float32"), (1,), "VALID")


def test_scopes_nest_and_end_with_an_error():
    function = jax.jit(lambda x: lax.conv(x, x, (1,), "VALID"))
    with pytest.raises(KeyError), convgrad.jax.enabled():
        with convgrad.jax.enabled(algorithm="direct"):
            convgrad.jax.disable()
            assert kinds(function, ONES) == (False, True)
        assert kinds(function, ONES) == (True, False)
        raise KeyError
    assert kinds(function, ONES) == (False, True)
    with pytest.raises(ValueError, match="'auto' or 'direct'"):
        convgrad.jax.enable(algorithm="fft")
