"""Steps under autograd that lead to one result, joined to spare the trips through Python.

A whole residual block is one series, so the gradients of its branches meet in native code too.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

from convgrad.cpu import pointwise
from convgrad.cpu.pointwise.passes import shifted
from convgrad.cpu.pointwise.sweep import order_of
from convgrad.cpu.runtime.tapes import Host
from convgrad.geometry import Array
from convgrad.torch.compiler import effects
from convgrad.torch.compiler.finishes import Finish
from convgrad.torch.compiler.joins import Join
from convgrad.torch.compiler.nodes import Node, example, hint
from convgrad.torch.compiler.products import Conv
from convgrad.torch.compiler.steps import Line, Needs, Parts, Step, activated, swept
from convgrad.torch.host import Tensor

_LONGEST = 16  # What a series has saved is freed only when all of its backward pass is done.
_MANY_PRODUCTS = 256  # for each cell, beside which one more pass hardly counts


def _added(host: Host, first: Array, second: Array) -> Any:
    """The gradient of a mean over space has one value for each channel, and is read as such."""

    def is_level(grad: Array) -> bool:
        return grad.ndim > 2 and not any(grad.strides[2:])

    first, second = (second, first) if is_level(first) else (first, second)
    first = swept(host, first, order := order_of(first))
    if is_level(second):
        corner: Any = ..., *[0] * (second.ndim - 2)
        return shifted(first, second[corner], host)
    return pointwise.apply(first, None, swept(host, second, order), host=host)


class Series(Step):
    """Its values are its `count` operands, and then each line's result. It `holds` some operands.

    It keeps the results that are needed, and after those what each step keeps.
    """

    def __init__(self, lines: Sequence[Line], count: int, holds: set[int], heavy: set[Any]) -> None:
        """The `heavy` values go into so much arithmetic that a pass over them hardly counts."""
        self._lines, self._count, self._holds = dict(enumerate(lines, count)), count, holds
        self.title = ", then ".join(step.title for step, _ in lines)
        self.activation, self.gates = lines[-1].step.activation, lines[-1].step.gates
        changed = (own[n] for step, own in lines for n in step.changes)
        self.changes = tuple({place for place in changed if place is not None})
        uses = [(step, n, place) for step, own in lines for n, place in enumerate(own)]
        users = Counter(place for _, _, place in uses)
        normed = {p for s, n, p in uses if not n and isinstance(s, Finish) and s.measures_batch}
        split = {p for s, n, p in uses if not n and isinstance(s, Conv) and s.splits}
        self._measuring: dict[int, Conv] = {}
        self._repeated: dict[int, Finish] = {}
        self._in_parts: set[int] = set()
        self._kept = {place for step, n, place in uses if step.saves(n)}
        for number, (step, own) in self._lines.items():
            is_bare = step.has_residual and own[1] is None
            is_hidden = users[number] == 1 and number in heavy
            if step.gates:
                self._kept.add(number)
            elif type(step) is Conv and is_bare and number in normed and users[number] == 1:
                self._measuring[number] = step
            # An activation that saves its input is done again, so its result need not be kept too.
            # After a batch norm we keep no more than PyTorch as it is, so there it has to be cheap.
            elif isinstance(step, Finish) and step.activation:
                if is_hidden or not step.measures_batch:
                    self._repeated[number] = step
            elif isinstance(step, Join) and is_hidden and len(own) == 2 and number in split:
                self._in_parts.add(number)
                self._kept.update(own)
        self._kept.difference_update(self._repeated, self._in_parts)

    def saves(self, place: int) -> bool:
        return place in self._holds

    def forward(self, host: Host, *operands: Any) -> list[Any]:
        values, kept, sums = dict[int | None, Any](enumerate(operands)), [], {}
        for number, (step, own) in self._lines.items():
            given: list[Any] = list(map(values.get, own))
            if (conv := self._measuring.get(number)) and (found := conv.measured(host, *given)):
                values[number], sums[number] = found
                continue
            known = {"sums": sums[own[0]]} if own[0] in sums else {}
            values[number], *more = step.forward(host, *given, **known)
            kept += more
        *inner, last = self._lines
        return [values[last], *(values[n] if n in self._kept else None for n in inner), *kept]

    def backward(self, host: Host, needs: Needs, grad: Array, y: Any, *saved: Any) -> list[Any]:
        *_, last = self._lines
        values, rest = dict[int | None, Any](enumerate([*saved[:last], y])), iter(saved[last:])
        kept = {n: [next(rest) for _ in range(step.keeps)] for n, (step, _) in self._lines.items()}
        wanted = dict[int | None, bool](enumerate(needs)) | {None: False}
        for number, (_, own) in self._lines.items():
            wanted[number] = any(map(wanted.get, own))

        def value(place: Any) -> Any:
            if place in self._in_parts:
                return Parts(map(value, self._lines[place].operands))
            if place in self._repeated:
                source = value(self._lines[place].operands[0])
                return self._repeated[place].repeated(host, source, kept[place][0])
            return values.get(place)

        grads: dict[int | None, Array] = {last: grad}
        for number, (step, own) in reversed(self._lines.items()):
            if not wanted[number]:
                continue
            given = [value(place) if step.saves(n) else None for n, place in enumerate(own)]
            result, needed = values[number] if step.gates else None, tuple(map(wanted.get, own))
            found = step.backward(host, needed, grads[number], result, *given, *kept[number])
            for place, part in zip(own, found, strict=True):
                if wanted[place]:
                    grads[place] = _added(host, grads[place], part) if place in grads else part
        return list(map(grads.get, range(self._count)))

    def plain(self, *operands: Tensor) -> Tensor:
        values = dict[int | None, Tensor](enumerate(operands))
        for number, (step, own) in self._lines.items():
            x = step.plain(*(given := list(map(values.get, own))))
            if step.has_residual and given[1] is not None:
                x = x + given[1]
            values[number] = activated(x, step.activation)
        return x


def _joined(nodes: list[Node], memory: effects.Memory) -> tuple[Series, list[Node]] | None:
    """The series and its operands, if it can be done again from what it may hold."""
    operands: list[Node] = []
    shared: dict[Node, int] = {}
    places: list[list[Node | int | None]] = []
    holds, unsaved = set(), Counter[int]()
    for node in nodes:
        step, own = node.meta["step"], list(node.args)
        for n, operand in enumerate(node.args):
            if operand is None or operand in nodes:
                continue
            is_data = n < step.inputs + step.has_residual
            own[n] = shared.setdefault(operand, len(operands)) if is_data else len(operands)
            if own[n] == len(operands):
                operands.append(operand)
            if step.saves(n):
                holds.add(own[n])
            elif is_data:
                unsaved[own[n]] += 1
        places.append(own)
    # The last residual's gradient is known without it. Others are held if nobody can tell.
    residual = places[-1][1] if nodes[-1].meta["step"].has_residual else None
    if type(residual) is int and unsaved[residual] == 1:
        del unsaved[residual]
    for place in unsaved.keys() - holds:
        node = operands[place]
        if len(nodes) < 3 or memory.written_by(node) or not memory.may_be_saved(node):
            return None
        holds.add(place)
    numbers: dict[Any, int] = {node: n for n, node in enumerate(nodes, len(operands))}
    pairs = zip(nodes, places, strict=True)
    lines = [Line(node.meta["step"], [numbers.get(p, p) for p in own]) for node, own in pairs]
    heavy = {numbers.get(node.args[0]) for node in nodes if _is_heavy(node)}
    return Series(lines, len(operands), holds, heavy), operands


def _is_heavy(node: Node) -> bool:
    """Whether it is a convolution over several taps, with many products for each input cell."""
    if type(node.meta["step"]) is not Conv:
        return False
    x, weight, y = (list(map(hint, example(n).shape)) for n in (node.args[0], node.args[2], node))
    positions = prod((x if "output_padding" in dict(node.meta["step"].options) else y)[2:])
    return prod(weight[2:]) > 1 and prod(weight) * positions >= _MANY_PRODUCTS * prod(x[1:])


def _closed(steps: Sequence[Node]) -> Iterator[list[Node]]:
    """The first few steps, wherever only the last one's result is used outside them."""
    nodes: list[Node] = []
    for node in steps:
        if not example(node).requires_grad or (nodes and not effects.can_wait(nodes, node)):
            return
        nodes = [*nodes, node]
        if nodes[1:] and all(n.users and {*nodes}.issuperset(n.users) for n in nodes[:-1]):
            yield nodes


def _rank(nodes: list[Node]) -> tuple[bool, int]:
    """A convolution stays with the step after it if it can, since that may be its batch norm."""
    last = nodes[-1]
    is_parted = type(last.meta["step"]) is Conv and last.args[1] is None
    return not (is_parted and len(nodes) == _LONGEST), len(nodes)


def join(graph: Any) -> None:
    """Put one node in place of each series."""
    memory, steps = effects.Memory(graph), [node for node in graph.nodes if "step" in node.meta]
    while steps:
        options = sorted(_closed(steps[:_LONGEST]), key=_rank, reverse=True)
        found = ((nodes, made) for nodes in options if (made := _joined(nodes, memory)))
        nodes, made = next(found, (steps[:1], None))
        del steps[: len(nodes)]
        if made:
            nodes[-1].meta["step"], nodes[-1].args = made[0], tuple(made[1])
            for node in reversed(nodes[:-1]):
                graph.erase_node(node)
