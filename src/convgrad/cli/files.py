"""Arrays in files: .npy and MatrixMarket, read with checks and written all or nothing."""

import bz2
import gzip
import io
import math
import os
import secrets
import shutil
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.lib import format as npy

from convgrad.cli import market
from convgrad.geometry import Array
from convgrad.geometry.dtypes import check_dtype

SUFFIXES = (".npy", ".mtx", ".mtx.gz", ".mm", ".mm.gz")
# Version 3 differs from 2 only in the encoding of field names, which numeric arrays lack.
_NPY_HEADERS = {
    (1, 0): npy.read_array_header_1_0,
    (2, 0): npy.read_array_header_2_0,
    (3, 0): npy.read_array_header_2_0,
}


@contextmanager
def _naming(subject: Path | str) -> Iterator[None]:
    """Put the file's name before any error."""
    try:
        yield
    except OSError as error:
        raise ValueError(f"{subject}: {error.strerror or error}") from None
    except (ValueError, TypeError) as error:
        raise ValueError(f"{subject}: {error}") from None


def read(path: Path, allow_short: bool = False) -> Any:
    """Return a NumPy array, or a COO array for a coordinate file. The content tells the format."""

    def warn(message: str) -> None:
        print(f"convgrad: warning: {path}: {message}", file=sys.stderr)

    with _naming(path):
        data = _decompress(path.read_bytes())
        if not data:
            raise ValueError("the file is empty")
        if data.startswith(npy.MAGIC_PREFIX):
            return _parse_npy(data)
        if data.startswith(b"PK\x03\x04"):
            raise ValueError("this is a zip or .npz archive; save the one array with numpy.save")
        if data.startswith(b"\x80"):
            raise ValueError("this is a pickle, which is never loaded; save it with numpy.save")
        return market.parse(data, allow_short, warn)


def _decompress(data: bytes) -> bytes:
    try:
        if data.startswith(b"\x1f\x8b"):
            return gzip.decompress(data)
        return bz2.decompress(data) if data.startswith(b"BZh") else data
    except (EOFError, OSError, ValueError, zlib.error) as error:
        raise ValueError(f"the compressed data is cut off or damaged ({error})") from None


def _parse_npy(data: bytes) -> Array:
    """Unlike `numpy.load`, compare the header with the file's length before allocating."""
    stream = io.BytesIO(data)
    try:
        shape, fortran_order, dtype = _NPY_HEADERS[npy.read_magic(stream)](stream)
    except (ValueError, TypeError, LookupError, SyntaxError, TokenError):
        raise ValueError("the .npy header is cut off or damaged") from None
    if any(type(size) is not int or size < 0 for size in shape):
        raise ValueError(f"the .npy header is damaged: {shape} is not a shape")
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which are never loaded; save a numeric array")
    check_dtype("the array", dtype)
    needed, present = math.prod(shape) * dtype.itemsize, len(data) - stream.tell()
    if needed != present:
        cause = "looks cut off" if present < needed else "holds more than that array"
        raise ValueError(
            f"shape {shape} of {dtype} takes {needed} bytes, but there are {present}, "
            f"so the file {cause}"
        )
    values = np.frombuffer(data, dtype, offset=stream.tell())
    return values.reshape(shape, order="F" if fortran_order else "C")


def check_output(path: Path, inputs: Iterable[Path]) -> None:
    """Fail before the work rather than after it."""
    with _naming(path):
        if not path.name.lower().endswith(SUFFIXES):
            raise ValueError(f"the output's name must end in one of {', '.join(SUFFIXES)}")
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
    name = path.name.lower()
    with _naming(f"cannot write {path}"), _replacing(path) as file:
        if name.endswith(".npy"):
            np.save(file, array, allow_pickle=False)
        else:
            text = _format_market(np.moveaxis(array, row_axis, 0))
            file.write(gzip.compress(text, 6, mtime=0) if name.endswith(".gz") else text)


def _format_market(array: Array) -> bytes:
    from scipy.io import mmwrite
    from scipy.sparse import coo_array

    # Readers parse doubles, and a float32's own shortest digits would be another double.
    wide = np.complex128 if array.dtype.kind == "c" else np.float64
    matrix = array.astype(wide, copy=False).reshape(len(array), math.prod(array.shape[1:]))
    text = io.BytesIO()
    # SystemDS reads neither the array form nor skew symmetry.
    mmwrite(text, coo_array(matrix), symmetry="general")
    return text.getvalue()


@contextmanager
def _replacing(path: Path) -> Iterator[io.BufferedWriter]:
    """Yield a new file that takes the place of `path` only once it is complete."""
    path = Path(os.path.realpath(path))  # Write through a link rather than over it.
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".convgrad-{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
