"""Filtering an array slab by slab, which shows progress and bounds the memory in floats."""

import math
from collections.abc import Generator
from typing import Any

import numpy as np

from convgrad.cli import progress
from convgrad.cli.windows import Window
from convgrad.geometry import Array

# SciPy's names, and NumPy's for the same.
MODES: dict[str, Any] = {
    "reflect": "symmetric",
    "constant": "constant",
    "nearest": "edge",
    "mirror": "reflect",
    "wrap": "wrap",
}
SIZES = ("same", "full", "valid")
CELLS = 2**21  # in a slab, unless its halo calls for more

Slab = tuple[tuple[slice, ...], Array]


def spans(shape: tuple[int, ...], window: Window, size: str) -> list[range]:
    """The outputs' places along each axis, counted in the input's cells."""
    found = []
    for axis, length in enumerate(shape):
        before, after = window.reach.get(axis, (0, 0))
        start, surplus = {"same": (0, 0), "full": (-after, before), "valid": (before, -after)}[size]
        found.append(range(start, length + surplus))
        if not found[-1]:
            raise ValueError(
                f"--size valid leaves nothing: along axis {axis}, the input has {length} cells "
                f"and the filter {before + after + 1}"
            )
    return found


def _gather(x: Array, wanted: list[range], mode: str, cval: float) -> Array:
    """These cells in double precision, with those outside `x` made up as `mode` says."""
    pads = []
    for axis, span in enumerate(wanted):
        length = x.shape[axis]
        before, after = max(-span.start, 0), max(span.stop - length, 0)
        if mode == "constant" or not before + after:
            inside = slice(max(span.start, 0), max(span.stop, 0))
            x = x[(slice(None),) * axis + (inside,)]
            before = min(before, len(span))
            pads.append((before, len(span) - before - x.shape[axis]))
        else:
            places = np.pad(np.arange(length), (before, after), MODES[mode])
            x = x[(slice(None),) * axis + (places[span.start + before : span.stop + before],)]
            pads.append((0, 0))
    x = np.ascontiguousarray(x, np.result_type(x, np.float64))
    return np.pad(x, pads, constant_values=cval) if np.any(pads) else x


def filtered(
    x: Array, window: Window, whole: list[range], mode: str, cval: float
) -> Generator[Slab, None, None]:
    """Parts of the result, each with its index."""
    order = [axis for axis in range(x.ndim) if axis not in window.reach] + list(window.reach)
    reach = [window.reach.get(axis, (0, 0)) for axis in range(x.ndim)]
    cut = max(range(x.ndim), key=lambda axis: len(whole[axis]) / (1 + sum(reach[axis])))
    length = len(whole[cut])
    # A halo is read twice, so it should be a small part of a slab.
    step = max(CELLS * length // math.prod(map(len, whole)), 4 * sum(reach[cut]), 1)
    with progress.bar("filtering", total=length) as bar:
        for start in range(0, length, step):
            part = [*whole[:cut], whole[cut][start : start + step], *whole[cut + 1 :]]
            wanted, crop = [], []
            for axis in order:
                span, (before, after) = part[axis], reach[axis]
                if window.pads and span == range(x.shape[axis]):
                    before = after = 0
                wanted.append(range(span.start - before, span.stop + after))
                crop.append(slice(before, before + len(span)) if window.pads else slice(None))
            result = window.apply(_gather(x.transpose(order), wanted, mode, cval))[tuple(crop)]
            index = (slice(None),) * cut + (slice(start, start + step),)
            yield index, result.transpose(np.argsort(order))
            bar.update(len(part[cut]))
