"""PyTorch as a contestant. It calls the operators directly, so autograd costs it nothing."""

from typing import Any

import convgrad as cg
from convgrad.bench.layer import Layer
from convgrad.bench.operands import Arrays
from convgrad.bench.timing import Contestant, NoResultError


class TorchPeer(Contestant):
    def __init__(self, layer: Layer, operands: Arrays, layout: str, device: str = "cpu") -> None:
        import torch

        super().__init__("torch", layout)
        if layer.rank > 3:
            self.note = "has no 4-D convolution"
            return
        torch.set_num_threads(cg.get_num_threads())
        tensors = [torch.from_numpy(array).to(device) for array in operands]
        stride, padding, dilation = layer.stride, layer.padding, layer.dilation
        # PyTorch has no 1-D channels-last format, but a 2-D layer of height one is the same job.
        self.lifted = layout == "last" and layer.rank == 1
        if self.lifted:
            tensors = [tensor.unsqueeze(2) for tensor in tensors]
            stride, padding, dilation = (1, *stride), (0, *padding), (1, *dilation)
        form = torch.contiguous_format
        if layout == "last":
            form = torch.channels_last_3d if layer.rank == 3 else torch.channels_last
        # The copy also gives the tensors PyTorch's own alignment.
        self.tensors = [tensor.clone(memory_format=form) for tensor in tensors]
        output_padding = (0,) * len(stride)
        self.options = (stride, padding, dilation, layer.transposed, output_padding, layer.groups)
        self.forward = torch.convolution
        self.backward = torch.ops.aten.convolution_backward.default

    def step(self) -> tuple[Any, Any, Any]:
        x, weight, grad = self.tensors
        try:
            y = self.forward(x, weight, None, *self.options)
            dx, dw, _ = self.backward(grad, x, weight, None, *self.options, (True, True, False))
        except RuntimeError as error:
            raise NoResultError(f"failed: {str(error).splitlines()[0]}") from error
        return y, dw, dx

    def results(self) -> Arrays:
        y, dw, dx = (
            (each.squeeze(2) if self.lifted else each).cpu().numpy() for each in self.step()
        )
        return y, dw, dx
