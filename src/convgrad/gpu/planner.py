"""The algorithms for a GPU, and the choice among them."""

import functools
from enum import IntEnum
from importlib.util import find_spec
from math import prod
from typing import NamedTuple

from convgrad.geometry import Convolution
from convgrad.gpu.lowering import lowered_axes, plain

CUDNN, DIRECT = "cudnn", "direct"
DEPTHWISE, EXAMPLES = "triton_depthwise", "triton_examples"
_NAMES = (CUDNN, DIRECT, DEPTHWISE, EXAMPLES)

_NARROW = 16  # The most channels in a group for the depthwise kernels, which use no `dot`.
_INDEX_LIMIT = 2**30  # Kernels count cells of one channel, and programs, in 32 bits.
_PROGRAMS = 4096  # Enough to fill any device. It is fixed, since it sets the order of sums.
_SHARE = 2048  # The fewest positions that are worth a program of their own.


class Slot(IntEnum):
    """An operand of `<conv(x, w), g>`. Each pass computes one of them from the other two."""

    OUTPUT = 0
    INPUT = 1
    WEIGHT = 2


class Report(NamedTuple):
    algorithm: str
    scratch_bytes: int
    declined: dict[str, str]
    program: str = ""


def shape_of(conv: Convolution, slot: Slot) -> tuple[int, ...]:
    return (conv.output_shape, conv.input_shape, conv.weight_shape)[slot]


def choose(conv: Convolution, slot: Slot, request: str) -> str:
    """Return the algorithm for one pass of a plain convolution, or say why there is none."""
    if request == "auto":
        # The Triton kernels have measured behind cuDNN in the mean.
        return CUDNN
    check_name(request)
    if reason := _obstacle(conv, slot, request):
        raise ValueError(f"algorithm {request!r} cannot serve this convolution: {reason}")
    return request


def check_name(request: str) -> None:
    if request != "auto" and request not in _NAMES:
        names = ", ".join(map(repr, ("auto", *_NAMES)))
        raise ValueError(f"on a GPU, algorithm must be one of {names}, not {request!r}")


def weight_splits(conv: Convolution) -> int:
    """Return how many partial sums the depthwise weight gradient has for each weight."""
    positions = conv.batch * prod(window.output_size for window in conv.windows)
    return max(1, min(positions // _SHARE, _PROGRAMS // max(conv.out_channels, 1)))


def explain(conv: Convolution, itemsize: int, request: str) -> list[Report]:
    """Report the forward pass, the input gradient and the weight gradient.

    Scratch counts the lowered input and partial sums, but not what PyTorch or cuDNN allocate.
    """
    core = plain(conv)
    reports = []
    for slot in Slot:
        chosen = choose(core, slot, request)
        scratch = prod(core.input_shape) * itemsize if lowered_axes(conv) else 0
        if chosen == DEPTHWISE and slot == Slot.WEIGHT:
            scratch += weight_splits(core) * prod(core.weight_shape) * max(itemsize, 4)
        declined = {
            name: _obstacle(core, slot, name) or _passed_over(name, request)
            for name in _NAMES
            if name != chosen
        }
        reports.append(Report(chosen, scratch, declined))
    return reports


def _passed_over(name: str, request: str) -> str:
    if request != "auto":
        return f"algorithm={request!r} was asked for"
    if name == DIRECT:
        return "it turns cuDNN off; ask for it with algorithm='direct'"
    return f"it has measured behind cuDNN in the mean; ask for it with algorithm={name!r}"


def _obstacle(conv: Convolution, slot: Slot, name: str) -> str | None:
    if name in (CUDNN, DIRECT):
        return None
    widest = max(conv.in_channels, conv.out_channels) // conv.groups
    if name == EXAMPLES and slot != Slot.WEIGHT:
        return "it computes only weight gradients"
    if name == DEPTHWISE and widest > _NARROW:
        return f"a group has {widest} channels, and it takes at most {_NARROW}"
    if len(conv.windows) > 3:
        return "it takes at most three spatial axes"
    cells = conv.batch * prod(window.padded_size + window.stride for window in conv.windows)
    elements = max(prod(conv.input_shape), prod(conv.output_shape), prod(conv.weight_shape))
    if max(cells, elements) > _INDEX_LIMIT:
        return "it takes at most 2**30 elements in a tensor, or padded cells in a channel"
    if not _has_triton():
        return "Triton is not installed (it exists for Linux: pip install 'convgrad[gpu]')"
    return None


@functools.cache
def _has_triton() -> bool:
    return find_spec("triton") is not None
