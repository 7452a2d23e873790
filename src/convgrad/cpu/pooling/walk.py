"""The loops that every pooling kernel shares: over a box of outputs, and over a window's taps.

A *stream* is a number that is linear in the output's position and in the tap: the byte offset in
one of the four arrays, or the tap's flattened position in the input. The batch and the channels
are axes like any other, with one tap.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from convgrad.cpu.kernels.formats import Format
from convgrad.cpu.pooling.lanes import Lanes, Port
from convgrad.cpu.runtime.driver import (
    FRAME,
    GROUP_BLOCK,
    INDICES,
    REF_WORDS,
    TARGET_BLOCK,
    resolve,
)
from convgrad.jit.control import loop, when
from convgrad.jit.record import Record
from convgrad.jit.values import (
    BOOL,
    I32,
    I64,
    Pointer,
    Type,
    Value,
    Variable,
    maximum,
    minimum,
    select,
)

X, DX, OUT, WINNERS, CELL = STREAMS = range(5)
"""The input, its gradient, the output (or its gradient, or the columns), and the indices."""

AXES = 6
AXIS = Record("low high box unit taps stride dilation before real_end padded_end pitches:5 steps:5")
"""Outputs `low` to `high` are wanted, `box` at a time. Fewer than `unit` that are left over go with
the box before them. Streams move by `pitches` an output and `steps` a tap."""

WALK = Record(
    f"arrays:{CELL * REF_WORDS} origins:5 cells sizes:4 strides:4 axes:{AXES * AXIS.words}"
)
"""`cells`, `sizes` and `strides` describe the space that user-supplied indices point into."""

Offsets = list[Value]


class Axis:
    """An `AXIS` record, loaded once, with its range cut down to the chunk's box."""

    def __init__(self, record: Pointer, index: Value) -> None:
        fields = AXIS.read(record)
        low, end = fields.low + index * fields.box, fields.high
        self.low = select((index > 0) & (low + fields.unit > end), end, low)
        self.high = select(low + fields.box + fields.unit > end, end, low + fields.box)
        self.taps, self.stride, self.dilation = fields.taps, fields.stride, fields.dilation
        self.before, self.real_end = fields.before, fields.real_end
        self.padded_end = fields.padded_end
        self.pitches: Offsets = [fields.pitches[stream] for stream in STREAMS]
        self.steps = [fields.steps[stream] for stream in STREAMS]

    def taps_below(self, output: Value, end: Value | int) -> Value:
        """How many of an output's taps lie before input cell `end`."""
        room = Variable(maximum(self.before - output * self.stride + end, 0))
        with when(self.dilation > 1):
            room.set((room + self.dilation - 1) // self.dilation)
        return minimum(room.get(), self.taps)


class Span(NamedTuple):
    """Where a vector is along one axis, and which of its taps are real cells."""

    output: Value
    repeated: Value  # lanes that the vector before has already done
    first: Value
    taps: Value


def _moved(offsets: Offsets, steps: Offsets, count: Value | int) -> Offsets:
    return [offset + step * count for offset, step in zip(offsets, steps, strict=True)]


def box_indices(frame: Pointer, count: int) -> list[Value]:
    """The box's number along each of so many axes."""
    indices = [GROUP_BLOCK, TARGET_BLOCK, *range(INDICES - count + 2, INDICES)]
    return [FRAME.read(frame).index[index] for index in indices]


class Walk:
    def __init__(
        self, arguments: Pointer, frame: Pointer, forms: Sequence[Format | None], lanes: Lanes
    ) -> None:
        self.fields, self.lanes = WALK.read(arguments), lanes
        self.axes = [
            Axis(self.fields.axes + 8 * AXIS.words * a, index)
            for a, index in enumerate(box_indices(frame, len(lanes.taps)))
        ]
        self.ports = {
            slot: Port(
                resolve(self.fields.arrays + 8 * REF_WORDS * slot, frame),
                form,
                lanes,
                slot in lanes.dense,
                [axis.pitches[slot] for axis in self.axes],
            )
            for slot, form in enumerate(forms)
            if form is not None
        }

    def windows(self) -> Iterator[Window]:
        """Every vector of outputs in the box. A ragged end overlaps the vector before it."""
        space = list(range(2, len(self.axes)))
        order = [0, *space, 1] if self.lanes.channels_last else [0, 1, *space]
        return self._descend(order, [self.fields.origins[stream] for stream in STREAMS], {})

    def _descend(
        self, order: list[int], offsets: Offsets, spans: dict[int, Span]
    ) -> Iterator[Window]:
        if not order:
            yield Window(self, offsets, [spans[a] for a in sorted(spans)])
            return
        a = order[0]
        axis, width = self.axes[a], self.lanes.along(a)
        last = axis.high - width
        for start in loop(axis.high, start=axis.low, step=width):
            output = minimum(start, last) if width > 1 else start
            first, count = I64(0), I64(self.lanes.taps[a])
            if not self.lanes.taps[a]:
                first = axis.taps_below(output, 0)
                count = maximum(axis.taps_below(output, axis.real_end) - first, 0)
            span = Span(output, start - output, first, count)
            moved = _moved(offsets, axis.pitches, output)
            yield from self._descend(order[1:], moved, {**spans, a: span})


class Window:
    """The windows of one vector of outputs. They are all clipped alike."""

    def __init__(self, walk: Walk, offsets: Offsets, spans: list[Span]) -> None:
        self.lanes, self.axes, self.ports = walk.lanes, walk.axes, walk.ports
        self.offsets, self.spans = offsets, spans
        self.first_tap = offsets
        self._counts = [n or span.taps for n, span in zip(self.lanes.taps, spans, strict=True)]
        self.empty = self.clipped = BOOL(0)
        for axis, span, unrolled in zip(self.axes, spans, self.lanes.taps, strict=True):
            if not unrolled:
                self.first_tap = _moved(self.first_tap, axis.steps, span.first)
                self.empty |= span.taps.equals(0)
                self.clipped |= span.taps < axis.taps

    def cells(self, scalar: Type) -> Iterator[tuple[Offsets, Value]]:
        """Each real tap in row-major order, with the input's values there."""
        for even, odd, fresh in self._pairs():
            if odd is None:
                yield even, self.ports[X].read(even[X], scalar)
                continue
            values = self.ports[X].read_pair(even[X], scalar)
            if fresh:
                yield even, values[0]
            yield odd, values[1]

    def first_positions(self, scalar: Type) -> Value:
        """The flattened position of each lane's first real tap."""
        last = len(self.axes) - 1
        apart = self.lanes.numbers(scalar, last) * self.axes[last].pitches[CELL].to(scalar)
        return apart + self.first_tap[CELL].to(scalar)

    def distance(self, tap: Offsets, scalar: Type) -> Value:
        """From there to a tap. It is the same in every window, and so is worked out only once."""
        return (tap[CELL] - self.first_tap[CELL]).to(scalar)

    def real_taps(self) -> Iterator[Offsets]:
        return self._taps(self.first_tap, self._counts, 2)

    def spread(self, share: Callable[[Offsets], Value], only_pair: int | None = None) -> None:
        """Add `share(tap)` to the input's gradient at each real tap, or at one pair of each row."""
        new = BOOL.times(self.lanes.width)(1)
        for a, span in enumerate(self.spans):
            if self.lanes.adds and self.lanes.along(a) > 1:
                new &= self.lanes.numbers(I32, a) >= span.repeated.to(I32)
        for even, odd, fresh in self._pairs(only_pair):
            if odd is None:
                self.ports[DX].add(even[DX], select(new, share(even), 0))
                continue
            second = select(new, share(odd), 0)
            first = select(new, share(even), 0) if fresh else second.type(0)
            self.ports[DX].add_pair(even[DX], first, second)

    def all_taps(self) -> Iterator[Offsets]:
        """Each tap, padding included."""
        return self._taps(self.offsets, [axis.taps for axis in self.axes], 2)

    def _pairs(self, only: int | None = None) -> Iterator[tuple[Offsets, Offsets | None, bool]]:
        """(tap, the next tap if paired, whether the first of them is yet to be visited)."""
        if not self.lanes.paired:
            for tap in self.real_taps():
                yield tap, None, True
            return
        width, steps = self.lanes.taps[-1], self.axes[-1].steps
        for row in self._taps(self.first_tap, self._counts[:-1], 2):
            for k in range(0, width, 2) if only is None else [2 * only]:
                # An odd tap pairs with the one before it, so nothing past the window is touched.
                at = min(k, width - 2)
                yield _moved(row, steps, at), _moved(row, steps, at + 1), at == k

    def _taps(self, offsets: Offsets, counts: Sequence[Value | int], a: int) -> Iterator[Offsets]:
        if a == len(counts):
            yield offsets
            return
        count = counts[a]
        for k in range(count) if isinstance(count, int) else loop(count):
            yield from self._taps(_moved(offsets, self.axes[a].steps, k), counts, a + 1)
