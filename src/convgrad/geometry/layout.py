"""Layout strings, resolved once into axis permutations."""

import functools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

Axes: TypeAlias = tuple[int, ...]

SPATIAL_LETTERS = "TDHW"
BARE = "To filter a bare signal, image or volume, use convgrad.signal or convgrad.ndimage"


class Layouts(NamedTuple):
    """The checked, upper-case layouts of the data and the weight."""

    data: str
    weight: str

    @property
    def space(self) -> str:
        """The spatial letters, in the order that per-axis options follow."""
        return _space(self.data)

    @property
    def data_axes(self) -> Axes:
        return _axes(self.data, "NC" + self.space)

    @property
    def weight_axes(self) -> Axes:
        return _axes(self.weight, "OI" + self.space)


def check_rank(name: str, shape: Sequence[int]) -> None:
    """Require a batch axis, a channel axis and one to four spatial axes."""
    if 3 <= len(shape) <= 6:
        return
    hint = ""
    if len(shape) < 3:
        hint = f"; add the batch and channel axes with [None, None]. {BARE}"
    raise ValueError(
        f"{name} must have 3 to 6 axes (batch, channels and 1 to 4 spatial axes), "
        f"but its shape {tuple(shape)} has {len(shape)}{hint}"
    )


def parse_layouts(layout: str | None, weight_layout: str | None, rank: int) -> Layouts:
    """Check both layouts for `rank` spatial axes and fill in their defaults."""
    letters = SPATIAL_LETTERS[-rank:]
    data = "NC" + letters if layout is None else _checked("layout", layout, "NC" + letters)
    if weight_layout is not None:
        return Layouts(data, _checked("weight_layout", weight_layout, "OI" + letters))
    return Layouts(data, _space(data) + "IO" if data.endswith("C") else "OI" + _space(data))


def declared_order(shape: Sequence[int], axes: Axes) -> tuple[int, ...]:
    """Return the shape of the array whose `transpose(axes)` has `shape`."""
    return tuple([shape[axis] for axis in inverse(axes)])


@functools.cache
def inverse(axes: Axes) -> Axes:
    """Return the permutation that undoes `axes`."""
    return tuple(map(axes.index, range(len(axes))))


def _checked(name: str, layout: object, letters: str) -> str:
    if not isinstance(layout, str):
        raise TypeError(f"{name} must be a string of axis letters like {letters!r}, not {layout!r}")
    if not layout.isascii() or sorted(layout.upper()) != sorted(letters):
        raise ValueError(
            f"{name} must use each letter of {letters!r} once for an array with "
            f"{len(letters)} axes, but it is {layout!r}"
        )
    return layout.upper()


def _space(layout: str) -> str:
    return "".join(letter for letter in layout if letter in SPATIAL_LETTERS)


def _axes(layout: str, wanted: str) -> Axes:
    return tuple(layout.index(letter) for letter in wanted)
