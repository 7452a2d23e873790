"""CSV and its relatives: a matrix, or signals in columns beside their labels."""

import csv
import io
import math
import re
from itertools import compress

import numpy as np

from convgrad import disk
from convgrad.cli import progress
from convgrad.cli.formats import layout, numerals
from convgrad.cli.formats.contents import Choices, Contents
from convgrad.cli.formats.layout import Layout
from convgrad.geometry import Array

_CELLS = 2**16  # written at a time
# A word, a date or a time of day.
_LABEL = re.compile(r"\W*[^\W\d]|\d+([-/.])\w+\1\d|\d+:\d\d|\d{4}-\d\d$|\d+ [^\W\d]+\.? \d")
_CLOCK = re.compile(
    r"(t|time|timestamp|date|year|day|seconds?|index|sample|frame)([ _][^ _]{1,3}| ?[(\[].*)?", re.I
)


def read(data: bytes, choices: Choices) -> Contents:
    text = disk.decode(data).removesuffix("\x1a")
    if "\0" in text:
        raise ValueError("it has NUL bytes, so it is not text; nor is it PNG, TIFF, WAV or .mat")
    try:
        table = layout.find(text, choices)
    except csv.Error as error:
        raise ValueError(f"it is no table of numbers ({error})") from None
    chosen = _named(table, choices.columns) if choices.columns else _numeric(table)
    cells = [(line, row[index]) for line, row in table.rows for index in chosen]
    decimal = numerals.find_decimal(cells, choices.decimal or _usual_decimal(table, cells))
    values = _numbers(cells, decimal, choices).reshape(-1, len(chosen))
    if table.header and len(chosen) > 1 and not choices.columns:
        keep = [not _is_clock(table, i, values[:, at], choices) for at, i in enumerate(chosen)]
        if any(keep):
            chosen, values = list(compress(chosen, keep)), values[:, keep]
    copied = {
        index: [numerals.plain(row[index], decimal) or row[index] for _, row in table.rows]
        for index in sorted(set(range(len(table.rows[0][1]))) - set(chosen))
    }
    axes = "TC" if table.header or choices.columns or copied else ""
    # pandas numbers the columns of any matrix, so such titles do not make them signals.
    if table.header == [["", *map(str, range(len(chosen)))]] and not choices.columns:
        axes = ""
    if len(chosen) == 1 and not choices.is_kernel:
        values, axes = values[:, 0], "T"
    return Contents(values, "table", axes, header=table.header, copied=copied)


def _usual_decimal(table: Layout, cells: list[tuple[int, str]]) -> str | None:
    """A point, unless there are signs that the one in 1.234 could group thousands."""
    if table.separator == ";" or any("," in cell for _, cell in cells):
        return None
    # Fixed decimals would show in every number.
    return None if table.separator != "," and any(c.isdigit() for _, c in cells) else "point"


def _title(table: Layout, index: int) -> str:
    return repr(table.header[0][index]) if table.header else str(index + 1)


def _is_clock(table: Layout, index: int, column: Array, choices: Choices) -> bool:
    """Whether the column says when or where the others were sampled."""
    if len(column) < 2 or not (column[1:] > column[:-1]).all():
        return False
    if _CLOCK.fullmatch(table.header[0][index]):
        return True
    if index == 0 and len(column) > 3 and not choices.is_kernel:
        choices.warn(
            f"column {_title(table, 0)} only rises, like an axis, but is filtered too; "
            "to keep it as it is, name the others with --columns"
        )
    return False


def _named(table: Layout, columns: str) -> list[int]:
    width, found = len(table.rows[0][1]), set()
    for name in next(csv.reader([columns], skipinitialspace=True)):
        hits = {index for row in table.header for index in range(width) if row[index] == name}
        if len(hits) > 1:
            raise ValueError(f"several columns are called {name!r}; give --columns their numbers")
        if not hits and not (name.isdecimal() and 1 <= int(name) <= width):
            titles = [_title(table, index) for index in range(min(width, 20)) if table.header]
            raise ValueError(
                f"--columns takes titles or numbers from 1 to {width}, got {name!r}; "
                f"the titles are {', '.join(titles) or 'missing'}"
            )
        found |= hits or {int(name) - 1}
    return sorted(found)


def _numeric(table: Layout) -> list[int]:
    """All columns but those of labels. One with any number in it must hold nothing else."""

    def holds_labels(index: int) -> bool:
        cells = (row[index] for _, row in table.rows)
        return all(
            not cell or (_LABEL.match(cell) and not numerals.is_number(cell)) for cell in cells
        )

    width = len(table.rows[0][1])
    if len(table.rows) == 1:  # A word here is a bad value, not a column of labels.
        return list(range(width))
    chosen = [index for index in range(width) if not holds_labels(index)]
    # R and pandas give their row names no title.
    if len(chosen) > 1 and table.header and not any(row[0] for row in table.header):
        chosen = [index for index in chosen if index]
    return chosen or list(range(width))


def _numbers(cells: list[tuple[int, str]], decimal: str, choices: Choices) -> Array:
    words = [numerals.plain(cell, decimal) for _, cell in progress.bar("reading numbers", cells)]
    if None in words:
        line, cell = cells[words.index(None)]
        if not cell or layout.MISSING.fullmatch(cell):
            problem = "marks a missing value; write NaN or a number in its place"
            if line == cells[0][0] and not choices.is_kernel:  # perhaps a row of units
                problem += f", or {layout.IF_HEADER}"
        elif numerals.is_number(cell):
            problem = f"does not fit the decimal {decimal} of the other numbers; write them alike"
        elif choices.is_kernel:
            problem = "is not a number; correct it, or delete the line"
        else:
            problem = f"is not a number; correct it, choose --columns, or {layout.IF_HEADER}"
        raise ValueError(f"line {line}: {cell[:60]!r} {problem}")
    values = np.array(words, float)
    for index in np.flatnonzero(np.isinf(values)):
        line, cell = cells[index]
        if "inf" not in cell.lower():
            raise ValueError(f"line {line}: {cell[:60]!r} is too large for float64; write Inf")
    return values


def check(contents: Contents) -> None:
    if contents.values.ndim > 2:
        raise ValueError(f"a table has two axes, not shape {contents.values.shape}; use .npy")


def _as_text(cell: str) -> str:
    """A spreadsheet would run what starts like a formula, and it may split at ; or a tab."""
    return (
        cell
        if numerals.is_number(cell)
        else re.sub(r"""(^|[;,\t])([\s"]*[-=+@])""", r"\1'\2", cell)
    )


def write(contents: Contents, separator: str) -> bytes:
    values, stream = contents.values.reshape(len(contents.values), -1), io.StringIO()
    writer = csv.writer(stream, delimiter=separator, lineterminator="\n")
    if all(len(row) == values.shape[1] + len(contents.copied) for row in contents.header):
        writer.writerows([_as_text(cell) for cell in row] for row in contents.header)
    step = math.ceil(_CELLS / values.shape[1])
    for start in progress.bar("writing", range(0, len(values), step)):
        columns = values[start : start + step].T.astype(str).tolist()
        for index, cells in sorted(contents.copied.items()):
            columns.insert(index, [_as_text(cell) for cell in cells[start : start + step]])
        writer.writerows(zip(*columns, strict=True))
    return stream.getvalue().encode()
