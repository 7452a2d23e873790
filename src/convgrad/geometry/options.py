"""The forms that options may take, and their reduction to one value per axis."""

import operator
from collections.abc import Sequence
from itertools import islice
from typing import Any, SupportsIndex, TypeAlias, TypedDict

import numpy as np

from convgrad.geometry.window import MODES

Shape: TypeAlias = Sequence[SupportsIndex]
Ints: TypeAlias = SupportsIndex | Sequence[SupportsIndex]
Padding: TypeAlias = str | SupportsIndex | Sequence[str | Ints]
Modes: TypeAlias = str | Sequence[str]

STEADY = "ordered-steadily"  # direct sums whose order no size changes, for a layer taken in pieces
BY_TAP, BY_LINE, AS_MEAN = ORDERS = "ordered-by-tap", "ordered-by-line", "ordered-as-mean"
"""Algorithms that round as `ndimage.correlate`, `correlate1d` and `uniform_filter` do. Any other
pass or layer takes them for "direct"."""

# Kernels compute byte offsets in signed 64-bit integers; this leaves them room to spare.
AXIS_LIMIT = 2**48

# What NumPy, SciPy, PyTorch and textbooks call the padding modes. SciPy's "mirror" is NumPy's
# "reflect": it does not repeat the cell at the edge.
SYNONYMS = {
    **dict.fromkeys(("constant", "zero", "fill"), "zeros"),
    **dict.fromkeys(("wrap", "periodic", "cyclic"), "circular"),
    **dict.fromkeys(("edge", "nearest"), "replicate"),
    "mirror": "reflect",
    "symm": "symmetric",
}

# A range or a broadcast array can be too long to list. No shape or option comes near this.
_MOST_ITEMS = 64
_NOT_LISTS = (str, bytes, bytearray, memoryview)


class Options(TypedDict, total=False):
    """The options that a convolution and its gradients share."""

    stride: Ints
    padding: Padding
    dilation: Ints
    input_dilation: Ints
    padding_mode: Modes
    groups: SupportsIndex
    layout: str | None
    weight_layout: str | None


def as_items(value: Any, name: str = "an option") -> list[Any] | None:
    """Return the items of a sequence or array, or None for a single value."""
    listed = isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0
    if not listed or isinstance(value, _NOT_LISTS):
        return None
    items = list(islice(value, _MOST_ITEMS + 1))
    if len(items) > _MOST_ITEMS:
        raise ValueError(f"{name} is far too long: it has over {_MOST_ITEMS} entries")
    return items


def parse_int(name: str, value: Any, minimum: int = -AXIS_LIMIT) -> int:
    """Return `value` as a Python int. Floats and booleans are mistakes, even 1.0 and True."""
    try:
        if isinstance(value, bool | np.bool_):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} takes integers, not {type(value).__name__} {value!r}") from None
    check_limit(name, number)
    if number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {number}")
    return number


def parse_flag(name: str, value: object) -> bool:
    """Return a yes-or-no option. A string such as "false" would otherwise count as true."""
    if isinstance(value, int | np.bool_ | np.integer) and value in (0, 1):
        return bool(value)
    raise TypeError(f"{name} must be True or False, not {value!r}")


def check_limit(name: str, number: int) -> None:
    """Refuse a length along one axis that could overflow an offset."""
    if abs(number) > AXIS_LIMIT:
        bits = number.bit_length()
        shown = number if bits <= 256 else f"a number of {bits} bits"
        raise ValueError(f"{name} is too large: {shown} is past 2**48, so offsets could overflow")


def per_axis(name: str, value: object, rank: int) -> list[Any]:
    """Repeat a single value for every spatial axis, or check that there is one for each."""
    items = as_items(value, name)
    if items is None:
        return [value] * rank
    if len(items) != rank:
        raise ValueError(
            f"{name} must be one value, or one for each of the {rank} spatial axes, "
            f"but {value!r} has {len(items)}"
        )
    return items


def parse_ints(name: str, value: object, rank: int, minimum: int) -> list[int]:
    """Return one checked integer for each spatial axis."""
    return [parse_int(name, item, minimum) for item in per_axis(name, value, rank)]


def parse_shape(name: str, shape: object) -> tuple[int, ...]:
    """Return a shape as a tuple of Python ints."""
    if isinstance(shape, tuple) and all(type(n) is int and 0 <= n <= AXIS_LIMIT for n in shape):
        return tuple(shape)
    if getattr(shape, "ndim", 0) > 1:
        raise TypeError(f"{name} must be a sequence of integers, not an array; pass its .shape")
    items = as_items(shape, name)
    if items is None:
        raise TypeError(f"{name} must be a sequence of integers, not {shape!r}")
    return tuple(parse_int(name, item, 0) for item in items)


def parse_modes(value: object, rank: int) -> list[str]:
    """Return one padding mode for each spatial axis."""
    modes = []
    for item in per_axis("padding_mode", value, rank):
        if not isinstance(item, str):
            raise TypeError(f"padding_mode takes strings, not {item!r}")
        mode = item.lower()
        if mode not in MODES:
            hint = f"; did you mean {SYNONYMS[mode]!r}?" if mode in SYNONYMS else ""
            raise ValueError(f"padding_mode must be one of {MODES}, not {item!r}{hint}")
        modes.append(mode)
    return modes


def parse_algorithm(algorithm: object) -> str:
    """Return an algorithm's name in lower case. The back end knows which names exist."""
    if not isinstance(algorithm, str):
        raise TypeError(f"algorithm must be a string like 'auto' or 'direct', not {algorithm!r}")
    return algorithm.lower()


def parse_general_algorithm(algorithm: object) -> str:
    """The same for a setting that holds for a whole model."""
    name = parse_algorithm(algorithm)
    if name not in ("auto", "direct"):
        raise ValueError(
            f"algorithm must be 'auto' or 'direct', which serve every layer, not {name!r}"
        )
    return name
