"""Every rule against finite differences, to third order."""

import numpy as np
import pytest

import convgrad as cg
import convgrad.autograd as ag
from convgrad.autograd import operations


def assign(index):
    def function(x, values):
        y = x * 1
        y[index] = values
        return y * y

    return function


def update(x, z):
    y = x * 2
    y *= z
    y[0] += z[1]
    row = y[1]
    row /= z[0]
    y **= 2
    y -= y.sum()
    return y


LAST = {"layout": "NHWC", "groups": 2, "stride": (2, 1), "padding": "same"}
ODD = {"layout": "WCN", "weight_layout": "WOI", "padding": 3, "padding_mode": "reflect"}
POOL = {"stride": 2, "padding": 1, "ceil_mode": True, "layout": "NWC"}
X, W, G, M = (2, 2, 7), (3, 2, 3), (2, 3, 5), (2, 3)
LAST_X, LAST_W, LAST_G = (2, 4, 3, 4), (2, 2, 2, 6), (2, 2, 3, 6)
ARITHMETIC = "add", "subtract", "multiply", "divide", "power"
SMOOTH = "negative reciprocal square sqrt exp expm1 log log1p sin cos tan arctan sinh cosh tanh"

# name: (function, the shape of each argument)
COMPLEX = {
    **{name: (getattr(ag, name), M) for name in f"{SMOOTH} abs conj real imag copy".split()},
    **{n: (getattr(ag, n), (2, 1, 3), (4, 1)) for n in ARITHMETIC},
    "scalars": (lambda x: 2**x + x**2 - x**0 + 3 / x - (1 - x) * x**1.5 / 2, M),
    "where": (lambda a, b: ag.where([True, False, True], a, b), M, ()),
    "astype": (lambda x: x.astype(np.clongdouble).astype(float), M),
    "sum": (lambda x: x.sum((0, -1)), G),
    "mean": (lambda x: x.mean(1, keepdims=True), G),
    "std": (lambda x: x.std(0, ddof=1), (4, 2)),
    "cumsum": (lambda x: (ag.cumsum(x, -1), ag.cumsum(x)), M),
    "moves": (lambda x: ag.moveaxis(ag.flip(x, 1), 0, -1).T.reshape(-1, 2), G),
    "broadcast_to": (lambda x: ag.broadcast_to(x, G), (3, 1)),
    "concatenate": (lambda a, b: ag.concatenate([a, np.ones(M), b, a], -1), M, (2, 1)),
    "stack": (lambda a, b: ag.append(ag.stack([a, b], 1), a), M, M),
    "pad": (lambda x: (ag.pad(x, (1, 2), constant_values=3), ag.pad(x, 4, "reflect")), M),
    "getitem": (lambda x: (x[1, ::-2], x[[0, 0, 1], [2, 2, 1]], x[np.eye(2, 3) > 0], x[0, 1]), M),
    "loop": (lambda x: sum(row * row[0] for row in x) + x[0, 0], G),
    "set slice": (assign(np.s_[:, 1:]), M, (1, 1, 2)),
    "set twice": (assign(([0, 0, 1], [1, 1, 2])), M, (3,)),
    "in place": (update, M, M),
    "matmul": (ag.matmul, (2, 1, 2, 3), (2, 3, 4)),
    "vectors": (lambda a, v: (a @ v, v @ a.T, v @ v), M, (3,)),
    "dot": (ag.dot, M, (2, 3, 2)),
    "conv": (cg.conv, X, W, (3,)),
    "conv last": (lambda *a: cg.conv(*a, **LAST), LAST_X, LAST_W, (6,)),
    "conv odd": (lambda *a: cg.conv(*a, **ODD), (3, 2, 2), (3, 3, 2)),
    "grad_input": (lambda g, w: cg.conv_grad_input(g, w, X), G, W),
    "grad_weight": (lambda g, x: cg.conv_grad_weight(g, x, W), G, X),
    "grad_bias": (lambda g: cg.conv_grad_bias(g, layout="NWC"), G),
    "backward": (cg.conv_backward, G, X, W),
    "per example": (
        lambda g, x: cg.conv_grad_weight(g, x, LAST_W, per_example=True, **LAST),
        LAST_G,
        LAST_X,
    ),
    "norms": (lambda g, x: cg.conv_grad_weight_norms(g, x, (3, 3, 2), **ODD), (7, 3, 2), (3, 2, 2)),
    "transpose": (lambda *a: cg.conv_transpose(*a, stride=2, output_padding=1), G, W, (2,)),
    "transpose same": (lambda *a: cg.conv_transpose(*a, **LAST), LAST_G, LAST_W),
    "transpose sized": (lambda *a: cg.conv_transpose(*a, stride=3, output_size=17), G, W),
    "avg_pool": (lambda x: cg.avg_pool(x, 3, count_padding=True, **POOL), (2, 6, 2)),
    "avg_pool_grad": (lambda g: cg.avg_pool_grad(g, (2, 6, 2), 3, **POOL), (2, 4, 2)),
    "im2col": (lambda x: cg.im2col(x, 2, padding=1, layout="NHWC"), LAST_X),
    "col2im": (lambda c: cg.col2im(c, X, 3), (2, 6, 5)),
}
REAL = {
    **{n: (getattr(ag, n), M) for n in ("sigmoid", "softmax", "log_softmax", "logsumexp")},
    **{n: (getattr(ag, n), M, (3,)) for n in ("maximum", "minimum")},
    "kinks": (lambda x: (ag.relu(x - 1), ag.leaky_relu(x - 1), x.clip(0.8, 1.1), abs(x - 1)), G),
    "extremes": (lambda x: (x.max((0, 2)), x.min()), G),
    "max_pool": (lambda x: cg.max_pool(x, 3, **POOL), (2, 6, 2)),
    "min_pool": (lambda x: cg.min_pool(x, 2, padding=1, return_indices=True)[0], X),
    "max_pool_grad": (lambda g, x: cg.max_pool_grad(g, x, 3, **POOL), (2, 4, 2), (2, 6, 2)),
    "min_pool_grad": (lambda g, x: cg.min_pool_grad(g, x, 2), (2, 2, 3), X),
}
CASES = COMPLEX | REAL
# tests/gathering checks these.
GATHERING = "points.conv points.conv_grad_weight deform_conv deform_conv_backward"


def check(name, order, kinds="r"):
    function, *shapes = CASES[name]
    rng = np.random.default_rng(0)
    args = [rng.uniform(0.6, 1.3, shape) for shape in shapes]
    for i, shape in enumerate(shapes):
        if kinds[i % len(kinds)] == "c":
            args[i] = args[i] + 1j * rng.uniform(-0.4, 0.4, shape)

    def curved(*args):
        # The higher derivatives of a linear function would be zero, whatever its rule did.
        results = function(*args)
        return [r * r * r for r in (results if isinstance(results, tuple) else [results])]

    ag.check_grads(curved, args, order=order)


@pytest.mark.parametrize("name", CASES)
def test_real_derivatives(name):
    check(name, 3)


@pytest.mark.parametrize("name", COMPLEX)
def test_complex_derivatives(name):
    check(name, 2, "c")


@pytest.mark.parametrize("kinds", ["rc", "cr"])
@pytest.mark.parametrize("name", ["multiply", "power", "matmul", "grad_weight", "transpose same"])
def test_real_with_complex(name, kinds):
    check(name, 2, kinds)


def test_the_cases_run_every_rule(monkeypatch):
    unused = {key for key in ag.RULES if key.startswith("convgrad.autograd.")}
    unused.remove("convgrad.autograd.elementwise.transfer")  # tests/gpu/test_tensors.py checks it.
    unused.remove("convgrad.autograd.walk.refined")  # test_narrow_sums.py checks it.
    unused -= {f"{operations.__name__}.{name}" for name in GATHERING.split()}
    for key in set(unused):

        def spy(grad, call, key=key, rule=ag.RULES[key]._rule):
            unused.discard(key)
            return rule(grad, call)

        monkeypatch.setattr(ag.RULES[key], "_rule", spy)
    assert len(unused) > 50
    for name in CASES:
        check(name, 1, "c") if name in COMPLEX else check(name, 3)
    check("getitem", 2)
    assert not {key for key in unused if not key.startswith("convgrad.autograd.rules.")}


def test_every_public_array_function_takes_tensors():
    names = {name for name in cg.__all__ if "conv" in name or "pool" in name or "col" in name}
    assert "conv" in names
    assert all(f"{operations.__name__}.{name}" in ag.RULES for name in names - {"conv_backward"})


@pytest.mark.parametrize("name", [name for name in CASES if name not in ("astype", "concatenate")])
def test_float32_stays_float32(name):
    function, *shapes = CASES[name]
    rng = np.random.default_rng(0)
    args = [ag.Tensor(rng.uniform(0.6, 1.3, shape).astype("f"), True) for shape in shapes]
    results = function(*args)
    results = results if isinstance(results, tuple) else [results]
    assert {result.dtype for result in results} == {np.dtype("f")}


@pytest.mark.parametrize("order", [1, 2])
def test_check_grads_catches_a_wrong_rule(order):
    cube = ag.operation(lambda x: x**3)

    @cube.rule()
    def rule(grad, call):
        (x,) = call.inputs
        return grad * x * x * 2 if order == 1 else grad * x * x.detach() * 3

    if order == 2:
        ag.check_grads(cube, ([1.0, 2.0],))
    with pytest.raises(AssertionError, match=f"order {order} in argument 0"):
        ag.check_grads(cube, ([1.0, 2.0],), order=2)
