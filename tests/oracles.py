"""A case's output and gradients according to PyTorch and to JAX.

Each returns (y, dx, dw, db) in the case's layouts. Only the padding widths come from convgrad;
the geometry tests check those separately.
"""

import numpy as np
import pytest

NUMPY_MODES = {"circular": "wrap", "replicate": "edge", "zeros": "constant"}


def enable_x64(enabled=True):
    """JAX's context, which older versions keep elsewhere."""
    jax = pytest.importorskip("jax")
    return (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(enabled)


def _layouts(case):
    space = "TDHW"[2 - len(case.input_shape) :]
    layout = case.options.get("layout", f"NC{space}")
    return layout, case.options.get("weight_layout", f"OI{space}")


def _mode_indices(window):
    """Return the input cell at each place of an axis padded in a mode other than zeros."""
    widths = max(window.before, 0), max(window.after, 0)
    cells = np.pad(np.arange(window.size), widths, NUMPY_MODES.get(window.mode, window.mode))
    return cells[max(-window.before, 0) : len(cells) - max(-window.after, 0)]


def from_torch(case, x, weight, bias, grad):
    torch = pytest.importorskip("torch")
    layout, weight_layout = _layouts(case)
    space = "".join(letter for letter in layout if letter not in "NC")
    windows = case.conv.windows
    leaves = [torch.tensor(array, requires_grad=True) for array in (x, weight, bias)]

    padded = torch.einsum(f"{layout}->NC{space}", leaves[0])
    for axis, window in enumerate(windows, start=2):
        padded = padded.movedim(axis, -1)
        if window.mode == "zeros":
            gaps = torch.nn.functional.pad(padded[..., None], (0, window.input_dilation - 1))
            padded = gaps.flatten(-2)[..., : (window.size - 1) * window.input_dilation + 1]
            widths = window.before, window.after
            padded = torch.nn.functional.pad(padded, [max(width, 0) for width in widths])
            padded = torch.nn.functional.pad(padded, [min(width, 0) for width in widths])
        else:
            padded = padded[..., torch.tensor(_mode_indices(window))]
        padded = padded.movedim(-1, axis)

    y = getattr(torch.nn.functional, f"conv{len(space)}d")(
        padded.contiguous(),
        torch.einsum(f"{weight_layout}->OI{space}", leaves[1]).contiguous(),
        leaves[2],
        stride=case.options["stride"],
        dilation=case.options["dilation"],
        groups=case.options["groups"],
    )
    y = torch.einsum(f"NC{space}->{layout}", y)
    gradients = torch.autograd.grad(y, leaves, torch.tensor(grad))
    return [tensor.detach().resolve_conj().numpy() for tensor in (y, *gradients)]


def from_jax(case, x, weight, bias, grad):
    jax = pytest.importorskip("jax")
    layout, weight_layout = _layouts(case)
    space = "".join(letter for letter in layout if letter not in "NC")
    windows = case.conv.windows

    def forward(x, weight, bias):
        x = jax.numpy.einsum(f"{layout}->NC{space}", x)
        for axis, window in enumerate(windows, start=2):
            if window.mode != "zeros":
                x = jax.numpy.take(x, _mode_indices(window), axis)
        y = jax.lax.conv_general_dilated(
            x,
            jax.numpy.einsum(f"{weight_layout}->OI{space}", weight),
            case.options["stride"],
            [(w.before, w.after) if w.mode == "zeros" else (0, 0) for w in windows],
            lhs_dilation=case.options.get("input_dilation"),
            rhs_dilation=case.options["dilation"],
            feature_group_count=case.options["groups"],
        )
        return jax.numpy.einsum(f"NC{space}->{layout}", y + bias.reshape(-1, *[1] * len(space)))

    def step(x, weight, bias, grad):
        y, pullback = jax.vjp(forward, x, weight, bias)
        return y, *pullback(grad)

    with enable_x64():
        return [np.asarray(array) for array in jax.jit(step)(x, weight, bias, grad)]


def from_convgrad(module, case, x, weight, bias, grad):
    """Return the same four arrays from `convgrad` or `convgrad.reference`."""
    y = module.conv(x, weight, bias, **case.options)
    return [y, *module.conv_backward(grad, x, weight, **case.options)]


def transposed_by_torch(case, x, weight, bias, output_padding):
    torch = pytest.importorskip("torch")
    function = getattr(torch.nn.functional, f"conv_transpose{x.ndim - 2}d")
    tensors = map(torch.tensor, (x, weight, bias))
    return function(*tensors, output_padding=output_padding, **case.options).numpy()


def leftover(case):
    """Return the output padding that takes a plain case's output back to its input's size."""
    return [(window.padded_size - window.extent) % window.stride for window in case.conv.windows]
