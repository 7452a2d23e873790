"""Boxes: the cache-sized parts of an operand that kernels work on, in scratch or in place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import gcd, prod
from typing import Literal, NamedTuple

import numpy as np

from convgrad.cpu.kernels import copy
from convgrad.cpu.kernels.formats import Format
from convgrad.cpu.kernels.transfer import AXIS, TRANSFER, extension, transfer
from convgrad.cpu.parts.phases import lead_of
from convgrad.cpu.parts.problem import DType, Fold, Operand, Work, scalar_of
from convgrad.cpu.runtime.driver import BOX_AXES, GROUP_BLOCK, INDICES, SOURCE_BLOCK, TARGET_BLOCK
from convgrad.cpu.runtime.memory import LINE
from convgrad.cpu.runtime.program import Program, Ref, Step, Table
from convgrad.cpu.runtime.sizes import Size, even, larger, real, round_up, whole
from convgrad.geometry import Array

Order = Literal["channels", "groups", "planes"]
"""What is adjacent in scratch: a cell's channels, a cell's groups, or the cells of a channel."""


def skewed(size: Size) -> Size:
    """An odd number of cache lines, so that rows this far apart spread over the cache's sets."""
    return round_up(size, LINE) | LINE


def row_pitch(size: int) -> int:
    """How far apart to put short rows: skewed only where they would crowd a few sets."""
    return int(skewed(size)) if size % (4 * LINE) == 0 else size


class Spread(NamedTuple):
    """How the cells `q * advance + offset` along one axis lie in scratch.

    There is a piece for each origin, which takes every `step`-th cell from there on.
    """

    origins: tuple[int, ...]
    step: int
    pace: int  # scratch cells from one q to the next
    reach: int

    def extent(self, positions: Size) -> Size:
        return positions * self.pace + (self.reach + 1 - self.pace)

    def cells(self, positions: Size) -> Size:
        return len(self.origins) * self.extent(positions)

    def locate(self, offsets: Array) -> tuple[Array, Array]:
        """The piece and the cell in it for each offset."""
        origins: Array = np.array(self.origins)
        if not self.reach:
            return np.searchsorted(origins, offsets), np.zeros_like(offsets)
        cell, rest = np.divmod(offsets - origins[0], self.step)
        return np.asarray(np.searchsorted(origins - origins[0], rest)), cell


def spread(offsets: Array, advance: int, positions: float, adjacent: bool = False) -> Spread:
    """The most compact way to hold the cells. With `adjacent`, one q follows the next in memory."""
    low = int(offsets.min())
    shifts = offsets - low
    span, step = int(shifts.max()), gcd(advance, int(np.gcd.reduce(shifts)))
    one = Spread((low,), step, advance // step, span // step)
    options: list[tuple[float, Spread]] = []
    if one.pace > 1:
        residues = sorted(set((shifts % advance + low).tolist()))
        options.append((1.5, Spread(tuple(residues), advance, 1, span // advance)))
    if one.reach >= 2 * len(offsets):  # a wide dilation
        options.append((1.6, Spread(tuple(sorted(set(offsets.tolist()))), advance, 1, 0)))
    if one.pace == 1 or not adjacent:
        options.insert(0, (1, one))
    return min(options, key=lambda option: option[0] * option[1].cells(positions))[1]


def ideal(halos: Sequence[float], size: Callable[[list[Size]], Size], budget: float) -> list[int]:
    """The box of an endless image that repeats the least halo: one in proportion to the halos."""

    def box(scale: float) -> list[Size]:
        return [1, *(max(round(halo * 2**scale), 1) for halo in halos[1:])]

    low, high = -8.0, 24.0
    for _ in range(9):
        middle = (low + high) / 2
        low, high = (middle, high) if size(box(middle)) <= budget else (low, middle)
    return box(low)


def fit(
    totals: Sequence[Size],
    wished: Sequence[int],
    size: Callable[[list[Size]], Size],
    budget: Size,
    units: Sequence[int],
) -> list[Size]:
    """Positions along the batch and space, in a box near the `wished` one that keeps to the budget.

    `size(box)` is linear in each axis, so the most that fits along one follows from two values.
    The inner axes start out as wished, or whole if that is not much more. Then each axis in turn
    takes what the others leave, the batch last.
    """
    box = [
        even(n, wish * 3 // 2, unit) for n, wish, unit in zip(totals, wished, units, strict=True)
    ]
    box[0] = 1
    for a in (*range(1, len(box)), 0):
        one, two = (size([*box[:a], n * units[a], *box[a + 1 :]]) for n in (1, 2))
        count = whole(larger(real(budget - one) / (two - one), 0.0)) + 1
        box[a] = even(totals[a], count * units[a], units[a])
    return box


class Side(NamedTuple):
    """An operand as a grid cuts it. The axes are the batch and then space."""

    operand: Operand
    channels: int  # in each group
    group_block: int
    channel_block: int
    channel_index: int  # the grid's index for blocks of channels
    box: Sequence[Size]  # positions along each axis
    advances: Sequence[int]
    origins: Sequence[Size]  # the cell at position and offset 0
    modes: Sequence[str]
    windows: Sequence[Size] | None = None  # for a fold: the cells from the origins on that count
    leads: Sequence[Size] = ()  # cells that come before the origins, and are not the operand's

    @classmethod
    def source(
        cls,
        work: Work,
        operand: Operand,
        blocks: tuple[int, int, int],
        box: Sequence[Size],
        advances: Sequence[int],
        origins: Sequence[Size],
    ) -> Side:
        modes = [axis.mode for axis in work.problem.all_axes]
        channels = work.problem.sources, blocks[0], blocks[2], SOURCE_BLOCK
        return cls(operand, *channels, box, advances, origins, modes)

    @classmethod
    def target(
        cls,
        work: Work,
        operand: Operand,
        blocks: tuple[int, int, int],
        box: Sequence[Size],
        periods: Sequence[int],
        origins: Sequence[Size] | None = None,
        fold: Fold | None = None,
    ) -> Side:
        channels, zeros = (work.problem.targets, *blocks[:2], TARGET_BLOCK), [0] * len(box)
        side = cls(operand, *channels, box, periods, origins or zeros, ["zeros"] * len(box))
        if origins is None:
            side = side._replace(leads=list(map(lead_of, work.problem.all_axes)))
        if fold is None:
            return side
        windows = [axis.target for axis in work.problem.all_axes]
        return side._replace(
            origins=[0, *fold.origins], modes=["zeros", *fold.modes], windows=windows
        )

    @property
    def sizes(self) -> tuple[Size, ...]:
        return self.operand.shape[:1] + self.operand.shape[2:]

    @property
    def strides(self) -> tuple[Size, ...]:
        return self.operand.strides[:1] + self.operand.strides[2:]

    @property
    def ref(self) -> Ref:
        stride = self.operand.strides[1]
        ref = self.operand.ref.stepping(GROUP_BLOCK, self.group_block * self.channels * stride)
        return ref.stepping(self.channel_index, self.channel_block * stride)


class InPlace:
    """A box that kernels address in the caller's own array."""

    def __init__(self, side: Side) -> None:
        self.side = side
        self.channel_stride = side.operand.strides[1]
        self.group_stride = side.channels * self.channel_stride
        self.pitches = [a * s for a, s in zip(side.advances, side.strides, strict=True)]
        self.ref = side.ref.plus(
            sum(o * s for o, s in zip(side.origins, side.strides, strict=True))
        )
        for a, pitch in enumerate(self.pitches):
            self.ref = self.ref.stepping(INDICES - len(side.box) + a, side.box[a] * pitch)

    def offsets(self, axis: int, offsets: Array) -> tuple[list[Array], list[Size]]:
        """Columns, and a factor for each, whose products add up to where the offsets are."""
        return [offsets], [self.side.strides[axis]]

    def gather(self, positions: Sequence[Size], groups: int, channels: int) -> list[Step]:
        return []

    def scatter(self, positions: Sequence[Size], groups: int, channels: int) -> list[Step]:
        return []


class Packed:
    """A box in the thread's buffer of this `name`.

    Kernels may touch `room` channels of each group (or `room` groups, in that order), and
    `overrun` cells past the end of a row. With `merged`, pieces count as further channels.
    """

    def __init__(
        self,
        program: Program,
        name: str,
        dtype: DType,
        side: Side,
        spreads: Sequence[Spread],
        order: Order,
        room: tuple[int, int],
        overrun: Size = 0,
        merged: bool = False,
    ) -> None:
        self.program, self.side, self.spreads, self.order = program, side, spreads, order
        self.dtype, item, (groups, channels) = dtype, dtype.itemsize, room
        extents = [s.extent(n) for s, n in zip(spreads, side.box, strict=True)]
        extents[-1] += overrun
        cell = item if order == "planes" else row_pitch(groups * channels * item)
        self.strides = [cell * prod(extents[a + 1 :]) for a in range(len(extents))]
        self.pitches = [s.pace * stride for s, stride in zip(spreads, self.strides, strict=True)]
        piece = size = skewed(self.strides[0] * extents[0])
        if order == "planes":
            self.channel_stride, self.group_stride = size, channels * size
            piece = size = size * (groups * channels)
        elif order == "channels":
            self.channel_stride, self.group_stride = item, channels * item
        else:
            self.channel_stride, self.group_stride = groups * item, item
        counts = [len(s.origins) for s in spreads]
        if merged:
            piece = side.channel_block * self.channel_stride
        self._piece_strides = [piece * prod(counts[a + 1 :]) for a in range(len(counts))]
        self.nbytes = size * (1 if merged else prod(counts))
        self.ref = program.private(name, self.nbytes)

        origins = np.zeros((*counts, BOX_AXES + 1), np.int64)
        for a, along in enumerate(np.ix_(*(s.origins for s in spreads))):
            origins[..., BOX_AXES - len(counts) + a] = along
        origins[..., BOX_AXES] = np.arange(prod(counts)).reshape(counts)
        self._pieces, self._piece_bytes = program.constant(origins, BOX_AXES + 1), piece
        if any(type(lead) is not int or lead for lead in side.leads):
            back = [0] * (BOX_AXES - len(counts)) + [-lead for lead in side.leads] + [0]
            self._pieces = program.outer(self._pieces, Table(program.record(back), 1, len(back)))

    def offsets(self, axis: int, offsets: Array) -> tuple[list[Array], list[Size]]:
        piece, cell = self.spreads[axis].locate(offsets)
        if len(self.spreads[axis].origins) == 1:
            return [cell], [self.strides[axis]]
        return [piece, cell], [self._piece_strides[axis], self.strides[axis]]

    def gather(
        self,
        positions: Sequence[Size],
        groups: int,
        channels: int,
        first: int = 0,
        operand: Operand | None = None,
    ) -> list[Step]:
        """Fill the box, with the block's channels from `first` on, or with another `operand`'s."""
        side, link = self.side._replace(operand=operand or self.side.operand), self.program.link
        scalar, read, write = scalar_of(self.dtype), side.operand.format, Format.of(self.dtype)
        movers = (
            link(copy.copy, read=read, write=write, scalar=scalar),
            link(copy.clear, scalar=scalar),
        )
        return [self._move("gather", side, positions, (groups, channels, first), *movers)]

    def scatter(
        self, positions: Sequence[Size], groups: int, channels: int, first: int = 0
    ) -> list[Step]:
        side, scalar, link = self.side, scalar_of(self.dtype), self.program.link
        read, write = Format.of(self.dtype), side.operand.format
        if side.windows:
            mover = link(copy.add, write=write, scalar=scalar)
        else:
            mover = link(copy.copy, read=read, write=write, scalar=scalar)
        return [self._move("scatter", side, positions, (groups, channels, first), mover, 0)]

    def _move(
        self,
        name: str,
        side: Side,
        positions: Sequence[Size],
        block: tuple[int, int, int],
        mover: int,
        clear: int,
    ) -> Step:
        groups, channels, first = block
        axes = AXIS.pack(window=1, extent=1, step=1, size=1) * (BOX_AXES - len(positions))
        for a, (layout, size) in enumerate(zip(self.spreads, side.sizes, strict=True)):
            period, mirror = extension(side.modes[a], size)
            axes += AXIS.pack(
                origin=side.origins[a],
                window=side.windows[a] if side.windows else 0,
                box_step=side.box[a] * side.advances[a],
                extent=layout.extent(positions[a]),
                step=layout.step,
                size=size,
                period=period,
                mirror=mirror,
                array_stride=side.strides[a],
                scratch_stride=self.strides[a],
            )
        stride = side.operand.strides[1]
        outer = (groups, side.channels * stride, self.group_stride)
        inner = (channels, stride, self.channel_stride)
        if channels == 1:
            outer, inner = inner, outer
        elif groups > 1 and outer[1:] == (channels * inner[1], channels * inner[2]):
            outer, inner = (1, 0, 0), (groups * channels, *inner[1:])
        # Where a cell's groups are together on both sides, each cache line is then visited once.
        by_cell = outer[0] > 1 and self.order != "planes" and abs(stride) < abs(side.strides[-1])
        if side.windows:  # a fold rounds once a block, so its groups must not decide the blocks
            by_cell = False
        if self.order == "groups" and channels > 1 and not by_cell:
            outer, inner = inner, outer
        words = TRANSFER.pack(
            array=side.ref.plus(first * stride).words,
            scratch=self.ref.words,
            axes=axes,
            pieces=self._pieces.address,
            piece_count=self._pieces.length,
            piece_bytes=self._piece_bytes,
            sets=outer,
            channels=inner,
            by_cell=int(bool(by_cell)),
            copy=mover,
            clear=clear,
        )
        return self.program.step(transfer, words, folds=bool(side.windows))._replace(name=name)


Box = InPlace | Packed
