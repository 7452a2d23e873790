"""The IDX files in which MNIST and its relatives are published."""

import gzip
import math
import os
import zlib
from io import BufferedIOBase
from typing import Any

import numpy as np
from numpy.typing import NDArray

_GZIP_MAGIC = b"\x1f\x8b"
_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_CHUNK = 1 << 22


def read_idx(path: str | os.PathLike[str]) -> NDArray[Any]:
    r"""The array in an IDX file, gzipped or not, whatever the file's name.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "labels-idx1-ubyte")
    ...     _ = path.write_bytes(b"\0\0\x08\x01" b"\0\0\0\x03" b"\x07\x02\x01")
    ...     read_idx(path)
    array([7, 2, 1], dtype=uint8)

    The result is writable and in this machine's byte order. A damaged file raises `ValueError`.
    """
    with open(path, "rb") as file:
        compressed = file.peek(2).startswith(_GZIP_MAGIC)
        try:
            return _parse(gzip.GzipFile(fileobj=file) if compressed else file)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(f"cannot read {path}: its gzip data is damaged ({error})") from error
        except ValueError as error:
            raise ValueError(f"cannot read {path}: {error}") from None


def _parse(stream: BufferedIOBase) -> NDArray[Any]:
    magic = _take(stream, 4, "the header")
    if magic[:2] != b"\0\0" or magic[2] not in _DTYPES:
        raise ValueError(
            f"it starts with the bytes {magic.hex(' ')}, but an IDX file starts with 00 00 and "
            f"one of the type codes {bytes(_DTYPES).hex(' ')}"
        )
    dtype = np.dtype(_DTYPES[magic[2]])
    sizes = _take(stream, 4 * magic[3], f"the sizes of {magic[3]} axes")
    shape = tuple(np.frombuffer(sizes, ">u4").tolist())
    values = f"{dtype.name} values of shape {shape}"
    content = _take(stream, math.prod(shape) * dtype.itemsize, values)
    # Reading on to the end is also what makes gzip verify its checksum.
    if stream.read(1):
        raise ValueError(f"there is more data after the {values} that its header declares")
    return np.frombuffer(content, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)


def _take(stream: BufferedIOBase, count: int, what: str) -> bytearray:
    # In pieces, because a damaged header can ask for more memory than there is.
    content = bytearray()
    while len(content) < count:
        piece = stream.read(min(_CHUNK, count - len(content)))
        if not piece:
            raise ValueError(f"it is cut short: {len(content)} of the {count} bytes for {what}")
        content += piece
    return content
