"""The list of cache lines that the tile fetches: it has those of the next box, and few others."""

import numpy as np
import pytest
from cpu.tester import TINY_CACHES, machine_with, planning_for

from convgrad.cpu.kernels.ahead import LIST_BYTES
from convgrad.cpu.parts.ahead import Coming, foresee_steps
from convgrad.cpu.parts.boxes import InPlace, Side, Spread
from convgrad.cpu.parts.problem import Axis, Operand, Problem, Work
from convgrad.cpu.runtime.driver import FRAME, INDICES, SOURCE_BLOCK, resolve
from convgrad.cpu.runtime.plan import Plan
from convgrad.cpu.runtime.program import Cut, Stage, argument
from convgrad.jit import kernel
from convgrad.jit.control import loop
from convgrad.jit.threads import borrowing
from convgrad.jit.values import Pointer

CHANNELS, BLOCK = 40, 20


@kernel
def keep_list(arguments: Pointer, frame: Pointer):
    out, (start, end) = resolve(arguments, frame), (FRAME.read(frame).ahead[k] for k in (0, 1))
    for i in loop((end - start) >> 3):
        out[i] = Pointer.at(start)[i]


def write(program, layer):
    shape, strides, box, last = layer
    problem = Problem(shape[0], 1, CHANNELS, 1, tuple(Axis(n, n) for n in shape[2:]))
    work = Work(program.machine, problem, np.dtype("f4"), last, True, False)
    x = Operand(argument(0), work.dtype, shape, strides)
    side = Side.source(work, x, (1, 1, BLOCK), box, (1, 1, 1), (0, -1, -1))
    spreads = [Spread((0,), 1, 1, reach) for reach in (0, 2, 2)]
    script = foresee_steps(program, work, [Coming(InPlace(side), spreads)])
    out = argument(1).stepping(SOURCE_BLOCK, LIST_BYTES).stepping(INDICES - 1, 2 * LIST_BYTES)
    script.append(program.step(keep_list, out.words))
    cuts = [Cut(), Cut(), Cut(CHANNELS, BLOCK)], list(map(Cut, (1, *shape[2:]), box))
    program.add(Stage("list", *cuts, 1.0, lambda *_: script))


def lists_for(x, box, last):
    """By the box along the last axis, and the block."""
    out = np.zeros((-(-x.shape[-1] // box[-1]), 2, LIST_BYTES // 8), np.int64)
    with planning_for(machine_with(caches=TINY_CACHES)), borrowing(1):
        Plan(write, (x.shape, x.strides, box, last), (), 2).run(x, out)
    return out


def lines_of(view):
    offsets = sum(np.ix_(*map(np.multiply, map(np.arange, view.shape), view.strides)))
    return set(((view.ctypes.data + offsets) >> 6).ravel().tolist())


@pytest.mark.parametrize("last", [False, True])
def test_it_lists_what_the_next_chunk_reads(last):
    x = np.zeros((1, 9, 300, CHANNELS), "f4").transpose(0, 3, 1, 2)
    x = x if last else np.ascontiguousarray(x)
    lists = lists_for(x, (1, 9, 100), last)
    for (box, block), coming in {
        (0, 0): x[:, BLOCK:, :, :101],
        (0, 1): x[:, :BLOCK, :, 99:201],
        (2, 0): x[:, BLOCK:, :, 199:],
    }.items():
        listed, wanted = set((lists[box, block] >> 6).tolist()) - {0}, lines_of(coming)
        assert wanted <= listed
        assert len(listed) <= 1.5 * len(wanted)


def test_a_large_box_is_cut_short():
    lists = lists_for(np.zeros((1, CHANNELS, 400, 800), "f4"), (1, 400, 400), False)
    assert 0 < np.count_nonzero(lists[0, 0]) < lists.shape[-1]
