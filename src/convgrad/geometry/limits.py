"""Sizes past which a call is refused, because it would overflow or all but hang.

docs/limits.md lists them. The limit along one axis is in `options`.
"""

from math import gcd, prod

from convgrad.geometry.convolution import Convolution
from convgrad.geometry.options import AXIS_LIMIT
from convgrad.geometry.window import Window

# The widest element takes 16 bytes, so byte offsets stay within 63 bits.
_ELEMENTS = 2**58

# A plan has tables with an entry for each tap, and a set of tables for each phase.
_AXIS_TAPS, _TAPS, _PHASES = 2**22, 2**24, 2**16
# The input gradient adds back every copy of the input that the padding holds.
_COPIES = 2**20


def check_elements(name: str, shape: tuple[int, ...]) -> None:
    """Refuse an array whose offsets would overflow."""
    # Empty axes are skipped because the other axes still have strides.
    if prod(filter(None, shape)) > _ELEMENTS:
        raise ValueError(
            f"the {name} shape {shape} is too large: past 2**58 elements, offsets overflow"
        )


def check_limits(conv: Convolution) -> None:
    """Refuse a convolution if any of its passes is out of reach, so that all or none work."""
    check_elements("input", conv.input_shape)
    check_elements("weight", conv.weight_shape)
    check_elements("output", conv.output_shape)
    windows = conv.windows
    kernel = tuple([w.kernel for w in windows])
    if max(kernel) > _AXIS_TAPS or prod(kernel) > _TAPS:
        raise ValueError(
            f"the kernel {kernel} is too large: it may have 2**22 taps along one axis "
            f"and 2**24 in all"
        )
    if prod(kernel) > _PHASES:  # There are never more phases than taps.
        _check_phases(windows, kernel)
    if (copies := prod([_copies(w) for w in windows if w.mode != "zeros"])) > _COPIES:
        raise ValueError(
            f"padding is too large for a padding_mode other than 'zeros': the padded input is "
            f"{copies} times the size of the input, and the limit is 2**20 times"
        )


def is_within_limits(conv: Convolution) -> bool:
    """Tell whether `describe` would have accepted a convolution that was built by other means."""
    for w in conv.windows:
        lengths = w.stride, w.dilation, w.input_dilation, w.before, w.after, w.extent
        if not w.fits or max(map(abs, (*lengths, w.dilated_size, w.padded_size))) > AXIS_LIMIT:
            return False
    try:
        check_limits(conv)
    except ValueError:
        return False
    return True


def _check_phases(windows: tuple[Window, ...], kernel: tuple[int, ...]) -> None:
    forward = prod(_phases(w, w.size, w.output_size, w.input_dilation) for w in windows)
    backward = prod(_phases(w, w.output_size, w.size, w.stride) for w in windows)
    for name, count in (("input_dilation", forward), ("stride", backward)):
        if count > _PHASES:
            raise ValueError(
                f"{name} is too large for the kernel {kernel}: it splits the taps into {count} "
                f"interleaved sets, and the limit is 2**16"
            )


def _phases(window: Window, sources: int, targets: int, gap: int) -> int:
    """At most how many different sets of taps meet source cells that stand `gap` apart."""
    period = gap // gcd(window.stride, window.input_dilation)
    return min(window.kernel, targets, period) if sources > 1 else 1


def _copies(window: Window) -> int:
    return -(-window.padded_size // window.size)
