"""The override against PyTorch's own kernels."""

import contextlib
import random
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional

import convgrad.torch
from convgrad.jit import get_num_threads, pool
from convgrad.torch import enabled, host, report, routes


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    yield
    convgrad.torch.disable()


def agree(function, tolerance=1e-5):
    """Require the same values and strides from both kernels, and that ours served every call."""
    expected = function()
    with enabled(always=True):
        actual = function()
    assert report().calls("convgrad")
    assert not report().calls("pytorch"), str(report())
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert (ours - theirs).double().norm() <= tolerance * theirs.double().norm()
        assert strides(ours) == strides(theirs), str(report())


def strides(tensor):
    return [step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def small_model():
    return torch.nn.Sequential(
        torch.nn.Conv2d(3, 8, 3, padding=1),
        torch.nn.Tanh(),
        torch.nn.ConvTranspose2d(8, 4, 2, stride=2),
    )


def step(model, x):
    y = model(x)
    return y, *torch.autograd.grad(y.float().square().sum(), list(model.parameters()))


@pytest.mark.parametrize("seed", range(16))
def test_values_and_strides_of_random_layers(seed):
    rng = random.Random(seed)
    rank, groups, transposed = rng.choice([1, 2, 2, 3]), rng.choice([1, 1, 3]), rng.random() < 0.4
    dtype = rng.choice([torch.float32, torch.float64])
    inputs, outputs = rng.choice([1, 2, 4]), rng.choice([1, 2, 5])
    channels = (inputs * groups, outputs) if transposed else (outputs * groups, inputs)

    def tensor(*shape):
        result = torch.randn(shape, dtype=dtype)
        if rank > 1 and rng.random() < 0.5:
            result = result.movedim(1, -1).contiguous().movedim(-1, 1)
        return result.requires_grad_()

    x = tensor(rng.choice([1, 2]), inputs * groups, *[6] * rank)
    weight = tensor(*channels, *[rng.choice([1, 3])] * rank)
    bias = torch.randn(outputs * groups, dtype=dtype, requires_grad=True)
    stride = rng.choice([1, 2])
    extra = [(stride - 1) * transposed] * rank
    options = [stride] * rank, [1] * rank, [rng.choice([1, 2])] * rank, transposed, extra, groups
    grad = tensor(*torch.convolution(x, weight, bias, *options).shape)

    def run():
        y = torch.convolution(x, weight, bias, *options)
        return y, *torch.autograd.grad(y, (x, weight, bias), grad)

    agree(run, 1e-5 if dtype == torch.float32 else 1e-13)


@pytest.mark.parametrize(
    "view",
    [
        lambda t: t[1:, ::2, 1:, ::2],
        lambda t: t.transpose(2, 3),
        lambda t: t[:1, :1].expand(2, 4, -1, -1),
        torch._neg_view,
    ],
    ids=["sliced", "transposed", "expanded", "negated"],
)
def test_views(view):
    x, weight = (view(torch.randn(2, 4, n, n)).requires_grad_() for n in (8, 3))

    def run():
        y = functional.conv2d(x, weight)
        return y, *torch.autograd.grad(y.sum(), (x, weight))

    agree(run)


def test_unbatched_input_and_inference_mode():
    model, x = small_model(), torch.randn(3, 8, 8)
    with torch.inference_mode():
        agree(lambda: [model(x)])
    agree(lambda: step(model, x))  # The plans made in inference mode must serve here too.


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_nothing_is_copied(memory_format):
    layer = torch.nn.Conv2d(8, 8, 3).to(memory_format=memory_format)
    x = torch.randn(4, 8, 64, 64).contiguous(memory_format=memory_format).requires_grad_()
    grad = layer(x).detach()

    def run():
        torch.autograd.grad(layer(x), (x, layer.weight), grad)

    with enabled():
        run()
        with torch.autograd.profiler.profile() as profile:
            run()
        tracemalloc.start()  # It sees NumPy's memory, and the profiler sees PyTorch's.
        try:
            run()
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert report().calls("convgrad") == 6
    names = {event.name for event in profile.function_events}
    assert "aten::convolution_backward" in names
    assert "aten::copy_" not in names
    assert peak < x.nbytes / 4


def test_func_transforms():
    x, weight = torch.randn(3, 2, 6, 6), torch.randn(4, 2, 3, 3)

    def loss(weight, x):
        return functional.conv2d(x, weight).sin().sum()

    agree(lambda: [torch.vmap(torch.func.grad(loss), (None, 0))(weight, x)])
    agree(lambda: torch.func.jvp(functional.conv2d, (x, weight), (x.cos(), weight.cos())))
    agree(lambda: [torch.func.hessian(loss)(weight[:1], x)])


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_compile(memory_format):
    model, x = small_model().to(memory_format=memory_format), torch.randn(2, 3, 8, 8)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    agree(lambda: step(compiled, x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(dtype):
    model, x = small_model(), torch.randn(2, 3, 8, 8)
    model.forward = torch.autocast("cpu", dtype)(model.forward)
    agree(lambda: step(model, x), 2 * torch.finfo(dtype).eps)


def test_operands_and_results_stay_resizable():
    x = torch.randn(2, 3, 8, 8)
    with enabled(always=True), torch.no_grad():
        y = small_model()(x)
    assert x.resize_(10_000).numel() == y.resize_(10_000).numel() == 10_000


def test_operands_stay_copy_on_write():
    shapes = (3, 2, 8, 8), (3, 2, 3, 3), (3,), (3, 2, 6, 6)
    originals = [torch.randn(shape) for shape in shapes]
    x, weight, bias, grad = (torch._lazy_clone(t)[1:].requires_grad_() for t in originals)

    def run():
        y = functional.conv2d(x, weight, bias)
        return y, *torch.autograd.grad(y, (x, weight, bias), grad)

    agree(run)
    assert all(map(torch._C._is_cow_tensor, (x, weight, bias, grad)))


def test_freed_storage_is_refused():
    x, weight = torch.randn(2, 3, 8, 8), torch.randn(8, 3, 3, 3)
    with enabled(always=True):
        functional.conv2d(x, weight)
        weight.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="resized to 0"):
            functional.conv2d(x, weight)


@pytest.mark.parametrize(
    "call",
    [
        lambda: functional.conv2d(torch.ones(1, 3, 4, 4), torch.ones(1, 2, 3, 3)),
        lambda: functional.conv2d(torch.ones(1, 1, 2, 2), torch.ones(1, 1, 3, 3)),
        lambda: functional.conv1d(torch.ones(1, 1, 4), torch.ones(1, 1, 3).double()),
        lambda: functional.conv1d(torch.ones(1, 1, 9), torch.ones(1, 1, 3), padding=-1),
        lambda: functional.conv1d(torch.ones(1, 1, 9), torch.ones(1, 1, 3), torch.ones(2)),
        lambda: torch.conv_transpose1d(torch.ones(1, 1, 4), torch.ones(1, 1, 3), None, 1, 0, 2),
    ],
)
def test_bad_calls_get_pytorchs_own_error(call):
    with pytest.raises(RuntimeError) as expected:
        call()
    with enabled(always=True), pytest.raises(RuntimeError) as actual:
        call()
    assert str(actual.value) == str(expected.value)


def test_report_says_why():
    with enabled():
        for _ in range(2):
            functional.conv2d(torch.ones(4, 16, 16, 16), torch.ones(16, 16, 3, 3))
        functional.conv1d(torch.ones(0, 1, 4), torch.ones(1, 1, 2))
        ones = torch.ones(1, 1, 2, dtype=torch.int64)
        assert functional.conv1d(ones, ones).tolist() == [[[2]]]
    assert [route[2:] for route in report()] == [
        ("convgrad", "", 2),
        ("pytorch", "empty", 1),
        ("pytorch", "not a real floating-point type", 1),
    ]


def test_one_channel_signal_with_ambiguous_strides():
    x, weight = torch.randn(2, 9, 1).transpose(1, 2), torch.randn(4, 1, 3)
    agree(lambda: [functional.conv1d(x, weight)])


def test_memory_format_that_is_lost_in_conversion():
    x = torch.randn(2, 1, 5, 5).double()
    weight = torch.randn(4, 2, 2, 2).double().to(memory_format=torch.channels_last)
    agree(lambda: [functional.conv2d(x, weight[::2, :1, :1, :1])])


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_traced_model_is_right_on_new_inputs():
    model, (example, x) = small_model(), torch.randn(2, 2, 3, 8, 8)
    with enabled(always=True):
        traced = torch.jit.trace(model, example)
    torch.testing.assert_close(traced(x), model(x))


def on_mkldnn(model, x):
    return lambda x: model(x.to_mkldnn()).to_dense()


# How a model is prepared, and whether the override sees its forward pass, as the manual says.
PREPARED = {
    "script": (lambda model, x: torch.jit.script(model), True),
    "script, frozen": (lambda model, x: torch.jit.freeze(torch.jit.script(model)), True),
    "export": (lambda model, x: torch.export.export(model, (x,)).module(), True),
    "fx": (lambda model, x: torch.fx.symbolic_trace(model), True),
    "trace": (lambda model, x: torch.jit.trace(model, x), False),
    "trace, frozen": (lambda model, x: torch.jit.freeze(torch.jit.trace(model, x)), False),
    "optimized": (lambda m, x: torch.jit.optimize_for_inference(torch.jit.script(m)), False),
    "mkldnn": (on_mkldnn, False),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("name", PREPARED)
def test_what_the_report_sees(name):
    if name in ("optimized", "mkldnn") and not torch.backends.mkldnn.is_available():
        pytest.skip("needs oneDNN")
    if name not in ("export", "fx", "mkldnn") and not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no TorchScript")
    prepare, seen = PREPARED[name]
    model, x = small_model()[:2].eval(), torch.randn(2, 3, 8, 8)
    prepared, expected = prepare(model, x), model(x)
    with enabled(always=True), torch.no_grad():
        torch.testing.assert_close(prepared(x), expected)
    assert [(route.kernel, route.calls) for route in report()] == [("convgrad", 1)] * seen


@pytest.mark.parametrize("method", ["impl", "_destroy"])
def test_an_interrupted_switch_is_made_again(monkeypatch, method):
    ones, real = torch.ones(1, 1, 2, requires_grad=True), getattr(torch.library.Library, method)

    def interrupted(*args, **kwargs):
        real(*args, **kwargs)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch.library.Library, method, interrupted)
        convgrad.torch.enable()
        convgrad.torch.disable()
    convgrad.torch.enable(always=True)
    functional.conv1d(ones, ones).backward()
    assert report().calls("convgrad") == 2


def test_report_is_bounded():
    tally = routes.Tally()
    for size in range(3000):
        tally.add("forward", f"size {size}", "")
    assert len(tally.report()) < 1100
    assert tally.report().calls("convgrad") == 3000


def test_blocks_restore_what_held_before():
    ones = torch.ones(1, 1, 2)
    convgrad.torch.enable()
    with contextlib.suppress(KeyError), enabled(always=True):
        functional.conv1d(ones, ones)
        raise KeyError
    functional.conv1d(ones, ones)
    convgrad.torch.disable()
    functional.conv1d(ones, ones)
    assert [(route.kernel, route.calls) for route in report()] == [("convgrad", 1), ("pytorch", 1)]


def test_blocks_may_end_in_any_order():
    ones, first, second = torch.ones(1, 1, 2), contextlib.ExitStack(), contextlib.ExitStack()
    first.enter_context(enabled())
    second.enter_context(enabled(always=True))
    for block in (first, second):
        block.close()
        functional.conv1d(ones, ones)
    assert [(route.kernel, route.calls) for route in report()] == [("convgrad", 1)]


def test_switching_while_other_threads_convolve():
    x, weight = torch.ones(1, 1, 4), torch.ones(1, 1, 2, requires_grad=True)

    def work():
        for _ in range(300):
            (gradient,) = torch.autograd.grad(functional.conv1d(x, weight).sum(), weight)
            assert gradient.tolist() == [[[3.0, 3.0]]]

    with ThreadPoolExecutor(2) as executor:
        workers = [executor.submit(work) for _ in range(2)]
        while not all(worker.done() for worker in workers):
            with enabled(always=True):
                time.sleep(1e-4)
        for worker in workers:
            worker.result()


def test_direct_is_exact_on_small_integers():
    x, weight = torch.randint(-4, 5, (2, 32, 24, 24)), torch.randint(-4, 5, (32, 32, 3, 3))
    with enabled(algorithm="direct"):
        y = functional.conv2d(x.float(), weight.float())
    assert report().calls("convgrad") == 1
    assert torch.equal(y, functional.conv2d(x, weight).float())


def test_follows_pytorchs_threads_with_the_same_bits():
    x, weight = torch.randn(8, 32, 24, 24), torch.randn(32, 32, 3, 3)
    before, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            with host.threads():
                assert pool.ready(get_num_threads())[1] == count
            with enabled():
                results.append(functional.conv2d(x, weight))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*results)


def test_refusals():
    with pytest.raises(ValueError, match="'auto' or 'direct'"):
        convgrad.torch.enable(algorithm="winograd")
    with pytest.raises(TypeError, match="always must be True or False"):
        convgrad.torch.enable(always="no")
