"""A small constant matrix applied along each axis of a tile, with channels in the lanes.

    out[i, j] = sum over a, b of  rows[i][a] * columns[j][b] * source[a, b]

The matrices are compiled in. Winograd's points come in pairs (p, -p), whose rows or columns differ
only in signs, so each pair shares the sums of its even and odd terms.
"""

from collections.abc import Sequence
from math import prod

from convgrad.cpu.kernels import epilogue
from convgrad.cpu.runtime.driver import REF_WORDS, report_non_finite, resolve
from convgrad.geometry import Epilogue
from convgrad.jit import kernel
from convgrad.jit.control import loop
from convgrad.jit.machine import vector
from convgrad.jit.record import Record
from convgrad.jit.values import BOOL, Pointer, Type, Value, Variable, stack

Matrix = tuple[tuple[float, ...], ...]
Term = tuple[float, Value]

TRANSFORM = Record(
    f"ends:{2 * REF_WORDS} strides:8 source tiles* tile_count vectors* vector_count "
    f"channels:{REF_WORDS} row_bytes"
)
"""There are two ends, each with four strides, and `source` says which is read. A tile is an offset
at each end. A vector is those two and an offset in `channels`, which holds the epilogue's rows.
"""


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


@kernel
def transform(
    arguments: Pointer,
    frame: Pointer,
    *,
    scalar: Type,
    matrices: tuple[Matrix, ...],
    final: Epilogue | None,
) -> None:
    """A `final` transform applies that epilogue, and reports sums that are not finite."""
    args, full, rank = TRANSFORM.read(arguments), vector(scalar), len(matrices)
    read_end, write_end = args.source, 1 - args.source
    source, out = (resolve(args.ends + 8 * REF_WORDS * end, frame) for end in (read_end, write_end))
    channels = resolve(args.channels, frame)
    seen = Variable(full(0))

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

    def sweep(
        step: int, others: list[int], read: Pointer, write: Pointer, rows: list[Value]
    ) -> None:
        axis = rank - 1 - step
        if others:
            a = others[0]
            for i in loop(shapes[step][a]):
                moved = read + i * strides[step][a], write + i * strides[step + 1][a]
                sweep(step, others[1:], *moved, rows)
            return
        line = [(read + k * strides[step][axis]).load(full) for k in range(shapes[step][axis])]
        results = _multiply(matrices[axis], line)
        cells = [write + k * strides[step + 1][axis] for k in range(len(results))]
        if final is not None and axis == 0:
            seen.add(sum(results[1:], results[0]))
            totals = [Variable(result) for result in results]
            epilogue.finish(
                final,
                totals,
                lambda row: [rows[row]] * len(cells),
                lambda: [cell.load(full) for cell in cells],
                adds=BOOL(final.residual),
            )
            results = [total.get() for total in totals]
        for cell, result in zip(cells, results, strict=True):
            cell.store(result)

    for t in loop(args.tile_count):
        tile_source = source + args.tiles[2 * t + read_end]
        tile_out = out + args.tiles[2 * t + write_end]
        for v in loop(args.vector_count):
            rows = [
                (channels + args.vectors[3 * v + 2] + row * args.row_bytes).load(full)
                for row in range(0 if final is None else epilogue.ROWS)
            ]
            places = [
                tile_source + args.vectors[3 * v + read_end],
                *between,
                tile_out + args.vectors[3 * v + write_end],
            ]
            for step in range(rank):
                others = [a for a in range(rank) if a != rank - 1 - step]
                sweep(step, others, places[step], places[step + 1], rows)
    if final is not None:
        report_non_finite(seen, frame)
