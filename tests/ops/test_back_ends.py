"""One suite of cases, run on every kind of array against the reference."""

import contextlib
import inspect
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
from cases import Case, assert_close, random_array, random_case
from oracles import enable_x64

import convgrad as cg
from convgrad import reference

FUNCTIONS = [name for name in cg.__all__ if "conv" in name or "pool" in name or "col" in name]


class BackEnd(NamedTuple):
    """`wrap` and `unwrap` convert from and to NumPy. `run(function, *arrays)` makes a call."""

    wrap: Callable
    unwrap: Callable = np.asarray
    run: Callable = lambda function, *arrays: function(*arrays)
    pools: bool = True
    beside: Callable = np.asarray


def on_numpy(patch, stack):
    return BackEnd(np.asarray)


def on_sparse(patch, stack):
    patch.setattr("convgrad.ops.sparse._FEW_PRODUCTS", -1)  # Small calls would be made dense.
    return BackEnd(pytest.importorskip("scipy.sparse").coo_array, pools=False)


def on_tensors(patch, stack, device="cpu"):
    return BackEnd(lambda a: cg.Tensor(a, a.dtype.kind in "fc", device), cg.Tensor.numpy)


def on_gpu_tensors(patch, stack):
    """Without a GPU, PyTorch's CPU tensors stand in."""
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        patch.setattr("convgrad.autograd.device_array.gpu_number", lambda number: 0)
        patch.setattr("convgrad.autograd.device_array._place", lambda name: torch.device("cpu"))
        patch.setattr("convgrad.autograd.device_array.DeviceArray.device", "cuda:0")
    return on_tensors(patch, stack, "cuda")


def on_torch(patch, stack, device="cpu"):
    torch = pytest.importorskip("torch")
    return BackEnd(
        lambda a: torch.tensor(a, device=device, requires_grad=a.dtype.kind in "fc"),
        lambda tensor: tensor.numpy(force=True),
    )


def on_gpu_torch(patch, stack):
    present = pytest.importorskip("torch").cuda.is_available()
    patch.setattr("convgrad.torch.primitive.is_on_host", lambda tensor: False)
    return on_torch(patch, stack, "cuda" if present else "cpu")


def on_cupy(patch, stack):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("PyTorch sees no CUDA device")
    cupy = pytest.importorskip("cupy")
    return BackEnd(cupy.asarray, cupy.asnumpy, beside=cupy.asarray)


def on_jax(patch, stack):
    jax = pytest.importorskip("jax")
    stack.enter_context(enable_x64())
    return BackEnd(jax.numpy.asarray, run=lambda function, *arrays: jax.jit(function)(*arrays))


def on_jax_elsewhere(patch, stack):
    """JAX's own operations, as on other platforms."""
    back_end = on_jax(patch, stack)
    patch.setattr("convgrad.jax.host.is_left_to_jax", lambda *arrays: True)
    return back_end


def on_dask(patch, stack):
    array = pytest.importorskip("dask.array")
    return BackEnd(
        lambda a: array.from_array(a, (*a.shape[:-1], max(a.shape[-1] // 2, 1))),
        lambda lazy: lazy.compute(scheduler="synchronous"),
    )


@pytest.fixture(params=[name[3:] for name in list(globals()) if name.startswith("on_")])
def back_end(request, monkeypatch):
    with contextlib.ExitStack() as stack:
        yield globals()[f"on_{request.param}"](monkeypatch, stack)


def check(back_end, calls, *arrays):
    """`calls(library, *arrays)` returns a list of results."""
    actual = back_end.run(lambda *given: calls(cg, *given), *map(back_end.wrap, arrays))
    expected = calls(reference, *arrays)
    kind = type(back_end.wrap(arrays[0])) if back_end.pools else np.ndarray
    for ours, truth in zip(actual, expected, strict=True):
        assert isinstance(ours, kind)
        ours = back_end.unwrap(ours)
        assert ours.dtype == truth.dtype
        assert_close(ours, truth, 1e-12)
    return expected


def check_convolution(back_end, case, dtype="float64"):
    options, conv = case.options, case.conv
    sizes = [window.size for window in conv.windows]

    def calls(library, x, weight, bias, grad, shift):
        return [
            library.conv(x, weight, bias, **options),
            library.conv_transpose(grad, weight, shift, output_size=sizes, **options),
            library.conv_grad_input(grad, weight, conv.input_shape, **options),
            library.conv_grad_weight(grad, x, conv.weight_shape, **options),
            library.conv_grad_weight(grad, x, conv.weight_shape, per_example=True, **options),
            library.conv_grad_weight_norms(grad, x, conv.weight_shape, **options),
            library.conv_grad_bias(grad, layout=options.get("layout")),
            *library.conv_backward(grad, x, weight, **options),
        ]

    shift = random_array(np.random.default_rng(0), (conv.in_channels,), dtype)
    return check(back_end, calls, *case.arrays(dtype), shift)


def check_pooling(back_end, shape, window, ceil_mode=False, **patches):
    if not back_end.pools:
        with pytest.raises(TypeError, match=r"x is a scipy\.sparse array.*toarray"):
            cg.max_pool(back_end.wrap(np.ones(shape)), window, **patches)
        return None
    options = {**patches, "ceil_mode": ceil_mode}

    def calls(library, x, grad):
        best, indices = library.max_pool(x, window, return_indices=True, **options)
        columns = library.im2col(x, window, **patches)
        return [
            *(best, indices, library.min_pool(x, window, **options)),
            library.max_pool_grad(grad, x, window, indices=indices, **options),
            library.min_pool_grad(grad, x, window, **options),
            library.avg_pool(x, window, **options),
            library.avg_pool_grad(grad, shape, window, count_padding=True, **options),
            *(columns, library.col2im(columns, shape, window, **patches)),
        ]

    rng = np.random.default_rng(0)
    x = random_array(rng, shape, integers=True)  # many ties
    grad = random_array(rng, reference.avg_pool(x, window, **options).shape)
    return check(back_end, calls, x, grad)


@pytest.mark.parametrize(("seed", "dtype"), [(0, "float64"), (1, "float64"), (2, "complex128")])
def test_convolutions(back_end, seed, dtype):
    check_convolution(back_end, random_case(seed, ranks=(1, 2)), dtype)


def test_pooling_and_patches(back_end):
    options = {"stride": 2, "padding": [(1, 1), (0, -1)], "dilation": (1, 2), "layout": "NWHC"}
    check_pooling(back_end, (2, 6, 7, 3), (3, 2), ceil_mode=True, **options)


def test_an_empty_batch(back_end):
    check_convolution(back_end, Case(0, (0, 2, 5), (3, 2, 2), {}))
    check_pooling(back_end, (0, 2, 5), 2, stride=2)


@pytest.mark.parametrize(
    "options",
    [
        {"padding": "causal"},
        {"padding": "same", "stride": 2, "padding_mode": "reflect"},
        {"padding": "same_lower", "stride": 4, "dilation": 2},
    ],
)
def test_an_empty_signal(back_end, options):
    results = check_convolution(back_end, Case(0, (2, 2, 0), (3, 2, 3), options))
    assert results[0].shape == (2, 3, 0)
    patches = {"stride": 1} | {name: v for name, v in options.items() if name != "padding_mode"}
    results = check_pooling(back_end, (2, 2, 4, 0), (2, 3), **patches)
    assert results is None or results[0].shape[3] == 0


def test_an_empty_signal_has_an_empty_transpose():
    for padding in ("causal", "same"):
        y = cg.conv_transpose(np.ones((2, 3, 0)), np.ones((3, 2, 3)), stride=2, padding=padding)
        assert y.shape == (2, 2, 0)


@pytest.mark.parametrize(
    "back_end", ["tensors", "gpu_tensors", "torch", "gpu_torch", "jax"], indirect=True
)
def test_an_empty_signal_has_zero_derivatives(back_end):
    def loss(x, weight):
        y = cg.conv(x, weight, padding="causal")
        return (cg.max_pool(y, 2, padding="same") + cg.avg_pool(y, 2, padding="same")).sum()

    x, weight = back_end.wrap(np.ones((2, 2, 0))), back_end.wrap(np.ones((3, 2, 3)))
    if hasattr(x, "backward"):
        loss(x, weight).backward()
        gradients = x.grad, weight.grad
    else:
        gradients = pytest.importorskip("jax").grad(loss, (0, 1))(x, weight)
    for gradient, operand in zip(gradients, (x, weight), strict=True):
        assert_close(back_end.unwrap(gradient), np.zeros(operand.shape), 0)


@pytest.mark.parametrize("size", [1e160, 1e-170, 1e160j])
def test_norms_whose_squares_are_out_of_range(back_end, size):
    grad, x = back_end.wrap(np.full((1, 1, 1), size)), back_end.wrap(np.array([[[3.0, 4.0]]]))
    norms = back_end.unwrap(cg.conv_grad_weight_norms(grad, x, (1, 1, 2)))
    np.testing.assert_allclose(norms, [5 * abs(size)], rtol=1e-14)


X, WEIGHT = np.ones((1, 2, 5)), np.ones((3, 2, 2))
# `put` makes an operand that may stand beside x.
REFUSALS = {
    "the input has 2 channels": lambda x, put: cg.conv(x, put(WEIGHT[:, :1])),
    "kernel is larger": lambda x, put: cg.conv(x, put(WEIGHT), dilation=9),
    "stride takes integers": lambda x, put: cg.conv(x, put(WEIGHT), stride=1.0),
    "weight must be an array, not None": lambda x, put: cg.conv(x, None),
    r"bias must have shape \(3,\)": lambda x, put: cg.conv(x, put(WEIGHT), put(np.ones(2))),
    "would drop its imaginary": lambda x, put: cg.conv(x, put(WEIGHT), put(np.ones(3, complex))),
    "algorithm must be one of": lambda x, put: cg.conv(x, put(WEIGHT), algorithm="guesswork"),
    "grad must have the output's shape": lambda x, put: cg.conv_backward(
        x, x, put(WEIGHT), wrt="bias"
    ),
    "wrt takes names": lambda x, put: cg.conv_backward(x, x, put(WEIGHT), wrt="x"),
    "per_example must be True or False": lambda x, put: cg.conv_grad_weight(
        x, x, (2, 2, 1), per_example="no"
    ),
    "did you mean padding='same', padding_mode='circular'": lambda x, put: cg.conv(
        x, put(WEIGHT), padding="circular"
    ),
}
POOLING_REFUSALS = {
    "forward call's result": lambda x, put: cg.avg_pool_grad(x, x.shape, 2),
    "indices must hold integers": lambda x, put: cg.max_pool_grad(x, x, 1, indices=put(X)),
    "have no order": lambda x, put: cg.max_pool(x * 1j, 2),
}


def test_refusals(back_end):
    x = back_end.wrap(X)
    for message, call in (REFUSALS | (POOLING_REFUSALS if back_end.pools else {})).items():
        with pytest.raises((TypeError, ValueError), match=message):
            call(x, back_end.beside)


def complaint(function, *args, **options):
    with pytest.raises(TypeError, match=rf"^{function.__name__}\(\) ") as caught:
        function(*args, **options)
    return str(caught.value)


def test_a_misfit_names_the_public_function(back_end):
    other = back_end.wrap(X)
    for function in (getattr(cg, name) for name in FUNCTIONS):
        parameters = inspect.signature(function).parameters
        required = [name for name, p in parameters.items() if p.default is p.empty]
        count = len(required)
        misfits = [(count, {"strides": 2}), (count, {required[0]: 1}), (count + 2, {})]
        if count > 1:
            misfits.append((count - 1, {}))
        for given, options in misfits:
            expected = complaint(function, *[X] * given, **options)
            assert complaint(function, *[other] * given, **options) == expected
