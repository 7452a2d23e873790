"""Reading an (N, C, *space) tensor through its padding, and adding back to what was read."""

from collections.abc import Sequence
from math import prod

import torch
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from convgrad.torch.host import Tensor
from convgrad.torch.portable.sizes import Axis, Size


def sources(axis: Axis, places: Tensor) -> Tensor:
    """Return the cell that each place shows, or -1 for none. Place 0 is the input's first cell."""
    size, mode, gap = axis.size, axis.mode, axis.window.input_dilation
    if mode == "zeros":
        real = (places >= 0) & (places < axis.dilated_size) & (places % gap == 0)
        return torch.where(real, places // gap, -1)
    last = places.new_full((), size - 1)
    if mode == "replicate":
        return torch.minimum(places.clamp(min=0), last)
    if mode == "circular":
        return places % (last + 1)
    period = (2 * last).clamp(min=1) if mode == "reflect" else 2 * last + 2
    phase = places % period
    return torch.minimum(phase, period - phase - int(mode == "symmetric"))


def tap_places(axis: Axis, device: torch.device) -> Tensor:
    """Return the place that each (tap, output) reads."""
    taps = torch.arange(axis.window.kernel, device=device) * axis.window.dilation
    starts = torch.arange(axis.outputs, device=device) * axis.window.stride - axis.before
    return taps[:, None] + starts


def window_cells(axes: Sequence[Axis], device: torch.device) -> Tensor:
    """Return the cell of the flattened space that each (tap, position) reads, or -1 for none."""
    cells = torch.zeros((), dtype=torch.int64, device=device)
    for at, axis in enumerate(axes):
        places = tap_places(axis, device)
        inner = sources(axis, places)
        if axis.window.after < 0:  # With `ceil_mode`, a window may hang over cropped cells.
            inner = torch.where(places < axis.dilated_size + axis.after, inner, -1)
        shape = [1] * 2 * len(axes)
        shape[at], shape[at + len(axes)] = inner.shape
        inner = inner.reshape(shape)
        cells = torch.where((cells >= 0) & (inner >= 0), cells * axis.size + inner, -1)
    return cells.flatten(len(axes)).flatten(0, len(axes) - 1)


def take(tensor: Tensor, at: int, cells: Tensor, fill: float = 0) -> Tensor:
    """Replace an axis by the axes of `cells`. Cell -1 holds `fill`."""
    padded = _pad(tensor, at, 1, 0, fill)
    taken = padded.index_select(at, cells.flatten() + 1)
    return taken.reshape(*tensor.shape[:at], *cells.shape, *tensor.shape[at + 1 :])


def add_up(values: Tensor, at: int, cells: Tensor, size: Size) -> Tensor:
    """Sum values into `size` cells along an axis. `cells` broadcasts, and cell -1 is dropped."""
    sums = values.new_zeros(*values.shape[:at], size + 1, *values.shape[at + 1 :])
    return sums.scatter_add(at, (cells + 1).expand(values.shape), values).narrow(at, 1, size)


def to_columns(x: Tensor, axes: Sequence[Axis]) -> Tensor:
    """Return (N, C, taps, positions)."""
    return take(x.flatten(2), 2, window_cells(axes, x.device))


def from_columns(columns: Tensor, axes: Sequence[Axis]) -> Tensor:
    """Apply the adjoint of `to_columns`."""
    return scattered(columns.flatten(2), window_cells(axes, columns.device).flatten(), axes)


def scattered(values: Tensor, cells: Tensor, axes: Sequence[Axis]) -> Tensor:
    """Sum (N, C, any) values into the cells of the flattened space."""
    sizes = [axis.size for axis in axes]
    return add_up(values, 2, cells, prod(sizes)).reshape(*values.shape[:2], *sizes)


def extend(x: Tensor, at: int, axis: Axis) -> Tensor:
    """Dilate, pad and crop one axis."""
    if _is_plain(axis, axis.before, axis.after):
        return _pad(x, at, int(axis.before), int(axis.after))
    read = (axis.outputs - 1) * axis.window.stride + axis.window.extent
    return take(x, at, sources(axis, torch.arange(read, device=x.device) - axis.before))


def fold(grad: Tensor, at: int, axis: Axis) -> Tensor:
    """Apply the adjoint of `extend`, given the places up to the last that a window reads."""
    missing = axis.before + axis.size - grad.shape[at]
    if _is_plain(axis, axis.before, missing):
        return _pad(grad, at, -int(axis.before), int(missing))
    cells = sources(axis, torch.arange(grad.shape[at], device=grad.device) - axis.before)
    return add_up(grad, at, cells.reshape(-1, *[1] * (grad.ndim - 1 - at)), axis.size)


def even_padding(axis: Axis) -> int | None:
    """Return the axis's padding if PyTorch's layers can take it as an option."""
    if _is_plain(axis, axis.before, axis.after) and axis.before == axis.after >= 0:
        return int(axis.before)
    return None


def _is_plain(axis: Axis, *widths: Size) -> bool:
    # PyTorch's padding branches on the sign of a width, so a symbolic one would be guarded.
    return (
        axis.mode == "zeros"
        and axis.window.input_dilation == 1
        and all(map(is_concrete_int, widths))
    )


def _pad(tensor: Tensor, at: int, before: int, after: int, fill: float = 0) -> Tensor:
    """Pad and only then crop, since a crop may reach into the other side's padding."""
    for bound in max, min:
        if any(widths := (bound(before, 0), bound(after, 0))):
            tensor = torch.constant_pad_nd(tensor, (0, 0) * (tensor.ndim - 1 - at) + widths, fill)
    return tensor
