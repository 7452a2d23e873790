"""Time the suite's steps beside another checkout of convgrad, to see what a change has cost.

Each side runs in its own process, and they take turns. A ratio over 1 means this one is faster.
Run: python benchmarks/against_checkout.py --other PATH [LAYER ...]
"""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

from common import make_parser, report, shrunk

from convgrad.bench.operands import LAYOUTS, axis_letters
from convgrad.bench.reader import suite
from convgrad.bench.table import duration

HERE = Path(__file__).parents[1]

# It uses only the public functions, so that any release can run it.
SIDE = """
import json, sys, time
import numpy as np
import convgrad as cg

# On one thread, the process's own time is steadier than the wall's.
clock = time.process_time if cg.get_num_threads() == 1 else time.perf_counter
for line in sys.stdin:
    request = json.loads(line)
    if isinstance(request, list):
        shapes, dtype, options = request
        rng = np.random.default_rng(0)
        x, weight, grad = (np.resize(rng.standard_normal(65521, dtype), s) for s in shapes)
        request = 0
    time.sleep(0.01)
    times, end = [], time.perf_counter() + request
    while len(times) < 2 or time.perf_counter() < end:
        start = clock()
        cg.conv(x, weight, **options)
        middle = clock()
        cg.conv_backward(grad, x, weight, wrt=("input", "weight"), **options)
        times.append((middle - start, clock() - middle))
    print(json.dumps(np.min(times, axis=0).tolist()), flush=True)
"""


def start(checkout):
    environment = os.environ | {"PYTHONPATH": str(Path(checkout).resolve() / "src")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", SIDE], env=environment, text=True, **pipes)


def ask(side, request):
    print(json.dumps(request), file=side.stdin, flush=True)
    return json.loads(side.stdout.readline())


def description(layer, layout, shrink):
    shapes = layer.input_shape, layer.weight_shape, layer.output_shape
    x, weight, y = map(list, shapes)
    x[0] = y[0] = shrunk(layer.batch, shrink)
    if layout == "last":
        x, weight, y = [x[0], *x[2:], x[1]], [*weight[2:], *weight[1::-1]], [y[0], *y[2:], y[1]]
    options = {key: getattr(layer, key) for key in ("stride", "padding", "dilation", "groups")}
    return [[x, weight, y], layer.dtype, options | {"layout": axis_letters(layer.rank, layout)[0]}]


def main():
    layers = {layer.name: layer for layer in suite()}
    parser = make_parser(__doc__, layers, rounds=5, seconds=0.1)
    parser.add_argument("--other", required=True, type=Path, help="the other checkout's root")
    args = parser.parse_args()
    if not (args.other / "src" / "convgrad").is_dir():
        parser.error(f"{args.other} has no src/convgrad")
    rows, ratios = [], []
    with start(args.other) as other, start(HERE) as this:
        for name in args.names:
            row = {"layer": name}
            for layout in LAYOUTS:
                for side in (other, this):
                    ask(side, description(layers[name], layout, args.shrink))
                turns = [[ask(s, args.seconds) for s in (other, this)] for _ in range(args.rounds)]
                theirs, ours = ([min(t[k][p] for t in turns) for p in (0, 1)] for k in (0, 1))
                ratios.append(sum(theirs) / sum(ours))
                row[f"channels {layout}"] = duration(sum(ours))
                parts = (f"{a / b:.2f}" for a, b in zip(theirs, ours, strict=True))
                row[f"{layout}: step (forward, backward)"] = (
                    f"{ratios[-1]:.2f} ({', '.join(parts)})"
                )
            rows.append(row)
    mean = statistics.geometric_mean(ratios)
    report(args, rows, f"Lowest {min(ratios):.2f}. Geometric mean: {mean:.2f}")


if __name__ == "__main__":
    main()
