"""Per-example gradients of convolution layers, and their norms, for Opacus."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import torch

from convgrad.ops.convolution import conv_grad_weight, conv_grad_weight_norms
from convgrad.torch.host import Tensor

_TYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64


def register_opacus() -> None:
    """Make Opacus take per-example gradients and norms of Conv1d, 2d and 3d from convgrad.

    It acts on the whole process, and calling it again changes nothing.
    """
    if find_spec("opacus") is None:
        raise ModuleNotFoundError(
            "convgrad.torch.register_opacus needs Opacus: pip install opacus", name="opacus"
        )
    from opacus.grad_sample import utils

    layers = [torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d]
    utils.register_grad_sampler(layers)(_gradients)
    if hasattr(utils, "register_norm_sampler"):  # It came with ghost clipping, in Opacus 1.5.
        utils.register_norm_sampler(layers)(_norms)


def _gradients(layer: Any, inputs: Sequence[Tensor], grad: Tensor) -> dict[Tensor, Tensor]:
    if not _can_serve(layer, inputs[0], grad):
        return _stock_gradients(layer, inputs, grad)
    samples = _bias_gradients(layer, grad)
    if layer.weight.requires_grad:
        call = grad, inputs[0].to(grad.dtype), layer.weight.shape
        samples[layer.weight] = conv_grad_weight(*call, per_example=True, **_options(layer))
    return samples


def _norms(layer: Any, inputs: Sequence[Tensor], grad: Tensor) -> dict[Tensor, Tensor]:
    if not _can_serve(layer, inputs[0], grad):
        # Opacus has no norm sampler for these layers, and gives an empty batch one row.
        samples = _stock_gradients(layer, inputs, grad)
        return {p: each[: len(grad)].flatten(1).norm(dim=1) for p, each in samples.items()}
    norms = {bias: each.norm(dim=1) for bias, each in _bias_gradients(layer, grad).items()}
    if layer.weight.requires_grad:
        call = grad, inputs[0].to(grad.dtype), layer.weight.shape
        norms[layer.weight] = conv_grad_weight_norms(*call, **_options(layer))
    return norms


def _can_serve(layer: Any, x: Tensor, grad: Tensor) -> bool:
    return all(
        type(t) is torch.Tensor and t.is_cpu and t.dtype in _TYPES and t.ndim == layer.weight.ndim
        for t in (x, grad)
    )


def _stock_gradients(layer: Any, inputs: Sequence[Tensor], grad: Tensor) -> dict[Tensor, Tensor]:
    from opacus.grad_sample.conv import compute_conv_grad_sample

    return dict(compute_conv_grad_sample(layer, inputs, grad))


def _bias_gradients(layer: Any, grad: Tensor) -> dict[Tensor, Tensor]:
    if layer.bias is None or not layer.bias.requires_grad:
        return {}
    return {layer.bias: grad.sum(tuple(range(2, grad.ndim)))}


def _options(layer: Any) -> dict[str, Any]:
    names = "stride", "padding", "dilation", "padding_mode", "groups"
    return {name: getattr(layer, name) for name in names}
