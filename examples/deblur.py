"""Undo camera shake: learn the blur from a calibration patch, then recover the photograph.

The solver sees the blurred, noisy photograph and the sharp version of one small patch of it, as
if a printed target had been in the scene. It never sees the kernel, only a bound on its size.
Blurring is linear in the kernel and in the image, so both stages are gradient descent on the same
squared error: the first by `conv_grad_weight`, the second by `conv_grad_input`.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from skimage import data

import convgrad as cg

KERNEL = 17  # The side of the square that holds the blur.
MARGIN = KERNEL // 2
NOISE = 0.01
PATCH_TOP, PATCH_LEFT, PATCH = 330, 120, 96


def shaky_kernel(rng):
    """The trace of a point of light while the camera drifts."""
    heading = np.cumsum(rng.normal(0, 0.13, 600))
    path = np.cumsum([np.sin(heading), np.cos(heading)], axis=1)
    path -= (path.max(axis=1, keepdims=True) + path.min(axis=1, keepdims=True)) / 2
    path = path * (MARGIN - 1) / np.abs(path).max() + MARGIN
    # Each moment's light is shared among the nearest pixels.
    rows, columns = np.maximum(0, 1 - np.abs(path[..., None] - np.arange(KERNEL)))
    kernel = rows.T @ columns
    return (kernel / kernel.sum()).astype(np.float32)[None, None]


def descend(start, gradient, rate, steps, low, high):
    """Gradient descent with Nesterov's momentum, keeping values between `low` and `high`."""
    current = ahead = start
    for step in range(steps):
        previous, current = current, np.clip(ahead - rate * gradient(ahead), low, high)
        ahead = current + step / (step + 3) * (current - previous)
    return current


def recover_kernel(sharp, blurred, steps):
    # The mean brightness says little about the kernel but would force tiny steps.
    mean = sharp.mean(axis=(2, 3), keepdims=True)
    sharp, blurred = sharp - mean, blurred - mean
    shape = (1, 1, KERNEL, KERNEL)

    def gradient(kernel, target=blurred):
        return cg.conv_grad_weight(cg.conv(sharp, kernel) - target, sharp, shape)

    # The safe step is one over the largest curvature, which power iteration finds.
    direction = np.ones(shape, np.float32)
    for _ in range(10):
        direction = gradient(direction / np.linalg.norm(direction), target=0)
    rate = 1 / float(np.linalg.norm(direction))
    kernel = descend(np.zeros(shape, np.float32), gradient, rate, steps, 0, 1)
    return kernel / kernel.sum()


def recover_image(blurred, kernel, steps, smoothing=0.001, softness=0.02):
    # A total-variation penalty keeps the noise down. Its differences are a convolution too.
    differences = np.array([[[[-1, 1], [0, 0]]], [[[-1, 0], [1, 0]]]], np.float32)

    def gradient(image):
        residual = cg.conv(image, kernel) - blurred
        slopes = cg.conv(image, differences)
        slopes *= smoothing / np.sqrt(np.square(slopes).sum(axis=1, keepdims=True) + softness**2)
        fit = cg.conv_grad_input(residual, kernel, image.shape)
        return fit + cg.conv_grad_input(slopes, differences, image.shape)

    # Light from beyond the frame is blurred into it, so the unknown image is larger.
    start = np.pad(blurred, [(0, 0), (0, 0), (MARGIN, MARGIN), (MARGIN, MARGIN)], mode="edge")
    return descend(start, gradient, 1 / (1 + 8 * smoothing / softness), steps, 0, 1)


def crop(image):
    return image[..., MARGIN:-MARGIN, MARGIN:-MARGIN]


def psnr(image, truth):
    return -10 * np.log10(np.mean(np.square(image - truth)))


def save_picture(path, panels):
    figure = Figure(figsize=(13.5, 4.9), layout="constrained")
    all_axes = figure.subplots(1, len(panels))
    for axes, (title, image, kernel, label) in zip(all_axes, panels, strict=True):
        axes.imshow(np.clip(image[:, 0].transpose(1, 2, 0), 0, 1))
        axes.set_title(title)
        axes.set_axis_off()
        if kernel is not None:
            inset = axes.inset_axes((0.75, 0.02, 0.23, 0.23), xticks=[], yticks=[])
            inset.imshow(kernel[0, 0], cmap="magma")
            inset.set_title(label, color="white", size=9, pad=3)
    corner = (PATCH_LEFT - MARGIN, PATCH_TOP - MARGIN)
    all_axes[0].add_patch(Rectangle(corner, PATCH, PATCH, fill=False, color="cyan"))
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("out/deblur.png"))
    parser.add_argument("--seed", type=int, default=0, help="picks the shake and the noise")
    parser.add_argument("--kernel-steps", type=int, default=400)
    parser.add_argument("--image-steps", type=int, default=60)
    args = parser.parse_args()

    # The three colours share one blur, so they form a batch of one-channel images.
    photo = np.ascontiguousarray(data.astronaut().transpose(2, 0, 1)[:, None] / np.float32(255))
    rng = np.random.default_rng(args.seed)
    true_kernel = shaky_kernel(rng)
    blurred = cg.conv(photo, true_kernel)
    blurred += NOISE * rng.standard_normal(blurred.shape, np.float32)
    print(f"Blurred a 512x512 photograph with an unknown shake and {NOISE:.0%} noise.")
    print(f"Known to the solver: that image, and one sharp {PATCH}x{PATCH} patch of the scene.")

    start = time.perf_counter()
    patch = photo[..., PATCH_TOP:, PATCH_LEFT:][..., :PATCH, :PATCH]
    seen = blurred[..., PATCH_TOP:, PATCH_LEFT:][..., : PATCH - 2 * MARGIN, : PATCH - 2 * MARGIN]
    kernel = recover_kernel(patch, seen, args.kernel_steps)
    error = np.linalg.norm(kernel - true_kernel) / np.linalg.norm(true_kernel)
    seconds = time.perf_counter() - start
    print(f"Kernel: {error:.1%} error after {args.kernel_steps} steps ({seconds:.1f} s)")

    start = time.perf_counter()
    restored = crop(recover_image(blurred, kernel, args.image_steps))
    seconds = time.perf_counter() - start
    before, after = psnr(blurred, crop(photo)), psnr(restored, crop(photo))
    print(
        f"Image: PSNR from {before:.1f} dB to {after:.1f} dB "
        f"after {args.image_steps} steps ({seconds:.1f} s)"
    )

    panels = [
        ("Original, with the calibration patch", crop(photo), None, ""),
        (f"Blurred and noisy: {before:.1f} dB", blurred, true_kernel, "true kernel"),
        (f"Recovered: {after:.1f} dB", restored, kernel, "learned kernel"),
    ]
    save_picture(args.output, panels)
    print(f"Saved {args.output}")


if __name__ == "__main__":
    main()
