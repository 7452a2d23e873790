"""The lowering against the reference: on CPU tensors always, and on a GPU if there is one."""

import numpy as np
import pytest
from cases import Case, assert_close, assert_same, random_array, random_case

import convgrad as cg
from convgrad import reference

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from convgrad.gpu import convolution  # noqa: E402

pytestmark = pytest.mark.usefixtures("lowered")


def compare(name, device, tolerance, *args, **options):
    def moved(value):
        return torch.tensor(value, device=device) if isinstance(value, np.ndarray) else value

    expected = getattr(reference, name)(*args, **options)
    actual = getattr(cg, name)(*map(moved, args), **{k: moved(v) for k, v in options.items()})
    if not isinstance(expected, tuple):
        actual, expected = (actual,), (expected,)
    for ours, truth in zip(actual, expected, strict=True):
        assert ours.device.type == device and ours.is_contiguous()
        ours = ours.cpu().numpy()
        assert ours.dtype == truth.dtype
        assert_close(ours, truth, tolerance) if tolerance else assert_same(ours, truth)


def compare_convolutions(device, tolerance, x, weight, bias, grad, **options):
    compare("conv", device, tolerance, x, weight, bias, **options)
    compare("conv_backward", device, tolerance, grad, x, weight, **options)
    for name, extra in (
        ("conv_grad_weight", {"per_example": True}),
        ("conv_grad_weight_norms", {}),
    ):
        compare(name, device, tolerance or 1e-13, grad, x, weight.shape, **extra, **options)


@pytest.mark.parametrize("seed", range(60))
def test_every_geometry(device, seed):
    case = random_case(seed)
    types = [("float64", 1e-13), ("float32", 1e-5), ("complex128", 1e-13), ("int32", 1e-13)]
    dtype, tolerance = types[seed % 4]
    x, weight, bias, grad = case.arrays(dtype)
    compare_convolutions(device, tolerance, x, weight, bias, grad, **case.options)
    size = [window.size for window in case.conv.windows]
    compare("conv_transpose", device, tolerance, grad, weight, output_size=size, **case.options)


@pytest.mark.parametrize("batch", [1, 3])
def test_groups_where_the_batch_lies_between_space_and_channels(device, batch):
    case = Case(0, (5, batch, 4), (3, 2, 6), {"groups": 2, "layout": "WNC"})
    compare_convolutions(device, 1e-13, *case.arrays(), **case.options)


@pytest.mark.parametrize("seed", range(5))
def test_direct_is_exact_on_small_integers(device, seed):
    case = random_case(seed)
    compare_convolutions(device, 0, *case.arrays(integers=True), algorithm="direct", **case.options)


@pytest.mark.parametrize(
    ("x", "weight"), [((0, 2, 5), (3, 2, 2)), ((2, 0, 5), (3, 0, 2)), ((2, 2, 0), (3, 2, 2))]
)
def test_empty_operands(device, x, weight):
    grad = np.ones((x[0], 3, x[2] + 1))
    compare_convolutions(device, 0, np.ones(x), np.ones(weight), np.ones(3), grad, padding=1)


@pytest.mark.parametrize("seed", range(60))
def test_pooling_and_patches(device, seed):
    case = random_case(seed)
    rng, windows = np.random.default_rng(seed), case.conv.windows
    window = [w.kernel for w in windows]
    options = {name: case.options[name] for name in ("stride", "dilation", "layout")}
    # What input dilation would have added goes into the padding, so that the window still fits.
    options["padding"] = [(w.before, w.after + w.dilated_size - w.size) for w in windows]
    x = random_array(rng, case.input_shape, integers=True)
    columns = reference.im2col(x, window, **options)
    compare("im2col", device, 0, x, window, **options)
    compare("col2im", device, 0, columns, x.shape, window, **options)

    options["ceil_mode"] = seed % 2 == 0
    grad = random_array(rng, reference.avg_pool(x, window, **options).shape, integers=True)
    average = {"count_padding": seed % 3 == 0, **options}
    compare("avg_pool", device, 1e-13, x, window, **average)
    compare("avg_pool_grad", device, 1e-13, grad, x.shape, window, **average)
    odd = rng.choice([np.nan, np.inf, -np.inf, -np.inf, 1.0], x.shape)
    unsigned = ("uint8", "uint16", "uint32", "uint64")[seed % 4]
    for name in ("max_pool", "min_pool"):
        for values in (x.astype("int64"), x > 0, x.astype("int8").astype(unsigned), odd):
            compare(name, device, 0, values, window, return_indices=True, **options)
        indices = getattr(reference, name)(odd, window, return_indices=True, **options)[1]
        compare(f"{name}_grad", device, 0, grad, odd, window, **options)
        compare(f"{name}_grad", device, 0, grad, odd, window, indices=indices, **options)


@pytest.mark.parametrize("seed", range(8))
def test_derivatives_of_first_and_second_order(device, seed):
    case = random_case(seed)
    arrays = case.arrays("complex128" if seed % 4 == 3 else "float64")
    tensors = [torch.tensor(array, device=device, requires_grad=True) for array in arrays]

    def everything(x, weight, bias, grad):
        return (
            cg.conv(x, weight, bias, **case.options),
            cg.conv_grad_input(grad, weight, x.shape, **case.options),
            cg.conv_grad_weight(grad, x, weight.shape, per_example=True, **case.options),
        )

    settings = {"fast_mode": True, "nondet_tol": 1e-12}
    assert torch.autograd.gradcheck(everything, tensors, check_forward_ad=True, **settings)
    assert torch.autograd.gradgradcheck(everything, tensors, **settings)


def test_pooling_is_differentiable(device):
    x = torch.tensor(random_array(np.random.default_rng(0), (2, 2, 5, 6)), device=device)

    def pools(x):
        return [f(x, 3, stride=2, padding=1) for f in (cg.max_pool, cg.avg_pool, cg.im2col)]

    assert torch.autograd.gradcheck(
        lambda x: tuple(pools(x)), x.requires_grad_(), fast_mode=True, nondet_tol=1e-12
    )


@pytest.mark.parametrize("seed", range(6))
def test_vmap_of_grad_gives_each_input_its_own_gradient(device, seed):
    case = random_case(seed)
    x, weight, _, grad = (torch.tensor(array, device=device) for array in case.arrays())

    def loss(weight, x):
        return (cg.conv(x, weight, **case.options) * grad).sum()

    each = torch.vmap(torch.func.grad(loss), (None, 0))(weight, torch.stack([x, -2 * x]))
    dw = cg.conv_grad_weight(grad, x, weight.shape, **case.options)
    assert_close(each.cpu().numpy(), torch.stack([dw, -2 * dw]).cpu().numpy(), 1e-13)


@pytest.mark.parametrize("limit", ["_NORM_ELEMENTS", "_PART_ELEMENTS"])
def test_large_batches_are_taken_a_few_examples_at_a_time(device, monkeypatch, limit):
    monkeypatch.setattr(convolution, limit, 40)
    rng = np.random.default_rng(0)
    grad, x = random_array(rng, (5, 3, 6)), random_array(rng, (5, 2, 8))
    compare("conv_grad_weight_norms", device, 1e-13, grad, x, (3, 2, 3))
    compare("conv_grad_weight", device, 1e-13, grad, x, (3, 2, 3), per_example=True)


def test_autocast_lowers_convolutions_and_their_gradients_still_flow(device):
    x, weight = torch.ones(1, 2, 5, device=device), torch.ones(3, 2, 2, device=device)
    with torch.autocast(device, torch.bfloat16):
        y = cg.conv(x, weight.requires_grad_(), weight[:, 0, 0].detach())
        assert y.dtype == cg.conv_grad_bias(y).dtype == torch.bfloat16
        assert cg.conv(x.double(), weight).dtype == torch.float64
    y.sum().backward()
    assert (y == 5).all() and weight.grad.dtype == torch.float32 and (weight.grad == 4).all()


def test_a_remembered_description_does_not_let_a_bad_option_pass():
    cg.conv(X, WEIGHT, stride=1), cg.conv(X, WEIGHT, stride=[1])
    for stride in (1.0, True, [1.0], [True]):
        with pytest.raises(TypeError, match="stride"):
            cg.conv(X, WEIGHT, stride=stride)


def test_results_can_be_changed_in_place(device):
    x, weight = torch.ones(1, 2, 5, device=device), torch.ones(3, 2, 2, device=device)
    cg.conv(x, weight.requires_grad_()).relu_().sum().backward()
    assert (weight.grad == 4).all()


X, WEIGHT = torch.ones(1, 2, 5), torch.ones(2, 2, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cg.conv(X, WEIGHT.to("meta")), "x is on cpu, weight is on meta"),
        (lambda: cg.conv(X, WEIGHT, torch.ones(3)), r"bias must have shape \(2,\)"),
        (lambda: cg.conv(X, WEIGHT, algorithm="fft"), "on a GPU, algorithm must be"),
        (lambda: cg.conv(X, WEIGHT, algorithm="triton_examples"), "only weight gradients"),
        (lambda: cg.conv_grad_input(X, WEIGHT, (1, 2, 6)), "output's shape"),
        (lambda: cg.max_pool(X * 1j, 2), "no order"),
        (lambda: cg.max_pool_grad(X, X, 1, indices=X.long() * 5), "one is 5"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
