"""Small models for the compiler's tests, and how their results are compared."""

import copy

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint

import convgrad.torch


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
    y += m.other(m.b(-x))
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


def grows(m, x):
    """Each join begins with the parts of the one before. One is changed, and one is a result."""
    parts = [m.a(x)]
    for number, layer in enumerate(m.layers):
        joined = torch.cat(parts, 1)
        parts.append(layer(joined.relu_() if number == 1 else joined))
    return torch.cat(parts, 1)[:, 4:12] * joined[:, -8:]


def skips(m, x):
    """The backward pass does without its join and its first activation."""
    y = m.b(x)
    return m.head(torch.cat([m.a(y), y], 1))


def adds_what_has_no_gradient(m, x):
    with torch.no_grad():
        first, second = m.a(x), m.b(x)
    y = first + second
    y += m.c(x)
    return y


def gates_written_out(m, x):
    a, b = m.c(x).chunk(2, 1)
    y = m.d(a.tanh() * b.sigmoid())
    a, b = m.e(F.silu(y[:, 3:]) * y[:, :3]).split(2, -1)
    return b * a


def not_quite_gates(m, x):
    y, z = m.a(x), m.b(x)
    a, b = y.chunk(2, 1)
    pairs = [
        (y[:, :4], y[:, 3:7]),
        (y[:, :4], y[:, :4]),
        (y[:, ::2], y[:, 1::2]),
        (y[:, :4], z[:, 4:]),
        (y[:, :4], y[:, 4:, :1]),
        (y[:, :4], y[:, 4:].detach()),
        (a, b),
    ]
    total = sum(one.tanh() * other.sigmoid() for one, other in pairs) + a
    total = total + z[:, :4].tanh() * z[:, 4:].sigmoid()
    return total + z.mul_(2)[:, :4]


def joins_a_teachers_result(m, x):
    with torch.inference_mode():
        taught = m.b(x)
    return m.c(torch.cat([m.a(x), taught], 1))


def accumulates(m, x):
    total = m.bn(x)
    for layer in (m.a, m.b):
        total += layer(x)
    return total


def pads(m, x):
    y = m.a(F.pad(m.b(x), (0, 3, 2, 0)))
    for mode in ("reflect", "replicate", "circular"):
        y = m.bare(F.pad(y.tanh(), (2, 1, 0, 3), mode))
    return m.a(F.pad(y, (1, 1, 1, 1), "reflect")) + m.a(F.pad(y, (1, 1, 1, 1), value=2))


def writes_through_dropout(m, x):
    y = m.a(x)
    view = F.dropout(y, 0.5, False).flatten(2)
    view *= 2
    return m.b(view.view_as(y)) + y


def changes_a_value_alone(m, x):
    y, z = m.a(x), m.b(x)
    with torch.no_grad():
        y += z
    return m.b(y)


def changes_a_smooth_input_later(m, x):
    y = m.a(x)
    z = y.tanh() * y.sigmoid()
    torch._dynamo.graph_break()
    return y.add_(z)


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
    "growing joins": (
        lambda: ab(grows, layers=nn.ModuleList(conv(1, 8 * n) for n in range(1, 6))),
        IMAGES,
        "cat",
    ),
    "skips": (
        lambda: ab(
            skips,
            head=nn.Sequential(
                conv(3, 16, 32, bias=False), nn.BatchNorm2d(32), nn.ReLU(), conv(3, 32, 29)
            ),
        ),
        IMAGES,
        "cat",
    ),
    "adds what has none": (lambda: ab(adds_what_has_no_gradient, c=conv(5)), IMAGES, "conv2d"),
    "joins a teacher's": (lambda: ab(joins_a_teachers_result, c=conv(1, 16)), IMAGES, "cat"),
    "a join alone": (lambda: ab(lambda m, x: torch.cat([m.a(x), x, x], 1)), IMAGES, "cat"),
    "slopes": (
        lambda: chain(conv(), nn.PReLU(8), conv(1, 8, 3), nn.PReLU(), conv(1, 3, 1), nn.PReLU()),
        IMAGES,
        "prelu",
    ),
    "gated linear units": (
        lambda: chain(
            *(conv(1, 8, 36), nn.GLU(1), conv(3, 18, 6), nn.GLU(1)),
            *(nn.Linear(IMAGES[3], 16), nn.GLU(), conv(1, 3, 2), nn.GLU(-3)),
        ),
        IMAGES,
        "glu",
    ),
    "gated rows": (lambda: ab(lambda m, x: F.glu(m.a(x).mean((2, 3)))), IMAGES, "glu"),
    "gates written out": (
        lambda: ab(
            gates_written_out, c=conv(1, 8, 32), d=conv(1, 16, 6), e=nn.Linear(IMAGES[3], 4)
        ),
        IMAGES,
        "getitem + getitem + tanh + sigmoid + mul",
    ),
    "not quite gates": (lambda: ab(not_quite_gates), IMAGES, "conv2d"),
    "few rows": (
        lambda: Net(
            lambda m, x: m.c(F.relu(m.b(y := m.a(x)[..., 0, 0])) + m.c(y)),
            a=conv(1, 500, 530),
            b=nn.Linear(530, 530),
            c=nn.Linear(530, 530, bias=False),
        ),
        (3, 500, 1, 1),
        "linear + relu",
    ),
    "normed weights": (normed_weights, (2, 4, 30), "conv1d + leaky_relu"),
    "accumulates": (lambda: ab(accumulates, bn=bn()), IMAGES, "conv2d + add"),
    "pads": (lambda: ab(pads, bare=conv(padding=0, stride=(1, 2))), IMAGES, "pad + conv2d"),
    "smooth": (
        lambda: chain(
            conv(), nn.Tanh(), conv(1), nn.ELU(0.5, True), conv(1, bias=False), bn(), nn.Mish()
        ),
        IMAGES,
        "batch_norm + mish",
    ),
    "enlarged": (
        lambda: chain(conv(), nn.Upsample(scale_factor=5, mode="bilinear")),
        IMAGES,
        "conv2d",
    ),
    "writes through dropout": (lambda: ab(writes_through_dropout), IMAGES, "conv2d"),
    "changes a value alone": (lambda: ab(changes_a_value_alone), IMAGES, "conv2d"),
    "changes a smooth input": (lambda: ab(changes_a_smooth_input_later), IMAGES, "conv2d"),
    "changes a part": (lambda: ab(lambda m, x: m.a(x)[..., :-2].relu_()), IMAGES, "conv2d"),
    "scaled ELU": (lambda: ab(lambda m, x: F.elu_(m.a(x), 1.0, 2.0)), IMAGES, "conv2d"),
    "joined tokens": (
        lambda: ab(
            lambda m, x: torch.cat([m.a(x).transpose(2, 3), m.c(x), m.b(x), m.c(x[:, :3])], 1),
            c=nn.Linear(9, 9),
        ),
        (3, 8, 9, 9),
        "conv2d",
    ),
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
