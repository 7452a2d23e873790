"""Time and peak memory of a whole training step, against PyTorch in both of its layouts.

A step is the forward pass, cross-entropy, the backward pass and SGD with momentum, in float32.
All contestants start from the same weights, and their first losses must agree.
"""

import argparse
import resource
import statistics
import subprocess
import sys
import time

import numpy as np
from common import make_parser, report, shrunk

BATCH = 64
CONTESTANTS = ("convgrad", "PyTorch NCHW", "PyTorch NHWC")
CHECKED_STEPS, PAUSE_SECONDS = 3, 0.1


def vgg(nn):
    layers, channels = [], 3
    for width in (64, 128, 256):
        for _ in range(2):
            layers += [nn.Conv2d(channels, width, 3, padding=1, bias=False)]
            layers += [nn.BatchNorm2d(width), nn.ReLU()]
            channels = width
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels * 4 * 4, 10))


def lenet(nn):
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )


NETWORKS = {"VGG": (vgg, (3, 32, 32)), "LeNet": (lenet, (1, 28, 28))}


def make_step(network, contestant, args):
    """Return a function that trains on one batch and returns the loss."""
    if contestant == "convgrad":
        import convgrad as library
        from convgrad import autograd, nn, optim

        tensor = autograd.Tensor
    else:
        import torch as library
        from torch import nn, optim

        tensor = library.from_numpy
    library.set_num_threads(args.threads)
    batch = shrunk(BATCH, args.shrink)
    build, shape = NETWORKS[network]
    model, rng = build(nn), np.random.default_rng(0)
    weights = {}
    for name, parameter in model.named_parameters():
        size = tuple(parameter.shape)
        if len(size) > 1 or name.endswith("bias"):
            spread = np.prod(size[1:]) ** -0.5 if len(size) > 1 else 0.01
            weights[name] = tensor(rng.normal(0, spread, size).astype(np.float32))
    model.load_state_dict(weights, strict=False)
    x = tensor(rng.standard_normal((batch, *shape), np.float32))
    labels = tensor(rng.integers(10, size=batch))
    if contestant.endswith("NHWC"):
        model, x = (item.to(memory_format=library.channels_last) for item in (model, x))
    criterion, optimizer = nn.CrossEntropyLoss(), optim.SGD(model.parameters(), 1e-3, momentum=0.9)

    def step():
        optimizer.zero_grad()
        loss = criterion(model(x), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def peak_megabytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def report_memory(network, contestant, args):
    step = make_step(network, contestant, args)
    before = peak_megabytes()
    for _ in range(CHECKED_STEPS):
        step()
    print(peak_megabytes(), peak_megabytes() - before)


def measure_memory(network, contestant, args):
    """The peak resident size of a fresh process, and how much of it the steps added."""
    flags = f"--threads={args.threads}", f"--shrink={args.shrink}"
    command = [sys.executable, __file__, *flags, "--memory", network, contestant]
    return [float(word) for word in subprocess.check_output(command, text=True).split()]


def measure_times(network, args):
    steps = {name: make_step(network, name, args) for name in CONTESTANTS}
    ours, *peers = ([step() for _ in range(CHECKED_STEPS)] for step in steps.values())
    for losses in peers:
        np.testing.assert_allclose(ours, losses, rtol=2e-3)
    times = {name: [] for name in steps}
    for _ in range(args.rounds):
        for name, step in steps.items():
            time.sleep(PAUSE_SECONDS)  # the last contestant's threads are still spinning
            start = time.perf_counter()
            end = start + args.seconds
            while start <= end:
                step()
                times[name].append(time.perf_counter() - start)
                start = time.perf_counter()
    return {name: statistics.median(samples) for name, samples in times.items()}


def main():
    parser = make_parser(__doc__, NETWORKS, rounds=4, seconds=0.3)
    parser.add_argument("--threads", type=int, help="default: convgrad's own")
    parser.add_argument("--memory", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.memory:
        report_memory(*args.memory, args)
        return
    import convgrad

    args.threads = args.threads or convgrad.get_num_threads()
    # Memory comes first, because a child's peak starts from its parent's size.
    memory = {(n, c): measure_memory(n, c, args) for n in args.names for c in CONTESTANTS}
    rows = []
    for network in args.names:
        times = measure_times(network, args)
        for name, seconds in times.items():
            peak, added = memory[network, name]
            rows.append(
                {"network": network, "library": name, "step": f"{seconds * 1e3:.2f} ms"}
                | {"ratio": f"{seconds / times['convgrad']:.2f}x"}
                | {"peak, MB": f"{peak:.0f}", "added by the steps, MB": f"{added:.0f}"}
            )
    report(args, rows)


if __name__ == "__main__":
    main()
