"""The first time PyTorch makes a call: decide who serves it, and plan it if we do."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch

from convgrad import cpu, geometry
from convgrad.geometry import Array, Convolution
from convgrad.torch.host import Tensor, View, threads

_TYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)

# Below this many multiply-adds, PyTorch has finished before a call from Python is under way.
_LEAST_WORK = 1 << 16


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
    run: Callable[[Tensor, Tensor, Tensor], Any] | None = None
    nbytes: int = 0


class _Declined(Exception):
    """The call is left to PyTorch, which also raises its own errors for bad ones."""


class _Layer(NamedTuple):
    """A call's geometry, with the tensors' axes put in `order`: that of the results' memory."""

    conv: Convolution
    order: tuple[int, ...]
    algorithm: str
    onednn: bool
    """Whether PyTorch would use its fast library."""


class _Result:
    """A result in the memory format that PyTorch would give it."""

    def __init__(self, shape: Sequence[int], dtype: Any, layer: _Layer) -> None:
        self._shape, self._dtype = tuple(shape), dtype
        self._order = layer.order if len(shape) > 1 else (0,)
        self.view = View(self.new(), self._order)

    def new(self) -> Tensor:
        return torch.empty_permuted(self._shape, self._order, dtype=self._dtype, device="cpu")

    def sample(self) -> Array:
        return self.view(self.new())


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
    layer = _Layer(conv, order, settings.algorithm, backend.name.startswith("Mkldnn"))
    if not settings.always:
        _check_worthwhile(layer, x.dtype)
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


def _check_worthwhile(layer: _Layer, dtype: Any) -> None:
    """The rule for speed. It reads no clock, so a call gives the same bits on every run."""
    # PyTorch picks oneDNN for 16-bit types only on processors with instructions for them.
    if dtype.itemsize == 2 and layer.onednn:
        raise _Declined("this processor has 16-bit arithmetic")
    conv = layer.conv
    work = math.prod(conv.output_shape) * math.prod(conv.weight_shape[1:])
    if work < _LEAST_WORK and conv.groups == 1:  # PyTorch may take groups one at a time.
        raise _Declined("too small to gain")


def _check_forward_worthwhile(layer: _Layer) -> None:
    """Two kinds of layer whose forward pass oneDNN wins, though it loses on their gradients."""
    conv, channels_last = layer.conv, layer.order[-1] == 1
    if not layer.onednn or len(conv.windows) != 2:
        return
    taps = math.prod(window.kernel for window in conv.windows)
    if channels_last and taps <= 9 and conv.in_channels == conv.out_channels == conv.groups > 1:
        raise _Declined("small depthwise kernel, channels last")
    strided = conv.windows[-1].stride > 1
    if not channels_last and strided and conv.in_channels <= 3 and conv.out_channels >= 16:
        raise _Declined("strided first layer, channels first")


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


def _pass(layer: _Layer, transposed: bool, *arrays: Any) -> Any:
    """Prepare `run(source, weight, bias, out)`, the convolution or its transpose."""
    if transposed:
        return cpu.prepare_transposed(layer.conv, layer.algorithm, *arrays, conjugate=False)
    return cpu.prepare_forward(layer.conv, layer.algorithm, *arrays)


def forward(x: Tensor, weight: Tensor, bias: Tensor, options: Options, settings: Settings) -> Plan:
    """Plan `aten::convolution`."""
    title = _title(x, weight, options)
    try:
        layer = _describe(x, weight, bias, options, settings)
        if not settings.always and not options.transposed:
            _check_forward_worthwhile(layer)
    except _Declined as reason:
        return Plan(title, str(reason))
    view_x, view_weight = View(x, layer.order), View(weight, layer.order)
    view_bias = (lambda _: None) if bias is None else View(bias)
    result = _Result(_result_shape(layer, options.transposed), x.dtype, layer)
    arrays = view_x(x), view_weight(weight), view_bias(bias), result.sample()
    kernel, nbytes = _pass(layer, options.transposed, *arrays)

    def run(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        out = result.new()
        with threads():
            kernel(view_x(x), view_weight(weight), view_bias(bias), result.view(out))
        return out

    return Plan(title, "", run, nbytes)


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
    view_grad, view_x, view_weight = (View(t, layer.order) for t in (grad, x, weight))
    shapes = x.shape, weight.shape, grad.shape[1:2]
    results = [
        _Result(shape, x.dtype, layer) if want else None
        for shape, want in zip(shapes, wanted, strict=True)
    ]
    samples = [result and result.sample() for result in results]
    kernel, nbytes = _gradients(
        layer, options.transposed, view_grad(grad), view_x(x), view_weight(weight), *samples
    )

    def run(grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
        outs = [result and result.new() for result in results]
        arrays = [result and result.view(out) for result, out in zip(results, outs, strict=True)]
        with threads():
            kernel(view_grad(grad), view_x(x), view_weight(weight), *arrays)
        return tuple(outs)

    return Plan(title, "", run, nbytes)


def _gradients(layer: _Layer, transposed: bool, *samples: Any) -> tuple[Callable[..., None], int]:
    """Prepare `run(grad, x, weight, dx, dw, db)`, which fills the last three unless None."""
    conv, algorithm = layer.conv, layer.algorithm
    grad, x, weight, dx, dw, db = samples
    both = for_input = for_weight = for_bias = None
    if dx is not None and dw is not None and not transposed:
        both = cpu.prepare_gradients(conv, algorithm, grad, x, weight, dx, dw)
    else:
        if dx is not None:
            for_input = _pass(layer, not transposed, grad, weight, None, dx)
        if dw is not None:  # Transposing exchanges the roles of the input and the gradient.
            pair = (x, grad) if transposed else (grad, x)
            for_weight = cpu.prepare_grad_weight(conv, algorithm, pair[0], pair[1], dw)
    if db is not None:
        for_bias = cpu.prepare_grad_bias(grad, conv.data_axes, db)

    def run(grad: Array, x: Array, weight: Array, dx: Any, dw: Any, db: Any) -> None:
        if both:
            both.run(grad, x, weight, dx, dw)
        if for_input:
            for_input.run(grad, weight, None, dx)
        if for_weight:
            for_weight.run(*((x, grad) if transposed else (grad, x)), dw)
        if for_bias:
            for_bias.run(grad, db)

    return run, sum(part.nbytes for part in (both, for_input, for_weight, for_bias) if part)
