"""What `convgrad filter` slides over the data, and along which axes."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from convgrad.cli.formats.contents import Contents
from convgrad.geometry import Array

NAMED = ("gaussian", "box", "maximum", "minimum")
LONGEST = 2**24  # cells along one axis of a named filter
_MOST_CHANNELS = 4  # in an array that does not say what its axes are


@dataclass(frozen=True)
class Window:
    # For each filtered axis, how many cells an output reads before and after its own.
    reach: dict[int, tuple[int, int]]
    # Takes an array with the filtered axes last, in the order of `reach`.
    apply: Callable[[Array], Array]
    # Whether `apply` deals with the edges and keeps the shape, or gives only the valid part.
    pads: bool


def parse_kernel(text: str) -> Array | None:
    """A kernel typed as in MATLAB or Python, or None if the text is not made of numbers.

    >>> parse_kernel("[1 2; 3 1/4]").tolist(), parse_kernel("[[1], [-1]]").tolist()
    ([[1.0, 2.0], [3.0, 0.25]], [[1.0], [-1.0]])
    """
    if not re.fullmatch(r"[-+\d\s.,;/eE\[\]]*\d[\s.,;\[\]]*", text):
        return None
    if re.search(r"\[\s*\[\s*\[", text):
        raise ValueError("--kernel: save a kernel with three axes as .npy, .mat or TIFF")
    lines = [line.strip("[], \t") for line in re.split(r"[;\n]|\]\s*,?\s*\[", text)]
    rows = [re.split(r"\s*,\s*|\s+", line) for line in lines if line]
    if re.search(r"\d,\d+ +[-+]?\d|\d +[-+]?\d+,\d|(?<![\d.])0\d", text):
        raise ValueError(f"--kernel {text!r} seems to have decimal commas; write 0.5 or 1/2")
    if len({len(row) for row in rows}) > 1:
        raise ValueError(f"--kernel {text!r} has rows of different lengths")
    try:
        return np.array([[float(Fraction(x) if "/" in x else x) for x in row] for row in rows])
    except (ValueError, ArithmeticError):
        raise ValueError(f"--kernel {text!r} is neither a file nor numbers like 1,2;3,4") from None


def _long(shape: Sequence[int]) -> list[int]:
    return [axis for axis, length in enumerate(shape) if length > 1]


def choose_axes(data: Contents, given: list[int] | None, shape: Sequence[int] | None) -> list[int]:
    """The axes to filter, for a kernel of this shape, or for one size that fits any axes."""
    lengths = data.values.shape
    if given is not None:
        if not all(-len(lengths) <= axis < len(lengths) for axis in given):
            raise ValueError(f"--axes counts from 0, and the input has shape {lengths}")
        axes = [axis % len(lengths) for axis in given]
        if len(set(axes)) < len(axes):
            raise ValueError("--axes names an axis twice")
        return axes
    if data.axes:
        axes = [axis for axis, letter in enumerate(data.axes) if letter not in "CS"]
    else:  # MATLAB and CSV have no vectors, only thin matrices.
        axes = _long(lengths) or [0]
    is_line = shape is not None and len(_long(shape)) < 2
    if len(axes) == 1 and (shape is None or is_line):
        return axes
    # tifffile saves any three or four pages as planes of colour, so these may be a volume.
    planes = data.axes == "SYX"
    if shape is None:
        ends = [lengths[axes[0]], lengths[axes[-1]]]
        thin = min(ends) <= _MOST_CHANNELS < max(lengths)
        if data.kind == "image" and "T" not in data.axes and not planes:
            return axes
        if data.kind == "array" and not thin:
            return axes
    elif data.kind == "image":
        if planes and len(shape) == 3:
            return [0, 1, 2]
        if len(shape) == len(axes):
            return axes
        if len(shape) == 2:  # each page
            return axes[-2:]
    # A row of taps could be meant for the columns as well as for the rows.
    elif not data.axes and not (len(shape) == 2 and shape[0] == 1 < shape[1]):
        if len(shape) == len(lengths):
            return list(range(len(lengths)))
        if len(shape) == len(axes):
            return axes
    what = "filter" if shape is None else f"kernel of shape {tuple(shape)}"
    hint = "0 is down each column, 1 along each row and 0,1 both"
    if len(lengths) != 2:
        hint = "they count from 0, and each slice along the others is filtered separately"
    raise ValueError(
        f"the input has shape {lengths}; say with --axes which axes the {what} runs along ({hint})"
    )


def kernel_window(kernel: Array, axes: list[int], correlate: bool, normalize: bool) -> Window:
    from convgrad import signal

    shape = kernel.shape
    if kernel.ndim != len(axes):
        kernel = np.atleast_1d(kernel.squeeze())
    if kernel.ndim != len(axes):
        raise ValueError(f"a kernel of shape {shape} does not fit the {len(axes)} of --axes")
    kernel = kernel.astype(np.result_type(kernel, np.float64))
    if not np.isfinite(kernel).all():
        raise ValueError("the kernel holds NaN or an infinity")
    if normalize:
        if abs(total := kernel.sum()) <= 1e-7 * abs(kernel).sum():  # float32's rounding
            raise ValueError("--normalize divides by the kernel's sum, which is 0")
        kernel = kernel / total
    weights = np.flip(kernel).conj() if correlate else kernel
    # Centred as in scipy.ndimage, which matters for even lengths.
    reach = [(n // 2, (n - 1) // 2)[:: 1 if correlate else -1] for n in kernel.shape]

    def apply(x: Array) -> Array:
        stacked = weights.reshape((1,) * (x.ndim - weights.ndim) + weights.shape)
        return np.asarray(signal.convolve(x, stacked, mode="valid"))

    return Window({axis: (a, b) for axis, (a, b) in zip(axes, reach, strict=True)}, apply, False)


def named_window(name: str, sizes: list[float], axes: list[int], mode: str, cval: float) -> Window:
    from convgrad import ndimage

    if len(sizes) not in (1, len(axes)):
        raise ValueError(f"--{name} takes one value, or one for each of the {len(axes)} of --axes")
    sizes = sizes * (len(axes) // len(sizes))
    if name == "gaussian":
        lengths = [2 * int(4 * sigma + 0.5) + 1 for sigma in sizes]  # SciPy's truncation
    else:
        lengths = [int(size) for size in sizes]
        if lengths != sizes or min(lengths) < 1:
            raise ValueError(f"--{name} takes whole numbers from 1")
    if max(lengths) > LONGEST:
        raise ValueError(f"--{name} would span more than {LONGEST} cells")
    function = getattr(ndimage, f"{'uniform' if name == 'box' else name}_filter")

    def apply(x: Array) -> Array:
        last = tuple(range(x.ndim - len(axes), x.ndim))
        extent = sizes if name == "gaussian" else lengths
        return np.asarray(function(x, tuple(extent), mode=mode, cval=cval, axes=last))

    reach = {axis: (n // 2, (n - 1) // 2) for axis, n in zip(axes, lengths, strict=True)}
    return Window(reach, apply, True)
