"""Point and deformable convolution under Tensor, PyTorch and JAX, and their layers."""

import numpy as np
import pytest
from cases import assert_close
from oracles import enable_x64

import convgrad as cg
from convgrad import nn, points, reference

CELLS = [[0, 0, 0], [0, 1, 0], [0, 1, 2], [0, 3, 3], [1, 0, 1]]
DOWN, SAME = ({"stride": 2, "padding": 1}, {"submanifold": True})


def draw(*shapes):
    rng = np.random.default_rng(0)
    return [rng.uniform(0.1, 0.9, shape) for shape in shapes]


def pointwise(options):
    """A function through both directions and the gradients, and its arguments."""
    pairs = points.neighbours(CELLS, (3, 1), **{**options, "padding": 0})

    def function(x, weight, bias):
        y = points.conv(x, weight, pairs, bias)
        dx, dw, db = points.conv_backward(y * y, x, weight, pairs)
        return points.conv_transpose(y * db, dw, pairs) * dx

    return function, draw((5, 2), (3, 2, 3, 1), (3,))


def deformed(x, offset, mask, weight, bias):
    return cg.deform_conv(x, offset, weight, bias, mask=mask)


DEFORMED = draw((1, 4, 3, 4), (1, 8, 2, 3), (1, 4, 2, 3), (3, 4, 2, 2), (3,))
X, OFFSET, MASK, WEIGHT, BIAS = DEFORMED
GRAD = draw((1, 3, 2, 3))[0]
EXPECTED = reference.deform_conv_backward(GRAD, X, OFFSET, WEIGHT, mask=MASK)


def assert_all_close(found, expected, tolerance=1e-12):
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(np.asarray(ours), np.asarray(theirs), tolerance)


def by_tensors(function, arrays):
    """The gradients of the sum of a function."""
    leaves = [cg.Tensor(array, requires_grad=True) for array in arrays]
    function(*leaves).sum().backward()
    return [leaf.grad.data for leaf in leaves]


@pytest.mark.parametrize("options", [DOWN, SAME])
def test_tensors_of_points_to_third_order(options):
    cg.check_grads(*pointwise(options), order=3)


def test_tensors_deformed():
    cg.check_grads(deformed, DEFORMED, order=1)
    cg.check_grads(lambda offset: deformed(X, offset, None, WEIGHT, None), [OFFSET], order=1)
    with pytest.raises(NotImplementedError, match="deform_conv has first derivatives only"):
        cg.check_grads(deformed, DEFORMED, order=2)


def test_labelled_operands():
    label = pytest.importorskip("xarray").DataArray
    offset = label(OFFSET, dims=[*"ntyx"])
    found = cg.deform_conv_backward(label(GRAD), X, offset, WEIGHT, mask=MASK)
    assert_all_close(found, EXPECTED)
    assert found.offset.dims == offset.dims
    x, weight = label(draw((5, 2))[0], {"name": [*"abcde"]}, ["name", "channel"]), np.eye(2)
    for options in (SAME, {}):  # Sorted outputs are as many as the inputs, but not the same rows.
        pairs = points.neighbours(CELLS[::-1], 1, **options)
        y = points.conv(x, weight[..., None, None], pairs)
        dx, _, db = points.conv_backward(y, x, weight[..., None, None], pairs)
        assert y.dims == x.dims and ("name" in y.coords) == (options is SAME) and dx.equals(x)
        assert_close(db, x.data.sum(0), 1e-14)


def test_dask_is_refused():
    lazy = pytest.importorskip("dask.array").from_array
    with pytest.raises(TypeError, match="deform_conv_backward does not take Dask"):
        cg.deform_conv_backward(GRAD, X, lazy(OFFSET), WEIGHT)
    with pytest.raises(TypeError, match="conv does not take Dask"):
        points.conv(lazy(np.ones((5, 4))), WEIGHT, points.neighbours(CELLS, 2))


def test_layers_learn_in_both_libraries():
    torch, layers = pytest.importorskip("torch"), pytest.importorskip("convgrad.torch")
    pairs = points.neighbours(torch.tensor(CELLS), 3, **DOWN)
    calls = {
        "PointConv": ((2, 3, (3, 3)), (*draw((5, 2)), pairs)),
        "PointConvTranspose": ((3, 2, (3, 3)), (*draw((len(pairs.coordinates), 3)), pairs)),
        "DeformConv2d": ((4, 3, 2), (X, OFFSET, MASK)),
    }
    for name, (sizes, arguments) in calls.items():
        ours = getattr(nn, name)(*sizes, dtype="float64", rng=0)
        theirs = getattr(layers, name)(*sizes, dtype=torch.float64)
        theirs.load_state_dict(
            {k: torch.tensor(np.asarray(v)) for k, v in ours.state_dict().items()}
        )
        (ours(*arguments) ** 2).sum().backward()
        (theirs(*arguments).relu_() ** 2 + (-theirs(*arguments)).relu() ** 2).sum().backward()
        assert_all_close(*([p.grad.data for p in m.parameters()] for m in (ours, theirs)))
        assert repr(theirs).startswith(f"{name}({sizes[0]}, {sizes[1]}, kernel_size=")
        theirs.reset_parameters()
        assert not np.array_equal(theirs.weight.detach(), ours.weight.data)


@pytest.mark.parametrize("options", [DOWN, SAME])
def test_pytorch_points(options):
    torch, (function, arrays) = pytest.importorskip("torch"), pointwise(options)
    leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
    checks = {"check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(function, leaves, check_forward_ad=True, **checks)
    assert torch.autograd.gradgradcheck(function, leaves, check_fwd_over_rev=True, **checks)
    gradient = torch.func.grad(lambda *a: function(*a).sum(), (0, 1, 2))
    stack = torch.tensor(np.stack([2 * arrays[0], arrays[0]], 1))
    each = torch.vmap(gradient, (1, None, None))(stack, *(t.detach() for t in leaves[1:]))
    assert_all_close([g[1] for g in each], by_tensors(function, arrays))


def test_pytorch_deformed():
    torch = pytest.importorskip("torch")
    leaves = [torch.tensor(array, requires_grad=True) for array in DEFORMED]
    plain, grad = [leaf.detach() for leaf in leaves], torch.tensor(GRAD)
    assert torch.autograd.gradcheck(deformed, leaves, check_batched_grad=True, fast_mode=True)
    each = torch.vmap(torch.func.vjp(deformed, *plain)[1])(torch.stack([0 * grad, grad]))
    assert_all_close([g[1] for g in each], EXPECTED)
    for first in torch.autograd.grad(deformed(*leaves), leaves[:4], grad, create_graph=True):
        with pytest.raises(NotImplementedError, match="deform_conv has first derivatives only"):
            first.sum().backward()
    with pytest.raises(NotImplementedError, match="deform_conv has no forward-mode"):
        torch.func.jvp(deformed, tuple(plain), tuple(plain))
    with pytest.raises(TypeError, match="deform_conv does not take tensors on meta"):
        deformed(*(tensor.to("meta") for tensor in plain))
    half = deformed(*(tensor.bfloat16() for tensor in plain))
    assert half.dtype == torch.bfloat16
    assert_close(half.double().numpy(), deformed(*DEFORMED), 2e-2)


def test_pytorch_compiles_around_them_and_refuses_to_export():
    torch, graphs = pytest.importorskip("torch"), []

    def function(x, offset, weight):
        pairs = points.neighbours(CELLS, 2, stride=2)
        return points.conv(
            deformed(x * x, offset, None, weight, None).reshape(-1, 3)[:5], weight[:, :3], pairs
        )

    leaves = [torch.tensor(array, requires_grad=True) for array in (X, OFFSET, WEIGHT)]
    compiled = torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph)
    found = torch.autograd.grad(compiled(*leaves).sum(), leaves)
    assert_all_close(found, by_tensors(function, (X, OFFSET, WEIGHT)))
    assert len(graphs) == 2  # the square and the slices, and nothing of ours
    layer = pytest.importorskip("convgrad.torch").DeformConv2d(4, 3, 2)
    with pytest.raises(TypeError, match="deform_conv needs tensors that hold data"):
        torch.export.export(layer, (torch.tensor(X), torch.tensor(OFFSET)))


def test_enable_serves_torchvision():
    torch, adapter = pytest.importorskip("torch"), pytest.importorskip("convgrad.torch")
    with adapter.enabled(always=True):
        function = pytest.importorskip("torchvision").ops.deform_conv2d
        x, offset, mask, weight, bias = leaves = [
            torch.tensor(a, requires_grad=True) for a in DEFORMED
        ]
        function(x, offset, weight, bias, mask=mask).backward(torch.tensor(GRAD))
        assert_all_close([leaf.grad for leaf in leaves], EXPECTED)
        (bare,) = torch.autograd.grad(function(x, offset, weight).sum(), offset)
        with pytest.raises(RuntimeError, match="offset output dims"):
            function(x, offset, weight, padding=1)
        assert function(*(t.to("meta") for t in (x, offset, weight))).shape == GRAD.shape
    assert (adapter.report().calls("convgrad"), adapter.report().calls("pytorch")) == (4, 1)
    assert_all_close([bare], torch.autograd.grad(function(x, offset, weight).sum(), offset))
    assert adapter.report().calls("convgrad") == 4


def test_enable_keeps_a_nan_offset_from_torchvision():
    torch, adapter = pytest.importorskip("torch"), pytest.importorskip("convgrad.torch")
    function = pytest.importorskip("torchvision").ops.deform_conv2d
    offset = torch.tensor([[[[0.0, np.nan]], [[0.0, 0.0]]]])
    with adapter.enabled():
        y = function(torch.ones(1, 1, 1, 2), offset, torch.ones(1, 1, 1, 1))
    np.testing.assert_array_equal(y.ravel(), [1, np.nan])


@pytest.mark.parametrize("name", ["PointConv", "DeformConv2d"])
def test_pytorch_layers_can_be_made_without_values(name):
    torch, adapter = pytest.importorskip("torch"), pytest.importorskip("convgrad.torch")
    layer = torch.nn.utils.skip_init(getattr(adapter, name), 2, 4, 3, dtype=torch.float64)
    assert (layer.bias.shape, layer.bias.dtype, layer.weight.is_cpu) == ((4,), torch.float64, True)


def test_jax_points():
    jax, (function, arrays) = pytest.importorskip("jax"), pointwise(DOWN)
    gradient = jax.grad(lambda *a: function(*a).sum(), (0, 1, 2))
    stack = np.stack([2 * arrays[0], arrays[0]], 1)
    with enable_x64():
        each = jax.jit(jax.vmap(gradient, (1, None, None)))(stack, *arrays[1:])
        change = jax.jit(lambda *a: jax.jvp(function, a, a)[1].sum())(*arrays)
    expected = by_tensors(function, arrays)
    assert_all_close([np.asarray(g)[1] for g in each], expected)
    assert np.isclose(float(change), sum(map(np.vdot, expected, arrays)), rtol=1e-12)
    none = points.neighbours(np.empty((0, 3), int), (3, 1))
    zeros = jax.grad(lambda w: points.conv(np.ones((0, 2)), w, none).sum())(arrays[1])
    assert zeros.shape == (3, 2, 3, 1) and not zeros.any()


def test_jax_deformed():
    jax = pytest.importorskip("jax")

    def loss(*arrays):
        return (deformed(*arrays) * GRAD).sum()

    with enable_x64():
        gradient = jax.jit(jax.grad(jax.checkpoint(loss), range(5)))
        for _ in range(2):  # The second call stays in native code.
            assert_all_close(gradient(*DEFORMED), EXPECTED)
        mapped = jax.vmap(lambda offset: loss(X, offset, MASK, WEIGHT, None))
        each = jax.grad(lambda stack: mapped(stack).sum())(np.stack([OFFSET] * 2))
        assert_all_close(each, [EXPECTED.offset] * 2)
        with pytest.raises(NotImplementedError, match="deform_conv has no forward-mode"):
            jax.jvp(loss, DEFORMED, DEFORMED)
        with pytest.raises(NotImplementedError, match="deform_conv has first derivatives only"):
            jax.grad(lambda x: jax.grad(loss, 1)(x, *DEFORMED[1:]).sum())(X)
        with pytest.raises(NotImplementedError, match="deform_conv runs only on this process"):
            pytest.importorskip("jax.export").export(jax.jit(loss))(*DEFORMED)
