"""Reading a graph's nodes: each spelling of a layer that has a kernel becomes one `Call`."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from convgrad.cpu.kernels.activations import activation
from convgrad.cpu.pointwise.rows import WIDEST
from convgrad.torch.compiler.nodes import Left, Node, example, fault_of, literal, same


class Call(NamedTuple):
    kind: str
    tensors: tuple[Node | None, ...]
    """The input first. For "add" and "mul", the two may change places unless it is `in_place`."""
    options: dict[str, Any]
    in_place: bool = False


def _per_axis(value: Any, rank: int) -> Any:
    value = literal(value)
    if isinstance(value, str):
        return value
    value = value if isinstance(value, tuple) else (value,)
    return value * rank if len(value) == 1 else value


def _batched(x: Node, rank: int) -> None:
    if example(x).ndim != rank + 2:
        raise Left("no batch axis")


# Each reader has the signature of PyTorch's function, whose names a call may use.


def _conv(
    input: Node,
    weight: Node,
    bias: Node = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
    **more: Any,
) -> Call:
    _batched(input, rank := example(weight).ndim - 2)
    given = {"stride": stride, "padding": padding, "dilation": dilation, **more}
    options = {name: _per_axis(value, rank) for name, value in given.items()}
    return Call("conv", (input, weight, bias), options | {"groups": literal(groups)})


def _conv_transpose(
    input: Node,
    weight: Node,
    bias: Node = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Any = 1,
    dilation: Any = 1,
) -> Call:
    return _conv(
        input, weight, bias, stride, padding, dilation, groups, output_padding=output_padding
    )


def _linear(input: Node, weight: Node, bias: Node = None) -> Call:
    x, matrix = example(input), example(weight)
    if (
        x.ndim < 2
        or matrix.ndim != 2
        or not (bias is None or example(bias).shape == matrix.shape[:1])
    ):
        raise Left("unusual shapes")
    return Call("linear", (input, weight, bias), {})


def _batch_norm(
    input: Node,
    running_mean: Node,
    running_var: Node,
    weight: Node = None,
    bias: Node = None,
    training: Any = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Call:
    options = {"measures": bool(literal(training)), "eps": literal(eps)}
    options["momentum"] = literal(momentum) if options["measures"] else 0
    return _norm((input, weight, bias, running_mean, running_var), options)


def _group_norm(
    input: Node, num_groups: Any, weight: Node = None, bias: Node = None, eps: Any = 1e-5
) -> Call:
    options = {"measures": True, "eps": literal(eps), "groups": literal(num_groups)}
    return _norm((input, weight, bias, None, None), options)


def _instance_norm(
    input: Node,
    running_mean: Node = None,
    running_var: Node = None,
    weight: Node = None,
    bias: Node = None,
    use_input_stats: Any = True,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Call:
    if not literal(use_input_stats):
        return _batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
    if running_mean is not None or running_var is not None:
        raise Left("it tracks running statistics")
    return _group_norm(input, example(input).shape[1], weight, bias, eps)


def _norm(tensors: tuple[Node, ...], options: dict[str, Any]) -> Call:
    x, *lines = map(example, tensors)
    if x.ndim < 2 or not all(line is None or same(line.shape, x.shape[1:2]) for line in lines):
        raise Left("unusual shapes")
    if (lines[2] is None) != (lines[3] is None) or not (
        options["measures"] or lines[2] is not None
    ):
        raise Left("running statistics are missing")
    if any(line is not None and line.requires_grad for line in lines[2:]):
        raise Left("running statistics require gradients")
    return Call("norm", tensors, options)


def _layer_norm(
    input: Node, normalized_shape: Any, weight: Node = None, bias: Node = None, eps: Any = 1e-5
) -> Call:
    shape = _per_axis(normalized_shape, 1)
    if math.prod(shape) > WIDEST:
        raise Left(f"over {WIDEST} cells at a time")
    return Call("layer_norm", (input, weight, bias), {"shape": shape, "eps": literal(eps)})


def _pool(rank: int, x: Node, window: Any, stride: Any, ceil_mode: Any, **rest: Any) -> Call:
    _batched(x, rank)
    given = {"window": window, "stride": literal(stride) or window, **rest}
    options = {name: _per_axis(value, rank) for name, value in given.items()}
    return Call("pool", (x,), options | {"ceil_mode": bool(literal(ceil_mode))})


def _max_pool(rank: int) -> Callable[..., Call]:
    def read(
        input: Node,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: Any = False,
        return_indices: Any = False,
    ) -> Call:
        return _pool(
            rank, input, kernel_size, stride, ceil_mode, padding=padding, dilation=dilation
        )

    return read


def _avg_pool(rank: int) -> Callable[..., Call]:
    def read(
        input: Node,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: Any = False,
        count_include_pad: Any = True,
        divisor_override: Any = None,
    ) -> Call:
        if divisor_override is not None:
            raise Left("it has its own divisor")
        call = _pool(rank, input, kernel_size, stride, ceil_mode, padding=padding)
        call.options["count_padding"] = bool(literal(count_include_pad))
        return call

    return read


def _adaptive_pool(kind: str, rank: int) -> Callable[..., Call]:
    def read(input: Node, output_size: Any, return_indices: Any = False) -> Call:
        _batched(input, rank)
        if _per_axis(output_size, rank) != (1,) * rank:
            raise Left("more than one cell remains")
        return Call(kind, (input,), {"keeps_axes": True})

    return read


def _over_space(kind: str, input: Node, dim: Any, keepdim: Any) -> Call:
    ndim = example(input).ndim
    if ndim < 3 or dim is None or sorted(a % ndim for a in _per_axis(dim, 1)) != [*range(2, ndim)]:
        raise Left("not over space")
    return Call(kind, (input,), {"keeps_axes": bool(literal(keepdim))})


def _mean(input: Node, dim: Any = None, keepdim: Any = False, *, dtype: Any = None) -> Call:
    return _over_space("mean", input, dim, keepdim)


def _amax(input: Node, dim: Any = None, keepdim: Any = False) -> Call:
    if example(input).ndim > 5:
        raise Left("unusual shapes")
    return _over_space("peak", input, dim, keepdim)


def _arithmetic(kind: str) -> Callable[..., Call]:
    def read(input: Node, other: Node, *, alpha: Any = 1) -> Call:
        if literal(alpha) != 1 or not all(torch.is_tensor(example(t)) for t in (input, other)):
            raise Left("with a number")
        return Call(kind, (input, other), {})

    return read


def _activation(name: str) -> Callable[..., Call]:
    def read(input: Node, inplace: Any = False) -> Call:
        try:
            activation(name, 8 * example(input).dtype.itemsize)
        except ValueError:
            raise Left("float64") from None
        return Call("activation", (input,), {"name": name}, bool(literal(inplace)))

    return read


def _numbered(name: str, input: Node, inplace: Any, *numbers: Any) -> Call:
    numbers = tuple(map(float, literal(numbers)))
    if not all(abs(number) < 1e30 for number in numbers) or numbers != tuple(sorted(numbers)):
        raise Left("unusual options")
    return _activation(" ".join([name, *map(repr, numbers)]))(input, inplace)


def _hardtanh(input: Node, min_val: Any = -1.0, max_val: Any = 1.0, inplace: Any = False) -> Call:
    return _numbered("clamp", input, inplace, min_val, max_val)


def _leaky_relu(input: Node, negative_slope: Any = 0.01, inplace: Any = False) -> Call:
    return _numbered("leaky_relu", input, inplace, negative_slope)


def _elu(input: Node, alpha: Any = 1.0, inplace: Any = False) -> Call:
    if type(inplace) is not bool:  # `elu_` has a scale there
        raise Left("unusual arguments")
    return _numbered("elu", input, inplace, alpha)


def _prelu(input: Node, weight: Node) -> Call:
    if example(input).ndim < 2 or example(weight).ndim != 1:
        raise Left("unusual shapes")
    return Call("prelu", (input, weight), {})


def _glu(input: Node, dim: Any = -1) -> Call:
    ndim = example(input).ndim
    if ndim < 2 or (axis := literal(dim) % ndim) not in (1, ndim - 1):
        raise Left("not along channels")
    return Call("glu", (input,), {"axis": axis})


def _gelu(input: Node, approximate: Any = "none") -> Call:
    return _activation("gelu" if literal(approximate) == "none" else "gelu_tanh")(input)


def _permute(input: Node, *order: Any, dims: Any = None) -> Call:
    order = literal(order if dims is None else dims)
    order = order[0] if order and isinstance(order[0], tuple) else order
    return Call("permute", (input,), {"order": tuple(axis % len(order) for axis in order)})


def _transpose(input: Node, dim0: Any, dim1: Any) -> Call:
    order, (a, b) = list(range(example(input).ndim)), literal((dim0, dim1))
    order[a], order[b] = order[b], order[a]
    return _permute(input, order)


def _cat(tensors: Any, dim: Any = 0) -> Call:
    ndim = example(tensors[0]).ndim
    if ndim < 3 or literal(dim) % ndim != 1:
        raise Left("not along channels")
    return Call("cat", tuple(tensors), {})


def _pad(input: Node, pad: Any, mode: Any = "constant", value: Any = None) -> Call:
    rank = example(input).ndim - 2
    if not all(type(n) is int and n >= 0 for n in pad) or len(pad) > 2 * rank:
        raise Left("no kernel")
    pairs = [*zip(pad[::2], pad[1::2], strict=True), *[(0, 0)] * rank][:rank]
    mode, value = mode.replace("constant", "zeros"), 0 if value is None else literal(value)
    if torch.finfo(torch.float32).max < abs(value) < math.inf:  # PyTorch may refuse it.
        raise Left("unusual options")
    return Call("pad", (input,), {"pairs": pairs[::-1], "mode": mode, "value": value})


def _cast(input: Node, *_: Any, **__: Any) -> Call:
    """`read` lets through only those that give their input back."""
    return Call("identity", (input,), {})


def _dropout(input: Node, p: Any = 0.5, training: Any = True, inplace: Any = False) -> Call:
    if literal(training) and literal(p):
        raise Left("no kernel")
    return Call("identity", (input,), {})


_READERS: dict[str, Callable[..., Call]] = {
    **{f"conv{rank}d": _conv for rank in (1, 2, 3)},
    **{f"conv_transpose{rank}d": _conv_transpose for rank in (1, 2, 3)},
    **{f"max_pool{rank}d": _max_pool(rank) for rank in (1, 2, 3)},
    **{f"avg_pool{rank}d": _avg_pool(rank) for rank in (1, 2, 3)},
    **{f"adaptive_avg_pool{rank}d": _adaptive_pool("mean", rank) for rank in (1, 2, 3)},
    **{f"adaptive_max_pool{rank}d": _adaptive_pool("peak", rank) for rank in (1, 2, 3)},
    **{name: _arithmetic(name) for name in ("add", "mul")},
    **{name: _activation(name) for name in ("relu", "relu6", "hardsigmoid", "hardswish")},
    **{name: _activation(name) for name in ("sigmoid", "silu", "tanh", "mish")},
    **dict.fromkeys(("dropout", "dropout1d", "dropout2d", "dropout3d"), _dropout),
    **dict.fromkeys(("cat", "concat"), _cat),
    **dict.fromkeys(("float", "double", "to", "type_as"), _cast),
    "linear": _linear,
    "mean": _mean,
    "amax": _amax,
    "glu": _glu,
    "permute": _permute,
    "transpose": _transpose,
    "hardtanh": _hardtanh,
    "leaky_relu": _leaky_relu,
    "elu": _elu,
    "gelu": _gelu,
    "prelu": _prelu,
    "pad": _pad,
    "batch_norm": _batch_norm,
    "group_norm": _group_norm,
    "layer_norm": _layer_norm,
    "instance_norm": _instance_norm,
}
# Where `F` has a function, the one in `torch` with its name may take other arguments.
_FUNCTIONS = (
    {
        function: name + suffix
        for name in _READERS
        for suffix in ("", "_")
        for home in (
            F,
            torch if name in ("relu", "sigmoid", "tanh") or not hasattr(F, name) else None,
        )
        if (function := getattr(home, name + suffix, None))
    }
    | {torch._C._nn.pad: "pad"}
    | {operator.add: "add", operator.iadd: "add_", operator.mul: "mul", operator.imul: "mul_"}
)


def read(node: Node) -> Call:
    """Understand a node, or raise `Left`, as for any that gives indices beside its result."""
    name = node.target if node.op == "call_method" else ""
    if node.op == "call_function":
        name = next((name for each, name in _FUNCTIONS.items() if each is node.target), "")
    reader = _READERS.get(name.removesuffix("_"))
    if reader is None or not torch.is_tensor(example(node)):
        raise Left("no kernel")
    if reader is _cast and (node.op != "call_method" or example(node) is not example(node.args[0])):
        raise Left("no kernel")
    try:
        call = reader(*node.args, **node.kwargs)
    except (TypeError, IndexError):
        raise Left("unusual arguments") from None
    return checked(node, call._replace(in_place=call.in_place or name.endswith("_")))


def checked(node: Node, call: Call) -> Call:
    for each in filter(None, (node, *call.tensors)):
        if fault := fault_of(example(each), example(node).dtype):
            raise Left(fault)
    return call
