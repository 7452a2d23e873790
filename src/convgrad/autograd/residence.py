"""Where arrays live. It needs no GPU, so the arrays of every device can build on it."""

from collections.abc import Iterable
from typing import Any


class Remote:
    """The base of arrays that are not in the host's memory."""

    __slots__ = ()


def shared_device(user: str, arrays: Iterable[Any]) -> str:
    """Return the one device that these arrays are on."""
    devices: list[str] = sorted({array.device for array in arrays})
    if len(devices) > 1:
        raise ValueError(
            f"{user} got Tensors on different devices, {' and '.join(devices)}; "
            f"move them to one, as with .to({devices[-1]!r})"
        )
    return devices[0]
