"""A fixed blur, applied often: a prepared filter beside OpenCV, SciPy and a kept transform.

The kernels are random, so not separable. The border is zeros. The floor counts the cheaper of a
direct sum and two real FFTs. Run: python benchmarks/blurs.py [NAME ...]
"""

import math

import numpy as np
from common import Contest, compete, make_parser, rival, shrunk
from scipy import fft, signal

import convgrad as cg

cv2, torch = rival("cv2"), rival("torch")

# name: the image's shape, the kernel's
BLURS = {
    **{f"1024², kernel {k}²": ((1024, 1024), (k, k)) for k in (5, 15, 31, 101)},
    **{f"128³, kernel {k}³": ((128, 128, 128), (k, k, k)) for k in (15, 31)},
    "64³, kernel 63x101x101": ((64, 64, 64), (63, 101, 101)),
}


def kept_transforms(image, kernel):
    # What wraps around lands in the margin that is cut off, so half a kernel of padding is enough.
    halves = [k // 2 for k in kernel.shape]
    shape = [fft.next_fast_len(n + h, True) for n, h in zip(image.shape, halves, strict=True)]
    crop = tuple(slice(h, h + n) for n, h in zip(image.shape, halves, strict=True))
    transform, workers = fft.rfftn(np.flip(kernel), shape), cg.get_num_threads()

    def scipys():
        spectrum = fft.rfftn(image, shape, workers=workers)
        spectrum *= transform
        return fft.irfftn(spectrum, shape, overwrite_x=True, workers=workers)[crop]

    def torchs():
        spectrum = torch.fft.rfftn(torch.from_numpy(image), shape).mul_(torch.from_numpy(transform))
        return torch.fft.irfftn(spectrum, shape).numpy()[crop]

    return {"kept FFT, SciPy": scipys} | ({"kept FFT, PyTorch": torchs} if torch else {})


def contest(name, dtype, shrink):
    shape, kernel_shape = BLURS[name]
    shape = [shrunk(n, shrink) for n in shape]
    kernel_shape = [min(k, 2 * n - 1) for n, k in zip(shape, kernel_shape, strict=True)]
    rng = np.random.default_rng(0)
    image, kernel = rng.random(shape, dtype), rng.random(kernel_shape, dtype)
    kernel /= kernel.sum()
    blur, flipped = cg.prepare(kernel[None, None], padding="same"), np.flip(kernel).copy()

    def scipys(convolve):
        with fft.set_workers(cg.get_num_threads()):
            return convolve(image, flipped, "same")

    rivals = {
        **kept_transforms(image, kernel),
        "fftconvolve": lambda: scipys(signal.fftconvolve),
        "oaconvolve": lambda: scipys(signal.oaconvolve),
    }
    if cv2 and image.ndim == 2:
        out = np.empty_like(image)
        rivals["OpenCV"] = lambda: cv2.filter2D(
            image, -1, kernel, dst=out, borderType=cv2.BORDER_CONSTANT
        )
    ours = {"prepared": lambda: blur(image[None, None])[0, 0]}
    flops = image.size * min(2 * kernel.size, 5 * math.log2(image.size))
    return Contest(f"{name}, {dtype}", ours, rivals, flops, 2 * image.nbytes)


def main():
    args = make_parser(__doc__, BLURS, rounds=3, seconds=0.1).parse_args()
    if cv2:
        cv2.setNumThreads(cg.get_num_threads())
    if torch:
        torch.set_num_threads(cg.get_num_threads())
    dtypes = ("float64", "float32")
    compete(args, (contest(name, dtype, args.shrink) for dtype in dtypes for name in args.names))


if __name__ == "__main__":
    main()
