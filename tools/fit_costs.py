"""Fit the prices of the CPU cost model to this machine, and say how well the planner would choose.

Every plausible offer for every pass of seeded random layers is timed. The prices printed replace
`PRICES` in src/convgrad/cpu/costs.py. Run it on a quiet machine after changing a kernel.
"""

import argparse
import random
import time
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares
from tqdm import tqdm

from convgrad.bench.layer import Layer
from convgrad.bench.operands import LAYOUTS, axis_letters, make_operands, to_layout
from convgrad.bench.sweep import random_layers
from convgrad.cpu import costs, empty, passes, planner
from convgrad.cpu.parts.problem import Operands
from convgrad.geometry import describe

MOST_OFFERS, PLAUSIBLE = 6, 1.9
ROUNDS, TURN = 3, 0.002
TILE_PRICE = 1.08  # Prices are scaled to this, so that a slow spell does not shift them all.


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
        batch, size = rng.choice((1, 4, 8, 16, 32)), rng.choice((7, 8, 14, 28, 32, 56, 112))
        per_axis = [(n, n) for n in (size, kernel, stride, (kernel - 1) // 2, 1)]
        layer = Layer("", "", "float32", batch, inputs, outputs, *per_axis, groups)
        if 3e7 < layer.step_flops < 8e9 and layer.step_bytes < 2e8:
            layers.append(layer)
    return layers


def contests(layer, layout):
    """For each pass, its plausible offers and a function that runs each."""
    x, weight, grad = to_layout(make_operands(layer), layout)
    y, dx, dw = (empty(array.shape, array.dtype) for array in (grad, x, weight))
    options = {key: getattr(layer, key) for key in ("stride", "padding", "dilation", "groups")}
    conv = describe(x.shape, weight.shape, layout=axis_letters(layer.rank, layout)[0], **options)
    frame = passes.Frame(conv, x.dtype, "auto", (x, grad))

    def bound(choice, straight):
        source, target, paired = (x, y, grad) if straight else (grad, dx, x)
        taps, sums = (frame.weight(w) for w in (weight, dw))
        if not straight:
            taps, sums = taps.transposed(), sums.transposed()
        data = [frame.data(array) for array in (source, target, paired)]
        run = passes.bind(choice, Operands(data[0], taps, None, *data[1:], sums)).run
        return lambda: run(source, weight, passes.NOTHING, target, paired, dw)

    for works in (
        [(frame.work(frame.problem, apply=True), True)],
        [(frame.work(frame.backward(), apply=True), False)],
        [(work, not n) for n, work in enumerate(frame.gradient_works(per_example=False))],
        [(frame.work(frame.backward(), apply=True, correlate=True), False)],
    ):
        choices = [
            (planner.Choice(work, algorithm, offer, {}), straight)
            for work, straight in works
            for algorithm in planner.ALGORITHMS
            if not isinstance(offers := algorithm.offers(work), str)
            for offer in offers
            if offer.bill
        ]
        choices.sort(key=lambda pair: pair[0].score)
        yield [
            (choice.offer, bound(choice, straight))
            for choice, straight in choices[:MOST_OFFERS]
            if choice.score < PLAUSIBLE * choices[0][0].score
        ]


def quickest(run):
    best, end = np.inf, time.perf_counter() + TURN
    while (start := time.perf_counter()) < end:
        run()
        best = min(best, time.perf_counter() - start)
    return best


def measure(layers):
    trials = []
    cases = [(layer.plain, layout) for layer in layers for layout in LAYOUTS]
    for number, case in enumerate(tqdm(cases, disable=None)):
        entries = [(n, *each) for n, offers in enumerate(contests(*case)) for each in offers]
        times = np.min([[quickest(run) for *_, run in entries] for _ in range(ROUNDS)], axis=0)
        for (contest, offer, _), seconds in zip(entries, times, strict=True):
            trials.append(Trial(number, 4 * number + contest, offer.bill, seconds))
    return trials


def fit(trials):
    layers, contest, bills, seconds = map(np.array, zip(*trials, strict=True))
    counts = np.array([[bill.get(thing, 0) for thing in costs.PRICES] for bill in bills])
    best = np.full(contest.max() + 1, np.inf)
    np.minimum.at(best, contest, seconds)
    start = np.log(list(costs.PRICES.values()))

    def residuals(logs):
        errors = np.log(counts @ np.exp(logs) * costs.CYCLE / seconds)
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
    prices = dict(zip(costs.PRICES, np.exp(logs), strict=True))
    scale = TILE_PRICE / prices["channels"]
    for thing, price in prices.items():
        print(f'    "{thing}": {float(f"{price * scale:.3g}"):g},')


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=120, help="of each of the two kinds")
    parser.add_argument("--seed", type=int, default=100)
    args = parser.parse_args()
    fit(measure(random_layers(args.layers, args.seed) + network_layers(args.layers, args.seed)))
