"""Fusion. A chain of nodes, each the only user of the one before, becomes one step."""

from collections import ChainMap
from collections.abc import Callable, Iterator
from typing import Any

import torch

from convgrad.cpu.kernels.activations import activation
from convgrad.cpu.pointwise.sweep import inverse
from convgrad.torch.compiler import branches, constants, effects, exchanged, formulas, moves, steps
from convgrad.torch.compiler.calls import Call, read
from convgrad.torch.compiler.finishes import Affine, Finish, Slopes
from convgrad.torch.compiler.halves import Gated, spelt_out
from convgrad.torch.compiler.joins import Join, nest
from convgrad.torch.compiler.nodes import Left, Node, example, hint, name_of, only_user, same
from convgrad.torch.compiler.products import Conv, Linear
from convgrad.torch.compiler.steps import Step

Found = tuple[list[Node], Step, list[Node | None]]
"""A chain, its step and its operands."""


class _Chain:
    def __init__(self, fusion: "Fusion", node: Node) -> None:
        self._fusion, self.nodes = fusion, [node]
        self.has_gradient = example(node).requires_grad

    def take(self, kind: str, fits: Callable[[Call], object] = bool) -> Any:
        """Add the next node if it is such a call, and return that with our value first."""
        last, fusion = self.nodes[-1], self._fusion
        if not (call := fusion.calls.get(user := only_user(last))):
            return None
        is_second = call.kind in ("add", "mul") and call.tensors[1] is last
        if is_second and (not call.in_place or fusion.memory.is_private(call.tensors[0])):
            call = call._replace(tensors=call.tensors[::-1])
        if call.kind != kind or call.tensors[0] is not last or last in call.tensors[1:]:
            return None
        if example(user).requires_grad != self.has_gradient or not effects.can_wait(
            self.nodes, user
        ):
            return None
        if not fits(call):
            return None
        self.nodes.append(user)
        return call

    def residual(self) -> Node | None:
        call = self.take("add", _is_residual)
        return call and call.tensors[1]

    def activation(self, needs_result: bool) -> str:
        """If the gradient `needs_result` for the slope, that has to tell it and stay as it is."""

        def fits(call: Call) -> bool:
            user = only_user(self.nodes[-1])
            return not (self.has_gradient and needs_result) or self._fusion.gates(user, call)

        call = self.take("activation", fits)
        return call.options["name"] if call else ""


def _is_slight(x: Node, weight: Node) -> bool:
    outputs, inputs = map(hint, example(weight).shape)
    rows = hint(example(x).numel()) // inputs
    return rows < exchanged.FEW_ROWS and not exchanged.suits(rows, outputs * inputs)


def _is_residual(call: Call) -> bool:
    return same(*(example(t).shape for t in call.tensors))


def _varies_along(call: Call, axis: int, examples: bool) -> bool:
    """Whether the second tensor has a value for each channel at most, or for each example's."""
    x, line = map(example, call.tensors)
    if not 2 <= x.ndim >= line.ndim:
        return False
    return all(
        same([size], [1]) or ((a == axis or (examples and a == 0)) and same([size], [x.shape[a]]))
        for a, size in enumerate(line.shape, x.ndim - line.ndim)
    )


def _check_in_place(node: Node, call: Call, takes_gradients: bool = True) -> None:
    """A step makes a new tensor, which has to be able to stand for the old one."""
    if not call.in_place:
        return
    value = example(node)
    if value.requires_grad and not takes_gradients:
        raise Left("it changes a value without changing its gradient")
    if hint(value.numel() * value.element_size()) < hint(value.untyped_storage().nbytes()):
        raise Left("it changes a part of a tensor")


class Fusion:
    def __init__(self, graph: Any, algorithm: str) -> None:
        self.algorithm, self.left = algorithm, dict[Node, str]()
        self.calls: dict[Node, Call] = {}
        """Those that no chain has yet."""
        self._graph, self._ours = graph, dict[Node, Step]()
        self._read()
        if branches.merge(graph, self.calls, self.constants, self.memory):
            self._read()
        nest(self.calls, self.memory)

    def _read(self) -> None:
        graph, takes_gradients, self.calls, self.left = self._graph, True, {}, {}
        for node in [node for node in graph.nodes if node.op.startswith("call")]:
            takes_gradients = effects.switched(node, takes_gradients)
            if name_of(node) == "_log_api_usage_once" and not node.users:  # It would cut chains.
                graph.erase_node(node)
                continue
            try:
                call = moves.read(node) if moves.is_move(node) else read(node)
                _check_in_place(node, call, takes_gradients)
                self.calls[node] = call
            except Left as reason:
                self.left[node] = str(reason)
                continue
            if call.kind == "identity":
                effects.identify(node, call.tensors[0])
                node.replace_all_uses_with(call.tensors[0])
                graph.erase_node(node)
                del self.calls[node]
        self.memory = effects.Memory(graph)
        self.constants = constants.find(graph, self.memory)
        for node in self.constants & self.calls.keys():
            del self.calls[node]
            self.left[node] = "it reads only weights"

    def chains(self) -> Iterator[Found]:
        for node in self._graph.nodes:
            found = None
            if call := self.calls.pop(node, None):
                found = self._tried(node, getattr(self, "_" + call.kind), call)
            if node in self.left and torch.is_tensor(value := example(node)):
                found = None if value.requires_grad else self._tried(node, self._formula)
            if found:
                yield found

    def _tried(self, node: Node, begin: Callable[..., Any], *call: Call) -> Found | None:
        try:
            step, operands = begin(chain := _Chain(self, node), *call)
        except Left as reason:
            self.left[node] = str(reason)
            return None
        for each in chain.nodes:
            self.calls.pop(each, None)
        self.left.pop(node, None)
        self._ours[chain.nodes[-1]] = step
        return chain.nodes, step, operands

    def gates(self, node: Node, call: Call) -> bool:
        if call.options["name"] == "relu":  # PyTorch keeps its result too.
            return True
        is_exposed = effects.storages(node) & self.memory.exposed
        stays = not is_exposed and not self.memory.is_written_after(node, node)
        return stays and activation(call.options["name"]).gates

    def is_fixed(self, *nodes: Node | None) -> bool:
        return self.constants.issuperset(filter(None, nodes))

    def _conv(self, chain: _Chain, call: Call) -> tuple[Step, list[Node | None]]:
        x, weight, bias = call.tensors
        is_linear, ndim = call.kind == "linear", example(x).ndim
        direction, length, normed = self._taken_apart(weight)
        lasts = self.is_fixed(direction) or constants.is_kept_by_module(direction, self.memory)
        keeps = not chain.has_gradient and lasts and self.is_fixed(length, bias)
        if is_linear and not keeps and _is_slight(x, weight):
            raise Left("too small to gain")
        if is_linear:
            self._check_input(chain, call)
        order, folded, kept = tuple(range(ndim)), [], []

        def axis() -> int:
            return order.index(ndim - 1 if is_linear else 1)

        def folds(call: Call) -> bool:
            if call.kind == "norm":
                fits = axis() == 1 and not call.options["measures"]
            else:
                fits = _varies_along(call, axis(), examples=False)
            return fits and self.is_fixed(*call.tensors[1:])

        while keeps:
            if more := chain.take("permute"):
                order = tuple(order[a] for a in more.options["order"])
            elif more := next(filter(None, (chain.take(k, folds) for k in _AFFINE)), None):
                affine, lines = _affine(more, axis())
                folded.append(affine)
                kept += lines
            else:
                break
        residual, name = chain.residual(), chain.activation(needs_result=True)
        options = () if is_linear else (*call.options.items(), ("algorithm", self.algorithm))
        kind = Linear if is_linear else Conv
        if not keeps:
            return kind(options, name, inverse(order)), [x, residual, weight, bias]
        step = kind(options, name, inverse(order), tuple(folded), normed)
        return step, [x, residual, direction, bias, length, *kept]

    def _pad(self, chain: _Chain, call: Call) -> tuple[Step, list[Node | None]]:
        """It becomes the padding of the convolution after it, or else a move."""
        (x,) = call.tensors
        pairs, mode, value = (call.options[name] for name in ("pairs", "mode", "value"))

        def fits(conv: Call) -> bool:
            own = conv.options["padding"]
            is_plain = "output_padding" not in conv.options and not isinstance(own, str)
            return is_plain and not value and (mode == "zeros" or not any(own))

        is_lost = self.memory.is_written_after(x, chain.nodes[0])
        if chain.has_gradient and (is_lost or not self.memory.may_be_saved(x)):
            raise Left("PyTorch need not save its input")
        if not (conv := chain.take("conv", fits)):
            if mode != "zeros" or chain.has_gradient:
                raise Left("no convolution takes it in")
            return self._move(chain, Call("move", (x,), {"mover": moves.padder(pairs, value)}))
        sides = zip(pairs, conv.options["padding"], strict=True)
        padding = tuple((before + own, after + own) for (before, after), own in sides)
        options = conv.options | {"padding": padding, "padding_mode": mode}
        return self._conv(chain, Call("conv", (x, *conv.tensors[1:]), options))

    def _taken_apart(self, weight: Node) -> tuple[Node, Node | None, int | None]:
        """The direction, the lengths and their axis under weight normalisation, or else itself."""
        if is_normed(weight) and not self.memory.written_by(weight):
            return tuple(weight.args)
        return weight, None, None

    _linear = _conv

    def _norm(self, chain: _Chain, call: Call, axis: int = 1) -> tuple[Step, list[Node | None]]:
        affine, lines = _affine(call, axis)
        if call.kind == "mul":
            shift = chain.take("add", lambda call: _varies_along(call, axis, examples=True))
            lines[1] = shift and shift.tensors[1]
        residual = chain.residual()
        name = chain.activation(needs_result=residual is not None)
        x = call.tensors[0]
        is_frozen = not (affine.measures or chain.has_gradient) and self.is_fixed(*lines)
        cell = _cell(x, axis, lines) if is_frozen else ()
        return Finish(affine, name, residual is not None, cell), [x, residual, *lines]

    def _check_input(self, chain: _Chain, call: Call) -> None:
        """A step never overwrites its input. It may also save one that PyTorch would not."""
        x, is_saved = call.tensors[0], chain.has_gradient and call.kind != "add"
        is_lost = is_saved and self.memory.is_written_after(x, chain.nodes[0])
        if (call.in_place or is_lost) and not self.memory.is_private(x):
            raise Left("its input is shared, and changed in place")
        is_frozen = call.kind in ("linear", "mul") and not example(call.tensors[1]).requires_grad
        has_result = call.kind == "activation" and call.options["name"] in ("sigmoid", "tanh")
        if is_saved and (is_frozen or has_result) and not self.memory.may_be_saved(x):
            raise Left("PyTorch need not save its input")

    def _elementwise(self, chain: _Chain, call: Call) -> Call:
        """Alone, such a call is only worth taking from a step. That one's value comes first."""
        if not call.in_place and call.tensors[0] not in self._ours:
            call = call._replace(tensors=call.tensors[::-1])
        if self._ours.keys().isdisjoint(call.tensors) or example(call.tensors[0]).ndim < 2:
            raise Left("nothing to fuse with")
        self._check_input(chain, call)
        return call

    def _mul(self, chain: _Chain, call: Call) -> tuple[Step, list[Node | None]]:
        if not same(example(call.tensors[0]).shape, example(chain.nodes[0]).shape):
            call = call._replace(tensors=call.tensors[::-1])
        ndim = example(call.tensors[0]).ndim
        axes = [a for a in (1, ndim - 1) if _varies_along(call, a, examples=True)]
        if not axes or ndim < 3:
            raise Left("not a scaling of channels")
        self._check_input(chain, call)
        return self._norm(chain, call, axes[0])

    def _add(self, chain: _Chain, call: Call) -> tuple[Step, list[Node | None]]:
        if not _is_residual(call):
            raise Left("the shapes differ")
        call = self._elementwise(chain, call)
        return Finish(None, chain.activation(needs_result=True), True), list(call.tensors)

    def _activation(self, chain: _Chain, call: Call) -> tuple[Step, list[Node | None]]:
        (x,) = self._elementwise(chain, call).tensors
        return Finish(None, call.options["name"], self.gates(chain.nodes[0], call)), [x, None]

    def _prelu(self, chain: _Chain, call: Call) -> tuple[Step, list[Node | None]]:
        if not chain.has_gradient:
            raise Left("nothing to fuse with")  # It may yet be part of a formula.
        self._check_fed(call)
        return Slopes(), list(call.tensors)

    def _glu(self, chain: _Chain, call: Call) -> tuple[Step, list[Node | None]]:
        self._check_fed(call)
        return Gated(call.options["axis"], ("", "sigmoid")), list(call.tensors)

    def _peak(self, chain: _Chain, call: Call) -> tuple[Step, list[Node | None]]:
        self._check_inside(chain, call)
        return steps.Peak(**call.options), list(call.tensors)

    def _permute(self, chain: _Chain, call: Call) -> tuple[Step, list[Node | None]]:
        if chain.has_gradient or call.tensors[0] not in self._ours:
            raise Left("a view")
        return steps.Permute(call.options["order"]), list(call.tensors)

    def _cat(self, chain: _Chain, call: Call) -> tuple[Step, list[Node | None]]:
        self._check_fed(call)
        widths = [example(part).shape[1] for part in call.tensors]
        if not same(widths, fixed := tuple(map(hint, widths))):
            raise Left("its channels vary")
        return Join(fixed), list(call.tensors)

    def _move(self, chain: _Chain, call: Call) -> tuple[Step, list[Node | None]]:
        (node,), (source,), memory = chain.nodes, call.tensors, self.memory
        if chain.has_gradient and (found := spelt_out(node, ChainMap({node: call}, self.calls))):
            self._check_fed(call)
            if memory.is_written_after(source, node) or not memory.may_be_saved(source):
                raise Left("PyTorch need not save its input")
            chain.nodes, step = found
            return step, [source]
        self._check_inside(chain, call)
        own = effects.storages(node)
        is_seen = own & memory.exposed or memory.is_written_after(node, node)
        if is_seen and own == effects.storages(source) and not memory.is_private(node):
            raise Left("a view and a copy would differ")
        return moves.Move(**call.options), [source]

    def _formula(self, chain: _Chain) -> tuple[Step, list[Node]]:
        """For arithmetic that no other step takes."""
        (node,) = chain.nodes
        if not (call := formulas.read(node)):
            raise Left(self.left[node])
        self._check_inside(chain, call)
        self._check_input(chain, call)
        _check_in_place(node, call)
        if not (found := formulas.step_for(call.options["term"], node)) or not example(node).ndim:
            raise Left("unusual shapes")
        return found

    def _check_inside(self, chain: _Chain, call: Call) -> None:
        """For a call that is only worth taking to keep a region whole."""
        if chain.has_gradient:
            raise Left("it has a gradient")
        self._check_fed(call)

    def _check_fed(self, call: Call) -> None:
        if self._ours.keys().isdisjoint(call.tensors):
            raise Left("nothing to fuse with")

    def _layer_norm(self, chain: _Chain, call: Call) -> tuple[Step, list[Node | None]]:
        return steps.LayerNorm(**call.options), list(call.tensors)

    def _pool(self, chain: _Chain, call: Call) -> tuple[Step, list[Node | None]]:
        return steps.Pool(tuple(call.options.items())), list(call.tensors)

    def _mean(self, chain: _Chain, call: Call) -> tuple[Step, list[Node | None]]:
        return steps.Mean(**call.options), list(call.tensors)


_AFFINE = ("norm", "mul", "add")


def _affine(call: Call, axis: int) -> tuple[Affine, list[Node | None]]:
    """With its weight, bias, mean and variance."""
    if call.kind == "norm":
        return Affine(True, axis, **call.options), list(call.tensors[1:])
    lines = [call.tensors[1], None] if call.kind == "mul" else [None, call.tensors[1]]
    return Affine(False, axis), [*lines, None, None]


def _cell(x: Node, axis: int, lines: list[Node | None]) -> tuple[int, ...]:
    """The shape of one cell's channels, or nothing if a table could not be made from that alone."""
    shape = example(x).shape
    firsts = [own[0] for n in lines if n and len(own := example(n).shape) == len(shape)]
    if not same([shape[axis], *firsts], [channels := hint(shape[axis]), *[1] * len(firsts)]):
        return ()
    return 1, channels, *[1] * (len(shape) - 2)


def is_normed(node: Node) -> bool:
    return node.target is torch._weight_norm and [*map(type, node.args[2:])] == [int]
