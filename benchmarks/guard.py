"""Time what it costs to keep Winograd and FFT from changing an answer.

  cost    a step beside a checkout that has no guard (--other), on Gaussian and --trained data
  local   a little bad data, over the time of clean data
  worst   the worst data, over the faster of the direct sum and the same call in float64
  volume  a kernel larger than its volume, beside scipy.signal.fftconvolve

A step is the forward pass and both gradients. Sides take turns, and each keeps its best median.
Run: python benchmarks/guard.py [--other PATH] [--trained FOLDER [--download]] [NAME ...]
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from common import make_parser, report, shrunk, turn
from scipy.signal import fftconvolve

import convgrad as cg
from convgrad.bench.reader import suite
from convgrad.bench.table import duration, mebibytes, times

HERE = Path(__file__).parents[1]
LAYERS = {layer.name: layer for layer in suite()}
FAMILIES = {
    "3x3": [name for name, layer in LAYERS.items() if layer.family == "3x3"],
    "FFT": ["replk-dw", "f64-blur", "reverb"],
}
SPOILED = ("resnet-56", "resnet-14", "replk-dw", "reverb")

# Each checkout runs this in a process of its own.
SIDE = """
import json, sys
import numpy as np
from guard import step, timed

for line in sys.stdin:
    path, options, seconds = json.loads(line)
    with np.load(path) as saved:
        x, w, g = (saved[key] for key in "xwg")
    print(timed(lambda: step(x, w, g, **options), seconds), flush=True)
"""


def timed(function, seconds):
    # On one thread, the process's own time is steadier than the wall's.
    clock = time.process_time if cg.get_num_threads() == 1 else time.perf_counter
    function()
    return turn(function, seconds, clock)


def in_turns(functions, args):
    turns = [[timed(function, args.seconds) for function in functions] for _ in range(args.rounds)]
    return np.min(turns, axis=0)


def forward(x, w, g, **options):
    cg.conv(x, w, **options)


def step(x, w, g, **options):
    cg.conv(x, w, **options)
    cg.conv_backward(g, x, w, wrt=("input", "weight"), **options)


def gaussian(name, shrink):
    """Return a layer's x, w and g, and its options."""
    layer, rng = LAYERS[name], np.random.default_rng(0)
    batch = shrunk(layer.batch, shrink)
    shapes = (batch, *layer.input_shape[1:]), layer.weight_shape, (batch, *layer.output_shape[1:])
    options = {key: getattr(layer, key) for key in ("stride", "padding", "dilation", "groups")}
    return [rng.standard_normal(shape, layer.dtype) for shape in shapes], options


def chosen(x, w, options):
    return cg.explain(x.shape, w.shape, x.dtype, **options).forward.algorithm


def start(checkout):
    folders = Path(checkout).resolve() / "src", HERE / "benchmarks"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", SIDE], env=environment, text=True, **pipes)


def ask(side, *request):
    print(json.dumps(request), file=side.stdin, flush=True)
    return float(side.stdout.readline())


def saved_layers(args, folder):
    """Yield each layer's family, file and options."""
    for family, names in FAMILIES.items():
        for name in filter(args.layers.__contains__, names):
            (x, w, g), options = gaussian(name, args.shrink)
            np.savez(folder / name, x=x, w=w, g=g)
            yield f"{family}, Gaussian", folder / f"{name}.npz", options
    for path in sorted(args.trained.glob("*.npz")) if args.trained else ():
        mode = "evaluation" if path.name.startswith("e") else "training"
        yield f"ResNet-50, {mode}", path, {"padding": 1}


def cost(args):
    if not args.other:
        return ["Its cost on good data needs --other."]
    rows, ratios = [], {}
    with start(args.other) as other, start(HERE) as this, tempfile.TemporaryDirectory() as folder:
        for family, path, options in saved_layers(args, Path(folder)):
            request = str(path), options, args.seconds
            turns = [[ask(side, *request) for side in (other, this)] for _ in range(args.rounds)]
            theirs, ours = np.min(turns, axis=0)
            ratios.setdefault(family, []).append(ours / theirs)
            with np.load(path) as saved:
                algorithm = chosen(saved["x"], saved["w"], options)
            row = {"data": family, "layer": path.stem, "algorithm": algorithm}
            row |= {"other": duration(theirs), "this": duration(ours)}
            rows.append(row | {"this over other": times(ours / theirs)})
    means = [
        {"data": family, "layers": str(len(of))}
        | {"geometric mean": times(statistics.geometric_mean(of)), "highest": times(max(of))}
        for family, of in ratios.items()
    ]
    return ["A step's time over that without the guard:", *[rows] * args.each, means]


def a_few(value, array):
    array.flat[np.random.default_rng(1).integers(array.size, size=4)] = value


def masked(value, array):
    """The middle third of each spatial axis, in every example and channel."""
    array[(..., *(slice(size // 3, 2 * size // 3) for size in array.shape[2:]))] = value


def thinned(array):
    """As a gradient is after max pooling and a ReLU."""
    array *= np.random.default_rng(1).random(array.shape) < 1 / 8


def whole(array):
    array[...] = np.round(20 * array)


def star_field(array):
    array[...] = np.exp(5 * array)


def steep_decay(array):
    """Thirty orders of magnitude, which keeps products clear of slow denormals."""
    array *= np.logspace(15, -15, array.shape[-1], dtype=array.dtype)


def outlier_in_every_tile(array):
    array[(slice(None), 0, *[slice(None, None, 4)] * (array.ndim - 2))] = 1e12


def bell(weight):
    """A point spread function, whose tails hide the stars that a transform still sees."""
    axes = np.meshgrid(*(np.linspace(-1, 1, taps) for taps in weight.shape[2:]), indexing="ij")
    weight[...] = abs(weight) * np.exp(-8 * sum(axis**2 for axis in axes))


# What is done to x and to g, and then to w.
LOCAL = {
    "4 NaN": (partial(a_few, np.nan), None),
    "4 outliers": (partial(a_few, 1e12), None),
    "seven zeros in eight": (thinned, None),
    "region of zeros": (partial(masked, 0), None),
    "region of NaN": (partial(masked, np.nan), None),
    "region of 1e20": (partial(masked, 1e20), None),
}
WORST = {
    "whole numbers": (whole, whole),
    "star field": (star_field, bell),
    "steep decay": (steep_decay, None),
    "an outlier in every tile": (outlier_in_every_tile, None),
    "all NaN": (lambda array: array.fill(np.nan), None),
}


def spoil(clean, data, weight):
    x, w, g = (array.copy() for array in clean)
    data(x)
    data(g)
    if weight:
        weight(w)
    return x, w, g


def bad_data(args, kinds, rivals):
    """Time each kind of data over the fastest of the calls that `rivals` lists."""
    rows, highest = [], 0.0
    for name in filter(args.layers.__contains__, SPOILED):
        clean, options = gaussian(name, args.shrink)
        for kind, changes in kinds.items():
            bad = spoil(clean, *changes)
            row = {"layer": name, "algorithm": chosen(*clean[:2], options), "data": kind}
            for function in (forward, step):
                calls = {"": (bad, "auto")} | rivals(clean, bad)
                functions = [
                    partial(function, *arrays, algorithm=algorithm, **options)
                    for arrays, algorithm in calls.values()
                ]
                seconds = dict(zip(calls, in_turns(functions, args), strict=True))
                ours = seconds.pop("")
                rival = min(seconds, key=seconds.get)
                highest = max(highest, ours / seconds[rival])
                row[function.__name__] = f"{times(ours / seconds[rival])} {rival}"
            rows.append(row)
    return [rows, f"Highest: {times(highest)}."] if rows else ["No layer of these is timed."]


def local(args):
    table = bad_data(args, LOCAL, lambda clean, bad: {"clean": (clean, "auto")})
    return ["A little bad data in both x and the output gradient, beside clean data:", *table]


def worst(args):
    def rivals(clean, bad):
        return {"direct": (bad, "direct"), "float64": ([a.astype(float) for a in bad], "auto")}

    title = "The worst data, beside the faster of direct sums and the same call in float64:"
    return [title, *bad_data(args, WORST, rivals)]


def volume(args):
    rng, rows = np.random.default_rng(0), []
    size = shrunk(64, args.shrink)
    kernel = [shrunk(taps, args.shrink) | 1 for taps in (63, 101, 101)]
    for dtype in ("float32", "float64"):
        x, w = rng.standard_normal((size,) * 3, dtype), rng.standard_normal(kernel, dtype)
        ours = partial(cg.conv, x[None, None], w[None, None], padding="same")
        theirs = partial(fftconvolve, x, np.flip(w).copy(), "same")
        plan = cg.explain((1, 1, *x.shape), (1, 1, *kernel), dtype, padding="same").forward
        row = {"type": dtype, "algorithm": plan.algorithm}
        row["scratch, MiB"] = mebibytes(plan.scratch_bytes)
        row["difference"] = f"{np.linalg.norm(ours() - theirs()) / np.linalg.norm(theirs()):.0e}"
        seconds = in_turns([ours, theirs], args)
        row |= {"convgrad": duration(seconds[0]), "SciPy": duration(seconds[1])}
        rows.append(row | {"speed-up": times(seconds[1] / seconds[0])})
    return [f"A volume of {size}³ with a kernel of {'x'.join(map(str, kernel))}:", rows]


def main():
    parts = {part.__name__: part for part in (cost, local, worst, volume)}
    layers = [name for names in FAMILIES.values() for name in names]
    parser = make_parser(__doc__, parts, rounds=3, seconds=0.1)
    add = parser.add_argument
    add("--other", type=Path, help="the root of a checkout that has no guard")
    add("--trained", type=Path, metavar="FOLDER", help="holds .npz files of x, w and g")
    add("--download", action="store_true", help="first fill that folder; needs huggingface_hub")
    add("--each", action="store_true", help="show the cost for each layer")
    add("--layer", action="append", choices=layers, dest="layers", help="only these layers")
    args = parser.parse_args()
    args.layers = args.layers or layers
    if args.other and not (args.other / "src" / "convgrad").is_dir():
        parser.error(f"{args.other} has no src/convgrad")
    if args.download:
        if not args.trained:
            parser.error("--download needs --trained FOLDER")
        from trained_layers import save

        save(args.trained)
    if args.trained and not any(args.trained.glob("*.npz")):
        parser.error(f"{args.trained} has no .npz files; --download makes them")
    report(args, *(part for name in args.names for part in parts[name](args)))


if __name__ == "__main__":
    main()
