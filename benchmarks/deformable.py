"""A step of deformable convolution with a mask, against torchvision and the plain direct sums."""

import argparse

import numpy as np
from common import Contest, Step, compete, make_parser, rival, shrunk

import convgrad as cg

# name: batch, channels, height, width, stride, groups, offset groups. Kernels are 3x3.
LAYERS = {
    "64 on 56²": (8, 64, 56, 56, 1, 1, 1),
    "128 on 28²": (8, 128, 28, 28, 1, 1, 1),
    "256 on 14²": (8, 256, 14, 14, 1, 1, 1),
    "128 on 56², stride 2": (8, 128, 56, 56, 2, 1, 1),
    "256 on 50x76": (2, 256, 50, 76, 1, 1, 1),
    "256 on 28², 32 groups": (4, 256, 28, 28, 1, 32, 1),
    "64 on 64², 8 offset groups": (4, 64, 64, 64, 1, 1, 8),
    "64 on 180x320, 8 offset groups": (1, 64, 180, 320, 1, 1, 8),
    "16 on 64²": (8, 16, 64, 64, 1, 1, 1),
    "32 on 256²": (1, 32, 256, 256, 1, 1, 1),
    "64 on 28², depthwise": (4, 64, 28, 28, 1, 64, 1),
    "3 on 64²": (8, 3, 64, 64, 1, 1, 1),
}


def contest(name: str, args: argparse.Namespace) -> Contest:
    batch, channels, height, width, stride, groups, offset_groups = LAYERS[name]
    batch, options = shrunk(batch, args.shrink), {"stride": stride, "padding": 1, "groups": groups}
    rng, space = np.random.default_rng(0), (-(-height // stride), -(-width // stride))
    shapes = [(batch, channels, height, width), (channels, channels // groups, 3, 3)]
    shapes += [(batch, n, *space) for n in (channels, 18 * offset_groups, 9 * offset_groups)]
    x, weight, grad, offset, mask = (rng.standard_normal(shape, np.float32) for shape in shapes)
    offset *= 2

    def ours():
        y = cg.deform_conv(x, offset, weight, mask=mask, **options)
        wrt = "input", "offset", "mask", "weight"
        found = cg.deform_conv_backward(grad, x, offset, weight, mask=mask, wrt=wrt, **options)
        return Step((y, *found[:4]))

    def plain():
        cg.conv(x, weight, algorithm="direct", **options)
        cg.conv_backward(grad, x, weight, wrt=("input", "weight"), algorithm="direct", **options)

    rivals = {}
    if (torch := rival("torch")) and (torchvision := rival("torchvision")):
        torch.set_num_threads(cg.get_num_threads())
        leaves = [torch.from_numpy(a).requires_grad_() for a in (x, offset, mask, weight)]

        def theirs():
            a, b, m, w = leaves
            y = torchvision.ops.deform_conv2d(a, b, w, stride=stride, padding=1, mask=m)
            return Step((y.detach(), *torch.autograd.grad(y, leaves, torch.from_numpy(grad))))

        rivals["torchvision"] = theirs
    plain()
    traffic = 3 * sum(array.nbytes for array in (x, grad, offset, mask))
    flops = 6 * grad.size * weight[0].size
    return Contest(name, {"convgrad": ours}, rivals, flops, traffic, {"plain, direct": plain})


def main() -> None:
    args = make_parser(__doc__, LAYERS, rounds=3, seconds=0.3).parse_args()
    compete(args, (contest(name, args) for name in args.names))


if __name__ == "__main__":
    main()
