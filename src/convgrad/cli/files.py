"""Files, read with checks and written all or nothing, and the formats of every command."""

import bz2
import gzip
import io
import math
import os
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from convgrad import disk
from convgrad.cli import market
from convgrad.geometry import Array
from convgrad.geometry.dtypes import check_dtype

SUFFIXES = (".npy", ".mtx", ".mtx.gz", ".mm", ".mm.gz")
USE_FILTER = "for a plain image, volume or signal, use `convgrad filter`"
_STARTS = {
    "npy": rb"\x93NUMPY",
    "PNG": rb"\x89PNG",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "WAV": rb"(RIFF|RIFX|RF64)....WAVE",
    "MATLAB": rb"MATLAB \d\.\d MAT-file",
}
_REFUSED = {
    rb"PK\x03\x04": "a zip archive, such as .npz or .xlsx; save the one array as .npy or CSV",
    rb"\x80": "a pickle, which is never loaded; save it with numpy.save",
    rb"\xff\xd8\xff|GIF8[79]a": "a JPEG or GIF image; convert it to PNG or TIFF",
    rb"(fLaC|OggS|ID3)[\0-\4]": "compressed sound; convert it to WAV",
    rb"# Created by Octave": "Octave's own text format; save it with -v7",
}


@contextmanager
def naming(subject: Path | str) -> Iterator[None]:
    """Put the file's name before any error."""
    try:
        yield
    except OSError as error:
        raise ValueError(f"{subject}: {error.strerror or error}") from None
    except (ValueError, TypeError) as error:
        raise ValueError(f"{subject}: {error}") from None


def warn(path: Path | str, message: str) -> None:
    print(f"convgrad: warning: {path}: {message}", file=sys.stderr)


def load(path: Path) -> tuple[str, bytes]:
    """The name of the file's format, which its content tells, and that content unpacked."""
    data = _decompress(path.read_bytes())
    if not data:
        raise ValueError("the file is empty")
    for start, problem in _REFUSED.items():
        if re.match(start, data):
            raise ValueError(f"this is {problem}")
    known = (name for name, start in _STARTS.items() if re.match(start, data, re.DOTALL))
    return next(known, "text"), data


def read(path: Path, allow_short: bool = False) -> Any:
    """Return a NumPy array, or a COO array for a coordinate file."""
    with naming(path):
        kind, data = load(path)
        if kind == "npy":
            return parse_npy(data)
        if kind == "text" and market.has_banner(data):
            return market.parse(data, allow_short, partial(warn, path))
        found = f"a {kind} file" if kind != "text" else "text with no %%MatrixMarket line"
        raise ValueError(f"this is {found}, so neither .npy nor MatrixMarket; {USE_FILTER}")


def _decompress(data: bytes) -> bytes:
    try:
        if data.startswith(b"\x1f\x8b"):
            return gzip.decompress(data)
        return bz2.decompress(data) if data.startswith(b"BZh") else data
    except (EOFError, OSError, ValueError, zlib.error) as error:
        raise ValueError(f"the compressed data is cut off or damaged ({error})") from None


def parse_npy(data: bytes) -> Array:
    stream = io.BytesIO(data)
    try:
        array: Array = np.load(stream, allow_pickle=False)
    except Exception as error:  # A damaged header raises anything from SyntaxError to MemoryError.
        cause = str(error).partition("\n")[0]
        if cause.startswith("Object arrays"):
            raise ValueError("it holds pickled objects, which are never loaded") from None
        raise ValueError(f"the .npy file is cut off, damaged or too large ({cause})") from None
    check_dtype("the array", array.dtype)
    if stream.read(1):
        raise ValueError(f"it declares the shape {array.shape}, but holds more than that array")
    return array


def check_output(path: Path, inputs: Iterable[Path], suffixes: tuple[str, ...] = SUFFIXES) -> None:
    """Fail before the work rather than after it."""
    with naming(path):
        if not path.name.lower().endswith(suffixes):
            raise ValueError(f"the output's name must end in one of {', '.join(suffixes)}")
        if blocker := next(filter(Path.is_file, path.parents), None):
            raise ValueError(f"{blocker} is a file, not a folder")
        if not path.exists():
            return
        if not path.is_file():
            raise ValueError("the output must be an ordinary file")
        if any(other.exists() and path.samefile(other) for other in inputs):
            raise ValueError("this file is an operand; save the result under another name")
        if not os.access(path, os.W_OK):
            raise ValueError("the file is read-only")


def write(path: Path, array: Array, row_axis: int) -> None:
    """Save `array` whole in a .npy file, or as a matrix with a row per index of `row_axis`."""
    name, stream = path.name.lower(), io.BytesIO()
    if name.endswith(".npy"):
        np.save(stream, array, allow_pickle=False)
    else:
        from scipy.io import mmwrite
        from scipy.sparse import coo_array

        # Readers parse doubles, and a float32's own shortest digits would be another double.
        wide = np.moveaxis(array, row_axis, 0).astype(complex if array.dtype.kind == "c" else float)
        matrix = wide.reshape(len(wide), math.prod(wide.shape[1:]))
        # SystemDS reads neither the array form nor skew symmetry.
        mmwrite(stream, coo_array(matrix), symmetry="general")
    content = stream.getvalue()
    save(path, gzip.compress(content, 6, mtime=0) if name.endswith(".gz") else content)


def save(path: Path, content: bytes) -> None:
    with naming(f"cannot write {path}"):
        disk.replace(path, content)
