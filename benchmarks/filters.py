"""`convgrad.signal` and `convgrad.ndimage` beside SciPy and OpenCV, and on clips of new lengths.

Each side gets the same arguments and allocates its result. Run: python benchmarks/filters.py
"""

import statistics
import time
from functools import partial

import numpy as np
import scipy.ndimage
import scipy.signal
from common import Contest, make_parser, race, report, rival, shrunk

import convgrad as cg
import convgrad.ndimage
import convgrad.signal
from convgrad.bench.report import standing
from convgrad.bench.table import duration, times

cv2 = rival("cv2")
RNG = np.random.default_rng(0)

SIGNALS, IMAGES = [(4096,), (1_000_000,)], [(128, 128), (1024, 1024)]
VOLUMES, COLOUR = [(24, 24, 24), (128, 128, 128)], [(96, 96, 3), (1024, 1024, 3)]
DISK = np.hypot(*np.ogrid[-4:5, -4:5]) <= 4
LAPLACIAN = np.array([[0, 1, 0], [1, -4, 1], [0, 1, 0]])


def taps(*shape, dtype="float64"):
    return RNG.standard_normal(shape).astype(dtype)


def ndimage(name, *arguments, **options):
    return lambda package, x: getattr(package.ndimage, name)(x, *arguments, **options)


def signal(name, *arguments, **options):
    return lambda package, x: getattr(package.signal, name)(x, *arguments, **options)


H = taps(63)
# name: the call, a small and a large shape, the type
JOBS = {
    "Gaussian 1": (ndimage("gaussian_filter", 1), IMAGES, "float32"),
    "Gaussian 4": (ndimage("gaussian_filter", 4), IMAGES, "float64"),
    "Gaussian 2, volume": (ndimage("gaussian_filter", 2), VOLUMES, "float32"),
    "Gaussian 2, colour": (ndimage("gaussian_filter", (2, 2, 0)), COLOUR, "uint8"),
    "Gaussian derivative": (ndimage("gaussian_filter", 2, (0, 1)), IMAGES, "float32"),
    "uniform 5": (ndimage("uniform_filter", 5), IMAGES, "float64"),
    "uniform 51": (ndimage("uniform_filter", 51), IMAGES, "float32"),
    "uniform 9, integers": (ndimage("uniform_filter", 9), IMAGES, "uint16"),
    "maximum 7": (ndimage("maximum_filter", 7), IMAGES, "float32"),
    "minimum, disk 9": (ndimage("minimum_filter", footprint=DISK), IMAGES, "uint8"),
    "convolve 5x5": (ndimage("convolve", taps(5, 5)), IMAGES, "float64"),
    "Laplacian": (ndimage("correlate", LAPLACIAN, mode="nearest"), IMAGES, "float32"),
    "correlate 3x3x3": (ndimage("correlate", taps(3, 3, 3), mode="wrap"), VOLUMES, "float32"),
    "convolve1d 15": (ndimage("convolve1d", taps(15), 0), IMAGES, "float64"),
    "signal 31 taps": (signal("convolve", taps(31)), SIGNALS, "float64"),
    "signal, integers": (signal("correlate", np.arange(-20, 20)), SIGNALS, "int16"),
    "signal with itself": (lambda package, x: package.signal.correlate(x, x), SIGNALS, "float64"),
    "convolve2d 7x7": (signal("convolve2d", taps(7, 7), "same", "symm"), IMAGES, "float64"),
    "correlate2d 3x3": (signal("correlate2d", LAPLACIAN, "valid"), IMAGES, "int32"),
    "fftconvolve 31x31": (signal("fftconvolve", taps(31, 31), "same"), IMAGES, "float64"),
    "fftconvolve, complex": (signal("fftconvolve", taps(200) * 1j), SIGNALS, "complex128"),
    "oaconvolve 1001": (signal("oaconvolve", taps(1001, dtype="float32")), SIGNALS, "float32"),
    "upfirdn 3/2": (lambda package, x: package.signal.upfirdn(H, x, 3, 2), SIGNALS, "float64"),
    "resample_poly 1/3": (signal("resample_poly", 1, 3), SIGNALS, "float32"),
}
# name: the taps along an axis, and whether the kernel is a Gaussian
OPENCV = {f"Gaussian {n}x{n}": (n, True) for n in (5, 9, 25, 65)}
OPENCV |= {f"general {n}x{n}": (n, False) for n in (3, 5, 11, 31)}
RATES = {"160/147": (160, 147), "1/3": (1, 3), "2/1": (2, 1), "160/441": (160, 441)}


def data(shape, dtype, shrink):
    shape = [n if n < 40 else max(shrunk(n, shrink), 40) for n in shape]
    return (RNG.random(shape) * 255).astype(dtype)


def raced(args, name, x, ours, theirs):
    """Return a row, and the ratio."""
    expected, limit = theirs(), 1e-5 if x.dtype == np.float32 else 1e-12
    if np.linalg.norm(ours() - expected) > limit * np.linalg.norm(expected):
        raise SystemExit(f"{name}: the results differ")
    found = race(Contest(name, {"convgrad": ours}, {"rival": theirs}, 0, 0), args)
    ratio, size = found["rival"] / found["convgrad"], "x".join(map(str, x.shape))
    row = {"job": name, "input": f"{size} {x.dtype}"} | {k: duration(t) for k, t in found.items()}
    return row | {"ratio": times(ratio)}, (f"{name} on {size}", ratio)


def with_scipy(args, name):
    call, shapes, dtype = JOBS[name]
    for x in (data(shape, dtype, args.shrink) for shape in shapes):
        yield raced(args, name, x, partial(call, cg, x), partial(call, scipy, x))


def with_opencv(args, name):
    n, is_gaussian = OPENCV[name]
    for x in (data((side, side), "float32", args.shrink) for side in (256, 1024, 3000)):
        if is_gaussian:
            ours = partial(cg.ndimage.gaussian_filter, x, n // 2 / 4, mode="mirror")
            theirs = partial(cv2.GaussianBlur, x, (n, n), n // 2 / 4)
        else:
            kernel = RNG.random((n, n), np.float32)
            ours = partial(cg.ndimage.correlate, x, kernel, mode="mirror")
            theirs = partial(cv2.filter2D, x, -1, kernel)
        yield raced(args, name, x, ours, theirs)


def on_clips(args, name):
    """Every clip is new to both sides, and only the first is left out."""
    ratios = []
    for length in RNG.integers(8000, 240_000, 1 + shrunk(200, args.shrink)):
        clip, seconds = RNG.random(length, np.float32), []
        for package in (scipy, cg):
            start = time.perf_counter()
            package.signal.resample_poly(clip, *RATES[name])
            seconds.append(time.perf_counter() - start)
        ratios.append(seconds[0] / seconds[1])
    ratios = ratios[1:]
    return {
        "resample_poly": name,
        "median": times(statistics.median(ratios)),
        "lowest": times(min(ratios)),
        "calls behind": f"{sum(ratio < 1 for ratio in ratios)} of {len(ratios)}",
    }


def main():
    args = make_parser(__doc__, JOBS | OPENCV | RATES, rounds=3, seconds=0.05).parse_args()
    parts = []
    if cv2:
        cv2.setNumThreads(cg.get_num_threads())
    for title, jobs, run in (("SciPy", JOBS, with_scipy), ("OpenCV", cv2 and OPENCV, with_opencv)):
        if found := [
            each for name in args.names if name in (jobs or ()) for each in run(args, name)
        ]:
            rows, ratios = zip(*found, strict=True)
            parts += [list(rows), f"Against {title}. {standing(list(ratios))}"]
    if clips := [on_clips(args, name) for name in args.names if name in RATES]:
        parts.append(clips)
    report(args, *parts)


if __name__ == "__main__":
    main()
