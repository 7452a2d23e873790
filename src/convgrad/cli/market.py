"""Reading MatrixMarket text, as R, SciPy and SystemDS write it.

NumPy's strict text reader takes the entries. `scipy.io.mmread` would read 1,5 as 1, refuse +1.5
and what SystemDS writes, and end the process on an array with no rows.
"""

import io
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from itertools import compress, islice
from typing import Any

import numpy as np

from convgrad import disk
from convgrad.geometry import Array
from convgrad.geometry.options import AXIS_LIMIT

# How many numbers make one value.
_FIELDS = {"real": 1, "double": 1, "integer": 1, "unsigned-integer": 1, "complex": 2, "pattern": 0}
_MIRRORS = {"symmetric": np.positive, "skew-symmetric": np.negative, "hermitian": np.conjugate}
_BANNER = (("matrix",), ("coordinate", "array"), tuple(_FIELDS), ("general", *_MIRRORS))
_START = re.compile(rb"\s*%%?[ \t]*matrixmarket\b(.*)", re.IGNORECASE)
_SYSTEMDS = re.compile(
    rb"%%MatrixMarket matrix coordinate real general\n\d+ \d+ \d+\n"
    rb"(?:\d+ \d+ (?:-?\d+\.\d+(?:E-?\d+)?|NaN|-?Infinity)\n)++"
)
_IF_WHOLE = "if it is whole, pass --allow-short"
_FOR_R = "put the value that is meant in its place, such as 0, NaN, Inf or 1e+308"

Line = tuple[int, str]


def has_banner(data: bytes) -> bool:
    return bool(_START.match(disk.decode(data[:4096]).encode()))


def parse(data: bytes, allow_short: bool, warn: Callable[[str], None]) -> Any:
    r"""Return a COO array for the coordinate form, and a NumPy array for the array form.

    >>> parse(b"%%MatrixMarket matrix array real symmetric\n2 2\n1\n.5\n3\n", False, print)
    array([[1. , 0.5],
           [0.5, 3. ]])
    """
    text = disk.decode(data).removesuffix("\x1a").encode()
    coordinate, field, symmetry = _banner(text)
    shape, count = _sizes(text, coordinate, symmetry)
    table = _table(text, 2 * coordinate + _FIELDS[field])
    if coordinate and table.shape == (1, 3) and not table.any():
        table, count = table[:0], 0  # SystemDS's "0 0 0" means all zeros, whatever the count.

    problem = f"the size line calls for {count} entries, but there are {len(table)}"
    if len(table) > count:
        raise ValueError(problem)
    if len(table) < count and not (coordinate and allow_short):
        if not _is_overcounted(text, shape, count, table):
            hint = f"; {_IF_WHOLE}" if coordinate else ""
            raise ValueError(f"{problem}, so the file looks cut off{hint}")
        warn(f"{problem}; taken as whole, since SystemDS can overcount")
    if len(table) and not allow_short:
        _check_ending(text, warn)

    parts = np.ascontiguousarray(table[:, 2 * coordinate :])
    _check_values(text, parts, field)
    _check_zeros(text, parts, warn)
    values = parts.view(complex if field == "complex" else float).ravel()
    if coordinate:
        values = np.ones(len(table)) if field == "pattern" else values
        return _sparse(text, shape, symmetry, table[:, :2], values)
    if symmetry == "general":
        return values.reshape(shape, order="F")
    # The lower triangle by columns is the upper triangle by rows, transposed.
    columns, rows = np.triu_indices(shape[0], int(symmetry == "skew-symmetric"))
    matrix = np.zeros(shape, values.dtype)
    matrix[columns, rows] = _MIRRORS[symmetry](values)
    matrix[rows, columns] = values
    return matrix


def _lines(text: bytes, skip: int = 1) -> Iterator[Line]:
    """Numbered lines that are neither blank nor comments. The first is the size line."""
    lines = enumerate((line.decode("ascii", "replace").strip() for line in io.BytesIO(text)), 1)
    return islice(((number, line) for number, line in lines if line[:1] not in "%"), skip, None)


def _bad(line: Line, problem: str) -> ValueError:
    return ValueError(f"line {line[0]}: {problem}, got {line[1][:60]!r}")


def _banner(text: bytes) -> tuple[bool, str, str]:
    if not (banner := _START.match(text)):
        raise ValueError("the first line must start with %%MatrixMarket")
    words = banner[1].decode().lower().split()
    if len(words) != len(_BANNER):
        raise ValueError(
            "%%MatrixMarket must be followed by four words such as "
            f"'matrix coordinate real general', got {' '.join(words)[:60]!r}"
        )
    for word, known in zip(words, _BANNER, strict=True):
        if word not in known:
            raise ValueError(f"the first line has {word[:60]!r} in place of {' or '.join(known)}")
    if words[1:3] == ["array", "pattern"]:
        raise ValueError("a pattern matrix has no values, so it cannot be in array form")
    return words[1] == "coordinate", words[2], words[3]


def _sizes(text: bytes, coordinate: bool, symmetry: str) -> tuple[tuple[int, int], int]:
    """The shape, and how many entries should follow."""
    if not (line := next(_lines(text, skip=0), None)):
        raise ValueError("there is no size line, so the file looks cut off")
    sizes = line[1].split()
    if len(sizes) != 2 + coordinate or not all(size.isdigit() for size in sizes):
        names = "rows, columns and entries" if coordinate else "rows and columns"
        raise _bad(line, f"expected the counts of {names}")
    if any(float(size) > AXIS_LIMIT for size in sizes):
        raise _bad(line, "sizes must not pass 2**48")
    rows, columns, *count = map(int, sizes)
    if symmetry != "general" and rows != columns:
        raise _bad(line, f"a {symmetry} matrix must be square")
    triangle = rows * (rows - 1 if symmetry == "skew-symmetric" else rows + 1) // 2
    dense = rows * columns if symmetry == "general" else triangle
    return (rows, columns), count[0] if coordinate else dense


def _table(text: bytes, width: int) -> Array:
    """A row of `width` numbers for each entry."""
    if not (line := next(_lines(text), None)):
        return np.empty((0, width))
    # NumPy takes one line at a time, so `line` is the one on which it stops.
    lines = ((line := each)[1] for each in _lines(text))
    try:
        return np.loadtxt(lines, [("row", float, (width,))], comments=None, ndmin=1)["row"]
    except ValueError:
        hint = " (spaces between numbers, a point for decimals)" if "," in line[1] else ""
        raise _bad(line, f"expected {width} number{'s' * (width > 1)}{hint}") from None


def _is_overcounted(text: bytes, shape: tuple[int, int], count: int, table: Array) -> bool:
    """Tell SystemDS's inflated count from lost lines, as far as the text allows.

    SystemDS writes row by row, so a cut takes only entries that fit after the last one, and it
    tends to leave an empty last row or a longer run of zeros than any other.
    """
    if not _SYSTEMDS.fullmatch(text) or (np.diff(table[:, 0]) < 0).any():
        return False
    places = (table[:, 0] - 1) * shape[1] + table[:, 1]
    room = shape[0] * shape[1] - places[-1]
    ends_as_usual = table[-1, 0] == shape[0] and room < np.diff(places, prepend=0).max()
    return bool(count - len(table) > room or ends_as_usual)


def _check_ending(text: bytes, warn: Callable[[str], None]) -> None:
    """Editors and scripts often leave out the last line break, but so does a cut in a number."""
    last = text[text.rfind(b"\n") + 1 :].decode().lstrip()
    if last[-1:].strip() and not last.startswith("%"):
        *others, length = (len(line.split()[-1].lstrip("+-")) for _, line in _lines(text))
        if min(others, default=0) >= max(8, length + 3):
            raise ValueError(f"the last number looks cut off; {_IF_WHOLE}")
        warn(f"no line break follows the last entry, {last[:60]!r}; taken as whole")


def _check_values(text: bytes, parts: Array, field: str) -> None:
    """Refuse numbers that float64 would change by more than rounding, or that mean others."""
    whole = field.endswith("integer")
    large: Array = np.any(abs(parts) >= (2**53 if whole else 1e308), axis=1)
    for line in compress(_lines(text), large) if large.any() else ():
        for word in line[1].split()[-parts.shape[1] :]:
            if word.removeprefix("-") == "1e308":  # Other programs write 1E308 or 1e+308.
                raise _bad(line, f"R writes {word} for NA, NaN and Inf alike; {_FOR_R}")
            if np.isinf(float(word)) and "inf" not in word.lower():
                raise _bad(line, "the number is too large for float64; write Inf if that is meant")
            if whole and Decimal(word) != float(word):
                raise _bad(line, "float64 cannot hold this integer; to round it, declare it real")


def _check_zeros(text: bytes, parts: Array, warn: Callable[[str], None]) -> None:
    if re.search(rb"[eE]-\d{3}|0{200}", text):  # No other number can round to zero.
        for number, line in compress(_lines(text), (parts == 0).any(axis=1)):
            if any(float(word) == 0 and re.match("[^eE]*[1-9]", word) for word in line.split()):
                warn(
                    f"line {number}: a number in {line[:60]!r} is too small for float64; taken as 0"
                )
                return


def _sparse(text: bytes, shape: tuple[int, int], symmetry: str, at: Array, values: Array) -> Any:
    from scipy.sparse import coo_array

    def refuse(wrong: Array, problem: str) -> None:
        if wrong.any():
            raise _bad(next(_lines(text, skip=1 + int(wrong.argmax()))), problem)

    refuse(
        ((at < 1) | (at > shape) | (at != np.floor(at))).any(axis=1),
        f"expected a row from 1 to {shape[0]} and a column from 1 to {shape[1]}",
    )
    rows, columns = at.T.astype(np.int64) - 1
    if symmetry != "general":
        if (rows > columns).any():  # Mirroring both triangles would double the values.
            refuse(rows < columns, f"a {symmetry} file must list only one triangle")
        off = rows != columns
        if symmetry == "skew-symmetric":
            refuse(~off & (values != 0), "a skew-symmetric matrix has zeros on its diagonal")
        rows, columns = np.append(rows, columns[off]), np.append(columns, rows[off])
        values = np.append(values, _MIRRORS[symmetry](values[off]))
    return coo_array((values, (rows, columns)), shape=shape)
