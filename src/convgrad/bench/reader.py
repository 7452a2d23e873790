"""Layers from text: command-line flags, a CSV file or the built-in suite."""

import csv
import io
import re
import unicodedata
from collections.abc import Mapping
from difflib import get_close_matches
from fractions import Fraction
from importlib import resources
from pathlib import Path
from typing import Any

from convgrad import disk
from convgrad.bench.layer import PER_AXIS, Layer, Shape, spell

REQUIRED = ("in_channels", "out_channels", "size", "kernel")
DEFAULTS = {
    "name": "layer",
    "family": "custom",
    "dtype": "float32",
    "batch": "1",
    "stride": "1",
    "padding": "0",
    "dilation": "1",
    "groups": "1",
    "transposed": "no",
}
COLUMNS = (*REQUIRED, *DEFAULTS)
_COUNTS = ("batch", "in_channels", "out_channels", "groups")
_YES = ("1", "true", "yes", "y")
_NO = ("0", "false", "no", "n")


def _integer(column: str, text: str) -> int:
    # Spreadsheets write 16 as 16.0, 16,00 or 1.6E+01. 16.000 could mean thousands: refuse it.
    number = text.strip().replace(",", ".")
    least = 0 if column == "padding" else 1
    if re.fullmatch(r"\+?\d{1,18}(\.00?|(\.\d+)?[eE]\+?0?\d)?", number):
        value = Fraction(number)
        if value.denominator == 1 and value >= least:
            return int(value)
    raise ValueError(f"{column} must be plain digits, {least} or more, got {text!r}")


def _integers(column: str, text: str) -> Shape:
    return tuple(_integer(column, part) for part in re.split("[xX\N{MULTIPLICATION SIGN}]", text))


def parse_layer(cells: Mapping[str, str]) -> Layer:
    """Build a valid layer from text cells; empty ones take their defaults."""
    cells = DEFAULTS | {column: text for column, text in cells.items() if text}
    if missing := [column for column in REQUIRED if column not in cells]:
        raise ValueError(f"no value for {', '.join(missing)}")
    dtype, transposed = cells["dtype"].lower(), cells["transposed"].lower()
    if dtype not in ("float32", "float64"):
        raise ValueError(f"dtype must be float32 or float64, got {cells['dtype']!r}")
    if transposed not in _YES + _NO:
        raise ValueError(f"transposed must be yes or no, got {cells['transposed']!r}")

    axes: dict[str, Any] = {column: _integers(column, cells[column]) for column in PER_AXIS}
    rank = len(axes["size"])
    if rank > 4:
        raise ValueError(f"size must have one to four axes, got {cells['size']!r}")
    for column, values in axes.items():
        if len(values) not in (1, rank):
            raise ValueError(f"{column} has {len(values)} axes but size has {rank}")
        axes[column] = values * (rank // len(values))

    counts: dict[str, Any] = {column: _integer(column, cells[column]) for column in _COUNTS}
    layer = Layer(
        cells["name"], cells["family"], dtype, transposed=transposed in _YES, **counts, **axes
    )
    if layer.in_channels % layer.groups or layer.out_channels % layer.groups:
        raise ValueError(
            f"groups ({layer.groups}) must divide in_channels ({layer.in_channels}) "
            f"and out_channels ({layer.out_channels})"
        )
    if min(layer.output_size) < 1:
        raise ValueError(
            f"kernel {spell(layer.kernel)} with dilation {spell(layer.dilation)} and padding "
            f"{spell(layer.padding)} leaves no output for size {spell(layer.size)}"
        )
    return layer


def _clean(cell: str) -> str:
    """Without padding, or the control characters that would break a table's lines."""
    return re.sub(r"[\s\x00-\x1f]+", " ", cell).strip()


def _rows(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    """Line numbers and trimmed cells, without blank lines and comments."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = [(reader.line_num, [_clean(cell) for cell in row]) for row in reader]
    return [(line, row) for line, row in rows if any(row) and not row[0].startswith("#")]


def _column(title: str) -> str:
    return re.sub(r"[\s_-]+", "_", title.lower())


def _table(text: str) -> list[tuple[int, list[str]]]:
    """The rows from the header on, split by the delimiter that reveals a header."""
    for delimiter in ",;\t|":
        rows = _rows(text, delimiter)
        for index, (_, row) in enumerate(rows):
            if sum(_column(cell) in COLUMNS for cell in row) >= 2:
                return rows[index:]
    raise ValueError(f"no header row; it must name at least {', '.join(REQUIRED)}")


def _check_header(header: list[str]) -> None:
    for column in filter(None, header):
        if header.count(column) > 1:
            raise ValueError(f"column {column!r} appears twice")
        # Other columns are notes, but a misspelt option would silently time another layer.
        absent = [known for known in COLUMNS if known not in header]
        if column not in COLUMNS and (close := get_close_matches(column, absent, 1)):
            raise ValueError(f"unknown column {column!r}; did you mean {close[0]!r}?")
    if missing := [column for column in REQUIRED if column not in header]:
        raise ValueError(f"the header lacks {', '.join(missing)}")


def parse_csv(data: bytes) -> list[Layer]:
    (_, titles), *rows = _table(unicodedata.normalize("NFKC", disk.decode(data)))
    header = [_column(title) for title in titles]
    _check_header(header)
    width = max(index for index, column in enumerate(header) if column) + 1
    layers = []
    for line, row in rows:
        if row == titles:  # Files joined end to end repeat the header.
            continue
        try:
            if len(row) < width or any(row[width:]):
                raise ValueError(f"{len(row)} cells, but the header has {width}")
            cells = dict(zip(header, row, strict=False))
            if cells.get("batch") == "":  # Unlike a blank stride, this has no obvious meaning.
                raise ValueError("no value for batch")
            layers.append(parse_layer(cells | {"name": cells.get("name") or f"line-{line}"}))
        except ValueError as error:
            raise ValueError(f"line {line}: {error}") from None
    if not layers:
        raise ValueError("no layers under the header")
    return layers


def read_layers(path: Path) -> list[Layer]:
    try:
        return parse_csv(path.read_bytes())
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}") from None
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from None


def suite() -> list[Layer]:
    return parse_csv(resources.files("convgrad.bench").joinpath("layers.csv").read_bytes())
