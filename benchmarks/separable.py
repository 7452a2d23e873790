"""Gaussian blurs: a prepared filter beside OpenCV's and SciPy's passes along each axis.

convgrad gets the whole kernel, and the rivals get its factors. The border is reflected. The floor
counts one pass along each axis. Run: python benchmarks/separable.py [NAME ...]
"""

from functools import reduce

import numpy as np
from common import Contest, compete, make_parser, rival, shrunk
from scipy import ndimage, signal

import convgrad as cg

cv2 = rival("cv2")

# name: the image's shape, the taps along an axis
BLURS = {
    **{f"1024², {taps} taps": ((1024, 1024), taps) for taps in (5, 15, 31, 101)},
    "128³, 15 taps": ((128, 128, 128), 15),
}


def contest(name, dtype, shrink):
    shape, taps = BLURS[name]
    image = np.random.default_rng(0).random([max(shrunk(n, shrink), taps) for n in shape], dtype)
    sigma, out = taps / 6, np.empty_like(image)
    line = signal.windows.gaussian(taps, sigma)
    line /= line.sum()
    kernel, line = reduce(np.multiply.outer, [line] * image.ndim).astype(dtype), line.astype(dtype)
    blur = cg.prepare(kernel[None, None], padding="same", padding_mode="reflect")
    rivals = {
        "SciPy": lambda: ndimage.gaussian_filter(
            image, sigma, output=out, mode="mirror", radius=taps // 2
        )
    }
    if cv2 and image.ndim == 2:
        rivals["sepFilter2D"] = lambda: cv2.sepFilter2D(image, -1, line, line, dst=out)
        rivals["GaussianBlur"] = lambda: cv2.GaussianBlur(image, (taps, taps), sigma, dst=out)
    ours = {"prepared": lambda: blur(image[None, None])[0, 0]}
    flops = 2 * taps * image.ndim * image.size
    return Contest(f"{name}, {dtype}", ours, rivals, flops, 2 * image.nbytes)


def main():
    args = make_parser(__doc__, BLURS, rounds=3, seconds=0.1).parse_args()
    if cv2:
        cv2.setNumThreads(cg.get_num_threads())
    dtypes = ("float64", "float32")
    compete(args, (contest(name, dtype, args.shrink) for dtype in dtypes for name in args.names))


if __name__ == "__main__":
    main()
