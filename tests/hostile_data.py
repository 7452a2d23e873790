"""Kinds of data on which Winograd and FFT go wrong, unless something watches them.

A kind changes Gaussian operands in place. The source `x` is (example, group, channel, *space) and
the weight `w` is (group, target channel, channel, *kernel). The sum runs over `channel`, so one
kind serves the forward pass and the input gradient.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np


@dataclass
class Data:
    rng: np.random.Generator
    x: np.ndarray
    w: np.ndarray
    info: np.finfo

    @property
    def orders(self):
        """How many powers of ten a steep decay covers."""
        return 70 if self.info.bits == 32 else 200

    @property
    def terms(self):
        """A bound on the products in one sum, where padding may read a cell many times."""
        return self.w[0, 0].size * 3 ** (self.x.ndim - 3)

    def cell(self, array):
        return tuple(self.rng.integers(array.shape))

    def region(self):
        """A third to two thirds of each spatial axis, in every example and channel."""
        sizes = np.array(self.x.shape[3:])
        lengths = self.rng.integers(sizes // 3, 2 * sizes // 3 + 1) + 1
        starts = self.rng.integers(sizes - lengths + 1)
        return (..., *map(slice, starts, starts + lengths))

    def powers(self, array, axes, orders):
        """Give each index of `axes` a random scale."""
        shape = [size if axis in axes else 1 for axis, size in enumerate(array.shape)]
        array *= 10.0 ** self.rng.uniform(-orders / 2, orders / 2, shape)


def ramp(array):
    """From 0 to 1, corner to corner of the spatial axes."""
    steps = np.indices(array.shape[3:]).sum(axis=0)
    return steps / max(steps.max(), 1)


def gaussian(d):
    pass


def one_sign(d):
    d.x[...], d.w[...] = abs(d.x) ** 4, abs(d.w)
    d.x[d.region()] = 0


def rectified(d):
    d.x[d.x.real < 1] = 0


def filled_region(d, value):
    d.x[d.region()] = value


def filled_mask(d, value):
    d.x[..., d.rng.random(d.x.shape[3:]) < 0.02] = value


def impulses(d):
    d.x[d.rng.random(d.x.shape) > 0.3 / d.w[0, 0].size] = 0


def infinities(d):
    for value in (np.inf, -np.inf, np.inf, np.nan):
        d.x[d.cell(d.x)] = value
    d.w[d.rng.random(d.w.shape) < 0.1] = 0


def nan_weight(d):
    d.w[d.cell(d.w)] = np.nan


def causal_weights(d):
    """Half of the taps are zero, as in PixelCNN, and what they hide is loud."""
    d.w[..., ramp(d.w) >= 0.5] = 0
    d.x[..., ramp(d.x) < 0.4] = 0
    d.x[..., ramp(d.x) > 0.7] *= 1e6


def diagonal_weights(d):
    """Each target copies one cell of one channel, so its sum has a single term."""
    kept = np.zeros(d.w.shape, bool)
    for target in range(d.w.shape[1]):
        kept[(slice(None), target, target % d.w.shape[2], *d.cell(d.w)[3:])] = True
    d.w[~kept] = 0
    d.x **= 3


def pruned_weights(d):
    d.w[d.rng.random(d.w.shape) < 0.8] = 0
    d.w[:, 0] = 0
    rectified(d)


def outliers(d, size):
    for _ in range(3):
        d.x[d.cell(d.x)] *= size


def weight_outlier(d, size):
    """It spoils the sums in which it meets a zero."""
    d.w[d.cell(d.w)] *= size
    d.x[d.x.real < 0] = 0


def cancelling_outlier(d, size):
    """It is in no result, and in none of the sums over channels of the transformed products."""
    d.w[:, :, -1] = -d.w[:, :, 0]
    mask = d.rng.random(d.x.shape[3:]) < 0.15 / d.w[0, 0, 0].size
    mask[d.cell(mask)] = True
    d.x[:, :, 0, mask] = d.x[:, :, -1, mask] = size * d.rng.uniform(1, 2, mask.sum())


def level_cancelling(d, size):
    """All other terms have one magnitude, so a bound on their sum is tight and leaves no margin."""
    d.x[...], d.w[...] = 0.9 * np.sign(d.x.real), 0.7 * np.sign(d.w.real)
    d.w *= d.rng.uniform(1, 1.01, d.w.shape)
    d.w[:, :, 0][d.rng.random(d.w[:, :, 0].shape) < 0.2] = 0
    cancelling_outlier(d, size)


def cancelling_run(d, size):
    """Its cells meet at one frequency, the lowest or the highest, and so do the taps."""
    d.x[...], d.w[...] = 0.9 * np.sign(d.x.real), 0.7 * np.sign(d.w.real)
    d.w *= d.rng.uniform(1, 1.01, d.w.shape)
    sign = d.rng.choice([-1, 1])
    cells, taps = (np.indices(array.shape[3:]).sum(axis=0) for array in (d.x, d.w))
    d.w[:, :, 0] = abs(d.w[:, :, 0]) * sign**taps
    d.w[:, :, -1] = -d.w[:, :, 0]
    mask = cells % (3 * taps.max() + 7) <= 1.3 * taps.max()
    d.x[:, :, 0, mask] = d.x[:, :, -1, mask] = size * d.rng.uniform(1, 2) * sign ** cells[mask]


def cancelling_weights(d, size):
    d.x[d.x.real < 0] = 0
    d.x[:, :, -1] = d.x[:, :, 0]
    tap = d.cell(d.w)[3:]
    d.w[(..., 0, *tap)], d.w[(..., -1, *tap)] = size * np.pi, -size * np.pi


def level_cancelling_weights(d, size):
    d.x[...], d.w[...] = 0.9 * np.sign(d.x.real), 0.7 * np.sign(d.w.real)
    d.x *= d.rng.uniform(1, 1.01, d.x.shape)
    d.x[:, :, -1] = d.x[:, :, 0] = d.x[:, :, 0] * (d.x[:, :, 0].real > 0)
    tap, sizes = d.cell(d.w)[3:], size * d.rng.uniform(1, 2, d.w.shape[:2])
    d.w[(..., 0, *tap)], d.w[(..., -1, *tap)] = sizes, -sizes


def plateau(d, size):
    """Equal values round alike, so their errors add up and do not average out."""
    d.x[...], d.w[...] = d.rng.uniform(1, 2) / size, d.rng.uniform(0.1, 1)
    d.x[d.region()] = d.rng.uniform(1, 2)


def tone(d, size):
    """All of the energy is at one frequency, which may be the highest."""
    steps = np.indices(d.x.shape[3:]).sum(axis=0)
    loud = size * np.cos(steps * np.pi / d.rng.integers(1, 5))
    d.x += loud * (ramp(d.x) < 0.5)


def star_field(d):
    d.x[...] = np.exp(5 * d.x.real)
    d.w[...] = np.exp(-60 * (ramp(d.w) - 0.5) ** 2) * abs(d.w)


def decay(d):
    d.x *= 10.0 ** (d.orders * (0.45 - ramp(d.x)))


def decaying_weights(d):
    d.w *= 10.0 ** (d.orders * (0.45 - ramp(d.w)))
    rectified(d)


def scattered_scales(d):
    d.powers(d.x, range(d.x.ndim), d.orders / 2)
    d.powers(d.w, range(d.w.ndim), d.orders / 4)


def channel_scales(d):
    """Examples, groups and channels that share a transform must not leak into each other."""
    d.powers(d.x, (0, 1, 2), 20)
    d.powers(d.w, (0, 1), 20)


def opposite_scales(d):
    """Loud channels have faint weights, so every product is ordinary."""
    scales = 10.0 ** d.rng.uniform(-12, 12, (d.x.shape[2], *[1] * (d.x.ndim - 3)))
    d.x *= scales
    d.w /= scales
    outliers(d, 1e6)


def rescaled(d, source, weight):
    """Squares of the operands leave the type's range. The exponents are fractions of its own."""
    outliers(d, 1e6)
    d.x[d.region()] = 0
    d.x *= 2.0 ** (source * d.info.maxexp)
    d.w *= 2.0 ** (weight * d.info.maxexp)


def denormal_source(d):
    d.x *= 100 * float(d.info.smallest_subnormal)
    d.w *= 1e12


def denormal_weights(d):
    d.w *= 100 * float(d.info.smallest_subnormal)
    d.x *= 1e12


def denormal_results(d):
    d.x *= 30 * float(d.info.smallest_subnormal) ** 0.5
    d.w *= 30 * float(d.info.smallest_subnormal) ** 0.5
    d.x[d.region()] = 0


def near_overflow(d):
    """No defining sum overflows, but a transform may."""
    d.x[...] = np.sign(d.x.real) * (float(d.info.max) / 2)
    d.x[d.region()] = float(d.info.max) / 2
    d.w /= abs(d.w).max() * d.terms


def counts(d):
    d.x[...], d.w[...] = d.x.real > 1, 1
    d.x[d.region()] = 0


def bytes_(d):
    d.x[...], d.w[...] = d.rng.integers(256, size=d.x.shape), np.round(30 * d.w)


def large_whole_numbers(d):
    """The sums of magnitudes lie on both sides of the last whole number that the type holds."""
    size = (2.0 ** (d.info.nmant + 1) / d.w[0, 0].size) ** 0.5
    d.x[...], d.w[...] = np.round(size * d.x), np.round(size * d.w)


def whole_outliers(d, size):
    outliers(d, size)
    d.x[...], d.w[...] = np.round(3 * d.x), np.round(3 * d.w)


def nearly_whole(d, operand):
    """One fraction among whole numbers, which must not be rounded away."""
    impulses(d)
    d.x[...], d.w[...] = np.round(d.x), np.round(d.w)
    array = getattr(d, operand)
    array[d.cell(array)] = array[(-1,) * array.ndim] = 0.375


PLAIN = (
    *(gaussian, one_sign, rectified, impulses, infinities, nan_weight, star_field),
    *(causal_weights, diagonal_weights, pruned_weights, decay, decaying_weights),
    *(scattered_scales, channel_scales, opposite_scales, near_overflow),
    *(denormal_source, denormal_weights, denormal_results, counts, bytes_, large_whole_numbers),
)
# A huge outlier is easy to see. The danger is one that only just matters, so every size is tried.
SIZES = [10.0**power for power in range(1, 9)]
VARIED = {
    filled_region: (0, np.nan, 1e20),
    filled_mask: (np.nan, 1e20),
    outliers: (*SIZES, 1e20),
    plateau: SIZES[2:],
    weight_outlier: (1e4, 1e6, 1e20),
    cancelling_outlier: (1e3, 3e3, 1e4, 5e4, 2e5, 1e8, 1e20),
    level_cancelling: (1e3, 3e3, 1e4, 3e4, 1e5),
    cancelling_run: (3e4, 2e5),
    cancelling_weights: (1e5, 1e8),
    level_cancelling_weights: (1e3, 3e3, 1e4, 3e4, 1e5),
    tone: (1e4, 1e7),
    whole_outliers: (1e4, 1e15),
    nearly_whole: ("x", "w"),
}
KINDS = {kind.__name__.rstrip("_"): kind for kind in PLAIN}
for kind, values in VARIED.items():
    for value in values:
        name = f"{kind.__name__} {value if isinstance(value, str) else format(value, '.0e')}"
        KINDS[name] = lambda d, kind=kind, value=value: kind(d, value)
for source, weight in ((0.7, -0.7), (-0.7, 0.7), (-0.4, -0.4), (0.3, 0.3)):
    KINDS[f"rescaled {source} {weight}"] = partial(rescaled, source=source, weight=weight)
