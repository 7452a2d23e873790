"""A learned float64 stencil under `jit(vmap(grad(scan)))`, beside JAX's own convolution."""

import statistics
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from common import make_parser, shrunk, turn
from jax import lax

from convgrad.jax import conv_general_dilated

# name: trajectories, fields, grid, stencil width, time steps
PROBLEMS = {
    "1-D, 1 field, 4096, width 9": (16, 1, (4096,), 9, 20),
    "2-D, 1 field, 128², 3x3": (8, 1, (128, 128), 3, 10),
    "2-D, 2 fields, 64², 5x5": (8, 2, (64, 64), 5, 10),
    "3-D, 1 field, 24³, 3x3x3": (4, 1, (24, 24, 24), 3, 5),
}


def gradients(conv, rank, steps, channels_last):
    """Return the gradient of each trajectory's final energy with respect to the stencil."""
    space = "DHW"[-rank:]
    data, weight = (f"N{space}C", f"{space}IO") if channels_last else (f"NC{space}", f"OI{space}")

    def energy(stencil, start):
        def step(u, _):
            change = conv(u, stencil, (1,) * rank, "SAME", dimension_numbers=(data, weight, data))
            return u + 0.01 * change, None

        return (lax.scan(step, start[None], length=steps)[0] ** 2).mean()

    return jax.jit(jax.vmap(jax.grad(energy), (None, 0)))


def contestants(trajectories, fields, grid, width, steps):
    """Return ours and JAX's in one layout, then in the other."""
    rng, rank = np.random.default_rng(0), len(grid)
    stencil = jnp.asarray(rng.standard_normal((fields, fields, *[width] * rank)))
    starts = jnp.asarray(rng.standard_normal((trajectories, fields, *grid)))
    last = jnp.moveaxis(stencil, (0, 1), (-1, -2)), jnp.moveaxis(starts, 1, -1)
    return [
        (gradients(conv, rank, steps, channels_last), arrays)
        for channels_last, arrays in ((False, (stencil, starts)), (True, last))
        for conv in (conv_general_dilated, lax.conv_general_dilated)
    ]


def finish(function, arrays):
    return function(*arrays).block_until_ready()


def main():
    args = make_parser(__doc__, PROBLEMS, rounds=3, seconds=0.15).parse_args()
    jax.config.update("jax_enable_x64", True)
    print("| Problem | Ours, ms | JAX, ms | Ratio |")
    print("| --- | ---: | ---: | ---: |")
    ratios = []
    for name in args.names:
        trajectories, *problem = PROBLEMS[name]
        pairs = contestants(shrunk(trajectories, args.shrink), *problem)
        runs = [partial(finish, *pair) for pair in pairs]
        results = [np.asarray(run()) for run in runs]
        for ours, theirs in (results[:2], results[2:]):
            assert np.linalg.norm(ours - theirs) < 1e-12 * np.linalg.norm(theirs), name
        rounds = [[turn(run, args.seconds) for run in runs] for _ in range(args.rounds)]
        best = np.min(rounds, axis=0) * 1e3
        ours, theirs = min(best[::2]), min(best[1::2])
        ratios.append(theirs / ours)
        print(f"| {name} | {ours:.1f} | {theirs:.1f} | {ratios[-1]:.2f}x |", flush=True)
    print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.2f}x")


if __name__ == "__main__":
    main()
