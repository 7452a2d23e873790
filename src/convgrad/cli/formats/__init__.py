"""Plain files: the content tells an input's format, and the name tells an output's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from convgrad.cli import files, market
from convgrad.cli.formats import images, matlab, sound, tables
from convgrad.cli.formats.contents import Choices, Contents, library

_WHOLE = ("uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64")
_REAL = ("float64", "float32", *_WHOLE)
_NUMBERS = (*_REAL, "complex128", "complex64")
TYPES = (*_NUMBERS, "int24")


@dataclass(frozen=True)
class Format:
    kind: str  # as in `Contents`
    # The first is for inputs whose own type is not among them.
    types: tuple[str, ...]
    # None for what `files.write` saves.
    encode: Callable[[Contents], bytes] | None = None
    check: Callable[[Contents], None] = lambda contents: None
    needs: str = "numpy"


_TIFF = Format("image", _NUMBERS, images.write_tiff, images.check_tiff, "tifffile")
_TABS = Format("table", _REAL, partial(tables.write, separator="\t"), tables.check)
OUTPUTS = {
    ".png": Format("image", ("uint8", "uint16"), images.write_png, images.check_png, "imagecodecs"),
    ".tif": _TIFF,
    ".tiff": _TIFF,
    ".wav": Format("sound", tuple(sound.SUBTYPES), sound.write, sound.check, "soundfile"),
    ".csv": Format("table", _REAL, partial(tables.write, separator=","), tables.check),
    ".tsv": _TABS,
    ".txt": _TABS,
    ".mat": Format("array", (*_NUMBERS, "bool"), matlab.write),
    ".npy": Format("array", (*_NUMBERS, "bool")),
    ".mtx": Format("array", _NUMBERS, check=tables.check),
}
_READERS = {
    "PNG": images.read_png,
    "TIFF": images.read_tiff,
    "WAV": sound.read,
    "MATLAB": matlab.read,
    "text": tables.read,
}


def read(path: Path, choices: Choices) -> Contents:
    with files.naming(path):
        name, data = files.load(path)
        if name == "npy":
            contents = Contents(files.parse_npy(data))
        elif name == "text" and market.has_banner(data):
            matrix = market.parse(data, choices.allow_short, choices.warn)
            contents = Contents(matrix if isinstance(matrix, np.ndarray) else matrix.toarray())
        else:
            contents = _READERS[name](data, choices)
        values = contents.values
        if choices.variable and name != "MATLAB":
            raise ValueError("only MATLAB files have variables to choose from")
        if contents.kind != "table" and (choices.columns or choices.header_rows):
            raise ValueError("--columns and --header-rows are for CSV files")
        if not values.size or not values.ndim:
            raise ValueError(f"there is nothing to filter in shape {values.shape}")
        if values.dtype.kind in "iu" and max(int(values.max()), -int(values.min())) > 2**53:
            raise ValueError("float64 would round its integers past 2**53; convert it to floats")
        return contents


def output_format(path: Path, inputs: list[Path]) -> Format:
    files.check_output(path, inputs, tuple(OUTPUTS))
    form = OUTPUTS["." + path.name.lower().rpartition(".")[2]]
    with files.naming(path):
        library(form.needs)
    return form


def write(path: Path, form: Format, contents: Contents) -> None:
    if form.encode is None:
        files.write(path, contents.values, 0)
        return
    with files.naming(path):
        content = form.encode(contents)
    files.save(path, content)
