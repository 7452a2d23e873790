"""Seeded random calls of point and deformable convolution."""

import numpy as np

from convgrad.geometry import describe


def random_cloud(rng, count, ends=None):
    """Up to `count` points in random order, a kernel's size, and the options of `neighbours`."""
    rank = int(rng.choice([1, 2, 2, 3, 3, 3, 4]))
    side = max(round((count * rng.choice([0.7, 2, 8])) ** (1 / rank)), 1)
    ends = rng.random() < 0.5 if ends is None else ends
    dilation, shape = rng.choice([1, 1, 1, 2], rank), rng.integers(side, side + 3, rank)
    if rng.random() < 0.4:
        kernel, options = rng.choice([1, 3, 3, 5][: 6 - rank], rank), {"submanifold": True}
    else:
        kernel, padding = rng.integers(1, 4, rank), rng.integers(0, 3, (rank, 2))
        options = {"stride": rng.integers(1, 4, rank).tolist(), "padding": padding.tolist()}
        shape = np.maximum(shape, (kernel - 1) * dilation + 1)
    rows = np.unique(rng.integers(0, [2, *shape], (count, 1 + rank)), axis=0)
    if ends:
        options["spatial_shape"] = shape.tolist()
    else:  # Clusters far apart need keys of several words.
        rows[:, 1:] -= side // 2
        rows[:, 1:] += rng.choice([0, 0, 2**20, 2**47]) * rng.integers(-1, 2, (len(rows), 1))
    return rng.permutation(rows), kernel.tolist(), options | {"dilation": dilation.tolist()}


def random_deformable(rng, batch, height, width, each, outputs, dtype="float64"):
    """[x, offset, mask, weight, bias, grad] and options. Every group has a multiple of `each`
    channels, and `outputs` outputs. Some offsets are whole, where the gradient jumps."""
    groups, offset_groups = [(1, 1), (1, 1), (2, 1), (1, 2), (2, 3), (4, 2), (8, 1)][
        rng.integers(7)
    ]
    if each == outputs == 1:  # depthwise, in blocks of several sizes
        groups = offset_groups * int(rng.choice([3, 8, 36]))
    channels = each * int(np.lcm(groups, offset_groups))
    kernel, dilation = rng.integers(1, 4, 2), rng.integers(1, 3, 2)
    needed = ((kernel - 1) * dilation + 2 - (height, width)) // 2
    options = {
        "stride": tuple(rng.integers(1, 3, 2).tolist()),
        "padding": tuple(np.maximum(rng.integers(0, 3, 2), needed).tolist()),
        "dilation": tuple(dilation.tolist()),
        "groups": groups,
    }
    x, weight = (batch, channels, height, width), (groups * outputs, channels // groups, *kernel)
    y, taps = describe(x, weight, **options).output_shape, offset_groups * kernel.prod()
    shapes = x, (batch, 2 * taps, *y[2:]), (batch, taps, *y[2:]), weight, y[1:2], y
    arrays = [rng.standard_normal(shape).astype(dtype) for shape in shapes]
    arrays[1] *= 1.5
    if rng.random() < 0.2:
        arrays[1] = arrays[1].round()
    return arrays, options
