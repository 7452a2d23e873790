"""A JAX that lacks something gets one warning, and does the work itself."""

import importlib
import sys
import types
import warnings

import numpy as np
import pytest

import convgrad as cg
from convgrad import reference

jax = pytest.importorskip("jax")

from convgrad.jax import conv_general_dilated, drop_in, host, needs  # noqa: E402

X, WEIGHT = np.arange(12, dtype="float32").reshape(1, 2, 6), np.ones((2, 2, 3), "float32")


@pytest.fixture
def unimported(monkeypatch):
    """Have the adapter imported afresh, and put the first one back afterwards."""

    def adapter():
        return [name for name in sys.modules if name.startswith("convgrad.jax")]

    monkeypatch.setattr(cg, "jax", cg.jax)
    monkeypatch.setattr("convgrad.ops.dispatch._imported", {})
    for name in adapter():
        monkeypatch.delitem(sys.modules, name)
    yield
    for name in adapter():
        del sys.modules[name]


def check(convolve, pooled=True):
    """Compare a gradient with the reference, and return whether our kernels computed it."""

    def loss(weight):
        y = convolve(jax.numpy.asarray(X), weight)
        return (cg.avg_pool(y, 2) if pooled else y / 2).sum()

    step = jax.jit(jax.value_and_grad(loss))
    half = np.full((1, 2, 4), 0.5, "float32")
    np.testing.assert_allclose(step(WEIGHT)[1], reference.conv_grad_weight(half, X, WEIGHT.shape))
    return "@convgrad" in step.lower(WEIGHT).as_text()


@pytest.mark.parametrize("name", needs.NEEDS)
def test_a_missing_name(monkeypatch, unimported, name):
    module, attribute = name.split(":")
    monkeypatch.delattr(importlib.import_module(module), attribute)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours = importlib.import_module("convgrad.jax").conv_general_dilated
        assert not check(cg.conv)
        assert not check(lambda x, weight: ours(x, weight, (1,), "VALID"))
    (warning,) = caught
    assert f"lacks {module}.{attribute}," in str(warning.message)


def test_the_version_number_is_not_consulted(monkeypatch, unimported):
    monkeypatch.setattr(jax, "__version__", "9.0.0")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert check(cg.conv)


def test_a_changed_lowering_context():
    context = types.SimpleNamespace(module_context=types.SimpleNamespace(platforms=["cpu"]))
    with pytest.warns(RuntimeWarning, match="lacks lowering_parameters"):
        assert not host.runs_here(context)


def test_a_changed_convolution_primitive(monkeypatch):
    monkeypatch.setattr(drop_in, "PARAMETERS", ("window_strides", "renamed"))
    drop_in._translate.cache_clear()
    with pytest.warns(RuntimeWarning, match="lacks renamed"):
        assert not check(lambda x, w: conv_general_dilated(x, w, (1,), "VALID"), pooled=False)
    drop_in._translate.cache_clear()
