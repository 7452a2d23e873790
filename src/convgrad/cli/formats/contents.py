"""What the readers of plain files take and give."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from convgrad.geometry import Array


@dataclass(frozen=True)
class Choices:
    """What the flags say about one file."""

    warn: Callable[[str], None]
    is_kernel: bool = False
    variable: str | None = None
    columns: str | None = None
    header_rows: int | None = None
    decimal: str | None = None
    allow_short: bool = False


@dataclass(frozen=True)
class Contents:
    """A file's numbers, and what a writer needs to save others like them."""

    values: Array
    # "image", "sound", "table", or "array" where the format does not say.
    kind: str = "array"
    # A letter for each axis, as in TIFF: T is time, and C and S are channels. Empty if unknown.
    axes: str = ""
    # The type in the file, where NumPy has no name for it.
    stored: str | None = None
    rate: int | None = None
    variable: str = "filtered"
    # Whether the last sample is an alpha that hides nothing.
    opaque: bool = False
    # Arguments for `tifffile.imwrite`.
    calibration: dict[str, Any] = field(default_factory=dict)
    # A table's rows of titles, and its unfiltered columns by position. Titles cover both kinds.
    header: list[list[str]] = field(default_factory=list)
    copied: dict[int, list[str]] = field(default_factory=dict)

    @property
    def type(self) -> str:
        return self.stored or self.values.dtype.name


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ValueError(f"this format needs {name}: pip install 'convgrad[files]'") from None
