"""Boxes: the cache-sized parts of an operand that kernels work on, in scratch or in place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import gcd, prod
from typing import Literal, NamedTuple

import numpy as np

from convgrad.cpu.kernels import copy
from convgrad.cpu.kernels.driver import BOX_AXES, INDICES
from convgrad.cpu.kernels.formats import Format
from convgrad.cpu.kernels.transfer import AXIS, TRANSFER, extension, transfer
from convgrad.cpu.memory import LINE, round_up, skewed
from convgrad.cpu.problem import Array, Operand
from convgrad.cpu.program import GROUP_BLOCK, Op, Program, Ref
from convgrad.cpu.tiles import outer_sum, scalar_of

Order = Literal["channels", "groups", "planes"]
"""What is adjacent in scratch: a cell's channels, a cell's groups, or the cells of a channel."""


class Spread(NamedTuple):
    """How the cells `q * advance + offset` along one axis lie in scratch.

    There is a piece for each origin, which takes every `step`-th cell from there on.
    """

    origins: tuple[int, ...]
    step: int
    pace: int  # scratch cells from one q to the next
    reach: int

    def extent(self, positions: int) -> int:
        return (positions - 1) * self.pace + self.reach + 1

    def cells(self, positions: int) -> int:
        return len(self.origins) * self.extent(positions)

    def locate(self, offsets: Array) -> tuple[Array, Array]:
        """The piece and the cell in it for each offset."""
        origins: Array = np.array(self.origins)
        if not self.reach:
            return np.searchsorted(origins, offsets), np.zeros_like(offsets)
        cell, rest = np.divmod(offsets - origins[0], self.step)
        return np.asarray(np.searchsorted(origins - origins[0], rest)), cell


def spread(offsets: Array, advance: int, positions: int, adjacent: bool = False) -> Spread:
    """The most compact way to hold the cells. With `adjacent`, one q follows the next in memory."""
    low = int(offsets.min())
    shifts = offsets - low
    span, step = int(shifts.max()), gcd(advance, int(np.gcd.reduce(shifts)))
    whole = Spread((low,), step, advance // step, span // step)
    options: list[tuple[float, Spread]] = []
    if whole.pace > 1:
        residues = sorted(set((shifts % advance + low).tolist()))
        options.append((1.5, Spread(tuple(residues), advance, 1, span // advance)))
    if whole.reach >= 2 * len(offsets):  # a wide dilation
        options.append((1.6, Spread(tuple(sorted(set(offsets.tolist()))), advance, 1, 0)))
    if whole.pace == 1 or not adjacent:
        options.insert(0, (1, whole))
    return min(options, key=lambda option: option[0] * option[1].cells(positions))[1]


def even(total: int, most: int, unit: int = 1) -> int:
    """The size of equal blocks of about `most` or less, in whole units."""
    count = -(-total // max(most, unit))
    return min(round_up(-(-total // count), unit), total)


def fit(
    totals: Sequence[int],
    halos: Sequence[float],
    fits: Callable[[list[int]], bool],
    units: Sequence[int] | None = None,
) -> list[int]:
    """Positions along each axis of a box that `fits`, cut where the least halo is repeated."""
    units = units or [1] * len(totals)
    box = list(totals)
    while not fits(box):
        axes = [a for a, unit in enumerate(units) if box[a] > unit]
        if not axes:
            break
        a = max(axes, key=lambda a: box[a] / (halos[a] + 1e-9))
        smaller = box[a] // 2
        if fits([*box[:a], max(smaller, 1), *box[a + 1 :]]):
            smaller = box[a] * 7 // 8
        smaller = max(smaller // units[a], 1) * units[a]
        box[a] = round_up(-(-totals[a] // -(-totals[a] // smaller)), units[a])
    return box


class Side(NamedTuple):
    """An operand as a grid cuts it. The axes are the batch and then space."""

    slot: int
    operand: Operand
    channels: int  # in each group
    group_block: int
    channel_block: int
    channel_index: int  # the grid's index for blocks of channels
    box: Sequence[int]  # positions along each axis
    advances: Sequence[int]
    modes: Sequence[str]

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.operand.shape[:1] + self.operand.shape[2:]

    @property
    def strides(self) -> tuple[int, ...]:
        return self.operand.strides[:1] + self.operand.strides[2:]

    @property
    def ref(self) -> Ref:
        stride = self.operand.strides[1]
        ref = Ref(self.slot, self.operand.offset)
        ref = ref.stepping(GROUP_BLOCK, self.group_block * self.channels * stride)
        return ref.stepping(self.channel_index, self.channel_block * stride)


class InPlace:
    """A box that kernels address in the caller's own array."""

    def __init__(self, side: Side) -> None:
        self.side = side
        self.channel_stride = side.operand.strides[1]
        self.group_stride = side.channels * self.channel_stride
        self.pitches = [a * s for a, s in zip(side.advances, side.strides, strict=True)]
        self.ref = side.ref
        for a, pitch in enumerate(self.pitches):
            self.ref = self.ref.stepping(INDICES - len(side.box) + a, side.box[a] * pitch)

    def offsets(self, axis: int, offsets: Array) -> Array:
        return offsets * self.side.strides[axis]

    def gather(self, positions: Sequence[int], groups: int, channels: int) -> list[Op]:
        return []

    def scatter(self, positions: Sequence[int], groups: int, channels: int, add: bool) -> list[Op]:
        return []


class Packed:
    """A box in a thread's scratch.

    Kernels may touch `room` channels of each group (or `room` groups, in that order), and
    `overrun` cells past the end of a row. With `merged`, pieces count as further channels.
    """

    def __init__(
        self,
        program: Program,
        side: Side,
        spreads: Sequence[Spread],
        order: Order,
        room: tuple[int, int],
        overrun: int = 0,
        merged: bool = False,
    ) -> None:
        self.program, self.side, self.spreads, self.order = program, side, spreads, order
        item, (groups, channels) = program.dtype.itemsize, room
        extents = [s.extent(n) for s, n in zip(spreads, side.box, strict=True)]
        extents[-1] += overrun
        cell = item if order == "planes" else groups * channels * item
        cell = skewed(cell) if cell % (4 * LINE) == 0 else cell
        self.strides = [cell * prod(extents[a + 1 :]) for a in range(len(extents))]
        self.pitches = [s.pace * stride for s, stride in zip(spreads, self.strides, strict=True)]
        piece = size = skewed(cell * prod(extents))
        if order == "planes":
            self.channel_stride, self.group_stride = size, channels * size
            piece = size = size * groups * channels
        elif order == "channels":
            self.channel_stride, self.group_stride = item, channels * item
        else:
            self.channel_stride, self.group_stride = groups * item, item
        counts = [len(s.origins) for s in spreads]
        if merged:
            piece = side.channel_block * self.channel_stride
        self._piece_strides = [piece * prod(counts[a + 1 :]) for a in range(len(counts))]
        self.ref = program.private(size * (1 if merged else prod(counts)))

        pieces = np.zeros((*counts, BOX_AXES + 1), np.int64)
        for a, origins in enumerate(np.ix_(*(s.origins for s in spreads))):
            pieces[..., BOX_AXES - len(counts) + a] = origins
        pieces[..., BOX_AXES] = np.arange(prod(counts)).reshape(counts) * piece
        self._pieces = program.table(pieces), prod(counts)

    def offsets(self, axis: int, offsets: Array) -> Array:
        piece, cell = self.spreads[axis].locate(offsets)
        return np.asarray(piece * self._piece_strides[axis] + cell * self.strides[axis])

    def gather(self, positions: Sequence[int], groups: int, channels: int) -> list[Op]:
        link, scalar = self.program.link, scalar_of(self.program.dtype)
        read, write = Format.of(self.side.operand.dtype), Format.of(self.program.dtype)
        mover = link(copy.copy, read=read, write=write, scalar=scalar)
        return self._move(positions, groups, channels, mover, link(copy.clear, scalar=scalar))

    def scatter(self, positions: Sequence[int], groups: int, channels: int, add: bool) -> list[Op]:
        link, scalar = self.program.link, scalar_of(self.program.dtype)
        read, write = Format.of(self.program.dtype), Format.of(self.side.operand.dtype)
        if add:
            return self._move(positions, groups, channels, link(copy.add, scalar=scalar), 0)
        mover = link(copy.copy, read=read, write=write, scalar=scalar)
        return self._move(positions, groups, channels, mover, 0)

    def _move(
        self, positions: Sequence[int], groups: int, channels: int, mover: int, clear: int
    ) -> list[Op]:
        side = self.side
        axes = AXIS.pack(extent=1, step=1, size=1) * (BOX_AXES - len(positions))
        for a, (layout, size) in enumerate(zip(self.spreads, side.sizes, strict=True)):
            period, mirror = extension(side.modes[a], size)
            axes += AXIS.pack(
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
        elif outer[1:] == (channels * inner[1], channels * inner[2]):
            outer, inner = (1, 0, 0), (groups * channels, *inner[1:])
        # Where a cell's groups are together on both sides, each cache line is then visited once.
        by_cell = outer[0] > 1 and self.order != "planes" and abs(stride) < abs(side.strides[-1])
        if self.order == "groups" and channels > 1 and not by_cell:
            outer, inner = inner, outer
        arguments = TRANSFER.pack(
            array=side.ref.words,
            scratch=self.ref.words,
            axes=axes,
            pieces=self._pieces[0],
            piece_count=self._pieces[1],
            sets=outer,
            channels=inner,
            by_cell=int(by_cell),
            copy=mover,
            clear=clear,
        )
        return [self.program.op(self.program.link(transfer), arguments)]


Box = InPlace | Packed


def cell_offsets(box: Box, positions: Sequence[Array]) -> Array:
    """Where each combination of positions is, in row-major order."""
    return outer_sum(*(q * pitch for q, pitch in zip(positions, box.pitches, strict=True)))
