"""The work function of every stage: find a chunk's place in a grid, and run scripts there.

The grid has three axes of channel *blocks* and five of *boxes* (the batch, then space). A chunk
is one block and a run of boxes, called a *part*. A script is a list of kernels with their
arguments; the last block or box along an axis may be smaller, and then has its own script.
"""

from __future__ import annotations

from convgrad.jit import kernel
from convgrad.jit.control import call, loop, when
from convgrad.jit.pool import ARRAYS
from convgrad.jit.record import Record
from convgrad.jit.values import I64, Pointer, Value, Variable, minimum, select, stack

BLOCK_AXES, BOX_AXES = 3, 5
INDICES = 1 + BLOCK_AXES + BOX_AXES  # the part comes first
SHARED, PRIVATE = ARRAYS, ARRAYS + 1

FRAME = Record(f"buffers:{PRIVATE + 1} index:{INDICES}")
"""A kernel's second argument: where the buffers are, and where in the grid it is."""

REF_WORDS = 2 + INDICES
"""A buffer's slot, an offset, and the bytes to move for each step along each index."""

# `variant[a]` is added to the script's number where index a is at its last value. Of the boxes
# that a part has, one round takes `span` from `first` on.
GRID = Record("counts:8 variant:8 blocks boxes parts first span before* body* after*")


def resolve(ref: Pointer, frame: Pointer) -> Pointer:
    """The address that a reference has at the frame's place in the grid."""
    fields = FRAME.read(frame)
    address = fields.buffers[ref[0]] + ref[1]
    for axis in range(INDICES):
        address += ref[2 + axis] * fields.index[axis]
    return Pointer.at(address)


def report_non_finite(total: Value, frame: Pointer) -> None:
    """Raise the run's flag unless `total`, a sum of results, is finite."""
    zero = (total - total).sum()
    with when(zero.differs(0)):
        Pointer.at(FRAME.read(frame).buffers[SHARED])[0] = 1


@kernel
def drive(parameters: Pointer, buffers: Pointer, chunk: Value, scratch: Pointer) -> None:
    grid = GRID.read(parameters)
    frame = stack(I64, FRAME.words)
    fields = FRAME.read(frame)
    for slot in range(PRIVATE):
        fields.buffers[slot] = buffers[slot]
    fields.buffers[PRIVATE] = scratch.address

    def locate(flat: Value, end: int, axes: int) -> Value:
        rest, variant = Variable(flat), Variable(0)
        for back in loop(axes):
            axis = end - 1 - back
            count = grid.counts[axis]
            index = rest % count
            fields.index[1 + axis] = index
            rest.set(rest // count)
            variant.add(select(index.equals(count - 1), grid.variant[axis], 0))
        return variant.get()

    def run(address: Value) -> None:
        script = Pointer.at(address)
        for op in loop(script[0]):
            call(script[1 + 2 * op], script[2 + 2 * op], frame)

    part = chunk // grid.blocks
    fields.index[0] = part
    block = locate(chunk % grid.blocks, BLOCK_AXES, BLOCK_AXES)
    for axis in range(1 + BLOCK_AXES, INDICES):
        fields.index[axis] = 0
    each, extra = grid.boxes // grid.parts, grid.boxes % grid.parts
    start = part * each + minimum(part, extra)
    stop = minimum(each + select(part < extra, 1, 0), grid.first + grid.span)
    run(grid.before[block])
    for box in loop(start + stop, start=start + grid.first):
        run(grid.body[block + locate(box, BLOCK_AXES + BOX_AXES, BOX_AXES)])
    run(grid.after[block])
