"""Reading MatrixMarket text, as R, SciPy and SystemDS write it.

SciPy's reader stops quietly at the first stray character of a number (1,5 becomes 1) and refuses
what SystemDS writes, so the entries go through NumPy's strict text reader instead.
"""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from convgrad.geometry import Array
from convgrad.geometry.options import AXIS_LIMIT

# How many numbers make one value.
_FIELDS = {"real": 1, "double": 1, "integer": 1, "unsigned-integer": 1, "complex": 2, "pattern": 0}
_MIRRORS: dict[str, Callable[[Array], Array]] = {
    "symmetric": np.positive,
    "skew-symmetric": np.negative,
    "hermitian": np.conjugate,
}
_SYSTEMDS = re.compile(
    rb"%%MatrixMarket matrix coordinate real general\n\d+ \d+ \d+\n"
    rb"(?:\d+ \d+ (?:-?\d+\.\d+(?:E-?\d+)?|NaN|-?Infinity)\n)++"
)
_BLANKS = bytes(code for code in range(128) if chr(code).isspace())  # As NumPy sees them.
_IF_WHOLE = "if it is whole, pass --allow-short"


class _Header(NamedTuple):
    coordinate: bool
    field: str
    symmetry: str
    shape: tuple[int, int]
    entries: int

    @property
    def width(self) -> int:
        """The count of numbers on each line."""
        return 2 * self.coordinate + _FIELDS[self.field]


def parse(data: bytes, allow_short: bool, warn: Callable[[str], None]) -> Any:
    r"""Return a COO array for the coordinate form, and a NumPy array for the array form.

    >>> parse(b"%%MatrixMarket matrix array real symmetric\n2 2\n1\n.5\n3\n", False, print)
    array([[1. , 0.5],
           [0.5, 3. ]])
    """
    text = _plain(data)
    header = _parse_header(text)
    table = _parse_entries(text, header.width)
    if header.coordinate and table.shape == (1, 3) and not table.any():
        table = table[:0]  # SystemDS's "0 0 0" marks an all-zero matrix, whatever the count.
    elif len(table) != header.entries:
        problem = f"the size line calls for {header.entries} entries, but there are {len(table)}"
        if len(table) > header.entries:
            raise ValueError(problem)
        if not header.coordinate:
            raise ValueError(f"{problem}, so the file looks cut off")
        if not allow_short:
            if not _is_overcounted(text, header, table):
                raise ValueError(f"{problem}, so the file looks cut off; {_IF_WHOLE}")
            warn(f"{problem}; taken as whole, since SystemDS can overcount")
    # Editors and scripts often leave out the last line break, but so does a cut within a number.
    last = text.rpartition(b"\n")[2].lstrip()
    if len(table) and last[-1:].strip() and not last.startswith(b"%") and not allow_short:
        if _ends_early(text):
            raise ValueError(f"the last number looks cut off; {_IF_WHOLE}")
        warn(f"no line break follows the last entry, {last[:60].decode()!r}; taken as whole")
    return _sparse(text, header, table) if header.coordinate else _dense(header, table)


def _plain(data: bytes) -> bytes:
    """Return the text with no byte-order mark and with Unix line breaks."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = data.decode("utf-16", errors="replace").encode()
    data = data.removeprefix(codecs.BOM_UTF8).removesuffix(b"\x1a")
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def _lines(text: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the size line and the entries, with their line numbers."""
    for number, line in enumerate(io.BytesIO(text), 1):
        if (line := line.strip(_BLANKS)) and not line.startswith(b"%"):
            yield number, line


def _bad_line(number: int, line: bytes, problem: str) -> ValueError:
    return ValueError(f"line {number}: {problem}, got {line[:60].decode(errors='replace')!r}")


def _parse_header(text: bytes) -> _Header:
    banner = re.match(rb"\s*%%?[ \t]*matrixmarket\b(.*)", text, re.IGNORECASE)
    if not banner:
        raise ValueError("neither a .npy file nor MatrixMarket, which starts with %%MatrixMarket")
    words = banner[1].decode(errors="replace").lower().split()
    choices = (("matrix",), ("coordinate", "array"), tuple(_FIELDS), ("general", *_MIRRORS))
    if len(words) != len(choices):
        raise ValueError(
            "%%MatrixMarket must be followed by four words such as "
            f"'matrix coordinate real general', got {' '.join(words)[:60]!r}"
        )
    for word, known in zip(words, choices, strict=True):
        if word not in known:
            raise ValueError(f"the first line has {word[:60]!r} in place of {' or '.join(known)}")
    _, form, field, symmetry = words
    coordinate = form == "coordinate"
    if field == "pattern" and not coordinate:
        raise ValueError("a pattern matrix has no values, so it cannot be in array form")

    number, line = next(_lines(text), (0, b""))
    if not line:
        raise ValueError("there is no size line, so the file looks cut off")
    sizes = line.split()
    if len(sizes) != 2 + coordinate or not all(size.isdigit() for size in sizes):
        names = "rows, columns and entries" if coordinate else "rows and columns"
        raise _bad_line(number, line, f"expected the counts of {names}")
    if any(float(size) > AXIS_LIMIT for size in sizes):
        raise _bad_line(number, line, "sizes must not pass 2**48")
    rows, columns, *count = map(int, sizes)
    if symmetry != "general" and rows != columns:
        raise _bad_line(number, line, f"a {symmetry} matrix must be square")
    if coordinate:
        entries = count[0]
    elif symmetry == "general":
        entries = rows * columns
    else:
        entries = rows * (rows - 1 if symmetry == "skew-symmetric" else rows + 1) // 2
    return _Header(coordinate, field, symmetry, (rows, columns), entries)


def _table(lines: list[bytes], width: int) -> Array | None:
    """Return `width` numbers for each line, or None if any line is something else."""
    try:
        table = np.loadtxt(lines, comments=None, ndmin=2, encoding="ascii")
    except ValueError:
        return None
    return table if table.shape == (len(lines), width) else None


def _parse_entries(text: bytes, width: int) -> Array:
    entries = islice(_lines(text), 1, None)
    tables = [np.empty((0, width))]
    while block := list(islice(entries, 4096)):
        table = _table([line for _, line in block], width)
        if table is None:
            number, line = next(entry for entry in block if _table([entry[1]], width) is None)
            hint = " (spaces between numbers, a point for decimals)" if b"," in line else ""
            raise _bad_line(number, line, f"expected {width} number{'s' * (width > 1)}{hint}")
        tables.append(table)
    return np.concatenate(tables)


def _ends_early(text: bytes) -> bool:
    """Whether numbers are written at length throughout, but for a plainly shorter last one."""
    lines = islice(_lines(text), 1, None)
    *others, last = (len(line.split()[-1].lstrip(b"+-")) for _, line in lines)
    return min(others, default=0) >= max(8, last + 3)


def _is_overcounted(text: bytes, header: _Header, table: Array) -> bool:
    """Tell SystemDS's inflated count from lost lines, as far as the text allows.

    SystemDS writes row by row, so a cut takes only entries that fit after the last one, and it
    tends to leave an empty last row or a longer run of zeros than any other.
    """
    if not _SYSTEMDS.fullmatch(text) or (np.diff(table[:, 0]) < 0).any():
        return False
    rows, columns = header.shape
    places = (table[:, 0] - 1) * columns + table[:, 1]
    room = rows * columns - places[-1]
    if header.entries - len(table) > room:
        return True
    return bool(table[-1, 0] == rows and room < np.diff(places, prepend=0).max())


def _values(header: _Header, table: Array) -> Array:
    if header.field == "pattern":
        return np.ones(len(table))
    if header.field == "complex":
        return table[:, -2:].copy().view(np.complex128)[:, 0]
    return table[:, -1].copy()


def _sparse(text: bytes, header: _Header, table: Array) -> Any:
    from scipy.sparse import coo_array

    def refuse(wrong: Array, problem: str) -> None:
        if wrong.any():
            raise _bad_line(*next(islice(_lines(text), 1 + int(wrong.argmax()), None)), problem)

    indices = table[:, :2]
    refuse(
        ((indices < 1) | (indices > header.shape) | (indices != np.floor(indices))).any(axis=1),
        f"expected a row from 1 to {header.shape[0]} and a column from 1 to {header.shape[1]}",
    )
    rows, columns = indices.T.astype(np.int64) - 1
    values = _values(header, table)
    if header.symmetry != "general":
        if (rows > columns).any():  # Mirroring both triangles would double the values.
            refuse(rows < columns, f"a {header.symmetry} file must list only one triangle")
        off = rows != columns
        if header.symmetry == "skew-symmetric":
            refuse(~off & (values != 0), "a skew-symmetric matrix has zeros on its diagonal")
        rows, columns = np.append(rows, columns[off]), np.append(columns, rows[off])
        values = np.append(values, _MIRRORS[header.symmetry](values[off]))
    return coo_array((values, (rows, columns)), shape=header.shape)


def _dense(header: _Header, table: Array) -> Array:
    values = _values(header, table)
    if header.symmetry == "general":
        return values.reshape(header.shape, order="F")
    # The lower triangle by columns is the upper triangle by rows, transposed.
    columns, rows = np.triu_indices(header.shape[0], int(header.symmetry == "skew-symmetric"))
    matrix = np.zeros(header.shape, values.dtype)
    matrix[columns, rows] = _MIRRORS[header.symmetry](values)
    matrix[rows, columns] = values
    return matrix
