"""What the public functions accept, return and refuse."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse
from cases import assert_close, assert_same

import convgrad as cg
from convgrad import reference

X = np.arange(24.0).reshape(1, 2, 12)
WEIGHT = np.arange(18.0).reshape(3, 2, 3)
GRAD = np.arange(30.0).reshape(1, 3, 10)


def test_import_loads_nothing_heavy():
    heavy = {"llvmlite", "scipy", "torch", "jax", "ml_dtypes"}
    script = f"import sys, convgrad; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_lists_numpy_integers_and_any_letter_case():
    expected = reference.conv(X, WEIGHT, stride=2, padding="same")
    options = {"stride": [np.int32(2)], "padding": "SAME", "layout": "ncw", "algorithm": "Direct"}
    assert_same(cg.conv(X.tolist(), WEIGHT.tolist(), **options), expected)


def test_a_changed_list_is_read_again():
    stride = [1]
    assert cg.conv(X, WEIGHT, stride=stride).shape == (1, 3, 10)
    stride[0] = 2
    assert cg.conv(X, WEIGHT, stride=stride).shape == (1, 3, 5)


@pytest.mark.parametrize(
    ("good", "bad"),
    [(1, 1.0), (1, True), (1, np.True_), ((1,), (1.0,)), ([1], [True]), ([1], np.ones(1))],
)
def test_a_cached_call_does_not_excuse_an_equal_bad_option(good, bad):
    cg.conv(X, WEIGHT, stride=good)
    with pytest.raises(TypeError, match="stride"):
        cg.conv(X, WEIGHT, stride=bad)


def test_a_cached_call_sees_new_values_and_returns_a_new_array():
    first, second = cg.conv(X, WEIGHT), cg.conv(X + 1, WEIGHT * 2)
    assert_close(first, reference.conv(X, WEIGHT), 1e-13)
    assert_close(second, reference.conv(X + 1, WEIGHT * 2), 1e-13)


def test_calls_from_many_threads():
    def check(index):
        x = X[..., : 3 + index % 9] + index
        assert_close(cg.conv(x, WEIGHT), reference.conv(x, WEIGHT), 1e-13)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, range(100)))


@pytest.mark.parametrize("wrt", [(), "input", ["WEIGHT"], {"bias"}, ("weight", "input")])
def test_wrt_selects_gradients(wrt):
    names = {name.lower() for name in ([wrt] if isinstance(wrt, str) else wrt)}
    expected = reference.conv_backward(GRAD, X, WEIGHT)
    for name, actual in cg.conv_backward(GRAD, X, WEIGHT, wrt=wrt)._asdict().items():
        if name in names:
            assert_close(actual, getattr(expected, name), 1e-13)
        else:
            assert actual is None


def test_out_may_be_a_memory_map(tmp_path):
    out = np.memmap(tmp_path / "out", np.float64, "w+", shape=GRAD.shape)
    assert cg.conv(X, WEIGHT, out=out) is out
    assert_close(out, reference.conv(X, WEIGHT), 1e-13)


@pytest.mark.parametrize(
    ("out", "error", "message"),
    [
        (GRAD.tolist(), TypeError, "out must be a NumPy array"),
        (np.ma.zeros(GRAD.shape), TypeError, "out must be a NumPy array"),
        (np.empty((1, 3, 9)), ValueError, r"shape \(1, 3, 10\), not \(1, 3, 9\)"),
        (np.empty(GRAD.shape, np.float32), TypeError, "dtype float64, not float32"),
        (np.empty(GRAD.shape, GRAD.dtype.newbyteorder()), TypeError, "dtype float64"),
        (np.empty((1, 3, 20))[..., ::2], ValueError, "C-contiguous"),
        (np.frombuffer(GRAD.tobytes()).reshape(GRAD.shape), ValueError, "writable"),
    ],
)
def test_bad_out_is_refused_even_after_a_good_one(out, error, message):
    cg.conv(X, WEIGHT, out=np.empty(GRAD.shape))
    with pytest.raises(error, match=message):
        cg.conv(X, WEIGHT, out=out)


def test_out_may_adjoin_an_operand_but_not_overlap_it():
    buffer, unit = np.ones((1, 1, 16)), np.ones((1, 1, 1))
    cg.conv(buffer[..., :8], unit, out=buffer[..., 8:])
    with pytest.raises(ValueError, match="overlap"):
        cg.conv(buffer[..., :8], unit, out=buffer[..., 7:15])
    with pytest.raises(ValueError, match="overlap"):
        cg.conv(buffer[..., :8], unit, buffer[0, 0, -1:], out=buffer[..., 8:])
    with pytest.raises(ValueError, match="overlap"):
        cg.conv_grad_input(buffer, unit, buffer.shape, out=buffer)
    with pytest.raises(ValueError, match="overlap"):
        cg.conv_grad_weight(buffer, buffer, unit.shape, out=buffer[..., :1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cg.conv(X[0], WEIGHT), "3 to 6 axes"),
        (lambda: cg.conv(X, WEIGHT[:, :1]), "2 channels.*expects 1"),
        (lambda: cg.conv(X, WEIGHT, [1, 2]), r"bias must have shape \(3,\)"),
        (lambda: cg.conv([[[1, 2], [3]]], WEIGHT), "x cannot be read"),
        (lambda: cg.conv(X, WEIGHT, algorithm="fastest"), "fastest"),
        (lambda: cg.conv_transpose(GRAD, WEIGHT, [1, 2, 3]), r"bias must have shape \(2,\)"),
        (lambda: cg.conv_grad_input(GRAD, WEIGHT, X.shape, stride=2), r"shape \(1, 3, 5\)"),
        (lambda: cg.conv_grad_weight(GRAD[..., 1:], X, WEIGHT.shape), "grad must have"),
        (lambda: cg.conv_grad_bias(GRAD, layout="NHWC"), "layout"),
        (lambda: cg.conv_backward(X, X, WEIGHT), "grad must have"),
        (lambda: cg.conv_backward(GRAD, X, WEIGHT, wrt=["x"]), "wrt"),
        (lambda: cg.explain(X.shape, WEIGHT.shape, device="tpu"), "device"),
    ],
)
def test_bad_values(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cg.conv(X.astype(str), WEIGHT), "x has dtype"),
        (lambda: cg.conv(X, WEIGHT.astype(object)), "weight has dtype"),
        (lambda: cg.conv(X, None), "weight must be an array"),
        (lambda: cg.conv(X, WEIGHT, ["a", "b", "c"]), "bias has dtype"),
        (lambda: cg.conv(X, WEIGHT, [1j, 0, 0]), "imaginary"),
        (lambda: cg.conv(np.ma.array(X), WEIGHT), "masked"),
        (lambda: cg.conv(X, WEIGHT, out=scipy.sparse.eye(3)), "sparse"),
        (lambda: cg.conv(X, WEIGHT, algorithm=None), "algorithm"),
        (lambda: cg.conv_grad_input(GRAD, WEIGHT, X), r"pass its \.shape"),
        (lambda: cg.explain(X.shape, WEIGHT.shape, "real"), "dtype"),
    ],
)
def test_bad_types(call, message):
    with pytest.raises(TypeError, match=message):
        call()


def test_a_result_too_large_to_allocate():
    with pytest.raises((MemoryError, ValueError), match=str(2**47 + 10)):
        cg.conv(X, WEIGHT, padding=2**46)


def test_explain():
    plan = cg.explain((8, 16, 32, 32), (32, 16, 3, 3), stride=2, padding=1, algorithm="direct")
    assert plan.output_shape == (8, 32, 16, 16)
    for name in ("forward", "grad_input", "grad_weight"):
        choice = getattr(plan, name)
        assert choice.scratch_bytes >= 0
        assert choice.algorithm not in choice.declined
        assert f"{name}: {choice.algorithm}" in str(plan)
