"""Stencils in `jax.lax.scan` under `jit`, beside shifted adds and JAX's own convolution.

A Laplacian is a constant, whose zeros the shifted adds leave out, on a periodic grid. A learned
stencil has a border of zeros, and is differentiated under `vmap(grad(...))`.
Run: python benchmarks/jax_stencil.py [NAME ...]
"""

import math
import os
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from common import Contest, compete, make_parser, shrunk
from jax import lax

import convgrad as cg

# name: grid, time steps, type
LAPLACIANS = {
    "5-point, 128², float64": ((128, 128), 100, "float64"),
    "5-point, 512², float64": ((512, 512), 20, "float64"),
    "5-point, 512², float32": ((512, 512), 20, "float32"),
    "5-point, 2048², float32": ((2048, 2048), 10, "float32"),
    "7-point, 32³, float64": ((32, 32, 32), 50, "float64"),
    "7-point, 128³, float64": ((128, 128, 128), 10, "float64"),
    "7-point, 128³, float32": ((128, 128, 128), 10, "float32"),
}
# name: trajectories, fields, grid, stencil width, time steps; in float64
LEARNED = {
    "learned 9, 4096": (16, 1, (4096,), 9, 20),
    "learned 3x3, 128²": (8, 1, (128, 128), 3, 10),
    "learned 5x5, 2 fields, 64²": (8, 2, (64, 64), 5, 10),
    "learned 3x3x3, 24³": (4, 1, (24, 24, 24), 3, 5),
}


def ours(u, stencil, periodic):
    return cg.conv(u, stencil, padding="same", padding_mode="circular" if periodic else "zeros")


def padded(u, stencil, periodic):
    widths = [(0, 0)] * 2 + [(k // 2, k // 2) for k in stencil.shape[2:]]
    return jnp.pad(u, widths, "wrap" if periodic else "constant")


def xla(u, stencil, periodic):
    rank = u.ndim - 2
    space = "DHW"[-rank:]
    letters = (f"N{space}C", f"{space}IO", f"N{space}C")  # XLA's quicker layout
    u, padding = (padded(u, stencil, periodic), "VALID") if periodic else (u, "SAME")
    x, weight = jnp.moveaxis(u, 1, -1), jnp.moveaxis(stencil, (0, 1), (-1, -2))
    y = lax.conv_general_dilated(x, weight, (1,) * rank, padding, dimension_numbers=letters)
    return jnp.moveaxis(y, -1, 1)


def shifted_adds(shifted, stencil):
    """The sum over taps, where `shifted(field, tap)` is what a tap reads."""
    fields = [0] * len(stencil)
    for output, field, *tap in np.ndindex(stencil.shape):
        value = stencil[output, field, *tap]
        if isinstance(value, jax.Array) or value != 0:
            fields[output] += value * shifted(field, np.array(tap))
    return jnp.stack(fields, 1)


def rolls(u, stencil):
    centre, axes = np.array(stencil.shape[2:]) // 2, tuple(range(1, u.ndim - 1))

    def shifted(field, tap):
        moved = u[:, field]
        for axis, shift in zip(axes, (centre - tap).tolist(), strict=True):
            moved = jnp.roll(moved, shift, axis) if shift else moved
        return moved

    return shifted_adds(shifted, stencil)


def slices(u, stencil, periodic):
    wide = padded(u, stencil, periodic)
    return shifted_adds(
        lambda field, tap: wide[:, field, *map(slice, tap, tap + u.shape[2:])], stencil
    )


def evolve(conv, steps, stencil, start):
    return lax.scan(lambda u, _: (u + 0.01 * conv(u, stencil), None), start, length=steps)[0]


def contest(name, build, arrays, flops, traffic, periodic):
    def way(conv):
        function = jax.jit(build(conv))
        return lambda: function(*arrays).block_until_ready()

    mine, sliced, own = (way(partial(conv, periodic=periodic)) for conv in (ours, slices, xla))
    rivals = {"slices": sliced, "lax.conv": own} | ({"jnp.roll": way(rolls)} if periodic else {})
    return Contest(name, {"ours": mine}, rivals, flops, traffic)


def laplacian(name, shrink):
    grid, steps, dtype = LAPLACIANS[name]
    rank, steps = len(grid), shrunk(steps, shrink)
    distance = abs(np.indices([3] * rank) - 1).sum(0)
    stencil = np.select([distance == 0, distance == 1], [-2 * rank, 1]).astype(dtype)[None, None]
    start = jnp.asarray(np.random.default_rng(0).standard_normal((1, 1, *grid), dtype))
    flops, traffic = steps * 2 * (2 * rank + 1) * start.size, steps * 2 * start.nbytes
    return contest(
        name,
        lambda conv: partial(evolve, conv, steps, stencil),
        [start],
        flops,
        traffic,
        periodic=True,
    )


def learned(name, shrink):
    trajectories, fields, grid, width, steps = LEARNED[name]
    rng = np.random.default_rng(0)
    stencil = jnp.asarray(rng.standard_normal((fields, fields, *[width] * len(grid))))
    starts = jnp.asarray(rng.standard_normal((shrunk(trajectories, shrink), 1, fields, *grid)))

    def gradients(conv):
        """Of each trajectory's final energy, with respect to the stencil."""
        gradient = jax.grad(lambda stencil, u: (evolve(conv, steps, stencil, u) ** 2).mean())
        return jax.vmap(gradient, (None, 0))

    flops = steps * 3 * 2 * len(starts) * math.prod(grid) * stencil.size
    return contest(
        name, gradients, [stencil, starts], flops, steps * 5 * starts.nbytes, periodic=False
    )


def main():
    args = make_parser(__doc__, LAPLACIANS | LEARNED, rounds=3, seconds=0.1).parse_args()
    os.environ["PJRT_NPROC"] = str(cg.get_num_threads())
    jax.config.update("jax_enable_x64", True)
    compete(args, ((learned if n in LEARNED else laplacian)(n, args.shrink) for n in args.names))


if __name__ == "__main__":
    main()
