"""What the dialects share: the reading of arguments that are not arrays."""

from collections.abc import Sequence
from typing import Any

from convgrad.geometry import Window
from convgrad.geometry.options import as_items, parse_int


def integers(name: str, value: object, lengths: Sequence[int], minimum: int) -> tuple[int, ...]:
    """Return a list of integers, where a single number is a mistake."""
    wanted = f"{name} must be a list of {' or '.join(map(str, lengths))} integers, not {value!r}"
    items = as_items(value)
    if items is None:
        raise TypeError(wanted)
    if len(items) not in lengths:
        raise ValueError(wanted)
    return tuple(parse_int(name, item, minimum) for item in items)


def window_counts(
    sizes: Sequence[int], window: Sequence[int], stride: Sequence[int], padding: Sequence[int]
) -> tuple[int, ...]:
    """Return how many windows fit along each axis, with equal padding on both sides."""
    axes = [
        Window(size, taps, step, before=pad, after=pad)
        for size, taps, step, pad in zip(sizes, window, stride, padding, strict=True)
    ]
    if any(axis.extent > axis.padded_size for axis in axes):
        raise ValueError(
            f"the window {tuple(window)} is larger than the image {tuple(sizes)} "
            f"with padding {tuple(padding)}"
        )
    return tuple(axis.output_size for axis in axes)


def either(**spellings: Any) -> Any:
    """Return the argument given under one of its names, or None."""
    given = [value for value in spellings.values() if value is not None]
    if len(given) > 1:
        raise TypeError(f"{' and '.join(spellings)} are the same argument; pass only one")
    return given[0] if given else None
