"""Whole models in PyTorch: training steps, and inference at a batch of one.

Models from torchvision and Transformers are skipped where those are not installed. Inductor needs
a C++ compiler, and some minutes for each model the first time.
"""

import copy
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
from common import make_parser, report, rival, shrunk, turn
from networks import MODELS, OTHERS

EAGER = ("eager", "eager, last")
WAYS = {
    "training": (*EAGER, "Inductor", "enable()", "enable(), last", "compiled"),
    "inference": (*EAGER, "Inductor", "ONNX Runtime", "enable()", "enable(), last", "compiled"),
}
WEIGHED = ("eager", "enable()", "compiled")
STEPS = 10


def build(name, mode, shrink):
    torch.manual_seed(0)
    builder, batch, shape = OTHERS.get(name) or MODELS[name]
    model, batch = builder(), max(shrunk(batch, shrink), 2) if mode == "training" else 1
    if len(shape) == 3:
        shape = (3, *[max(shape[1] // shrink, 32)] * 2)
    x = torch.randn(batch, *shape)
    if model and mode == "inference":
        # Statistics that fit the data, as in a trained model. Otherwise the values fade away.
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
        with torch.no_grad():
            model.train()(torch.randn(4, *shape))
    return model and model.train(mode == "training"), x


def onnx_session(model, x):
    if not (runtime := rival("onnxruntime")):
        return None
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (x,), path := f"{folder}/model.onnx", dynamo=True, verbose=False)
        session = runtime.InferenceSession(path, options)
    feed = {session.get_inputs()[0].name: x.numpy()}
    return lambda: [torch.from_numpy(session.run(None, feed)[0])]


def within(way, function, *arguments):
    """A user switches the kernels once, so that is no part of a step."""
    if not way.startswith("enable()"):
        return function(*arguments)
    from convgrad.torch import enabled

    with enabled():
        return function(*arguments)


def runner(model, x, way, copies=True):
    """A function that runs the model once. It gives the output, and in training the gradients."""
    if way == "ONNX Runtime":
        return onnx_session(model, x)
    model = copy.deepcopy(model) if copies else model
    if x.ndim == 4 and way.endswith(("last", "Inductor")):
        model, x = (each.to(memory_format=torch.channels_last) for each in (model, x))
    elif way.endswith("last"):
        return None
    call = model
    if way == "compiled":
        call = torch.compile(model, backend="convgrad")
    elif way == "Inductor":
        call = torch.compile(model, options={"freezing": not model.training})
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    def step():
        optimizer.zero_grad()
        y = call(x)
        (y - 1).square().mean().backward()
        optimizer.step()
        return [y.detach(), *(p.grad for p in model.parameters() if p.grad is not None)]

    def infer():
        with torch.no_grad():
            return [call(x)]

    return step if model.training else infer


def first_results(run):
    torch.manual_seed(1)
    y, *gradients = run()
    return [y, torch.cat([g.flatten() for g in gradients])] if gradients else [y]


def distance(ours, theirs):
    return float((ours - theirs).double().norm() / theirs.double().norm())


def check(name, runs):
    """The gradients' limit is wider, because rounding flips a few ReLUs in any library."""
    expected = first_results(runs["eager"])
    for way, run in runs.items():
        if way != "eager":
            found = within(way, first_results, run)
            if way == "Inductor" and len(found) > 1:  # It draws other random numbers.
                continue
            for ours, theirs, limit in zip(found, expected, (1e-3, 1e-1), strict=False):
                if not (error := distance(ours, theirs)) < limit:
                    raise SystemExit(f"{name}: {way} is {error:.1e} from eager PyTorch")


def drift(model, x):
    """How far the weights' changes end up from eager PyTorch's, after some steps."""

    def changes(way, dtype=torch.float32):
        own = copy.deepcopy(model).to(dtype)
        if not (step := runner(own, x.to(dtype), way, copies=False)):
            return None
        torch.manual_seed(1)
        for _ in range(STEPS):
            step()
        pairs = zip(own.parameters(), model.parameters(), strict=True)
        return torch.cat([(new - old).detach().flatten() for new, old in pairs])

    eager, other = changes("eager"), changes("eager, last")
    if other is None:  # There is no other layout, so take PyTorch's other kernels.
        with torch.backends.mkldnn.flags(enabled=False):
            other = changes("eager")
    ours = changes("compiled")
    return {"drift": f"{distance(ours, eager):.0e}", "eager's own": f"{distance(other, eager):.0e}"}


def alone(args, name, mode, way):
    """In a new process: the seconds until the first call is done, and the peak memory in MiB."""
    flags = [name, "--shrink", str(args.shrink), "--modes", mode, "--alone", way]
    done = subprocess.run([sys.executable, __file__, *flags], check=True, stdout=subprocess.PIPE)
    return json.loads(done.stdout.splitlines()[-1])


def be_alone(args):
    model, x = build(args.names[0], args.modes[0], args.shrink)
    start = time.perf_counter()
    within(args.alone, run := runner(model, x, args.alone, copies=False))
    seconds = time.perf_counter() - start
    for _ in range(3):
        within(args.alone, run)
    # `getrusage` would count the parent's peak too.
    peak = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    print(json.dumps([seconds, int(peak) >> 10]))


def measure(args, name, mode):
    from convgrad.bench.table import duration, times

    torch.compiler.reset()
    model, x = build(name, mode, args.shrink)
    if model is None:
        return None
    runs = {way: runner(model, x, way) for way in WAYS[mode] if way not in args.skip}
    runs = {way: run for way, run in runs.items() if run}
    check(name, runs)
    rounds = [
        [within(way, turn, run, args.seconds) for way, run in runs.items()]
        for _ in range(args.rounds)
    ]
    best = dict(zip(runs, map(min, zip(*rounds, strict=True)), strict=True))
    rivals = min(t for way, t in best.items() if not way.startswith(("enable", "compiled")))
    ratio = rivals / best["compiled"]
    # In each layout that a user may have: the worse of the two.
    pairs = [(way, way.replace("eager", "enable()")) for way in EAGER]
    enabled = min((best[a] / best[b] for a, b in pairs if a in best and b in best), default=None)
    row = {"model": name, "input": " x ".join(map(str, x.shape))}
    row |= {way: duration(best[way]) if way in best else "-" for way in WAYS[mode]}
    row |= {"ratio": times(ratio), "enable() ratio": times(enabled)}
    costs = {"model": name}
    if "memory" not in args.skip and os.path.exists("/proc/self/status"):
        ways = [*WEIGHED, "Inductor"] if mode == "training" else ["compiled", "Inductor"]
        found = {way: alone(args, name, mode, way) for way in ways if way in runs}
        if mode == "training":
            costs |= {f"{way}, MiB": str(found[way][1]) for way in WEIGHED if way in found}
        starts = {way: found[way][0] for way in ("Inductor", "compiled") if way in found}
        costs |= {f"{way}, first call": duration(seconds) for way, seconds in starts.items()}
    if "drift" not in args.skip and mode == "training":
        costs |= drift(model, x)
    return row, costs, (name, ratio)


def main():
    parser = make_parser(__doc__, MODELS | OTHERS, rounds=3, seconds=0.5)
    parser.set_defaults(names=list(MODELS))
    parser.add_argument("--others", action="store_true", help="the second set of models")
    parser.add_argument("--modes", nargs="+", choices=WAYS, default=list(WAYS))
    optional = [*WAYS["inference"][1:-1], "memory", "drift"]
    parser.add_argument("--skip", nargs="+", choices=optional, default=[], metavar="WHAT")
    parser.add_argument("--alone", help="used by the script itself, to weigh one way")
    args, parts = parser.parse_args(), []
    if args.alone:
        return be_alone(args)
    from convgrad.bench.report import standing

    names = OTHERS if args.others else args.names
    for mode in args.modes:
        if found := list(filter(None, (measure(args, name, mode) for name in names))):
            rows, costs, ratios = map(list, zip(*found, strict=True))
            parts += [f"{mode.capitalize()}:", rows, standing(ratios)]
            parts += [costs] * (len(costs[0]) > 1)
    report(args, *parts)


if __name__ == "__main__":
    main()
