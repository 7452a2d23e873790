"""Which outputs share a vector, and how their cells are read and written in place."""

from typing import NamedTuple

from convgrad.cpu.kernels.formats import Format
from convgrad.jit.machine import prefetch
from convgrad.jit.values import F32, I64, Pointer, Type, Value, concatenate, shuffle

BATCH, CHANNEL = 0, 1
_AHEAD = 4096  # bytes


class Lanes(NamedTuple):
    """A vector holds `groups` runs of `run` neighbouring outputs. Axes are (N, C, *space).

    Runs lie along the channels or the last axis, and groups along the batch or the channels, so
    an image too narrow to fill a vector shares it with other channels.
    """

    taps: tuple[int, ...]  # unrolled; 0 where they are counted, and clipped, at run time
    channels_last: bool
    run: int = 1
    run_axis: int = CHANNEL
    groups: int = 1
    group_axis: int = BATCH
    dense: frozenset[int] = frozenset()  # the arrays in which a run's elements are adjacent
    paired: bool = False  # stride 2 along a run: adjacent cells hold two taps, interleaved
    adds: bool = True  # to the gradient; otherwise each of its cells is in exactly one window

    @property
    def width(self) -> int:
        return self.run * self.groups

    def along(self, axis: int) -> int:
        """The number of outputs that a vector covers along an axis."""
        run = self.run if axis == self.run_axis else 1
        return run * (self.groups if axis == self.group_axis else 1)

    def numbers(self, scalar: Type, axis: int) -> Value:
        """Each lane's distance from the first, along an axis."""
        by_run = self.run > 1 and axis == self.run_axis
        period = self.along(axis)
        steps = [(i if by_run else i // self.run) % period for i in range(self.width)]
        return concatenate([scalar(step) for step in steps])


class Port:
    """One array inside a kernel. An offset is that of the first lane's element, in bytes."""

    def __init__(
        self, base: Pointer, form: Format, lanes: Lanes, dense: bool, pitches: list[Value]
    ) -> None:
        self.base, self.form, self._lanes = base, form, lanes
        self._piece = lanes.run if dense else 1
        self._groups = [pitches[lanes.group_axis] * g for g in range(lanes.groups)]
        along = [I64(0)] if dense else [pitches[lanes.run_axis] * i for i in range(lanes.run)]
        self._pieces = [group + step for group in self._groups for step in along]

    def read(self, offset: Value, scalar: Type) -> Value:
        return self._read(offset, self._pieces, scalar.times(self._piece))

    def write(self, offset: Value, value: Value) -> None:
        self._write(offset, self._pieces, value)

    def add(self, offset: Value, value: Value) -> None:
        self._add(offset, self._pieces, value)

    def read_pair(self, offset: Value, scalar: Type) -> tuple[Value, Value]:
        """The tap at `offset` and the next one."""
        both = self._read(offset, self._groups, scalar.times(2 * self._lanes.run))
        even, odd = (shuffle(both, both, range(at, both.type.lanes, 2)) for at in (0, 1))
        return even, odd

    def add_pair(self, offset: Value, even: Value, odd: Value) -> None:
        count = self._lanes.width
        both = shuffle(even, odd, [i // 2 + i % 2 * count for i in range(2 * count)])
        self._add(offset, self._groups, both)

    def _add(self, offset: Value, pieces: list[Value], value: Value) -> None:
        if self._lanes.adds:
            kind = value.type.times(value.type.lanes // len(pieces))
            value = self._read(offset, pieces, kind) + value
        self._write(offset, pieces, value, fetches=not self._lanes.adds)

    def _fetch_ahead(self, first: Pointer, pieces: list[Value], count: int) -> None:
        """Windows visit lines in an order that the processor's own prefetching follows badly."""
        if len(pieces) == 1 and count * self.form.size >= 32:
            for at in range(0, count * self.form.size, 64):
                prefetch(first + pieces[0] + (_AHEAD + at))

    def _read(self, offset: Value, pieces: list[Value], kind: Type) -> Value:
        first = self.base + offset
        self._fetch_ahead(first, pieces, kind.lanes)
        return concatenate([self.form.read(first + piece, kind) for piece in pieces])

    def _write(
        self, offset: Value, pieces: list[Value], value: Value, fetches: bool = True
    ) -> None:
        first, size = self.base + offset, value.type.lanes // len(pieces)
        if fetches:
            self._fetch_ahead(first, pieces, size)
        if value.type.is_float:
            value = value.to(self.form.type if self.form.size > 2 else F32)
        for i, piece in enumerate(pieces):
            picks = range(i * size, (i + 1) * size)
            part = value[i] if size == 1 else shuffle(value, value, picks)
            if value.type.is_float:
                self.form.write(first + piece, part)
            else:
                (first + piece).store(part)
