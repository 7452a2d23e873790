"""Seeded random layers, to find cliffs between the shapes that anyone thought of."""

import math
import random

from convgrad.bench.layer import Layer

MAX_STEP_FLOPS = 3e9
MAX_STEP_BYTES = 100e6
# By rank: the range of an axis's size, and the kernel sizes to draw from.
_SIZES = {1: (32, 16000), 2: (7, 160), 3: (5, 40)}
_KERNELS = {
    1: (1, 2, 3, 3, 4, 5, 7, 9, 15, 31, 64),
    2: (1, 2, 3, 3, 3, 4, 5, 7),
    3: (1, 2, 3, 3, 5),
}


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
        kind = rng.choice(("dense", "dense", "grouped", "depthwise", "transposed"))
        while not _affordable(layer := _draw(rng, f"random-{index}", rank, kind)):
            pass
        layers.append(layer)
    return layers
