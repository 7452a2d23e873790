"""Recording, the reverse walk, changes in place, and what is refused."""

import copy
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import convgrad as cg
import convgrad.autograd as ag
from convgrad.autograd import Tensor, grad, no_grad


@pytest.fixture
def x():
    return Tensor([1.0, 2.0, 3.0], requires_grad=True)


def test_gradients_accumulate_until_cleared(x):
    (x * x).sum().backward()
    first = x.grad
    (x + x).backward([1, 0, 1])
    assert (first.tolist(), x.grad.tolist()) == ([2, 4, 6], [4, 4, 8])
    x.zero_grad()
    assert x.grad is None


def test_gradients_share_memory_with_nothing(x):
    y, seed = Tensor(np.ones(3), True), np.ones(3)
    ((x + y).reshape(3) - y.T + x.copy()).backward(seed)
    x.grad *= 2
    y.grad += 5
    assert (x.grad.tolist(), y.grad.tolist(), seed.tolist()) == ([4] * 3, [5] * 3, [1] * 3)
    assert not np.shares_memory(*grad((x * x).sum(), [x, x]))


def test_grad_of_intermediate_unused_and_constant(x):
    y, unused = x * 2, Tensor([1.0], True)
    results = grad((y * y).sum(), [y, x, unused])
    assert [g.tolist() for g in results] == [[4, 8, 12], [8, 16, 24], [0]]
    assert x.grad is None
    (slope,) = grad(x.sum(), x, create_graph=True)
    assert grad(slope.sum(), x)[0].tolist() == [0, 0, 0]


def test_grad_visits_only_what_leads_to_its_inputs(x):
    other = Tensor(1.0, True)
    assert grad(x.sum() + ag.operation(np.cbrt)(other), x)[0].tolist() == [1, 1, 1]


def test_each_gradient_has_its_tensors_type():
    narrow, wide = Tensor(np.ones(2, "f"), True), Tensor([1, 2], True)
    (narrow * wide).sum().backward()
    assert (narrow.grad.dtype, wide.grad.dtype) == (np.float32, np.float64)


def test_values_at_kinks_and_extremes():
    x = Tensor([0.0, 2.0, 2.0], True)
    assert grad(x.max(), x)[0].tolist() == [0, 0.5, 0.5]
    assert grad((abs(x) + ag.relu(x) + x**0).sum(), x)[0].tolist() == [0, 2, 2]
    assert grad((x ** np.array([0, 1, 2])).sum(), x)[0].tolist() == [0, 1, 4]
    with np.errstate(over="raise"):
        assert ag.softmax([1e4, 0.0]).tolist() == ag.sigmoid([1e4, -1e4]).tolist() == [1, 0]


def test_hooks_see_the_total_and_may_replace_it(x):
    seen, y = [], x * 2
    y.register_hook(lambda g: seen.append(g.tolist()))
    remove = x.register_hook(lambda g: -g)
    (y + y).sum().backward()
    assert (seen, x.grad.tolist()) == ([[2, 2, 2]], [-4, -4, -4])
    remove()
    assert grad(x.sum(), x)[0].tolist() == [1, 1, 1]


def test_no_grad_is_per_thread_and_restored(x):
    seen = []
    with pytest.raises(KeyError), no_grad():
        thread = threading.Thread(target=lambda: seen.append((x * 2).requires_grad))
        thread.start()
        thread.join()
        seen.append((x * 2).requires_grad)
        raise KeyError
    seen += [no_grad(ag.exp)(x).requires_grad, no_grad()(ag.exp)(x).requires_grad]
    assert [*seen, (x * 2).requires_grad] == [True, False, False, False, True]


def test_threads_add_into_one_leaf():
    x = Tensor(np.zeros(100_000), True)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: (x * 1).sum().backward(), range(100)))
    assert_array_equal(x.grad, 100)


def test_large_results_are_told_apart():
    x, weight = Tensor(np.ones((1, 1, 50_000)), True), np.ones((1, 1, 1))
    for _ in range(2):  # The second round reuses the memory that the first one changed.
        kept, changed = cg.conv(x, weight), cg.conv(x, weight)
        good, bad = (kept * kept).sum(), (changed * changed).sum()
        changed[0].detach().copy_(0)
        assert_array_equal(grad(good, x)[0], 2)
        with pytest.raises(RuntimeError, match="changed in place"):
            bad.backward()


def test_ten_thousand_steps_deep(x):
    y = x
    for _ in range(10_000):
        y = y * 1.0001
    y.sum().backward()
    assert_allclose(x.grad, 1.0001**10_000)


def test_values_are_saved_only_if_needed_and_freed_during_the_walk(x):
    gc.disable()
    try:
        first = x * 2
        shifted = first + 1
        saved = ag.exp(shifted)
        unneeded, needed = weakref.ref(shifted.data), weakref.ref(saved.data)
        loss, seen = saved.sum(), []
        first.register_hook(lambda g: seen.append(needed()))
        del shifted, saved
        assert unneeded() is None and needed() is not None
        loss.backward()
        assert seen == [None]
    finally:
        gc.enable()
    with pytest.raises(RuntimeError, match="retain_graph"):
        loss.backward()


def test_retain_graph(x):
    loss = (x * x).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    assert x.grad.tolist() == [4, 8, 12]


CHANGES = {
    "isub": lambda t: t.__isub__(1),
    "copy_": lambda t: t.copy_(0),
    "setitem": lambda t: t.__setitem__([0], 5),
    "cell": lambda t: t[0].__imul__(2),
    "view": lambda t: t.reshape(1, 3).T.__iadd__(1),
    "detached": lambda t: t.detach().__itruediv__(2),
    "alias": lambda t: Tensor(t.data).__ipow__(2),
    "data": lambda t: setattr(t, "data", np.zeros(3)),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_changing_a_saved_value_is_an_error(x, change):
    loss = ag.log(x).sum()
    with no_grad():
        change(x)
    with pytest.raises(RuntimeError, match=r"log saved .* changed in place"):
        loss.backward()
    assert x.grad is None
    (x * x).sum().backward()
    assert_array_equal(x.grad, 2 * x.data)


def test_changing_a_result_or_indices_is_an_error(x):
    y = ag.exp(x)
    y += 1
    pooled, indices = cg.max_pool(x[None, None], 3, return_indices=True)
    indices -= 1
    for output in (y, pooled):
        with pytest.raises(RuntimeError, match="changed in place"):
            output.sum().backward()


def test_changing_an_index_is_harmless(x):
    index = Tensor([0])
    y = x[index]
    index += 1
    assert grad(y.sum(), x)[0].tolist() == [1, 0, 0]


def test_a_view_with_an_outdated_history_is_refused(x):
    y = Tensor(np.zeros(3))
    view = y[:2]
    y += x
    with pytest.raises(RuntimeError, match="another view"):
        view * 2
    assert grad(y[:2].sum(), x)[0].tolist() == [1, 1, 0]


def test_numpy_functions_keep_the_graph_or_refuse(x):
    y = np.sum(np.concatenate([np.ones(3) * x, np.abs(x)]), axis=0)
    assert grad(y, x)[0].tolist() == [2, 2, 2]
    assert np.allclose(x, [1, 2, 3]) and np.argmax(x) == 2
    array = np.zeros(3)
    for lossy in (
        np.sort,
        np.cbrt,
        array.__iadd__,
        lambda t: np.copyto(t, 0),
        lambda t: Tensor([t]),
    ):
        with pytest.raises(TypeError):
            lossy(x)
    assert not array.any()


def test_copies_are_independent_leaves():
    original = ag.Parameter([1.0])
    twin = copy.deepcopy(original)
    with no_grad():
        twin += 1
    assert (type(twin), twin.requires_grad, original.item()) == (ag.Parameter, True, 1)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (None, "cbrt has no gradient rule"),
        (lambda g, call: (g, g), r"cbrt returned 2 gradient\(s\) for 1 input"),
        (lambda g, call: g[:2], r"cbrt returned a gradient of shape \(2,\)"),
        (lambda g, call: g.data, "cbrt returned a plain array"),
    ],
)
def test_faulty_rules_are_named(x, rule, message):
    cbrt = ag.operation(np.cbrt)
    if rule:
        cbrt.rule()(rule)
    with pytest.raises(RuntimeError, match=message):
        cbrt(x).sum().backward(create_graph=True)
    assert x.grad is None


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda x: (x * 2).backward(), ValueError, "not one real number"),
        (lambda x: x.backward([1.0]), ValueError, r"shape \(1,\)"),
        (lambda x: x.detach().sum().backward(), RuntimeError, "no recorded history"),
        (lambda x: grad(x.sum(), x.detach()), ValueError, r"inputs\[0\]"),
        (lambda x: x.__iadd__(1), RuntimeError, "no_grad"),
        (lambda x: x[0].__iadd__(1), RuntimeError, "no_grad"),
        (lambda x: x.reshape(3, 1).T.copy_(0), RuntimeError, "view of one"),
        (lambda x: Tensor([1, 2, 3]).copy_(x), TypeError, "int64"),
        (lambda x: Tensor("one"), TypeError, "holds numbers"),
        (lambda x: Tensor(1, device="tpu"), ValueError, "device"),
        (lambda x: x @ np.ones(2), ValueError, r"\(3,\) and \(2,\)"),
        (lambda x: cg.conv(x, x, out=np.ones(1)), TypeError, "out="),
        (lambda x: cg.conv(x, x), ValueError, "3 to 6 axes"),
    ],
)
def test_refusals(x, action, error, message):
    with pytest.raises(error, match=message):
        action(x)
    assert x.tolist() == [1, 2, 3]


@pytest.mark.parametrize("transposed", [False, True])
def test_large_products_run_on_the_tile(transposed):
    rng = np.random.default_rng(0)
    a, b, seed = (rng.standard_normal(s) for s in [(2, 35, 90), (90, 50), (2, 35, 50)])
    left, right = Tensor(a, True), Tensor(b.T.copy() if transposed else b, True)
    product = left @ (right.T if transposed else right)
    assert product._call._parents[0]._operation._name == "conv"
    product.backward(seed)
    expected = np.einsum("nik,nij->kj", a, seed)
    assert_allclose(product, a @ b, atol=1e-12)
    assert_allclose(left.grad, seed @ b.T, atol=1e-12)
    assert_allclose(right.grad, expected.T if transposed else expected, atol=1e-12)


def test_empty_windows_and_zero_norms_pass_no_gradient(x):
    pooled = cg.max_pool(x[None, None], 2, padding=2)
    assert grad(pooled, x, np.ones(pooled.shape))[0].tolist() == [0, 1, 1]
    norms = cg.conv_grad_weight_norms(np.zeros((1, 1, 2)), x[None, None], (1, 1, 2))
    assert grad(norms, x)[0].tolist() == [0, 0, 0]


def test_a_slice_taken_without_history_cannot_cut_the_history_of_its_base():
    x = Tensor([1.0, 2.0], requires_grad=True)
    y = x * 1
    with cg.no_grad():
        view = y[:1]
    with pytest.raises(RuntimeError, match="take the view again"):
        view += x[1:]
    assert y.tolist() == [1, 2]


def test_changing_a_list_of_options_later_does_not_change_the_gradient():
    x, padding = Tensor(np.ones((1, 1, 3)), requires_grad=True), [[1, 0]]
    y = cg.conv(x, np.array([[[1.0, 2.0]]]), padding=padding)
    padding[0].reverse()
    y.sum().backward()
    assert x.grad.tolist() == [[[3, 3, 2]]]


def test_equal_values_give_std_a_zero_gradient():
    x = Tensor([[1.0, 1.0], [1.0, 3.0]], requires_grad=True)
    x.std(1).sum().backward()
    assert x.grad.tolist() == [[0, 0], [-0.5, 0.5]]
