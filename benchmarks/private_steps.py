"""Private training steps with Opacus: stock, with convgrad's samplers, and with `enable()` too."""

import contextlib
import copy
import warnings
from unittest.mock import patch

import torch
from common import make_parser, report, rival, shrunk, turn
from torch import nn

import convgrad.torch
from convgrad.bench.report import standing
from convgrad.bench.table import duration, times


def classifier(widths, norm, activation, pool):
    layers, inputs = [], 3
    for width in widths:
        if not width:
            layers.append(pool(2))
            continue
        layers += [nn.Conv2d(inputs, width, 3, padding=1), norm(width), activation()]
        inputs = width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 10))


def group_norm(width):
    return nn.GroupNorm(16, width)


# name: the batch, the images' size, and the layers. A width of 0 is a pooling layer.
MODELS = {
    "small": (128, 32, [32, 0, 64, 0, 64, 0, 128], nn.Identity, nn.ReLU, nn.AvgPool2d),
    "tanh": (64, 32, [32, 32, 0, 64, 64, 0, 128, 128], nn.Identity, nn.Tanh, nn.MaxPool2d),
    "wide": (16, 64, [64, 64, 0, 128, 128, 0, 256, 256], group_norm, nn.ReLU, nn.AvgPool2d),
}


def stepper(opacus, model, x, samplers, scope):
    """A function that takes one step, and gives the clipped sum of the first layer's gradients."""
    model = opacus.GradSampleModule(copy.deepcopy(model))
    plain, labels = torch.optim.SGD(model.parameters(), lr=1e-3), torch.arange(len(x)) % 10
    optimizer = opacus.optimizers.DPOptimizer(
        plain, noise_multiplier=1.0, max_grad_norm=1.0, expected_batch_size=len(x)
    )

    def step():
        with patch.dict(model.GRAD_SAMPLERS, samplers), scope():
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), labels).backward()
            optimizer.step()
        return next(model.parameters()).summed_grad

    return step


def main():
    args = make_parser(__doc__, MODELS, rounds=3, seconds=0.5).parse_args()
    if not (opacus := rival("opacus")):
        return report(args)
    warnings.filterwarnings("ignore", "Full backward hook")
    with patch.dict(opacus.GradSampleModule.GRAD_SAMPLERS) as registered:
        convgrad.torch.register_opacus()
        ours = dict(registered)
    ways = {
        "stock": ({}, contextlib.nullcontext),
        "samplers": (ours, contextlib.nullcontext),
        "and enable()": (ours, convgrad.torch.enabled),
    }
    rows, ratios = [], []
    for name in args.names:
        torch.manual_seed(0)
        batch, size, *layers = MODELS[name]
        model, x = classifier(*layers), torch.randn(shrunk(batch, args.shrink), 3, size, size)
        steps = [stepper(opacus, model, x, *way) for way in ways.values()]
        expected, *found = (step() for step in steps)
        # Rounding flips a few ReLUs in any library.
        assert all((each - expected).norm() < 1e-2 * expected.norm() for each in found), name
        rounds = [[turn(step, args.seconds) for step in steps] for _ in range(args.rounds)]
        best = list(map(min, zip(*rounds, strict=True)))
        row = {"model": name, "input": " x ".join(map(str, x.shape))}
        row |= dict(zip(ways, map(duration, best), strict=True))
        rows.append(row | {"samplers' ratio": times(best[0] / best[1])})
        rows[-1]["ratio"] = times(best[0] / best[2])
        ratios.append((name, best[0] / best[2]))
    return report(args, rows, standing(ratios))


if __name__ == "__main__":
    main()
