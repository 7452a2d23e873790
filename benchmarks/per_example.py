"""Per-example weight gradients beside PyTorch's `vmap(grad)` and its grouped convolution."""

import numpy as np
import torch
from common import make_parser, report, shrunk, turn

import convgrad as cg
from convgrad.bench.report import standing
from convgrad.bench.table import duration, times

# name: batch, channels in and out, size, kernel, stride
LAYERS = {
    "first layer": (128, 3, 32, 32, 3, 1),
    "cifar": (64, 32, 64, 32, 3, 1),
    "resnet 28": (32, 128, 128, 28, 3, 1),
    "resnet 14": (32, 256, 256, 14, 3, 1),
    "strided": (64, 16, 32, 28, 5, 2),
    "pointwise": (32, 128, 64, 28, 1, 1),
}


def contestants(batch, inputs, outputs, size, kernel, stride):
    rng = np.random.default_rng(0)
    shape, options = (outputs, inputs, kernel, kernel), {"stride": stride, "padding": kernel // 2}
    x = rng.standard_normal((batch, inputs, size, size), np.float32)
    grad = rng.standard_normal(cg.explain(x.shape, shape, **options).output_shape, np.float32)
    tx, tgrad, weight = torch.from_numpy(x), torch.from_numpy(grad), torch.zeros(shape)

    def loss(weight, one, one_grad):
        return (torch.nn.functional.conv2d(one[None], weight, **options) * one_grad).sum()

    def grouped():
        wide = (batch * outputs, *shape[1:])
        flat, flat_grad = tx.flatten(0, 1)[None], tgrad.flatten(0, 1)[None]
        each = torch.nn.grad.conv2d_weight(flat, wide, flat_grad, groups=batch, **options)
        return each.view(batch, *shape)

    return {
        "ours": lambda: cg.conv_grad_weight(grad, x, shape, per_example=True, **options),
        "norms only": lambda: cg.conv_grad_weight_norms(grad, x, shape, **options),
        "vmap": lambda: torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(weight, tx, tgrad),
        "grouped": grouped,
    }


def main():
    args = make_parser(__doc__, LAYERS, rounds=3, seconds=0.1).parse_args()
    rows, ratios = [], []
    for name in args.names:
        batch, *layer = LAYERS[name]
        functions = contestants(shrunk(batch, args.shrink), *layer)
        ours, theirs = functions["ours"](), functions["grouped"]().numpy()
        assert np.linalg.norm(ours - theirs) < 2e-5 * np.linalg.norm(theirs), name
        rounds = [[turn(f, args.seconds) for f in functions.values()] for _ in range(args.rounds)]
        best = np.min(rounds, axis=0)
        ratio = min(best[2:]) / best[0]
        cells = dict(zip(functions, map(duration, best), strict=True))
        rows.append({"layer": name} | cells | {"ratio": times(ratio)})
        ratios.append((name, ratio))
    report(args, rows, standing(ratios))


if __name__ == "__main__":
    main()
