"""Consecutive steps that need no gradient, run as one.

A region is planned once for each form of its inputs. Its intermediate results then share one arena,
and a call does little more than start one native program after another.
"""

import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from convgrad.cpu.runtime import memory
from convgrad.geometry import Array
from convgrad.torch.compiler.calls import Node, example
from convgrad.torch.compiler.hosts import Place, Tape
from convgrad.torch.compiler.steps import Conv, Permute, Step
from convgrad.torch.compiler.weights import Weights
from convgrad.torch.host import Tensor, array_at, threads, to_array, view_of

_BYTE = np.dtype(np.uint8)
_LEAST_ARENA = 128 << 10  # large enough to be reused, and so to keep its address


class _Line(NamedTuple):
    """A step, and the numbers of its operands among the region's inputs and results."""

    step: Step
    operands: list[int | None]


class _Replay:
    """A region's work for inputs of certain forms."""

    def __init__(self, tape: Tape, inputs: Sequence[Tensor], results: Sequence[Array]) -> None:
        self._work, self._views = tape.work, list(map(view_of, inputs))
        self._results = [(tape.place(array), array.itemsize) for array in results]
        self._offsets, size = tape.share(
            {*range(len(inputs)), *(p.buffer for p, _ in self._results)}
        )
        self._size, self._bound = max(size, _LEAST_ARENA), (0, list[Any]())
        self._outer = [
            (turn, [(i, a) for i, a in enumerate(arrays) if self._is_outer(a)])
            for turn, (_, arrays) in enumerate(tape.work)
            if any(map(self._is_outer, arrays))
        ]
        self.nbytes = tape.nbytes + 2048 * len(tape.work)

    def _is_outer(self, argument: Any) -> bool:
        return type(argument) is Place and argument.buffer not in self._offsets

    def _bind(self, address: int) -> list[Any]:
        """The work, with arrays over an arena. They do not keep that alive."""

        def bound(a: Any) -> Any:
            if type(a) is not Place or self._is_outer(a):
                return a
            return array_at(address + self._offsets[a.buffer] + a.offset, a.form)

        work = [(function, list(map(bound, arrays))) for function, arrays in self._work]
        self._bound = address, work
        return work

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        addresses = {
            n: view.locate(t) for n, (view, t) in enumerate(zip(self._views, inputs, strict=True))
        }
        results, made = [], dict[int, Tensor]()
        for (buffer, _, form), item in self._results:
            shape, strides = form["shape"], [step // item for step in form["strides"]]
            if buffer in made:  # a permutation of another result
                results.append(made[buffer].as_strided(shape, strides))
                continue
            dtype = torch.float32 if item == 4 else torch.float64
            made[buffer] = new = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
            addresses[buffer] = new.data_ptr()
            results.append(new)
        arena = memory.empty((self._size,), _BYTE)
        address, work = self._bound
        if address != (now := arena.__array_interface__["data"][0]):
            work = self._bind(now)
        work = work.copy()
        for turn, places in self._outer:
            function, arrays = work[turn]
            work[turn] = function, (arrays := arrays.copy())
            for i, (buffer, offset, form) in places:
                arrays[i] = array_at(addresses[buffer] + offset, form)
        for function, arrays in work:
            function(*arrays)
        return results


class _Region:
    def __init__(self, lines: list[_Line], inputs: int, results: list[int], uses: Any) -> None:
        self._lines, self._inputs, self._results, self._uses = lines, inputs, results, uses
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

    def _record(self, weights: Weights, inputs: Sequence[Tensor]) -> _Replay:
        tape = Tape(weights.arrays)
        values = [tape.stand_in(a.shape, a.dtype, a.strides) for a in map(to_array, inputs)]
        for step, places in self._lines:
            operands: list[Any] = [None if place is None else values[place] for place in places]
            if layer := weights.layers.get(step):  # type: ignore[call-overload]
                operands += [layer.weight, layer.bias, layer.scale, layer.packed]
            values.append(step.forward(tape, *operands)[0])
        return _Replay(tape, inputs, [values[place] for place in self._results])

    def function(self) -> Callable[..., list[Tensor]]:
        def region(*tensors: Tensor) -> list[Tensor]:
            inputs = tensors[: self._inputs]
            key = tuple([(t.shape, t.stride(), t.dtype) for t in inputs])
            with threads():
                weights = self._weights_of(tensors[self._inputs :])
                replays = weights.replays
                replay = replays.get(key) or replays.add(key, self._record(weights, inputs))
                return replay(inputs)  # type: ignore[no-any-return]

        return region


def _runs(graph: Any) -> Iterator[list[Node]]:
    run: list[Node] = []
    for node in list(graph.nodes):
        step = node.meta.get("step")
        if isinstance(step, Permute) and node.args[0] not in run:  # Its result must be a view.
            node.target, node.args = torch.permute, (node.args[0], step.order)
            step = node.meta.pop("step") and None
        if step and not example(node).requires_grad and not _changes_any(node, step):
            run.append(node)
        elif run and node.op.startswith(("call", "output")):
            yield run
            run = []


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
        lines = [_Line(node.meta["step"], list(map(number.get, varying[node]))) for node in run]
        uses = {step: list(map(fixed_number.get, tensors)) for step, tensors in fixed.items()}
        region = _Region(lines, len(inputs), [number[node] for node in results], uses)
        with graph.inserting_before(run[-1].next):
            whole = graph.call_function(region.function(), (*inputs, *constants))
            for place, node in enumerate(results):
                node.replace_all_uses_with(graph.call_function(operator.getitem, (whole, place)))
        for node in reversed(run):
            graph.erase_node(node)
