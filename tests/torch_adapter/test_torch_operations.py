"""The public functions on PyTorch tensors."""

import numpy as np
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.nn import functional

import convgrad as cg
from convgrad import reference

X, W, Y = (2, 5, 4), (3, 2, 4), (2, 3, 4)
CONV = {"stride": 2, "padding": "same", "padding_mode": "circular", "groups": 2, "layout": "NWC"}
POOL = {"stride": 2, "padding": 1, "layout": "NWC"}

# name: the shapes of the operands, the other arguments, the options
CALLS = {
    "conv": ([X, W, (4,)], [], CONV),
    "conv_transpose": ([Y, W, (4,)], [], CONV),
    "conv_grad_input": ([Y, W], [X], CONV),
    "conv_grad_weight": ([Y, X], [W], CONV),
    "conv_grad_weight each": ([Y, X], [W], {**CONV, "per_example": True}),
    "conv_grad_weight_norms": ([Y, X], [W], CONV),
    "conv_grad_bias": ([Y], [], {"layout": "NWC"}),
    "conv_backward": ([Y, X, W], [], CONV),
    "max_pool": ([X], [3], POOL),
    "min_pool": ([X], [3], POOL),
    "max_pool_grad": ([Y, X], [3], POOL),
    "min_pool_grad": ([Y, X], [3], POOL),
    "avg_pool": ([X], [3], POOL),
    "avg_pool_grad": ([Y], [X, 3], POOL),
    "im2col": ([X], [3], POOL),
    "col2im": ([(2, 12, 3)], [X, 3], POOL),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def bound(name, module=cg):
    """Return the call as a function of its operands, with a tuple of results."""
    _, arguments, options = CALLS[name]
    function = getattr(module, name.split()[0])

    def call(*operands):
        result = function(*operands, *arguments, **options)
        return tuple(result) if isinstance(result, tuple) else (result,)

    return call


def operands(name, dtype=torch.float64, lead=()):
    return [torch.randn(*lead, *s, dtype=dtype, requires_grad=True) for s in CALLS[name][0]]


@pytest.mark.parametrize("name", CALLS)
def test_values_and_two_orders_of_derivative(name):
    args = operands(name)
    expected = bound(name, reference)(*(tensor.detach().numpy() for tensor in args))
    torch.testing.assert_close(bound(name)(*args), [*map(torch.tensor, expected)])
    with torch.no_grad():
        torch.testing.assert_close(bound(name)(*args), [*map(torch.tensor, expected)])
    modes = {"fast_mode": True, "check_batched_grad": True}
    assert gradcheck(
        bound(name), args, check_forward_ad=True, check_batched_forward_grad=True, **modes
    )
    assert gradgradcheck(bound(name), args, check_fwd_over_rev=True, **modes)


@pytest.mark.parametrize("name", [name for name in CALLS if name.startswith("conv")])
def test_complex_derivatives(name):
    args = operands(name, torch.complex128)
    assert gradcheck(bound(name), args, check_forward_ad=True, fast_mode=True)


@pytest.mark.parametrize("name", CALLS)
def test_vmap_over_each_operand(name):
    plain, stacked = operands(name), operands(name, lead=(3,))
    for k, stack in enumerate(stacked):

        def call(one, k=k):
            return bound(name)(*plain[:k], one, *plain[k + 1 :])

        expected = [torch.stack(parts) for parts in zip(*map(call, stack), strict=True)]
        torch.testing.assert_close(torch.vmap(call, 1)(stack.movedim(0, 1)), expected)


@pytest.mark.parametrize("outer", [torch.func.jacfwd, torch.func.jacrev])
@pytest.mark.parametrize("inner", [torch.func.jacfwd, torch.func.jacrev])
def test_hessians_in_every_mode(outer, inner):
    def hessian(conv, pool):
        def loss(x):
            return pool(conv(x.sin(), x[..., :3].exp()), 2).square().sum()

        return outer(inner(loss))(torch.linspace(-1, 2, 8).double()[None, None])

    expected = hessian(functional.conv1d, functional.max_pool1d)
    torch.testing.assert_close(hessian(cg.conv, cg.max_pool), expected)


def test_per_example_gradients_by_vmap_of_grad():
    x, weight = torch.randn(3, 2, 6, 6), torch.randn(4, 2, 3, 3)

    def each(conv):
        gradient = torch.func.grad(lambda w, one: conv(one[None], w).sin().sum())
        return torch.vmap(gradient, (None, 0))(weight, x)

    torch.testing.assert_close(each(cg.conv), each(functional.conv2d), atol=1e-4, rtol=1e-5)


def test_vjp_after_its_transform_has_ended():
    x, weight, grad = torch.randn(2, 2, 6), torch.randn(4, 2, 3), torch.randn(2, 4, 4)
    ours, theirs = (torch.func.vjp(conv, x, weight)[1] for conv in (cg.conv, functional.conv1d))
    with torch.no_grad():
        torch.testing.assert_close(ours(grad), theirs(grad))


@pytest.mark.parametrize("strategy", ["reverse-mode", "forward-mode"])
def test_vectorized_jacobian(strategy):
    args = torch.randn(2, 2, 6), torch.randn(4, 2, 3), torch.randn(4)
    ours, theirs = (
        torch.autograd.functional.jacobian(conv, args, vectorize=True, strategy=strategy)
        for conv in (cg.conv, functional.conv1d)
    )
    torch.testing.assert_close(ours, theirs)


def test_vmap_over_no_examples():
    x, weights = torch.randn(2, 2, 6), torch.randn(0, 4, 2, 3, requires_grad=True)
    y = torch.vmap(cg.conv, (None, 0))(x, weights)
    assert y.shape == (0, 2, 4, 4)
    assert torch.autograd.grad(y.sum(), weights)[0].shape == weights.shape
    results = torch.vmap(lambda x: cg.max_pool(x, 2, return_indices=True))(x[None][:0])
    assert [result.shape for result in results] == [(0, 2, 2, 3)] * 2


def test_errors_under_vmap_give_the_sizes_of_one_call():
    x, mapped = torch.ones(2, 4, 8), torch.vmap(cg.conv, (None, 0))
    with pytest.raises(ValueError, match="has 4 channels, but the weight expects 2"):
        mapped(x, torch.ones(3, 6, 2, 3))
    with pytest.raises(ValueError, match="weight"):
        mapped(x, torch.ones(3))


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_an_option_may_change_before_the_backward_pass(kind):
    x, weight = torch.randn(2, 2, 6), torch.randn(4, 2, 3, requires_grad=True)
    padding = kind([[2, 0]])
    y = cg.conv(x, weight, padding=padding, stride=torch.tensor(1))
    padding[0][0], padding[0][1] = 0, 2
    expected = functional.conv1d(functional.pad(x, (2, 0)), weight)
    torch.testing.assert_close(*(torch.autograd.grad(z.sum(), weight) for z in (y, expected)))


def test_types_follow_pytorch():
    x, weight = torch.ones(1, 1, 4), torch.ones(1, 1, 2, requires_grad=True)
    assert cg.conv(x.long(), weight).dtype == torch.float32
    assert cg.conv(x, np.ones((1, 1, 2))[..., ::-1]).dtype == torch.float64
    assert cg.max_pool(x.byte(), 2).dtype == torch.uint8
    with torch.autocast("cpu", torch.bfloat16):
        y = cg.conv(x, weight).relu_()
    assert y.dtype == torch.bfloat16
    assert torch.autograd.grad(y.sum(), weight)[0].tolist() == [[[3.0, 3.0]]]


def test_changing_a_saved_operand_is_noticed():
    x = torch.ones(1, 1, 4)
    y = cg.conv(x, torch.ones(1, 1, 2, requires_grad=True))
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_refusals():
    x = torch.ones(1, 1, 4)
    with pytest.raises(ValueError, match="x is on cpu, weight is on meta"):
        cg.conv(x, weight=x.to("meta"))
    with pytest.raises(TypeError, match="out="):
        cg.conv(x, x, out=x)
    with pytest.raises(TypeError, match="must be dense"):
        cg.conv(x.to_sparse(), x)
    with pytest.raises(TypeError, match=r"x has dtype torch\.float8_e4m3fn"):
        cg.conv(x.to(torch.float8_e4m3fn), x)
    with pytest.raises(TypeError, match="unexpected keyword argument 'return_indices'"):
        cg.max_pool_grad(x, x, 1, return_indices=True)
    with pytest.raises(TypeError, match="imaginary"):
        cg.conv(x, x, torch.ones(1, dtype=torch.complex64))
    with pytest.raises(ValueError, match="has 1 channels, but the weight expects 2"):
        cg.conv(x, torch.ones(1, 2, 2))


def test_the_two_kinds_of_tensor_mix_only_where_no_gradient_is_lost():
    ours, theirs = cg.Tensor(np.ones((1, 1, 2))), torch.ones(1, 1, 2, requires_grad=True)
    for operands in ((ours, theirs), (theirs, ours)):
        with pytest.raises(TypeError, match="cannot be mixed with a PyTorch tensor"):
            cg.conv(*operands)
    assert cg.conv(ours, theirs.detach()).tolist() == [[[2.0]]]


@pytest.mark.parametrize("name", ["float16", "float32", "float64", "complex64", "int32"])
def test_explain_takes_a_pytorch_type(name):
    shapes = (2, 3, 8), (4, 3, 3)
    plan, expected = cg.explain(*shapes, getattr(torch, name)), cg.explain(*shapes, name)
    assert plan.dtype == ("float64" if name == "int32" else name)
    assert repr(plan) == repr(expected)


@pytest.mark.parametrize("name", CALLS)
def test_operands_stay_copy_on_write(name):
    args = [torch._lazy_clone(t.detach()).requires_grad_() for t in operands(name)]
    results = bound(name)(*args)
    grads = [torch._lazy_clone(torch.ones_like(result)) for result in results]
    torch.autograd.backward(results, grads)
    assert all(map(torch._C._is_cow_tensor, (*args, *grads)))


@pytest.mark.parametrize("unit", [1, 1j])
@pytest.mark.parametrize("size", [1e160, 1e-170])
def test_derivatives_of_norms_whose_squares_are_out_of_range(size, unit):
    def norm(grad):
        return cg.conv_grad_weight_norms(grad, torch.tensor([[[3.0, 4.0]]]), (1, 1, 2))[0]

    grad = torch.from_numpy(np.full((1, 1, 1), size * unit))
    assert torch.func.grad(norm)(grad).item() == pytest.approx(5 * unit, 1e-14)
    assert torch.func.jvp(norm, (grad,), (grad,))[1].item() / size == pytest.approx(5, 1e-14)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_bias_gradients_sum_in_float32(dtype, layout):
    grad = torch.ones(1024, 4, 6, 4, dtype=dtype)[:, ::2, :4:2, ::2]  # No two axes merge.
    assert cg.conv_grad_bias(grad, layout=layout).tolist() == [4096] * 2
    bias, weight = torch.zeros(2, dtype=dtype, requires_grad=True), grad.new_ones(2, 2, 1, 1)
    y = cg.conv(grad, weight, bias, layout=layout, weight_layout="OIHW")
    for graph in (True, False):
        assert torch.autograd.grad(y, bias, grad, create_graph=graph)[0].tolist() == [4096] * 2
