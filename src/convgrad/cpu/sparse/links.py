"""Which cells on the other side of a convolution an entry meets, and through which taps."""

from collections.abc import Iterator
from typing import NamedTuple

from convgrad.jit.control import loop, when
from convgrad.jit.values import I64, Value, Variable, minimum, select


class Link(NamedTuple):
    """What is fixed about one axis when a kernel is compiled."""

    taps: int
    stride: int
    dilation: int
    spacing: int
    mode: str


class Extent(NamedTuple):
    """What is not: the input's length, the padding before it and the padded length."""

    size: Value
    before: Value
    padded: Value


def _period(mode: str, size: Value) -> Value:
    if mode == "reflect":
        return select(size > 1, 2 * size - 2, 1)
    return 2 * size if mode == "symmetric" else size


def _wrap(position: Value, period: Value) -> Value:
    rest = position % period
    return select(rest < 0, rest + period, rest)


def _folded(mode: str, position: Value, size: Value) -> Value:
    """The input cell that a padding mode shows at `position`."""
    if mode == "replicate":
        return select(position < 0, 0, minimum(position, size - 1))
    cell = Variable(position)
    with when((position < 0) | (position >= size)):
        period = _period(mode, size)
        turn = _wrap(position, period)
        cell.set(select(turn < size, turn, period - turn - int(mode == "symmetric")))
    return cell.get()


def _images(link: Link, cell: Value, extent: Extent) -> Iterator[Value]:
    """Every place in the padded input where `cell` shows."""
    size, before, padded = extent
    if link.mode == "zeros":
        yield cell * link.spacing + before
    elif link.mode == "replicate":
        end = select(cell.equals(size - 1), padded, cell + before + 1)
        yield from loop(end, select(cell.equals(0), minimum(before, 0), cell + before))
    else:
        period = _period(link.mode, size)
        sides = I64(1 if link.mode == "circular" else 2)
        if link.mode == "reflect":  # the two ends are their own mirror images
            sides = select(cell.equals(0) | cell.equals(size - 1), 1, 2)
        for side in loop(sides):
            image = select(side.equals(0), cell, -int(link.mode == "symmetric") - cell)
            yield from loop(padded, _wrap(image + before, period), period)


def outputs_of(link: Link, cell: Value, extent: Extent) -> Iterator[tuple[Value, Value]]:
    """(tap, output) for the windows over an input cell. Outputs may be out of range."""
    for place in _images(link, cell, extent):
        if link.stride == 1:
            for tap in loop(link.taps):
                yield tap, place - tap * link.dilation
        elif link.dilation == 1:
            for tap in loop(link.taps, _wrap(place, I64(link.stride)), link.stride):
                yield tap, (place - tap) // link.stride
        else:
            for tap in loop(link.taps):
                start = place - tap * link.dilation
                with when((start % link.stride).equals(0)):
                    yield tap, start // link.stride


def inputs_of(link: Link, output: Value, extent: Extent) -> Iterator[tuple[Value, Value]]:
    """(tap, cell) for an output's window. Cells may be out of range."""
    start = output * link.stride - extent.before
    for tap in loop(link.taps):
        position = start + tap * link.dilation
        if link.mode != "zeros":
            yield tap, _folded(link.mode, position, extent.size)
        else:
            with when((position % link.spacing).equals(0)):
                yield tap, position // link.spacing
