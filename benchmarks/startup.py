"""Measure what a user waits for before steady state: import, first step, and call overhead.

Every figure comes from fresh processes. Run: python benchmarks/startup.py [LAYER ...]
"""

import argparse
import compileall
import os
import statistics
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from common import add_save, count, report

import convgrad
from convgrad.bench.reader import suite
from convgrad.bench.table import duration

IMPORT = """
import time
import numpy
start = time.perf_counter()
import convgrad
print(time.perf_counter() - start)
"""

# This imports nothing but the package, so modules that load on first use count in the step.
FIRST_STEP = """
import time
import numpy as np
import convgrad as cg
x, weight, grad = (np.ones(shape, {dtype!r}) for shape in {shapes})
start = time.perf_counter()
cg.conv(x, weight, **{options})
cg.conv_backward(grad, x, weight, wrt=("input", "weight"), **{options})
print(time.perf_counter() - start)
"""

# The arithmetic is next to nothing, so this is the time spent around the kernel.
REPEATED_CALL = """
import timeit
import numpy as np
import convgrad as cg
x = weight = np.ones((1, 1, 3, 3), "float32")
print(min(timeit.repeat(lambda: cg.conv(x, weight, padding=1), number=2000, repeat=7)) / 2000)
"""

JITTED_CALL = """
import timeit
import jax
import convgrad as cg
x, function = jax.numpy.ones((1, 1, 3, 3)), jax.jit(lambda x, weight: {})
print(min(timeit.repeat(lambda: function(x, x).block_until_ready(), number=2000, repeat=7)) / 2000)
"""


def run(program: str, cache: str) -> float:
    environment = os.environ | {"CONVGRAD_CACHE_DIR": cache}
    return float(subprocess.check_output([sys.executable, "-c", program], env=environment))


def first_steps(layer, rounds: int) -> dict[str, str]:
    program = FIRST_STEP.format(
        dtype=layer.dtype,
        shapes=(layer.input_shape, layer.weight_shape, layer.output_shape),
        options={key: getattr(layer, key) for key in ("stride", "padding", "dilation", "groups")},
    )
    with tempfile.TemporaryDirectory() as cache:
        empty = run(program, cache)
        warm = statistics.median(run(program, cache) for _ in range(rounds))
    return {"first step": layer.name, "empty cache": duration(empty), "warm cache": duration(warm)}


def main() -> None:
    layers = {layer.name: layer for layer in suite()}
    parser = argparse.ArgumentParser(description=__doc__)
    default = ["tiny", "resnet-28", "resnet-down", "squeeze-56", "mobilenet-dw", "f64-pde"]
    parser.add_argument("layers", nargs="*", default=default, help="names from the suite")
    parser.add_argument("--rounds", type=count, default=5, help="processes for each median")
    add_save(parser)
    args = parser.parse_args()
    if unknown := [name for name in args.layers if name not in layers]:
        parser.error(f"no layer named {unknown[0]!r}; `convgrad bench --list` shows them")

    # As pip does on installing. An editable install may be set never to keep bytecode.
    compileall.compile_dir(Path(convgrad.__file__).parent, quiet=1)
    with tempfile.TemporaryDirectory() as cache:
        seconds = statistics.median(run(IMPORT, cache) for _ in range(args.rounds))
        call, in_jax = run(REPEATED_CALL, cache), ""
        if find_spec("jax"):
            bodies = "cg.conv(x, weight, padding=1)", "x + weight"
            ours, least = (duration(run(JITTED_CALL.format(body), cache)) for body in bodies)
            in_jax = f" Under `jax.jit` it takes {ours}, where one addition takes {least}."
    report(
        args,
        f"`import convgrad` adds {duration(seconds)} to NumPy's import, "
        f"and a repeated minimal call takes {duration(call)}.{in_jax}",
        [first_steps(layers[name], args.rounds) for name in args.layers],
    )


if __name__ == "__main__":
    main()
