"""The first time PyTorch makes a call: decide who serves it, and plan it if we do."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import compress
from typing import Any, NamedTuple

import torch

from convgrad import geometry
from convgrad.geometry import Convolution, Epilogue, Kind, Op
from convgrad.geometry.algebra import related
from convgrad.torch.host import Tensor

_TYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)

# Below this many multiply-adds, PyTorch has finished before a call from Python is under way.
_LEAST_WORK = 1 << 16

Step = tuple[Op, tuple[int, ...]]
"""An op, and the places of its arrays among a call's tensors and then its results. -1 is None."""


class Settings(NamedTuple):
    """What `enable` was told."""

    algorithm: str
    always: bool


class Options(NamedTuple):
    """The options of `aten::convolution`, in its order."""

    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool
    output_padding: Sequence[int]
    groups: int


@dataclass(frozen=True, slots=True)
class Plan:
    """`run` takes the call's three tensors. Without it, `reason` says why PyTorch serves."""

    layer: str
    reason: str = ""
    run: Callable[..., Any] | None = None
    nbytes: int = 0


class _Declined(Exception):
    """The call is left to PyTorch, which also raises its own errors for bad ones."""


class _Layer(NamedTuple):
    """A call's geometry, with the tensors' axes put in `order`: that of the results' memory."""

    conv: Convolution
    order: tuple[int, ...]
    algorithm: str


def _per_axis(values: Sequence[int]) -> Any:
    return values[0] if len(values) == 1 else values


def _is_channels_last(x: Tensor, weight: Tensor, backend: Any) -> bool:
    """Whether PyTorch would give the results that memory format."""
    if x.ndim == 3:  # PyTorch runs these as images of one row, from a contiguous input.
        x = x if x.is_contiguous() else x.new_empty(x.shape)
        x, weight = x.unsqueeze(2), weight.unsqueeze(2)
    choose = torch._C._conv_determine_backend_memory_format
    first = choose(x, weight, backend)
    if first == torch.contiguous_format:
        return False
    # PyTorch converts the operands and chooses again. With axes of size 1, the choice may change.
    x, weight = (
        t if t.is_contiguous(memory_format=first) else torch.empty_like(t, memory_format=first)
        for t in (x, weight)
    )
    return bool(choose(x, weight, backend) == first)


def _describe(
    x: Tensor, weight: Tensor, bias: Tensor, options: Options, settings: Settings
) -> _Layer:
    if x.dtype not in _TYPES:
        raise _Declined("not a real floating-point type")
    if x.dtype == torch.bfloat16 and not find_spec("ml_dtypes"):
        raise _Declined("bfloat16 needs the package ml_dtypes")
    if weight.dtype != x.dtype or (bias is not None and bias.dtype != x.dtype):
        raise _Declined("mixed types")
    if not x.numel() or not weight.numel():
        raise _Declined("empty")
    try:
        backend = torch._C._select_conv_backend(x, weight, bias, *options)  # checks the shapes
        conv, order = _geometry(x, weight, options, _is_channels_last(x, weight, backend))
    except (RuntimeError, ValueError):
        raise _Declined("unusual or invalid shapes") from None
    layer = _Layer(conv, order, settings.algorithm)
    if not settings.always:
        _check_worthwhile(conv, x.dtype, backend)
    return layer


def _geometry(
    x: Tensor, weight: Tensor, options: Options, channels_last: bool
) -> tuple[Convolution, tuple[int, ...]]:
    if not 3 <= x.ndim == weight.ndim <= 5:
        raise ValueError("PyTorch convolves along one to three axes")
    space = "DHW"[5 - x.ndim :]
    order = (0, *range(2, x.ndim), 1) if channels_last else tuple(range(x.ndim))
    shapes = [x.shape[axis] for axis in order], [weight.shape[axis] for axis in order]
    shared = geometry.Options(
        stride=_per_axis(options.stride),
        padding=_per_axis(options.padding),
        dilation=_per_axis(options.dilation),
        groups=options.groups,
        layout=f"N{space}C" if channels_last else f"NC{space}",
        weight_layout=f"O{space}I" if channels_last else f"OI{space}",
    )
    if not options.transposed:
        return geometry.describe(*shapes, **shared), order
    extras = options.output_padding
    conv = geometry.describe_transposed(*shapes, output_padding=_per_axis(extras), **shared)
    if any(w.before - w.after >= max(w.stride, w.dilation) for w in conv.windows):
        raise ValueError("PyTorch wants output_padding to be under the stride or the dilation")
    return conv, order


def _check_worthwhile(conv: Convolution, dtype: Any, backend: Any) -> None:
    """The rule for speed. It reads no clock, so a call gives the same bits on every run."""
    # PyTorch picks oneDNN for 16-bit types only on processors with instructions for them.
    if dtype.itemsize == 2 and backend.name.startswith("Mkldnn"):
        raise _Declined("this processor has 16-bit arithmetic")
    work = math.prod(conv.output_shape) * math.prod(conv.weight_shape[1:])
    if work < _LEAST_WORK and conv.groups == 1:  # PyTorch may take groups one at a time.
        raise _Declined("too small to gain")


def _title(x: Tensor, weight: Tensor, options: Options) -> str:
    parts = [f"{str(x.dtype).removeprefix('torch.')} {list(x.shape)} * {list(weight.shape)}"]
    for name, usual in (("stride", 1), ("padding", 0), ("dilation", 1), ("output_padding", 0)):
        if any(value != usual for value in getattr(options, name)):
            parts.append(f"{name} {'x'.join(map(str, getattr(options, name)))}")
    if options.groups != 1:
        parts.append(f"groups {options.groups}")
    if options.transposed:
        parts.append("transposed")
    return ", ".join(parts)


def _result_shape(layer: _Layer, transposed: bool) -> tuple[int, ...]:
    """The forward call's shape, as (N, C, *space)."""
    shape = layer.conv.input_shape if transposed else layer.conv.output_shape
    return tuple(shape[axis] for axis in layer.conv.data_axes)


def _served(
    title: str, layer: _Layer, steps: list[Step], tensors: Sequence[Tensor], shapes: Sequence[Any]
) -> Plan:
    from convgrad.torch.serving import Served  # It loads LLVM, which an import should not.

    served = Served(layer.order, steps, tensors, shapes)
    return Plan(title, "", served.run, served.nbytes)


def forward(x: Tensor, weight: Tensor, bias: Tensor, options: Options, settings: Settings) -> Plan:
    """Plan `aten::convolution`."""
    title = _title(x, weight, options)
    try:
        layer = _describe(x, weight, bias, options, settings)
    except _Declined as reason:
        return Plan(title, str(reason))
    kind = Kind.TRANSPOSE if options.transposed else Kind.CONV
    op = Op(kind, layer.conv, layer.algorithm, epilogue=Epilogue(bias=bias is not None))
    shape = _result_shape(layer, options.transposed)
    return _served(title, layer, [(op, (0, 1, 2, 3))], (x, weight, bias), [shape])


def backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    options: Options,
    wanted: Sequence[bool],
    settings: Settings,
) -> Plan:
    """Plan `aten::convolution_backward`."""
    title = _title(x, weight, options)
    try:
        layer = _describe(x, weight, None, options, settings)
    except _Declined as reason:
        return Plan(title, str(reason))
    if grad.dtype != x.dtype or grad.shape != _result_shape(layer, options.transposed):
        return Plan(title, "the gradient does not match the output")
    steps: list[Step]
    if options.transposed:  # That exchanges the roles of the input and the gradient.
        op = Op(Kind.TRANSPOSE, layer.conv, layer.algorithm)
        kinds = {Kind.CONV: (0, 2, -1, 3), Kind.GRAD_WEIGHT: (1, 0, 4), Kind.GRAD_BIAS: (0, 5)}
        steps = [(related(op, kind), places) for kind, places in compress(kinds.items(), wanted)]
    else:
        wrt = frozenset(compress(geometry.GRADIENT_NAMES, wanted))
        steps = [(Op(Kind.GRADIENTS, layer.conv, layer.algorithm, wrt), (0, 1, 2, 3, 4, 5))]
    pairs = zip((x.shape, weight.shape, grad.shape[1:2]), wanted, strict=True)
    shapes = [shape if want else None for shape, want in pairs]
    return _served(title, layer, steps, (grad, x, weight), shapes)
