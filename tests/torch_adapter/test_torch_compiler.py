"""`torch.compile(backend="convgrad")` against eager PyTorch."""

import copy
import gc
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402
from torch.nn.utils.parametrizations import weight_norm  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

import convgrad.torch  # noqa: E402
from convgrad.cpu.pointwise.fingerprint import Fingerprint  # noqa: E402


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)
    with convgrad.torch.enabled():  # It starts a new report.
        pass


class Net(nn.Module):
    """`body(self, x)`, with the named layers and parameters, all of which get random values."""

    def __init__(self, body, **parts):
        super().__init__()
        self.body = body
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(torch.randn(part)) if type(part) is tuple else part)
        for name, tensor in self.state_dict().items():
            if tensor.ndim == 1:
                tensor.uniform_(*(0.5, 1.5) if name.endswith(("var", "weight")) else (-1, 1))

    def forward(self, x):
        return self.body(self, x)


def conv(kernel=3, inputs=8, outputs=8, **options):
    return nn.Conv2d(inputs, outputs, kernel, **{"padding": kernel // 2} | options)


def chain(*layers):
    return Net(lambda m, x: m.layers(x), layers=nn.Sequential(*layers))


def residual(m, x):
    y = m.bn(m.a(x))
    y += m.other(m.b(x))
    return F.relu(y, inplace=True)


def squeeze_and_excite(m, x):
    y = F.silu(m.bn(m.a(x)), inplace=True)
    return m.b(torch.sigmoid(m.gate(F.adaptive_avg_pool2d(y, 1))) * y) + x


def convnext(m, x):
    y = m.down(F.gelu(m.up(m.norm(m.a(x).permute(0, 2, 3, 1))), approximate="tanh"))
    return m.scale * torch.permute(y, [0, 3, 1, 2]) + x


def dropped_paths(m, x):
    noise = torch.empty(len(x), 1, 1, 1, dtype=x.dtype).bernoulli_(0.7)
    return m.a(x) * noise + x


def writes_through_a_view(m, x):
    y = m.a(x)
    y.flatten(1)[:, ::3] = 0
    return m.b(y)


def writes_to_a_copy(m, x):
    y = m.a(x)
    z = y.permute(0, 2, 3, 1).contiguous()
    z += 1
    return y.sum(1) + z.sum(3)


def changes_the_input_in_between(m, x):
    x = x * 1
    y = m.a(x.detach())
    if not y.requires_grad:
        x.mul_(2)
    return F.relu(y)


def changes_a_gated_result(m, x):
    y = F.relu6(m.a(x) * 1.0 + m.b(x))
    z = F.leaky_relu(m.a(x), 0.2)
    y += 1
    z -= 1
    return y * z


def adds_to_a_shared_value(m, x):
    y = m.a(x)
    kept = y[:, :4]
    y += m.b(x)
    return kept * 2


def shares_a_norm(m, x):
    return F.relu(m.bn(m.a(x)) + m.bn(m.b(x)))


def branches(m, x):
    y = m.a(x).relu()
    if y.sum() > 0:  # a graph break
        y = y.view(len(y), -1).view_as(y)
    return m.b(y)


def joins_channels(m, x):
    """Parts that are written in place, read by others too, of one channel, and foreign."""
    y = m.bn(m.a(x)).relu()
    z = torch.cat([y, x[:, :1], m.b(F.max_pool2d(y, 3, 1, 1)), m.a(y)], dim=-3)
    return torch.cat((m.c(z), m.b(x)), 1)


def normed_weights():
    first, second, third = (
        nn.Conv1d(4, 9, 3),
        nn.ConvTranspose1d(9, 8, 4, 2, bias=False),
        nn.Linear(58, 70),
    )
    layers = weight_norm(first, dim=2), nn.LeakyReLU(), weight_norm(second), nn.BatchNorm1d(8)
    return nn.Sequential(*layers, weight_norm(third, dim=None))


class Flat(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 2

    @staticmethod
    def backward(context, grad):
        return (grad.view(len(grad), -1) * 2).view_as(grad)


def frozen(layer):
    return layer.requires_grad_(False)


def ab(body, **more):
    return Net(body, a=conv(), b=conv(1), **more)


def bn(**options):
    return nn.BatchNorm2d(8, **options)


IMAGES = (3, 8, 9, 10)
# name: the model, the input's shape, and layers that are one step in training and in inference
MODELS = {
    "residual": (lambda: ab(residual, bn=bn(), other=bn()), IMAGES, "batch_norm + add + relu"),
    "squeeze and excite": (
        lambda: ab(squeeze_and_excite, bn=bn(), gate=conv(1)),
        IMAGES,
        "batch_norm + silu",
    ),
    "ConvNeXt": (
        lambda: Net(
            convnext,
            a=conv(7, groups=8),
            norm=nn.LayerNorm(8),
            up=nn.Linear(8, 20),
            down=nn.Linear(20, 8),
            scale=(8, 1, 1),
        ),
        IMAGES,
        "mul + add",
    ),
    "dropped paths": (lambda: ab(dropped_paths), IMAGES, "mul + add"),
    "one gain": (lambda: ab(lambda m, x: m.gain * m.a(x) + x, gain=(1,)), IMAGES, "mul + add"),
    "one channel": (lambda: chain(conv(3, 8, 1), nn.BatchNorm2d(1)), IMAGES, "batch_norm"),
    "frozen, in place": (
        lambda: ab(lambda m, x: (y := m.a(x)).add_(m.c(y)), c=frozen(nn.Linear(10, 10))),
        IMAGES,
        "conv2d",
    ),
    "checkpoint": (
        lambda: ab(
            lambda m, x: checkpoint(m.block, m.a(x), use_reentrant=False),
            block=nn.Sequential(conv(bias=False), bn(), nn.SiLU(), nn.Dropout(), conv(1)),
        ),
        IMAGES,
        "batch_norm + silu",
    ),
    "frozen norm": (
        lambda: ab(lambda m, x: (m.a(x) * m.s + m.t).relu_(), s=(1, 8, 1, 1), t=(8, 1, 1)),
        IMAGES,
        "mul + add + relu",
    ),
    "gates": (
        lambda: chain(conv(), nn.ReLU6(), conv(1), nn.Hardtanh(-0.1, 0.3), conv(1), nn.LeakyReLU()),
        IMAGES,
        "conv2d + hardtanh",
    ),
    "hard": (
        lambda: chain(conv(), bn(affine=False), nn.Hardswish(), conv(1), nn.Hardsigmoid()),
        IMAGES,
        "batch_norm + hardswish",
    ),
    "group norm": (
        lambda: chain(conv(), nn.GroupNorm(2, 8), nn.SiLU(), nn.InstanceNorm2d(8), nn.ReLU()),
        IMAGES,
        "group_norm + silu",
    ),
    "norm first": (
        lambda: chain(bn(track_running_stats=False), nn.ReLU(), nn.GroupNorm(4, 8), conv()),
        (3, 8, 2, 3),
        "batch_norm + relu",
    ),
    "pooling": (
        lambda: chain(
            conv(),
            nn.ReLU(),
            nn.MaxPool2d(3, 2, 1, ceil_mode=True),
            nn.AvgPool2d(3, 2, 1, ceil_mode=True),
            nn.AvgPool2d((1, 2), 1, (0, 1), count_include_pad=False),
        ),
        IMAGES,
        "max_pool2d",
    ),
    "pooling first": (
        lambda: chain(nn.MaxPool2d(2), conv(), nn.ReLU(), nn.AdaptiveAvgPool2d(1), conv(1)),
        IMAGES,
        "conv2d + relu",
    ),
    "classifier": (
        lambda: ab(
            lambda m, x: m.head(F.dropout(m.a(x), 0.3, m.training).mean((2, 3))),
            head=nn.Sequential(nn.Linear(8, 5, bias=False), nn.BatchNorm1d(5), nn.ReLU()),
        ),
        IMAGES,
        "batch_norm + relu",
    ),
    "signals": (
        lambda: chain(
            nn.Conv1d(2, 12, 4, padding="same", dilation=2),
            nn.LeakyReLU(0.1),
            nn.ConvTranspose1d(12, 6, 5, 3, 1, output_padding=2, groups=2),
            nn.Tanh(),
            nn.BatchNorm1d(6),
            nn.Conv1d(6, 1, 3),
        ),
        (2, 2, 41),
        "conv1d + leaky_relu",
    ),
    "volumes": (
        lambda: chain(nn.Conv3d(3, 9, 3, (1, 2, 1)), nn.BatchNorm3d(9), nn.ReLU(), nn.MaxPool3d(2)),
        (2, 3, 6, 7, 8),
        "batch_norm + relu",
    ),
    "tokens": (
        lambda: Net(
            lambda m, x: m.norm(x + m.linear(x) * m.scale).transpose(1, 2),
            linear=nn.Linear(12, 12),
            norm=nn.LayerNorm((30, 12), bias=False),
            scale=(12,),
        ),
        (3, 30, 12),
        "mul + add",
    ),
    "views": (lambda: ab(lambda m, x: m.a(x).view(3, -1)[:, 5:] * 2), IMAGES, "conv2d"),
    "strides": (lambda: ab(lambda m, x: m.a(x).as_strided((4, 4), (7, 2)) + 0), IMAGES, "conv2d"),
    "joined": (lambda: ab(lambda m, x: m.b(torch.cat([m.a(x), x], 2))), IMAGES, "conv2d"),
    "joined channels": (lambda: ab(joins_channels, c=conv(1, 25, 9), bn=bn()), IMAGES, "conv2d"),
    "normed weights": (normed_weights, (2, 4, 30), "conv1d + leaky_relu"),
    "twice": (lambda: ab(lambda m, x: (y := m.a(x)) + y), IMAGES, "add"),
    "writes through a view": (lambda: ab(writes_through_a_view), IMAGES, "conv2d"),
    "writes to a copy": (lambda: ab(writes_to_a_copy), IMAGES, "conv2d"),
    "changes the input": (lambda: ab(changes_the_input_in_between), IMAGES, "conv2d"),
    "changes a gated result": (lambda: ab(changes_a_gated_result), IMAGES, "conv2d"),
    "adds to a shared value": (lambda: ab(adds_to_a_shared_value), IMAGES, "conv2d"),
    "shares a norm": (lambda: ab(shares_a_norm, bn=bn()), IMAGES, "batch_norm"),
    "graph break": (lambda: ab(branches), IMAGES, "conv2d + relu"),
}


def pair(name, dtype=torch.float64, **options):
    build, shape, _ = MODELS[name]
    eager = build().to(dtype)
    ours = copy.deepcopy(eager)
    return (
        eager,
        ours,
        torch.compile(ours, backend="convgrad", **options),
        torch.randn(shape).to(dtype),
    )


def close(found, expected):
    limit = 1e-10 if expected.dtype == torch.float64 else 1e-4
    size = max(expected.detach().abs().max().item(), 1)
    torch.testing.assert_close(found, expected, rtol=0, atol=limit * size)


def stepped(call, model, x, twice=False):
    torch.manual_seed(1)
    x = x.clone().requires_grad_()
    y, inputs = call(x), [x, *(p for p in model.parameters() if p.requires_grad)]
    loss = (y * torch.linspace(-1, 2, y.numel(), dtype=y.dtype).view(y.shape)).sin().sum()
    found = torch.autograd.grad(loss, inputs, create_graph=twice, materialize_grads=True)
    if twice:
        found = torch.autograd.grad(
            sum(g.square().sum() for g in found), inputs, materialize_grads=True
        )
    return [y, *found, *model.buffers()]


def fused():
    """The report's rows for our kernels, without their shapes."""
    routes = [route for route in convgrad.torch.report() if route.kernel == "convgrad"]
    return [" + ".join(part.split(" ")[0] for part in r.layer.split(" + ")) for r in routes]


@pytest.mark.parametrize("name", MODELS)
def test_training_and_inference_follow_eager(name):
    # PyTorch's hardsigmoid has a slope of only float32's accuracy, and no second derivative.
    eager, ours, compiled, x = pair(name, torch.float32 if name == "hard" else torch.float64)
    for twice in (False, True) if name != "hard" else (False,):
        found, expected = stepped(compiled, ours, x, twice), stepped(eager, eager, x, twice)
        list(map(close, found, expected))
        assert found[0].stride() == expected[0].stride()
    assert any(MODELS[name][2] in layers for layers in fused())
    eager.eval(), ours.eval()
    for _ in range(2):
        with torch.no_grad():
            results = [(torch.manual_seed(1), model(x))[1] for model in (compiled, eager)]
        close(*results)
        assert results[0].stride() == results[1].stride()
        x = x.flip(0) * 2


@pytest.mark.parametrize("name", ["residual", "squeeze and excite", "classifier"])
def test_float32_with_frozen_statistics_and_parameters(name):
    eager, ours, compiled, x = pair(name, torch.float32)
    for model in (eager, ours):
        model.eval().a.weight.requires_grad_(False)
        model.a.bias.requires_grad_(name == "residual")  # Without it, a region comes first.
        (compiled if model is ours else eager)(x).square().sum().backward()
    for found, expected in zip(ours.parameters(), eager.parameters(), strict=True):
        assert (found.grad is None) == (expected.grad is None)
        if found.grad is not None:
            close(found.grad, expected.grad)


def test_large_light_layers_take_batch_statistics_in_their_epilogue(monkeypatch):
    eager = chain(conv(3, 3, 24), nn.BatchNorm2d(24), nn.SiLU(), conv(3, 24, 24, groups=24))
    eager.layers.extend([nn.BatchNorm2d(24), nn.SiLU(), conv(1, 24, 25), nn.BatchNorm2d(25)])
    for layer in (eager.layers[n] for n in (0, 3, 6)):  # Such a bias's gradient is only noise.
        layer.bias.requires_grad_(False).add_(10)
    ours, x = copy.deepcopy(eager), torch.randn(3, 3, 61, 63)
    monkeypatch.delattr("convgrad.cpu.pointwise.passes.powers")
    found = stepped(torch.compile(ours, backend="convgrad"), ours, x)
    expected = stepped(eager.double(), eager, x.double())
    for own, wide in zip(found, expected, strict=True):
        close(own, wide.to(own.dtype))


def test_inference_folds_all_that_follows_a_convolution():
    for name in ("residual", "ConvNeXt", "joined channels"):
        _, ours, compiled, x = pair(name, torch.float32)
        ours.eval()
        with torch.inference_mode():
            compiled(x)
    assert {"conv2d + batch_norm + add + relu", "linear + permute + mul + add", "cat"} < set(
        fused()
    )


@pytest.mark.parametrize("training", [False, True])
def test_sizes_may_change_without_compiling_again(training):
    eager, ours, compiled, _ = pair("squeeze and excite", dynamic=True, fullgraph=True)
    eager.train(training), ours.train(training)
    for number, shape in enumerate([(3, 8, 9, 10), (2, 8, 17, 5), (5, 8, 4, 4)]):
        x = torch.randn(shape, dtype=torch.float64)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            if training:
                list(map(close, stepped(compiled, ours, x), stepped(eager, eager, x)))
            else:
                with torch.no_grad():
                    close(compiled(x), eager(x))
    assert any("batch_norm + silu" in layers for layers in fused())


CHANGES = {
    "in place": lambda m: m.a.weight[3, 5, 1].add_(1),
    "through data": lambda m: m.a.weight.data.neg_(),
    "one filter through data": lambda m: m.a.weight.data[17].zero_(),
    "one input through NumPy": lambda m: m.a.weight.detach().numpy()[:, 9].fill(0),
    "one statistic through data": lambda m: m.bn.running_var.data[30].add_(1),
    "new data": lambda m: setattr(m.a.weight, "data", m.a.weight * 2),
    "new parameter": lambda m: setattr(m.a, "weight", nn.Parameter(m.a.weight * 2)),
    "loaded": lambda m: m.load_state_dict({k: v * 2 for k, v in m.state_dict().items()}),
    "trained": lambda m: m.train()(torch.ones(2, 32, 3, 3)) is m.eval(),
    "shared": lambda m: m.share_memory().a.bias.data.add_(1),
}


@torch.no_grad()
def test_inference_notices_new_weights():
    model = Net(lambda m, x: m.bn(m.a(x)), a=conv(3, 32, 32), bn=nn.BatchNorm2d(32)).eval()
    compiled, x = torch.compile(model, backend="convgrad"), torch.randn(1, 32, 20, 20)
    for name, change in CHANGES.items():
        before = compiled(x)
        change(model)
        assert not torch.allclose(model(x), before), name
        close(compiled(x), model(x))


@torch.no_grad()
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("normed", [weight_norm, nn.utils.weight_norm])
def test_a_normed_weight_is_kept_and_follows_both_its_parts(normed):
    model = nn.Sequential(normed(conv()), nn.ReLU(), normed(conv(1)))
    compiled, x = torch.compile(model, backend="convgrad"), torch.randn(IMAGES)
    for part in model.parameters():
        before = compiled(x)
        part.data.add_(0.1)
        assert not torch.allclose(model(x), before)
        close(compiled(x), model(x))
    assert normed is not weight_norm or convgrad.torch.report().calls("pytorch") == 0


def test_a_normed_weight_read_without_gradients_gets_none():
    def body(m, x):
        x = m.b(x)
        with torch.no_grad():
            weight = m.a.weight
        return F.conv2d(x, weight)

    model = Net(body, a=weight_norm(conv()), b=conv())
    torch.compile(model, backend="convgrad")(torch.randn(IMAGES)).sum().backward()
    assert [p.grad for p in model.a.parameters()] == [None] * 3
    assert model.b.weight.grad is not None


@torch.no_grad()
@pytest.mark.parametrize("shape", [(10, 2048), (700, 9), (3, 200, 3, 3), (300, 20, 2, 2), (3, 5)])
def test_a_write_to_any_one_filter_or_channel_changes_the_fingerprint(shape):
    weight = torch.randn(shape)
    for tensor in (weight, weight.transpose(0, 1)[1:]):
        fingerprint = Fingerprint([tensor.numpy()])
        for cells in (*tensor.unbind(0), *tensor.unbind(1)):
            before = fingerprint()
            cells.add_(1)
            assert fingerprint() != before


def test_a_custom_function_gets_eagers_layout_and_refuses_a_second_derivative():
    def body(m, x):
        # From PyTorch 2.16, eager's own gradient of a mean cannot be viewed flat.
        double = Flat.apply if torch.compiler.is_compiling() else lambda y: 2 * y
        return (m.b(x) + double(m.a(x))).mean((2, 3)) + double(m.b(x)).mean((2, 3))

    model, x = ab(body), torch.randn(IMAGES)
    compiled = torch.compile(model, backend="convgrad")
    list(map(close, stepped(compiled, model, x), stepped(model, model, x)))
    with pytest.raises(RuntimeError, match=r"custom autograd\.Function"):
        stepped(compiled, model, x, twice=True)


def test_an_input_that_eager_would_not_save_may_change():
    scale, x = torch.randn(8, 1, 1), torch.randn(IMAGES, requires_grad=True)
    z = x * 1
    z.add_(torch.compile(lambda z: z * scale, backend="convgrad")(z)).sum().backward()
    close(x.grad, (1 + scale).expand(IMAGES))


def random_layer(rng, channels):
    pick, width = rng.choice, rng.choice([1, 3, 8, channels])
    activation = pick([nn.ReLU, nn.ReLU6, nn.SiLU, nn.Hardswish, nn.LeakyReLU])()
    line = pick([(1,), (), (channels, 1, 1), (2, channels, 1, 1)])
    return pick(
        [
            conv(pick([1, 3]), channels, width, stride=pick([1, 2]), bias=pick([False, True])),
            nn.ConvTranspose2d(channels, width, 3, 2, 1),
            conv(3, channels, channels, groups=channels),
            nn.BatchNorm2d(channels, eps=0.01, affine=pick([False, True])),
            nn.GroupNorm(pick([1, channels]), channels, eps=0.01),
            nn.AvgPool2d(3, 2, 1),
            activation,
            Net(lambda m, x: m.f(m.a(x) + x), a=conv(1, channels, channels), f=activation),
            Net(lambda m, x: x * m.s + m.t, s=line, t=line),
        ]
    )


@pytest.mark.parametrize("seed", range(10))
def test_random_chains_follow_eager(seed):
    rng, eager = random.Random(seed), nn.Sequential()
    y = x = torch.randn(2, rng.choice([1, 3, 9]), rng.choice([1, 6]), 5, dtype=torch.float64)
    for _ in range(7):
        eager.append(random_layer(rng, y.shape[1]).double().requires_grad_(rng.random() < 0.8))
        y = eager[-1](y).detach()
    ours = copy.deepcopy(eager)
    compiled = torch.compile(ours, backend="convgrad")
    list(map(close, stepped(compiled, ours, x), stepped(eager, eager, x)))
    with torch.no_grad():
        close(compiled.eval()(x), eager.eval()(x))


BRANCHES = {
    "conv": lambda m, a, b: m[0](a),
    "shared conv": lambda m, a, b: m[0](m[0](a).relu()) + b,
    "norm": lambda m, a, b: m[2](m[1](a)),
    "residual": lambda m, a, b: F.relu(m[2](m[0](a)) + b),
    "in place": lambda m, a, b: F.relu6(m[1](a).add_(b), inplace=True),
    "add": lambda m, a, b: a + b,
    "gate first": lambda m, a, b: m[1](F.leaky_relu(a, 0.3)),
    "smooth": lambda m, a, b: m[1](F.silu(F.gelu(a, approximate="tanh"))),
    "group norm": lambda m, a, b: m[0](F.silu(m[3](a))),
    "squeeze": lambda m, a, b: a * m[1](F.adaptive_avg_pool2d(b, 1)).sigmoid(),
    "pool": lambda m, a, b: F.avg_pool2d(a, 3, 1, 1),
    "join": lambda m, a, b: m[4](torch.cat([m[0](a), b], 1)),
    "foreign": lambda m, a, b: a.sin() * b,
}


class Tangle(nn.Module):
    """Each line reads the one before, or another, and one more. Some are results."""

    def __init__(self, rng):
        super().__init__()
        self.lines = [
            (rng.choice(list(BRANCHES)), rng.choice([n, n, rng.randint(0, n)]), rng.randint(0, n))
            for n in range(rng.randint(2, 7))
        ]
        self.extra = rng.randint(0, 3 * len(self.lines))
        self.parts = nn.ModuleList(
            nn.ModuleList([conv(), conv(1), bn(eps=0.1), nn.GroupNorm(2, 8), conv(1, 16)])
            for _ in self.lines
        )
        for parameter in self.parameters():
            parameter.requires_grad_(rng.random() < 0.7)

    def forward(self, x):
        values = [x]
        for parts, (name, a, b) in zip(self.parts, self.lines, strict=True):
            values.append(BRANCHES[name](parts, values[a], values[b]))
        return values[-1] * values[self.extra] if self.extra < len(values) else values[-1]


@pytest.mark.parametrize("seed", [*range(11), 47])
def test_random_branches_follow_eager(seed):
    eager, x = Tangle(random.Random(seed)).double(), torch.randn(2, 8, 5, 4, dtype=torch.float64)
    print(eager.lines)
    ours = copy.deepcopy(eager)
    compiled = torch.compile(ours, backend="convgrad")
    for twice in (False, True):
        list(map(close, stepped(compiled, ours, x, twice), stepped(eager, eager, x, twice)))
    with torch.no_grad():
        close(compiled.eval()(x), eager.eval()(x))


def test_a_whole_block_is_one_autograd_function():
    _, ours, compiled, x = pair("squeeze and excite")
    stepped(compiled, ours, x)
    assert len([r for r in convgrad.torch.report() if r.operation == "backward"]) == 1


@torch.no_grad()
def test_models_that_share_code_keep_their_own_weights_and_let_go_of_them():
    models, x = [MODELS["residual"][0]().eval() for _ in range(2)], torch.randn(IMAGES)
    for model in models * 2:
        close(torch.compile(model, backend="convgrad")(x), model(x))
    storage = weakref.ref(model.a.weight.untyped_storage())
    del model, models[1]
    gc.collect()
    assert storage() is None


def test_threads_get_the_same_bits_and_results_of_their_own():
    _, ours, compiled, x = pair("squeeze and excite", torch.float32)
    run, inputs = torch.no_grad()(compiled), [x * n for n in range(8)] * 4
    ours.eval()
    expected = list(map(run, inputs))
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(run, inputs), expected))


@pytest.mark.parametrize("training", [False, True])
def test_a_layer_that_the_guard_does_again_leaves_its_neighbours_right(training):
    """Whole numbers stop a Winograd program in the middle of a replay, and NaN a gradient's."""
    eager = nn.Sequential(*(conv(k, 48, 48, bias=False) for k in (1, 3, 1)))
    for weight in eager.parameters():
        weight.data = torch.randint_like(weight, -1, 2)
    ours, x = copy.deepcopy(eager), torch.randint(-1, 2, (2, 48, 24, 24)).float()
    compiled = torch.compile(ours, backend="convgrad")
    with torch.set_grad_enabled(training):
        assert torch.equal(compiled(x), eager(x))
    if training:
        seed = torch.randn_like(x)
        seed[0, 3, 9, 9] = torch.nan
        pairs = [torch.autograd.grad(m(x), [*m.parameters()], seed) for m in (compiled, eager)]
        for found, expected in zip(*pairs, strict=True):
            assert torch.equal(found.isnan(), expected.isnan())
            close(found.nan_to_num(), expected.nan_to_num())


def test_hooks_see_what_they_see_in_eager():
    eager, ours, compiled, x = pair("residual")

    def watch(model, call):
        log = []
        model.a.register_forward_hook(lambda _, x, y: log.append(y))
        model.bn.register_forward_pre_hook(lambda _, x: x[0] * 2)
        model.b.weight.register_hook(log.append)
        call(x).sum().backward()
        return log

    expected, seen = watch(eager, eager), watch(ours, compiled)
    assert len(seen) == 2 and seen[0].is_contiguous()
    list(map(close, seen, expected))


def test_autocast_is_left_to_pytorch_and_the_report_says_so():
    eager, _, compiled, x = pair("residual", torch.float32)
    with torch.autocast("cpu"):
        assert torch.equal(compiled(x), eager(x))
    row = ("forward", "conv2d", "pytorch", "not all float32 or all float64", 2)
    assert row in convgrad.torch.report()


def test_transforms_and_batched_gradients():
    eager, ours, compiled, x = pair("gates")
    results = []
    for call, model in (eager, eager), (compiled, ours):
        y = call(x)
        seeds = torch.linspace(0, 1, 2 * y.numel(), dtype=y.dtype).view(2, *y.shape)
        results.append(torch.autograd.grad(y, [*model.parameters()], seeds, is_grads_batched=True))
    list(map(close, *results))
    slope = torch.func.grad(lambda x: eager(x).sum())
    close(torch.compile(slope, backend="convgrad")(x), slope(x))


def test_options_are_checked_and_direct_sums_can_be_asked_for():
    layer, x = conv(3, 32, 32, bias=False), torch.randn(2, 32, 24, 24)
    x[..., :12] = 0
    torch.compile(layer, backend="convgrad", options={"algorithm": "direct"})(x)[
        ..., :11
    ].sum().backward()
    assert not layer.weight.grad.any()
    torch.compiler.reset()
    with pytest.raises(Exception, match="one option is 'algorithm'"):
        torch.compile(layer, backend="convgrad", options={"fast": True})(x)
