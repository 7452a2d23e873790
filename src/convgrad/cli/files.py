"""Arrays in files: .npy and MatrixMarket, read with checks and written all or nothing."""

import bz2
import gzip
import io
import math
import os
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from convgrad import disk
from convgrad.cli import market
from convgrad.geometry import Array
from convgrad.geometry.dtypes import check_dtype

SUFFIXES = (".npy", ".mtx", ".mtx.gz", ".mm", ".mm.gz")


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
        if data.startswith(np.lib.format.MAGIC_PREFIX):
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
    with _naming(f"cannot write {path}"):
        disk.replace(path, gzip.compress(content, 6, mtime=0) if name.endswith(".gz") else content)
