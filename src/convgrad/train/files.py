"""Safetensors files with a format version and a checksum. docs/training.md defines the format."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from convgrad import disk

Arrays = dict[str, NDArray[Any]]

VERSION = "1"
_VERSION_KEY, _RECORD_KEY, _CHECKSUM_KEY = "convgrad.format", "convgrad.record", "convgrad.sha256"
_DTYPES = {
    "BOOL": "?",
    "C64": "<c8",
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)},
}


def write(path: Path, arrays: Mapping[str, NDArray[Any]], record: Mapping[str, Any]) -> None:
    """Store `arrays` and a JSON `record`, so that `path` is at all times old or new in full."""
    # The safetensors writer reads an array's memory as it lies, whatever its strides.
    packed = {
        name: np.asarray(array, array.dtype.newbyteorder("<"), order="C")
        for name, array in arrays.items()
    }
    for name, array in packed.items():
        if array.dtype not in map(np.dtype, _DTYPES.values()):
            raise TypeError(f"a checkpoint cannot hold {name}, whose type is {array.dtype}")
    text = json.dumps(record)
    metadata = {_VERSION_KEY: VERSION, _RECORD_KEY: text, _CHECKSUM_KEY: _checksum(packed, text)}
    disk.replace(path, safetensors.numpy.save(packed, metadata))


def read(path: Path) -> tuple[Arrays, Any]:
    """The verified arrays and record of a file. Another program's record is empty."""
    content = path.read_bytes()  # Once, so that a concurrent `write` cannot mix two files.
    try:
        entries = safetensors.deserialize(content)  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        if content.startswith(b"PK\x03\x04"):
            raise ValueError(
                "it is a zip archive, as torch.save writes, and pickles are never loaded; "
                "write the weights with safetensors.torch.save_file instead"
            ) from None
        raise ValueError(f"it is damaged, or not a safetensors file ({error})") from None
    arrays = {name: _decode(name, entry) for name, entry in entries}
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    metadata = header.get("__metadata__") or {}
    missing = [key for key in (_VERSION_KEY, _RECORD_KEY, _CHECKSUM_KEY) if key not in metadata]
    if len(missing) == 3:
        return arrays, {}
    if metadata.get(_VERSION_KEY, VERSION) != VERSION:
        raise ValueError(
            f"it has format version {metadata[_VERSION_KEY]}, and this convgrad reads only "
            f"version {VERSION}; a newer release may read it"
        )
    if missing:
        raise ValueError(f"it is damaged: its metadata lacks {missing[0]}")
    if _checksum(arrays, metadata[_RECORD_KEY]) != metadata[_CHECKSUM_KEY]:
        raise ValueError("it is damaged: its content does not match its checksum")
    try:
        return arrays, json.loads(metadata[_RECORD_KEY])
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is damaged: its record is not JSON ({error})") from None


def _decode(name: str, entry: Mapping[str, Any]) -> NDArray[Any]:
    code, shape = entry["dtype"], entry["shape"]
    if code == "BF16":  # NumPy lacks this type, which is the upper half of a float32.
        wide = np.frombuffer(entry["data"], "<u2").astype(np.uint32) << 16
        return wide.view(np.float32).reshape(shape)
    if code not in _DTYPES:
        raise ValueError(f"{name} has the type {code}, which NumPy lacks")
    return np.frombuffer(entry["data"], _DTYPES[code]).reshape(shape)


def _checksum(arrays: Arrays, record: str) -> str:
    digest = hashlib.sha256(record.encode())
    for name, array in sorted(arrays.items()):
        shape = ",".join(map(str, array.shape))
        digest.update(f"\0{name}\0{array.dtype.name}\0{shape}\0".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
