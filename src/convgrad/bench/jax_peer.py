"""Jitted JAX as a contestant."""

from collections.abc import Callable
from typing import Any

import numpy as np

from convgrad.bench.layer import Layer
from convgrad.bench.operands import Arrays, axis_letters, from_layout, to_layout
from convgrad.bench.timing import Contestant


def _compiled_step(layer: Layer, operands: Arrays, layout: str) -> Callable[[], Any]:
    import jax

    data, kernel = axis_letters(layer.rank, layout)

    def conv(x: Any, weight: Any) -> Any:
        return jax.lax.conv_general_dilated(
            x,
            weight,
            layer.stride,
            [(each, each) for each in layer.padding],
            rhs_dilation=layer.dilation,
            dimension_numbers=(data, kernel, data),
            feature_group_count=layer.groups,
        )

    def step(x: Any, weight: Any, grad: Any) -> tuple[Any, Any, Any]:
        # A transposed layer has the plain one's three passes, with x and grad exchanged.
        source, target = (grad, x) if layer.transposed else (x, grad)
        forward, pull_back = jax.vjp(conv, source, weight)
        backward, dw = pull_back(target)
        return (backward, dw, forward) if layer.transposed else (forward, dw, backward)

    arrays = jax.block_until_ready(jax.device_put(to_layout(operands, layout)))
    compiled = jax.jit(step).lower(*arrays).compile()
    return lambda: jax.block_until_ready(compiled(*arrays))


class JaxPeer(Contestant):
    def __init__(self, layer: Layer, operands: Arrays, layout: str) -> None:
        super().__init__("jax", layout)
        self._step = _compiled_step(layer, operands, layout)

    def step(self) -> Any:
        return self._step()

    def results(self) -> Arrays:
        y, dw, dx = map(np.asarray, self.step())
        return from_layout((y, dw, dx), self.layout)
