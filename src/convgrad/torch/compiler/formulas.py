"""Arithmetic on each cell by itself. In a region, any that hangs together takes one pass."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch

from convgrad.cpu.kernels.activations import activation
from convgrad.cpu.pointwise.columns import assign
from convgrad.cpu.pointwise.kernels import MOST_OPERANDS, Formula
from convgrad.cpu.pointwise.passes import prelu
from convgrad.cpu.pointwise.sweep import channels_last, evaluate, inverse, order_of
from convgrad.cpu.runtime.tapes import Host
from convgrad.geometry import Array
from convgrad.jit.machine import rounded
from convgrad.jit.values import Value, select
from convgrad.torch.compiler.calls import Call, checked
from convgrad.torch.compiler.finishes import Finish
from convgrad.torch.compiler.nodes import Left, Node, example, own_name, same
from convgrad.torch.compiler.steps import Step, swept

_MOST_TERMS, _FEW_CELLS = 48, 16


class Term(NamedTuple):
    """An operation on other terms. Its name may be an activation's, or else is "tensor" for a node
    or an operand's number, or "number" for a float's digits."""

    name: str
    parts: tuple[Any, ...]

    def replaced(self, tensor: Callable[[Any], "Term"]) -> "Term":
        if self.name in ("tensor", "number"):
            return tensor(self.parts[0]) if self.name == "tensor" else self
        return Term(self.name, tuple(part.replaced(tensor) for part in self.parts))

    def flat(self) -> list["Term"]:
        inner = () if self.name in ("tensor", "number") else self.parts
        return [self, *(term for part in inner for term in part.flat())]

    def tensors(self) -> list[Any]:
        return [*{term.parts[0]: None for term in self.flat() if term.name == "tensor"}]


_OPERATIONS: dict[str, Callable[..., Value]] = {
    # If they were fused, `a * a - b * b` could be negative for equal cells.
    **{name: functools.partial(rounded, name) for name in ("add", "sub", "mul")},
    "div": operator.truediv,
    "abs": abs,
    "sqrt": Value.root,
    "prelu": prelu,
    "at least": lambda x, low: select(x < low, low, x),
    "at most": lambda x, high: select(x > high, high, x),
}


@functools.lru_cache(maxsize=256)
def _formula(whole: Term, order: tuple[int, ...], arrays: int) -> Formula:
    """`order` has the numbers of the operands: first the `arrays`, and then the table's lines."""

    def compute(*cells: Value) -> list[Value]:
        @functools.cache
        def value(term: Term) -> Value:
            if term.name == "tensor":
                return cells[order.index(term.parts[0])]
            if term.name == "number":
                return cells[0].type(float(term.parts[0]))
            function = _OPERATIONS.get(term.name) or activation(term.name).value
            return function(*map(value, term.parts))

        return [value(whole)]

    names = {term.name for term in whole.flat()} - {"tensor", "number", *_OPERATIONS}
    is_long = not all(activation(name).gates for name in names)
    return Formula(compute, arrays, len(order) - arrays, is_long=is_long)


def _is_line(x: Array) -> bool:
    """Whether it has at most a value for each channel of each example, and so few in all."""
    varies = [n > 1 and step != 0 for n, step in zip(x.shape, x.strides, strict=True)]
    return x.ndim > 1 and not any(varies[2:]) and (not varies[0] or prod(x.shape[2:]) >= _FEW_CELLS)


@dataclass(eq=False)
class Cellwise(Step):
    """Only within a region. Its first operand has the result's shape."""

    term: Term

    def forward(self, host: Host, *operands: Array) -> list[Array]:
        x = operands[0]
        slopes = {term.parts[1].parts[0] for term in self.term.flat() if term.name == "prelu"}
        column = -1, *[1] * (x.ndim - 2)
        given = [
            np.broadcast_to(a.reshape(column) if n in slopes else a, x.shape)
            for n, a in enumerate(operands)
        ]
        axes = tuple(range(x.ndim))
        if x.ndim > 2 and x.strides[-1] == x.itemsize:  # Channels may be on the last axis.
            moved = inverse(channels_last(x.ndim))
            if sum(_is_line(a.transpose(moved)) - _is_line(a) for a in given[1:]) > 0:
                axes, given = moved, [a.transpose(moved) for a in given]
        x = given[0]
        lines = [n for n, a in enumerate(given) if n and a.size > operands[n].size and _is_line(a)]
        arrays = [n for n in range(len(given)) if n not in lines]
        table = _table(host, x, [given[n] for n in lines]) if lines else None
        formula = _formula(self.term, (*arrays, *lines), len(arrays))
        cells = [swept(host, given[n], order_of(x)) for n in arrays]
        return [evaluate(formula, cells, table, host=host)[0].transpose(inverse(axes))]


def _table(host: Host, x: Array, lines: Sequence[Array]) -> Array:
    each = len(x) > 1 and any(line.strides[0] for line in lines)
    table = host.new((len(lines), *x.shape[1 - each : 2]), x.dtype)
    for target, line in zip(table, lines, strict=True):
        assign(host, target, line[slice(None) if each else 0, :, *[0] * (x.ndim - 2)])
    return table


def step_for(term: Term, result: Node) -> tuple[Cellwise, list[Node]] | None:
    """From a term on nodes, if it is not too large and one of them has the result's shape."""
    nodes = term.tensors()
    first = next((n for n in nodes if same(example(n).shape, example(result).shape)), None)
    if first is None or len(nodes) > MOST_OPERANDS or len(term.flat()) > _MOST_TERMS:
        return None
    nodes.sort(key=lambda node: node is not first)
    return Cellwise(term.replaced(lambda node: Term("tensor", (nodes.index(node),)))), nodes


def _term(name: str, *parts: Any) -> Term:
    return Term(name, tuple(map(_leaf, parts)))


def _leaf(part: Any) -> Term:
    if isinstance(part, Term):
        return part
    if type(part) in (int, float) and abs(part) < 1e30:
        return Term("number", (repr(float(part)),))  # As a key, -0.0 would be 0.0.
    if torch.is_tensor(example(part)):
        return Term("tensor", (part,))
    raise Left("a number varies, or is unusual")


# Each reader has the signature of PyTorch's function, whose names a call may use.


def _sum(name: str, input: Any, other: Any, *, alpha: Any = 1) -> Term:
    return _term(name, input, other if type(alpha) is int and alpha == 1 else _mul(other, alpha))


def _mul(input: Any, other: Any) -> Term:
    return _term("mul", input, other)


def _div(input: Any, other: Any) -> Term:
    return _term("div", input, other)


def _pow(input: Any, exponent: Any) -> Term:
    if type(exponent) not in (int, float) or exponent not in (2, 3):
        raise Left("no kernel")
    return _mul(input, input if exponent == 2 else _mul(input, input))


def _clamp(input: Any, min: Any = None, max: Any = None) -> Term:
    for name, bound in (("at least", min), ("at most", max)):
        if torch.is_tensor(example(bound)):  # Its NaN would have to get through.
            raise Left("no kernel")
        input = input if bound is None else _term(name, input, bound)
    return _leaf(input)


def _addcmul(input: Any, tensor1: Any, tensor2: Any, *, value: Any = 1) -> Term:
    return _term("add", input, _mul(_mul(tensor1, value), tensor2))


def _prelu(input: Any, weight: Any) -> Term:
    """Its slopes are broadcast along the channels, so it must be all that reads them."""
    if example(input).ndim < 2 or any(own_name(user) != "prelu" for user in weight.users):
        raise Left("unusual shapes")
    return _term("prelu", input, weight)


_READERS: dict[str, Callable[..., Term]] = {
    "add": functools.partial(_sum, "add"),
    "sub": functools.partial(_sum, "sub"),
    "mul": _mul,
    "div": _div,
    "truediv": _div,
    "pow": _pow,
    "square": lambda input: _mul(input, input),
    "neg": lambda input: _mul(input, -1),
    "abs": lambda input: _term("abs", input),
    "sqrt": lambda input: _term("sqrt", input),
    "rsqrt": lambda input: _div(1, _term("sqrt", input)),
    "clamp": _clamp,
    "addcmul": _addcmul,
    "prelu": _prelu,
}
_IN_PLACE = {f"i{name}": f"{name}_" for name in ("add", "sub", "mul", "truediv")}


def read(node: Node) -> Call | None:
    """Understand a node, or raise `Left`. It gives None for other kinds than arithmetic."""
    name = _IN_PLACE.get(name := own_name(node), name)
    if not (reader := _READERS.get(name.removesuffix("_"))) or not torch.is_tensor(example(node)):
        return None
    try:
        term = reader(*node.args, **node.kwargs)
    except TypeError:
        raise Left("unusual arguments") from None
    in_place = name.endswith("_") and torch.is_tensor(example(node.args[0]))
    return checked(node, Call("formula", tuple(term.tensors()), {"term": term}, in_place))


def _term_of(node: Node) -> Term | None:
    """On nodes, if it is a step of this kind or only adds a residual and applies an activation."""
    step = node.meta["step"]
    if isinstance(step, Cellwise):
        return step.term.replaced(lambda number: _leaf(node.args[number]))
    if not isinstance(step, Finish) or step.affine:
        return None
    x, residual = node.args
    return _term(step.activation, x if residual is None else _term("add", x, residual))


def merge(graph: Any, run: list[Node]) -> None:
    """Within a run of steps, let each take in those that only it reads."""
    for node in list(run):
        for inner in node.all_input_nodes:
            is_alone = inner in run and len(inner.users) == 1
            if not (is_alone and same(example(inner).shape, example(node).shape)):
                continue
            if not ((outer := _term_of(node)) and (own := _term_of(inner))):
                continue
            term = outer.replaced(lambda each, known={inner: own}: known.get(each) or _leaf(each))  # type: ignore[misc]
            if found := step_for(term, node):
                node.meta["step"], node.args = found[0], tuple(found[1])
                run.remove(inner)
                graph.erase_node(inner)
