"""The C entry of a program, called as a host in another language would call it."""

import ctypes
import gc
import weakref

import numpy as np
import pytest
from cpu.fences import fenced
from cpu.tester import planning_for

from convgrad.cpu.runtime import entry, native
from convgrad.cpu.runtime.driver import INDICES, REF_WORDS, RUNTIME, report_doubt, resolve
from convgrad.cpu.runtime.hosts import Guest
from convgrad.cpu.runtime.plan import Plan
from convgrad.cpu.runtime.program import Cut, Stage, argument
from convgrad.jit import kernel
from convgrad.jit.control import when
from convgrad.jit.pool import address_of
from convgrad.jit.threads import borrowing
from convgrad.jit.values import Pointer

BOXES, SECTIONS = 1000, 2


@kernel
def visit(arguments: Pointer, frame: Pointer):
    """Count a visit to the box's cell. A negative cell is a reason for doubt."""
    cell = resolve(arguments, frame)
    resolve(arguments + 8 * REF_WORDS, frame)[0] = cell[0]
    with when(cell[0] < 0):
        report_doubt(frame)
    cell[0] += 1


def write(program, _):
    for _ in range(SECTIONS):
        program.shared("unused", 300)
        words = *argument(0).stepping(INDICES - 1, 8).words, *program.private("own", 8).words
        script = [program.step(visit, words)]
        program.add(Stage("visit", [], [Cut(BOXES)], 1e10, lambda *_, script=script: script))
        program.section()


def function(parameters, body):
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * (1 + parameters))(body)


class Host:
    """Its allocator fails after `blocks` calls, and it cancels at poll number `polls`."""

    def __init__(self, threads, blocks=-1, polls=-1):
        self.threads, self.blocks, self.polls = threads, blocks, polls
        self.held, self.cells = [], np.zeros(BOXES, "int64")

    def allocate(self, _memory, size, thread, threads):
        assert 0 <= thread < threads == self.threads
        self.blocks -= 1
        if self.blocks == -1:
            return 0
        self.held.append(fenced(size, "uint8", at_end=True))
        return self.held[-1].ctypes.data

    def release(self, _memory):
        self.held.clear()
        return 0

    def parallel_for(self, _team, threads, work, job, count):
        assert threads <= self.threads
        return any(function(3, work)(job, chunk, chunk % threads) for chunk in range(count))

    def poll(self, runtime):
        self.polls -= 1
        if not self.polls:
            ctypes.c_int64.from_address(runtime + 8 * RUNTIME.fields["cancel"][0]).value = 1
        return 0

    def run(self, cancel=0):
        with planning_for() as guest, borrowing(3):
            Plan(write, None, (), 1)
        (program,) = guest.ready.values()
        counts = {"allocate": 4, "release": 1, "parallel_for": 5, "poll": 1}
        callbacks = {name: function(n, getattr(self, name)) for name, n in counts.items()}
        fields = {name: address_of(each) for name, each in callbacks.items()}
        runtime = np.array(RUNTIME.pack(**fields, threads=self.threads, cancel=cancel), "int64")
        arguments = np.array([self.cells.ctypes.data], "int64")
        run = function(3, entry.run.address())
        status = run(program.address, arguments.ctypes.data, runtime.ctypes.data)
        assert not self.held, "the run kept memory"
        return status


any_threads = pytest.mark.parametrize("threads", [1, 2, 3, 8])  # the program is set up for three


@any_threads
def test_a_host_may_have_fewer_or_more_threads_than_the_program(threads):
    host = Host(threads)
    assert host.run() == entry.DONE
    assert host.cells.tolist() == [SECTIONS] * BOXES


@any_threads
def test_a_run_that_is_cancelled_beforehand_does_nothing(threads):
    host = Host(threads)
    assert host.run(cancel=1) == entry.CANCELLED
    assert not host.cells.any()


@any_threads
def test_a_cancelled_run_stops_at_the_next_box(threads):
    host = Host(threads, polls=2)
    assert host.run() == entry.CANCELLED
    assert host.polls == 0 and host.cells.max() == 1 and 0 < host.cells.sum() < BOXES // 10


@any_threads
def test_a_doubt_stops_the_run(threads):
    host = Host(threads)
    host.cells[10] = -5
    assert host.run() == entry.IN_DOUBT
    assert host.cells.tolist() == [1] * 10 + [-4] + [0] * (BOXES - 11)


@pytest.mark.parametrize("threads", [1, 3])
def test_any_allocation_may_fail(threads):
    a_section = 2 + threads  # the table of addresses, the shared buffer, and each thread's
    for blocks in range(SECTIONS * a_section):
        host = Host(threads, blocks)
        assert host.run() == entry.NO_MEMORY
        assert host.cells.tolist() == [blocks // a_section] * BOXES
    assert Host(threads, SECTIONS * a_section).run() == entry.DONE


def test_what_a_guests_allocator_raises_reaches_the_caller():
    def attempt(blocks):
        def allocate(size):
            if not next(left, False):
                raise OSError("no more mappings")
            return np.empty(size, np.uint8)

        left, cells = iter([True] * blocks), np.zeros(BOXES, np.int64)
        try:
            with Guest(allocate).hosting(), borrowing(1):
                Plan(write, None, (), 1).run(cells)
        except OSError:
            return None
        return cells

    # Each allocation fails in turn: those of the set-up, and then those of the run.
    first = next(blocks for blocks in range(200) if attempt(blocks) is not None)
    assert first > 3 * SECTIONS
    assert (attempt(first) == SECTIONS).all()


def test_an_address_does_not_keep_its_callback_alive():
    """Or fenced blocks would pile up until a collection, past the limit on a process's mappings."""
    callback = function(0, lambda: 7)
    gone = weakref.ref(callback)
    gc.disable()
    try:
        assert function(0, address_of(callback))() == 7
        del callback
        assert gone() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("threads", [1, 2, 3, 7])
def test_each_thread_keeps_its_place_in_scratch_and_all_fit(threads):
    allocate, unit = function(4, native.allocate.address()), entry.ALIGNMENT
    size = 40 * unit * threads + 64

    def places(shared, private, used):
        arena = np.array(native.ARENA.pack(start=unit, size=size, alignment=unit), "int64")
        asked = [(shared, 0), *((private, thread) for thread in range(used))]
        starts = [allocate(arena.ctypes.data, n * unit, thread, threads) for n, thread in asked]
        ends = [start + n * unit for start, (n, _) in zip(starts, asked, strict=True)]
        assert all(
            end <= start for end, start in zip([unit, *ends], [*starts, unit + size], strict=True)
        )
        return starts[2:]

    assert places(1, 3, threads) == places(9, 31, threads)
    for used in range(1, threads + 1):
        for private in range(1, 40 * threads // used + 1):
            places(40 * threads - used * private, private, used)
