"""What each operation does with one vector of windows, and the kernels around that."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from convgrad.cpu.kernels.formats import Format
from convgrad.cpu.pooling.lanes import Lanes
from convgrad.cpu.pooling.walk import DX, OUT, WINNERS, Offsets, Walk, Window, X
from convgrad.cpu.runtime.driver import BOX_AXES, FRAME, INDICES, REF_WORDS, report_doubt, resolve
from convgrad.jit import kernel
from convgrad.jit.control import call, finish, loop, when
from convgrad.jit.record import Record
from convgrad.jit.values import BOOL, F32, I32, I64, Pointer, Type, Value, Variable, maximum, select


class Task(NamedTuple):
    """All that is compiled in, but for the lanes."""

    operation: Operation
    forms: tuple[Format | None, ...] = ()  # of each array that is used
    sums: Type = F32
    position: Type = I32  # holds a flattened position
    largest: bool = True
    count_padding: bool = False
    lookup_rank: int = 1  # the axes that an index is split into


class Run(NamedTuple):
    """A kernel's call: its task, and the space that indices point into."""

    task: Task
    cells: Value
    sizes: list[Value]
    strides: list[Value]
    refused: Variable  # in each lane, whether it met an index that it cannot use
    pair: int | None = None  # the only pair of taps that this sweep adds


Operation = Callable[[Window, Run], None]


def _bits(form: Format) -> Type:
    return Type(False, 8 * form.size)


class Order(NamedTuple):
    """How cells are compared: as which type, and what none of them loses to."""

    scalar: Type
    worst: float
    largest: bool
    shift: int = 0

    @classmethod
    def of(cls, form: Format, largest: bool) -> Order:
        if form.kind not in ("b", "i", "u"):
            scalar = form.type if form.size > 2 else F32
            return cls(scalar, float("-inf" if largest else "inf"), largest)
        top = 1 << 8 * form.size - 1
        return cls(_bits(form), -top if largest else top - 1, largest, -top * (form.kind != "i"))

    def flip(self, value: Value) -> Value:
        """To or from what is compared: with the top bit flipped, unsigned order is signed order."""
        return value + self.shift if self.shift else value

    def exceeds(self, later: Value, best: Value | float) -> Value:
        """As `beats`, if there is no NaN."""
        return later > best if self.largest else later < best

    def beats(self, later: Value, best: Value) -> Value:
        return ~(later <= best if self.largest else later >= best) & best.equals(best)


def _winner(window: Window, task: Task) -> tuple[Value, Value]:
    """The best value, and how far it is from its window's first tap."""
    order, count = Order.of(window.ports[X].form, task.largest), window.lanes.width
    best = Variable(order.scalar.times(count)(order.worst))
    where = Variable(task.position.times(count)(0))
    for tap, value in window.cells(order.scalar):
        value, old = order.flip(value), best.get()
        wins = order.beats(value, old)
        best.set(select(wins, value, old))
        where.set(select(wins, where.type(window.distance(tap, task.position)), where))
    return order.flip(best.get()), where.get()


def extreme(window: Window, run: Run) -> None:
    best, where = _winner(window, run.task)
    window.ports[OUT].write(window.offsets[OUT], best)
    if WINNERS in window.ports:
        where += window.first_positions(run.task.position)
        window.ports[WINNERS].write(
            window.offsets[WINNERS], select(window.empty, -1, where).to(I64)
        )


def any_or_all(window: Window, run: Run) -> None:
    """`extreme` for booleans, which are bytes whose highest value is 1."""
    extreme(window, run)
    if not run.task.largest:
        with when(window.empty):
            window.ports[OUT].write(window.offsets[OUT], Type(False, 8, window.lanes.width)(1))


def extreme_grad(window: Window, run: Run) -> None:
    _, where = _winner(window, run.task)
    grad = window.ports[OUT].read(window.offsets[OUT], run.task.sums)
    window.spread(
        lambda tap: select(where.equals(window.distance(tap, run.task.position)), grad, 0)
    )


def credit(window: Window, run: Run) -> None:
    """`scatter` in whole vectors, for indices that each lie in their own window."""
    position = run.task.position
    index = window.ports[WINNERS].read(window.offsets[WINNERS], I64)
    where = index.to(position) - window.first_positions(position)

    def won(tap: Offsets) -> Value:
        return where.equals(window.distance(tap, position))

    found = Variable(index.to(position).equals(-1).to(position))
    for tap in window.real_taps():
        found.set(found | won(tap).to(position))
    refused = found.equals(0) | index.to(position).to(I64).differs(index)
    run.refused.set(run.refused | refused.to(I32, signed=False))
    grad = window.ports[OUT].read(window.offsets[OUT], run.task.sums)
    window.spread(lambda tap: select(won(tap), grad, 0))


def _per_tap(value: Value, window: Window, task: Task) -> Value:
    """`value` over the number of taps that count."""
    total = I64(1).to(task.sums)
    for axis, span, unrolled in zip(window.axes, window.spans, window.lanes.taps, strict=True):
        count = span.taps
        if task.count_padding and not unrolled:
            count = axis.taps_below(span.output, axis.padded_end)
        total *= maximum(count, 1).to(task.sums)
    return value / total


def average(window: Window, run: Run) -> None:
    total = Variable(run.task.sums.times(window.lanes.width)(0))
    for _, value in window.cells(run.task.sums):
        total.add(value)
    window.ports[OUT].write(window.offsets[OUT], _per_tap(total, window, run.task))


def average_grad(window: Window, run: Run) -> None:
    grad = window.ports[OUT].read(window.offsets[OUT], run.task.sums)
    share = _per_tap(grad, window, run.task)
    window.spread(lambda tap: share, run.pair)


def im2col(window: Window, run: Run) -> None:
    columns = window.ports[OUT]
    bits = _bits(columns.form)
    with when(window.clipped):
        for tap in window.all_taps():
            columns.write(tap[OUT], bits.times(window.lanes.width)(0))
    for tap, value in window.cells(bits):
        columns.write(tap[OUT], value)


def col2im(window: Window, run: Run) -> None:
    window.spread(lambda tap: window.ports[OUT].read(tap[OUT], run.task.sums), run.pair)


def _look_up(window: Window, run: Run, use: Callable[[Value], None]) -> None:
    """Call `use(byte offset)` for a good index, and raise the flag for a bad one."""
    indices = window.ports[WINNERS]
    index = indices.read(window.offsets[WINNERS], I64)
    inside = (index >= 0) & (index < run.cells)
    with when(inside):
        offset, rest = I64(0), index
        for size, stride in zip(run.sizes[:0:-1], run.strides[:0:-1], strict=True):
            offset, rest = offset + rest % size * stride, rest // size
        use(offset + rest * run.strides[0])
    with when(~inside), when(index.differs(-1) if indices.form.kind == "i" else BOOL(1)):
        run.refused.set(1)


def gather(window: Window, run: Run) -> None:
    x, bits = window.ports[X], _bits(window.ports[X].form)
    value = Variable(bits(0))
    _look_up(window, run, lambda offset: value.set(x.read(window.offsets[X] + offset, bits)))
    window.ports[OUT].write(window.offsets[OUT], value.get())


def scatter(window: Window, run: Run) -> None:
    value = window.ports[OUT].read(window.offsets[OUT], run.task.sums)
    _look_up(window, run, lambda offset: window.ports[DX].add(window.offsets[DX] + offset, value))


LOOKUPS = (gather, scatter)
AVERAGES = (average, average_grad)
FOLDABLE = (*AVERAGES, extreme, any_or_all, extreme_grad)


@kernel
def slide(arguments: Pointer, frame: Pointer, *, task: Task, lanes: Lanes) -> None:
    """Do the task where the chunk's box meets the wanted outputs. `arguments` is a `WALK`."""
    walk = Walk(arguments, frame, task.forms, lanes)
    for axis in walk.axes:
        with when(axis.high <= axis.low):
            finish()
    fields, rank = walk.fields, range(task.lookup_rank)
    space = [fields.sizes[a] for a in rank], [fields.strides[a] for a in rank]
    run = Run(task, fields.cells, *space, Variable(I32.times(lanes.width)(0)))
    sweeps: Sequence[int | None] = [None]
    if lanes.paired and task.operation in (average_grad, col2im):
        # A load that straddles two recent stores stalls, so each pair of taps has its own sweep.
        sweeps = range(-(-lanes.taps[-1] // 2))
    for pair in sweeps:
        for window in walk.windows():
            task.operation(window, run._replace(pair=pair))
    with when(run.refused.get().sum().differs(0)):
        report_doubt(frame)


PLANES = Record(f"mover to:{REF_WORDS} source:{REF_WORDS} box:{BOX_AXES} lines:15")
"""`mover` is `copy` or `clear`. It takes the last three of the five `Line`s."""


@kernel
def planes(arguments: Pointer, frame: Pointer) -> None:
    """Clear or round the channels that a chunk adds to, if the chunk is at the given box."""
    fields, index = PLANES.read(arguments), FRAME.read(frame).index
    for axis in range(BOX_AXES):
        with when(index[INDICES - BOX_AXES + axis].differs(fields.box[axis])):
            finish()
    to, source, lines = resolve(fields.to, frame), resolve(fields.source, frame), fields.lines
    for i in loop(lines[0]):
        for j in loop(lines[3]):
            offsets = (i * lines[side] + j * lines[3 + side] for side in (1, 2))
            call(fields.mover, to + next(offsets), source + next(offsets), lines + 8 * 6)
