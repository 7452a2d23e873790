"""The sizes from which a transform's rounding error is estimated. They lie just after a spectrum.

For a term or a kernel they are a magnitude of its cells and the peak of its spectrum. For an output
they are sums, over its terms, of the products of those. So nothing in them can cancel.
"""

from typing import NamedTuple

from convgrad.cpu.guard.noise import floored, higher, highest, peak
from convgrad.jit.control import loop, when
from convgrad.jit.values import Pointer, Type, Value, Variable, select

# The error over the unit roundoff is at most this times the largest of three magnitudes.
_ERROR = 16
_AT_ONCE = 4


class Measures(NamedTuple):
    cells: Value
    bins: Value
    gaps: Value  # not 0 if cells that were not finite have been left out

    @classmethod
    def load(cls, end: Pointer, scalar: Type) -> "Measures":
        return cls(*((end + k * scalar.size).load(scalar) for k in range(3)))

    def store(self, end: Pointer) -> None:
        for k, value in enumerate(self):
            (end + k * value.type.size).store(value)

    def add_to(self, sums: list[Variable], taps: "Measures") -> None:
        """Add a term's part in an output's measures."""
        sums[0].add(self.cells * taps.cells)
        sums[1].add(self.bins * taps.bins)
        sums[2].add(self.gaps)

    def size(self, results: Value) -> Value:
        """What an output's error is the rounding of, given the peak of its results."""
        return higher(higher(abs(self.cells), abs(self.bins)), results) * _ERROR


def peak_of(start: Pointer, size: Value, full: Type) -> Value:
    top = Variable(full(0))
    for at in loop(size, step=_AT_ONCE * full.size):
        top.set(higher(top, peak((start + at + k * full.size).load(full) for k in range(_AT_ONCE))))
    return highest(top.get())


def of_cells(box: Pointer, size: Value, full: Type, cut: Value) -> tuple[Value, Value]:
    """Zero the cells that are not below `cut`. Return the others' peak, and 1 if any went."""
    top, gaps = Variable(peak_of(box, size, full)), Variable(full.times(1)(0))
    with when(~(top < cut)):
        for at in loop(size, step=full.size):
            cells = (box + at).load(full)
            (box + at).store(select(abs(cells) < full(cut), cells, 0))
        top.set(peak_of(box, size, full))
        gaps.set(1)
    return floored(top.get()), gaps.get()


def of_taps(box: Pointer, size: Value, full: Type) -> Value:
    """A bound on their L2 norm that squares nothing, and so cannot underflow."""
    total = Variable(full(0))
    for at in loop(size, step=_AT_ONCE * full.size):
        sizes = [abs((box + at + k * full.size).load(full)) for k in range(_AT_ONCE)]
        total.add(sum(sizes[1:], sizes[0]))
    return floored(total.sum().root() * peak_of(box, size, full).root())
