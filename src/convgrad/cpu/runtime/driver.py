"""What a thread does with a chunk: find its place in a stage's grid, and run scripts there.

The grid has three axes of channel *blocks* and five of *boxes* (the batch, then space). A chunk
is one block and a run of boxes, called a *part*. A script is a list of kernels with their
arguments; the last block or box along an axis may be smaller, and then has its own scripts. A
kernel whose result is not 0 ends its script.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from convgrad.jit import kernel
from convgrad.jit.control import call, finish, loop, repeat, when
from convgrad.jit.record import Fields, Record
from convgrad.jit.values import I64, Pointer, Value, Variable, minimum, select, stack

BLOCK_AXES, BOX_AXES = 3, 5
PART, SEAT, GROUP_BLOCK, TARGET_BLOCK, SOURCE_BLOCK, FIRST_BOX_AXIS = range(6)
"""A frame's indices. A box's *seat* is its number within the round."""
INDICES = FIRST_BOX_AXIS + BOX_AXES

FRAME = Record(f"buffers* job* again next:2 ahead:2 index:{INDICES}")
"""A kernel's second argument: where the buffers are, and where in the grid it is.

`again` is 1 if the chunk's closing script has run before, so that it should add to its results.
`next` is the block and the box that the thread is likely to get next. `ahead` is the start and the
end of a list of cache lines to fetch.
"""

REF_WORDS = 2 + INDICES
"""A buffer's slot, an offset, and the bytes to move for each step along each index."""

STAGE = Record(
    "counts:8 variant:8 scripts* blocks boxes parts span every_round is_late turns threads "
    "box_cycles"
)
"""`variant[a]` is added to the scripts' number where index a is at its last value. A round deals
`span` boxes to `parts` parts, each of which runs as so many smaller ones would, in `turns`. A
stage that is not in `every_round` is in the first, or if it `is_late` in the last."""

RUNTIME = Record("allocate release memory parallel_for team threads poll cancel")
"""What a host lends to a program.

allocate(memory, bytes, thread, threads)
                           returns an address on a cache line, or 0. Thread 0 asks for shared ones
release(memory)            takes back all that was allocated
parallel_for(team, threads, work, job, count)
                           calls `work(job, chunk, thread)` once for each chunk, or until that is
                           not 0. Thread 0 is the caller, which may pass chunk -1 while it waits
poll(runtime)              is called on thread 0 now and then, unless it is 0
cancel                     may be set by anyone, to stop the run at each thread's next box
"""

JOB = Record("runtime* stage* buffers* slots first boxes parts doubt:3 noise:6 unpolled:16")
"""A stage's round, on the caller's stack. Only the caller writes `unpolled`, which lies apart.

`noise` has the bits of two floats: the size that a weight gradient needs, and the size it has."""

POLL_CYCLES = 100_000_000
LONGEST_SUM = 512
"""In boxes. A longer running sum would lose accuracy."""


def along_axes(sizes: Sequence[Any]) -> list[Any]:
    """For a record's field that has a word for each of the most axes that a box can have."""
    return [*sizes, *[0] * (BOX_AXES - len(sizes))]


def resolve(ref: Pointer, frame: Pointer) -> Pointer:
    """The address that a reference has at the frame's place in the grid."""
    fields = FRAME.read(frame)
    address = fields.buffers[ref[0]] + ref[1]
    for axis in range(INDICES):
        address += ref[2 + axis] * fields.index[axis]
    return Pointer.at(address)


def report_doubt(frame: Pointer, status: int = 1) -> None:
    """Stop the run with one of the entry's statuses, so that another program does its work."""
    JOB.read(FRAME.read(frame).job).doubt[0] = status


def report_non_finite(total: Value, frame: Pointer, mended: bool = False) -> None:
    """Unless `total`, a sum of results, is finite, say so when the run has ended."""
    with when((total - total).sum().differs(0)):
        JOB.read(FRAME.read(frame).job).doubt[1 + mended] = 1


def copied(frame: Pointer) -> Pointer:
    """A frame of the kernel's own, in which to run steps at other places of the grid."""
    own = stack(I64, FRAME.words)
    for word in range(FRAME.words):
        own[word] = frame[word]
    return own


def _locate(frame: Pointer, stage: Fields, flat: Value, first: int, axes: int) -> Value:
    """Set some of the indices from their flat number. Return what they add to the scripts'."""
    index, rest, variant = FRAME.read(frame).index, Variable(flat), Variable(0)
    for back in loop(axes):
        axis = first + axes - 1 - back
        count = stage.counts[axis]
        index[GROUP_BLOCK + axis] = 0
        with when(count > 1):  # a division takes longer than many a small box
            index[GROUP_BLOCK + axis] = place = rest % count
            rest.set(rest // count)
            variant.add(select(place.equals(count - 1), stage.variant[axis], 0))
    return variant.get()


def following(frame: Pointer) -> Pointer:
    """A frame for the block and the box that are likely to come next."""
    own, fields = copied(frame), FRAME.read(frame)
    stage = STAGE.read(JOB.read(fields.job).stage)
    _locate(own, stage, fields.next[0], 0, BLOCK_AXES)
    _locate(own, stage, fields.next[1], BLOCK_AXES, BOX_AXES)
    return own


def _poll(state: Pointer, cycles: Value | int) -> None:
    """Count the caller's work by its estimate, which spares reading a clock."""
    job = JOB.read(state)
    job.unpolled[0] += cycles
    with when(job.unpolled[0] >= POLL_CYCLES):
        job.unpolled[0] = 0
        with when(RUNTIME.read(job.runtime).poll.differs(0)):
            call(RUNTIME.read(job.runtime).poll, job.runtime)


def is_stopped(state: Pointer) -> Value:
    job = JOB.read(state)
    word: Value = job.doubt[0] | RUNTIME.read(job.runtime).cancel
    return word.differs(0)


@kernel
def drive(state: Pointer, chunk: Value, thread: Value) -> None:
    """Run a chunk. The result is not 0 if the run has been stopped, so that no more need follow."""
    with when(chunk < 0):
        _poll(state, POLL_CYCLES)
        finish()
    job = JOB.read(state)
    stage = STAGE.read(job.stage)
    frame = stack(I64, FRAME.words)
    index = FRAME.read(frame).index

    def run(scripts: Value, which: int) -> None:
        script = Pointer.at(stage.scripts[3 * scripts + which])
        step = Variable(0)
        for _ in repeat(lambda: step < script[0]):
            ends = call(script[1 + 2 * step], script[2 + 2 * step], frame).differs(0)
            step.set(select(ends, script[0], step + 1))

    index[PART] = part = chunk // stage.blocks
    number, then, ahead = chunk % stage.blocks, FRAME.read(frame).next, FRAME.read(frame).ahead
    block = _locate(frame, stage, number, 0, BLOCK_AXES)
    ahead[0] = ahead[1] = 0
    members = job.parts * stage.turns
    each, extra = job.boxes // members, job.boxes % members

    def first_box(member: Value) -> Value:
        box: Value = member * each + member * extra // members
        return box

    def sums() -> Iterator[tuple[Value, Value]]:
        for member in loop((part + 1) * stage.turns, start=part * stage.turns):
            end = first_box(member + 1)
            for first in loop(end, start=first_box(member), step=LONGEST_SUM):
                yield first, minimum(first + LONGEST_SUM, end) - 1

    start, stop = (first_box(n * stage.turns) for n in (part, part + 1))
    for first, last in sums():
        again = select(first > start, 1, 0)
        buffers = job.buffers + 8 * thread * job.slots
        FRAME.write(frame, buffers=buffers.address, job=state.address, again=again)
        for seat in loop(last + 1, start=first):
            with when(thread.equals(0)):
                _poll(state, stage.box_cycles)
            with when(is_stopped(state)):
                finish(1)
            index[SEAT] = seat
            moves_on = (seat + 1).equals(stop)
            stays = moves_on & (number + 1 < stage.blocks)  # with these boxes, in the next block
            then[0] = select(moves_on, select(stays, number + 1, 0), number)
            then[1] = job.first + select(stays, start, seat + 1)
            scripts = block + _locate(frame, stage, job.first + seat, BLOCK_AXES, BOX_AXES)
            with when(seat.equals(first)):
                run(scripts, 0)
            run(scripts, 1)
            with when(seat.equals(last)):
                run(scripts, 2)
