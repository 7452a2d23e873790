"""TensorFlow as a contestant: one `tf.function`, with channels last."""

from typing import Any

import numpy as np

import convgrad as cg
from convgrad.bench.layer import Layer, Shape
from convgrad.bench.operands import Arrays, from_layout, to_layout
from convgrad.bench.timing import Contestant


def mirrors_for_same(layer: Layer) -> Shape | None:
    """The spatial axes to reverse so that "SAME" pads as the layer does, or None if it cannot.

    Only named paddings reach oneDNN. Where a stride leaves an odd cell of padding, "SAME" puts
    it last and the layer puts it first: the same job, seen in a mirror.
    """
    mirrors = []
    for axis, (size, output) in enumerate(zip(layer.size, layer.output_size, strict=True)):
        stride, before = layer.stride[axis], layer.padding[axis]
        total = (output - 1) * stride + layer.dilation[axis] * (layer.kernel[axis] - 1) + 1 - size
        if output != -(-size // stride):
            return None
        if before != max(total, 0) // 2:
            if before != total - total // 2:
                return None
            mirrors.append(axis)
    return tuple(mirrors)


def _convolve(tf: Any, layer: Layer, x: Any, weight: Any) -> Any:
    padding = "VALID" if mirrors_for_same(layer) is None else "SAME"
    if padding == "VALID" and any(layer.padding):
        x = tf.pad(x, [(each, each) for each in (0, *layer.padding, 0)])
    stride, dilation = layer.stride, layer.dilation
    if layer.rank < 3 and 1 < layer.groups == layer.in_channels:
        weight = tf.reshape(weight, (*(1, *layer.kernel)[-2:], layer.groups, -1))
        if layer.rank == 2:
            return tf.nn.depthwise_conv2d(x, weight, (1, *stride, 1), padding, dilations=dilation)
        steps = (1, *stride, *stride, 1)
        y = tf.nn.depthwise_conv2d(x[:, None], weight, steps, padding, dilations=(1, *dilation))
        return tf.squeeze(y, 1)
    if max(dilation) > 1:  # This form has gradients on a CPU: it moves space to the batch.
        return tf.compat.v1.nn.convolution(x, weight, padding, stride, dilation)
    return tf.nn.convolution(x, weight, stride, padding)


class TensorFlowPeer(Contestant):
    def __init__(self, layer: Layer, operands: Arrays, layout: str) -> None:
        import tensorflow as tf

        super().__init__("tensorflow", layout)
        if layer.rank > 3:
            self.note = "has no 4-D convolution"
            return
        tf.config.set_visible_devices([], "GPU")
        tf.config.threading.set_intra_op_parallelism_threads(cg.get_num_threads())
        tf.config.threading.set_inter_op_parallelism_threads(cg.get_num_threads())

        def passes(x: Any, weight: Any, grad: Any) -> tuple[Any, Any, Any]:
            # A transposed layer has the plain one's three passes, with x and grad exchanged.
            source, target = (grad, x) if layer.transposed else (x, grad)
            forward = _convolve(tf, layer.plain, source, weight)
            backward, dw = tf.gradients(forward, (source, weight), target)
            return (backward, dw, forward) if layer.transposed else (forward, dw, backward)

        self._warm = False
        self._mirrors = tuple(2 + axis for axis in mirrors_for_same(layer.plain) or ())
        self._tensors = [tf.constant(each) for each in to_layout(self._mirrored(operands), layout)]
        self._traced = tf.function(passes, autograph=False).get_concrete_function(*self._tensors)

    def _mirrored(self, arrays: Arrays) -> Arrays:
        x, weight, grad = (np.flip(each, self._mirrors) for each in arrays)
        return x, weight, grad

    def step(self) -> Any:
        return self._traced(*self._tensors)

    def turn(self, seconds: float, best_peer: float) -> float:
        # The first call optimises the graph. It is made here, where a slow layer is soon cut off.
        if not self._warm:
            self.step()
            self._warm = True
        return super().turn(seconds, best_peer)

    def results(self) -> Arrays:
        y, dw, dx = map(np.asarray, self.step())
        return self._mirrored(from_layout((y, dw, dx), self.layout))
