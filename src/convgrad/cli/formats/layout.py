"""Finding the table in a text: its separator, its header and its rows."""

import csv
import re
from dataclasses import dataclass
from itertools import chain

from convgrad.cli import progress
from convgrad.cli.formats import numerals
from convgrad.cli.formats.contents import Choices

Row = tuple[int, list[str]]

# What R, spreadsheets and databases write for a value that is not there.
MISSING = re.compile(r"n/?a|null|none|[-?.]+|#[A-Z/0]{3,}[!?]?", re.IGNORECASE)
_COMMENT = re.compile(r'\s*"?[#%]+(?:\s+|$)')
_SUMMARY = re.compile(r"((grand|sub) ?)?totals?:?|(sum|mean|average):?", re.IGNORECASE)
_SAMPLE = 200  # lines from the end, where no title is
_NO_SEPARATOR = "\x1f"  # for one column, as no text has this character
IF_HEADER = "if the data starts lower down, count the lines above it with --header-rows"


@dataclass(frozen=True)
class Layout:
    separator: str
    header: list[list[str]]
    rows: list[Row]


def _split(line: str, separator: str) -> list[str]:
    """Line by line, so that a stray quote cannot swallow the rows below it."""
    if separator == " ":
        line = line.strip().replace("\t", " ")
    if '"' in line or separator == " ":
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    else:
        cells = line.split(separator)
    return [cell.strip() for cell in cells]


def _is_value(cell: str) -> bool:
    """Whether it is meant as a value, even a mistyped one, rather than as a title."""
    if numerals.is_number(cell) or MISSING.fullmatch(cell):
        return True
    digits, letters = sum(map(str.isdigit, cell)), sum(map(str.isalpha, cell))
    return bool(re.match(r"[^\w=@']*\d", cell)) and digits >= letters


def _separator(lines: list[str]) -> str:
    """The first that splits half of the lines. Commas come late, since they may be decimal."""
    sample = [line for line in lines[-_SAMPLE:] if re.search(r"\d", line)]
    for separator in "\t;|, ":
        rows = [_split(line, separator) for line in sample]
        rows = [row for row in rows if any(map(_is_value, row))]
        if separator == "\t" and any(re.search(r"[,;]\t", line) for line in sample):
            continue  # Tabs only line the columns up.
        if separator == "," and any(re.search(r"\d,\d+ +-?\d+,\d", line) for line in sample):
            continue  # Decimal commas, with spaces between the numbers.
        split = sum(len(row) > 1 for row in rows)
        # One number and a space is more likely a value with its unit, or a date and a time.
        least = 2 if separator == " " else 1
        if 2 * split >= len(rows) and any(
            len(row) > 1 and sum(map(numerals.is_number, row)) >= least for row in rows
        ):
            return separator
    return _NO_SEPARATOR


def _is_one_column(lines: list[tuple[int, str]], titled: bool, choices: Choices) -> bool:
    """With no header to count, 1,5 could be two numbers or one."""
    if not all(numerals.is_number(text.strip()) for _, text in lines):
        return False
    line, text = next((each for each in lines if re.search(r"\d[, ]\d", each[1])), lines[0])
    if "," in text and all(numerals.plain(text.strip(), "comma") for _, text in lines):
        if choices.decimal is None:
            raise ValueError(
                f"line {line}: {text.strip()!r} is two columns with --decimal point and one "
                "number with --decimal comma; pass one of them"
            )
        return choices.decimal == "comma"
    if titled:
        raise ValueError(
            f"line {line}: {text.strip()!r} could be one number or several; remove the thousands "
            "separators, or give each column a title"
        )
    return False


def _start(rows: list[Row], choices: Choices) -> int:
    """The index of the first row of data."""
    if choices.header_rows is not None:
        return sum(line <= choices.header_rows for line, _ in rows)
    start = next((i for i, (_, row) in enumerate(rows) if any(map(_is_value, row))), len(rows))
    if start == 0 and len(rows) > 1:
        line, row = rows[0]
        counting = [str(number) for number in range(len(row))]
        if len(row) > 1 and row == ["", *counting[:-1]]:  # pandas, with its index
            return 1
        if row != counting:
            return 0
        fix = "save it with header=False" if choices.is_kernel else f"pass --header-rows {line}"
        if 2 < len(row) != len(rows):
            other = "write 0.0 for 0" if choices.is_kernel else "--header-rows 0"
            raise ValueError(
                f"line {line}: 0, 1, 2 and so on could be the titles that pandas writes; "
                f"{fix} if so, and {other} if they are data"
            )
        # pandas writes a zero among floats as 0.0, but a spreadsheet does not.
        if not any(cell.isdigit() for _, cells in rows[1:] for cell in cells):
            choices.warn(
                f"line {line} is taken as values; if it is the title that pandas writes, {fix}"
            )
    return start


def _filled(row: list[str]) -> int:
    """The row's length without empty cells at its end."""
    return next((index for index in range(len(row), 0, -1) if row[index - 1]), 0)


def _header(titles: list[list[str]], first: Row, width: int, separator: str) -> list[list[str]]:
    """Those of the lines above the data that name its columns, or give their units."""
    if separator == " " or width == 1:  # Here, a sentence could pass for a row of titles.
        return [row for row in titles[-1:] if _filled(row) == width]
    if titles and _filled(titles[-1]) > len(first[1]):
        raise ValueError(
            f"line {first[0]} has {len(first[1])} cells, but the header has "
            f"{_filled(titles[-1])}; make them alike"
        )
    return [row for row in titles if _filled(row) == width]


def _check_title(line: int, title: str, choices: Choices) -> None:
    """Over one column, "about 1.5" and "Channel 1" look alike."""
    if re.fullmatch(r"\D*\d+[.,]\d+", title):
        fix = "delete it" if choices.is_kernel else f"pass --header-rows {line}"
        raise ValueError(f"line {line}: {title!r} is not a number; if it is a title, {fix}")
    if re.fullmatch(r"\D* \d+", title):
        choices.warn(f"line {line}: {title!r} is taken as a title")


def find(text: str, choices: Choices, separator: str | None = None) -> Layout:
    numbered = [each for each in enumerate(text.split("\n"), 1) if each[1].strip()]
    comments = {n: line[mark.end() :] for n, line in numbered if (mark := _COMMENT.match(line))}
    lines = {n: line for n, line in numbered if n not in comments and line[:4] != "sep="}
    skipped = choices.header_rows or 0
    separator = separator or _separator([line for n, line in lines.items() if n > skipped])
    with progress.bar("reading rows", lines.items()) as items:
        rows = [(n, row) for n, line in items if any(row := _split(line, separator))]
    start = _start(rows, choices)
    above, rows = rows[:start], rows[start:]
    if not rows:
        raise ValueError("it holds no numbers")
    width = max(len(row) if row[-1] else _filled(row) for _, row in rows)

    if above and width > 1:  # A column with a title counts, even with no values.
        width = max(width, min(_filled(above[-1][1]), len(rows[0][1])))
    if above and width == 1 and choices.header_rows is None:
        _check_title(above[-1][0], above[-1][1][0], choices)

    titles = [row for _, row in above]
    if not titles and width > 1 and separator != " ":  # NumPy writes its header as a comment.
        row = _split(comments.get(rows[0][0] - 1, ""), separator)
        titles = [row] if _filled(row) == width and not any(map(_is_value, row)) else []
    header = _header(titles, rows[0], width, separator)
    in_doubt = width > 1 and separator in ", " and not header
    if in_doubt and _is_one_column([(n, lines[n]) for n, _ in rows], bool(above), choices):
        return find(text, choices, _NO_SEPARATOR)
    rows = [(n, row) for n, row in rows if row not in header]  # Joined files repeat it.
    _check_rows(rows, lines, width)
    _warn_of_gaps(rows, [n for n, _ in numbered], width, choices)
    # A spreadsheet's table need not start in its first column.
    left = next(i for i in range(width) if any(r[i] for r in chain(header, (r for _, r in rows))))
    if not header and width - left < len(rows[0][1]):
        choices.warn("empty columns beside the data are skipped; for a missing value, write NaN")
    header = [row[left:width] for row in header]
    return Layout(separator, header, [(n, row[left:width]) for n, row in rows])


def _check_rows(rows: list[Row], lines: dict[int, str], width: int) -> None:
    first, last = rows[0][0], rows[-1][0]
    if any(len(row) < width for _, row in rows):
        short, long = (pick(rows, key=lambda each: len(each[1])) for pick in (min, max))
        (n, row), (other, longer) = short, long
        raise ValueError(
            f"line {n}, {lines[n][:60]!r}, has {len(row)} cells, but line {other} has "
            f"{len(longer)}; make them alike, or {IF_HEADER}"
        )
    if label := next(filter(_SUMMARY.fullmatch, rows[-1][1]), None):
        raise ValueError(f"line {last}: {label!r} marks a summary, not a sample; delete the line")
    for n, line in lines.items():
        if width == 1 and n >= first and line.strip() == '""':  # pandas writes NaN so.
            raise ValueError(f"line {n}: the value is missing; write NaN, or delete the line")


def _warn_of_gaps(rows: list[Row], written: list[int], width: int, choices: Choices) -> None:
    used, first = {n for n, _ in rows}, rows[0][0]
    # In one column, even a blank line above the first value can be a missing one.
    top = max((n for n in written if n < first), default=0) + 1 if width == 1 else first
    if gap := next((n for n in range(top, rows[-1][0]) if n not in used), None):
        choices.warn(f"line {gap} holds no data and is skipped; for a missing value, write NaN")
