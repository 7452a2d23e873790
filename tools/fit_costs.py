"""Fit the prices of the CPU cost model to this machine, and say how well the planner would choose.

Every plausible offer for every pass of seeded random layers is timed. That takes two threads, as
one would not show what cores pay for sharing scratch. The prices that it prints replace one column
of src/convgrad/cpu/model/prices.py. Run it on a quiet machine after changing a kernel.
"""

import argparse
import random
import time
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares
from tqdm import tqdm

import convgrad as cg
from convgrad.bench.layer import Layer
from convgrad.bench.operands import LAYOUTS, axis_letters, make_operands, to_layout
from convgrad.bench.sweep import random_layers
from convgrad.cpu.conv import calls, passes
from convgrad.cpu.conv.frame import ForWeight
from convgrad.cpu.conv.planner import Survey
from convgrad.cpu.model.machine import Machine, this_machine
from convgrad.cpu.parts.problem import Ending
from convgrad.cpu.runtime.hosts import Runtime
from convgrad.cpu.runtime.plan import PackedWeight, Plan, outline
from convgrad.cpu.runtime.sizes import shown
from convgrad.geometry import Kind, Op, describe
from convgrad.jit import target

MOST_OFFERS, PLAUSIBLE, ROUNDS = 6, 1.8, 3
CYCLES_A_SECOND = 3e9  # the unit of the prices, whatever the real clock
PASSES = ("forward", "prepared", "input", "weight", "both")


class Trial(NamedTuple):
    layer: int
    contest: int  # the trials of one pass
    bill: dict[str, float]
    seconds: float


def network_layers(count, seed):
    """Layers as image networks have them, with the round sizes that a sweep seldom draws."""
    rng, layers = random.Random(seed), []
    while len(layers) < count:
        inputs = rng.choice((3, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 960))
        outputs, groups = rng.choice((inputs, inputs, 2 * inputs, 4 * inputs, 16, 96)), 1
        if inputs > 3 and rng.random() < 0.35:
            outputs, groups = inputs, inputs // rng.choice((1, 1, 1, 2, 4, 8))
        kernel, stride = rng.choice((1, 1, 3, 3, 3, 4, 5, 7)), rng.choice((1, 1, 2))
        batch, size = rng.choice((1, 1, 4, 8, 16, 32)), rng.choice((7, 8, 14, 28, 32, 56, 112))
        per_axis = [(n, n) for n in (size, kernel, stride, (kernel - 1) // 2, 1)]
        layer = Layer("", "", "float32", batch, inputs, outputs, *per_axis, groups)
        if 3e7 < layer.step_flops < 1e10 and layer.step_bytes < 2e8:
            layers.append(layer)
    return layers


def write(program, key):
    """Write one offer of one pass, whatever the planner thinks of it. Return all the choices."""
    layer, name, number = key
    call = calls.Call(program, layer)
    grad, x, weight, dx, dw, _ = call.operands
    frame, forward = call.frame(x.dtype), name in ("forward", "prepared")
    operands = call.for_apply(
        frame, *((x, weight, grad) if forward else (grad, weight, dx)), Ending()
    )
    if not forward:
        operands = operands._replace(weight=operands.weight.transposed())
    work = frame.work(frame.problem if forward else frame.backward, True, name == "both")
    work = work._replace(packed=name == "prepared", plain=True)
    works = frame.gradient_works() if name == "weight" else [work]
    choices = Survey(works, "auto").choices
    if number is not None and name in ("weight", "both"):
        way = ForWeight(choices[number], name == "weight" and choices[number].form == 0)
        results = passes.Results(frame.weight(dw, layer.weight_axes))
        also = operands if name == "both" else None
        passes.correlate(frame, way, frame.data(grad), frame.data(x), results, also)
    elif number is not None:
        choices[number].offer.write(program, operands)
    return choices


def contests(layer, layout):
    """For each pass, the bills of its plausible offers and a function that runs each."""
    x, weight, grad = to_layout(make_operands(layer), layout)
    options = {key: getattr(layer, key) for key in ("stride", "padding", "dilation", "groups")}
    conv = describe(x.shape, weight.shape, layout=axis_letters(layer.rank, layout)[0], **options)
    op = Op(Kind.GRADIENTS, conv, wrt=frozenset(("input", "weight")))
    arrays = grad, x, weight, np.empty_like(x), np.empty_like(weight), None
    described, sizes = calls.describe(op, arrays)
    for name in PASSES if layer.batch == 1 else PASSES[:1] + PASSES[2:]:
        _, choices = outline(write, (described, name, None), sizes)
        scores = sorted((shown(choice.score), n) for n, choice in enumerate(choices))
        given = (np.empty_like(grad), *arrays[1:]) if name in ("forward", "prepared") else arrays
        entries = []
        for score, number in scores[:MOST_OFFERS]:
            if score < PLAUSIBLE * scores[0][0] < 1e100:
                kept = PackedWeight(*arrays[:3]) if name == "prepared" else None
                plan = Plan(write, (described, name, number), sizes, len(arrays), kept=kept)
                bill = {thing: shown(n) for thing, n in choices[number].offer.bill.items()}
                entries.append((bill, plan, given))
        yield entries


def quickest(plan, arrays, seconds):
    times = []
    while not times or sum(times) < seconds:
        start = time.perf_counter()
        plan.run(*arrays)
        times.append(time.perf_counter() - start)
    return min(times) * plan.ready.threads


def measure(machine, layers, seconds):
    trials = []
    cases = [(layer.plain, layout) for layer in layers for layout in LAYOUTS]
    for number, case in enumerate(tqdm(cases, disable=None)):
        with Runtime(machine).hosting():
            entries = [(n, *each) for n, offers in enumerate(contests(*case)) for each in offers]
            times = [[quickest(*entry[2:], seconds) for entry in entries] for _ in range(ROUNDS)]
        for (contest, bill, *_), best in zip(entries, np.min(times, axis=0), strict=True):
            trials.append(Trial(number, len(PASSES) * number + contest, bill, best))
    return trials


def fit(present, trials):
    layers, contest, bills, seconds = map(np.array, zip(*trials, strict=True))
    counts = np.array([[bill.get(thing, 0) for thing in present] for bill in bills])
    best = np.full(contest.max() + 1, np.inf)
    np.minimum.at(best, contest, seconds)
    start = np.log(list(present.values()))

    def residuals(logs):
        errors = np.log(counts @ np.exp(logs) / CYCLES_A_SECOND / seconds)
        # An error common to a layer's offers changes no choice, and near-winners matter most.
        errors -= 0.7 * (np.bincount(layers, errors) / np.bincount(layers))[layers]
        return np.concatenate([errors * (best[contest] / seconds) ** 0.7, 0.05 * (logs - start)])

    logs = least_squares(residuals, start, loss="soft_l1", f_scale=0.1).x
    for name, estimates in (("present", counts @ np.exp(start)), ("fitted", counts @ np.exp(logs))):
        order = np.lexsort((estimates, contest))
        chosen = order[np.unique(contest[order], return_index=True)[1]]
        regret = seconds[chosen] / best[contest[chosen]]
        print(
            f"With the {name} prices a pass takes {np.exp(np.log(regret).mean()):.3f} times "
            f"its best, and {np.mean(regret <= 1.15):.0%} of passes are within 15%."
        )
    prices = dict(zip(present, np.exp(logs), strict=True))
    for thing, price in prices.items():
        print(f'    "{thing}": {float(f"{price:.3g}"):g},')


def narrowed(machine):
    """The same processor without AVX-512, to fit the prices of AVX2 on it."""
    triple, _, flags, *_ = machine.target
    features = {flag[1:]: flag[0] == "+" and "512" not in flag for flag in flags.split(",")}
    return Machine.of(target.describe(triple, "znver3", features), machine.caches)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=60, help="of each of the two kinds")
    parser.add_argument("--seed", type=int, default=100)
    parser.add_argument("--shrink", type=int, default=1, help="divide each batch by this")
    parser.add_argument("--seconds", type=float, default=0.002, help="for each turn")
    parser.add_argument("--avx2", action="store_true", help="do not use AVX-512")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    cg.set_num_threads(args.threads)
    machine = narrowed(this_machine()) if args.avx2 else this_machine()
    layers = random_layers(args.layers, args.seed) + network_layers(args.layers, args.seed)
    layers = [replace(layer, batch=max(layer.batch // args.shrink, 1)) for layer in layers]
    fit(machine.prices, measure(machine, layers, args.seconds))


if __name__ == "__main__":
    main()
