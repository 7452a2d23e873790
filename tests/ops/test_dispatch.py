"""A call that does not fit the signature gets the same error on every kind of array."""

import inspect

import numpy as np
import pytest

import convgrad as cg

MAKERS = {
    "convgrad": "Tensor",
    "dask.array": "from_array",
    "jax.numpy": "asarray",
    "scipy.sparse": "coo_array",
    "torch": "as_tensor",
}
FUNCTIONS = [name for name in cg.__all__ if "conv" in name or "pool" in name or "col" in name]


def complaint(function, *args, **options):
    with pytest.raises(TypeError, match=rf"^{function.__name__}\(\) ") as caught:
        function(*args, **options)
    return str(caught.value)


@pytest.mark.parametrize("package", MAKERS)
def test_a_misfit_names_the_public_function(package):
    plain = np.ones((1, 4), np.float32)
    other = getattr(pytest.importorskip(package), MAKERS[package])(plain)
    for function in (getattr(cg, name) for name in FUNCTIONS):
        parameters = inspect.signature(function).parameters
        required = [name for name, p in parameters.items() if p.default is p.empty]
        count = len(required)
        misfits = [(count, {"strides": 2}), (count, {required[0]: 1}), (count + 2, {})]
        if count > 1:
            misfits.append((count - 1, {}))
        for given, options in misfits:
            expected = complaint(function, *[plain] * given, **options)
            assert complaint(function, *[other] * given, **options) == expected
