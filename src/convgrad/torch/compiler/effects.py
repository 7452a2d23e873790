"""What a node does besides giving a value: which memory it shares, writes, or sees the layout of.

PyTorch's public functions are known by their names. Of anything else the worst is assumed.
"""

import operator
from collections import defaultdict
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from convgrad.torch.compiler.nodes import Node, example, is_ordinary, name_of

_HOMES = (torch, F, operator, torch.fft, torch.linalg, torch.special, torch._C._nn)


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_OPERATORS_IN_PLACE = words(
    "setitem delitem iadd isub imul itruediv ifloordiv imod ipow imatmul iand ior ixor ilshift "
    "irshift"
)
# Random numbers are dealt out in the order of memory, and hooks may do anything.
_SEE_LAYOUT = words(
    "as_strided as_strided_copy as_strided_scatter data_ptr dim_order is_contiguous is_set_to "
    "numpy storage_offset stride untyped_storage view_as_complex "
    "alpha_dropout bernoulli binomial cauchy dropout exponential geometric gumbel_softmax "
    "log_normal multinomial native_dropout normal poisson rand_like randint_like randn_like random "
    "rrelu uniform backward register_hook retain_grad"
)
RESHAPES = words("contiguous flatten ravel reshape reshape_as to unflatten view view_as")
"""Whether these copy, or work at all, depends on the layout."""
# They change a tensor where it lies, so an example no longer shows what its node gave.
_REMAKE_IN_PLACE = words(
    "as_strided_ resize_ resize_as_ set_ squeeze_ swapaxes_ swapdims_ t_ transpose_ unsqueeze_ "
    "detach_ requires_grad_"
)
_BATCH_NORM = ("input", "running_mean", "running_var", "weight", "bias", "training")
_INFERENCE = {"_enter_inference_mode": 1, "_exit_inference_mode": -1}
_TRANSFORMS = ("_increment_nesting", "_enter_dual_level")


def is_obstacle(node: Node) -> bool:
    """Whether the node keeps us out of its whole graph."""
    name = name_of(node) if node.op.startswith("call") else ""
    return name.split(".")[0] in _REMAKE_IN_PLACE or name.endswith(_TRANSFORMS)


def is_known(node: Node) -> bool:
    if node.op != "call_function":
        return bool(node.op != "call_module")
    name = name_of(node)
    is_ours = "step" in node.meta or "is_derived" in node.meta
    if is_ours or node.target is getattr or name == "_weight_norm":
        return True
    is_public = not name.startswith(("_", "set_", "use_")) and "seed" not in name
    return is_public and any(getattr(home, name, None) is node.target for home in _HOMES)


def sees_layout(node: Node) -> bool:
    if node.op == "output" or not is_known(node):
        return True
    if node.target == "view":  # as another type
        return any(isinstance(each, torch.dtype) for each in (*node.args, *node.kwargs.values()))
    return "step" not in node.meta and name_of(node).removesuffix("_") in _SEE_LAYOUT


def storages(value: Any) -> set[int]:
    """A number for the memory of each tensor in a node's value, or in a list of nodes."""
    value = example(value)
    if isinstance(value, (list, tuple)):
        return set().union(*map(storages, value))
    if is_ordinary(value):
        storage = value.untyped_storage()
        return {getattr(storage, "convgrad_number", storage._cdata)}
    return {id(value)} if torch.is_tensor(value) else set()


def identify(node: Node, source: Node) -> None:
    """The node gives its input back, though its example, and so its views', may be a copy."""
    example(node).untyped_storage().convgrad_number = min(storages(source))


def switched(node: Node, takes_gradients: bool) -> bool:
    """Whether gradients are taken after this call."""
    if (name := name_of(node)) == "_set_grad_enabled":
        return node.args[0] is True
    return _INFERENCE[name] < 0 if name in _INFERENCE else takes_gradients


def reads(node: Node) -> set[int]:
    return storages(node.all_input_nodes)


def writes(node: Node) -> set[int]:
    if step := node.meta.get("step"):
        return storages([node.args[place] for place in step.changes])
    if not node.op.startswith("call"):
        return set()
    if not is_known(node) or "out" in node.kwargs:
        return reads(node)
    name = name_of(node)
    if "_norm" in name and name not in ("layer_norm", "_weight_norm"):  # running statistics
        given = [*node.args[1:], *node.kwargs.values()]
        if node.target is F.batch_norm:
            named = dict(zip(_BATCH_NORM, node.args, strict=False)) | node.kwargs
            is_frozen = named.get("training", False) is False
            given = [] if is_frozen else [named["running_mean"], named["running_var"]]
        return storages([] if node.target is F.group_norm else given)
    if "embedding" in name or "quant" in name:  # a largest norm, and observers
        return reads(node)
    if name.endswith("_") or name in _OPERATORS_IN_PLACE:
        return storages(node.all_input_nodes[:1])
    # `inplace` may be given by position. Such a call gives its input back.
    first = node.all_input_nodes[:1]
    if getattr(F, name, None) is node.target and storages(first) & storages(node):
        return storages(first)
    return set()


def can_wait(nodes: list[Node], user: Node) -> bool:
    """Whether nodes may run in the place of a later one: nothing in between matters to them."""
    read, written = (set().union(*map(effect, nodes)) for effect in (reads, writes))
    node = nodes[-1].next
    while node is not user:
        if not is_known(node) or writes(node) & read or reads(node) & written:
            return False
        node = node.next
    return True


class Memory:
    """For each storage in a graph: the node that makes it, and those that write it."""

    def __init__(self, graph: Any) -> None:
        self.makers: dict[int, Node] = {}
        self.writers: defaultdict[int, set[Node]] = defaultdict(set)
        self.exposed: set[int] = set()
        """Those that code which we cannot read gets hold of."""
        self._inferred: set[int] = set()
        depth = 0
        for node in graph.nodes:
            depth += _INFERENCE.get(name_of(node), 0)
            if torch.is_tensor(example(node)):
                self.makers.setdefault(min(storages(node)), node)
                self._inferred.update(storages(node) if depth > 0 else ())
            for storage in writes(node):
                self.writers[storage].add(node)
            if node.op == "output" or not is_known(node):
                self.exposed |= reads(node)

    def written_by(self, node: Node) -> set[Node]:
        return set().union(*(self.writers[storage] for storage in storages(node)))

    def is_written_after(self, node: Node, other: Node) -> bool:
        return any(writer > other for writer in self.written_by(node))

    def is_outside(self, node: Node) -> bool:
        """Whether code outside the graph can reach the node's memory."""
        own = storages(node)
        return bool(own & self.exposed) or any(self.makers[s].op == "placeholder" for s in own)

    def may_be_saved(self, node: Node) -> bool:
        """Whether a step may save the node's value where PyTorch would not."""
        return not self.is_outside(node) and self._inferred.isdisjoint(storages(node))

    def is_private(self, node: Node) -> bool:
        """Whether only the node's one user could tell if its memory changed."""
        while isinstance(node, fx.Node) and len(node.users) == 1 and node.op.startswith("call"):
            if self.makers.get(min(storages(node), default=0)) is node:
                return is_known(node)
            node = next((n for n in node.all_input_nodes if storages(n) == storages(node)), None)
        return False
