"""`torch.compile(backend="convgrad")` against eager PyTorch."""

import copy
import random

import pytest

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402
from torch.nn.utils.parametrizations import weight_norm  # noqa: E402
from torch_adapter.models import (  # noqa: E402
    IMAGES,
    MODELS,
    Flat,
    Net,
    ab,
    bn,
    chain,
    close,
    conv,
    frozen,
    fused,
    pair,
    stepped,
)

import convgrad.torch  # noqa: E402
from convgrad.cpu.runtime.heap import HEAP  # noqa: E402

pytestmark = pytest.mark.usefixtures("fresh")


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


def test_heads_that_share_only_joins_can_take_their_gradients_apart():
    def body(m, x):
        parts = [m.a(x), m.tokens]
        return m.first(torch.cat(parts, 1)), m.second(torch.cat([*parts, x], 1))

    eager = Net(body, a=frozen(conv()), tokens=IMAGES, first=conv(1, 16), second=conv(1, 24))
    ours, x = copy.deepcopy(eager), torch.randn(IMAGES)
    for y in (*torch.compile(ours, backend="convgrad")(x), *eager(x)):
        y.square().sum().backward()
    close(ours.tokens.grad, eager.tokens.grad)


def test_what_a_heavy_layer_reads_is_not_saved():
    _, _, compiled, x = pair("skips")
    widths = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: widths.append(t.shape) or t, lambda t: t
    ):
        compiled(x)
    data = [shape[1] for shape in widths if shape[2:] == x.shape[2:]]
    assert sorted(data) == [8, 8, 8, 32]  # the input, the join's parts, and the norm's input


def test_results_that_are_kept_outlive_later_steps_and_a_huge_weights_clean_up(monkeypatch):
    monkeypatch.setattr("convgrad.torch.compiler.training.HUGE_BYTES", 1000)
    given, give_back = [], HEAP.give_back
    monkeypatch.setattr(HEAP, "give_back", lambda: given.append(give_back()))
    eager = chain(conv(3, 8, 64, bias=False), nn.BatchNorm2d(64), nn.SiLU(), conv(3, 64, 64))
    ours, xs = copy.deepcopy(eager.double()), torch.randn(3, 2, 8, 20, 20, dtype=torch.float64)
    compiled = torch.compile(ours, backend="convgrad")
    found = [stepped(compiled, ours, x)[:-3] for x in xs]
    for own, x in zip(found, xs, strict=True):
        list(map(close, own, stepped(eager, eager, x)))
    assert len(given) >= len(xs)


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
