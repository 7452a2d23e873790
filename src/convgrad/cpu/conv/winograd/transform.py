"""A small constant matrix applied along each axis of a tile, with channels in the lanes.

    out[i, j] = sum over a, b of  rows[i][a] * columns[j][b] * source[a, b]

The matrices are compiled in. Winograd's points come in pairs (p, -p), whose rows or columns differ
only in signs, so each pair shares the sums of its even and odd terms.

For the guard, a tile has one more point after the last: its *peak*, the largest magnitude before
the transform. It is multiplied and summed like the others, but nothing in it can cancel.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import pairwise, product
from math import prod
from typing import Any, NamedTuple

from convgrad.cpu.guard.noise import Promise, Verdict, floored, higher, peak
from convgrad.cpu.kernels import epilogue
from convgrad.cpu.runtime.driver import REF_WORDS, report_non_finite, resolve
from convgrad.cpu.runtime.memory import LINE
from convgrad.geometry import Epilogue
from convgrad.jit import kernel
from convgrad.jit.control import loop
from convgrad.jit.machine import vector
from convgrad.jit.record import Record
from convgrad.jit.values import BOOL, I16, Pointer, Type, Value, Variable, stack

Matrix = tuple[tuple[float, ...], ...]
Term = tuple[float, Value]

TRANSFORM = Record(
    f"ends:{2 * REF_WORDS} strides:8 source tiles* tile_count vectors* vector_count "
    f"channels:{REF_WORDS} row_bytes marks:{REF_WORDS}"
)
"""There are two ends, each with four strides, and `source` says which is read. A tile is an offset
at each end. A vector is those two and an offset in `channels`, which holds the epilogue's rows.
"""

# The error over the unit roundoff is at most these times the largest weighted point, and the peak.
_POINT_ERROR, _PEAK_ERROR = 32, 24
_HEADROOM = 256  # a result is the sum of at most so many weighted points


class Marks(NamedTuple):
    """For one vector of a tile: the sum that its results need, and each one's suspect lanes."""

    need: Pointer
    lanes: Pointer

    @classmethod
    def at(cls, first: Pointer, number: Value, results: int) -> "Marks":
        start = first + number * cls.size(results)
        return cls(start, Pointer((start + LINE).name, I16))

    @staticmethod
    def size(results: int) -> int:
        return LINE * (2 + (I16.size * results > LINE))


class Final(NamedTuple):
    """What the last transform does with its results."""

    epilogue: Epilogue
    promise: Promise


def _factored(terms: Sequence[Term]) -> Term:
    """The sum as (scale, value), which takes one multiply-add for each term after the first."""
    (scale, total), *rest = sorted((t for t in terms if t[0]), key=lambda term: term[0] != 1)
    for factor, value in rest:
        total = total + value * (factor / scale)
    return scale, total


def _dot(terms: Sequence[Term]) -> Value:
    scale, total = _factored(terms)
    return total if scale == 1 else total * scale


def _mirrored(a: Sequence[float], b: Sequence[float]) -> bool:
    return (
        any(a[::2])
        and any(a[1::2])
        and all(y == x * (-1) ** i for i, (x, y) in enumerate(zip(a, b, strict=True)))
    )


def _multiply(matrix: Matrix, values: list[Value]) -> list[Value]:
    columns = list(zip(*matrix, strict=True))
    for_even, for_odd = list(values), list(values)
    skipped = set()
    for j in range(len(values) - 1):
        if len(matrix) < len(values) and _mirrored(columns[j], columns[j + 1]):
            for_even[j], for_odd[j] = values[j] + values[j + 1], values[j] - values[j + 1]
            skipped.add(j + 1)
    results: list[Value] = []
    for i, row in enumerate(matrix):
        if i < len(results):
            continue
        inputs = for_odd if i % 2 else for_even
        terms = [(0 if j in skipped else factor, inputs[j]) for j, factor in enumerate(row)]
        if not skipped and i + 1 < len(matrix) and _mirrored(row, matrix[i + 1]):
            even, (scale, odd) = _dot(terms[::2]), _factored(terms[1::2])
            results += [even + odd * scale, even + odd * -scale]
        else:
            results.append(_dot(terms))
    return results


def _weighted_peak(weights: Sequence[float], line: Sequence[Value]) -> Value:
    peaks = [
        peak(value for value, own in zip(line, weights, strict=True) if own == weight) * weight
        for weight in sorted(set(weights))
    ]
    return reduce(higher, peaks)


@kernel
def transform(
    arguments: Pointer,
    frame: Pointer,
    *,
    scalar: Type,
    matrices: tuple[Matrix, ...],
    peaks: bool = False,
    final: Final | None = None,
) -> None:
    """With `peaks` it also writes each tile's. A `final` transform reads them, leaves `Marks`, and
    applies the epilogue."""
    args, full, rank = TRANSFORM.read(arguments), vector(scalar), len(matrices)
    read_end, write_end = args.source, 1 - args.source
    source, out = (resolve(args.ends + 8 * REF_WORDS * end, frame) for end in (read_end, write_end))
    seen, largest = Variable(full(0)), Variable(full(0))

    # The last axis goes first, as its cells are nearest in the source.
    shapes = [
        [len(m) if a >= done else len(m[0]) for a, m in enumerate(matrices)]
        for done in range(rank, -1, -1)
    ]
    between = [stack(full, prod(shape)) for shape in shapes[1:-1]]
    strides: list[Sequence[Value | int]] = [
        [args.strides[4 * read_end + a] for a in range(rank)],
        *([prod(shape[a + 1 :]) * full.size for a in range(rank)] for shape in shapes[1:-1]),
        [args.strides[4 * write_end + a] for a in range(rank)],
    ]
    if final:
        channels, all_marks = resolve(args.channels, frame), resolve(args.marks, frame)
        weights = [[max(map(abs, column)) for column in zip(*m, strict=True)] for m in matrices]
        line_weights = stack(scalar, prod(shapes[0][:-1]))
        for number, factors in enumerate(product(*weights[:-1])):
            line_weights[number] = prod(factors)

    def sweep(step: int, read: Pointer, write: Pointer, a: int = 0, number: Any = 0) -> Any:
        """Yield each line's number, cells and results' places."""
        axis = rank - 1 - step
        if a == rank:
            line = [(read + k * strides[step][axis]).load(full) for k in range(shapes[step][axis])]
            yield (
                number,
                line,
                [write + k * strides[step + 1][axis] for k in range(shapes[-1][axis])],
            )
        elif a == axis:
            yield from sweep(step, read, write, a + 1, number)
        else:
            for i in loop(shapes[step][a]):
                moved = read + i * strides[step][a], write + i * strides[step + 1][a]
                yield from sweep(step, *moved, a + 1, number * shapes[step][a] + i)

    def judge(first: Pointer, marks: Marks, promise: Promise) -> Verdict:
        # The detour through a larger number makes it overflow wherever a result may.
        by_points = largest * _HEADROOM * (_POINT_ERROR / _HEADROOM)
        by_peak = (first + shapes[0][0] * strides[0][0]).load(full) * _PEAK_ERROR
        verdict = Verdict.on(higher(abs(by_points), abs(by_peak)), promise)
        marks.need.store(verdict.need)
        seen.add(verdict.need)
        return verdict

    def change(first: Pointer, last: Pointer, vector_number: Value, rows: Pointer | None) -> None:
        largest.set(0)
        for step, (read, write) in enumerate(pairwise([first, *between, last])):
            axis = rank - 1 - step
            if final and not axis:
                marks = Marks.at(all_marks, vector_number, prod(shapes[-1]))
                verdict = judge(first, marks, final.promise) if step else None
            for number, line, cells in sweep(step, read, write):
                if peaks and not step:
                    largest.set(higher(largest, peak(line)))
                if final and not step:
                    own = _weighted_peak(weights[-1], line) * full(line_weights[number])
                    largest.set(higher(largest, own))
                results = _multiply(matrices[axis], line)
                if final and rows and not axis:
                    verdict = verdict or judge(first, marks, final.promise)
                    for k, result in enumerate(results):
                        place = k * prod(shapes[-1][1:]) + number
                        marks.lanes[place] = verdict.suspects(result).bits().to(I16)
                    results = _finished(
                        final, list(map(verdict.result, results)), cells, rows, args.row_bytes
                    )
                for cell, result in zip(cells, results, strict=True):
                    cell.store(result)
        if peaks:
            (last + shapes[-1][0] * strides[-1][0]).store(floored(largest))

    for t in loop(args.tile_count):
        tile_source = source + args.tiles[2 * t + read_end]
        tile_out = out + args.tiles[2 * t + write_end]
        for v in loop(args.vector_count):
            change(
                tile_source + args.vectors[3 * v + read_end],
                tile_out + args.vectors[3 * v + write_end],
                t * args.vector_count + v,
                channels + args.vectors[3 * v + 2] if final else None,
            )
    if final:
        report_non_finite(seen, frame, mended=True)


def _finished(
    final: Final, sums: list[Value], cells: list[Pointer], rows: Pointer, row_bytes: Value
) -> list[Value]:
    totals, full = [Variable(each) for each in sums], sums[0].type
    epilogue.finish(
        final.epilogue,
        totals,
        lambda row: [(rows + row * row_bytes).load(full)] * len(cells),
        lambda: [cell.load(full) for cell in cells],
        adds=BOOL(final.epilogue.residual),
    )
    return [total.get() for total in totals]
