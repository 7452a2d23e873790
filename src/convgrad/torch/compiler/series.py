"""Steps under autograd that follow each other, joined to spare the trips through Python."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from convgrad.cpu.runtime.tapes import Host
from convgrad.geometry import Array
from convgrad.torch.compiler import effects
from convgrad.torch.compiler.calls import Node, example
from convgrad.torch.compiler.finishes import Finish
from convgrad.torch.compiler.products import Conv
from convgrad.torch.compiler.steps import Needs, Step, activated
from convgrad.torch.host import Tensor

_LONGEST = 6  # What a series has saved is freed only when all of its backward pass is done.


class Series(Step):
    """Its operands are the input, and then the other operands of each step."""

    def __init__(self, steps: Sequence[Step], counts: Sequence[int]) -> None:
        starts = list(accumulate(counts, initial=1))
        self._parts = list(zip(steps, map(slice, starts, starts[1:]), strict=True))
        places = [(step, n + 1) for step, own in self._parts for n in range(own.stop - own.start)]
        self._places = [(steps[0], 0), *places]
        self.title = ", then ".join(step.title for step in steps)
        self.activation, self.gates = steps[-1].activation, steps[-1].gates
        self.changes = tuple(n for n, (s, place) in enumerate(self._places) if place in s.changes)
        self._before_norms = {
            number: step
            for number, (step, then) in enumerate(pairwise(steps))
            if type(step) is Conv and not step.activation
            if isinstance(then, Finish) and then.measures_batch
        }
        # An activation that saves its input is done again, so its result need not be kept too.
        # After a batch norm that would cost more, and we keep no more than PyTorch as it is.
        self._again = {
            number: step
            for number, (step, then) in enumerate(pairwise(steps))
            if isinstance(step, Finish) and step.activation and not step.measures_batch
            if not step.gates and then.saves(0)
        }

    def saves(self, place: int) -> bool:
        step, own = self._places[place]
        return step.saves(own)

    def forward(self, host: Host, *operands: Any) -> list[Any]:
        """For each step it keeps the input, if that is ours and is needed, and what that keeps."""
        x, kept, is_gate, known = operands[0], [], False, dict[str, Array]()
        for number, (step, own) in enumerate(self._parts):
            is_kept = number and (step.saves(0) or is_gate) and number - 1 not in self._again
            kept.append(x if is_kept else None)
            conv = self._before_norms.get(number)
            if conv and (found := conv.measured(host, x, *operands[own])):
                x, known, more = found[0], {"sums": found[1]}, []
            else:
                (x, *more), known = step.forward(host, x, *operands[own], **known), {}
            kept, is_gate = kept + more, step.gates
        return [x, *kept]

    def backward(self, host: Host, needs: Needs, grad: Array, y: Any, *saved: Any) -> list[Any]:
        found: list[Any] = [None] * len(needs)
        end = len(saved)
        for number, (step, own) in reversed(list(enumerate(self._parts))):
            x, *kept = saved[end - 1 - step.keeps : end]
            x, end = x if number else saved[0], end - 1 - step.keeps
            if not any(needs[: own.stop]):
                break
            if again := self._again.get(number - 1):
                source, table, _ = saved[end - 3 : end]
                x = again.repeated(host, source if number > 1 else saved[0], table)
            wanted = any(needs[: own.start]), *needs[own]
            given = y if step.gates else None, x if step.saves(0) else None, *saved[own], *kept
            grad, *found[own] = step.backward(host, wanted, grad, *given)
            y = x
        return [grad, *found[1:]]

    def plain(self, *operands: Tensor) -> Tensor:
        x, activation = operands[0], ""
        for step, own in self._parts:
            x, activation = step.plain(activated(x, activation), *operands[own]), step.activation
        return x


def _follower(nodes: list[Node]) -> Node | None:
    """A series can be done again from what it saves: its input, and a residual only at the end."""
    last, step = nodes[-1], nodes[-1].meta["step"]
    if len(nodes) == _LONGEST or len(last.users) != 1 or not nodes[0].meta["step"].saves(0):
        return None
    user = next(iter(last.users))
    if "step" not in user.meta or user.args[0] is not last or last in user.args[1:]:
        return None
    if (step.has_residual and last.args[1] is not None) or not example(last).requires_grad:
        return None
    return user if effects.can_wait(nodes, user) else None


def join(graph: Any) -> None:
    """Put one node in place of each series."""
    taken: set[Node] = set()
    for node in [node for node in graph.nodes if "step" in node.meta]:
        nodes = [node]
        while node not in taken and (follower := _follower(nodes)):
            nodes.append(follower)
        if len(nodes) > 1:
            taken.update(nodes)
            steps, counts = [n.meta["step"] for n in nodes], [len(n.args) - 1 for n in nodes]
            nodes[-1].meta["step"] = Series(steps, counts)
            nodes[-1].args = node.args[0], *(operand for n in nodes for operand in n.args[1:])
            for each in reversed(nodes[:-1]):
                graph.erase_node(each)
