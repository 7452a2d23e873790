"""Putting a result into the output's type, with no value changed by more than rounding."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from convgrad.cli.formats import Format, images, sound
from convgrad.cli.formats.contents import Contents
from convgrad.cli.slabs import Slab
from convgrad.geometry import Array

_MEDIA = ("image", "sound")


@dataclass(frozen=True)
class Target:
    name: str
    form: Format
    # What a value is multiplied by to stay as loud or as bright.
    gain: float
    # Whether values within 1 of zero are likely to be fractions of the full scale.
    from_floats: bool

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.name.replace("int24", "int32"))

    @property
    def limits(self) -> tuple[float, float]:
        if self.name in ("int24", "bool"):
            return (0, 1) if self.name == "bool" else (-(2**23), 2**23 - 1)
        if self.dtype.kind in "fc":
            return -float(np.finfo(self.dtype).max), float(np.finfo(self.dtype).max)
        info = np.iinfo(self.dtype)
        # The greatest 64-bit integers are not floats, and would round up out of range.
        return info.min, info.max if info.bits < 64 else math.nextafter(info.max, 0)


def choose(
    data: Contents, form: Format, asked: str | None, inexact: bool, complex_: bool
) -> Target:
    """`inexact` says whether the filter makes new values, rather than picking among old ones."""
    own = data.values.dtype.name
    if asked:
        name = asked
    elif complex_:
        name = "complex64" if own in ("float32", "complex64") else "complex128"
    elif form.kind in _MEDIA:
        name = "uint8" if own == "bool" and form.kind == "image" else data.type
        name = name if name in form.types else own
        # Floats in a WAV file have one width that every program plays.
        foreign = form.kind == "sound" != data.kind and own == "float64"
        name = name if name in form.types and not foreign else form.types[0]
    else:
        name = own if own in form.types and (own == "float32" or not inexact) else "float64"
    if complex_ and not (name.startswith("complex") and name in form.types):
        raise ValueError("the result is complex; save it as .npy or .mat, in a complex type")
    if name not in form.types:
        raise ValueError(f"--dtype must be one of {', '.join(form.types)} for this format")
    gain = 1.0
    if form.kind == data.kind == "sound":
        gain = sound.full_scale(name) / sound.full_scale(data.type)
    elif form.kind == "image" and own == "bool":
        gain = images.white(np.dtype(name))
    unscaled = data.values.dtype.kind == "f" and form.kind in _MEDIA and gain == 1
    return Target(name, form, gain, unscaled)


def _range(values: Array) -> tuple[float, float]:
    """Of the finite values, or their real and imaginary parts."""
    if values.dtype.kind == "c":
        values = np.stack([values.real, values.imag])
    finite = np.isfinite(values)
    return values.min(initial=np.inf, where=finite), values.max(initial=-np.inf, where=finite)


def _rescaled(slabs: list[Slab], target: Target) -> Iterable[Slab]:
    """Fill an unsigned type from end to end. In the others, 0 stays 0."""
    lows, highs = zip(*(_range(values) for _, values in slabs), strict=True)
    low, high = min(lows), max(highs)
    top = 1.0 if target.dtype.kind in "fc" else target.limits[1]
    offset, width = (low, high - low) if target.dtype.kind in "ub" else (0, max(-low, high))
    return ((index, (values - offset) / (width or 1) * top) for index, values in slabs)


def collect(
    slabs: Iterable[Slab], shape: tuple[int, ...], target: Target, fit: str | None
) -> Array:
    """Join the slabs. `fit` is "clip", "rescale", or None to refuse what does not fit."""
    result, (least, most) = np.empty(shape, target.dtype), target.limits
    whole = target.dtype.kind in "biu"
    low, high, fractional = math.inf, -math.inf, False
    if fit == "rescale":
        slabs = _rescaled(list(slabs), target)
    elif target.gain != 1:
        slabs = ((index, values * target.gain) for index, values in slabs)
    for index, values in slabs:
        lowest, highest = _range(values)
        low, high = min(low, lowest), max(high, highest)
        if whole:
            if not np.isfinite(values).all():
                raise ValueError(
                    f"the result has NaN or infinite values, which {target.name} cannot hold; "
                    f"{_wider(target)}"
                )
            rounded = np.rint(values)
            fractional = fractional or not np.allclose(values, rounded, rtol=0)
            values = rounded.clip(least, most)
        elif lowest < least or highest > most:
            parts = np.ascontiguousarray(values).view(np.float64)
            values = np.where(np.isinf(parts), parts, parts.clip(least, most)).view(values.dtype)
        result[index] = values
    span = f"the result runs from {low:.7g} to {high:.7g}"
    if not fit and (np.rint(low) < least or np.rint(high) > most):
        holds = f"{least:.0f} to {most:.0f}" if whole else f"up to {most:.2g}"
        fixes = f"pass --clip or --rescale, or {_wider(target)}"
        raise ValueError(f"{span}, but {target.name} holds {holds}; {fixes}")
    if fit != "rescale" and target.from_floats and fractional and max(-low, high) <= 1:
        raise ValueError(
            f"{span}, so rounding to {target.name} would leave almost nothing; pass --rescale, "
            f"or {_wider(target)}"
        )
    return result


def _wider(target: Target) -> str:
    name = "float64" if target.name in ("float32", "int64", "uint64") else "float32"
    name = "complex128" if target.dtype.kind == "c" else name
    return f"{'use' if name in target.form.types else 'write .tif or .npy with'} --dtype {name}"
