"""Seeded random layers, to find cliffs between the shapes that anyone thought of."""

import math
import random
from dataclasses import replace

from convgrad.bench.layer import Layer, Shape

MAX_STEP_FLOPS = 3e9
MAX_STEP_BYTES = 100e6
# By rank: the range of an axis's size, and the kernel sizes to draw from.
_SIZES = {1: (32, 16000), 2: (7, 160), 3: (5, 40)}
_KERNELS = {
    1: (1, 2, 3, 3, 4, 5, 7, 9, 15, 31, 64),
    2: (1, 2, 3, 3, 3, 4, 5, 7),
    3: (1, 2, 3, 3, 5),
}
_LONGEST_KERNEL = {1: 2000, 2: 48, 3: 12}
_KINDS = ("dense", "dense", "grouped", "depthwise", "transposed")
_ODDITIES = ("large kernel", "many groups", "huge stride", "thin image")


def _log_uniform(rng: random.Random, low: int, high: int) -> int:
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def _draw(rng: random.Random, name: str, rank: int, kind: str) -> Layer:
    if kind == "depthwise":
        groups, inputs, outputs = _log_uniform(rng, 2, 256), 1, rng.choice((1, 1, 1, 2, 3))
    elif kind == "grouped":
        groups = _log_uniform(rng, 2, 32)
        inputs, outputs = _log_uniform(rng, 2, 32), _log_uniform(rng, 1, 32)
    else:
        groups = rng.choice((1, 1, 1, 1, 2, 3)) if kind == "transposed" else 1
        inputs, outputs = _log_uniform(rng, 1, 256), _log_uniform(rng, 1, 256)

    kernel = (rng.choice(_KERNELS[rank]),) * rank
    if rng.random() < 0.2:
        kernel = tuple(rng.choice(_KERNELS[rank]) for _ in range(rank))
    stride = rng.choice((1, 2, 2, 2, 3, 4) if kind == "transposed" else (1, 1, 1, 1, 2, 2, 3))
    dilation = rng.choice((1, 1, 1, 1, 1, 2, 3, 4))
    padded = rng.random() < 0.7
    return Layer(
        name=name,
        family=kind,
        dtype="float64" if rng.random() < 0.15 else "float32",
        batch=_log_uniform(rng, 1, 64),
        in_channels=inputs * groups,
        out_channels=outputs * groups,
        size=tuple(_log_uniform(rng, *_SIZES[rank]) for _ in range(rank)),
        kernel=kernel,
        stride=(stride,) * rank,
        padding=tuple(dilation * (k - 1) // 2 if padded else 0 for k in kernel),
        dilation=(dilation,) * rank,
        groups=groups,
        transposed=kind == "transposed",
    )


def _make_odd(rng: random.Random, layer: Layer, oddity: str) -> Layer:
    """Take one thing about the layer to an extreme. A tiny batch or one channel may come on top."""
    ones, axis = (1,) * layer.rank, rng.randrange(layer.rank)

    def along(values: Shape, value: int) -> Shape:
        return (*values[:axis], value, *values[axis + 1 :])

    layer = replace(layer, family="odd", batch=rng.choice((1, layer.batch)))
    if rng.random() < 0.25:
        channels = rng.choice(((1, 1), (1, layer.out_channels), (layer.in_channels, 1)))
        layer = replace(layer, in_channels=channels[0], out_channels=channels[1], groups=1)
    if oddity == "large kernel":
        size = tuple(min(n, _LONGEST_KERNEL[layer.rank]) for n in layer.size)
        kernel = tuple(n - rng.choice((0, 0, 1, 3)) for n in size)
        kernel = rng.choice((kernel, along(layer.kernel, kernel[axis])))
        padding = rng.choice(((0,) * layer.rank, tuple(k // 2 for k in kernel)))
        return replace(layer, size=size, kernel=kernel, padding=padding, dilation=ones)
    if oddity == "many groups":
        groups, size = _log_uniform(rng, 1000, 8000), tuple(-(-n // 8) for n in layer.size)
        inputs, outputs = (groups * rng.choice((1, 1, 2, 4)) for _ in range(2))
        return replace(layer, in_channels=inputs, out_channels=outputs, groups=groups, size=size)
    if oddity == "huge stride":
        return replace(layer, stride=(_log_uniform(rng, 5, max(layer.size)),) * layer.rank)
    length = rng.choice((1, 2, 3))
    return replace(layer, size=along(tuple(4 * n for n in layer.size), length))


def _affordable(layer: Layer) -> bool:
    return (
        min(layer.output_size) >= 1
        and layer.step_flops <= MAX_STEP_FLOPS
        and layer.step_bytes <= MAX_STEP_BYTES
    )


def random_layers(count: int, seed: int) -> list[Layer]:
    """A longer sweep with the same seed starts with the same layers."""
    rng = random.Random(seed)
    layers = []
    for index in range(count):
        # Drawn once, or the size limits would thin out 3-D and transposed layers.
        rank = rng.choice((1, 2, 2, 3))
        kind = rng.choice(_KINDS)
        while not _affordable(layer := _draw(rng, f"random-{index}", rank, kind)):
            pass
        layers.append(layer)
    return layers


def sweep_layers(count: int, seed: int) -> list[Layer]:
    """Random layers, of which every fourth is far from those of any usual network."""
    rng, layers = random.Random(f"odd {seed}"), random_layers(count, seed)
    for index in range(3, count, 4):
        rank, oddity = rng.choice((1, 2, 2, 3)), _ODDITIES[index // 4 % len(_ODDITIES)]
        while True:
            usual = _draw(rng, layers[index].name, rank, rng.choice(_KINDS))
            if _affordable(layer := _make_odd(rng, usual, oddity)):
                break
        layers[index] = layer
    return layers
