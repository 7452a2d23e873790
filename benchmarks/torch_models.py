"""Whole training steps in PyTorch, with and without `convgrad.torch`, each in its better layout."""

import contextlib
import copy
import functools
import itertools
import runpy
import time
from pathlib import Path

import torch
from common import make_parser, report, shrunk
from torch import nn

import convgrad.torch
from convgrad.bench.table import duration, times

resnet18 = runpy.run_path(Path(__file__).parents[1] / "examples/pretrained_resnet.py")["resnet18"]

LAYOUTS = {"first": torch.contiguous_format, "last": torch.channels_last}
SIDES = {"stock": contextlib.nullcontext, "ours": convgrad.torch.enabled}


def unit(inputs, outputs, kernel, stride=1, groups=1, activation=nn.ReLU):
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation(inplace=True))


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Level(nn.Module):
    """One level of a U-Net, with all those below it."""

    def __init__(self, inputs, width, below):
        super().__init__()
        self.down = nn.Sequential(unit(inputs, width, 3), unit(width, width, 3))
        self.inner = None
        if below:
            rise = nn.ConvTranspose2d(2 * width, width, 2, 2)
            self.inner = nn.Sequential(nn.MaxPool2d(2), Level(width, 2 * width, below - 1), rise)
            self.up = nn.Sequential(unit(2 * width, width, 3), unit(width, width, 3))

    def forward(self, x):
        x = self.down(x)
        return x if self.inner is None else self.up(torch.cat([x, self.inner(x)], 1))


def unet():
    return nn.Sequential(Level(3, 32, 3), nn.Conv2d(32, 2, 1))


class ConvNeXtBlock(nn.Module):
    """With `pointwise`, the two inner layers are 1x1 convolutions, as in the smallest ConvNeXts."""

    def __init__(self, width, pointwise):
        super().__init__()
        self.conv = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.norm, self.pointwise = nn.LayerNorm(width), pointwise
        inner = functools.partial(nn.Conv2d, kernel_size=1) if pointwise else nn.Linear
        self.mlp = nn.Sequential(inner(width, 4 * width), nn.GELU(), inner(4 * width, width))

    def forward(self, x):
        y = self.norm(self.conv(x).permute(0, 2, 3, 1))
        if self.pointwise:
            return x + self.mlp(y.permute(0, 3, 1, 2))
        return x + self.mlp(y).permute(0, 3, 1, 2)


def convnext(width, depth, pointwise):
    """The stem and the first stage."""
    blocks = (ConvNeXtBlock(width, pointwise) for _ in range(depth))
    return nn.Sequential(nn.Conv2d(3, width, 4, 4), *blocks)


def mobilenet_v2():
    layers, inputs = [unit(3, 32, 3, 2, activation=nn.ReLU6)], 32
    # expansion, channels, blocks, stride
    stages = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1)]
    for expansion, outputs, blocks, first_stride in [*stages, (6, 160, 3, 2), (6, 320, 1, 1)]:
        for stride in [first_stride] + [1] * (blocks - 1):
            wide = inputs * expansion
            parts = [unit(inputs, wide, 1, activation=nn.ReLU6)] if expansion > 1 else []
            parts.append(unit(wide, wide, 3, stride, wide, nn.ReLU6))
            parts.append(unit(wide, outputs, 1, activation=nn.Identity))
            layers.append((Residual if (stride, inputs) == (1, outputs) else nn.Sequential)(*parts))
            inputs = outputs
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, 1000)
    return nn.Sequential(*layers, unit(inputs, 1280, 1, activation=nn.ReLU6), *head)


def float64_network():
    """A plain stack, as used for learned solvers of differential equations."""
    layers = []
    for inputs, outputs in itertools.pairwise([3, 64, 64, 64, 64, 3]):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers[:-1]).double()


# name: the model, the batch, the images' size
MODELS = {
    "ResNet-18": (resnet18, 16, 224),
    "U-Net": (unet, 4, 128),
    "ConvNeXt-T": (lambda: convnext(96, 3, pointwise=False), 8, 224),
    "ConvNeXt-Atto": (lambda: convnext(40, 2, pointwise=True), 8, 224),
    "MobileNetV2": (mobilenet_v2, 8, 224),
    "float64": (float64_network, 8, 64),
}


def trainer(model, x, layout, side):
    """Return a function that steps its own copy of the model, giving the output and gradients."""
    model, x = copy.deepcopy(model).to(memory_format=layout), x.contiguous(memory_format=layout)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    def step():
        with side():
            optimizer.zero_grad()
            y = model(x)
            y.square().mean().backward()
            optimizer.step()
        return y.detach(), [parameter.grad for parameter in model.parameters()]

    return step


def check(name, stock, ours):
    """Compare within a layout, since PyTorch's batch norm rounds differently in each.

    The gradients' limit is wider because rounding flips a few ReLUs, in either library.
    """
    (y, gradients), (our_y, our_gradients) = stock(), ours()
    assert (our_y - y).norm() < 1e-4 * y.norm(), name
    theirs, mine = (torch.cat([g.flatten() for g in each]) for each in (gradients, our_gradients))
    assert (mine - theirs).norm() < 3e-2 * theirs.norm(), name


def seconds(step):
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def convolution_share(step):
    """How much of a step is convolution, which bounds what any faster convolution can gain."""
    with torch.profiler.profile() as profile:
        step()
    events = profile.key_averages()
    names = ("aten::convolution", "aten::convolution_backward")
    inside = sum(event.cpu_time_total for event in events if event.key in names)
    return inside / sum(event.self_cpu_time_total for event in events)


def main():
    args = make_parser(__doc__, MODELS, rounds=5).parse_args()
    titles, rows = [f"{side}, {layout}" for side in SIDES for layout in LAYOUTS], []
    for name in args.names:
        build, batch, size = MODELS[name]
        batch = shrunk(batch, args.shrink)
        torch.manual_seed(0)
        model = build()
        x = torch.randn(batch, 3, size, size, dtype=next(model.parameters()).dtype)
        steps = [trainer(model, x, f, side) for side in SIDES.values() for f in LAYOUTS.values()]
        for stock, ours in zip(steps[:2], steps[2:], strict=True):
            check(name, stock, ours)
        rounds = [[seconds(step) for step in steps] for _ in range(args.rounds)]
        best = [min(each) for each in zip(*rounds, strict=True)]
        share = convolution_share(steps[best.index(min(best[:2]))])
        rows.append(
            {"model": name, "input": f"{batch} x {size}²"}
            | dict(zip(titles, map(duration, best), strict=True))
            | {"ratio": times(min(best[:2]) / min(best[2:]))}
            | {"convolution in stock step": f"{share:.0%}"}
        )
    report(args, rows)


if __name__ == "__main__":
    main()
