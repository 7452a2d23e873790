"""Fit a microscope's blur kernel to a Zarr volume that is larger than the workers' memory."""

import argparse
import tempfile
import time
from pathlib import Path

import dask.array as da
import dask_cluster
import numpy as np
from dask.utils import format_bytes

import convgrad as cg


def true_kernel():
    """A Gaussian that is longer along the optical axis, and tilted."""
    z, y, x = np.mgrid[-2:3, -2:3, -2:3]
    kernel = np.exp(-(z**2) / 4 - y**2 / 1.5 - (x - 0.4 * z) ** 2 / 1.5)
    return (kernel / kernel.sum()).astype(np.float32)[None, None]


def write_volumes(folder, shape, chunks):
    """Write a volume of scattered beads and its blurred image, a chunk at a time."""
    noise = da.random.default_rng(0).random((1, 1, *shape), np.float32, chunks=(1, 1, *chunks))
    (noise < 1e-3).astype(np.float32).to_zarr(f"{folder}/sharp.zarr")
    sharp = da.from_zarr(f"{folder}/sharp.zarr")
    cg.conv(sharp, true_kernel(), padding="same").to_zarr(f"{folder}/blurred.zarr")
    return sharp, da.from_zarr(f"{folder}/blurred.zarr")


def fit(sharp, blurred, shape, steps):
    """Yield kernels that minimise |conv(sharp, kernel) - blurred|, by conjugate gradients.

    Each step streams through the volume once, and only a kernel comes back from the cluster.
    """

    def correlate(volume):
        return cg.conv_grad_weight(volume, sharp, shape, padding="same").compute()

    kernel = np.zeros(shape, np.float32)
    residual = direction = correlate(blurred)
    for _ in range(steps):
        curved = correlate(cg.conv(sharp, direction, padding="same"))
        size = np.vdot(residual, residual)
        step = size / np.vdot(direction, curved)
        kernel, residual = kernel + step * direction, residual - step * curved
        direction = residual + np.vdot(residual, residual) / size * direction
        yield kernel


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    dask_cluster.add_options(parser, memory_limit="480MiB")
    parser.add_argument("--shape", type=int, nargs=3, default=(4096, 256, 256))
    parser.add_argument("--chunks", type=int, nargs=3, default=(64, 128, 256))
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="for scratch files that every worker can reach")
    args = parser.parse_args()
    if args.scheduler and not args.folder:
        parser.error("--scheduler needs --folder, a folder that the workers share with this script")

    truth, parent = true_kernel(), args.folder and args.folder.resolve()
    with tempfile.TemporaryDirectory(dir=parent) as folder, dask_cluster.connect(args) as client:
        sharp, blurred = write_volumes(folder, args.shape, args.chunks)
        workers = client.scheduler_info(n_workers=-1)["workers"].values()
        memory = sum(worker["memory_limit"] or 0 for worker in workers)
        print(
            f"Two volumes of {format_bytes(sharp.nbytes)} in {sharp.npartitions} chunks each; "
            f"the workers have {format_bytes(memory)} in all."
        )
        start = time.perf_counter()
        for step, kernel in enumerate(fit(sharp, blurred, truth.shape, args.steps), 1):
            error = np.linalg.norm(kernel - truth) / np.linalg.norm(truth)
            print(f"Step {step}: kernel error {error:.1e} ({time.perf_counter() - start:.1f} s)")


if __name__ == "__main__":
    main()
