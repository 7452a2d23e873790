"""convgrad as a contestant: a step through the public functions."""

import tracemalloc
from typing import Any

import convgrad as cg
from convgrad.bench.layer import Layer
from convgrad.bench.operands import Arrays, axis_letters, from_layout, to_layout
from convgrad.bench.timing import Contestant
from convgrad.cpu.runtime import memory


class Ours(Contestant):
    device = "cpu"

    def __init__(self, layer: Layer, operands: Arrays, layout: str, algorithm: str) -> None:
        super().__init__("convgrad", layout)
        self.layer = layer
        self.algorithm = algorithm
        self.operands = to_layout(operands, layout)
        self.options: dict[str, Any] = {
            "stride": layer.stride,
            "padding": layer.padding,
            "dilation": layer.dilation,
            "groups": layer.groups,
            "layout": axis_letters(layer.rank, layout)[0],
            "algorithm": algorithm,
        }

    def step(self) -> tuple[Any, Any, Any]:
        x, weight, grad = self.operands
        options = self.options
        if self.layer.transposed:
            # Its gradients are those of the plain convolution, with x and grad exchanged.
            y = cg.conv_transpose(x, weight, **options)
            dx = cg.conv(grad, weight, **options)
            return y, cg.conv_grad_weight(x, grad, weight.shape, **options), dx
        y = cg.conv(x, weight, **options)
        grads = cg.conv_backward(grad, x, weight, wrt=("input", "weight"), **options)
        return y, grads.weight, grads.input

    def results(self) -> Arrays:
        return from_layout(self.step(), self.layout)

    def _passes(self) -> tuple[Any, Any, Any]:
        x, weight, grad = self.operands
        source = grad if self.layer.transposed else x
        plan = cg.explain(
            source.shape, weight.shape, self.layer.dtype, device=self.device, **self.options
        )
        if self.layer.transposed:
            return plan.grad_input, plan.forward, plan.grad_weight
        return plan.forward, plan.grad_input, plan.grad_weight

    def algorithms(self) -> str:
        """Those of the forward pass, input gradient and weight gradient; one name if all agree."""
        names = [each.algorithm for each in self._passes()]
        return "/".join(names[:1] if len(set(names)) == 1 else names)

    def scratch_bytes(self) -> int:
        return int(max(each.scratch_bytes for each in self._passes()))

    def peak_bytes(self) -> int:
        """The most that a step holds at once, results and scratch included."""
        memory.release()  # or blocks kept from earlier steps would go uncounted
        tracemalloc.start()
        try:
            self.step()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
