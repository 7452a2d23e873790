"""Running every pass of a convolution inside fences, and comparing it with the definition."""

import functools

import numpy as np
from cases import Case, assert_close, assert_same
from cpu.fences import fenced_back_end, fenced_copy

import convgrad as cg
from convgrad import reference
from convgrad.cpu.model.machine import Machine, this_machine
from convgrad.cpu.runtime.hosts import Guest
from convgrad.jit import host
from convgrad.jit.threads import borrowing
from convgrad.jit.topology import Caches

TOLERANCES = {"float32": 1e-5, "float64": 1e-13}

# Input, weight and options, channels first. Each needs several boxes, blocks or partial sums.
LAYERS = {
    "boxes": ((3, 18, 45, 53), (22, 9, 3, 3), {"padding": 1, "groups": 2}),
    "blocks": ((1, 270, 6, 7), (290, 135, 3, 3), {"padding": 1, "groups": 2}),
    "strided": ((2, 6, 83, 91), (20, 3, 4, 4), {"padding": 1, "stride": 2, "groups": 2}),
    "depthwise": ((2, 37, 41, 43), (37, 1, 5, 5), {"padding": 2, "groups": 37}),
    "unpadded": ((2, 32, 34, 50), (32, 1, 3, 3), {"groups": 32}),
    "pointwise": ((2, 64, 31, 33), (96, 32, 1, 1), {"groups": 2}),
    "long": ((2, 4, 5003), (2, 2, 301), {"padding": "causal", "groups": 2}),
    "volume": ((1, 8, 13, 21, 23), (12, 4, 3, 3, 3), {"padding": 2, "dilation": 2, "groups": 2}),
    "mirrored": (
        (2, 4, 90, 70),
        (6, 2, 3, 5),
        {"padding": 3, "padding_mode": "reflect", "groups": 2},
    ),
}


def layer(input_shape, weight_shape, options, last=False):
    space = "TDHW"[2 - len(input_shape) :]
    if last:
        input_shape = (input_shape[0], *input_shape[2:], input_shape[1])
        weight_shape = (*weight_shape[2:], weight_shape[1], weight_shape[0])
    layout = f"N{space}C" if last else f"NC{space}"
    return Case(0, input_shape, weight_shape, {**options, "layout": layout})


TINY_CACHES = Caches(near=2 << 10, core=16 << 10, shared=64 << 10)


def with_lanes(lanes):
    """The host with the registers of NEON, AVX2 or AVX-512, which LLVM makes out of its own."""
    return host()._replace(vector_bytes=4 * lanes, registers={4: 32, 8: 16, 16: 32}[lanes])


def machine_with(lanes=None, caches=None, skew=None):
    """This machine, but for what is given. `skew` seeds wild prices, at which other offers win."""
    own = this_machine()
    prices = own.prices
    if skew is not None:
        # By name, so that a new line of prices leaves the others' draws alone.
        prices = {
            thing: price * 30 ** np.random.default_rng([skew, *thing.encode()]).uniform(-1, 1)
            for thing, price in prices.items()
        }
    return Machine(with_lanes(lanes) if lanes else own.target, caches or own.caches, prices)


def planning_for(machine=None, parallel_for=None):
    """Within the block, calls run on a fresh `Guest`, which has no programs yet and no fences."""
    return Guest(None, parallel_for, machine).hosting()


def shuffled(seed=0):
    """A `parallel_for` that runs chunks one by one, in any order and as any of the threads."""
    rng = np.random.default_rng(seed)

    def parallel_for(threads, work, count):
        for chunk in rng.permutation(count).tolist():
            if work(chunk, int(rng.integers(threads))):
                return

    return parallel_for


def served(call, algorithm):
    """The call's results, or None if the algorithm declines."""
    try:
        return call()
    except ValueError as error:
        if "cannot serve" not in str(error) or algorithm in ("auto", "direct"):
            raise
        return None


def run_passes(case, arrays, algorithm):
    """Return (name, result) for every pass that the algorithm can serve."""
    x, weight, bias, grad = arrays
    options = {**case.options, "algorithm": algorithm}
    calls = {
        ("y",): lambda: [cg.conv(x, weight, bias, **options)],
        ("dx",): lambda: [cg.conv_grad_input(grad, weight, x.shape, **options)],
        ("dw",): lambda: [cg.conv_grad_weight(grad, x, weight.shape, **options)],
        ("dx", "dw", "db"): lambda: cg.conv_backward(grad, x, weight, **options),
    }
    results = []
    for names, call in calls.items():
        if found := served(call, algorithm):
            results += zip(names, found, strict=True)
    return results


def definition(case, arrays):
    x, weight, bias, grad = (array.astype(np.promote_types(array.dtype, "f8")) for array in arrays)
    with np.errstate(all="ignore"):
        y = reference.conv(x, weight, bias, **case.options)
        dx, dw, db = reference.conv_backward(grad, x, weight, **case.options)
    return {"y": y, "dx": dx, "dw": dw, "db": db}


@functools.lru_cache(maxsize=2)
def solved(name, last):
    """A layer with float32 values, so that one exact answer serves both precisions."""
    case = layer(*LAYERS[name], last)
    arrays = case.arrays("float32")
    return case, arrays, definition(case, arrays)


def check(case, arrays, expected, algorithm, dtype, threads=()):
    """Compare every pass with the definition, and return the results.

    Each further count of `threads` is acted out, and has to give the same bits.
    """
    with fenced_back_end(True, parallel_for=shuffled() if threads else None) as guest:
        for _ in range(2):
            operands = [fenced_copy(array.astype(dtype), guest.at_end) for array in arrays]
            results = run_passes(case, operands, algorithm)
            for name, result in results:
                assert result.dtype == dtype
                assert_close(result, expected[name], TOLERANCES[np.finfo(dtype).dtype.name])
            for count in threads:
                with borrowing(count):
                    assert bits(run_passes(case, operands, algorithm)) == bits(results), count
            for operand, array in zip(operands, arrays, strict=True):
                assert_same(operand, array.astype(dtype))
            guest.turn()
    if all(np.isfinite(array).all() for array in arrays):
        assert not guest.doubts, "a second run by direct sums may have hidden a fault"
    return results


def bits(results):
    return [(name, result.tobytes()) for name, result in results]
