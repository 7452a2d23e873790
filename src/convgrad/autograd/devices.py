"""Moving arrays between the host and a GPU. PyTorch is imported only when a GPU is named."""

import functools
import re
from typing import Any

from convgrad.autograd.residence import Remote
from convgrad.geometry import Op
from convgrad.ops import dense


@functools.cache
def _back_end() -> Any:
    try:
        from convgrad.autograd import device_array
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise RuntimeError("a GPU needs PyTorch: pip install 'convgrad[gpu]'") from None
    return device_array


def parse_device(device: object) -> str:
    """Return "cpu" or a name such as "cuda:0", and raise if there is no such device."""
    name = str(device).lower()
    if name == "cpu":
        return name
    if not (match := re.fullmatch(r"cuda(?::([0-9]+))?", name)):
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:<number>', not {device!r}")
    return f"cuda:{_back_end().gpu_number(match[1] and int(match[1]))}"


def moved(array: Any, device: str) -> Any:
    """Return the array if it is on `device`, a result of `parse_device`, or else a copy there."""
    if array.device == device:
        return array
    return array.to_host() if device == "cpu" else _back_end().upload(array, device)


def compute(op: Op, *arrays: Any) -> Any:
    """Run an op on the device that its arrays share."""
    return (_back_end() if isinstance(arrays[0], Remote) else dense).run(op, *arrays)
