"""Copies between arrays of any strides, and passes over some of an array's channels."""

import numpy as np
import pytest
from cpu.fences import fenced, fenced_copy

from convgrad.cpu.pointwise import passes
from convgrad.cpu.pointwise.copies import copy
from convgrad.cpu.runtime.tapes import NOW


def scattered(rng, shape, dtype, at_end):
    """An array in any order of axes, perhaps with gaps or backwards, and the memory around it."""
    order, steps = rng.permutation(len(shape)), rng.choice([1, 1, 1, 1, 2, -1], len(shape))
    whole = fenced([shape[a] * abs(steps[a]) for a in order], dtype, at_end)
    return whole.transpose(np.argsort(order))[..., *(slice(None, None, s) for s in steps)], whole


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_copy_fills_its_target_and_nothing_else(dtype):
    rng = np.random.default_rng(0)
    for number in range(300):
        shape = rng.choice([1, 2, 3, 4, 7, 16, 58, 131, 9000], rng.integers(0, 8)).tolist()
        while np.prod(shape) > 60_000:
            shape.pop()
        own = [1 if rng.random() < 0.15 else size for size in shape]
        (source, _), (target, around) = (scattered(rng, s, dtype, number % 2) for s in (own, shape))
        source[...] = rng.standard_normal(own)
        copy(NOW, target, source := np.broadcast_to(source, shape))
        assert np.array_equal(target, source), (shape, source.strides, target.strides)
        assert np.count_nonzero(~np.isnan(around)) == target.size


def test_a_copy_between_other_forms_is_refused():
    for target in (np.zeros(4), np.zeros(3, np.float32)):
        with pytest.raises(ValueError, match="cannot copy float64"):
            copy(NOW, target, np.zeros(3))


@pytest.mark.parametrize("shape", [(1, 7, 7, 40), (3, 1, 1, 19), (2, 900, 64), (2, 3, 1, 5, 9)])
@pytest.mark.parametrize("each", [False, True])
def test_a_pass_reads_some_of_the_channels_where_they_lie(shape, each):
    rng = np.random.default_rng(0)
    whole = np.moveaxis(fenced_copy(rng.integers(-9, 9, shape).astype(np.float32), True), -1, 1)
    for x in (whole[:, 5:], whole[:, :-3], whole[:, 2:3], whole[:, 1:, ::2]):
        table = rng.integers(-3, 4, (3, *x.shape[1 - each : 2])).astype(np.float32)
        pivot, scale, shift = table.reshape(*table.shape, *[1] * (x.ndim - 2))
        assert np.array_equal(passes.apply(x, table), (x - pivot) * scale + shift)
        assert np.array_equal(passes.totals(x, each), x.sum((0, *range(2, x.ndim))[each:]))
