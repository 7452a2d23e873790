"""Consecutive steps that need no gradient, run as one.

A region is planned once for each form of its inputs. Its intermediate results then share one arena,
and native code goes from one program to the next.
"""

import operator
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from convgrad.cpu.runtime.tapes import Tape
from convgrad.geometry import Array
from convgrad.torch.compiler import bands
from convgrad.torch.compiler.calls import Node, example
from convgrad.torch.compiler.finishes import Finish
from convgrad.torch.compiler.links import Link, gate_for, link_for
from convgrad.torch.compiler.products import Conv
from convgrad.torch.compiler.steps import Join, Joining, Line, Permute, Step
from convgrad.torch.compiler.weights import Weights
from convgrad.torch.host import Tensor, threads


class _Region:
    def __init__(self, lines: list[Line], inputs: int, results: list[int], uses: Any) -> None:
        self._lines, self._inputs, self._results, self._uses = lines, inputs, results, uses
        self._users = Counter([*results, *(place for line in lines for place in line.operands)])
        self._homes = {
            place: (step, part)
            for step, places in lines
            for part, place in enumerate(places)
            if isinstance(step, Join) and step.placed[part] and place not in results
        }
        # Models of one class share their compiled code, and so this region.
        self._weights: dict[tuple[int, ...], Weights] = {}

    def _weights_of(self, tensors: Sequence[Tensor]) -> Weights:
        weights = self._weights.get(key := tuple(map(id, tensors)))
        if weights is None or not weights.follow(tensors):
            self._weights.pop(key, None)
            weights = Weights(tensors, self._uses)
            weights.endings = [weakref.ref(t, partial(self._weights.pop, key)) for t in tensors]
            self._weights[key] = weights
        return weights

    def _links(self, weights: Weights, first: int, operands: list[Any]) -> list[Link]:
        """The light convolutions from this line on, each the only user of the one before.

        They may begin with a gate, whose result has no border and so needs a pointwise user.
        """
        step = self._lines[first].step
        gate = gate_for(step, *operands) if isinstance(step, Finish) else None
        links, first = ([gate], first + 1) if gate else ([], first)
        for number, (step, places) in enumerate(self._lines[first:], self._inputs + first):
            if type(step) is not Conv or step not in weights.layers:
                break
            if links and (places[0] != number - 1 or self._users[number - 1] > 1):
                break
            shape = links[-1].shape if links else np.moveaxis(operands[0], 1, -1).shape
            if not (link := link_for(step, weights.layers[step], shape, places[1] is not None)):
                break
            links.append(link)
        is_worth = links[1:] and (
            links[1].is_pointwise if gate else any(k.is_depthwise for k in links)
        )
        return links if is_worth else []

    def _work(self, weights: Weights, host: Tape, *inputs: Array) -> list[Array]:
        values: list[Any] = list(inputs)
        joining = cache(lambda step, dtype: Joining(host, step, dtype))
        for array in weights.arrays:
            host.constant(array)
        while (number := len(values) - self._inputs) < len(self._lines):
            step, places = self._lines[number]
            operands: list[Any] = [None if place is None else values[place] for place in places]
            if links := self._links(weights, number, operands):
                pairs = zip(links, self._lines[number:], strict=False)
                added = [line.operands[1 if link.layer else 2] for link, line in pairs]
                others = [None if place is None else values[place] for place in added]
                result = bands.run(host, links, operands[0], others)
                values += [None] * (len(links) - 1) + [result]
                continue
            if isinstance(step, Join):
                values.append(joining(step, operands[0].dtype).finish(operands))
                continue
            if layer := weights.layers.get(step):  # type: ignore[call-overload]
                operands += [layer.weight, layer.bias, layer.scale, layer.packed]
                if home := self._homes.get(len(values)):
                    operands.append(partial(joining(home[0], operands[0].dtype).part, home[1]))
            values.append(step.forward(host, *operands)[0])
        return [values[place] for place in self._results]

    def function(self) -> Callable[..., list[Tensor]]:
        def region(*tensors: Tensor) -> list[Tensor]:
            with threads():
                weights = self._weights_of(tensors[self._inputs :])
            work, inputs = partial(self._work, weights), tensors[: self._inputs]
            return weights.recordings.play(work, inputs, torch.get_num_threads())

        return region


def _runs(graph: Any) -> Iterator[list[Node]]:
    """A permutation of something from outside its run goes back to PyTorch, to stay a view."""
    run: list[Node] = []
    for node in list(graph.nodes):
        step = node.meta.get("step")
        if isinstance(step, Permute) and node.args[0] not in run:
            node.target, node.args = torch.permute, (node.args[0], step.order)
            del node.meta["step"]
        if "step" in node.meta and not example(node).requires_grad and not _changes_any(node, step):
            run.append(node)
        elif run and node.op.startswith(("call", "output")) and not _reads_number(node):
            yield run
            run = []


def _reads_number(node: Node) -> bool:
    """With `dynamic=True`, a module's floats come in as tensors, and are read between the steps."""
    return bool(node.target == "item" and node.args[0].op == "placeholder")


def _changes_any(node: Node, step: Step) -> bool:
    return any(node.args[place] is not None for place in step.changes)


def gather(graph: Any) -> None:
    """Put one node in place of each run of steps."""
    for run in _runs(graph):
        inside, fixed, varying = set(run), {}, {}
        for node in run:
            step = node.meta["step"]
            is_kept = isinstance(step, Conv) and step.folded is not None
            varying[node] = node.args[:2] if is_kept else node.args
            if is_kept:
                fixed[step] = node.args[2:]
        inputs = [*{t: None for each in varying.values() for t in each if t and t not in inside}]
        constants = [*{t: None for each in fixed.values() for t in each if t}]
        results = [node for node in run if not inside.issuperset(node.users)]
        number, fixed_number = (
            {t: n for n, t in enumerate(ts)} for ts in (inputs + run, constants)
        )
        lines = [Line(node.meta["step"], list(map(number.get, varying[node]))) for node in run]
        uses = {step: list(map(fixed_number.get, tensors)) for step, tensors in fixed.items()}
        region = _Region(lines, len(inputs), [number[node] for node in results], uses)
        with graph.inserting_before(run[-1].next):
            whole = graph.call_function(region.function(), (*inputs, *constants))
            for place, node in enumerate(results):
                item = graph.call_function(operator.getitem, (whole, place))
                item.meta = {"example_value": example(node)}
                node.replace_all_uses_with(item)
        for node in reversed(run):
            graph.erase_node(node)
