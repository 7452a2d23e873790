"""Consecutive steps that need no gradient, run as one.

A region is planned once for each form of its inputs. Its intermediate results then share one arena,
and native code goes from one program to the next.
"""

import operator
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from convgrad.cpu.pointwise.copies import copy
from convgrad.cpu.pointwise.sweep import new_in, order_of
from convgrad.cpu.runtime import hosts
from convgrad.cpu.runtime.tapes import Tape
from convgrad.geometry import Array
from convgrad.torch.compiler import bands, constants, effects, formulas
from convgrad.torch.compiler.finishes import Finish
from convgrad.torch.compiler.joins import Join, Joining, homes_of
from convgrad.torch.compiler.links import Link, gate_for, link_for
from convgrad.torch.compiler.moves import Move
from convgrad.torch.compiler.nodes import Node, example
from convgrad.torch.compiler.products import Conv
from convgrad.torch.compiler.steps import Line, Permute, Step
from convgrad.torch.compiler.weights import Weights
from convgrad.torch.host import Tensor, threads


class _Region:
    def __init__(
        self, lines: list[Line], inputs: int, results: list[int], weights: Callable[..., Weights]
    ) -> None:
        self._lines, self._inputs, self._results = lines, inputs, results
        self._new_weights = weights
        self._users = Counter([*results, *(place for line in lines for place in line.operands)])
        self._homes = homes_of(lines, inputs, results)
        # Models of one class share their compiled code, and so this region.
        self._weights: dict[tuple[int, ...], Weights] = {}

    def _weights_of(self, tensors: Sequence[Tensor]) -> Weights:
        weights = self._weights.get(key := tuple(map(id, tensors)))
        if weights is None or not weights.follow(tensors):
            self._weights.pop(key, None)
            weights = self._new_weights(tensors)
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
            links[1].is_pointwise if gate else any(k.is_grouped for k in links)
        )
        return links if is_worth else []

    def _work(self, weights: Weights, host: Tape, *inputs: Array) -> list[Array]:
        values: list[Any] = list(inputs)
        joining = Joining(host)

        def place(number: int, dtype: Any) -> Callable[..., Array] | None:
            step, home = self._lines[number].step, self._homes.get(self._inputs + number)
            is_plain = type(step) is Conv and list(step.axes) == sorted(step.axes)
            takes = is_plain or isinstance(step, Finish)
            return partial(joining.at, home, dtype) if home and takes else None

        for array in weights.arrays:
            host.constant(array)
        while (number := len(values) - self._inputs) < len(self._lines):
            step, places = self._lines[number]
            operands: list[Any] = [None if n is None else values[n] for n in places]
            x, *rest = operands
            if links := self._links(weights, number, operands):
                pairs = zip(links, self._lines[number:], strict=False)
                added = [line.operands[1 if link.layer else 2] for link, line in pairs]
                others = [None if n is None else values[n] for n in added]
                values += [None] * (len(links) - 1)
                result = bands.run(host, links, x, others, place(number + len(links) - 1, x.dtype))
            elif isinstance(step, Join):
                result = joining.finish(self._homes[len(values)], step, operands)
            elif layer := weights.layers.get(step):
                kept = layer.weight, layer.bias, layer.scale, layer.packed
                (result,) = step.forward(host, x, *rest, *kept, place(number, x.dtype))
            elif isinstance(step, Finish):
                table = norm.table if (norm := weights.norms.get(step)) else None
                out = at(x.shape) if (at := place(number, x.dtype)) else None
                result = step.forward(host, x, *rest, table=table, out=out)[0]
            else:
                result = step.forward(host, x, *rest)[0]
            values.append(result)
        for n in filter(self._is_moved, self._results):
            x = values[n]
            values[n] = copy(host, new_in(host, x.shape, x.dtype, order_of(x)), x)
        return [values[n] for n in self._results]

    def _is_moved(self, place: Any) -> bool:
        """Whether a value may be a part of another's memory, as which it cannot leave."""
        step, operands = self._lines[place - self._inputs]
        return self._is_moved(operands[0]) if isinstance(step, Permute) else isinstance(step, Move)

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
        elif run and not _can_go_first(node, run):
            yield run
            run = []


def _can_go_first(node: Node, run: list[Node]) -> bool:
    """Whether a call between the steps has nothing to do with those before it."""
    is_idle = node.op != "output" and effects.is_known(node) and not effects.writes(node)
    return is_idle and not any(each in run for each in node.all_input_nodes)


def _changes_any(node: Node, step: Step) -> bool:
    return any(node.args[place] is not None for place in step.changes)


def gather(graph: Any) -> None:
    """Put one node in place of each run of steps."""
    steps = [node for node in graph.nodes if "step" in node.meta and node.meta["step"].is_kept]
    tensors = map(example, {tensor for node in steps for tensor in node.args[2:] if tensor})
    size = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
    is_cold = hosts.current.get().machine.from_memory(size) > 0.5
    for run in _runs(graph):
        formulas.merge(graph, run)
        inside, fixed, varying = set(run), {}, {}
        for node in run:
            step = node.meta["step"]
            varying[node] = node.args[:2] if step.is_kept else node.args
            if step.is_kept:
                fixed[step] = node.args[2:]
        inputs = [*{t: None for each in varying.values() for t in each if t and t not in inside}]
        kept = [*{t: None for each in fixed.values() for t in each if t}]
        sources, derived, derive = constants.recipe(kept)
        results = [node for node in run if not inside.issuperset(node.users)]
        number, fixed_number = (
            {t: n for n, t in enumerate(ts)} for ts in (inputs + run, sources + derived)
        )
        lines = [Line(node.meta["step"], list(map(number.get, varying[node]))) for node in run]
        uses = {step: list(map(fixed_number.get, tensors)) for step, tensors in fixed.items()}
        weights = partial(Weights, uses=uses, derive=derive, is_cold=is_cold)
        region = _Region(lines, len(inputs), [number[node] for node in results], weights)
        with graph.inserting_before(run[-1].next):
            whole = graph.call_function(region.function(), (*inputs, *sources))
            for place, node in enumerate(results):
                item = graph.call_function(operator.getitem, (whole, place))
                item.meta = {"example_value": example(node)}
                node.replace_all_uses_with(item)
        for node in reversed(run):
            graph.erase_node(node)
    for node in reversed(graph.nodes):
        if node.meta.get("is_derived") and not node.users:
            graph.erase_node(node)
