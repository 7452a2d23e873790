"""Fetching the next box from memory while the tile works on this one.

A box is too short, and in too many pieces, for the processor's own prefetcher. So a step lists the
cache lines of the box that its thread should get next, and `tile` or `slide` asks for one of them
after every few products. Only hints come of this, so a wrong guess costs nothing but time.
"""

from convgrad.cpu.runtime.driver import (
    BOX_AXES,
    FIRST_BOX_AXIS,
    FRAME,
    REF_WORDS,
    following,
    resolve,
)
from convgrad.cpu.runtime.memory import LINE
from convgrad.jit import kernel
from convgrad.jit.control import finish, loop, when
from convgrad.jit.record import Record
from convgrad.jit.values import (
    BOOL,
    I64,
    Pointer,
    Value,
    Variable,
    concatenate,
    maximum,
    minimum,
    select,
)

OVERRUN = 144
"""A kernel that begins within the list may read so many entries past its end."""

_MOST_LINES, _AXES, _SOME = 6 << 10, 1 + BOX_AXES, I64.times(4)
LIST_BYTES = 8 * (_MOST_LINES + OVERRUN)

STRETCH = Record("index origin box_step extent step size stride")
"""Along one axis, `extent` cells that are `step` apart, from `origin + box_step * index`."""
REGION = Record(f"array:{REF_WORDS} stretches:{_AXES * STRETCH.words} is_next")
"""Its stretches come innermost first. It is of the next box, or else of this one."""
FORESEE = Record(f"lines:{REF_WORDS} regions* count")


def _list(region: Pointer, frame: Pointer, lines: Pointer, room: Value) -> Value:
    """Write an address in each of the region's lines, and return how many they are."""
    args, index = REGION.read(region), FRAME.read(frame).index + 8 * FIRST_BOX_AXIS
    first = Variable(resolve(args.array, frame).address)

    def stretch(a: Value) -> tuple[Value, Value, Value]:
        own = STRETCH.read(args.stretches + a * (8 * STRETCH.words))
        start = own.origin + own.box_step * index[own.index]
        end = minimum(start + (own.extent - 1) * own.step + 1, own.size)
        start = maximum(start, 0)
        count = Variable(maximum(end - start, 0))
        with when(own.step > 1):
            count.set((count + own.step - 1) // own.step)
        return start * own.stride, count.get(), own.stride * own.step

    # The inner axes that leave no whole line out make one run.
    length, joined, joins = Variable(0), Variable(0), Variable(BOOL(1))
    for a in loop(_AXES):
        offset, count, stride = stretch(a)
        first.add(offset)
        joins.set(joins & (count > 0) & (count.equals(1) | stride.below(length + 2 * LINE)))
        length.add(select(joins, (count - 1) * stride, 0))
        joined.add(select(joins, 1, 0))
    listed = Variable(minimum((length + (2 * LINE - 1)) >> 6, room))
    steps = concatenate([I64(k * LINE) for k in range(_SOME.lanes)])
    for k in loop(listed, step=_SOME.lanes):
        (lines + 8 * k).store(minimum(steps + k * LINE, _SOME(length.get())) + first.get())
    for a in loop(_AXES, start=joined.get()):
        _, count, stride = stretch(a)
        each, count = listed.get(), minimum(count, room // maximum(listed, 1))
        for i in loop(count, start=1):
            for k in loop(each, step=_SOME.lanes):
                (lines + 8 * (i * each + k)).store((lines + 8 * k).load(_SOME) + i * stride)
        listed.set(each * count)
    return listed.get()


@kernel
def foresee(arguments: Pointer, frame: Pointer) -> None:
    """List the lines of some regions, and leave the list in the frame."""
    args, ahead = FORESEE.read(arguments), FRAME.read(frame).ahead
    with when(args.count.equals(0)):
        finish()
    lines, count, then = resolve(args.lines, frame), Variable(0), following(frame)
    for number in loop(args.count):
        region = args.regions + number * (8 * REGION.words)
        own = select(REGION.read(region).is_next.equals(1), then.address, frame.address)
        count.add(_list(region, Pointer.at(own), lines + 8 * count, _MOST_LINES - count))
    ahead[0], ahead[1] = lines.address, (lines + 8 * count).address
    for k in loop(OVERRUN, step=_SOME.lanes):  # a wild address would cost a walk of the page tables
        (lines + 8 * (count + k)).store(_SOME(frame.address))
