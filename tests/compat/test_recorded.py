"""Results recorded from the five real programs; each JSON file names its source."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse

from convgrad import compat
from convgrad.autograd import Tensor, check_grads

DATA = Path(__file__).parent / "data"
CASES = [
    {**case, "dialect": dialect}
    for dialect in compat.__all__
    for case in json.loads((DATA / f"{dialect}.json").read_text())["cases"]
]
# The last case of each call and kind of gradient, which has the most options.
SAMPLE = {(c["dialect"], c["call"], c["kwargs"].get("gradType")): c for c in CASES}


def name(case):
    return f"{case['dialect']}-{case['id']}"


@functools.cache
def arrays(dialect):
    with np.load(DATA / f"{dialect}.npz") as archive:
        loaded = dict(archive)
    for array in loaded.values():
        array.flags.writeable = False
    return loaded


def decode(case, value):
    if not isinstance(value, str) or value[0] not in "@#":
        return value
    if value[0] == "#":
        return functools.reduce(getattr, value[1:].split("."), getattr(compat, case["dialect"]))
    array = arrays(case["dialect"])[value[1:].removeprefix("csr:")]
    return sparse.csr_matrix(array) if value.startswith("@csr:") else array


def prepare(case):
    """Return the call with its keywords bound, and its positional arguments."""
    function = getattr(getattr(compat, case["dialect"]), case["call"])
    keywords = {key: decode(case, value) for key, value in case["kwargs"].items()}
    return functools.partial(function, **keywords), [decode(case, arg) for arg in case["args"]]


def assert_recorded(case, result):
    expected = decode(case, case["expect"])
    tolerance = 1e-5 if expected.dtype == np.float32 else 1e-13
    atol = tolerance * np.abs(expected).max()
    np.testing.assert_allclose(result, expected, rtol=0, atol=atol, strict=True)


@pytest.mark.parametrize("case", CASES, ids=name)
def test_arrays_give_the_recorded_result(case):
    function, args = prepare(case)
    result = function(*args)
    assert type(result) is np.ndarray
    assert result.flags.c_contiguous
    assert_recorded(case, result)


@pytest.mark.parametrize("case", CASES, ids=name)
def test_tensors_give_the_recorded_result(case):
    function, args = prepare(case)
    if not any(isinstance(arg, np.ndarray) for arg in args):
        args[1] = args[1].toarray()
    result = function(*(Tensor(arg) if isinstance(arg, np.ndarray) else arg for arg in args))
    assert isinstance(result, Tensor)
    assert_recorded(case, result.numpy())


@pytest.mark.parametrize("case", [c for c in SAMPLE.values() if c["call"] != "one_hot"], ids=name)
def test_derivatives_of_higher_order(case):
    function, args = prepare(case)
    places = [i for i, arg in enumerate(args) if hasattr(arg, "shape")]
    rng = np.random.default_rng(0)

    def cubed(*operands):
        given = dict(zip(places, operands, strict=True))
        # The calls are linear in each operand; cubing gives the higher orders something to find.
        return function(*(given.get(i, arg) for i, arg in enumerate(args))) ** 3

    # Fresh values, because the recorded ones have ties, where pooling has no derivative.
    check_grads(cubed, [rng.standard_normal(args[i].shape) for i in places], order=2)
