"""Jitted JAX as a contestant."""

from functools import partial
from typing import Any

import numpy as np

from convgrad.bench.layer import Layer
from convgrad.bench.operands import Arrays, axis_letters, from_layout, to_layout
from convgrad.bench.timing import Contestant


class JaxPeer(Contestant):
    def __init__(self, layer: Layer, operands: Arrays, layout: str) -> None:
        import jax

        super().__init__("jax", layout)
        data, kernel = axis_letters(layer.rank, layout)
        conv = partial(
            jax.lax.conv_general_dilated,
            window_strides=layer.stride,
            padding=[(each, each) for each in layer.padding],
            rhs_dilation=layer.dilation,
            dimension_numbers=(data, kernel, data),
            feature_group_count=layer.groups,
        )

        def passes(x: Any, weight: Any, grad: Any) -> tuple[Any, Any, Any]:
            # A transposed layer has the plain one's three passes, with x and grad exchanged.
            source, target = (grad, x) if layer.transposed else (x, grad)
            forward, pull_back = jax.vjp(conv, source, weight)
            backward, dw = pull_back(target)
            return (backward, dw, forward) if layer.transposed else (forward, dw, backward)

        self._wait = jax.block_until_ready
        self._arrays = self._wait(jax.device_put(to_layout(operands, layout)))
        self._compiled = jax.jit(passes).lower(*self._arrays).compile()

    def step(self) -> Any:
        return self._wait(self._compiled(*self._arrays))

    def results(self) -> Arrays:
        y, dw, dx = map(np.asarray, self.step())
        return from_layout((y, dw, dx), self.layout)
