"""Inference at a batch of one: prepared filters beside ONNX Runtime, and beside `cg.conv`.

ONNX Runtime has the weight as a constant of a one-layer model, and its input and output bound. It
runs with its blocked layout, to and from which it converts on each call, and without. "In a
network" is the blocked layer without those conversions. That and `cg.conv` are not in the ratio.
Run: python benchmarks/prepared.py [NAME ...]
"""

import os
import tempfile
from functools import partial

import numpy as np
from common import Contest, compete, make_parser, rival

import convgrad as cg

onnx, onnxruntime = rival("onnx"), rival("onnxruntime")

# name: channels in and out, size, kernel, stride, groups
LAYERS = {
    "3x3, 16 on 112": (16, 16, 112, 3, 1, 1),
    "3x3, 64 on 56": (64, 64, 56, 3, 1, 1),
    "3x3, 128 on 28": (128, 128, 28, 3, 1, 1),
    "3x3, 256 on 14": (256, 256, 14, 3, 1, 1),
    "3x3, 512 on 7": (512, 512, 7, 3, 1, 1),
    "7x7 stride 2, 3 to 64 on 224": (3, 64, 224, 7, 2, 1),
    "3x3 stride 2, 3 to 32 on 224": (3, 32, 224, 3, 2, 1),
    "3x3 stride 2, 64 to 128 on 56": (64, 128, 56, 3, 2, 1),
    "3x3 stride 2, 256 to 512 on 14": (256, 512, 14, 3, 2, 1),
    "1x1, 256 to 64 on 56": (256, 64, 56, 1, 1, 1),
    "1x1, 24 to 144 on 56": (24, 144, 56, 1, 1, 1),
    "1x1, 256 to 1024 on 14": (256, 1024, 14, 1, 1, 1),
    "1x1, 2048 to 512 on 7": (2048, 512, 7, 1, 1, 1),
    "1x1, 160 to 960 on 7": (160, 960, 7, 1, 1, 1),
    "depthwise 3x3, 144 on 56": (144, 144, 56, 3, 1, 144),
    "depthwise 3x3 stride 2, 96 on 112": (96, 96, 112, 3, 2, 96),
    "depthwise 3x3, 960 on 7": (960, 960, 7, 3, 1, 960),
    "depthwise 7x7, 384 on 14": (384, 384, 14, 7, 1, 384),
}


def bound(node, constants, x, level, optimised=""):
    """A function that runs one node on `x`, always into the same array."""
    helper, source, target = onnx.helper, node.input[0], node.output[0]
    inputs = [helper.make_tensor_value_info(source, onnx.TensorProto.FLOAT, x.shape)]
    outputs = [helper.make_tensor_value_info(target, onnx.TensorProto.FLOAT, None)]
    used = [each for each in constants if each.name in node.input]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft.nchwc", 1)]
    graph = helper.make_graph([node], "layer", inputs, outputs, used)
    model = helper.make_model(graph, ir_version=8, opset_imports=opsets)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = cg.get_num_threads(), 3
    settings.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    settings.optimized_model_filepath = optimised
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), settings, providers=["CPUExecutionProvider"]
    )
    (y,) = session.run(None, {source: x})
    binding = session.io_binding()
    binding.bind_cpu_input(source, x)
    binding.bind_output(target, "cpu", 0, y.dtype, y.shape, y.ctypes.data)

    def run():
        session.run_with_iobinding(binding)
        return y

    return run


def onnx_ways(x, weight, stride, padding, groups):
    """The two whole models, and the convolution of the optimised one alone."""
    options = {"strides": [stride] * 2, "pads": [padding] * 4, "group": groups}
    node = onnx.helper.make_node("Conv", ["x", "w"], ["y"], **options)
    layer = partial(bound, node, [onnx.numpy_helper.from_array(weight, "w")], x)
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "optimised.onnx")
        blocked = layer("ORT_ENABLE_ALL", path)
        graph = onnx.load(path).graph
    steps, y = {}, x
    for node in graph.node:
        steps[node.op_type] = bound(node, graph.initializer, y, "ORT_DISABLE_ALL")
        y = steps[node.op_type]()
    np.testing.assert_array_equal(y, blocked())
    rivals = {"ORT, blocked": blocked, "ORT, plain": layer("ORT_ENABLE_EXTENDED")}
    return rivals, {"ORT in a network": steps["Conv"]}


def contest(name):
    inputs, outputs, size, kernel, stride, groups = LAYERS[name]
    rng = np.random.default_rng(0)
    x = rng.standard_normal((1, inputs, size, size), "float32")
    weight = rng.standard_normal((outputs, inputs // groups, kernel, kernel), "float32")
    options = {"stride": stride, "padding": kernel // 2, "groups": groups}
    x_last, weight_last = x.transpose(0, 2, 3, 1).copy(), weight.transpose(2, 3, 1, 0).copy()
    last = cg.prepare(weight_last, layout="NHWC", **options)
    plain = partial(cg.conv, x_last, weight_last, layout="NHWC", **options)
    ours = {
        "prepared, first": partial(cg.prepare(weight, **options), x),
        "prepared, last": lambda: last(x_last).transpose(0, 3, 1, 2),
    }
    y = ours["prepared, first"]()
    rivals, others = onnx_ways(x, weight, **options) if onnx and onnxruntime else ({}, {})
    flops, traffic = 2 * y.size * weight[0].size, x.nbytes + weight.nbytes + y.nbytes
    return Contest(name, ours, rivals, flops, traffic, others | {"cg.conv, last": plain})


def main():
    args = make_parser(__doc__, LAYERS, rounds=4, seconds=0.05).parse_args()
    compete(args, map(contest, args.names))


if __name__ == "__main__":
    main()
