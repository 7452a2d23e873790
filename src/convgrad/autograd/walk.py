"""The reverse walk over recorded calls."""

import os
import threading
from collections.abc import Iterable
from typing import Any

import numpy as np

from convgrad.autograd import elementwise, indexing, reductions
from convgrad.autograd.devices import moved
from convgrad.autograd.memory import owner, writes
from convgrad.autograd.mode import call_privately, recording
from convgrad.autograd.precision import is_narrow, refined, rounded, wide
from convgrad.autograd.residence import shared_device
from convgrad.autograd.rules import Call, define
from convgrad.autograd.tensor import Hook, Tensor, as_array, as_tensor, beside, wrap

Node = Call | Tensor  # Where a gradient goes: the call that made a Tensor, or a leaf.
Pending = tuple[Tensor, bool]  # A gradient, and whether the walk alone holds its memory.

# Threads may share leaves. Each process has its own lock, so that a fork never inherits it held.
_accumulating: dict[int, threading.RLock] = {}


def grad(
    output: Tensor,
    inputs: Tensor | Iterable[Tensor],
    grad_output: Any = None,
    *,
    create_graph: bool = False,
    retain_graph: bool | None = None,
) -> tuple[Tensor, ...]:
    """Return the gradient of `output` with respect to each input, leaving every `.grad` alone.

    >>> x = Tensor(2.0, requires_grad=True)
    >>> (slope,) = grad(x**3, x, create_graph=True)
    >>> slope.item(), grad(slope, x)[0].item()
    (12.0, 12.0)

    An input that the output does not depend on gets zeros.

    Args:
        grad_output: The gradient of `output`, needed unless that is one real number.
        create_graph: Record the walk, so that the gradients can be differentiated in turn.
        retain_graph: Keep the saved values for another walk. The default is `create_graph`.
    """
    inputs = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    for i, x in enumerate(inputs):
        if not isinstance(x, Tensor):
            raise TypeError(f"inputs[{i}] must be a Tensor, not {type(x).__name__}")
        if not x.requires_grad:
            raise ValueError(f"inputs[{i}] was made without requires_grad=True")
    return call_privately(create_graph, _gradients, output, inputs, grad_output, retain_graph)


def _gradients(
    output: Tensor, inputs: list[Tensor], seed: Any, retain: bool | None
) -> tuple[Tensor, ...]:
    nodes: list[Node] = [x._call or x for x in inputs]
    found, results = _walk(output, seed, set(nodes), retain), []
    for x, node in zip(inputs, nodes, strict=True):
        result = rounded(_own(found[node]), x.dtype) if node in found else _filled(x, 0)
        found[node] = result, False  # An input may be listed twice.
        if recording.get() and not result.requires_grad:
            result.requires_grad = True  # A constant's derivative is zero, not an error.
        results.append(result)
    return tuple(results)


def backward(output: Tensor, seed: Any, create_graph: bool, retain_graph: bool | None) -> None:
    """Add to `.grad` of every leaf that `output` depends on; of none, if a rule fails."""
    call_privately(create_graph, _backward, output, seed, retain_graph)


def _backward(output: Tensor, seed: Any, retain: bool | None) -> None:
    found = _walk(output, seed, None, retain)
    lock = _accumulating.setdefault(os.getpid(), threading.RLock())
    for leaf, pending in found.items():
        assert isinstance(leaf, Tensor)
        if leaf._requires_grad:  # It may have been frozen after the forward pass.
            with lock:
                leaf._grad = _accumulated(leaf, pending)


_refined = define("refined", refined, lambda grad, call: (grad, None))


def _accumulated(leaf: Tensor, pending: Pending) -> Tensor:
    """Return the leaf's next `.grad`. One of 16 bits remembers its sum, or it would stall."""
    if (old := leaf._grad) is not None:
        if old._unrounded is not None and old._unrounded.device == old.device:
            old = _refined(old, old._unrounded)
        pending = _add(pending, (old, False))
    total = _own(pending)
    if (result := rounded(total, leaf.dtype)) is not total:
        result._unrounded = total._data
    return result


def _walk(
    output: Tensor, seed: Any, targets: set[Node] | None, retain: bool | None
) -> dict[Node, Pending]:
    """Return the gradients that reach `targets`, or every leaf if that is None.

    A leaf of 16 bits may get float32.
    """
    keep, writes_before = recording.get() if retain is None else retain, writes.count
    start = _seed(output, seed)
    root = output._call or output
    steps = _steps(root, targets)
    pending: dict[Node, Pending] = {root: (start, False)}
    found: dict[Node, Pending] = {}
    for call, needs in reversed(steps):
        if call in pending:
            incoming = _hooked(call._hooks, _settled(pending.pop(call), call._dtype))
            if targets is not None and call in targets:
                found[call] = incoming = incoming[0], False
            if any(needs) and writes.count != writes_before:  # A hook or a rule has written.
                call._check()
            if any(needs) and not _added_to_slice(call, incoming[0], pending):
                _run_rule(call, needs, incoming, pending)
            del incoming
        if any(needs) and not keep:
            call._free()
    for node, gradient in pending.items():
        if isinstance(node, Tensor) and (targets is None or node in targets):
            hooks = node._hooks
            found[node] = _hooked(hooks, _settled(gradient, node.dtype)) if hooks else gradient
    return found


def _settled(pending: Pending, dtype: np.dtype[Any]) -> Pending:
    """Round a finished sum of 16-bit gradients."""
    return (rounded(pending[0], dtype), pending[1]) if is_narrow(dtype) else pending


def _seed(output: Tensor, seed: Any) -> Tensor:
    if not isinstance(output, Tensor):
        raise TypeError(f"the output must be a Tensor, not {type(output).__name__}")
    output._check_history("the backward pass")
    if not output.requires_grad:
        raise RuntimeError(
            "the output has no recorded history: no input had requires_grad=True, "
            "or it was computed under no_grad"
        )
    if seed is None:
        if output.size != 1 or output.dtype.kind == "c":
            raise ValueError(
                f"an output of shape {output.shape} and type {output.dtype} is not one real "
                "number; reduce it first, or pass its gradient"
            )
        return _filled(output, 1)
    given = beside(seed, output)
    shared_device("the backward pass", [given._data, output._data])
    if given.shape != output.shape:
        raise ValueError(f"the gradient has shape {given.shape}, but the output has {output.shape}")
    return elementwise.astype(given, output.dtype)


def _steps(root: Node, targets: set[Node] | None) -> list[tuple[Call, tuple[bool, ...]]]:
    """List the calls that lead to a target, oldest first, with the inputs that do."""
    calls = [root] if isinstance(root, Call) else []
    seen = set(calls)
    for call in calls:
        for parent in call._parents:
            if isinstance(parent, Call) and parent not in seen:
                seen.add(parent)
                calls.append(parent)
    calls.sort(key=lambda call: call._time)
    useful = set(targets or ())
    steps = []
    for call in calls:
        needs = tuple([p is not None and (targets is None or p in useful) for p in call._parents])
        if any(needs):
            call._check()
            useful.add(call)
        if call in useful:
            steps.append((call, needs))
    return steps


def _added_to_slice(call: Call, gradient: Tensor, pending: dict[Node, Pending]) -> bool:
    """Add a slice's gradient straight into the total for the whole, if the walk owns one.

    The rule would make an array for each slice, and a loop over a sequence would be quadratic.
    """
    if call._operation is not indexing.getitem or recording.get():
        return False
    whole, index = call._parents[0], call.options["index"]
    if (
        whole is None
        or type(gradient._data) is not np.ndarray
        or whole not in pending
        or not (pending[whole][1] and indexing.is_basic(index))
    ):
        return False
    total = wide(pending[whole][0])
    total._data[index] += gradient._data
    pending[whole] = total, True
    return True


def _run_rule(
    call: Call, needs: tuple[bool, ...], incoming: Pending, pending: dict[Node, Pending]
) -> None:
    """Pass a call's gradient on to its inputs."""
    operation, (gradient, owned) = call._operation, incoming
    assert operation._rule is not None
    call.needs = needs
    results = operation._rule(gradient, call)
    if not isinstance(results, tuple | list):
        results = (results,)
    if len(results) != len(needs):
        raise RuntimeError(
            f"the rule of {operation._name} returned {len(results)} gradient(s) "
            f"for {len(needs)} input(s)"
        )
    for i, parent in enumerate(call._parents):
        if parent is None or not needs[i] or results[i] is None:
            continue
        result = _conform(results[i], call, i)
        array = result._data
        alone = operation._fresh and (owned or owner(array) is not owner(gradient._data))
        entry = result, alone and array.flags.writeable and array.flags.forc
        pending[parent] = _add(pending[parent], entry) if parent in pending else entry


def _conform(value: Any, call: Call, i: int) -> Tensor:
    """Give a rule's gradient the shape and type of input `i`."""
    name, shape = call._operation._name, call.shapes[i]
    if not isinstance(value, Tensor) and recording.get():
        raise RuntimeError(
            f"the rule of {name} returned a plain array, which create_graph cannot "
            "differentiate; write it in Tensor operations"
        )
    result = value if isinstance(value, Tensor) else wrap(as_array(value))
    if result._data.shape != shape and call._operation._broadcasts:
        result = reductions.unbroadcast(result, shape)
    if result._data.shape != shape:
        raise RuntimeError(
            f"the rule of {name} returned a gradient of shape {result.shape} "
            f"for input {i}, of shape {shape}"
        )
    if result._data.dtype != call._dtypes[i]:
        result = elementwise.astype(result, call._dtypes[i])
    return result


def _add(first: Pending, second: Pending) -> Pending:
    """Add two gradients, in place if the walk owns either."""
    if is_narrow(first[0].dtype) or is_narrow(second[0].dtype):
        return wide(first[0]) + wide(second[0]), not recording.get()
    if recording.get():
        return first[0] + second[0], False
    (total, owned), (other, _) = (first, second) if first[1] else (second, first)
    if not owned:
        return total + other, True
    total._data += other._data
    return total, True


def _hooked(hooks: list[Hook] | None, pending: Pending) -> Pending:
    if not hooks:
        return pending
    gradient = pending[0]
    for hook in tuple(hooks):
        if (replacement := hook(gradient)) is not None:
            new = as_tensor(replacement).to(gradient.device)
            if new.shape != gradient.shape:
                raise RuntimeError(f"a hook turned a gradient of {gradient.shape} into {new.shape}")
            gradient = elementwise.astype(new, gradient.dtype)
    return gradient, False


def _own(pending: Pending) -> Tensor:
    """Return a C-contiguous gradient that its receiver may change."""
    gradient, owned = pending
    if owned and gradient._data.flags.c_contiguous and not recording.get():
        return gradient
    return elementwise.copy(gradient)


def _filled(like: Tensor, value: int) -> Tensor:
    return wrap(moved(np.full(like.shape, value, like.dtype), like.device))
