"""The public functions under PyTorch's compiler, exporters and tracers."""

import random
import re
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import convgrad as cg
from convgrad.geometry import MODES
from convgrad.geometry.padding import NAMES
from convgrad.ops import dense
from convgrad.torch import tracing

CONV = {"stride": 2, "padding": "same", "padding_mode": "reflect", "groups": 2}
POOL = {"stride": 2, "padding": 1, "ceil_mode": True}


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def convolutions(x, weight, bias, **options):
    y = cg.conv(x, weight, bias, **options)
    return (
        y,
        cg.conv_transpose(y, weight, **options),
        cg.conv_grad_input(y, weight, x.shape, **options),
        cg.conv_grad_weight(y, x, weight.shape, per_example=True, **options),
        cg.conv_grad_weight_norms(y, x, weight.shape, **options),
        *cg.conv_backward(y, x, weight, wrt=("weight", "bias"), **options)[1:],
    )


def poolings(x, window, ceil_mode=False, count_padding=False, **options):
    columns = cg.im2col(x, window, **options)
    patches = columns, cg.col2im(columns, x.shape, window, **options)
    options["ceil_mode"] = ceil_mode
    y, indices = cg.max_pool(x, window, return_indices=True, **options)
    mean = cg.avg_pool(x, window, count_padding=count_padding, **options)
    return (
        *(y, indices, mean, *patches),
        cg.min_pool(x, window, **options),
        cg.min_pool_grad(mean, x, window, **options),
        cg.max_pool_grad(mean, x, window, indices=indices, **options),
        cg.avg_pool_grad(mean, x.shape, window, count_padding=count_padding, **options),
    )


class Everything(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(6, 2, 3) / 3)
        self.bias = torch.nn.Parameter(torch.randn(6))

    def forward(self, x):
        plain = cg.max_pool(cg.conv(x, self.weight, padding="causal", groups=2), 2)
        return plain, *convolutions(x, self.weight, self.bias, **CONV), *poolings(x, 3, **POOL)


class Small(Everything):
    """PyTorch is slow to compile or convert a large graph with symbolic sizes."""

    def forward(self, x):
        y = cg.conv(x, self.weight, self.bias, **CONV)
        gradients = cg.conv_backward(y, x, self.weight, wrt="input", **CONV)
        return gradients.input, cg.max_pool(x, 3, **POOL), cg.avg_pool(x, 2)


def with_gradients(function, *operands, parameters=()):
    results = function(*operands)
    loss = sum(y.nan_to_num(0, 0, 0).sin().sum() for y in results if y.is_floating_point())
    return results, torch.autograd.grad(loss, (*operands, *parameters))


def check(traced, model, shapes=((3, 4, 12), (5, 4, 18))):
    # The lengths are both even, because the pooling of PyTorch 2.9 fixes their remainder.
    for shape in shapes:
        x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
        found = [with_gradients(m, x, parameters=m.parameters()) for m in (traced, model)]
        assert_close(*found)


def exported(model, dtype):
    sizes = {0: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC}
    return torch.export.export(model, (torch.randn(3, 4, 12, dtype=dtype),), dynamic_shapes=[sizes])


@pytest.mark.parametrize("seed", range(12))
def test_pytorchs_operations_match_the_kernels(seed, monkeypatch):
    pick, rank = random.Random(seed).choice, seed % 4 + 1
    mode, last = pick([*MODES, "zeros", "zeros"]), pick([False, True])
    options = {
        "stride": pick([1, 2, 3]),
        "dilation": pick([1, 1, 2]),
        "padding": pick([*NAMES, 0, 1, 1, [(4, -1)] * rank, [(-1, 2)] * rank]),
        "layout": f"N{'TDHW'[-rank:]}C" if last else None,
    }
    conv = {"padding_mode": mode, "groups": 2, "weight_layout": "OI" + "TDHW"[-rank:]}
    conv["input_dilation"] = pick([1, options["stride"]]) if mode == "zeros" else 1
    pool = {"ceil_mode": pick([False, True]), "count_padding": pick([False, True])}
    space, window = [pick([4, 5]) for _ in range(rank)], [pick([1, 2]) for _ in range(rank)]
    shapes = (2, *space, 2) if last else (2, 2, *space), (4, 1, *window), (4,)
    operands = [torch.randn(s, dtype=torch.float64, requires_grad=True) for s in shapes]

    def calls(x, weight, bias):
        y, *others = convolutions(x, weight, bias, **options, **conv)
        sized = cg.conv_transpose(y, weight, output_size=space, **options, **conv)
        return y, sized, *others, *poolings(x, window, **options, **pool)

    expected = with_gradients(calls, *operands)
    monkeypatch.setattr(tracing, "is_traced", lambda operands: True)
    assert_close(with_gradients(calls, *operands), expected, rtol=1e-6, atol=1e-6)


def test_one_compiled_graph_serves_every_size():
    model, counter = Small().double(), CompileCounterWithBackend("aot_eager")
    check(torch.compile(model, backend=counter, fullgraph=True, dynamic=True), model)
    assert counter.frame_count == 1


@pytest.mark.parametrize("autocast", [False, True])
def test_a_compiled_convolution_runs_on_our_kernels(autocast):
    def layer(x, weight):
        with torch.autocast("cpu", enabled=autocast):
            return (cg.conv(x, weight, padding=[(2, 1)], layout="NWC").relu_(),)

    operands = [torch.randn(shape, requires_grad=True) for shape in [(2, 6, 4), (3, 4, 5)]]
    expected = with_gradients(layer, *operands)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    with mock.patch.object(dense, "run", wraps=dense.run) as kernels:
        assert_close(with_gradients(compiled, *operands), expected)
    assert [call.args[0].name for call in kernels.call_args_list] == ["conv", "conv_backward"]


def test_every_compiled_function_runs_on_our_kernels():
    model, graphs = Everything().double(), []

    def keep(graph, _):
        graphs.append(str(graph.code))
        return make_boxed_func(graph.forward)

    backend = aot_autograd(fw_compiler=keep, bw_compiler=keep)
    check(torch.compile(model, backend=backend, fullgraph=True), model, [(3, 4, 12)])
    assert "convgrad.run" in graphs[0] and "convgrad.adjoint" in graphs[1]
    assert not re.search(r"aten\.(conv|index|gather|scatter|\w+_pool)", "".join(graphs))


def test_arguments_that_a_graph_cannot_hold():
    def broken(x):
        return cg.conv(x, np.ones((1, 1, 2))), cg.conv(x, x, stride=np.array([2]))

    def whole(x):
        return cg.conv_backward(x, x, x[..., :1], wrt={"bias"}).bias

    x = torch.randn(1, 1, 4)
    assert_close(torch.compile(broken, backend="aot_eager")(x), broken(x))
    assert_close(torch.compile(whole, backend="aot_eager", fullgraph=True)(x), whole(x))


def test_strict_export_holds_no_custom_operator():
    model, x = Small().double(), torch.randn(3, 4, 12, dtype=torch.float64)
    program = torch.export.export(model, (x,), strict=True)
    assert not any("convgrad" in str(node.target) for node in program.graph.nodes)
    check(program.module(), model, [x.shape])


def test_export_holds_only_pytorchs_operations():
    model = Everything().double()
    program = exported(model, torch.float64)
    assert not any("convgrad" in str(node.target) for node in program.graph.nodes)
    check(program.module(), model)


def test_onnx_runtime_serves_every_size():
    pytest.importorskip("onnxscript")
    runtime = pytest.importorskip("onnxruntime")
    model = Small().eval()
    onnx = torch.onnx.export(exported(model, torch.float32), dynamo=True, verbose=False)
    session = runtime.InferenceSession(onnx.model_proto.SerializeToString())
    for x in torch.randn(3, 4, 12), torch.randn(5, 4, 17):
        results = session.run(None, {"x": x.numpy()})
        assert_close([*map(torch.tensor, results)], model(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("mode", MODES)
def test_padding_that_the_example_does_not_need(mode):
    def conv(x, weight):
        return cg.conv(x, weight, stride=2, padding="same", padding_mode=mode)

    weight = torch.randn(3, 4, 2)
    graph = make_fx(conv, tracing_mode="symbolic")(torch.randn(5, 4, 8), weight)
    x = torch.randn(2, 4, 11)
    assert_close(graph(x, weight), conv(x, weight))


def test_symbolic_trace():
    model = Everything().double()
    check(torch.fx.symbolic_trace(model), model)


def test_transforms_inside_a_compiled_function():
    def loss(x):
        return cg.avg_pool(cg.conv(x, x[..., :3].sin(), padding="causal"), 2).square().sum()

    def derivatives(x):
        return torch.func.grad(loss)(x), torch.func.jvp(loss, (x,), (x.cos(),))

    x = torch.randn(2, 2, 6, dtype=torch.float64)
    assert_close(torch.compile(derivatives, backend="aot_eager", fullgraph=True)(x), derivatives(x))


def test_the_first_call_of_a_process_may_be_compiled():
    script = (
        "import torch, convgrad as cg\n"
        "pool = torch.compile(lambda x: cg.max_pool(x, 2), backend='eager', fullgraph=True)\n"
        "assert pool(torch.arange(4.0)[None, None]).tolist() == [[[1, 3]]]"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_traced_call_is_checked():
    x = torch.ones(1, 1, 4)
    with pytest.raises(ValueError, match="has 1 channels, but the weight expects 2"):
        make_fx(lambda x: cg.conv(x, torch.ones(1, 2, 2)))(x)
    with pytest.raises(ValueError, match="algorithm must be one of"):
        make_fx(lambda x: cg.conv(x, x, algorithm="fast"))(x)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_is_refused():
    with pytest.raises(RuntimeError, match="cannot be traced"):
        torch.jit.trace(lambda x: cg.conv(x, x), torch.ones(1, 1, 4))
