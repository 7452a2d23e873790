"""Seeded random trials of every family of kernels, inside fences and against the reference.

A trial is one geometry and, for a convolution, one pass. It runs twice: fenced at the start of
every buffer, and then at the end and with other threads.
"""

from collections.abc import Callable
from dataclasses import replace
from math import prod
from typing import NamedTuple

import numpy as np
import pytest
from cases import assert_close, assert_same, lookup, random_array, random_case
from cpu.fences import VIEWS, fenced_back_end, fenced_copy
from cpu.tester import TINY_CACHES, TOLERANCES, layer, machine_with, served, shuffled
from gathering.clouds import random_cloud, random_deformable
from scipy.sparse import coo_array

import convgrad as cg
from convgrad import reference
from convgrad.cpu.conv import planner
from convgrad.cpu.gathering import boxes, deformable
from convgrad.cpu.pointwise import Statistics, rows
from convgrad.cpu.pointwise import passes as layers
from convgrad.cpu.pooling import folding
from convgrad.cpu.runtime import hosts
from convgrad.cpu.sparse import passes as sparse_passes
from convgrad.cpu.sparse import scheme, tiles
from convgrad.geometry import MODES, Kind
from convgrad.jit.threads import borrowing
from convgrad.jit.topology import Caches
from convgrad.ops import dense, sparse

ALGORITHMS = tuple(algorithm.name for algorithm in planner.ALGORITHMS)
FAMILIES = (*ALGORITHMS, "pooling", "sparse", "layers", "points", "deformable")

# Pooling and sparse kernels are compiled for a window, and those that gather for their
# channels, so a run of seeds shares one.
SEEDS_A_WINDOW = 16
_MOST_PRODUCTS = 3_000_000  # beyond this the reference takes most of the time


class Trial(NamedTuple):
    """`calls(library, *arrays)` returns results by name. None stands for a declined call."""

    description: str
    arrays: list
    calls: Callable
    tolerance: float = 0.0
    library: object = cg
    oracle: object = reference
    views: tuple = ("contiguous",)
    prepare: Callable = lambda patch: None


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def _views(rng, count):
    return tuple(pick(rng, *VIEWS) if rng.random() < 0.1 else "contiguous" for _ in range(count))


def _is_valid(describe):
    try:
        describe()
    except ValueError as error:
        if "is larger" not in str(error):
            raise
        return False
    return True


def _layer_case(rng):
    """A layer like those in use, large enough for several boxes, blocks or partial sums."""
    while True:
        rank = pick(rng, 1, 2, 2, 2, 3)
        groups = pick(rng, 1, 1, 1, 2, 4, 8, 16, 19, 32, 37)
        most = pick(rng, 4, 40, 300) if groups < 8 else pick(rng, 1, 1, 4)
        inputs, outputs = rng.integers(1, most + 1, 2).tolist()
        longest = pick(rng, *[(30, 300, 6000), (8, 30, 120), (5, 12, 25)][rank - 1])
        sizes = rng.integers(1, longest + 1, rank).tolist()
        taps = pick(rng, 1, 2, 3, 3, 3, 4, 5, 7, *[(31, 200), (11,), ()][rank - 1])
        options = {
            "stride": pick(rng, 1, 1, 1, 2),
            "dilation": pick(rng, 1, 1, 1, 1, 2),
            "padding": pick(rng, 0, 1, "same", "same", "causal"),
            "padding_mode": pick(rng, *MODES) if rng.random() < 0.2 else "zeros",
            "groups": groups,
        }
        input_shape = (pick(rng, 1, 2, 3, 5), groups * inputs, *sizes)
        weight_shape = (groups * outputs, inputs, *[taps] * rank)
        case = layer(input_shape, weight_shape, options, last=rng.random() < 0.5)
        products = input_shape[0] * prod(sizes) * prod(weight_shape)
        if products <= _MOST_PRODUCTS and _is_valid(lambda: case.conv):  # noqa: B023
            return replace(case, seed=int(rng.integers(2**32)))


def _run_pass(name, library, x, weight, bias, grad, **options):
    match name:
        case "forward":
            return library.conv(x, weight, bias, **options)
        case "input":
            return library.conv_grad_input(grad, weight, x.shape, **options)
        case "weight" | "per example":
            each = name == "per example"
            return library.conv_grad_weight(grad, x, weight.shape, per_example=each, **options)
        case "norms":
            return library.conv_grad_weight_norms(grad, x, weight.shape, **options)
        case "both":
            return library.conv_backward(grad, x, weight, wrt=("input", "weight"), **options)[:2]
    return library.conv_backward(grad, x, weight, **options)


def convolution_trial(algorithm, rng):
    if rng.random() < 0.3:
        case = _layer_case(rng)
    else:
        case = random_case(int(rng.integers(2**32)), wide=rng.random() < 0.5)
    dtype = pick(rng, *["float32", "float64"] * 8, "complex64", "float16", "int16")
    name = pick(
        rng, *["forward", "input", "weight", "both", "per example"] * 3, "norms", "backward"
    )
    views = _views(rng, 4)

    def calls(library, *arrays):
        options = {**case.options, "algorithm": algorithm}
        return {name: served(lambda: _run_pass(name, library, *arrays, **options), algorithm)}

    # Results in half precision are rounded once on each side, so they may be a last place apart.
    tolerance = {"complex64": 1e-5, "float16": 2**-10, "int16": 1e-13, **TOLERANCES}[dtype]
    description = f"{name} {case} {dtype} {views=}"
    return Trial(description, case.arrays(dtype), calls, tolerance, views=views)


def fold_everything(patch):
    """Fold windows however little they overlap, in boxes so small that there are many."""
    patch.setattr(folding, "_LEAST_OVERLAP", 0)
    patch.setattr(folding, "_MOST_BYTES", 6000)
    patch.setattr(folding, "_NEAR_BYTES", 1000)


def pooling_trial(shared, rng):
    rank = pick(shared, 1, 1, 2, 2, 2, 2, 3, 4)

    def per_axis(*choices):
        same = shared.random() < 0.5
        return [pick(shared, *choices)] * rank if same else [pick(shared, *choices) for _ in space]

    space = "TDHW"[-rank:]
    window = per_axis(*[(1, 2, 3, 4, 11), (1, 2, 2, 3, 3, 6), (1, 2, 3), (1, 2)][rank - 1])
    mixed = "".join(shared.permutation(list(f"NC{space}")))
    options = {
        "stride": per_axis(1, 1, 2, 2, 2, 3),
        "dilation": per_axis(1, 1, 1, 1, 2),
        "layout": pick(shared, f"NC{space}", f"NC{space}", f"N{space}C", f"N{space}C", mixed),
    }
    dtype = pick(shared, *["float32"] * 4, "float64", "float64", "float16", "uint8", "int64")
    views = _views(shared, 4)
    operation = pick(shared, "max_pool", "min_pool", "avg_pool", "im2col")
    if folded := operation != "im2col" and shared.random() < 0.4:
        window = rng.integers(1, (70, 14, 6, 4)[rank - 1], rank).tolist()
    if operation != "im2col":
        options["ceil_mode"] = bool(rng.integers(2))
    if operation == "avg_pool":
        options["count_padding"] = pick(shared, False, True)
    while True:
        sizes = {"N": pick(rng, 1, 2, 3, 9), "C": pick(rng, 1, 2, 3, 8, 9, 17)}
        sizes |= {letter: int(rng.integers(1, (200, 28, 9, 5)[rank - 1])) for letter in space}
        shape = tuple(sizes[letter] for letter in options["layout"])
        options["padding"] = pick(rng, 0, 1, "same", rng.integers(-1, 5, (rank, 2)).tolist())
        x = random_array(rng, shape, dtype, integers=True)
        if _is_valid(lambda: getattr(reference, operation)(x, window, **options)):  # noqa: B023
            break
    y = getattr(reference, operation)(x, window, **options)
    grad = random_array(rng, y.shape, dtype, integers=True)
    cells = prod(sizes[letter] for letter in space)

    def calls(library, x, grad, anywhere):
        forward = getattr(library, operation)
        if operation in ("avg_pool", "im2col"):
            backward = library.col2im if operation == "im2col" else library.avg_pool_grad
            dx = backward(grad, x.shape, window, **options)
            return {"y": forward(x, window, **options), "dx": dx}
        backward = getattr(library, f"{operation}_grad")
        y, indices = forward(x, window, return_indices=True, **options)
        return {
            "y": (y, indices, forward(x, window, **options)),
            "dx": backward(grad, x, window, **options),
            "by indices": backward(grad, x, window, indices=indices, **options),
            "by any indices": backward(grad, x, window, indices=anywhere, **options),
            "gathered": _gather(library, x, anywhere, options["layout"]),
        }

    rounding = {"float32": 1e-6, "float16": 2**-10}.get(dtype, 1e-14)
    return Trial(
        f"{operation} {shape} {dtype} window={window} {options} {views=} {folded=}",
        [x, grad, rng.integers(-1, cells, y.shape)],
        calls,
        rounding if operation == "avg_pool" else 0.0,
        views=views,
        prepare=fold_everything if folded else lambda patch: None,
    )


def _gather(library, x, indices, layout):
    if library is cg:
        return dense.run(lookup(Kind.GATHER, x.shape, indices.shape, layout), x, indices)
    leading = layout.index("N"), layout.index("C")
    x, indices = (np.moveaxis(array, leading, (0, 1)) for array in (x, indices))
    picked = np.take_along_axis(*(a.reshape(*a.shape[:2], -1) for a in (x, indices)), axis=2)
    return np.moveaxis(np.where(indices < 0, 0, picked.reshape(indices.shape)), (0, 1), leading)


def _fenced_entries(entries):
    at_end, fenced = hosts.current.get().at_end, entries.copy()
    fenced.data = fenced_copy(entries.data, at_end)
    fenced.coords = tuple(fenced_copy(axis, at_end) for axis in entries.coords)
    return fenced


def sparse_trial(shared, rng):
    first = random_case(int(shared.integers(2**32)), wide=shared.random() < 0.5)
    dtype, views = pick(shared, "float32", "float64"), _views(shared, 2)
    index = pick(shared, "int32", "int64")
    route = pick(rng, "entries", "entries", "bands", "bands", "dense", "examples", "rows")
    while True:
        sizes = zip(first.options["layout"], first.input_shape, strict=True)
        shape = tuple(n if axis == "C" else int(rng.integers(1, n + 4)) for axis, n in sizes)
        padding = rng.integers(-2, 5, (len(shape) - 2, 2)).tolist()
        case = replace(first, input_shape=shape, options={**first.options, "padding": padding})
        if _is_valid(lambda: case.conv):  # noqa: B023
            break
    density, ordered, each = (
        pick(rng, 0, 0.02, 0.3, 1.5),
        pick(rng, False, True),
        rng.random() < 0.3,
    )

    def scattered(shape):
        count = int(prod(shape) * density)
        coords = tuple(rng.integers(0, size, count, index) for size in shape)
        entries = coo_array((random_array(rng, (count,), dtype, integers=True), coords), shape)
        if ordered:
            entries.sum_duplicates()
        return entries

    entries = scattered(shape), scattered(case.conv.output_shape)
    _, weight, bias, _ = case.arrays(dtype, integers=True)

    def calls(library, dense_x, dense_grad, weight, bias):
        x, grad = map(_fenced_entries, entries) if library is cg else (dense_x, dense_grad)
        options = {**case.options, "algorithm": "direct"}
        pairs = (grad, dense_x), (dense_grad, x), (grad, x)
        return {
            "y": library.conv(x, weight, bias, **options),
            "dx": library.conv_grad_input(grad, weight, shape, **options),
            "dw": tuple(
                library.conv_grad_weight(*pair, weight.shape, per_example=each, **options)
                for pair in pairs
            ),
        }

    def force_route(patch):
        patch.setattr(sparse_passes, "scheme_for", scheme.scheme_for.__wrapped__)  # keep none
        patch.setattr(sparse, "_FEW_PRODUCTS", -1)
        patch.setattr(sparse_passes, "by_entries", lambda *_: route in ("entries", "bands"))
        if route == "bands":
            patch.setattr(scheme, "_BAND_BYTES", 1)
            patch.setattr(scheme, "_SHORTEST_SUM", 1)
        if route in ("examples", "rows"):
            largest = max(prod(operand.shape) for operand in entries) * weight.itemsize
            patch.setattr(tiles, "TILE_BYTES", largest // (1 if route == "examples" else 3) + 1)

    return Trial(
        f"{case} {dtype} {index} {route=} {density=} {ordered=} {each=} {views=}",
        [*(operand.toarray() for operand in entries), weight, bias],
        calls,
        views=views,
        prepare=force_route,
    )


def layers_trial(rng):
    space = rng.integers(1, pick(rng, 4, 20, 70), pick(rng, 0, 1, 1, 2)).tolist()
    shape = (int(rng.integers(1, 9 if space else 900)), int(rng.integers(1, 40)), *space)
    dtype, relu = pick(rng, "float32", "float64"), pick(rng, "", "relu")
    each, last = pick(rng, False, True), pick(rng, False, True)
    stored = (shape[0], *space, shape[1]) if last else shape
    x, grad = random_array(rng, (2, *stored), dtype, integers=True)
    table = random_array(rng, (5, *shape[1 - each : 2]), dtype, integers=True)

    def calls(library, *arrays):
        x, grad = (np.moveaxis(a, -1, 1) if last else a for a in arrays)
        matrix, slopes = (np.ascontiguousarray(a).reshape(-1, stored[-1]) for a in arrays)
        if library is layers:
            pivot, offset, variance, _ = Statistics.of(x, 1, x.shape[1] * each).lines
            z, kept = rows.normalise(matrix, None, None, 1)
            return {
                "relu": layers.activation_grad(grad, x, "relu")[0],
                "y": layers.apply(x, table[:3], grad, relu),
                "sums": layers.gradient_sums(grad, x, table[:3], relu, stored="g")[1],
                "dx": layers.input_gradient(grad, x, table, relu),
                "moments": np.stack([pivot + offset, variance]),
                "rows": (z, rows.backward(slopes, matrix, None, kept)[2]),
            }
        pivot, scale, shift, slope, level = table.reshape(*table.shape, *[1] * len(space))
        y, axes = (x - pivot) * scale + shift, (0, *range(2, x.ndim))[each:]
        gate, centred = (y > 0) | (not relu), matrix - matrix.mean(1, keepdims=True)
        return {
            "relu": grad * (x > 0),
            "y": np.maximum(y + grad, 0) if relu else y + grad,
            "sums": np.stack([(grad * gate * term).sum(axes, "f8") for term in (1, x - pivot)]),
            "dx": grad * gate * scale + (x - pivot) * slope + level,
            "moments": np.stack([x.mean(axes, "f8"), x.var(axes, "f8")]),
            "rows": (centred / np.sqrt(centred.var(1, keepdims=True) + 1), slopes.sum(0)),
        }

    description = f"{shape} {dtype} {relu=} {each=} {last=}"
    return Trial(description, [x, grad], calls, TOLERANCES[dtype], library=layers, oracle=np)


def points_trial(shared, rng):
    dtype, views = pick(shared, "float32", "float64"), _views(rng, 5)
    inputs, outputs = (pick(shared, 1, 3, 8, 16, 20, 33, 70) for _ in range(2))
    coordinates, kernel, options = random_cloud(rng, pick(rng, 1, 30, 300, 700, 2500))
    if len(coordinates) * prod(kernel) > 30_000:
        coordinates = coordinates[:300]
    expected = reference.points.neighbours(coordinates, kernel, **options)
    shapes = (len(coordinates), inputs), (outputs, inputs, *kernel), (outputs,)
    shapes += ((len(expected.coordinates), outputs),)
    wrt = pick(rng, "input", "weight", ("input", "weight"))

    def calls(library, x, weight, bias, grad, given):
        pairs = expected if library is reference else cg.points.neighbours(given, kernel, **options)
        found = library.points.conv_backward(grad, x, weight, pairs, wrt=wrt)
        return {
            "coordinates": pairs.coordinates,
            "y": library.points.conv(x, weight, pairs, bias),
            "transposed": library.points.conv_transpose(grad, weight, pairs),
            "gradients": tuple(each for each in found if each is not None),
        }

    arrays = [random_array(rng, shape, dtype, integers=True) for shape in shapes]
    description = f"{shapes} {dtype} {options} {wrt=} {views=}"
    return Trial(description, [*arrays, coordinates], calls, views=views)


def deformable_trial(shared, rng):
    dtype, masked = pick(shared, "float32", "float64"), pick(shared, False, True)
    each, views = pick(shared, 1, 3, 8, 13, 16, 32), _views(rng, 6)
    window_bytes, slopes_bytes = pick(rng, 600, 5000, 1 << 20), pick(rng, 0, 200_000, 1 << 24)
    wrt = pick(shared, *[("input", "offset", "mask", "weight")] * 3, "input", "offset", "weight")
    shape = pick(rng, 1, 2, 5), *rng.integers(1, pick(rng, 6, 20), 2).tolist()
    if rng.random() < 0.1:
        shape = 1, 2, int(rng.integers(100, 300))
    arrays, options = random_deformable(rng, *shape, each, pick(shared, 1, 5, 16, 40), dtype)
    wild = rng.random(arrays[1].shape) < 0.05
    arrays[1][wild] = rng.choice([1e30, -1e30, np.inf, -np.inf, 2.0**31, -(2.0**31)], wild.sum())

    def calls(library, x, offset, mask, weight, bias, grad):
        mask = mask if masked else None
        found = library.deform_conv_backward(grad, x, offset, weight, mask=mask, wrt=wrt, **options)
        return {
            "y": library.deform_conv(x, offset, weight, bias, mask=mask, **options),
            "gradients": tuple(each for each in found if each is not None),
        }

    def cut_finely(patch):
        patch.setattr(deformable, "_ROUND_BYTES", 30_000)
        patch.setattr(deformable, "_SLOPES_BYTES", slopes_bytes)
        patch.setattr(boxes, "_WINDOW_BYTES", window_bytes)

    description = f"{[a.shape for a in arrays]} {dtype} {options} {wrt=} {views=}"
    description += f" {window_bytes=} {slopes_bytes=}"
    return Trial(description, arrays, calls, TOLERANCES[dtype], views=views, prepare=cut_finely)


def _draw(family, seed, rng):
    if family in ALGORITHMS:
        return convolution_trial(family, rng)
    if family == "layers":
        return layers_trial(rng)
    shared = np.random.default_rng([seed // SEEDS_A_WINDOW, FAMILIES.index(family), 1])
    trials = pooling_trial, sparse_trial, points_trial, deformable_trial
    return next(t for t in trials if t.__name__ == f"{family}_trial")(shared, rng)


def _run_fenced(trial, at_end, machine, threads):
    """Up to three threads are the pool's. More are acted out, in an order of their own."""
    team = shuffled(threads) if threads > 3 else None
    views = [*trial.views, *["contiguous"] * len(trial.arrays)]
    operands = [VIEWS[view](a, at_end) for view, a in zip(views, trial.arrays, strict=False)]
    fences = fenced_back_end(at_end, machine, team)
    with fences as guest, borrowing(threads), pytest.MonkeyPatch.context() as patch:
        trial.prepare(patch)
        results = trial.calls(trial.library, *operands)
    for operand, array in zip(operands, trial.arrays, strict=True):
        assert np.array_equal(operand, array), "an operand was changed"
    return {name: result for name, result in results.items() if result is not None}, guest.doubts


def _compare(name, actual, expected, tolerance):
    if isinstance(expected, tuple):
        for position, pair in enumerate(zip(actual, expected, strict=True)):
            _compare(f"{name}[{position}]", *pair, tolerance)
        return
    try:
        assert actual.dtype == expected.dtype
        assert_close(actual, expected, tolerance) if tolerance else assert_same(actual, expected)
    except AssertionError as error:
        raise AssertionError(f"{name} differs") from error


def run_trial(family, seed, announce=print, lanes=None):
    """Check the first geometry of this seed that the family serves. The seed alone fixes it."""
    rng = np.random.default_rng([seed, FAMILIES.index(family)])
    caches = pick(rng, TINY_CACHES, TINY_CACHES, Caches(), Caches(48 << 10, 2 << 20, 96 << 20))
    skew, threads = pick(rng, None, seed, seed), rng.permutation([1, 2, 3, 7, 64])[:2].tolist()
    machine = machine_with(lanes, caches, skew)
    for _ in range(100):
        trial = _draw(family, seed, rng)
        announce(f"{family} seed {seed}: {trial.description} {caches} {skew=} {threads=}")
        first, doubts = _run_fenced(trial, False, machine, threads[0])
        if first:
            break
    assert first, "no geometry was served"
    second, more = _run_fenced(trial, True, machine, threads[1])
    assert not doubts + more, "sums were not finite, and the guard hid that"
    expected = trial.calls(trial.oracle, *trial.arrays)
    assert first.keys() == second.keys() == expected.keys()
    for name, result in first.items():
        _compare(f"against the reference, {name}", result, expected[name], trial.tolerance)
        _compare(f"between the two runs, {name}", second[name], result, 0)
