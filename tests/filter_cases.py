"""Seeded random calls of `scipy.ndimage` and `scipy.signal`, over all their arguments.

`python tests/filter_cases.py 0 5000` compares so many with convgrad's.
"""

import sys
import warnings
from typing import NamedTuple

import numpy as np
import scipy.ndimage
import scipy.signal

import convgrad.ndimage
import convgrad.signal

INTEGERS = ["bool", "uint8", "int8", "uint16", "int16", "int32", "uint32", "int64", "uint64"]
REALS = ["float32", "float64"]
COMPLEX = ["complex64", "complex128"]
MODES = ["reflect", "constant", "nearest", "mirror", "wrap", "grid-mirror"]
EXTENSIONS = "constant wrap edge smooth symmetric reflect antisymmetric antireflect line".split()  # noqa: SIM905
NAMES = [("ndimage", name) for name in convgrad.ndimage.__all__]
NAMES += [("signal", name) for name in convgrad.signal.__all__]


class Case(NamedTuple):
    module: str
    name: str
    arrays: tuple
    options: dict

    def ours(self, *arrays):
        function = getattr(getattr(convgrad, self.module), self.name)
        return function(*(arrays or self.arrays), **self.options)

    def scipy(self):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return getattr(getattr(scipy, self.module), self.name)(*self.arrays, **self.options)


class Dice:
    def __init__(self, seed, types):
        self.rng, self.types = np.random.default_rng(seed), types

    def pick(self, *items):
        return items[self.rng.integers(len(items))]

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def shape(self, rank, most=12):
        return tuple(self.pick(1, *[self.between(2, most)] * 5) for _ in range(rank))

    def array(self, shape, dtype=None, kinds="biufc"):
        dtype = np.dtype(dtype or self.pick(*[t for t in self.types if np.dtype(t).kind in kinds]))
        if dtype.kind in "biu":  # with flat stretches, whose truncated sums hang on the last bit
            levels = self.rng.integers(-100 * (dtype.kind == "i"), 101, self.pick(1, 2, 50))
            values = self.rng.choice(levels % 2 if dtype.kind == "b" else levels, shape)
        else:
            values = self.rng.standard_normal(shape)
            values = values + 1j * self.rng.standard_normal(shape) if dtype.kind == "c" else values
        values = np.asarray(values).astype(dtype)
        return self.pick(values, values, np.array(values, order="F"))

    def each(self, count, draw):
        return self.pick(draw(), [draw() for _ in range(count)])

    def origins(self, sizes):
        return [self.between(-(n // 2), (n - 1) // 2) * self.pick(0, 1) for n in sizes]


def _ndimage(dice, name):
    rank = dice.pick(1, 2, 2, 3, 4)
    x = dice.array(dice.shape(rank, 40 // rank), kinds="biuf" if "mum" in name else "biufc")
    axes = [int(a) for a in dice.rng.permutation(rank)[: dice.between(1, rank)]]
    options = {"mode": dice.pick(*MODES), "cval": dice.pick(0.0, 0.0, 3, -2.5)}
    if x.dtype == np.uint64 and "imum" in name:  # float64 cannot hold a cval that wrapped around
        options["cval"] = abs(options["cval"])
    count = len(axes)
    if "1d" in name:
        taps = dice.array([dice.between(1, 7)])
        if dice.pick(0, 1) and taps.dtype.kind == "f":
            taps = taps + dice.pick(1, -1) * taps[::-1]
        arrays = x, taps
        options |= {"axis": axes[0] - dice.pick(0, rank), "origin": dice.origins(taps.shape)[0]}
    elif name == "gaussian_filter":
        arrays = (x,)
        options |= {
            "sigma": dice.each(count, lambda: dice.pick(0, 0.6, 1, 2.2)),
            "order": dice.each(count, lambda: dice.pick(0, 0, 0, 1, 2, 3))
            if x.dtype.kind in "fc"
            else 0,
            "mode": dice.each(count, lambda: dice.pick(*MODES)),
            "truncate": dice.pick(4.0, 2.5),
            "radius": dice.each(count, lambda: dice.pick(None, None, 0, 3)),
            "axes": axes,
        }
    elif name == "uniform_filter" or ("mum" in name and dice.pick(0, 1)):
        sizes, arrays = dice.shape(count, 9), (x,)
        options |= {"size": sizes, "origin": dice.origins(sizes), "axes": axes}
        options["mode"] = dice.each(count, lambda: dice.pick(*MODES))
    else:
        kernel = dice.array(dice.shape(count, 4))
        options |= {"origin": dice.origins(kernel.shape), "axes": sorted(axes)}
        arrays = (
            x,
            kernel * (dice.rng.random(kernel.shape) < dice.pick(0.6, 1)).astype(kernel.dtype),
        )
        if "mum" in name:
            arrays, options["footprint"] = (x,), dice.rng.random(kernel.shape) < 0.7
            options["footprint"].flat[-1] = True
    if dice.pick(0, 0, 1) and "c" not in [each.dtype.kind for each in arrays]:
        options["output"] = dice.pick(*[t for t in dice.types if t in (*INTEGERS[1:-1], *REALS)])
    return arrays, options


def _signal(dice, name):
    if name in ("upfirdn", "resample_poly"):
        x = dice.array([dice.between(2, 30) for _ in range(dice.pick(1, 2, 3))], kinds="iufc")
        options = {"up": dice.between(1, 5), "down": dice.between(1, 5)}
        options["axis"], taps = dice.between(-1, x.ndim - 1), dice.between(1, 20)
        mode = dice.pick("constant", *EXTENSIONS)
        options |= {"cval": dice.pick(0, 1.5)} if mode == "constant" else {}
        if name == "upfirdn":
            return (dice.array([taps]), x), options | {"mode": mode}
        if x.dtype.kind == "f" and "cval" not in options:
            mode = dice.pick(mode, mode, "mean", "median", "minimum", "maximum")
        window = dice.pick(("kaiser", 5.0), "hann", dice.array([taps], "float64"))
        return (x,), options | {"padtype": mode, "window": window}
    rank, mode = 2 if "2d" in name else dice.pick(1, 1, 2, 3), dice.pick("full", "same", "valid")
    shapes, options = np.array([dice.shape(rank, 24 // rank) for _ in "ab"]), {"mode": mode}
    if mode == "valid":
        shapes = np.sort(shapes, axis=0)[:: dice.pick(1, -1)]
    if "2d" in name:
        options |= {"boundary": dice.pick("fill", "wrap", "symm"), "fillvalue": dice.pick(0, 2)}
    elif name in ("convolve", "correlate"):
        options["method"] = dice.pick("auto", "direct")
    elif dice.pick(0, 1):
        options["axes"] = [int(a) for a in dice.rng.permutation(rank)[: dice.between(1, rank)]]
        for axis in set(range(rank)) - set(options["axes"]):
            size = shapes[0, axis]
            shapes[:, axis] = dice.pick((size, size), (size, 1), (1, size))
    return (dice.array(shapes[0]), dice.array(shapes[1], kinds="iufc")), options


def draw(module, name, seed, types=(*INTEGERS, *REALS * 3, *COMPLEX)):
    dice = Dice([seed, len(name), ord(name[0])], types)
    return Case(module, name, *(_ndimage if module == "ndimage" else _signal)(dice, name))


def compare(found, expected, case):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), case
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(found, expected, err_msg=str(case))
        return
    # SciPy transforms each operand in its own precision.
    types = [expected.dtype, *(a.dtype for a in case.arrays if case.module == "signal")]
    tolerance = 2e-5 if any(t.char in "fF" for t in types) else 1e-12
    scale = max(np.abs(each.astype(complex)).max(initial=1) for each in (expected, case.arrays[0]))
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * scale, err_msg=str(case))


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        case = draw(*NAMES[seed % len(NAMES)], seed)
        compare(case.ours(), case.scipy(), case)
