"""The convolution primitive. Its derivatives and its batched forms are the same primitive."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from convgrad import ops
from convgrad.geometry import Array
from convgrad.jax import host, needs, passes
from convgrad.jax.passes import Pass


def run(task: Pass, **arrays: Any) -> Any:
    """Compute a pass from its two operands, which are named by role and share one type."""
    first, second = (arrays[role] for role in task.operands)
    if host.is_left_to_jax(first, second):
        return passes.portable(first, second, task=task)
    return _primitive.bind(first, second, task=task)


def each_weight(task: Pass, x: Any, grad: Any) -> Any:
    """Compute a weight pass for each example, with the batch before the weight's axes."""
    return host.shortcut(_each_as_groups, _each_kernel, task, x, grad)


def _each_as_groups(task: Pass, x: Any, grad: Any) -> Any:
    """Define `each_weight` by a single pass, in which every example has groups of its own."""
    conv = task.conv
    if not conv.batch:
        return jnp.zeros((0, *conv.weight_shape), x.dtype)
    axis = conv.data_axes[0]
    arrays = [jnp.expand_dims(jnp.moveaxis(array, axis, 0), axis + 1) for array in (x, grad)]
    result, place = _widened(task._replace(conv=replace(conv, batch=1)), arrays, (0, 0))
    return jnp.moveaxis(result, place, 0)


def _each_kernel(task: Pass, x: Array, grad: Array, *, out: Array) -> None:
    x = x.conj() if x.dtype.kind == "c" else x
    ops.conv_grad_weight(grad, x, task.shape, per_example=True, out=out, **task.options)


def fold(array: Any, source: int, axis: int, groups: int = 1) -> Any:
    """Merge axis `source` into `axis` of the others, as (groups, source, the rest of `axis`)."""
    array = jnp.moveaxis(array, source, axis)
    shape = array.shape
    before, (count, size), after = shape[:axis], shape[axis : axis + 2], shape[axis + 2 :]
    split = array.reshape(*before, count, groups, size // groups, *after)
    return split.swapaxes(axis, axis + 1).reshape(*before, count * size, *after)


def _unfold(array: Any, count: int, axis: int, groups: int) -> Any:
    """Undo `fold`, leaving the recovered axis of length `count` at `axis`."""
    before, size, after = array.shape[:axis], array.shape[axis] // count, array.shape[axis + 1 :]
    split = array.reshape(*before, groups, count, size // groups, *after)
    return split.swapaxes(axis, axis + 1).reshape(*before, count, size, *after)


def _count(arrays: Any, axes: Any) -> Any:
    return next(a.shape[axis] for a, axis in zip(arrays, axes, strict=True) if axis is not None)


def _widened(task: Pass, arrays: Any, axes: Any) -> tuple[Any, int]:
    """Run a mapped pass as one wider pass. The array that is not mapped decides what widens."""
    conv, count = task.conv, _count(arrays, axes)
    (batch, channels), (outputs, inputs) = conv.data_axes[:2], conv.weight_axes[:2]
    shared = task.operands[axes.index(None)] if None in axes else None
    more_inputs, more_outputs = conv.in_channels * count, conv.out_channels * count
    # For each mapped array: the axis that takes in the mapped one, and the groups along it.
    if shared == "weight":
        wide = replace(conv, batch=conv.batch * count)
        into = {"input": (batch, 1), "output": (batch, 1)}
    elif shared == "input":
        wide = replace(conv, out_channels=more_outputs)
        into = {"weight": (outputs, conv.groups), "output": (channels, conv.groups)}
    elif shared == "output":
        wide = replace(conv, in_channels=more_inputs)
        into = {"input": (channels, conv.groups), "weight": (inputs, 1)}
    else:
        groups = conv.groups * count
        wide = replace(conv, in_channels=more_inputs, out_channels=more_outputs, groups=groups)
        into = {"input": (channels, 1), "weight": (outputs, 1), "output": (channels, 1)}
    folded = {
        role: array if axis is None else fold(array, axis, *into[role])
        for role, array, axis in zip(task.operands, arrays, axes, strict=True)
    }
    result = run(task._replace(conv=wide), **folded)
    return _unfold(result, count, *into[task.result]), into[task.result][0]


def _batch(arrays: Any, axes: Any, *, task: Pass) -> tuple[Any, int]:
    conv, count = task.conv, _count(arrays, axes)
    if not count:
        return jnp.zeros((0, *task.shape), arrays[0].dtype), 0
    if task.result == "weight" and conv.batch == 1 and None not in axes:
        # This is `vmap(grad)` over single examples, which needs no channels to be moved.
        x, grad = (fold(a, axis, conv.data_axes[0]) for a, axis in zip(arrays, axes, strict=True))
        return each_weight(task._replace(conv=replace(conv, batch=count)), x, grad), 0
    return _widened(task, arrays, tuple(axes))


def _result_type(first: Any, second: Any, *, task: Pass) -> Any:
    return jax.core.ShapedArray(task.shape, first.dtype)


def _along_first(tangent: Any, first: Any, second: Any, *, task: Pass) -> Any:
    return _primitive.bind(tangent, second, task=task)


def _along_second(tangent: Any, first: Any, second: Any, *, task: Pass) -> Any:
    return _primitive.bind(first, tangent, task=task)


def _transpose(cotangent: Any, *operands: Any, task: Pass) -> list[Any]:
    """Let the cotangent stand in for the result, and solve for the linear operand instead."""
    if type(cotangent) is ad.Zero:
        return [None, None]
    arrays = {task.result: cotangent, **dict(zip(task.operands, operands, strict=True))}
    return [
        run(task._replace(result=role), **arrays) if ad.is_undefined_primal(arrays[role]) else None
        for role in task.operands
    ]


if needs.ARE_MET:
    from jax.interpreters import ad, batching

    _primitive = host.define("convgrad_conv", _result_type, passes.on_cpu, passes.portable)
    ad.defjvp(_primitive, _along_first, _along_second)
    ad.primitive_transposes[_primitive] = _transpose
    batching.primitive_batchers[_primitive] = _batch
