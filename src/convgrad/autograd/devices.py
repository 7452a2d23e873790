"""Moving arrays between the host and a GPU. PyTorch is imported only when a GPU is named."""

import importlib
import re
from collections.abc import Iterable
from typing import Any

from convgrad.geometry import Op
from convgrad.ops import dense


class Remote:
    """The base of arrays that are not in the host's memory."""

    __slots__ = ()


def _back_end() -> Any:
    try:
        return importlib.import_module("convgrad.autograd.device_array")
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise RuntimeError("a GPU needs PyTorch: pip install 'convgrad[gpu]'") from None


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


def shared_device(user: str, arrays: Iterable[Any]) -> str:
    """Return the one device that these arrays are on."""
    devices: list[str] = sorted({array.device for array in arrays})
    if len(devices) > 1:
        raise ValueError(
            f"{user} got Tensors on different devices, {' and '.join(devices)}; "
            f"move them to one, as with .to({devices[-1]!r})"
        )
    return devices[0]


def compute(op: Op, *arrays: Any) -> Any:
    """Run an op on the device that its arrays share."""
    return (_back_end() if isinstance(arrays[0], Remote) else dense).run(op, *arrays)
