"""The C entry of every program: `int64 run(program, void **arguments, runtime)`.

A program is a list of *sections*. Each has buffers of its own and repeats its stages for some
*rounds*, so that what one stage leaves for the next stays bounded whatever the batch.
"""

from convgrad.cpu.runtime.driver import JOB, RUNTIME, STAGE, is_stopped
from convgrad.jit import kernel
from convgrad.jit.control import call, finish, loop, repeat, when
from convgrad.jit.record import Fields, Record
from convgrad.jit.values import I64, Pointer, Value, Variable, minimum, select, stack

STATUSES = 9
DONE, IN_DOUBT, CANCELLED, NO_MEMORY, NOT_FINITE, MENDED, SEPARABLE, NOISY, SPARSE = range(STATUSES)
"""A doubt stops the run, and so does a weight that is separable or mostly zeros. `NOT_FINITE` and
`MENDED` tell of a whole run that met sums which were not finite, and left them so, or did them
again. `NOISY` tells of one whose weight gradient is small beside its rounding error."""

ALIGNMENT = 128
"""Buffers take whole pairs of cache lines, since some processors fetch those together."""

MOST_ARGUMENTS = 9
CONSTANTS_SLOT, FIRST_ARGUMENT = 1, 2

PROGRAM = Record("drive arguments sections* count constants")
SECTION = Record("buffers* buffer_count threads rounds stages* count")
"""A buffer is two words: its bytes, and whether each thread has its own."""

SEQUENCE = Record("run arguments calls*")  # `arguments` is where a program has it
CALL = Record(f"program places:{2 * MOST_ARGUMENTS}")
"""An argument's place is the number of a base, and an offset from that."""
NO_BASE, ARENA_BASE = 2, 3


def _reserve(program: Fields, section: Fields, arguments: Pointer, state: Pointer) -> None:
    """Give each thread a table of addresses: 0, the constants, the arguments and the buffers."""
    host, given = RUNTIME.read(JOB.read(state).runtime), FIRST_ARGUMENT + program.arguments

    def allocate(size: Value, thread: Value) -> Value:
        address = call(host.allocate, host.memory, size, thread, host.threads)
        with when(address.equals(0)):
            call(host.release, host.memory)
            finish(NO_MEMORY)
        return address

    threads, slots = minimum(section.threads, host.threads), given + section.buffer_count
    first = Pointer.at(allocate(8 * slots * threads, I64(0)))
    JOB.write(state, buffers=first.address, slots=slots)
    for thread in loop(threads):
        table = first + 8 * slots * thread
        table[0], table[CONSTANTS_SLOT] = 0, program.constants
        for i in loop(program.arguments):
            table[FIRST_ARGUMENT + i] = arguments[i]
        for i in loop(section.buffer_count):
            table[given + i] = first[given + i]
            with when(thread.equals(0) | section.buffers[2 * i + 1].differs(0)):
                table[given + i] = allocate(section.buffers[2 * i], thread)


def _run_stage(drive: Value, record: Pointer, first: Value, state: Pointer) -> None:
    host, stage = RUNTIME.read(JOB.read(state).runtime), STAGE.read(record)
    boxes = minimum(stage.span, stage.boxes - first)
    fewer = (boxes * stage.parts + stage.span - 1) // stage.span
    parts = select(boxes < stage.span, fewer, stage.parts)
    JOB.write(state, stage=record.address, first=first, boxes=boxes, parts=parts)
    chunks = parts * stage.blocks
    threads = minimum(minimum(stage.threads, host.threads), chunks)
    with when(threads > 1):
        call(host.parallel_for, host.team, threads, drive, state, chunks)
    with when(threads.equals(1)):
        chunk = Variable(0)
        for _ in repeat(lambda: (chunk < chunks) & ~is_stopped(state)):
            call(drive, state, chunk.get(), I64(0))
            chunk.add(1)
    with when(is_stopped(state)):
        call(host.release, host.memory)
        finish(select(host.cancel.differs(0), CANCELLED, JOB.read(state).doubt[0]))


@kernel
def run(description: Pointer, arguments: Pointer, runtime: Pointer) -> None:
    program, state = PROGRAM.read(description), stack(I64, JOB.words)
    JOB.write(state, runtime=runtime.address, unpolled=0)
    doubt, noise = JOB.read(state).doubt, JOB.read(state).noise
    doubt[0] = doubt[1] = doubt[2] = noise[0] = noise[1] = 0
    for number in loop(program.count):
        section = SECTION.read(Pointer.at(program.sections[number]))
        _reserve(program, section, arguments, state)
        for turn in loop(section.rounds):
            for i in loop(section.count):
                record = Pointer.at(section.stages[i])
                stage = STAGE.read(record)
                repeats = stage.every_round.differs(0)
                first = select(repeats, turn * stage.span, 0)
                own_turn = select(stage.is_late.differs(0), section.rounds - 1, 0)
                with when((repeats | turn.equals(own_turn)) & (first < stage.boxes)):
                    _run_stage(program.drive, record, first, state)
        call(RUNTIME.read(runtime).release, RUNTIME.read(runtime).memory)
    status = select(noise[0] > noise[1], NOISY, select(doubt[2].differs(0), MENDED, DONE))
    finish(select(doubt[1].differs(0), NOT_FINITE, status))


@kernel
def run_each(description: Pointer, arguments: Pointer, runtime: Pointer) -> None:
    """The entry of a `SEQUENCE` of programs. Its arguments are the bases and an arena.

    The first two bases are the range of calls to make. If one leaves work undone, its number is
    left in the first.
    """
    sequence, bases = SEQUENCE.read(description), Pointer.at(arguments[0])
    bases[ARENA_BASE], own = arguments[1], stack(I64, MOST_ARGUMENTS)
    for number in loop(bases[1], bases[0]):
        each = CALL.read(sequence.calls + number * (8 * CALL.words))
        for i in loop(MOST_ARGUMENTS):
            own[i] = bases[each.places[2 * i]] + each.places[2 * i + 1]
        status = call(sequence.run, each.program, own, runtime)
        with when(status.differs(DONE) & status.differs(MENDED)):
            bases[0] = number
            finish(status)
