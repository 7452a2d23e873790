"""What can be told about a node of a graph from its example, whatever it calls."""

import operator
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_scalar, statically_known_true

Node: TypeAlias = Any


class Left(Exception):
    """The node stays with PyTorch, for this reason."""


def example(node: Any) -> Any:
    """What the node gives in eager PyTorch: a tensor with no data, or a symbol."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def is_ordinary(value: Any) -> bool:
    """Whether an example stands for a dense tensor of no subclass."""
    return type(value).__name__ == "FakeTensor" and bool(value.layout == torch.strided)


def is_number(node: Node) -> bool:
    """Or a shape."""
    return isinstance(example(node), (int, float, torch.SymInt, torch.SymFloat, torch.Size))


def name_of(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def own_name(node: Any) -> str:
    """The same if it calls one of PyTorch's own functions or methods, and else ""."""
    if not isinstance(node, fx.Node) or not node.op.startswith("call") or not node.args:
        return ""
    name = name_of(node)
    is_own = any(getattr(home, name, None) is node.target for home in (torch, F, operator))
    return name if is_own or node.op == "call_method" else ""


def only_user(node: Node) -> Any:
    """None if it has several, or none."""
    return next(iter(node.users)) if len(node.users) == 1 else None


def hint(size: Any) -> int:
    """A typical value. It may sway speed, but never a result."""
    return int(size if isinstance(size, int) else size.node.hint or 2)


def same(a: Any, b: Any) -> bool:
    """Whether two shapes are equal in every call."""
    return len(a) == len(b) and all(map(statically_known_true, map(operator.eq, a, b)))


def literal(value: Any) -> Any:
    """An option's value. If it is a symbol, PyTorch will compile again when it changes."""
    if isinstance(value, (list, tuple)):
        return tuple(map(literal, value))
    value = example(value)
    if isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)):
        if value.node.hint is not None:
            return guard_scalar(value)
    elif value is None or isinstance(value, (int, float, str, torch.dtype)):
        return value
    elif isinstance(value, (list, tuple)):
        return literal(value)
    raise Left("an option depends on data")


def fault_of(value: Any, dtype: Any) -> str:
    """Why kernels for this type cannot take such a tensor, if so."""
    if not is_ordinary(value) or value.is_nested:
        return "not an ordinary tensor"
    if value.device.type != "cpu":
        return "not on the CPU"
    if value.dtype != dtype or dtype not in (torch.float32, torch.float64):
        return "not all float32 or all float64"
    if value.is_neg() or not all(statically_known_true(size > 0) for size in value.shape):
        return "it may be empty"
    return ""
