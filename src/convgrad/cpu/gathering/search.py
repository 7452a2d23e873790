"""Finding the pairs of a point convolution: sort the points, and merge shifted copies of them.

There is no grid and no hash table, so every pass reads and writes in order. An output is held as
the place of its window's first tap among the inputs. Then a tap is one number to add to a key.
"""

from collections.abc import Hashable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from convgrad.cpu.gathering import keys
from convgrad.cpu.gathering.keys import DIGIT_BITS, PIECE
from convgrad.cpu.runtime.hosts import empty
from convgrad.cpu.runtime.plan import Plan
from convgrad.cpu.runtime.program import Cut, Program, Stage
from convgrad.cpu.runtime.sizes import pieces
from convgrad.geometry import Array
from convgrad.geometry.points import BOX, MOST_PAIRS, Links, Reach
from convgrad.jit import Kernel

_WORD, _INDEX = np.dtype(np.int64), np.dtype(np.int32)
_WORD_BITS = 62
_VISIT_CYCLES = 12  # for an entry, or an entry and a tap
_EXAMPLES = Reach(1, 1, 1, 0, None, None)


class _Field(NamedTuple):
    """As `keys.FIELD`."""

    word: int
    shift: int
    mask: int
    origin: int
    step: int


def _write(program: Program, layer: tuple[Kernel, tuple[tuple[str, Hashable], ...]]) -> None:
    (kernel, options), ((visits, taps), words) = layer, program.sizes
    step = program.step(kernel, words, **dict(options))
    boxes = [Cut(pieces(words[0], PIECE))]
    program.add(Stage(step.name, [Cut(taps)], boxes, visits * _VISIT_CYCLES, lambda *_: [step]))


class _Search:
    """Keys for these coordinates, with room around them for all that a kernel reaches."""

    def __init__(self, lows: Sequence[int], highs: Sequence[int], axes: Sequence[Reach]) -> None:
        self.axes, fields, self.bits = axes, [], [0]
        for low, high, axis in reversed(list(zip(lows, highs, axes, strict=True))):
            reach = (axis.kernel - 1) * axis.dilation
            origin = low - reach - (low - reach + axis.before) % axis.stride  # a window begins here
            width = (high + reach - origin).bit_length()
            if self.bits[0] + width > _WORD_BITS:
                self.bits.insert(0, 0)
            fields.append(_Field(-len(self.bits), self.bits[0], 2**width - 1, origin, axis.stride))
            self.bits[0] += width
        self.words = len(self.bits)
        self.fields = [field._replace(word=field.word + self.words) for field in reversed(fields)]

    def _run(
        self, kernel: Kernel, words: Sequence[int], visits: int, *arrays: Any, **options: Hashable
    ) -> None:
        if words[0]:
            layer = kernel, (("width", self.words), *options.items())
            taps = words[2] if kernel is keys.join else 1
            Plan(_write, layer, ((visits, taps), words), len(arrays)).run(*arrays)

    def _starts(
        self, kernel: Kernel, words: Sequence[int], visits: int, slots: int, *arrays: Array
    ) -> Array:
        """Count what a kernel would write to each slot. Return where each starts, and the end."""
        starts = empty((slots + 1,), _WORD)
        starts[0] = 0
        self._run(kernel, words, visits, arrays[0], starts[1:], None, *arrays[1:], writes=False)
        return np.cumsum(starts, out=starts)

    def _emit(
        self, kernel: Kernel, entries: Array, *words: int, each: int = 1, slots: int = 1
    ) -> Array:
        count = len(entries)
        job = kernel, (count, *words), count * each
        starts = self._starts(*job, slots * pieces(count, PIECE), entries)
        out = empty((int(starts[-1]), self.words + 1), _WORD)
        self._run(*job, entries, starts, out, writes=True)
        return out

    def sorted(self, entries: Array) -> Array:
        for word in reversed(range(self.words)):
            for shift in range(0, self.bits[word], DIGIT_BITS):
                entries = self._emit(keys.deal, entries, word, shift, slots=1 << DIGIT_BITS)
        return entries

    def inputs(self, coordinates: Array) -> Array:
        count = len(coordinates)
        entries = empty((count, self.words + 1), _WORD)
        fields = np.array(self.fields, _WORD)
        self._run(keys.encode, coordinates.shape, count, coordinates, fields, entries)
        entries = self.sorted(entries)
        if self._starts(keys.distinct, [count], count, pieces(count, PIECE), entries)[-1] < count:
            at = (entries[1:, :-1] == entries[:-1, :-1]).all(1).argmax()
            first, second = entries[at : at + 2, -1]
            raise ValueError(
                f"coordinates must be distinct, but rows {first} and {second} are duplicates: "
                f"both are {coordinates[first].tolist()}; merge such points first"
            )
        return entries

    def outputs(self, entries: Array) -> Array:
        """The windows that hold an input. An axis at a time, few of them are made twice."""
        for axis, field in zip(self.axes[1:], self.fields[1:], strict=True):
            low, high = 0, field.mask
            if axis.outputs is not None:
                low = -axis.before - field.origin
                high = low + (axis.outputs - 1) * axis.stride
            words = *field, axis.kernel, axis.dilation, low, high
            entries = self._emit(keys.spread, entries, *words, each=2 + axis.kernel)
            overlaps = (axis.kernel - 1) * axis.dilation >= axis.stride
            if overlaps or field is self.fields[-1]:
                entries = self._emit(keys.distinct, self.sorted(entries))
        return entries

    def coordinates(self, entries: Array) -> Array:
        named = zip(self.fields, self.axes, strict=True)
        fields = np.array([f._replace(origin=f.origin + axis.before) for f, axis in named], _WORD)
        out = empty((len(entries), len(fields)), _WORD)
        self._run(keys.decode, out.shape, 8 * len(out), entries, fields, out)
        return out

    def moves(self, centred: bool) -> Array:
        """What each tap adds to a key."""
        moves = np.zeros((*(axis.kernel for axis in self.axes), self.words), _WORD)
        for at, (axis, field) in enumerate(zip(self.axes, self.fields, strict=True)):
            steps = np.arange(axis.kernel) * axis.dilation - centred * axis.before
            np.moveaxis(moves[..., field.word], at, -1)[...] += steps * 2**field.shift
        return moves.reshape(-1, self.words)

    def table(self, inputs: Array, outputs: Array, submanifold: bool) -> tuple[Links, Array]:
        kernel, moves = tuple(axis.kernel for axis in self.axes[1:]), self.moves(submanifold)
        taps, table = prod(kernel), None
        sides = [(outputs, inputs, moves), (inputs, outputs, -moves)]
        for number, (targets, sources, moves) in enumerate(sides[: 2 - submanifold]):
            count = len(targets)
            words, visits = (count, len(sources), taps), (count + len(sources)) * taps
            slots = pieces(count, BOX) * taps
            starts = self._starts(keys.join, (*words, 0), visits, slots, targets, sources, moves)
            if table is None:
                links = Links(len(inputs), len(outputs), int(starts[-1]), kernel, submanifold)
                if links.pairs > MOST_PAIRS:
                    raise ValueError(f"these points have {links.pairs:,} pairs, past 2**31 - 1")
                table = empty((links.sides[1].end,), _INDEX)
            side = links.sides[number]
            table[side.order : side.starts] = targets[:, -1]
            table[side.starts : side.others] = starts
            table[side.places + links.pairs // 4 : side.end] = 0  # the bytes past the last place
            arrays = targets, starts, table[side.others :], sources, moves
            self._run(keys.join, (*words, links.pairs), visits, *arrays, writes=True)
        assert table is not None
        return links, table


def search(
    coordinates: Array, bounds: Sequence[tuple[int, int]], axes: Sequence[Reach], submanifold: bool
) -> tuple[Links, Array, Array]:
    """The table's sizes, the table, and the outputs' coordinates.

    `coordinates` is contiguous int64 that nobody else holds, and `bounds` has each column's ends.
    """
    lows, highs = zip(*bounds, strict=True)
    found = _Search(lows, highs, [_EXAMPLES, *axes])
    inputs = found.inputs(coordinates)
    outputs = inputs if submanifold else found.outputs(inputs)
    links, table = found.table(inputs, outputs, submanifold)
    return links, table, coordinates if submanifold else found.coordinates(outputs)
