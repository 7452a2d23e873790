"""The compiler without gradients: weights that are kept, and what keeps a region whole."""

import copy
import functools
import gc
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

torch = pytest.importorskip("torch")
from cpu.fences import fenced_back_end  # noqa: E402
from cpu.tester import TINY_CACHES, machine_with  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402
from torch.nn.utils.parametrizations import weight_norm  # noqa: E402
from torch_adapter.models import (  # noqa: E402
    IMAGES,
    MODELS,
    Net,
    ab,
    bn,
    chain,
    close,
    conv,
    fused,
    pair,
)

import convgrad.torch  # noqa: E402
from convgrad.cpu.pointwise.fingerprint import Fingerprint  # noqa: E402
from convgrad.torch.compiler.recordings import Recordings  # noqa: E402
from convgrad.torch.compiler.weights import Layer  # noqa: E402

pytestmark = pytest.mark.usefixtures("fresh")


def test_inference_folds_all_that_follows_a_convolution():
    for name in ("residual", "ConvNeXt", "joined channels"):
        _, ours, compiled, x = pair(name, torch.float32)
        ours.eval()
        with torch.inference_mode():
            compiled(x)
    assert {"conv2d + batch_norm + add + relu", "linear + permute + mul + add", "cat"} < set(
        fused()
    )


def renamed(layer):
    layer.old, data = [layer.weight], layer.weight.data
    layer.weight = nn.Parameter(data.data)
    data[3, 4, 1, 1] += 9


CHANGES = {
    "in place": lambda m: m.a.weight[3, 5, 1].add_(1),
    "through data": lambda m: m.a.weight.data.neg_(),
    "one filter through data": lambda m: m.a.weight.data[17].zero_(),
    "one input through NumPy": lambda m: m.a.weight.detach().numpy()[:, 9].fill(0),
    "one statistic through data": lambda m: m.bn.running_var.data[30].add_(1),
    "new data": lambda m: setattr(m.a.weight, "data", m.a.weight * 2),
    "new parameter": lambda m: setattr(m.a, "weight", nn.Parameter(m.a.weight * 2)),
    "new parameter on the old memory": lambda m: renamed(m.a),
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


@torch.no_grad()
def test_a_norm_before_a_convolution_follows_its_statistics():
    model = chain(bn(), nn.ReLU(), conv()).eval()
    compiled, x = torch.compile(model, backend="convgrad"), torch.randn(IMAGES)
    for line in [*model.layers[0].parameters(), *model.layers[0].buffers()][:4]:
        before = compiled(x)
        line.data[5] += 1
        assert not torch.allclose(model(x), before)
        close(compiled(x), model(x))


@torch.no_grad()
@pytest.mark.parametrize(
    "shape", [(), (1,), (8, 1, 1), (1, 8, 1, 1), (IMAGES[0], 8, 1, 1), (IMAGES[3],)]
)
def test_a_scaling_after_an_activation_follows_its_weights(shape):
    model = ab(lambda m, x: m.b(m.s * m.a(x).relu() + m.t), s=shape, t=shape).eval()
    compiled, x = torch.compile(model, backend="convgrad"), torch.randn(IMAGES)
    for line in model.s, model.t:
        before = compiled(x)
        line.data.view(-1)[-1] += 1
        assert not torch.allclose(model(x), before)
        close(compiled(x), model(x))
    assert convgrad.torch.report().calls("pytorch") == 0


def frozen_norm(m, x):
    scale = m.bn.weight.reshape(1, -1, 1, 1) * (m.bn.running_var[:, None, None] + 1e-3).rsqrt()
    shift = m.bn.bias.view(-1, 1, 1) - m.bn.running_mean.view(-1, 1, 1) * scale
    y = F.conv2d(x, m.a.weight * 0.5, padding=1) * scale + shift
    return m.b(y.relu() + x * shift), scale


@torch.no_grad()
def test_what_is_made_of_weights_alone_is_folded_and_follows_them():
    model, x = ab(frozen_norm, bn=bn()), torch.randn(IMAGES)
    compiled = torch.compile(model, backend="convgrad")
    for tensor in (model.a.weight, model.bn.running_var, model.bn.bias, model.bn.running_mean):
        list(map(close, compiled(x), model(x)))
        tensor.data.add_(0.3)
    assert "conv2d + mul + add + relu" in fused()


def standardised(m, x):
    flat = F.batch_norm(m.a.weight.reshape(1, 8, -1), None, None, m.gain * 0.5, training=True)
    return F.conv2d(x, flat.reshape_as(m.a.weight))


DERIVED = {
    "standardised": standardised,
    "by hand": lambda m, x: F.conv2d(x, (w := m.a.weight) - w.mean((1, 2, 3), True) / w.std()),
    "low rank": lambda m, x: F.conv2d(x, m.b.weight + (m.up @ m.up.t())[..., None, None]),
    "cast": lambda m, x: m.b(m.a(x).float().to(x.dtype)),
}


@torch.no_grad()
@pytest.mark.parametrize("name", DERIVED)
def test_a_weight_that_a_model_works_out_is_kept_and_follows_its_parts(name):
    model, x = ab(DERIVED[name], gain=(8,), up=(8, 2)), torch.randn(IMAGES)
    compiled = torch.compile(model, backend="convgrad")
    for tensor in model.parameters():
        tensor.data.mul_(1.5).view(-1)[0] += 1
        close(compiled(x), model(x))
    assert convgrad.torch.report().calls("pytorch") == 0


@torch.no_grad()
def test_a_product_of_weights_keeps_its_type_under_autocast():
    def body(m, x):
        with torch.autocast("cpu", enabled=False):
            scale = (m.up @ m.up.t())[0]
        return F.batch_norm(x, m.bn.running_mean, m.bn.running_var, scale)

    model, x = Net(body, up=(8, 2), bn=bn()), torch.randn(IMAGES)
    with torch.autocast("cpu"):
        close(torch.compile(model, backend="convgrad")(x), model(x))


def unit(*given, **options):
    return nn.Sequential(conv(*given, **options), bn())


def summed(m, x):
    total = 0
    for layer in m.layers:
        total += layer(x)
    return total.relu()


# Each has its branches, and how many convolutions they make.
BRANCHES = {
    "dense": (lambda: [unit(1), unit(3, bias=False), bn(affine=False)], 1),
    "depthwise": (lambda: [bn(), unit(groups=8), unit(5, groups=8), conv(1, groups=8)], 1),
    "groups": (lambda: [unit(groups=2), bn()], 1),
    "strided": (lambda: [unit(1, stride=2), unit(stride=2)], 1),
    "dilated": (lambda: [unit(1), conv(dilation=2, padding=2)], 1),
    "crossed": (lambda: [nn.Conv2d(8, 8, (k, 4 - k), 1, (k // 2, 1 // k)) for k in (1, 3)], 2),
    "other gaps": (lambda: [conv(), conv(dilation=2, padding=2), conv(5)], 3),
    "other groups": (lambda: [conv(), conv(groups=2)], 2),
    "off centre": (lambda: [conv(3, stride=3, padding=0), conv(1, stride=4)], 2),
}


@torch.no_grad()
@pytest.mark.parametrize("name", BRANCHES)
def test_branches_that_are_added_become_one_convolution(name):
    layers, count = BRANCHES[name]
    blocks = (Net(summed, layers=nn.ModuleList(layers())) for _ in range(1 + (count == 1)))
    model, x = nn.Sequential(*blocks).double().eval(), torch.randn(IMAGES, dtype=torch.float64)
    compiled = torch.compile(model, backend="convgrad")
    close(compiled(x), model(x))
    routes = [route for route in convgrad.torch.report() if "conv2d" in route.layer]
    assert sum(route.calls for route in routes) == count * len(model)
    for tensor in model.state_dict().values():
        tensor.data += 1
        close(compiled(x), model(x))


@torch.no_grad()
@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: m.a(x := x * 1) + m.b(x.relu_()),
        lambda m, x: m.a(x := x * 1) + (x.relu_(), m.b(x))[1],
        lambda m, x: ((y := m.a(x)) + m.b(x)) * y,
        lambda m, x: (y := m.a(x)) + y,
        lambda m, x: m.a(x).add(m.b(x), alpha=2),
        lambda m, x: m.a(x) + m.b(x.flip(0)),
        lambda m, x: m.a(x) + m.one(x),
    ],
)
def test_branches_that_only_look_alike_stay_apart(body):
    model, x = ab(body, one=conv(1, 8, 1)), torch.randn(IMAGES)
    close(torch.compile(model, backend="convgrad")(x), model(x))


@torch.no_grad()
def test_a_scale_that_each_call_brings_is_not_folded_into_the_weight():
    layer, x, scale = conv(), torch.randn(IMAGES), torch.randn(8, 1, 1)
    close(torch.compile(lambda s: layer(x) * s, backend="convgrad")(scale), layer(x) * scale)
    assert fused() == ["conv2d", "mul"]


@torch.no_grad()
def test_a_state_and_a_small_change_leave_the_other_layers_packed(monkeypatch):
    def body(m, x):
        m.state = (y := m.b(m.a(x)) + m.state[:, :, None, None] * 0.5).mean((2, 3))
        return y

    renewed, renew, x = [], Layer.renew, torch.randn(1, 8, 5, 5)
    monkeypatch.setattr(Layer, "renew", lambda layer: renewed.append(renew(layer)))
    (eager := ab(body)).register_buffer("state", torch.randn(1, 8))
    compiled = torch.compile(ours := copy.deepcopy(eager), backend="convgrad")
    for _ in range(3):
        close(compiled(x), eager(x))
        ours.b.bias.add_(1), eager.b.bias.add_(1)
    assert len(renewed) == 2 + 2


@torch.no_grad()
def test_memory_that_a_weight_has_left_is_freed():
    model, x = conv(), torch.randn(IMAGES)
    (compiled := torch.compile(model, backend="convgrad"))(x)
    storage = weakref.ref(model.weight.untyped_storage())
    model.weight.data = model.weight * 2
    close(compiled(x), model(x))
    gc.collect()
    assert storage() is None


@torch.no_grad()
def test_a_normed_weights_bits_do_not_follow_the_threads():
    model, x, results = weight_norm(nn.Linear(9000, 40), dim=None), torch.randn(2, 9000), []
    threads = torch.get_num_threads()
    for count in (1, 3, threads):
        torch.set_num_threads(count)
        results.append(torch.compile(copy.deepcopy(model), backend="convgrad")(x))
    assert all(torch.equal(result, results[0]) for result in results)


@torch.no_grad()
def test_weights_too_many_for_the_last_cache_give_the_same_results():
    model = chain(conv(1, 8, 64), conv(3, 64, 64), nn.Flatten(), nn.Linear(64 * 42, 10))
    x, machine = torch.randn(1, 8, 6, 7), machine_with(caches=TINY_CACHES)
    with fenced_back_end(True, machine=machine):
        close(torch.compile(model, backend="convgrad")(x), model(x))


def shuffled(m, x):
    kept, worked = m.a(x).chunk(2, dim=1)
    y = torch.cat((kept, m.half_(worked)), 1)
    n, channels, height, width = y.size()
    y = y.view(n, 2, channels // 2, height, width).transpose(1, 2).contiguous()
    return m.b(y.view(n, channels, height, width))


def grown(m, x):
    parts = [F.max_pool2d(m.a(x), 2)]
    for layer in m.layers:
        parts.append(layer(torch.cat(parts, 1)))
    return m.head(torch.cat(parts, 1).relu().mean((2, 3), keepdim=True).flatten(1))


def nested(m, x):
    y = m.a(x)
    for layer in m.layers:
        y = torch.cat([layer(y), y], 1)
    return y


def gated(m, x):
    a, b = m.c(x).chunk(2, 1)
    return x + m.b(a.tanh() * b.sigmoid()) / 4


def growing(body):
    layers = (chain(nn.BatchNorm2d(n), nn.ReLU(), conv(3, n, 5)) for n in (8, 13, 18))
    return ab(body, layers=nn.ModuleList(layers), head=nn.Linear(23, 3))


WHOLE = {
    "shuffled": lambda: ab(shuffled, half_=chain(conv(1, 4, 4), conv(3, 4, 4, groups=4))),
    "grown": lambda: growing(grown),
    "nested": lambda: growing(nested),
    "enlarged": lambda: chain(conv(), nn.Upsample(scale_factor=2), conv(1)),
    "pixels": lambda: chain(conv(), nn.PixelShuffle(2), conv(1, 2)),
    "padded": lambda: chain(conv(), nn.ZeroPad2d((0, 1, 0, 1)), conv(padding=0, stride=2)),
    "padded for pooling": lambda: chain(
        conv(), nn.ConstantPad2d((0, 1, 2, 1), -torch.inf), nn.MaxPool2d(3, 2)
    ),
    "padded with a number": lambda: chain(conv(), nn.ConstantPad1d((2, 0), 1.5), conv()),
    "peaks": lambda: ab(
        lambda m, x: m.b(x * F.adaptive_max_pool2d(y := m.a(x), 1)).amax((2, 3)) + y.amax((-1, 2))
    ),
    "normed and joined": lambda: ab(
        lambda m, x: m.c(torch.cat([m.bn(y := m.a(x).relu()), x, (y + x).tanh()], 1)),
        bn=bn(),
        c=conv(1, 24, 8),
    ),
    "gated linear units": lambda: chain(conv(1, 8, 32), nn.GLU(1), conv(1, 16, 6), nn.GLU(1)),
    "sloped": lambda: chain(conv(), nn.PReLU(8), conv(1), nn.PReLU()),
    "gated": lambda: ab(gated, c=conv(1, 8, 16)),
    "scaled": lambda: ab(lambda m, x: m.b(m.a(x) * m.s.view(8, 1, 1) + x), s=(8,)),
    "cropped": lambda: ab(lambda m, x: m.b(m.a(x)[1:, ..., 1:-1, ::2])),
}


@torch.no_grad()
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", WHOLE)
def test_moves_and_joins_leave_a_model_one_region(name, dynamic, monkeypatch):
    plays, play = [], Recordings.play
    monkeypatch.setattr(Recordings, "play", lambda *given: plays.append(1) or play(*given))
    model = WHOLE[name]().eval()
    compiled = torch.compile(model, backend="convgrad", dynamic=dynamic)
    for shape in [IMAGES, (4, 8, 6, 13)][: 1 + dynamic]:
        x, plays[:] = torch.randn(shape), []
        with fenced_back_end(dynamic):
            close(compiled(x), model(x))
        assert len(plays) == 1
    assert convgrad.torch.report().calls("pytorch") == 0


# Each takes a value whose channels are last in memory, one whose are first, and the module.
FORMULAS = {
    "numbers": lambda y, x, m: (2 - y * 0.5) / 3 + 1 / (y.abs() + 1) - (-y) ** 3,
    "by hand": lambda y, x, m: y * F.relu6(y + 3) / 6 + y * y.sigmoid(),
    "both layouts": lambda y, x, m: torch.sub(x, y, alpha=2).square() * y,
    "roots": lambda y, x, m: y.sqrt() + (y * y + 1e-3).rsqrt(),
    "bounds": lambda y, x, m: (y / y.relu()).clamp(min=-2).clamp(max=0.5) + y.clamp(1, -1),
    "lines": lambda y, x, m: torch.addcmul(m.line, y, x[:, :, :1, :1], value=-2) - m.one,
    "a map": lambda y, x, m: y / (x[:, :1] * x[:, :1] + 1),
    "last axis": lambda y, x, m: (
        (y.permute(0, 2, 3, 1) - m.line.flatten()) / x[:, :1, 0, 0, None, None]
    ),
    "flat": lambda y, x, m: y.flatten() - x.flatten(),
    "rows": lambda y, x, m: y.flatten(1) / x[:, 0, 0, :1] - x[0].flatten(),
    "in place": lambda y, x, m: y.mul_(2).sub_(x).div_(3).clamp_(min=0),
    "shared": lambda y, x, m: y[:, 1:] * y.sub_(1)[:, :7] - m.b(x)[:, 1:],
    "equal squares": lambda y, x, m: (y * y - y.abs() * y.abs()).sqrt(),
    "one cell": lambda y, x, m: (z := m.c(y.mean((2, 3), True))[:, 8:])[:1].expand_as(z) - z,
    "many": lambda y, x, m: sum(y * x.roll(n, 0) - n for n in range(9)),
    "deep": lambda y, x, m: functools.reduce(lambda z, _: (z * z).tanh(), range(12), y),
}


@torch.no_grad()
@pytest.mark.parametrize("name", FORMULAS)
def test_arithmetic_after_a_step_follows_eager(name):
    model = ab(
        lambda m, x: FORMULAS[name](m.a(x), x, m), line=(8, 1, 1), one=(), c=conv(1, 8, 16)
    ).double()
    x = torch.randn(IMAGES, dtype=torch.float64)
    with fenced_back_end(True):
        found, expected = torch.compile(model, backend="convgrad")(x), model(x)
    torch.testing.assert_close(found, expected, rtol=1e-8, atol=1e-10, equal_nan=True)
    assert found.stride() == expected.stride()
    assert len(fused()) > 1


@torch.no_grad()
def test_a_number_that_changes_does_not_compile_again_each_time():
    layer, x = conv(), torch.randn(IMAGES)
    compiled = torch.compile(lambda x, rate: layer(x) * rate, backend="convgrad")
    for number in range(4):
        with torch.compiler.set_stance("fail_on_recompile" if number > 1 else "default"):
            close(compiled(x, number + 0.5), layer(x) * (number + 0.5))


@torch.no_grad()
def test_a_large_result_gets_eagers_layout():
    layer, x = conv(), torch.randn(2, 8, 50, 51)
    found = torch.compile(layer, backend="convgrad")(x)
    close(found, layer(x))
    assert found.is_contiguous()


def doubled(x):
    return x.mul_(2)


# Each takes its layers and two values of eight channels, and gives a third of their shape.
MOVES = {
    "conv": lambda m, a, b: m[0](a),
    "light": lambda m, a, b: m[1](m[2](m[1](a))) + b,
    "norm": lambda m, a, b: m[3](a).relu(),
    "halves": lambda m, a, b: torch.cat([a.chunk(2, 1)[1], m[1](b).split([3, 4, 1], dim=1)[1]], 1),
    "thirds": lambda m, a, b: torch.cat(torch.split(m[0](a), 3, 1)[::-1], 1),
    "joined": lambda m, a, b: m[4](torch.cat([a, b], 1)),
    "grown": lambda m, a, b: m[4](torch.cat([a, b], 1)) + m[5](torch.cat([a, b, m[0](a)], 1)),
    "nested": lambda m, a, b: m[5](torch.cat([b, torch.cat([m[1](a), a], 1)], 1)),
    "cut": lambda m, a, b: torch.cat([a, b], 1)[:, 3:11],
    "strided": lambda m, a, b: torch.cat([m[1](a), b], 1)[:, 1::2],
    "shuffle": lambda m, a, b: F.channel_shuffle(a, 4),
    "by hand": lambda m, a, b: a.unflatten(1, (2, 4)).transpose(1, 2).reshape(a.shape),
    "turned": lambda m, a, b: a.permute(0, 1, 3, 2).reshape(a.shape),
    "flat": lambda m, a, b: a.flatten(2).contiguous()[:, :, None].squeeze(2).reshape(a.shape),
    "enlarged": lambda m, a, b: F.interpolate(a, scale_factor=2)[..., 1:6, 3:7],
    "pixels": lambda m, a, b: F.pixel_shuffle(a, 2).reshape(a.shape),
    "clone": lambda m, a, b: a.clone(),
    "in place": lambda m, a, b: a.relu_(),
    "written": lambda m, a, b: m[0](doubled(a[:, 2:5]).sum() + b),
    "arithmetic": lambda m, a, b: (a * b.tanh() - 1) / 2,
    "scaled in place": lambda m, a, b: a.mul_(0.5),
    "added in place": lambda m, a, b: a.add_(m[1](b)),
    "part added to": lambda m, a, b: torch.cat([m[1](a), b], 1)[:, 4:12].add_(a),
    "padded": lambda m, a, b: m[1](F.pad(a, (1, 0, 0, 2)))[..., 1:6, 1:],
    "linear": lambda m, a, b: m[4](
        torch.cat([m[6](a), m[0](b).transpose(2, 3).reshape(a.shape)], 1)
    ),
    "dropout": lambda m, a, b: F.dropout(a, 0.5, False),
    "foreign": lambda m, a, b: a.sin(),
}


class Mover(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.lines = [
            (rng.choice(list(MOVES)), rng.choice([n, n, rng.randint(0, n)]), rng.randint(0, n))
            for n in range(rng.randint(3, 9))
        ]
        self.results = rng.sample(range(len(self.lines)), rng.choice([0, 0, 1, 2]))
        parts = conv(), conv(1), conv(groups=8), bn(), conv(1, 16), conv(1, 24), nn.Linear(4, 4)
        self.parts = chain(*parts).layers

    def forward(self, x):
        values = [self.parts[0](x)]
        for name, a, b in self.lines:
            values.append(MOVES[name](self.parts, values[a], values[b]))
        return self.parts[1](values[-1]), *(values[n] for n in self.results)


@torch.no_grad()
@pytest.mark.parametrize("seed", range(16))
def test_random_moves_follow_eager_and_share_what_it_shares(seed):
    model = Mover(random.Random(seed)).double().eval()
    x = torch.randn(1 + seed % 2, 8, 5, 4, dtype=torch.float64)
    print(model.lines, model.results)
    with fenced_back_end(seed % 3 == 0):
        found, expected = torch.compile(model, backend="convgrad")(x), model(x)
    for _ in range(2):
        list(map(close, found, expected))
        found[-1].add_(1), expected[-1].add_(1)
